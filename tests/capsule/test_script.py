"""`ddp-sentinel replay --script`: from a job's incident to a program that runs in a fresh interpreter."""

import ast
import json
import math
import os
import runpy
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ddp_sentinel
from ddp_sentinel.capsule import Capsule, Contents, save_without_weights, settings
from ddp_sentinel.cli.main import main
from tests.support.capsules import WIDTH, distribute, edit
from tests.support.ranks import run_ranks

aten = torch.ops.aten
RELEASED = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(target, *flags):
    return main(["replay", str(target), *flags, "--script", "repro.py"])


def run_fresh(script="repro.py"):
    """The exit code and the output. The program runs from another folder, and cannot import ddp_sentinel."""
    start = "import runpy, sys; sys.modules['ddp_sentinel'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-I", "-c", start, os.path.abspath(script)]
    done = subprocess.run(command, cwd=os.sep, capture_output=True, text=True, timeout=120, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout


def row(output, label):
    return next(line.removeprefix(label).strip() for line in output.splitlines() if line.startswith(label))


def run_here(**change):
    """What the program's op returns. This spares a test the start of an interpreter."""
    before = settings.current()
    with torch.random.fork_rng([]):
        program = runpy.run_path("repro.py")
        assert settings.current() == before
        return program["tensors_in"](program["run"](**change))


def save_op(op, *args, **kwargs):
    assert save_without_weights(Path("capsule"), Contents(rank=0, step=3, kind="non_finite"), (op, args, kwargs))
    return Path("capsule")


def root_of_zero(y, bad):
    return (y.square().mean(1) * (1 - bad)).sqrt().mean()


def overflow_under_autocast(y, bad):
    with torch.autocast("cpu", torch.float16):
        return ((y * (1 + 1e4 * bad[:, None])) @ torch.full((WIDTH, 3), 300.0)).float().mean() * 1e-4


def attention_overflow(y, bad):
    heads = (y * (1 + 1e25 * bad[:, None])).view(4, 4, 2, -1).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).mean()


def harmless_twin(y, bad):
    """Both calls of one line give NaN, and only the second one's reaches the loss."""
    masked, harmful = (x.log() for x in (torch.full((4,), -7.0), 1 - 3 * bad))
    return y.mean() * harmful.mean() + masked.nan_to_num().sum()


def plain(y, bad):
    return y.float().mean()


def in_place(y, bad):
    return y.mean() * (1 - 3 * bad).log_().mean()


