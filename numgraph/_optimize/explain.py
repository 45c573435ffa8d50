"""Says in plain words what became of each of the user's kernel nodes."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from numgraph._graph import ops
from numgraph._graph.blueprint import Body, walk
from numgraph._plan.steps import Settings


class How(enum.StrEnum):
    ALONE = "alone"
    FUSED = "fused"
    TILED = "tiled"


class Note(NamedTuple):
    """What the passes did to one node, or what stopped them."""

    how: How
    text: str


class Row(NamedTuple):
    node: str
    how: str
    notes: str


def _compiled(op: ops.Launch, settings: Settings) -> str:
    if op.code is None:
        return "It is machine code from cuda.core, and runs as it is."
    if not settings.specialize:
        return "It runs as Numba compiles it, because specialize is False."
    if op.code.unpinnable:
        where = f" (defined at {op.code.line})" if op.code.line else ""
        return (
            f"It runs as Numba compiles it. The kernel{where} {op.code.unpinnable}, so its arithmetic "
            "cannot be pinned, and a change around it could change its last bits."
        )
    nothing_more = " Nothing more was tried, because optimize is False." * (not settings.optimize)
    return "Its shapes and launch dimensions are compiled in." + nothing_more


def explain(body: Body, settings: Settings, notes: Mapping[int, Note]) -> list[Row]:
    rows = []
    for item in walk(*body.items):
        if isinstance(item.op, ops.Launch):
            how, text = notes.get(item.serial, (How.ALONE, ""))
            sentences = filter(
                None, ["It is disabled." * (not item.enabled), _compiled(item.op, settings), text]
            )
            rows.append(Row(item.name or item.op.name, how.value, " ".join(sentences)))
    return rows
