"""What the recorder must know about a torch function before it runs."""

import functools
import re
from typing import Any

PURE, IGNORED, HOST_READ, ALIAS, WRITE, RANDOM, ESCAPE = 0, 1, 2, 4, 8, 16, 32

_RANDOM = re.compile(
    r"rand|dropout|bernoulli|multinomial|gumbel|rrelu|attention|poisson|binomial|fractional|sample_dirichlet"
    r"|^(normal|uniform|exponential|cauchy|geometric|log_normal)_?$|^(lstm|gru|rnn_\w+|_standard_gamma)$"
)
_IN_PLACE_OPERATOR = re.compile(r"__(i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|[lr]shift)|setitem|set)__")
_HOST_READS = frozenset(("item", "tolist", "numpy", "__bool__", "__float__", "__format__"))


def is_collective_call(function: Any) -> bool:
    return getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"


@functools.lru_cache(maxsize=4096)
def traits_of(function: Any) -> int:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        if attribute in ("grad", "_grad", "_base"):
            return IGNORED
        if name == "__get__":
            return ALIAS if attribute == "data" else PURE
    if is_collective_call(function):
        return WRITE  # into its first argument
    if name in ("register_hook", "data_ptr", "numpy"):
        return ESCAPE | (HOST_READ if name in _HOST_READS else PURE)
    if name in _HOST_READS:
        return HOST_READ
    if name == "detach":
        return ALIAS
    stem = name.partition(".")[0]  # torch.ops names end in their overload
    in_place = _IN_PLACE_OPERATOR.fullmatch(stem) or (stem.endswith("_") and not stem.endswith("__"))
    return (WRITE if in_place else PURE) | (RANDOM if _RANDOM.search(stem) else PURE)
