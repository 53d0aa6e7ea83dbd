"""Record a replay of the failed micro-batch into a capsule. Nothing here raises into the replay."""

import contextlib
import functools
import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ddp_sentinel import console
from ddp_sentinel.capsule import allowed_ops, values
from ddp_sentinel.capsule.origin_mark import OriginMark, users_line
from ddp_sentinel.capsule.transcript import Transcript
from ddp_sentinel.capsule.values import Unrecordable
from ddp_sentinel.capsule.writer import Contents, OverLimit, Writer, digest
from ddp_sentinel.compat import ops
from ddp_sentinel.compat.tensors import holds_data, is_wrapper, past_modes
from ddp_sentinel.compat.trees import instances_in, map_arguments
from ddp_sentinel.probes.choice import is_called_by_wrapper


class CapsuleRecorder(TorchDispatchMode):
    """Run the micro-batch's forward and backward inside `with`, then call `finish` or `abandon`.

    `names` maps the `id` of parameters and buffers to their names. `deadline` is on the clock of `time.monotonic`.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        folder: Path,
        contents: Contents,
        names: Mapping[int, str] | None = None,
        max_bytes: float = math.inf,
        deadline: float = math.inf,
        origin: OriginMark | None = None,
    ) -> None:
        super().__init__()
        self._origin = origin
        self._origin_position: int | None = None
        self._order = 0
        self.failure: str | None = None
        """Why no capsule was saved."""
        self._names = {id(tensor): f"batch{_path(name)}" for name, tensor in contents.batch.items()} | dict(names or {})
        self._lock = threading.RLock()  # Backward runs on a thread for each device.
        self._thread = threading.local()
        self._watched: dict[int, tuple[torch.Tensor, Any]] = {}
        self._gradient_norms: list[str] = []
        self._left_out: Counter[str] = Counter()
        self._writer: Writer | None = None
        with self._bookkeeping():
            self._writer = Writer(Path(folder), contents, max_bytes, deadline)
            self._transcript = Transcript(self._writer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._writer is None or getattr(self._thread, "busy", False):
            return func(*args, **kwargs)
        if ops.only_views(func, args) and id(args[0]) not in self._names:
            self._order += 1
            with past_modes():
                return func(*args, **kwargs)
        call = fit = None
        with self._bookkeeping():
            self._watch_parameters([*args, *kwargs.values()])
            if any(map(is_wrapper, types)):
                return NotImplemented  # The subclass unwraps itself, and its ops on plain tensors come back here.
            call = self._before(func, args, kwargs)
            self._order += 1
            if call is not None and self._origin is not None:
                fit = self._origin.fit(func, args, kwargs, self._order)
        result = func(*args, **kwargs)
        if self._writer is not None:
            with self._bookkeeping():
                position = self._writer.instructions
                self._after(func, args, kwargs, call, result)
                written = self._writer.instructions > position
                if fit and written and self._origin and self._origin.accepts(fit, func, args, kwargs, result):
                    self._origin_position = position
        return result

    def __exit__(self, *exception: Any) -> None:
        for _, handle in self._watched.values():
            handle.remove()
        self._watched.clear()
        super().__exit__(*exception)

    def finish(self, loss: torch.Tensor | None) -> bool:
        """Close the capsule, and say whether it was saved."""
        with self._bookkeeping():
            if self._writer is not None:
                recorded: dict[str, Any] = {"gradient_norms": self._gradient_norms}
                if loss is not None:
                    loss = _local(loss)
                    self._writer.add_instruction({"do": "loss", "value": values.encode(loss, self._transcript.read)})
                    recorded.update(loss=str(values.shown_value(loss)), loss_sha256=digest(loss))
                self._commit("step", recorded)
                return True
        return False

    def abandon(self, reason: str = "the replay failed") -> None:
        """Remove what has been written. After `finish` this does nothing."""
        with self._lock:
            writer, self._writer = self._writer, None
            if writer is not None:
                self.failure = reason
                writer.discard()

    def _finish_with_op(self, origin: tuple[Any, Any, Any] | None) -> bool:
        with self._bookkeeping():
            if self._writer is not None:
                if origin is not None:
                    op, args, kwargs = origin
                    if not allowed_ops.is_allowed(str(op)):
                        raise OverLimit(f"no capsule may call {op}")
                    named = {name: map_arguments(_local, value) for name, value in (kwargs or {}).items()}
                    call = self._transcript.begin_call(ops.traits(op), map_arguments(_local, args), named)
                    self._transcript.devices.update(str(tensor.device) for tensor in instances_in([args, named]))
                    self._writer.add_instruction({**call, "results": []})
                self._commit("batch" if origin is None else "op", {})
                return True
        return False

    def _commit(self, holds: str, recorded: dict[str, Any]) -> None:
        assert self._writer is not None
        accelerators = [device for device, _ in self._transcript.devices.most_common() if device != "cpu"]
        device = accelerators[0] if accelerators else "cpu"
        origin = self._origin_position
        self._writer.commit(holds=holds, device=device, recorded=recorded, left_out=dict(self._left_out), origin=origin)
        self._writer = None

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """Ops run in here are not recorded, and a failure costs only the capsule."""
        with self._lock:
            self._thread.busy = True
            try:
                yield
            except Exception as error:
                reason = getattr(error, "strerror", None) or str(error)
                self.abandon(reason)
                self.failure = self.failure or reason
                if isinstance(error, OSError):
                    console.warn_once("capsule", f"a capsule could not be written: {reason}")
                elif not isinstance(error, (OverLimit, Unrecordable)):
                    console.note_failure("saving a capsule", error)
            finally:
                self._thread.busy = False

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The op's instruction, or None if the program will not repeat it."""
        if not hasattr(func, "_schema"):  # A higher-order op, whose arguments are Python functions.
            self._left_out[str(func)] += 1
            return None
        traits, tensors = ops.traits(func), instances_in([args, kwargs])
        repeatable = traits.computes and not traits.blank and allowed_ops.is_allowed(traits.name)
        if not repeatable or not all(map(holds_data, tensors)):
            return None
        try:
            # FSDP's casts of activations belong to the step. Its copies of shards into and out of buffers do not.
            if is_called_by_wrapper() and not (tensors and self._transcript.can_rebuild(tensors)):
                return None
            return {**self._transcript.begin_call(traits, args, kwargs), "at": users_line()}
        except Unrecordable:
            self._left_out[traits.name] += 1
            return None

    def _after(self, func: Any, args: Any, kwargs: dict[str, Any], call: dict[str, Any] | None, result: Any) -> None:
        if not hasattr(func, "_schema") or not all(map(holds_data, instances_in(result))):
            return
        traits = ops.traits(func)
        try:
            if call is not None:
                self._transcript.end_call(call, result)
                return
            if traits.blank:
                self._transcript.note_blank(result)
        except Unrecordable:
            self._left_out[traits.name] += 1
        if traits.computes or not allowed_ops.is_allowed(traits.name):
            written = [value for name, value in traits.named(args, kwargs) if name in traits.written]
            self._transcript.forget([tensor for tensor in instances_in(written) if holds_data(tensor)])

    def _watch_parameters(self, arguments: list[Any]) -> None:
        # Parameters are found as they are used, since FSDP computes with other parameter objects than the model shows.
        for tensor in instances_in(arguments):
            name = self._names.get(id(tensor))
            if name is not None and not is_wrapper(type(tensor)):
                self._transcript.name(tensor, name)
            # Those of a module from `torch.jit.load` are plain tensors.
            is_parameter = name is not None or isinstance(tensor, torch.nn.Parameter)
            if is_parameter and tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._watched:
                label = name or f"a parameter of shape {list(tensor.shape)}"
                hook = functools.partial(self._on_gradient, len(self._watched), label)
                self._watched[id(tensor)] = tensor, tensor.register_hook(hook)

    def _on_gradient(self, number: int, name: str, gradient: torch.Tensor | None) -> None:
        with self._bookkeeping():
            if gradient is not None and self._writer is not None:
                local = _local(gradient)
                value = values.encode(local, self._transcript.read)
                self._writer.add_instruction({"do": "gradient", "parameter": number, "name": name, "value": value})
                self._gradient_norms.append(str(values.magnitude(local)))


def save_without_weights(
    folder: Path, contents: Contents, origin: tuple[Any, Any, Any] | None = None, max_bytes: float = math.inf
) -> bool:
    """Save the batch, the settings and, if it fits, one op as (overload, args, kwargs). Say whether it was saved."""
    attempts = [None] if origin is None else [origin, None]
    return any(CapsuleRecorder(folder, contents, max_bytes=max_bytes)._finish_with_op(attempt) for attempt in attempts)


def _path(name: str) -> str:
    return name if not name or name[0] in "[." else f".{name}"


def _local(value: Any) -> Any:
    """This rank's part of a DTensor, with no collective."""
    while is_wrapper(type(value)):
        value = getattr(value, value.__tensor_flatten__()[0][0])
    return value
