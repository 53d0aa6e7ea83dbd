"""The table of verdicts."""

import dataclasses

import pytest

from ddp_sentinel.core.verdict import Divergence, Evidence, judge

pytestmark = pytest.mark.pure

RAN_AWAY = Divergence("the loss has grown", "lower the rate")
ENOUGH = {
    "state": {"bad_state": "teacher.weight was bad"},
    "divergence": {"divergence": RAN_AWAY},
    "device": {"repeats": True, "unfaithful": None, "clean_on": 0},
    "kernel": {"repeats": True, "clean_kernel": "on the CPU"},
    "precision": {"repeats": True, "clean_in_fp32": True},
    "data": {"repeats": True, "cured_without": 1},
    "numerics": {"repeats": True, "repeats_with_other_data": True},
}


@pytest.mark.parametrize("verdict", ENOUGH)
def test_the_first_verdict_that_applies_wins(verdict):
    names, evidence = list(ENOUGH), {}
    for later in names[names.index(verdict) :]:
        evidence |= ENOUGH[later]
    assert judge(Evidence(**ENOUGH[verdict])).name == judge(Evidence(**evidence)).name == verdict


@pytest.mark.parametrize(("verdict", "part"), [(name, part) for name, parts in ENOUGH.items() for part in parts])
def test_each_part_of_the_evidence_is_needed(verdict, part):
    without = dataclasses.replace(Evidence(**ENOUGH[verdict]), **{part: getattr(Evidence(), part)})
    assert judge(without).name == ("unreproducible" if (verdict, part) == ("device", "repeats") else "unknown")


@pytest.mark.parametrize(
    ("evidence", "verdict", "says"),
    [
        ({}, "unknown", "nothing shows"),
        ({"not_replayed": "diagnose is off"}, "unknown", "diagnose is off"),
        ({"not_replayed": "diagnose is off", "divergence": RAN_AWAY}, "divergence", "grown"),
        ({"unfaithful": None}, "unreproducible", "traced or not"),
        ({"unfaithful": "a hook"}, "unknown", "a hook"),
        ({"repeats": True, "bad_input": True, "divergence": RAN_AWAY}, "data", "came in with the batch"),
        (ENOUGH["data"] | {"born_of_data": True, "divergence": RAN_AWAY}, "data", "this sample"),
        (ENOUGH["device"] | {"unlike_there": "its buffers differ"}, "unknown", "clean on rank 0, but its buffers"),
        (ENOUGH["device"] | {"unlike_there": "a collective", "cured_without": 2}, "data", "these samples"),
        (ENOUGH["numerics"] | {"clean_on": 1}, "unknown", "clean on rank 1"),
        (ENOUGH["numerics"] | {"origin_unseen": "a thread made it"}, "unknown", "a thread"),
        (ENOUGH["numerics"] | {"fp32_failure": "only bf16"}, "unknown", "only bf16"),
        (ENOUGH["data"] | {"fp32_failure": "only bf16"}, "data", "this sample"),
        (ENOUGH["data"] | {"unrest": "the loss has risen"}, "unknown", "may be diverging: the loss has risen"),
        (ENOUGH["precision"] | {"unrest": "the loss has risen"}, "precision", "fp32, but the run may be diverging"),
        (ENOUGH["data"] | {"unrest": "the loss has risen", "born_of_data": True}, "data", "this sample"),
        ({"repeats": True, "bad_input": True, "unrest": "the loss has risen"}, "data", "came in with the batch"),
        ({"repeats": True, "search_failure": "no donor"}, "unknown", "no donor"),
    ],
)
def test_what_is_said(evidence, verdict, says):
    found = judge(Evidence(**evidence))
    assert found.name == verdict and says in found.reason
