"""A sentinel's state as plain data. Later releases add keys within a format."""

from typing import Any

from ddp_sentinel.core.history import Baseline
from ddp_sentinel.engine.run_up import RunUpTracker
from ddp_sentinel.errors import FormatError

STATE_FORMAT = 1


def save(step: int, skips_in_a_row: int, baseline: Baseline, run_up: RunUpTracker) -> dict[str, Any]:
    state = {"format": STATE_FORMAT, "step": step, "skips_in_a_row": skips_in_a_row}
    return {**state, "baseline": list(baseline.norms), "losses": list(baseline.losses), "run_up": run_up.state()}


def load(state: dict[str, Any], run_up: RunUpTracker) -> tuple[int, int, Baseline]:
    """Return the step, the skips in a row and the baseline. `run_up` changes only if all of the state is sound."""
    try:
        if state["format"] > STATE_FORMAT:
            raise FormatError(f"its format {state['format']} is newer than this release: upgrade ddp-sentinel")
        baseline = Baseline(map(float, state["baseline"]), map(float, state.get("losses", ())))
        loaded = int(state["step"]), int(state["skips_in_a_row"]), baseline
        run_up.load(state.get("run_up"))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise FormatError(f"cannot load this as a sentinel's state: {error!r}") from None
    return loaded
