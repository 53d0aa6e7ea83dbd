"""The package's exceptions."""

from typing import Any


class SentinelError(Exception):
    """The root of every exception that ddp-sentinel raises."""


class OptionError(SentinelError, ValueError):
    """An option has an unknown name or a value that it cannot take."""


class UnsupportedModel(SentinelError, TypeError):
    """The object cannot be watched."""


class FormatError(SentinelError, ValueError):
    """A stored file is damaged, foreign, or from a newer release."""


class TrainingHalted(SentinelError):
    """Raised on every rank when training cannot go on.

    Attributes:
        incident: The `Incident` that says why.
    """

    def __init__(self, incident: Any) -> None:
        super().__init__(incident.summary)
        self.incident = incident

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


class ProtectionLost(BaseException):
    """What `strict` raises in an interactive session. Like KeyboardInterrupt, it must pass `except Exception`."""


class CannotReplay(Exception):
    """For the sentinel's own use: a step cannot be run again. The text becomes the reason of the verdict `unknown`."""
