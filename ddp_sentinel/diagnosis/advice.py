"""One line on what to do next. It follows the op and its operands."""

import os

from ddp_sentinel.core.verdict import Divergence
from ddp_sentinel.incident import Culprit, blames_data
from ddp_sentinel.replay import operands
from ddp_sentinel.replay.events import Event

_BY_HAZARD = {
    operands.MASKED: "leave one position of every row unmasked, or mask with finfo.min instead of -inf",
    operands.IGNORED: "make sure that some label counts; or sum the loss, and clamp the divisor to 1",
    operands.EMPTY: "handle the empty case: sum, and clamp the count to 1",
    operands.SINGLE: "handle a single value apart, drop such a batch, or pass correction=0",
    operands.WRITTEN_INF: "replace the inf before this line: a mask that is applied later does not reach backward",
    operands.LARGE: "bring these values into range where they are made: they are too large for this op",
}
_BY_OP = {
    op: mend
    for names, mend in {
        "sqrt rsqrt": "clamp the argument of the root above 0, where its slope is finite",
        "std std_mean norm linalg_vector_norm cdist_forward": "add an eps under the root: its slope is infinite at 0",
        "native_batch_norm native_layer_norm native_group_norm": "give it an eps above 0 that its dtype can hold",
        "log log2 log10 log1p logit xlogy": "clamp the argument into its domain, or use a form that works on logits",
        "exp exp2 expm1 sinh cosh": "clamp the argument, also in a branch that torch.where leaves unused",
        "div reciprocal addcdiv foreach_div foreach_addcdiv": "guard the division: clamp the divisor or add an eps",
        "pow": "clamp the base away from 0, and from below where the exponent is a fraction",
        "acos asin acosh atanh atan2 erfinv": "clamp the argument to just inside its domain",
    }.items()
    for op in names.split()
}
_BY_VERDICT = {
    "unreproducible": "look for a race, or Python state that differs between calls; if this host is named again, "
    "test its memory and card",
    "device": "restart without this host, and test its card",
    "state": "repair these values, and check the checkpoint that they came from",
}
_COPIES = ("aten._to_copy.", "aten.clone.", "aten.copy_.", "aten.index.", "aten.cat.", "aten.stack.")
UPSTREAM = "report it upstream with the program that `ddp-sentinel replay --script` writes"


def mend_for(birth: Event) -> str | None:
    """What to change at the origin's line."""
    if birth.source == "unset":
        return "use zeros here, or write all of it before it is read"
    if birth.place is None or birth.source != "op":
        return "check what this kernel does with these inputs" if birth.source == "hidden" else None
    place = birth.place if birth.place.site else birth.place.forward or birth.place
    return _BY_HAZARD.get(birth.hazard or "") or _BY_OP.get(operands.short_name(place.op))


def advice_for(
    culprit: Culprit, mend: str | None, divergence: Divergence | None, *, scaled: bool, kind: str
) -> str | None:
    if culprit.verdict == "divergence" and divergence:
        return divergence.advice
    parts = [_for_fault(culprit, mend, kind)]
    if scaled and kind in ("non_finite", "scale_collapse"):
        parts.append("loss scaling cannot cure this")
    return "; ".join(filter(None, parts)) or None


def _first_use(culprit: Culprit) -> str:
    """A bad input has no origin, so this names the first line that does more than to copy it."""
    link = next((link for link in culprit.chain if link.file and not (link.op or "").startswith(_COPIES)), None)
    return f"; its bad values are first used at {os.path.basename(link.file or '')}:{link.line}" if link else ""


def _for_fault(culprit: Culprit, mend: str | None, kind: str) -> str | None:
    if culprit.verdict in _BY_VERDICT:
        return _BY_VERDICT[culprit.verdict]
    if culprit.verdict == "kernel":
        return f"{mend}, and {UPSTREAM}" if culprit.capsule else mend
    if culprit.stage == "reduce":
        return "reduce in bf16 or fp32: this gradient does not fit fp16"
    if culprit.compiled_only:
        return "run this part eagerly, or bisect the compiler with another backend such as aot_eager"
    if culprit.verdict == "precision":
        half = culprit.origin is not None and culprit.origin.dtype == "float16"
        return "run this part in fp32, outside autocast" + (", or train in bf16" if half else "")
    if culprit.samples and blames_data(culprit):
        repair = "drop or repair the sample" + "s" * (len(culprit.samples) > 1)
        if culprit.stage == "input":
            return repair + _first_use(culprit)
        return f"{mend}; or {repair}" if mend else repair
    return mend or ("look at this batch, and at the run-up in the report" if kind in ("spike", "overflow") else None)
