"""Incidents and capsules that real jobs wrote in format 1. Later releases must open them: never rewrite them."""

import json
from pathlib import Path

import pytest

from ddp_sentinel.capsule import Capsule
from ddp_sentinel.cli.main import main
from ddp_sentinel.incident import Incident

FIXTURES = Path(__file__).parent / "fixtures" / "format1"
TELLING_TEXT = {
    "bad-weights": "head.bias",
    "drift": "learning rates differ: 0.2 here, 0.1 on rank 0",
    "dropped": "1 of 3 micro-batches",
    "fp16-overflow": "pow got -57472 ** 2",
    "fsdp2-backward": "sqrt got 0",
    "origin-only": "div got 0 / 0",
    "rolled-back": "as before the update of step 5",
}


def assert_kept(stored, loaded):
    """A later release may add keys, and lose none."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, loaded[key])
    elif isinstance(stored, list):
        for pair in zip(stored, loaded, strict=True):
            assert_kept(*pair)
    else:
        assert stored == loaded


@pytest.mark.parametrize("run", TELLING_TEXT)
def test_an_incident_opens_whole(run, tmp_path, capsys):
    [file] = (FIXTURES / run).rglob("incident.json")
    assert_kept(json.loads(file.read_text()), Incident.load(file).to_dict())
    assert main(["show", str(FIXTURES / run)]) == main(["report", str(FIXTURES / run), "-o", f"{tmp_path}/page"]) == 0
    assert TELLING_TEXT[run] in capsys.readouterr().out and TELLING_TEXT[run] in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("drift", ("drift", "observed", {}, None)),
        ("dropped", ("non_finite", "dropped", {"micro_batches": 1, "of": 3}, None)),
        ("rolled-back", ("non_finite", "rolled_back", {}, 5)),
        ("origin-only", ("non_finite", "skipped", {}, None)),
    ],
)
def test_what_was_done_is_read_also_from_a_file_without_the_later_keys(run, expected):
    [incident] = map(Incident.load, (FIXTURES / run).rglob("incident.json"))
    assert (incident.kind, incident.action, incident.dropped, incident.restored_step) == expected


@pytest.mark.parametrize(("run", "code_in_fp32"), [("fp16-overflow", 1), ("fsdp2-backward", 0), ("origin-only", 0)])
def test_a_capsule_opens_whole_and_reproduces(run, code_in_fp32):
    [folder] = (FIXTURES / run).rglob("capsule-rank1")
    capsule = Capsule(folder)
    capsule.verify()
    assert [tensor.shape for tensor in capsule.batch().values()] == [(4, 4), (4, 2)] and "cpu" in capsule.rng()
    assert main(["replay", str(FIXTURES / run)]) == 0
    assert main(["replay", str(FIXTURES / run), "--fp32"]) == code_in_fp32
