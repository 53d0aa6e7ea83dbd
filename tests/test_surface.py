"""The released surface. Names may be added to these lists; none may leave them."""

import argparse
import dataclasses
import importlib
import inspect
import pickle
from pathlib import Path

import pytest
from torch import nn

import ddp_sentinel
from ddp_sentinel import config, errors, incident
from ddp_sentinel.cli import main, replay, run, run_arguments
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.ranks, pytest.mark.launcher, pytest.mark.frameworks]

ROOT = Path(__file__).parent.parent
DEFAULTS = {
    "policy": "skip",
    "max_skips": 10,
    "spikes": "observe",
    "spike_factor": 1000.0,
    "min_scale": 2.0**-16,
    "check_eval": False,
    "strict": False,
    "diagnose": "auto",
    "diagnose_seconds": 60.0,
    "capsules": "auto",
    "max_capsule_gib": 20.0,
    "out_dir": "sentinel-runs",
    "max_incidents": 1000,
    "on_incident": None,
    "metrics_port": None,
    "metrics_host": "127.0.0.1",
    "metrics_linger": None,
    "pushgateway": None,
    "metrics_textfile": None,
}
COMMANDS = {
    "exec": "",
    "list": "--all --json --out-dir",
    "show": "--json --out-dir",
    "report": "-o --output --out-dir",
    "replay": "--rank --device --fp32 --trace --import --out-dir",
    "doctor": "--wrapper --nproc --device --timeout --out-dir",
}
COUNTERS = """steps skipped_steps incidents blamed verdicts scaler_overflows scaler_backoffs scaler_growths
    non_finite_evaluations own_seconds errors rank_cpu_seconds"""
GAUGES = """last_incident_timestamp_seconds halted gradient_norm loss loss_scale steps_since_update halt_blamed
    overflow_headroom_bits gradient_underflow_ratio update_rounded_away_ratio heartbeat_timestamp_seconds
    rank_memory_bytes host_available_memory_bytes rank_info diverging"""
RECORDS = {
    incident.Incident: """step kind action summary culprits victims id run time model world_size halt_reason
        loss_scale history parameter_norms diagnosis format job_step""",
    incident.Culprit: """rank host device stage micro_batch parameters samples origin verdict reason advice chain
        batch candidates buffers loss gradient_norm compiled_only resources capsule""",
    incident.Sample: "index source key row source_row worker position fields together tags",
    incident.Origin: "op module file line source operands dtype stage",
}


def arguments_of(function):
    return list(inspect.signature(function).parameters)


def test_exports():
    names = "Incident MetricsCollector OptionError QuarantineSampler Sentinel SentinelError TrainingHalted of tag wrap"
    names += " enable"
    assert set(names.split()) <= set(ddp_sentinel.__all__)
    assert all(callable(getattr(ddp_sentinel, name)) for name in ddp_sentinel.__all__)
    assert isinstance(ddp_sentinel.__version__, str)


def test_arguments():
    assert arguments_of(ddp_sentinel.wrap) == ["model", "options"] and arguments_of(ddp_sentinel.of) == ["model"]
    assert arguments_of(ddp_sentinel.enable) == ["options"]
    assert arguments_of(ddp_sentinel.tag) == ["source", "details"]
    assert arguments_of(ddp_sentinel.QuarantineSampler)[:4] == ["sampler", "path", "dataset", "min_count"]
    assert arguments_of(ddp_sentinel.Sentinel.load_state_dict) == ["self", "state"]


def test_exceptions():
    bases = {"OptionError": ValueError, "FormatError": ValueError, "UnsupportedModel": TypeError}
    for name, base in (bases | {"TrainingHalted": Exception}).items():
        assert issubclass(getattr(errors, name), base) and issubclass(getattr(errors, name), errors.SentinelError)
    halt = ddp_sentinel.TrainingHalted(ddp_sentinel.Incident(3, "spike", "halted", "why"))
    assert str(halt) == "why" and pickle.loads(pickle.dumps(halt)).incident == halt.incident


@pytest.mark.parametrize("record", RECORDS)
def test_the_fields_of_an_incident_keep_their_order(record):
    released = RECORDS[record].split()
    assert [field.name for field in dataclasses.fields(record)][: len(released)] == released


def use_a_sentinel():
    model = ddp_sentinel.wrap(nn.Linear(1, 1), max_skips=3)
    sentinel = ddp_sentinel.of(model)
    assert isinstance(sentinel, ddp_sentinel.Sentinel)
    assert (sentinel.step, sentinel.last_incident, sentinel.options.max_skips) == (0, None, 3)
    state = {"format": 1, "step": 7, "skips_in_a_row": 2, "baseline": [1.0]}
    sentinel.load_state_dict(state)
    assert sentinel.step == 7 and state.items() <= sentinel.state_dict().items()
    sentinel.close()


