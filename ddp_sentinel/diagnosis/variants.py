"""A step with another batch: other tensors, and the sizes that the loop had read from them."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Size, Tensor

from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.errors import CannotReplay
from ddp_sentinel.probes.base import IsolatedModels
from ddp_sentinel.recording.arguments import decode, encode
from ddp_sentinel.recording.graph import Call, Value
from ddp_sentinel.replay.program import Program
from ddp_sentinel.replay.replayer import Observer, Trial

_LARGEST_DIMENSION_NUMBER = 3
_LONGEST_LIST_READ = 4096


class Variant(Observer):
    def __init__(self, program: Program, *, compiled: bool) -> None:
        self._program, self._compiled = program, compiled
        self._tensors: dict[Value, Tensor] = {}
        self._changes: dict[Any, set[Any]] = collections.defaultdict(set)
        """What each number or tuple of numbers has become. One with several meanings is left as it is."""
        self._keywords: dict[tuple[str, Any], Any] = {}
        self._functions: dict[Call, Any] = {}

    def trial(self) -> Trial:
        return Trial(self._program, self._tensors, self, compiled=self._compiled, optional=True)

    def put(self, value: Value, tensor: Tensor) -> None:
        """Rows were exchanged, so every size is as it was."""
        self._tensors[value] = tensor

    def repeat_rows(self, readers: dict[Call, set[Value]], rows: list[int]) -> None:
        """Each of these calls gets these rows of its values. They exist only while the replay runs."""
        for call, values in readers.items():
            picked = [value in values for value in call.inputs]
            self._functions[call] = functools.partial(_with_rows, call.function, picked, rows)

    def replace(self, value: Value, tensor: Tensor) -> None:
        before = value.held
        assert before is not None
        if tensor.dim() != before.dim():
            raise CannotReplay("other samples make a batch with other fields")
        self._tensors[value] = tensor.detach().to(before.device, before.dtype)
        self.note_array(before, tensor)

    def note_array(self, before: Tensor, after: Tensor) -> None:
        for old, new in zip(before.shape, after.shape, strict=False):
            self._changes[old].add(new)
        if before.dim() == after.dim() <= 1 and before.numel() <= _LONGEST_LIST_READ and not before.is_floating_point():
            self.note_number("", before.tolist(), after.tolist())

    def note_number(self, name: str, before: Any, after: Any) -> None:
        if type(before) is type(after) is list:
            if all(type(item) in (int, float) for item in (*before, *after)):
                self._changes[tuple(before)].add(tuple(after))
        elif list not in (type(before), type(after)):
            self._changes[before].add(after)
            self._keywords[name, before] = after

    @contextlib.contextmanager
    def watching(self, models: IsolatedModels) -> Iterator[None]:
        """Only now do the calls change: the same program may fill in for other ranks before this trial's turn."""
        with Patches() as patches:
            for call in self._program.calls if self._changes else ():
                for part in ("args", "kwargs"):
                    patches.on_undo(functools.partial(setattr, call, part, getattr(call, part)))
                    setattr(call, part, self._updated(getattr(call, part)))
            for call, function in self._functions.items():
                patches.on_undo(functools.partial(setattr, call, "function", call.function))
                call.function = function
            yield

    def _updated(self, item: Any, name: Any = None) -> Any:
        kind = type(item)
        if kind in (int, float) and (name, item) in self._keywords:
            return self._keywords[name, item]
        if kind is int and abs(item) > _LARGEST_DIMENSION_NUMBER:  # A negative one counts from the end.
            return self._changed(item, item) if item > 0 else -self._changed(-item, -item)
        if kind in (tuple, list, Size):
            is_numbers = len(item) > 1 and all(type(part) in (int, float) for part in item)
            whole = self._changed(tuple(item), None) if is_numbers else None
            return kind(whole or [self._updated(part) for part in item])
        if kind is dict:
            return {key: self._updated(part, key) for key, part in item.items()}
        return slice(*self._updated([item.start, item.stop, item.step])) if kind is slice else item

    def _changed(self, before: Any, otherwise: Any) -> Any:
        meanings = self._changes.get(before, ())
        return next(iter(meanings)) if len(meanings) == 1 else otherwise


def _with_rows(function: Any, picked: list[bool], rows: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """`picked` has an entry for each tensor among the arguments, in the order in which `encode` finds them."""
    wanted = iter(picked)

    def given(tensor: Tensor) -> Any:
        return tensor[rows] if next(wanted, False) and tensor.shape[:1] == (len(rows),) else tensor

    args, kwargs = decode(encode((args, kwargs), given), given)  # type: ignore[arg-type]
    return function(*args, **kwargs)
