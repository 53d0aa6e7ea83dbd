"""Write the origin op and its operands as a program that needs only torch.

A capsule is untrusted. Its text enters the program only as a string literal, or as a name that the dispatcher
knows, and never in a comment or a docstring.
"""

import contextlib
import itertools
import keyword
import math
import os
import re
import textwrap
from pathlib import Path
from typing import Any

import torch

from ddp_sentinel import console
from ddp_sentinel.capsule import portable
from ddp_sentinel.capsule import script_parts as parts
from ddp_sentinel.capsule.memory import ALIGNMENT
from ddp_sentinel.capsule.origin_op import OriginOp
from ddp_sentinel.capsule.reader import Capsule
from ddp_sentinel.capsule.values import Sparse, View
from ddp_sentinel.compat import ops
from ddp_sentinel.compat.norms import value_range
from ddp_sentinel.compat.trees import instances_in
from ddp_sentinel.errors import OptionError

_INLINE_ELEMENTS = 64
_INLINE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INLINE_DTYPES = (*_INLINE_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TAKEN = re.compile("torch|tensor|saved|device|dtype|contiguous|backend|partial|lay_out|attend|result|nan|inf|complex")


def free_path(capsule: Capsule, asked: str) -> Path:
    """Where the script goes. Neither it nor its operands' file replaces anything."""
    if asked:
        if taken := _taken(Path(asked)):
            raise OptionError(f"{taken} exists: remove it, or give --script another name")
        if not os.path.isdir(Path(asked).parent):
            raise OptionError(f"there is no folder {Path(asked).parent} for the script")
        return Path(asked)
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    paths = (Path(f"repro_step{capsule.step}_rank{capsule.rank}{ending}.py") for ending in endings)
    return next(path for path in paths if not _taken(path))


def _taken(path: Path) -> Path | None:
    return next(filter(os.path.lexists, (path, path.with_suffix(".pt"))), None)


def write(origin: OriginOp, path: Path) -> list[Path]:
    """Write the script, and beside it the operands that are too large for it. Returns the files, which are private."""
    source = _Source(origin)
    text = source.text()
    files = [path, path.with_suffix(".pt")] if source.saved else [path]
    with contextlib.ExitStack() as undo:
        for file in files:
            try:
                with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
                    undo.callback(file.unlink)
                    if file is path:
                        stream.write(text.encode())
                    else:
                        torch.save(source.saved, stream)
            except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
                raise OptionError(f"cannot write {file}: {getattr(error, 'strerror', None) or error}") from None
        undo.pop_all()
    return files


class _Source:
    def __init__(self, origin: OriginOp) -> None:
        self._origin, self._call = origin, origin.call
        self._traits = ops.traits(origin.op)
        self._variables: dict[View | Sparse, str] = {}
        self._assignments: list[str] = []
        self.saved: dict[str, torch.Tensor] = {}
        """What goes into the operands' file."""

    def text(self) -> str:
        origin = self._origin
        attention = portable.is_attention(self._call.op)
        body = self._body(attention)
        low = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in origin.values.values())
        recorded = [
            f"{name} {origin.versions[name]}" for name in ("torch", "cuda", "gpu", "cpu") if name in origin.versions
        ]
        place = f", in the backward of {origin.backward_of}," if origin.backward_of else ""
        about = [f"{self._call.op}{place} failed on {origin.device} with {', '.join(recorded)}"]
        about += [f"  {name}: {_summary(origin.values[one], one.shape)}" for one, name in self._variables.items()]
        about += origin.notes
        preamble = [
            parts.head(bool(self.saved), attention, origin.imports),
            _wrapped("ABOUT = [", [ascii(console.printable(line[:300])) for line in about], "]", indent=0)
            + f"\nDEVICE = {origin.device.type!a}",
            "\n".join(["# The job's settings.", *origin.settings]),
        ]
        signature = f"def run(device=DEVICE, dtype=None, contiguous=False{', backend=None' * attention}):\n"
        sections = [
            "\n\n".join(preamble),
            signature + textwrap.indent("\n".join(body), "    "),
            parts.LAY_OUT,
            *([parts.ATTEND] if attention else []),
            parts.SHOW,
            parts.main(origin.device.type != "cpu", low, attention),
        ]
        return "\n\n\n".join(section.strip("\n") for section in sections) + "\n"

    def _body(self, attention: bool) -> list[str]:
        call, names = self._call, self._traits.arguments
        positional = [self._literal(value, name) for name, value in zip(names, call.args, strict=False)]
        keywords = {name: self._literal(value, name) for name, value in call.kwargs.items()}
        # Flags and numbers say little without their names, so every argument after the first of them gets its name.
        plain = len(list(itertools.takewhile(lambda value: isinstance(value, (View, Sparse)), call.args)))
        named = [*zip(names[plain:], positional[plain:], strict=False), *keywords.items()]
        arguments = [*positional[:plain], *itertools.starmap(_keyword, named)]
        lines = self._assignments
        if self._origin.rng is not None and call.rng is not None:
            self.saved["generator state"] = self._origin.rng
            module = "torch" if call.rng[0].type == "cpu" else "torch.get_device_module(device)"
            lines.append(f"if device == {call.rng[0].type!a}:\n    {module}.set_rng_state(saved['generator state'])")
        if attention:
            lines.append(_through_backend(dict(zip(names, positional, strict=False)) | keywords))
        lines.append(_wrapped(f"result = {_attribute_path(str(self._origin.op))}(", arguments, ")"))
        return [
            "tensor = partial(lay_out, device=device, dtype=dtype, contiguous=contiguous)",
            *([parts.LOAD] if self.saved else []),
            *lines,
            f"return {self._outputs(attention)}",
        ]

    def _outputs(self, attention: bool) -> str:
        if attention and "backward" not in self._call.op:
            return "result[0]  # The kernel's other results only serve its backward."
        written = instances_in(self._traits.targets(self._call.args, self._call.kwargs), (View, Sparse))
        return ", ".join(["result", *(self._variables[operand] for operand in written)])

    def _literal(self, value: Any, name: str) -> str:
        if isinstance(value, (View, Sparse)):
            return self._variables.get(value) or self._variable(value, name)
        if isinstance(value, list):
            return f"[{', '.join(self._literal(item, name) for item in value)}]"
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if isinstance(value, torch.device):
            return "'cpu'" if self._stays_on_cpu(value) else "device"
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return f"dtype or {value}"
        if name == "half_to_float" and value is True:  # Only CUDA fuses softmax's cast, and only from fp16.
            return "dtype is None and device != 'cpu'"
        return ascii(value)

    def _stays_on_cpu(self, device: torch.device) -> bool:
        """What a GPU's op read from the CPU, such as a scalar, is not moved."""
        return device.type == "cpu" and any(
            v.device.type != "cpu" for v in instances_in(list(self._origin.values), View)
        )

    def _variable(self, operand: View | Sparse, name: str) -> str:
        name = "x" if name == "self" else name
        if not _is_name(name) or _TAKEN.fullmatch(name) or name in self._variables.values():
            name = f"operand_{len(self._variables)}"
        self._variables[operand] = name
        values = self._origin.values[operand]
        if isinstance(operand, Sparse):
            self.saved[name] = values
            self._assignments.append(f"{name} = saved[{name!a}].to(device, dtype)")
            return name
        if values.numel() <= _INLINE_ELEMENTS and values.dtype in _INLINE_DTYPES:
            arguments = [_inline(values)]
        else:
            self.saved[name] = values
            arguments = [f"saved[{name!a}]"]
        arguments += [str(operand.dtype), f"shape={operand.shape}", f"stride={operand.stride}"]
        if offset := operand.offset % (ALIGNMENT // operand.dtype.itemsize):
            arguments.append(f"offset={offset}")
        arguments += ["device='cpu'"] * self._stays_on_cpu(operand.device)
        self._assignments.append(_wrapped(f"{name} = tensor(", arguments, ").conj()" if operand.conj else ")"))
        return name


def _through_backend(given: dict[str, str]) -> str:
    """The same attention through the public function, which can choose its kernel."""
    mask = given.get("attn_mask", given.get("attn_bias", "None"))
    gradient = given.get("grad_out", given.get("grad_out_", "None"))
    arguments = ["backend", *(given.get(name, "None") for name in ("query", "key", "value")), gradient]
    arguments += [f"attn_mask={mask}", *(f"{n}={given[n]}" for n in ("dropout_p", "is_causal", "scale") if n in given)]
    return "if backend is not None:\n" + textwrap.indent(_wrapped("return attend(", arguments, ")", indent=8), "    ")


def _summary(values: torch.Tensor, shape: tuple[int, ...]) -> str:
    """A reader must see at once whether the operand was sound."""
    text = f"{str(values.dtype).removeprefix('torch.')} {list(shape)}"
    low, high = value_range(values)
    if not values.numel() or not values.is_floating_point():
        return text
    return f"{text}, holds NaN" if math.isnan(low) else f"{text}, from {low:.4g} to {high:.4g}"


def _inline(values: torch.Tensor) -> str:
    """The values in row-major order, each with the fewest digits that give it back exactly."""
    numbers = values.flatten().tolist()
    if values.dtype in _INLINE_FLOATS:
        numbers = [_shortest(number, values.dtype) for number in numbers]
    return "\n ".join(textwrap.wrap(repr(numbers), 108, break_on_hyphens=False))


def _shortest(number: float, dtype: torch.dtype) -> float:
    rounded = (float(f"{number:.{digits}g}") for digits in range(3, 10))
    return next((short for short in rounded if torch.tensor(short, dtype=dtype).item() == number), number)


def _is_name(text: str) -> bool:
    return bool(re.fullmatch("[a-z][A-Za-z0-9_]*", text)) and not keyword.iskeyword(text)


def _keyword(name: str, value: str) -> str:
    return f"{name}={value}" if _is_name(name) else f"**{{{name!a}: {value}}}"


def _attribute_path(op: str) -> str:
    path = "torch.ops"
    for word in op.split("."):
        path = f"getattr({path}, {word!a})" if keyword.iskeyword(word) else f"{path}.{word}"
    return path


def _wrapped(opening: str, items: list[str], closing: str, indent: int = 4) -> str:
    line = ", ".join(items)
    if "\n" not in line and indent + len(opening + line + closing) <= 120:
        return opening + line + closing
    if "\n" in line or indent + 4 + len(line) > 120:
        line = ",\n".join(items) + ","
    return f"{opening}\n{textwrap.indent(line, '    ')}\n{closing}"
