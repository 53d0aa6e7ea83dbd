"""Python imports this as it starts, because `sentinel-run`, `exec` or `enable` has put its folder on PYTHONPATH.

So the command stays the user's own, and argv, `__main__`, tracebacks and exit codes cannot differ.
Any Python 3 may run this file: keep to old syntax and the standard library.
"""

import os
import sys


class _WarnIfItTrains:
    """An import finder that finds nothing. Every torch optimizer imports Dynamo, and helpers seldom do."""

    def __init__(self, error: Exception) -> None:
        message = "ddp-sentinel: warning: nothing that %s runs is watched: it cannot import ddp_sentinel: %s\n"
        self._message = message % (sys.executable, error)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch._dynamo" and self._message and sys.stderr:
            sys.stderr.write(self._message)
            self._message = ""


def _arm_sentinel() -> None:
    try:
        from ddp_sentinel.cli import bootstrap
    except Exception as error:
        sys.meta_path.insert(0, _WarnIfItTrains(error))
    else:
        bootstrap.install()


def _run_shadowed_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)  # The import that is running this file expects to find one.


if __name__ == "sitecustomize":
    _folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
    try:
        _run_shadowed_sitecustomize()
    finally:
        _arm_sentinel()
