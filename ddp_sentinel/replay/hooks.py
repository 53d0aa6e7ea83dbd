"""The user's gradient hooks. A replay has its own parameters and activations, so it meets none by itself."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ddp_sentinel.probes.base import IsolatedModels, Probe
from ddp_sentinel.recording.graph import Value
from ddp_sentinel.recording.tape import Tape

_NOT_THE_USERS = ("ddp_sentinel.", "torch.")


def carry_over(probes: list[Probe], models: IsolatedModels) -> None:
    for parameter in _parameters(probes):
        if (stand_in := models.stand_ins.get(id(parameter), parameter)) is not parameter and stand_in.requires_grad:
            for hook in _users(parameter._backward_hooks):
                stand_in.register_hook(hook)


def in_loop(tape: Tape) -> dict[Value, list[Any]]:
    return {value: [hook for ref in hooks if (hook := ref()) is not None] for value, hooks in tape.hooks.items()}


def are_present(probes: list[Probe], tape: Tape) -> bool:
    tables = (table for p in _parameters(probes) for table in (p._backward_hooks, p._post_accumulate_grad_hooks))
    return bool(tape.hooks) or any(map(_users, tables))


def _parameters(probes: list[Probe]) -> Iterator[Tensor]:
    return (parameter for probe in probes for parameter in (*probe.parameters(), *probe.outside))


def _users(table: Any) -> list[Any]:
    homes = ((hook, getattr(getattr(hook, "func", hook), "__module__", None) or "") for hook in (table or {}).values())
    return [hook for hook, home in homes if not home.startswith(_NOT_THE_USERS)]
