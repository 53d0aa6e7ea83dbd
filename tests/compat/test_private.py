"""Every private torch name in use is declared, and one that has moved is refused by name."""

import ast
from pathlib import Path

import pytest

import ddp_sentinel
from ddp_sentinel import api
from ddp_sentinel.compat import private
from tests.support.jobs import NAN, ROWS, Job
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks

# The code works without these, or needs them only in a release that has them.
OPTIONAL = {
    "_local_tensor",
    "_reset_iter_state",
    "_fsdp_param_groups",
    "_get_backend",
    "_timeout",
    "_get_sequence_number_for_group",
}
OF_OTHER_LIBRARIES = {"_cast_inputs_half", "_prepare_ex_iterable_for_iteration", "_state_dict", "_ex_iterable"}
PYTHONS_OWN = {"_getframe", "_current_frames", "_exit", "_fields", "_make", "_replace", "_asdict", "_actions"}
MODULES = {"_C", "_utils", "_autograd"}


def test_no_declared_name_has_moved():
    assert api.missing_torch_names() == []


def test_every_private_name_in_use_is_declared():
    api.missing_torch_names()
    used, ours = set(), set()
    for file in Path(ddp_sentinel.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())) if file.parent.name != "cli" else ():
            if isinstance(node, ast.FunctionDef) and node.args.args[:1] and node.args.args[0].arg == "self":
                ours.add(node.name)
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                (ours if getattr(node.value, "id", None) == "self" else used).add(node.attr)
    declared = {name for names in private.DECLARED.values() for _, name in names}
    assert len(used & declared) > 50
    assert used - ours - declared - OPTIONAL - OF_OTHER_LIBRARIES - PYTHONS_OWN - MODULES == set()


def on_a_torch_without_a_name(purpose, wrapper):
    private.declare(purpose, {"torch.nn.parallel.distributed": "_moved_away"})
    try:
        return Job(wrapper, plant={(0, ROWS): NAN}).run()
    except ddp_sentinel.SentinelError as error:
        return str(error)


@pytest.mark.parametrize(
    ("purpose", "wrapper"), [("protection", "plain"), ("DDP", "ddp"), ("FSDP1", "fsdp1"), ("FSDP2", "fsdp2")]
)
def test_a_name_that_protection_needs_is_refused(purpose, wrapper):
    assert (
        "lacks torch.nn.parallel.distributed._moved_away"
        in run_ranks(1, on_a_torch_without_a_name, purpose, wrapper)[0]
    )


@pytest.mark.parametrize(("purpose", "wrapper"), [("replay", "plain"), ("FSDP2 replay", "fsdp2")])
def test_a_name_that_only_replays_need_costs_only_them(purpose, wrapper):
    results = run_ranks(1, on_a_torch_without_a_name, purpose, wrapper)
    assert results[0].finite and results[0].culprit.samples[0].index == ROWS
    assert "_moved_away: bad steps are not diagnosed" in results.log


def test_another_librarys_names_do_not_matter():
    assert run_ranks(1, on_a_torch_without_a_name, "FSDP1", "ddp")[0].culprit.verdict == "data"
