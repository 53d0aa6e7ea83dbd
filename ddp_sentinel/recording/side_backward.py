"""A backward that stops short of the model, as those of a chunked or cached loss do. It is one call of the step."""

from typing import Any

import torch
from torch import Tensor

from ddp_sentinel.compat.autograd import graph_leaves, set_gradients_aside
from ddp_sentinel.compat.patches import Patches
from ddp_sentinel.recording.tape import Tape


def record(tape: Tape, roots: list[Tensor], seeds: Any, scale: Tensor | None) -> None:
    """Call this after that backward. The gradients that it left on the loop's own activations become its results."""
    leaves = [leaf for leaf in graph_leaves(roots) if (value := tape.find(leaf)) and value.call]
    gradients = [leaf.grad for leaf in leaves]
    if not leaves or any(gradient is None for gradient in gradients) or not all(map(tape.find, roots)):
        return
    earlier = [gradient for gradient in gradients if tape.find(gradient)]  # type: ignore[arg-type]
    tape.rebind(tape.start(_again, (roots, list(seeds), leaves, earlier, scale), None), gradients)


def _again(roots: list[Tensor], seeds: list[Any], leaves: list[Tensor], earlier: Any, scale: Any) -> list[Any]:
    """`earlier` only puts it after the backwards that it adds to."""
    with Patches() as patches:
        set_gradients_aside([t for t in graph_leaves(roots) if not any(t is leaf for leaf in leaves)], patches)
        torch.autograd.backward(roots, [seed if scale is None else seed / scale for seed in seeds], retain_graph=True)
    return [leaf.grad for leaf in leaves]
