"""Process-wide switches that change what an op computes."""

import contextlib
import functools
import platform
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ddp_sentinel.capsule.values import constant
from ddp_sentinel.version import VERSION

FULL_PRECISION = {"float32_matmul_precision": "highest", "cudnn_allow_tf32": False}
_MATMUL = torch.backends.cuda.matmul


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    statement: str
    """The Python that sets it, with braces for the value."""


def _attribute(path: str) -> Switch:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch.backends)
    return Switch(
        lambda: getattr(owner, name), lambda value: setattr(owner, name, value), f"torch.backends.{path} = {{!a}}"
    )


def _functions(name: str) -> Switch:
    return Switch(getattr(torch, f"get_{name}"), getattr(torch, f"set_{name}"), f"torch.set_{name}({{!a}})")


_SWITCHES = {
    "float32_matmul_precision": _functions("float32_matmul_precision"),
    "cudnn_allow_tf32": _attribute("cudnn.allow_tf32"),
    "cudnn_enabled": _attribute("cudnn.enabled"),
    "cudnn_benchmark": _attribute("cudnn.benchmark"),
    "cudnn_deterministic": _attribute("cudnn.deterministic"),
    "mkldnn_enabled": _attribute("mkldnn.enabled"),
    "fp16_reduced_precision_reduction": _attribute("cuda.matmul.allow_fp16_reduced_precision_reduction"),
    "bf16_reduced_precision_reduction": _attribute("cuda.matmul.allow_bf16_reduced_precision_reduction"),
    "deterministic_debug_mode": _functions("deterministic_debug_mode"),
    "default_dtype": Switch(
        lambda: str(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(constant(name)),
        "torch.set_default_dtype({})",
    ),
    # The order of a CPU reduction, and so its bits, depend on this.
    "threads": _functions("num_threads")._replace(write=lambda number: torch.set_num_threads(min(number, 1024))),
}


def current() -> dict[str, Any]:
    found = {}
    for name, (read, _, _) in _SWITCHES.items():
        # The TF32 getters raise once a script has used torch's newer, per-backend switches.
        with contextlib.suppress(RuntimeError, AttributeError):
            found[name] = read()
    if "float32_matmul_precision" not in found:
        tf32 = getattr(_MATMUL, "fp32_precision", None) == "tf32"
        found["float32_matmul_precision"] = "high" if tf32 else "highest"
    return found


@contextlib.contextmanager
def applied(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """Set the switches for a while. Yields the names of those that this torch would not take."""
    before, refused = current(), []
    with contextlib.ExitStack() as restore:
        for name, (read, write, _) in _SWITCHES.items():
            if name in settings and name in before and settings[name] != before[name]:
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # torch only warns of some bad values, and quotes them raw.
                        write(settings[name])
                    restore.callback(write, before[name])
                    taken = read() == settings[name]
                except (RuntimeError, TypeError, ValueError):
                    taken = False
                if not taken:
                    refused.append(name)
        yield refused


def statements(names: Container[str]) -> list[str]:
    """Python that sets these switches as they are now. The values are torch's, so no capsule's text is in it."""
    return [_SWITCHES[name].statement.format(value) for name, value in current().items() if name in names]


def versions() -> dict[str, Any]:
    found: dict[str, Any] = {
        "torch": str(torch.__version__),
        "ddp_sentinel": VERSION,
        "python": platform.python_version(),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
    }
    if torch.cuda.is_initialized():
        found.update(cuda=torch.version.cuda, cudnn=torch.backends.cudnn.version(), gpu=torch.cuda.get_device_name())
    return found