def test_a_sentinels_documented_names():
    assert run_ranks(0, use_a_sentinel).codes == [0]


def test_the_capsule_reader():
    from ddp_sentinel.autopsy.capsule import Capsule

    capsule = Capsule(next((ROOT / "tests" / "fixtures" / "format1" / "fp16-overflow").rglob("capsule-rank1")))
    assert capsule.batch() and "cpu" in capsule.rng()


def test_the_callbacks_and_their_state_keys():
    lightning, transformers = (
        importlib.import_module(f"ddp_sentinel.integrations.{name}") for name in ("lightning", "transformers")
    )
    assert transformers.STATE_KEY == "ddp_sentinel" and transformers.SentinelCallback(policy="halt")
    callback = lightning.SentinelCallback(policy="halt")
    assert callback.state_key == "SentinelCallback"


def lightning_state():
    from types import SimpleNamespace

    from ddp_sentinel.integrations.lightning import SentinelCallback

    callback, model = SentinelCallback(), nn.Linear(1, 1)
    sentinel = {"format": 1, "step": 9, "skips_in_a_row": 0, "baseline": []}
    callback.load_state_dict({"sentinel": sentinel, "totals": {"skipped_steps": 2, "incidents": 3}})
    callback.on_fit_start(SimpleNamespace(strategy=SimpleNamespace(model=model)), model)
    return ddp_sentinel.of(model).step, callback.state_dict()


def test_a_callbacks_saved_state():
    ((step, state),) = run_ranks(0, lightning_state)
    assert step == state["sentinel"]["step"] == 9 and state["totals"] == {"skipped_steps": 2, "incidents": 3}


def flags_of(parser):
    return {flag for action in parser._actions for flag in action.option_strings}


def test_commands_and_their_flags():
    (commands,) = [a.choices for a in main.build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for name, flags in COMMANDS.items():
        assert set(flags.split()) <= flags_of(commands[name]), name
    scripts = (ROOT / "pyproject.toml").read_text()
    assert 'sentinel-run = "ddp_sentinel.cli.run:main"' in scripts
    assert 'ddp-sentinel = "ddp_sentinel.cli.main:main"' in scripts


def test_each_option_is_an_argument_a_flag_and_a_variable():
    assert DEFAULTS.items() <= dataclasses.asdict(config.resolve({}, {})).items()
    flags, of_exec = flags_of(run_arguments.build_parser()), flags_of(run_arguments.option_flags())
    assert {"--nproc", "--version", "--termination-log", "--termination_log"} <= flags
    for name in DEFAULTS:
        assert {f"--{name}", f"--{name.replace('_', '-')}"} <= flags & of_exec
        with pytest.raises(ddp_sentinel.OptionError, match=f"DDP_SENTINEL_{name.upper()} must be"):
            config.resolve({}, {f"DDP_SENTINEL_{name.upper()}": "\0"})


@pytest.mark.parametrize("name", ["RUN_ID", "DEBUG"])
def test_variables_that_are_no_option(name):
    assert any(f'"DDP_SENTINEL_{name}"' in file.read_text() for file in (ROOT / "ddp_sentinel").rglob("*.py"))
    assert run_arguments.TERMINATION_LOG_VARIABLE == "DDP_SENTINEL_TERMINATION_LOG"


def test_exit_codes():
    def halted_with(verdict):
        return incident.Incident(0, "non_finite", "halted", culprits=[incident.Culprit(0, verdict=verdict)]).exit_code

    assert [halted_with(verdict) for verdict in ("data", "unknown", "device", "unreproducible")] == [65, 65, 75, 75]
    assert (run.EXIT_USAGE, main.EXIT_ERROR, main.EXIT_INTERRUPTED, main.EXIT_BROKEN_PIPE) == (2, 2, 130, 141)
    assert (replay.EXIT_REPRODUCED, replay.EXIT_NOT_REPRODUCED, replay.EXIT_CANNOT_RUN) == (0, 1, 3)


def test_metric_names():
    found = {(family.name, family.type) for family in ddp_sentinel.MetricsCollector().describe()}
    for kind, names in (("counter", COUNTERS), ("gauge", GAUGES)):
        assert {(f"ddp_sentinel_{name}", kind) for name in names.split()} <= found
