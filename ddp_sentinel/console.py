"""Messages on stderr, which do not depend on how the job has set up `logging`. A closed stderr is no error."""

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence

PREFIX = "ddp-sentinel: "
_said: set[str] = set()
error_count = unprotected_count = 0
on_lost_protection: Callable[[str], None] | None = None
"""Set by a higher layer, which can reach the other ranks."""
_log = logging.getLogger("ddp_sentinel")
_log.addHandler(logging.NullHandler())


def printable(text: object) -> str:
    """Escape what a terminal would obey or could not encode, so that users' text stays text on one line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def write(block: str) -> None:
    """Write lines that are already printable in one call, so that other ranks' output does not cut them."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(block + "\n")
        sys.stderr.flush()


def say(message: str) -> None:
    write(PREFIX + printable(message))


def warn_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        say("warning: " + message)


def lose_protection(topic: str, message: str) -> None:
    """Count a case in which a NaN could reach the weights unseen, and tell of the first of each topic.

    Under `strict` this does not return, so call it before the update that it is about.
    """
    global unprotected_count
    unprotected_count += 1
    warn_once(topic, f"not protected: {message}")
    if on_lost_protection:
        on_lost_protection(message)


def debug(error: BaseException) -> None:
    if os.environ.get("DDP_SENTINEL_DEBUG"):
        write("".join(traceback.format_exception(error)))


def is_device_assert(error: BaseException) -> bool:
    return "device-side assert triggered" in str(error)


def note_failure(part: str, error: BaseException) -> None:
    """Count and log a failure of the sentinel's own. The first in each part is also printed."""
    global error_count
    if is_device_assert(error):  # Training does not go on: the job's next kernel raises it again.
        return
    error_count += 1
    debug(error)
    topic = f"failure in {part}"
    _log.log(logging.DEBUG if topic in _said else logging.WARNING, "%s failed", part, exc_info=error)
    warn_once(topic, f"{part} failed, and training goes on: {type(error).__name__}: {error}")


class best_effort:
    """An exception inside this block costs the named part, never the job. Never put a collective inside."""

    def __init__(self, part: str, *, protects: bool = False) -> None:
        """With `protects`, the part is needed to keep a bad step from the model, and not only to report it."""
        self._part, self._protects = part, protects

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or not isinstance(error, Exception):
            return False
        note_failure(self._part, error)
        if self._protects and not is_device_assert(error):
            lose_protection(f"protection in {self._part}", f"without {self._part}, a bad step may reach the model")
        return True


def clip(value: object, limit: int) -> str:
    """Shorten from the middle: a path's telling part is its end, a sentence's its start."""
    text = str(value)
    if len(text) <= limit:
        return text
    head = (limit - 3) * 2 // 3
    return f"{text[:head]}...{text[head + 3 - limit :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[object], limit: int) -> str:
    """Such as "a, b, c and 5 more"."""
    shown = ", ".join(clip(item, 100) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
