"""An unmodified script under each launcher. A fault in step 0 gets its rank, sample and line, in one run folder."""

import socket
import sys
import tempfile

import pytest

from ddp_sentinel import Incident
from tests.support.pages import scrape_until, until
from tests.support.pipeline_jobs import needs_pipelines_on_gloo
from tests.support.scripts import FOLDER

pytestmark = pytest.mark.launcher
frameworks = pytest.mark.frameworks

SCRIPT = FOLDER / "anywhere.py"
PYTHON = (sys.executable, SCRIPT)
OFFLINE = {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_OFFLINE": 1, "MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def execute(launch):
    return lambda *line, **variables: launch("exec", *line, program="ddp-sentinel", **OFFLINE | variables)


def the_incident(folder, ranks, action="skipped"):
    (run,) = (folder / "sentinel-runs").iterdir()
    (incident,) = map(Incident.load, run.rglob("incident.json"))
    (culprit,) = incident.culprits
    assert (incident.action, incident.world_size, culprit.rank) == (action, ranks, ranks - 1)
    assert [sample.index for sample in culprit.samples] == [1] and "x.log()" in culprit.origin.source
    return incident


def see_through(jobs, folder, ranks):
    """The ranks wait at the end, so that the node's one endpoint can be read."""
    until(lambda: "weights are finite" in jobs[0].log or jobs[0].process.poll() is not None, 280)
    assert jobs[0].process.poll() is None, jobs[0].log
    page = scrape_until(jobs[0].port, lambda page: sum(page.by("skipped_steps_total", "rank").values()) == ranks)
    assert page.by("skipped_steps_total", "rank") == {str(rank): 1 for rank in range(ranks)}
    (folder / "go").touch()
    log = "".join(job.ends_with(0).log for job in jobs)
    assert "ddp-sentinel: warning" not in log and "finite: False" not in log, log
    assert log.count("ddp-sentinel: watching") == log.count("ddp-sentinel: summary") == 1, log
    assert ranks == 1 or "a plain module" not in log
    return the_incident(folder, ranks), log


def test_one_process_whose_loaders_worker_stays_untouched(execute, tmp_path):
    incident, log = see_through([execute("--", *PYTHON, "alone", GATE="go")], tmp_path, 1)
    assert incident.step == 0 and "loaded the sentinel: False" in log and "loaded the sentinel: True" not in log


@frameworks
@pytest.mark.parametrize("how", [["trainer"], ["lightning", 1]], ids=["trainer", "lightning"])
def test_a_framework_on_one_device(execute, tmp_path, how):
    see_through([execute("--", *PYTHON, *how, GATE="go")], tmp_path, 1)


def test_spawn(execute, tmp_path):
    see_through([execute("--", *PYTHON, "spawn", GATE="go")], tmp_path, 2)


def test_enable_in_the_parent_of_spawn(launch, tmp_path):
    see_through([launch(SCRIPT, "enabled_spawn", program=sys.executable, GATE="go")], tmp_path, 2)


def test_a_halt_exits_65_though_spawn_makes_1_of_it(execute, tmp_path):
    job = execute("--policy", "halt", "--", *PYTHON, "spawn").ends_with(65)
    assert the_incident(tmp_path, 2, "halted").summary in job.termination_log.read_text()


@frameworks
def test_accelerate_launch(execute, tmp_path, port):
    # This flag has it start its workers itself, through torchrun. Without it, CPU workers need mpirun.
    line = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port]
    see_through([execute("--", *line, SCRIPT, "accelerate", GATE="go", HF_HOME=tmp_path)], tmp_path, 2)


@frameworks
def test_lightnings_own_launcher(execute, tmp_path):
    see_through([execute("--", *PYTHON, "lightning", 2, GATE="go")], tmp_path, 2)


@frameworks
def test_the_deepspeed_launcher(execute, tmp_path, port):
    line = ["deepspeed", "--num_accelerators", 2, "--master_addr", "127.0.0.1", "--master_port", port, "--no_ssh_check"]
    job = execute("--", *line, "--hostfile", tmp_path / "none", SCRIPT, "deepspeed", GATE="go", DS_ACCELERATOR="cpu")
    see_through([job], tmp_path, 2)


@needs_pipelines_on_gloo
def test_a_pipeline_of_fsdp2_stages(execute, tmp_path):
    line = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, SCRIPT, "pipeline"]
    log = execute("--", *line).ends_with(0).log
    (incident,) = map(Incident.load, tmp_path.rglob("incident.json"))
    assert [(c.rank, c.pipeline_stage, c.micro_batch, c.stage) for c in incident.culprits] == [(1, 1, 1, "loss")]
    assert log.count("finite: True") == 2 and "(a pipeline)" in log and "ddp-sentinel: warning" not in log, log


@pytest.fixture
def ray_on_loopback(tmp_path):
    # With no such file in its home, Ray asks the clouds' metadata servers where it runs, even with usage stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # The folder holds sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, socket.socket() as no_dashboard:
        no_dashboard.bind(("127.0.0.1", 0))  # Ray Train would poll the dashboard's usual port.
        yield {
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{no_dashboard.getsockname()[1]}",
            "HOME": tmp_path,
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # On any system, this keeps the node on 127.0.0.1.
            "RAY_DEDUP_LOGS": 0,
            "GATE": tmp_path / "go",
        }


@frameworks
def test_ray_train(execute, tmp_path, ray_on_loopback):
    see_through([execute("--", *PYTHON, "ray_train", **ray_on_loopback)], tmp_path, 2)


@frameworks
def test_enable_as_rays_setup_hook(launch, tmp_path, ray_on_loopback):
    (tmp_path / "go").touch()
    job = launch(SCRIPT, "enabled_ray_task", program=sys.executable, **ray_on_loopback).ends_with(0)
    assert "ddp-sentinel: warning" not in job.log and "the idle worker has torch: False" in job.log
    the_incident(tmp_path, 1)


# No Slurm runs here: the tests set the variables that its srun gives each task.


def task(number):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_NODEID": 0}
    return step | {"SLURM_PROCID": number, "SLURM_LOCALID": number, "MASTER_ADDR": None}


def test_an_exec_for_each_task_of_a_node(execute, tmp_path, port):
    line = ["--metrics-port", port, "--", *PYTHON, "slurm"]
    jobs = [execute(*line, GATE="go", HOME=tmp_path, **task(number)) for number in range(2)]
    jobs[0].port = port
    see_through(jobs, tmp_path, 2)


def test_tasks_on_a_node_that_cannot_reach_exec(execute, tmp_path, port):
    # On another machine nobody listens on the launcher's channel, and the launcher's port is free.
    elsewhere = f"DDP_SENTINEL_LAUNCHER=${{DDP_SENTINEL_LAUNCHER#?}} DDP_SENTINEL_METRICS_PORT={port}"
    elsewhere += " SLURM_JOB_ID=7 SLURM_NTASKS=2"
    srun = f'for task in 0 1; do {elsewhere} SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & done; wait'
    job = execute("--strict", "--", "sh", "-c", srun, "srun", *PYTHON, "slurm", GATE="go")
    job.port = port
    see_through([job], tmp_path, 2)
