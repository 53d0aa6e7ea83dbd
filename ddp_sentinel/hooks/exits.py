"""The end of the process: a halt's exit code, and a rank that dies on a NaN before its step is checked."""

import builtins
import dataclasses
import functools
import sys
import time
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ddp_sentinel import console
from ddp_sentinel.actions.halt import sigterm_held_off
from ddp_sentinel.comm.collectives import global_rank
from ddp_sentinel.comm.farewell import Farewell
from ddp_sentinel.compat.frames import Site, users_line
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.core.policy import Decision
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.errors import TrainingHalted
from ddp_sentinel.guards import asserts
from ddp_sentinel.guards.outputs import Death, cause_of_death
from ddp_sentinel.hooks import strict
from ddp_sentinel.incident import Incident
from ddp_sentinel.node import closing
from ddp_sentinel.recording.forwards import Forward
from ddp_sentinel.recording.session import Recording
from ddp_sentinel.report.background import with_time_limit

# This comes with the import, since protection can be lost before any model is watched.
console.on_lost_protection = strict.on_lost_protection


class ExitHooks:
    def __init__(self, recording: Recording, sentinels: Callable[[], list[Sentinel]], patches: Patches) -> None:
        self._recording, self._sentinels = recording, sentinels
        self._next_hook = sys.excepthook
        self._done = False
        self._orphan: Sentinel | None = None
        """Kept for the exit: its model was dropped just after a non-finite forward, or after a desync."""
        self.lone_halt: Incident | None = None
        """A halt that was raised on this rank only. The others must be told if it ends the process."""
        patches.replace(sys, "excepthook", self.on_exception)
        self._disarm: Callable[[], None] = lambda: None
        patches.on_undo(lambda: self._disarm())
        self._quit_after: weakref.WeakSet[Forward] = weakref.WeakSet()
        self._quit_on: dict[Sentinel, tuple[Death, Any]] = {}
        """What `sys.exit` was called on, with the model: by the time of the exit handler the stack has let it go."""
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(owner, name):
                patches.replace(owner, name, self._noting_quit(getattr(owner, name)))

    def _noting_quit(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """An exit handler cannot tell a script that quit from one that finished."""

        def exit(code: Any = None) -> Any:
            is_last_line = not code and sys._getframe(1).f_code.co_name == "<module>"
            if not is_last_line:
                self._quit_after.update(forward for log in self._recording.forwards for forward in log.pending)
                self._recording.recorder.unrecorded(self._note_quit, users_line())
            return original(code)

        return functools.wraps(original)(exit)

    def _note_quit(self, line: Site | None) -> None:
        with console.best_effort("the report at exit"):
            alive = [sentinel for sentinel in self._sentinels() if not _has_lost_its_gpu(sentinel)]
            deaths = {sentinel: cause_of_death(sentinel._forwards, None, line) for sentinel in alive}
            self._quit_on = {sentinel: (death, sentinel._probe.model) for sentinel, death in deaths.items() if death}

    def arm(self) -> None:
        """Call this after the metrics have started, so that `on_exit` runs before their last snapshot."""
        self._orphan, self._quit_on = None, {}  # A search over settings goes on with its next model.
        # This comes first, so that the summary follows `on_exit` and counts what that reports.
        closing.current().is_first_to_fail = _is_first_to_fail
        strict.choose(any(sentinel.options.strict for sentinel in self._sentinels()))
        self._disarm()
        self._disarm = closing.at_exit(self.on_exit, priority=2)

    def keep_if_dying(self, sentinel: Sentinel) -> bool:
        """Its model has just been freed. Return whether it is needed to report a death, or a block after a desync."""
        is_dying = sentinel._desync.reported is not None or _has_lost_its_gpu(sentinel)
        if is_dying := is_dying or cause_of_death(sentinel._forwards, None) is not None:
            self._orphan = sentinel
        return is_dying

    def on_exception(self, kind: type, error: BaseException, trace: TracebackType | None) -> None:
        strict.wait_if_ending()
        if hasattr(sys, "ps1") or sys.flags.inspect:  # An interactive session goes on.
            self._next_hook(kind, error, trace)
        elif isinstance(error, TrainingHalted):
            self._done = True
            for sentinel in self._sentinels()[:1] if error.incident is self.lone_halt else ():
                sentinel._local.announce_end(error.incident)
            closing.current().summarise(failing=True)  # Now, since the first rank to exit gets this one killed.
            raise SystemExit(error.incident.exit_code)
        else:
            with sigterm_held_off():
                self._next_hook(kind, error, trace)
                self.on_exit(error)
                closing.current().summarise(failing=True)

    def on_exit(self, error: BaseException | None = None) -> None:
        # gloo's threads need the interpreter to let go of our last tensors, and abort if it has begun to end.
        time.sleep(0.02)
        done, self._done = self._done, True
        if done or isinstance(error, KeyboardInterrupt):
            return
        with console.best_effort("the report at exit"), sigterm_held_off():
            self._recording.recorder.want(False)
            sentinels = self._sentinels()
            if lost := list(filter(_has_lost_its_gpu, sentinels)):
                _report_assert(lost)
                return
            for sentinel in sentinels:
                if death := cause_of_death(log := sentinel._forwards, error):
                    at_quit = self._quit_on.get(sentinel)
                    death = at_quit[0] if at_quit and error is None and log.pending[-1] in self._quit_after else death
                    # A script that may simply have finished keeps its exit code.
                    died = error is not None or log.pending[-1] in self._quit_after
                    if died or log.pending[-1].site in log.trained_sites:
                        micro_batch = sentinel._current.backwards
                        sentinel._local_faults.report_death(sentinel._context(), death, micro_batch, halts=died)
                    return
            if error is not None and sentinels:  # The error may be a lost connection to a rank that has halted.
                with_time_limit(3.0, lambda: sentinels[0]._local.follow_end(sentinels[0].options))


def _is_first_to_fail() -> bool | None:
    answers: list[bool] = []
    if Farewell.is_needed():
        with_time_limit(3.0, lambda: answers.append(Farewell().is_first_to_fail()))
    return answers[0] if answers else None


def _has_lost_its_gpu(sentinel: Sentinel) -> bool:
    return asserts.has_failed(sentinel._forwards.recording.recorder.tape.device)


def _report_assert(sentinels: list[Sentinel]) -> None:
    halted = Decision("halted", asserts.HALT_REASON)
    for sentinel in sentinels:
        earlier = sentinel.last_incident
        if fault := asserts.bad_batch(sentinel._forwards):
            if fault.micro_batch is None and sentinel._forwards.pending:
                fault = fault._replace(micro_batch=sentinel._current.backwards)
            incident = sentinel._local.build(sentinel.step, "non_finite", halted, fault)
            incident.culprits[0].samples = list(fault.samples)  # These are read on the host, and leave out masks.
        elif earlier and earlier.kind == "non_finite" and _is_of_the_last_check(earlier, sentinel):
            # The loop asserts on its loss or its norm after backward, when the step has been diagnosed.
            incident = dataclasses.replace(earlier, action=halted.action, halt_reason=halted.halt_reason)
        else:
            continue
        sentinel._local.publish(incident, sentinel.options, merge=fault is not None)
        sentinel._local.announce_end(incident)
        return
    if known := next(filter(None, (asserts.unexplained(sentinel._forwards) for sentinel in sentinels)), None):
        console.say(f"rank {global_rank()}, step {sentinels[0].step}: {known}")


def _is_of_the_last_check(incident: Incident, sentinel: Sentinel) -> bool:
    return incident.action != "halted" and incident.step >= sentinel.step - (not sentinel._current.checks)
