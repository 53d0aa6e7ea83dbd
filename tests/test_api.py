"""Options, bad input and saved state."""

import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import ddp_sentinel
from ddp_sentinel import config
from ddp_sentinel.hooks import runtime
from tests.support.jobs import NAN, ROWS, Job, Net, parallel, watch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


def test_importing_changes_nothing_and_loads_no_torch():
    code = "import sys, ddp_sentinel; ddp_sentinel.tag('a'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60, check=False).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "skp"}, "policy must be one of skip, drop, halt, observe, not 'skp'"),
        ({"polcy": "skip"}, "did you mean policy"),
        ({"max_skips": -1}, "at least 0"),
        ({"max_skips": 1.5}, "whole number"),
        ({"max_skips": True}, "whole number"),
        ({"metrics_port": 70000}, "from 0 to 65535"),
        ({"spike_factor": math.nan}, "a number"),
        ({"out_dir": ""}, "not empty"),
        ({"on_incident": 3}, "a function"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_hooked(options, message):
    model = Net()
    with pytest.raises(ddp_sentinel.OptionError, match=message):
        ddp_sentinel.wrap(model, **options)
    assert not model._forward_hooks


@pytest.mark.parametrize(
    ("thing", "message"), [(Net, "not type"), (None, "not NoneType"), (nn.DataParallel(Net()), "use Dist")]
)
def test_what_cannot_be_watched_is_refused(thing, message):
    with pytest.raises(ddp_sentinel.SentinelError, match=message):
        ddp_sentinel.wrap(thing)


def test_argument_beats_variable_beats_default():
    variables = {
        "DDP_SENTINEL_POLICY": " Halt",
        "DDP_SENTINEL_MAX_SKIPS": "3",
        "DDP_SENTINEL_METRICS_PORT": "tcp://x:1",
    }
    options = config.resolve({"max_skips": 5}, variables)
    assert (options.policy, options.max_skips, options.spikes, options.metrics_port) == ("halt", 5, "observe", None)
    with pytest.raises(ddp_sentinel.OptionError, match="DDP_SENTINEL_SPIKES"):
        config.resolve({}, {"DDP_SENTINEL_SPIKES": "loud"})


def wraps_again():
    module = ddp_sentinel.wrap(Net(), max_skips=2)
    model = parallel(module, "ddp")
    compiled = torch.compile(model, backend="eager")
    assert ddp_sentinel.wrap(model, spikes="off") is model and ddp_sentinel.wrap(compiled, policy="halt") is compiled
    (sentinel,) = runtime.current.sentinels()
    assert ddp_sentinel.of(module) is ddp_sentinel.of(compiled) is sentinel
    with pytest.raises(ddp_sentinel.SentinelError, match="not watched"):
        ddp_sentinel.of(Net())
    return sentinel.options.max_skips, sentinel.options.spikes, sentinel.options.policy


def test_a_second_wrap_applies_its_options_and_adds_no_sentinel():
    assert run_ranks(1, wraps_again) == [(2, "off", "halt")]


STATE_OF_FORMAT_1 = '{"format": 1, "step": 400, "skips_in_a_row": 0, "baseline": [1.0, 1.5, 0.5]}'


def resumed():
    def load(model, step):
        sentinel = ddp_sentinel.of(model)
        if step == 0:
            for bad in ({}, {"format": 2}, None):
                with pytest.raises(ddp_sentinel.SentinelError):
                    sentinel.load_state_dict(bad)
            sentinel.load_state_dict(json.loads(STATE_OF_FORMAT_1))
            assert sentinel.state_dict().items() >= json.loads(STATE_OF_FORMAT_1).items()

    return Job(plant={(1, 2 * ROWS): NAN}, between_steps=load)


def test_saved_state_carries_the_step_count():
    assert [incident.step for incident in watch(2, resumed)[0].incidents] == [402]


def with_a_file_for_out_dir():
    open("taken", "w").close()
    return Job(plant={(1, 0): NAN, (1, 2 * ROWS): NAN}, options={"out_dir": "taken/runs", "capsules": "off"})


def test_an_unwritable_out_dir_gets_one_warning_and_the_job_stays_protected():
    results = watch(2, with_a_file_for_out_dir)
    assert results.log.count("cannot write incidents") == 1 and results.log.count("skipped on both ranks") == 2
    assert all(result.finite for result in results)
