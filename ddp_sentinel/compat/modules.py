"""The insides of `nn.Module`."""

import functools

from ddp_sentinel.compat import private

private.declare(private.PROTECTION, {"torch.nn.modules.module": "_buffers _modules _parameters"})
_WRAPPER_NAMES = frozenset(("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod", ""))


@functools.lru_cache(maxsize=1 << 14)
def plain_name(*parts: str) -> str:
    """A name as it is in the user's own model."""
    return ".".join(part for part in ".".join(parts).split(".") if part not in _WRAPPER_NAMES)
