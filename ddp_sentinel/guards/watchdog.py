"""A thread for the ranks that block. It touches the store only while training stands still."""

import collections
import contextlib
import itertools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType

import torch

from ddp_sentinel import console
from ddp_sentinel.comm.store import SideChannel
from ddp_sentinel.compat import frames
from ddp_sentinel.compat.host import without_kernels
from ddp_sentinel.core.records import Fault
from ddp_sentinel.guards.desync import ADVICE, NON_FINITE, DesyncGuard
from ddp_sentinel.recording.forwards import Forward

_TICK_SECONDS = 0.5
_STALL_SECONDS, _MAX_PATIENCE_SECONDS = 5.0, 120.0
_REMEMBERED_STALLS = 16
_ANSWER_SECONDS = 2.0
_BLOCKED_SECONDS = 10.0
_SLOW_GPU_FACTOR = 3
_SLOWEST_POLL_SECONDS = 10.0
_COLLECTIVES = ("barrier", "all_", "broadcast", "reduce", "gather", "scatter")


class Watchdog:
    def __init__(
        self,
        guard: DesyncGuard,
        channel: SideChannel,
        model: int,
        on_blocked: Callable[[], None],
        on_desync: Callable[[Fault], None],
    ) -> None:
        """The callbacks are bound methods, which it holds weakly. It stops when the guard is gone."""
        self._guard, self._channel, self._key = weakref.ref(guard), channel, f"waiting/{channel.scope}/{model}"
        self._on_blocked, self._on_desync = weakref.WeakMethod(on_blocked), weakref.WeakMethod(on_desync)
        self._stopped, self._gpu_wait = threading.Event(), _GpuWait()
        guard.located_at = -1
        threading.Thread(target=self._run, name="ddp-sentinel-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if guard := self._guard():
            guard.located_at = None

    def _run(self) -> None:
        seen, since, next_poll = -1, time.monotonic(), 0.0
        stalls: collections.deque[float] = collections.deque(maxlen=_REMEMBERED_STALLS)
        # An error of the store means that the job is ending.
        with console.best_effort("the watchdog"), contextlib.suppress(torch.distributed.DistError, OSError):
            while not self._stopped.wait(_TICK_SECONDS) and (guard := self._guard()) is not None:
                now = time.monotonic()
                if guard.progress != seen:
                    # A job whose healthy steps are slow must not have every rank use the store in each of them.
                    stalls.append(now - since)
                    longest = min(_MAX_PATIENCE_SECONDS, guard.probe.collectives.timeout() / 4)
                    guard.patience = min(max(_STALL_SECONDS, 2 * max(stalls)), longest)
                    seen, since, next_poll = guard.progress, now, now + guard.patience
                elif now >= next_poll:
                    next_poll = now + min((now - since) / 4, _SLOWEST_POLL_SECONDS)
                    self._poll(guard, now - since)
                del guard

    def _poll(self, guard: DesyncGuard, stalled: float) -> None:
        progress, collective = guard.progress, _blocking_call(guard)
        if not collective and self._gpu_wait.is_stuck(guard):
            collective = "a wait for its GPU"
        if (guard.waiting or collective) and (on_blocked := self._on_blocked()):
            on_blocked()
        if guard.waiting:
            self._channel.put(self._key, checks=guard.checks, count=guard.count)
            return
        blocked_in = collective if stalled >= _BLOCKED_SECONDS else None
        # One more forward than the others have run is certain to block a sharded model.
        will_block = guard.probe.sharded and guard.dropped() is not None
        if not blocked_in and not will_block:
            return
        waiter = self._channel.get(self._key)
        if waiter is not None and waiter["checks"] == guard.checks:
            with without_kernels(guard.probe.device):
                fault = _left_out(guard, waiter["count"] < guard.count, blocked_in)
                if fault and guard.progress == progress and (on_desync := self._on_desync()):
                    on_desync(fault)
                    self.stop()  # Only now, since this lets a rank that waits for the watchdog go on.
                    return
        if stalled >= guard.patience + _ANSWER_SECONDS:
            guard.located_at = progress


def _left_out(guard: DesyncGuard, is_ahead: bool, blocked_in: str | None) -> Fault | None:
    """Other ranks wait in a backward that syncs, and this one blocks elsewhere. Has it provably left one out?"""

    def blame(forward: Forward, reason: str) -> Fault:
        return Fault(reason=f"{reason}, while the others wait in theirs", advice=ADVICE, data=forward.data)

    pending = guard.forwards.pending
    if is_ahead and (dropped := guard.dropped()):
        return blame(dropped, NON_FINITE)
    if not blocked_in:
        return None
    if pending and pending[0].syncs:
        if is_ahead and guard.forwards.running and len(pending) > 1:
            return blame(pending[0], f"it is blocked in {blocked_in} of its next forward pass")
        if guard.was_non_finite(pending[-1]):
            return blame(pending[-1], NON_FINITE)
    if guard.reported is not None:
        reason = (
            f"it left out a backward pass earlier, and is now blocked in {blocked_in} while the others wait in theirs"
        )
        return guard.reported._replace(reason=reason)
    if pending and pending[0].syncs:
        message = f"rank {guard.probe.collectives.rank} is blocked in {blocked_in} while others wait in backward"
        console.warn_once("blocked", f"{message}; it may have left out a backward pass")
    return None


def _blocking_call(guard: DesyncGuard) -> str | None:
    """The collective that the training thread is in, if any."""
    innermost = sys._current_frames().get(guard.forwards.recording.recorder.thread)
    for frame in itertools.islice(frames.stack(innermost), 6) if innermost else ():
        name = frame.f_code.co_name
        if frame.f_code.co_filename.endswith("distributed_c10d.py") and name.startswith(_COLLECTIVES):
            return name
        if name in guard.probe.blocking_calls:
            return guard.probe.blocking_calls[name]
    return None


class _GpuWait:
    """Under NCCL a collective returns at once, and the host blocks in whichever later call waits for the GPU."""

    def __init__(self) -> None:
        self._place: object = None
        self._since = math.inf

    def is_stuck(self, guard: DesyncGuard) -> bool:
        """Whether the training thread has been at one instruction for long, and that one waits for the GPU."""
        recorder = guard.forwards.recording.recorder
        device, frame = recorder.tape.device, sys._current_frames().get(recorder.thread)
        if device.type != "cuda" or frame is None or guard.waiting:
            return False
        if (place := (guard.progress, recorder.host_reads, frame.f_code, frame.f_lasti)) != self._place:
            self._place, self._since = place, time.monotonic()
        # Unless the host has read a result since its last forward, a slow GPU may still be working on that.
        may_be_slow = any(forward.host_reads == recorder.host_reads for forward in guard.forwards.pending[-1:])
        if time.monotonic() - self._since < _BLOCKED_SECONDS * (_SLOW_GPU_FACTOR if may_be_slow else 1):
            return False
        # The stream comes last, since a query would break a CUDA graph that is being captured.
        return _is_in_torch_call(frame) or _is_default_stream_busy(device)


def _is_in_torch_call(frame: FrameType) -> bool:
    """This also shows a job on another stream, which cannot be asked from here."""
    code = frame.f_code
    return code.co_name in ("__torch_function__", "synchronize") and not frames.is_users(code.co_filename)


def _is_default_stream_busy(device: torch.device) -> bool:
    try:
        torch.cuda.set_device(device)
        return not torch.cuda.default_stream(device).query()
    except RuntimeError:  # The GPU is lost, which the training thread will find out by itself.
        return False