def train(loss_of, kind="ddp", huge=False, **options):
    """One sample of rank 1's second batch is marked as bad."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH))
    model = ddp_sentinel.wrap(distribute(model, kind), **options)
    optimizer, marks = torch.optim.SGD(model.parameters(), 0.01), torch.zeros(12)
    marks[6] = dist.get_rank()
    for x, bad in DataLoader(list(zip(torch.randn(12, WIDTH), marks, strict=True)), 4):
        loss_of(model(x.sign() * (1 + huge * 3e38 * bad[:, None])), bad).backward()
        optimizer.step()
        optimizer.zero_grad()
    ddp_sentinel.of(model).close()


def write_for_job(*args, **options):
    """Returns what the capsule holds."""
    [manifest] = run_ranks(2, train, *args, **options).folder.rglob("capsule.json")
    assert write(manifest.parent) == 0
    return Capsule(manifest.parent).holds


@pytest.mark.ranks
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_an_origin_in_the_backward_of_a_sharded_job(kind):
    write_for_job(root_of_zero, kind)
    code, output = run_fresh()
    assert code == 1 and output.startswith("aten.div.Tensor, in the backward of aten.sqrt.default, failed on cpu")
    assert row(output, "as recorded") == row(output, "in float64") == "NON-FINITE: 0 NaN and 1 inf in 4 values"


@pytest.mark.ranks
@pytest.mark.parametrize("holds", ["step", "op"])
@pytest.mark.parametrize(
    ("kind", "dtype", "room"), [("fsdp1", "float32", 220_000), ("fsdp2_bf16", "bfloat16", 130_000)]
)
def test_a_sharded_weight_is_whole_in_the_script(kind, dtype, room, holds):
    assert write_for_job(plain, kind, huge=True, max_capsule_gib=room / 2**30 if holds == "op" else 1) == holds
    code, output = run_fresh()
    assert code == 1 and output.startswith("aten.addmm.default failed") and f"mat2: {dtype} [128, 128]" in output
    assert row(output, "in float64").startswith("finite")


@pytest.mark.ranks
def test_an_overflow_under_autocast_is_finite_in_float32():
    write_for_job(overflow_under_autocast)
    code, output = run_fresh()
    assert code == 1 and output.startswith("aten.mm.default failed") and "mat2: float16 [128, 3], from 300" in output
    assert row(output, "as recorded").startswith("NON-FINITE") and row(output, "in float32").startswith("finite")
    assert "weights_only=True" in Path("repro.py").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().iterdir()} == {0o600}


@pytest.mark.ranks
def test_attention_is_tried_with_each_backend():
    write_for_job(attention_overflow)
    code, output = run_fresh()
    assert code == 1 and row(output, "backend FLASH_ATTENTION") == row(output, "as recorded")
    assert row(output, "backend CUDNN_ATTENTION").startswith("cannot run")
    assert row(output, "backend MATH, on the CPU in float64").startswith("finite")


@pytest.mark.ranks
@pytest.mark.parametrize("holds", ["step", "op"])
@pytest.mark.parametrize("loss_of", [harmless_twin, in_place])
def test_the_guilty_call_is_chosen(loss_of, holds):
    assert write_for_job(loss_of, max_capsule_gib=60_000 / 2**30 if holds == "op" else 1) == holds
    assert "[1.0, 1.0, -2.0, 1.0]" in Path("repro.py").read_text() and not Path("repro.pt").exists()
    assert row(run_fresh()[1], "as recorded") == "NON-FINITE: 1 NaN and 0 inf in 4 values"


def test_the_backward_of_attention_agrees_with_its_backends():
    q, k, v, upstream = torch.randn(4, 2, 5, 2, 8).transpose(2, 3)
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, scale=0.3)
    op, args = aten._scaled_dot_product_flash_attention_for_cpu_backward.default, (upstream, q, k, v, out, logsumexp)
    assert write(save_op(op, *args, 0.0, True, scale=0.3)) == 0
    expected = list(op(*args, 0.0, True, scale=0.3))
    torch.testing.assert_close(run_here(), expected, rtol=0, atol=0)
    torch.testing.assert_close(run_here(backend=torch.nn.attention.SDPBackend.MATH), expected)


CALLS = {
    "channels_last": lambda: (aten.exp.default, torch.randn(2, 8, 4, 4).to(memory_format=torch.channels_last)),
    "transposed_bf16": lambda: (aten.exp.default, torch.randn(5, 3).bfloat16().t()),
    "slice_and_expanded": lambda: (aten.div.Tensor, torch.randn(6, 9)[1:, 3::2], torch.randn(3).double().expand(5, 3)),
    "overlapping": lambda: (aten.exp.default, torch.randn(9).unfold(0, 4, 1)),
    "extremes": lambda: (aten.mul.Tensor, torch.tensor([1e-45, -0.0, 3.4028235e38, -math.inf, math.nan]), math.inf),
    "conjugate": lambda: (aten.mul.Tensor, torch.randn(3, dtype=torch.complex64).conj(), 1 - 2j),
    "list": lambda: (aten.cat.default, [torch.randn(2), torch.empty(0), torch.randn(70)], 0),
    "mask_and_scalar": lambda: (aten.where.self, torch.tensor([True, False]), torch.tensor(2.5), torch.randn(2)),
    "sparse": lambda: (aten.mm.default, torch.eye(3).to_sparse(), torch.randn(3, 2)),
    "in_place": lambda: (aten.div_.Scalar, torch.randn(3), 0),
    "random_with_a_keyword_name": lambda: (aten.uniform_.default, torch.zeros(3), 2.0, 3.0),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_layout_are_kept_exactly(name):
    op, *args = CALLS[name]()
    assert write(save_op(op, *args)) == 0
    expected = op(*args)
    torch.testing.assert_close(run_here(), [expected], rtol=0, atol=0, equal_nan=True, check_stride=True)


def test_the_jobs_settings_are_set_and_a_clean_run_exits_with_0():
    capsule = save_op(aten.div.Tensor, torch.tensor([10**6]), torch.tensor([1]))
    edit(capsule, settings={"default_dtype": "torch.float16", "mkldnn_enabled": False, "threads": 3})
    assert write(capsule) == 0
    text = Path("repro.py").read_text()
    assert "mkldnn.enabled = False" in text and "set_num_threads(3)" in text and "tf32" not in text
    assert run_fresh()[0] == 1  # The quotient overflows only in the job's default dtype.
    Path("repro.py").write_text(text.replace("set_default_dtype(torch.float16)", "set_default_dtype(torch.float32)"))
    assert run_fresh()[0] == 0


def test_a_script_for_an_absent_device_keeps_it_and_tries_the_cpu():
    capsule = save_op(aten.log.default, torch.tensor([-1.0]))
    edit(capsule, lambda text: text.replace('"cpu"', '"xpu:3"'), device="xpu:3")
    assert write(capsule, "--device", "cpu") == 0
    code, output = run_fresh()
    assert code == 2 and "failed on xpu:3" in output and row(output, "as recorded").startswith("cannot run")
    assert row(output, "on the CPU").startswith("NON-FINITE")


@torch.library.custom_op("script_tests::spoil", mutates_args=())
def spoil(x: torch.Tensor) -> torch.Tensor:
    return x * math.nan


def test_a_custom_op_needs_its_module(capsys):
    capsule = save_op(torch.ops.script_tests.spoil.default, torch.ones(2))
    assert write(capsule) == 3 and "--import MODULE" in capsys.readouterr().err
    assert write(capsule, "--import", __name__) == 0
    assert f"import_module({__name__!r})" in Path("repro.py").read_text() and run_here()[0].isnan().all()


ODD_TEXT = "'\"\"\"''')\nodd_name = 1 # {0} \\\r\x1b[2J\u2028\0"


def test_text_from_a_capsule_stays_text(recwarn):
    capsule = save_op(aten.gelu.default, torch.ones(2), approximate="tanh")
    odd_settings = dict.fromkeys(["default_dtype", "float32_matmul_precision", "threads", ODD_TEXT], ODD_TEXT)
    with_odd_argument = lambda text: text.replace('"tanh"', json.dumps(ODD_TEXT))  # noqa: E731
    edit(capsule, with_odd_argument, versions={"torch": ODD_TEXT}, settings=odd_settings)
    assert write(capsule) == 0 and not any("odd_name" in str(warning.message) for warning in recwarn)
    nodes = list(ast.walk(ast.parse(Path("repro.py").read_text())))
    assert not any(isinstance(node, ast.Name) and node.id == "odd_name" for node in nodes)
    assert any(isinstance(node, ast.Constant) and node.value == ODD_TEXT for node in nodes)


@pytest.mark.parametrize(
    ("old", "new"),
    [("aten.gelu.default", f"aten.gelu.{ODD_TEXT}"), ("aten.gelu", "aten.from_file"), ("approximate", ODD_TEXT)],
    ids=["op", "refused_op", "keyword"],
)
def test_a_name_that_is_not_torchs_is_refused(old, new):
    capsule = save_op(aten.gelu.default, torch.ones(2), approximate="tanh")
    edit(capsule, lambda text: text.replace(old, json.dumps(new)[1:-1]))
    assert write(capsule) == 2 and not Path("repro.py").exists()


@pytest.mark.parametrize("position", [-1, 0, 10**6, "1"])
def test_a_mark_that_is_no_call_is_damage(position, capsys):
    capsule = save_op(aten.exp.default, torch.ones(2))
    edit(capsule, holds="step", origin=position)
    assert write(capsule) == 2 and "damaged" in capsys.readouterr().err


def test_a_released_capsule_of_one_op_works():
    assert write(RELEASED / "origin-only") == 0
    assert run_fresh()[0] == 1


@pytest.mark.parametrize("name", ["fsdp2-backward", "fp16-overflow"])
def test_a_released_capsule_of_a_step_marks_no_op(name, capsys):
    assert write(RELEASED / name) == 2
    assert "an older release saved it" in capsys.readouterr().err and not os.listdir()


def test_bad_values_in_the_batch_have_no_op(capsys):
    incident = Path(shutil.copytree(next((RELEASED / "fp16-overflow" / "incidents").iterdir()), "incident"))
    stored = json.loads((incident / "incident.json").read_text())
    stored["culprits"][0].update(stage="input", origin=None)
    (incident / "incident.json").write_text(json.dumps(stored))
    assert write(incident) == 2 and "came in with the batch" in capsys.readouterr().err


@pytest.mark.parametrize("taken", ["repro.py", "repro.pt"])
def test_nothing_is_overwritten(taken, capsys):
    Path(taken).write_text("mine")
    assert write(save_op(aten.exp.default, torch.ones(99))) == 2 and f"{taken} exists" in capsys.readouterr().err
    assert Path(taken).read_text() == "mine" and sorted(os.listdir()) == ["capsule", taken]


def test_the_default_name_is_a_new_one():
    capsule = str(save_op(aten.exp.default, torch.ones(2)))
    assert main(["replay", capsule, "--script"]) == main(["replay", "--script", capsule]) == 0
    assert sorted(os.listdir()) == ["capsule", "repro_step3_rank0.py", "repro_step3_rank0_2.py"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--script", "absent/repro.py"], "there is no folder absent"),
        (["--script", "repro.txt"], "ends in .py"),
        (["--script", "x" * 300 + ".py"], "cannot write"),
        (["--fp32", "--script"], "cannot be combined"),
    ],
)
def test_a_bad_request_is_named(flags, reason, capsys):
    assert main(["replay", str(save_op(aten.exp.default, torch.ones(2))), *flags]) == 2
    assert reason in capsys.readouterr().err and os.listdir() == ["capsule"]
