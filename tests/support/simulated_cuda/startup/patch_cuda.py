"""Replace the parts of `torch.cuda` whose bindings a CPU-only build lacks. Most have a device-neutral twin."""

import contextlib
import types

import _simulated_cuda as native
import torch
from torch import accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
_MODULES = torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs, torch.cuda.streams


def replaces(thing):
    """The submodules of `torch.cuda` import these names from each other, so each copy is replaced."""
    for module in _MODULES:
        if hasattr(module, thing.__name__):
            setattr(module, thing.__name__, thing)
    return thing


def index_of(device):
    if isinstance(device, (str, torch.device)):
        device = torch.device(device).index
    return current_device() if device is None else device


@replaces
def _lazy_init():
    if not native.device_count():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda._initialized = True


@replaces
def _lazy_call(callable, **kwargs):
    callable()


@replaces
def is_available():
    return native.device_count() > 0


@replaces
def device_count():
    return native.device_count()


@replaces
def current_device():
    return accelerator.current_device_index()


@replaces
def set_device(device):
    accelerator.set_device_index(index_of(device))


@replaces
def get_device_properties(device=None):
    return types.SimpleNamespace(
        name="Simulated GPU", major=9, minor=0, multi_processor_count=1, total_memory=native.capacity(index_of(device))
    )


@replaces
def is_bf16_supported(including_emulation=True):
    return True


@replaces
class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **kwargs):
        if "stream_id" in kwargs:
            return torch.Stream(**kwargs)
        return torch.Stream(torch.device("cuda", index_of(device)))


@replaces
class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return torch.Event("cuda")


@replaces
def current_stream(device=None):
    return accelerator.current_stream(index_of(device))


@replaces
def default_stream(device=None):
    return torch.Stream(stream_id=0, device_index=index_of(device), device_type=current_stream(device).device_type)


@replaces
def set_stream(stream):
    accelerator.set_stream(stream)


@replaces
def stream(stream):
    return contextlib.nullcontext() if stream is None else _on_stream(stream)


@contextlib.contextmanager
def _on_stream(stream):
    # Setting a stream also sets its device, so the stream of the original device is restored last.
    previous = current_stream(stream.device), current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        for original in previous:
            set_stream(original)


@replaces
class CUDAGraph(TorchDispatchMode):
    """Notes the ops of a capture. As on a GPU, those that write do so only in a replay."""

    capturing = False

    def __init__(self):
        super().__init__()
        self._ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, op._schema
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_cuda:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if schema.is_mutable and any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(args)):
            self._ops.append((op, args, kwargs, []))
            return kwargs.get("out", args[0]) if schema.returns else None
        result = op(*args, **kwargs)
        if any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(result)):
            self._ops.append((op, args, kwargs, tree_leaves(result)))
        return result

    def capture_begin(self, *args, **kwargs):
        CUDAGraph.capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        CUDAGraph.capturing = False

    def replay(self):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            for op, args, kwargs, places in self._ops:
                for place, result in zip(places, tree_leaves(op(*args, **kwargs)), strict=False):
                    if torch.is_tensor(place):
                        place.copy_(result)


@replaces
@contextlib.contextmanager
def graph(cuda_graph, *args, **kwargs):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


@replaces
def is_current_stream_capturing():
    return CUDAGraph.capturing


@replaces
def synchronize(device=None):
    accelerator.synchronize(index_of(device))


@replaces
def get_sync_debug_mode():
    return native.sync_debug_mode()


@replaces
def set_sync_debug_mode(debug_mode):
    native.set_sync_debug_mode(_SYNC_DEBUG_MODES.get(debug_mode, debug_mode))


@replaces
def _sleep(cycles):
    """No kernel is ever late here, so there is nothing to delay."""


@replaces
def memory_stats(device=None):
    """`memory_allocated`, `memory_reserved` and their peaks read this. With no cache, reserved equals allocated."""
    index = index_of(device)
    figures = {"current": native.allocated(index), "peak": native.peak(index)}
    return {f"{kind}_bytes.all.{when}": size for kind in ("allocated", "reserved") for when, size in figures.items()}


@replaces
def reset_peak_memory_stats(device=None):
    native.reset_peak(index_of(device))


@replaces
def mem_get_info(device=None):
    capacity = native.capacity(index_of(device))
    return capacity - native.allocated(index_of(device)), capacity


@replaces
def empty_cache():
    """Freed memory is returned at once, so there is no cache."""


def resize_storage(storage, size, resize_others=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return resize_others(storage, size)
    native.resize_storage(storage, size)
    return storage


torch.UntypedStorage.resize_ = resize_storage
torch.cuda.default_generators = tuple(native.generators())
torch.cuda._exchange_device = torch._C._accelerator_exchangeDevice
torch.cuda._maybe_exchange_device = torch._C._accelerator_maybeExchangeDevice
for _module in (accelerator, accelerator.memory):
    vars(_module).update(
        memory_stats=memory_stats,
        reset_peak_memory_stats=reset_peak_memory_stats,
        get_memory_info=mem_get_info,
        empty_cache=empty_cache,
    )


def _new_storage(cls, *args, device=None, **kwargs):
    """The constructor refuses a device that torch was not built for. `deepcopy` and `torch.load` call it."""
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


torch.UntypedStorage.__new__ = _new_storage
