"""Carried numbers, in their explicit form: one element that nodes read and assign."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import NoneType
from typing import Any, NamedTuple

from numgraph._errors import Line
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._graph.blueprint import Body, walk
from numgraph._graph.expr import Origin, Term


@dataclass(eq=False)
class Label:
    """The name that `ng.variable` was given, and how to find the Python variable that it stands for."""

    name: str
    line: Line
    #: Returns the expression that the variable was last given by numgraph, if that is still alive.
    given: Callable[[], Any]
    #: Returns what the variable holds now.
    value: Callable[[], Any]
    #: Returns the expression that `ng.variable` returned, likewise.
    declared: Callable[[], Any] = NoneType
    #: Returns what the variables, attributes and items of that very name have been given since.
    namesakes: Callable[[], list[Any]] = list
    #: The variable's own name, once a loop or a branch has rebound it.
    variable: Any = None
    #: The key of the term that the name was last given at the end of a `with g:` block.
    settled: bytes | None = None


class Cell(NamedTuple):
    array: ArrayRef
    #: Whether it holds one of Python's numbers.
    weak: bool


class Reading(NamedTuple):
    """What is known of an element that was read from a cell."""

    cell: Cell
    label: Label | None = None
    #: The constant that the number started as.
    first: Term | None = None


class Cells:
    def __init__(self) -> None:
        self.readings: dict[Origin, Reading] = {}
        self.labels: list[Label] = []
        self._storages: set[Storage] = set()

    def read(self, reading: Reading, origin: Origin) -> ops.Read:
        self.readings[origin] = reading
        cell = reading.cell
        return ops.Read(cell.array, Term("element", (), cell.array.dtype, cell.weak, origin))

    def assign(self, cell: Cell, value: Term) -> ops.Assign:
        self._storages.add(cell.array.storage)
        return ops.Assign(cell.array, value, ops.Given())

    def reading_of(self, term: Term) -> Reading | None:
        return self.readings.get(term.data) if term.op == "element" else None

    def derives(self, term: Term, label: Label) -> bool:
        """Whether `term` is computed from the number that has this name."""
        return any(reading.label is label for reading in filter(None, map(self.readings.get, term.origins)))

    def without_unused(self, body: Body, named: Iterable[ArrayRef]) -> Body:
        """Leave out the cells that no node depends on, such as those of a body's temporary variables."""
        if not self._storages:
            return body
        needs: dict[Any, list[Any]] = {}
        waiting: list[Any] = [array.storage for array in named]
        for op in (item.op for item in walk(*body.items)):
            used = [origin for term in op.exprs() for origin in term.origins]
            if (key := self._key(op)) is None:
                waiting += used
            else:
                needs.setdefault(key, []).extend([op.src.storage] if isinstance(op, ops.Read) else used)
        live: set[Any] = set()
        while waiting:
            if (key := waiting.pop()) not in live:
                live.add(key)
                waiting += needs.get(key, ())

        def pruned(inner: Body) -> Body:
            items = (item for item in inner.items if (key := self._key(item.op)) is None or key in live)
            return inner._replace(items=tuple(i._replace(bodies=tuple(map(pruned, i.bodies))) for i in items))

        return pruned(body)

    def _key(self, op: ops.Op) -> Storage | Origin | None:
        """Return what an op defines, if it is one that is needed only if that is."""
        if isinstance(op, ops.Read) and op.element.data in self.readings:
            return op.element.data
        return op.dst.storage if isinstance(op, ops.Assign) and op.dst.storage in self._storages else None
