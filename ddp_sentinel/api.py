"""Turning the sentinel on."""

import copy
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from ddp_sentinel import config, console
from ddp_sentinel.compat import attachments, private
from ddp_sentinel.compat.compiler import unwrap_compiled
from ddp_sentinel.compat.objects import find_instances
from ddp_sentinel.engine.sentinel import Sentinel
from ddp_sentinel.errors import SentinelError, UnsupportedModel
from ddp_sentinel.hooks import compiled, runtime, strict
from ddp_sentinel.hooks.adoption import Adoption
from ddp_sentinel.metrics.loading import start_exporter
from ddp_sentinel.node import sender
from ddp_sentinel.probes import LIBRARIES
from ddp_sentinel.probes.choice import (
    is_parallel,
    is_watchable,
    parts_of,
    probe_class,
    probe_for,
    target_in,
    wrappers_in,
)
from ddp_sentinel.probes.plain import PlainProbe
from ddp_sentinel.report import storage
from ddp_sentinel.report.publisher import agree_on_run, is_local_rank_zero

Model = TypeVar("Model")
_defaults: dict[str, Any] = {}
"""The options of `enable` that no variable can hold."""
_adoption: Adoption | None = None


def wrap(model: Model, **options: Any) -> Model:
    """Watch a model. Call it on every rank, before the first step. A second call only applies its options.

    Args:
        model: DDP, FSDP1, the root of an FSDP2 model, any of them compiled, DeepSpeed's engine, a pipeline's
            schedule, or a plain module.
        **options: Any field of `ddp_sentinel.config.Options`, such as `policy="halt"`. See docs/options.md.

    Returns:
        The same object.

    Raises:
        OptionError: An option is unknown, or has a value that it cannot take.
        UnsupportedModel: The model cannot be watched, or this torch lacks a name that the sentinel needs.
    """
    if not is_watchable(model):
        raise UnsupportedModel(f"wrap() takes a torch.nn.Module, such as DDP(model), not {type(model).__name__}")
    sentinel = _watch(model, options)
    if _adoption:
        _adoption.give_way(sentinel._probe.model)
    return model


def of(model: Any) -> Sentinel:
    """Return the sentinel of a watched model.

    Args:
        model: What was given to `wrap`, its compiled form, or the module inside its parallel wrapper. Under
            `enable` or `exec`, any module of a plain model that an optimizer trains.

    Raises:
        SentinelError: The model is not watched.
    """
    if is_watchable(model):
        model = unwrap_compiled(model)
        relatives = _adoption.relatives_of(model) if _adoption and isinstance(model, nn.Module) else []
        for candidate in (model, *wrappers_in(model), *relatives):
            if sentinel := _watching(candidate):
                return sentinel
    raise SentinelError(f"this {type(model).__name__} is not watched: call ddp_sentinel.wrap(model) first")


def prepare() -> None:
    """For the launchers: follow loaders from the start, since a script may iterate before it builds its model."""
    runtime.current.follow_loaders()


def adopt(model: Any) -> None:
    """For the launchers: watch a wrapper that the script has just built."""
    with console.best_effort(f"watching {type(model).__name__}", protects=True):
        try:
            wrap(model)
        except Exception as error:
            # No part of it may pass for a plain module.
            runtime.current.closed.update(dict.fromkeys(parts_of(model)))
            if _adoption:
                _adoption.release(parts_of(model)[0])
            if not isinstance(error, UnsupportedModel):
                raise
            console.lose_protection("unwatched", str(error))


def adopt_owners(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    """For the launchers: watch the plain modules that hold the parameters which an optimizer has just been given."""
    global _adoption
    with runtime.current.installing:
        _adoption = _adoption or Adoption(runtime.current, lambda module: _watch(module, {}))
    _adoption.notice(optimizer, groups)


def enable(defaults: dict[str, Any]) -> None:
    """For `enable`: apply the changed variables, and watch what the script has built already."""
    _defaults.update(defaults)
    strict.expect_training()
    for sentinel in runtime.current.sentinels():
        _apply(sentinel, {})
    found = find_instances(lambda kind: issubclass(kind, torch.optim.Optimizer) or _is_a_librarys(kind))
    optimizers = [each for each in found if isinstance(each, torch.optim.Optimizer)]
    for wrapper in sorted(filter(is_parallel, found), key=lambda each: -len(parts_of(each))):
        taken = {id(part) for probe in runtime.current.probes() for part in probe.model.modules()}
        if id(outermost := parts_of(wrapper)[0]) not in taken and outermost not in runtime.current.closed:
            adopt(wrapper)
    for optimizer in optimizers:
        with console.best_effort("finding the optimizer's model", protects=True):
            adopt_owners(optimizer, getattr(optimizer, "param_groups", []))


def missing_torch_names() -> list[str]:
    """For `doctor`: the private names that some part of the sentinel needs and this torch lacks."""
    for library in LIBRARIES:
        probe_class(library)
    return private.missing(*private.DECLARED) + compiled.missing()


def _is_a_librarys(kind: type) -> bool:
    """A class may give as its module the package that exports it, as FSDP2's does."""
    homes = [f"{base.__module__}." for base in kind.__mro__ if "." in str(base.__module__)]
    return any(f"{library.module}.".startswith(tuple(homes)) for library in LIBRARIES)


def _watch(model: Any, options: dict[str, Any]) -> Sentinel:
    config.resolve(options)
    private.require(private.PROTECTION)
    if warning := config.nan_check_warning():
        console.warn_once("torch's NaN check", warning)
    target = target_in(unwrap_compiled(model))
    sentinel = _watching(target) or _take_over(target, options)
    _apply(sentinel, options)
    return sentinel


def _apply(sentinel: Sentinel, options: dict[str, Any]) -> None:
    sentinel.options = config.resolve(_defaults | sentinel._arguments | options)
    sentinel._arguments |= options
    with runtime.current.installing:
        runtime.current.configure()
    agree_on_run()
    if is_local_rank_zero():
        storage.check_writable(sentinel.options.out_dir)
    sender.start(sentinel.options, start_exporter)
    runtime.current.exits.arm()


def _watching(model: Any) -> Sentinel | None:
    for sentinel in runtime.current.sentinels():
        probe = sentinel._probe
        if probe.model is model or (probe.model is not None and unwrap_compiled(probe.inner) is model):
            return sentinel
        if any(model is part for part in probe.parts()):
            return sentinel
    return None


def _take_over(model: Any, options: dict[str, Any]) -> Sentinel:
    """Watch `model` in the place of any part of it that was watched before, and keep that part's options."""
    parts = {id(module) for module in parts_of(model)}
    inner = [sentinel for sentinel in runtime.current.sentinels() if id(sentinel._probe.model) in parts]
    for old in inner:
        old._probe.close()
    with runtime.current.installing:
        sentinel = runtime.current.watch(probe_for(model), config.resolve(options))
    for old in inner:
        sentinel._arguments |= old._arguments
        runtime.current.remove(old)
    if type(sentinel._probe) is PlainProbe:
        _keep_scriptable(model, sentinel)
    return sentinel


def _keep_scriptable(model: nn.Module, sentinel: Sentinel) -> None:
    """torch.jit.script compiles a module's hooks, so it gets a shallow copy, which has none of ours."""
    if not hasattr(model, "__prepare_scriptable__"):
        weak_model = weakref.ref(model)
        attachments.override(model, "__prepare_scriptable__", lambda: copy.copy(weak_model()), sentinel._probe.patches)
