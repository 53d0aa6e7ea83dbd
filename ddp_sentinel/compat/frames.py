"""The Python stack, and the innermost line of the user's own code in it."""

import functools
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import torch

Site = tuple[str, int]

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_libraries: tuple[str, ...] = (
    TORCH_FOLDER,
    importlib.import_module(__name__.partition(".")[0]).__path__[0] + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<frozen",
    "<eval_with_key>",
)


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return not filename.startswith(_libraries)


def add_library(folder: str) -> None:
    """The code in this folder stands in for torch's own, so an origin is sought beyond it."""
    global _libraries
    _libraries = tuple(dict.fromkeys((*_libraries, folder + os.sep)))
    is_users.cache_clear()


def stack(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """The frames from the caller outwards."""
    frame = innermost or sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def users_line() -> Site | None:
    frame: FrameType | None = sys._getframe(2)  # No generator: this runs for every recorded call.
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def raising_line(error: BaseException) -> Site | None:
    """The innermost line of the user's own code that the exception has passed."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((site for site in reversed(lines) if is_users(site[0])), None)
