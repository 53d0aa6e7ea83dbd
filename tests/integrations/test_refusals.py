"""What cannot be watched is said so. tests/cli has the warnings of `sentinel-run`."""

import subprocess
import sys

import pytest
import torch

import ddp_sentinel
from ddp_sentinel.errors import OptionError, UnsupportedModel
from ddp_sentinel.integrations.callback_state import CallbackState

pytestmark = pytest.mark.frameworks


def test_wrap_refuses_data_parallel():
    with pytest.raises(UnsupportedModel, match="use DistributedDataParallel"):
        ddp_sentinel.wrap(torch.nn.DataParallel(torch.nn.Linear(2, 2)))


def test_wrap_refuses_megatrons_own_reducer():
    # A stand-in with the real names: Megatron is no dependency of the tests.
    module = "megatron.core.distributed.distributed_data_parallel"
    engine = type("DistributedDataParallel", (torch.nn.Module,), {"__module__": module})
    with pytest.raises(UnsupportedModel, match="reduces gradients in its own way"):
        ddp_sentinel.wrap(type("UsersOwn", (engine,), {})())


def test_a_callback_refuses_a_wrong_option_when_it_is_built():
    with pytest.raises(OptionError, match="did you mean policy"):
        CallbackState({"polcy": "halt"})


@pytest.mark.parametrize("extra", ["lightning", "transformers"])
def test_a_missing_framework_names_its_extra(extra):
    script = f"import sys; sys.modules[{extra!r}] = None; import ddp_sentinel.integrations.{extra}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert f"pip install 'ddp-sentinel[{extra}]'" in result.stderr.splitlines()[-1]
