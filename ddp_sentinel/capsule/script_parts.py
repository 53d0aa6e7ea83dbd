"""The text that every stand-alone script shares. Nothing from a capsule is in it."""

from collections.abc import Sequence

_DOCSTRING = '''"""One op gives NaN or inf on these operands. Written by `ddp-sentinel replay --script`.

It exits with 1 if the fault shows, with 0 if it does not, and with 2 if the op cannot be run as it was recorded.
The operands may derive from training data and weights: check them before you share them.
"""'''

LOAD = "saved = torch.load(Path(__file__).with_suffix('.pt'), weights_only=True)"

LAY_OUT = '''
def lay_out(values, recorded_dtype, shape, stride, offset=0, *, device, dtype, contiguous):
    """The values, which are in row-major order, with the strides and the alignment that they had in the job."""
    values = torch.as_tensor(values, dtype=recorded_dtype)
    if dtype and (values.is_floating_point() or values.is_complex()):
        values = values.to(torch.promote_types(values.dtype, dtype))
    once = [size if step else min(size, 1) for size, step in zip(shape, stride)]  # Expanded values are stored once.
    length = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride))
    memory = torch.zeros(length, dtype=values.dtype, device=device)
    memory.as_strided(once, stride, offset).copy_(values.reshape(once))
    tensor = memory.as_strided(shape, stride, offset)
    return tensor.clone(memory_format=torch.contiguous_format) if contiguous else tensor
'''

ATTEND = """
def attend(backend, query, key, value, gradient, **options):
    inputs = [tensor.requires_grad_(gradient is not None) for tensor in (query, key, value)]
    with sdpa_kernel(backend), warnings.catch_warnings():
        warnings.simplefilter('ignore')  # A backend that cannot take these operands also raises.
        output = scaled_dot_product_attention(*inputs, enable_gqa=query.size(-3) != key.size(-3), **options)
    return output if gradient is None else torch.autograd.grad(output, inputs, gradient)
"""

SHOW = '''
def tensors_in(result):
    if isinstance(result, (list, tuple)):
        return list({id(tensor): tensor for part in result for tensor in tensors_in(part)}.values())
    return [result] if torch.is_tensor(result) and (result.is_floating_point() or result.is_complex()) else []


def show(label, **change):
    """Run the op, print one line, and return the exit code for it."""
    try:
        results = [tensor.detach().to_dense().cpu() for tensor in tensors_in(run(**change))]
        results = [tensor if tensor.element_size() > 1 else tensor.float() for tensor in results if tensor.numel()]
    except Exception as error:
        print(f'{label:<36}cannot run: {type(error).__name__}: {error}'.splitlines()[0][:200])
        return 2
    nans, infs = sum(int(r.isnan().sum()) for r in results), sum(int(r.isinf().sum()) for r in results)
    if nans or infs:
        print(f'{label:<36}NON-FINITE: {nans} NaN and {infs} inf in {sum(r.numel() for r in results)} values')
        return 1
    print(f'{label:<36}finite, at most {max((r.abs().max().item() for r in results), default=0):.4g} in magnitude')
    return 0
'''

_START = """
def main():
    print(*ABOUT, sep='\\n')
    try:
        torch.zeros(1, device=DEVICE)
        name = torch.cuda.get_device_name() if DEVICE == 'cuda' else torch.backends.cpu.get_cpu_capability()
    except Exception:
        name = 'absent here, so only the runs on the CPU are possible'
    print(f'this is torch {torch.__version__} on {DEVICE} ({name})')
"""

_BACKENDS = """\
    for name in ('FLASH_ATTENTION', 'EFFICIENT_ATTENTION', 'CUDNN_ATTENTION', 'MATH'):
        show(f'backend {name}', backend=getattr(SDPBackend, name))
    show('backend MATH, on the CPU in float64', backend=SDPBackend.MATH, device='cpu', dtype=torch.float64)
"""


def head(has_file: bool, attention: bool, modules: Sequence[str]) -> str:
    imports = [
        *["import importlib"] * bool(modules),
        "import sys",
        *["import warnings"] * attention,
        "from functools import partial",
        "from math import inf, nan",
        *["from pathlib import Path"] * has_file,
        "",
        "import torch",
        *["from torch.nn.attention import SDPBackend, sdpa_kernel"] * attention,
        *["from torch.nn.functional import scaled_dot_product_attention"] * attention,
        *(f"importlib.import_module({module!a})  # It registers the op." for module in modules),
    ]
    return "\n".join([_DOCSTRING, "", *imports])


def main(accelerator: bool, low_precision: bool, attention: bool) -> str:
    return (
        _START
        + "    code = show('as recorded')\n"
        + "    show('contiguous operands', contiguous=True)\n"
        + "    show('on the CPU', device='cpu')\n" * accelerator
        + "    show('in float32', dtype=torch.float32)\n" * low_precision
        + "    show('in float64', dtype=torch.float64)\n"
        + _BACKENDS * attention
        + "    return code\n\n\nif __name__ == '__main__':\n    sys.exit(main())"
    )
