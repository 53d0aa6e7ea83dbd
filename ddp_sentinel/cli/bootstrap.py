"""Inside a Python that has the sentinel turned on: watch whichever wrapper or optimizer the script builds.

Nothing here imports torch. A script may set variables that torch reads at import, so the hooks wait until the
script imports torch. The rest of the sentinel is loaded only when one of them fires, so a helper never pays for it.
"""

import functools
import os
import sys
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.cli.import_hooks import ImportHooks
from ddp_sentinel.compat.patches import PERMANENT
from ddp_sentinel.probes import LIBRARIES
from ddp_sentinel.provenance import data_files

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_WORKERS_ONLY = "DDP_SENTINEL_WORKERS_ONLY"
_LOADERS = {
    "torch.utils.data.dataloader": "DataLoader",
    "torchdata.stateful_dataloader.stateful_dataloader": "StatefulDataLoader",
}

UNSUPPORTED_CLASSES = {
    "torch.nn.parallel.data_parallel": ("DataParallel", "nn.DataParallel", "use DistributedDataParallel"),
    "megatron.core.distributed.distributed_data_parallel": (
        "DistributedDataParallel",
        "Megatron's DistributedDataParallel",
        "it reduces gradients in its own way",
    ),
}


def add_to_path(environ: MutableMapping[str, str], *, workers_only: bool = False) -> None:
    """Have every Python that starts with these variables call `install`.

    With `workers_only`, the first to import torch is known to be the rank, and leaves its own children alone.
    """
    remove_from_path(environ)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP_FOLDER, environ.get("PYTHONPATH")]))
    if workers_only:
        environ[_WORKERS_ONLY] = "1"


def remove_from_path(environ: MutableMapping[str, str]) -> None:
    environ.pop(_WORKERS_ONLY, None)
    entries = environ.get("PYTHONPATH", "").split(os.pathsep)
    if STARTUP_FOLDER in entries:
        environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != STARTUP_FOLDER)
        if not environ["PYTHONPATH"]:
            del environ["PYTHONPATH"]


@functools.cache
def install() -> ImportHooks:
    hooks = ImportHooks()
    sys.meta_path.insert(0, hooks)
    for library in LIBRARIES:
        for entry in library.entries:
            hooks.after_import(library.module, functools.partial(_hook_entry, entry))
    for module, (name, title, remark) in UNSUPPORTED_CLASSES.items():
        warn = functools.partial(_warn_unwatched, f"{title} is not supported, so it is not watched: {remark}")
        hooks.after_import(module, functools.partial(_after_init, name, warn))
    hooks.after_import("datasets.builder", functools.partial(_after_init, "DatasetBuilder", data_files.note_builder))
    hooks.after_import("torch.optim.optimizer", _hook_optimizers)
    for module, name in _LOADERS.items():
        hooks.after_import(module, functools.partial(_hook_loaders, name))
    hooks.after_import("torch", lambda _: remove_from_path(os.environ) if _WORKERS_ONLY in os.environ else None)
    return hooks


def _is_in_loader() -> bool:
    return sys.modules["torch.utils.data"].get_worker_info() is not None


def _hook_loaders(class_name: str, module: ModuleType) -> None:
    """A script may start to iterate before it builds its model."""
    owner, has_fired = getattr(module, class_name), False
    original = owner.__iter__

    @functools.wraps(original)
    def __iter__(loader: Any) -> Any:
        nonlocal has_fired
        if not has_fired and not _is_in_loader():
            has_fired = True
            with console.best_effort("following loaders"):
                from ddp_sentinel import api

                api.prepare()
        return original(loader)

    PERMANENT.replace(owner, "__iter__", __iter__)


def _hook_optimizers(module: ModuleType) -> None:
    """The constructor adds each group by the first method. A copy or an unpickled optimizer is built by the second."""
    _after_init("Optimizer", lambda optimizer: _notice(optimizer, -1), module, "add_param_group")
    _after_init("Optimizer", lambda optimizer: _notice(optimizer, 0), module, "__setstate__")


def _notice(optimizer: Any, first_new_group: int) -> None:
    if not sys.modules["torch"].compiler.is_compiling() and not _is_in_loader():
        with console.best_effort("finding the optimizer's model", protects=True):
            from ddp_sentinel import api

            api.adopt_owners(optimizer, getattr(optimizer, "param_groups", [])[first_new_group:])


def _adopt(model: Any) -> None:
    with console.best_effort("watching the model", protects=True):
        from ddp_sentinel import api

        api.adopt(model)


def _warn_unwatched(message: str, _: object) -> None:
    from ddp_sentinel.node import channel

    try:  # The launcher prints the warning once, and on the terminal even if the ranks' output is redirected.
        channel.send(os.environ[channel.LAUNCHER_VARIABLE], {"warning": message}, timeout=2.0)
    except (OSError, KeyError):
        console.warn_once(message, message)


def _after_init(class_name: str, action: Callable[[Any], None], module: ModuleType, method: str = "__init__") -> None:
    owner = getattr(module, class_name)
    original = getattr(owner, method)

    @functools.wraps(original)
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        action(self)

    PERMANENT.replace(owner, method, build)


def _hook_entry(name: str, module: ModuleType) -> None:
    """Adopt each model that this class or function wraps."""
    original = getattr(module, name)
    if isinstance(original, type):
        _after_init(name, _adopt, module)
        if "__setstate__" in vars(original):  # A deep copy or an unpickled model is built there.
            _after_init(name, _adopt, module, "__setstate__")
        return

    @functools.wraps(original)  # This also carries over `fully_shard.state`.
    def entry(module: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        _adopt(module[0] if isinstance(module, (list, tuple)) else module)
        return result

    # A script that calls `enable` has its imports behind it, and so has a worker that was forked from the launcher.
    for holder in list(sys.modules.values()):
        members = object.__getattribute__(holder, "__dict__") if issubclass(type(holder), ModuleType) else {}
        for alias in [alias for alias, member in list(members.items()) if member is original]:
            PERMANENT.replace(holder, alias, entry)
