"""Under NCCL no host blocks in a collective. It blocks in whichever later call waits for the GPU."""

import datetime
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from ddp_sentinel.guards import watchdog
from tests.support import simulated_cuda
from tests.support.gpus import has_real_gpu, needs_gpus, run_on_gpus
from tests.support.hazards import BAD_INDEX, BAD_STEP, WIDTH, features, is_guilty, mlp, watched
from tests.support.jobs import ROWS, indices

pytestmark = needs_gpus(2)

HALTED = 65


def note_launches(incident):
    if simulated_cuda.is_active():
        (thread,) = (thread for thread in threading.enumerate() if thread.name == "ddp-sentinel-watchdog")
        Path("launches").write_text(str(simulated_cuda.kernel_launches(thread)))


def train(on_nan, diagnose="auto"):
    """The loop moves its batch in place, so the bad sample can only be found on the GPU."""
    watchdog._STALL_SECONDS = watchdog._BLOCKED_SECONDS = 1.0
    model = watched(mlp(), diagnose=diagnose, on_incident=note_launches)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in DataLoader(TensorDataset(features(WIDTH, steps=BAD_STEP + 1, nan=True)), ROWS):
        batch[0] = batch[0].cuda()
        loss = model(batch[0]).square().mean()
        if loss.isfinite() or on_nan():
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, loss


def average_a_metric(read, diagnose):
    group = dist.new_group(timeout=datetime.timedelta(minutes=5))
    kept, samples_seen = train(lambda: False, diagnose), torch.tensor(float(ROWS), device="cuda")
    dist.all_reduce(samples_seen, group=group)
    return kept, {"item": samples_seen.item, "cpu": samples_seen.cpu, "all": torch.cuda.synchronize}[read]()


@pytest.mark.parametrize(("read", "diagnose"), [("item", "auto"), ("cpu", "off"), ("all", "auto")])
def test_a_rank_that_left_out_backward_and_waits_for_its_gpu_halts_the_job_and_launches_nothing(read, diagnose):
    ranks = run_on_gpus(2, average_a_metric, read, diagnose, timeout=60, group_timeout=300, check=False)
    assert HALTED in ranks.codes and all(ranks.codes), ranks.log
    (incident,) = ranks.incidents()
    (culprit,) = incident.culprits
    assert (incident.kind, incident.action, culprit.rank, indices(culprit)) == ("desync", "halted", 1, [BAD_INDEX])
    assert {path.read_text() for path in ranks.folder.glob("launches")} == (set() if has_real_gpu() else {"0"})


def pause():
    time.sleep(7 * is_guilty())
    return True


def be_slow():
    train(pause)


def test_a_rank_that_is_slow_on_the_host_after_a_bad_loss_is_no_desync():
    incidents = run_on_gpus(2, be_slow).incidents()
    assert [(incident.kind, incident.action) for incident in incidents] == [("non_finite", "skipped")]
