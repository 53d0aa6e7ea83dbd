"""Walks a trace back from the spoiled loss or gradient to the births that it came from."""

import linecache
import os
from typing import Any

from ddp_sentinel.incident import Origin
from ddp_sentinel.replay.events import Event, Place
from ddp_sentinel.replay.tracer import Tracer

_CHAIN_ENDS = 8


def _causes(event: Event) -> list[Event]:
    causes = [parent for parent in event.parents if not parent.on_purpose]
    forward = event.place and event.place.forward
    # The derivative of an op that hit a pole fails by itself, though its result was never used.
    if not causes and forward and forward.event is not None and not forward.event.on_purpose:
        return [forward.event]
    return causes


def births(spoiled: Event) -> dict[Event, list[Event]]:
    """Each birth with its chain to `spoiled`: the batch's first, then by time, and the state's last."""
    if spoiled.on_purpose:  # a mask's inf has reached the loss; blame the op that let nothing else through
        while earlier := [parent for parent in spoiled.parents if parent.all_bad and parent.parents]:
            spoiled = earlier[0]
        return {spoiled: [spoiled]}
    child: dict[Event, Event | None] = {spoiled: None}
    queue, roots = [spoiled], []
    for event in queue:
        if not (causes := _causes(event)):
            roots.append(event)
        for cause in causes:
            if cause not in child:
                child[cause] = event
                queue.append(cause)
    roots.sort(
        key=lambda root: (root.source != "input", root.source == "outside", root.place.order if root.place else 0)
    )
    unique = {root.key: root for root in reversed(roots)}
    return {root: _chain(root, child) for root in roots if unique[root.key] is root}


def _chain(event: Event | None, child: dict[Event, Event | None]) -> list[Event]:
    chain = []
    while event is not None:
        chain.append(event)
        event = child[event]
    return chain


def stage_of(event: Event, tracer: Tracer) -> str | None:
    if event.place is None:
        return "input" if event.source == "input" else None
    if event.place.in_backward:
        return "backward"
    return "loss" if 0 <= tracer.last_model_op < event.place.order else "forward"


def as_origin(event: Event, tracer: Tracer) -> Origin | None:
    if event.place is None:
        return None
    # A handwritten backward or a hook has a line of its own. Any other op of backward gets that of its forward.
    forward = event.place.forward or event.place
    place: Place = event.place if event.place.site else forward
    file, line = place.site or (None, None)
    source = linecache.getline(file, line).strip()[:300] if file and line else ""
    path = os.path.abspath(file) if file and not file.startswith("<") else file
    dtype = None if event.dtype is None else str(event.dtype).removeprefix("torch.")
    return Origin(
        place.op, forward.module or None, path, line, source or None, event.operands, dtype, stage_of(event, tracer)
    )


def as_chain(events: list[Event], tracer: Tracer) -> list[Origin]:
    """One link for each line, and only the two ends of a long chain."""
    links: list[Origin] = []
    for link in filter(None, (as_origin(event, tracer) for event in events)):
        if not links or _line_of(link) != _line_of(links[-1]):
            links.append(link)
    return links if len(links) <= 2 * _CHAIN_ENDS else links[:_CHAIN_ENDS] + links[-_CHAIN_ENDS:]


def _line_of(link: Origin) -> tuple[Any, ...]:
    return link.file, link.line, link.module, link.stage
