"""`ddp_sentinel.enable`: what a launcher of ours does to its workers, from inside the process. No torch here."""

import os
import sys
from typing import Any

from ddp_sentinel import config
from ddp_sentinel.cli import bootstrap, run_arguments
from ddp_sentinel.compat import place


def enable(**options: Any) -> None:
    """Watch whatever this process trains, and the Python processes that it starts from now on.

    Call it on every rank, or before the ranks are started. It may come before or after the import of torch and the
    building of the model. A second call only applies its options.

    Args:
        **options: Those of `wrap`, for every model. They beat the flags and variables; arguments of `wrap` beat them.

    Raises:
        OptionError: An option is unknown, or has a value that it cannot take. Nothing has changed then.
    """
    chosen = config.resolve(options)
    variables = {config.ENV_PREFIX + name.upper(): _as_text(getattr(chosen, name)) for name in options}
    os.environ.update(variables | run_arguments.absolute_paths(chosen))
    os.environ.setdefault(place.PROPOSAL_VARIABLE, place.new_run_name())
    bootstrap.add_to_path(os.environ)

    def start() -> None:
        from ddp_sentinel import api

        api.enable({name: getattr(chosen, name) for name in options if name == "on_incident"})

    hooks = bootstrap.install()
    hooks.after_import("torch", lambda _: hooks.after_own_imports(start))


def _as_text(value: Any) -> str:
    """Another process can be given a function only by its name."""
    if callable(value):
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
        return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is value else "off"
    return "off" if value is None else str(value)
