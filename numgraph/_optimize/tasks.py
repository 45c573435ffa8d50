"""The launches that passes may rewrite, each with its kernel specialised and its footprint known."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from numgraph._config import Dim3
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, StorageKind, overlap
from numgraph._graph.blueprint import Body, Item, walk_once
from numgraph._graph.expr import Term
from numgraph._graph.spans import SpanIndex
from numgraph._kernel.code import Code
from numgraph._kernel.specialize import Known, Specialized, specialize
from numgraph._kernel.types import Part

#: A kernel is compiled for at most so many sets of integer arguments.
_MOST_VARIANTS = 4
_MOST_TABLE_BYTES = 1024
#: A table pays in a loop of so many passes. One in the caller's GPU memory must be read back before each run.
_PASSES_FOR_A_TABLE, _PASSES_FOR_A_BOUND_TABLE = 4, 200


class Surroundings(NamedTuple):
    """What the owner of a program knows beyond its body."""

    #: Returns the bytes that an array spans, if the owner will lower again before it runs with others.
    contents: Callable[[ArrayRef], bytes | None] = lambda array: None
    #: The serials of the nodes that have been edited. They stay alone, so that further edits need no compile.
    edited: Collection[int] = ()
    #: Returns how many bytes of working memory the passes may add.
    room: Callable[[], int] = lambda: 2**62


class Task(NamedTuple):
    item: Item
    launch: ops.Launch
    source: Specialized
    #: The integer arguments that are compiled in, and the tables, each with its contents.
    numbers: tuple[str, ...] = ()
    tables: tuple[tuple[ops.Argument, bytes], ...] = ()

    @property
    def code(self) -> Code:
        assert self.launch.code is not None
        return self.launch.code

    @property
    def extent(self) -> Dim3:
        """How many threads along each axis can have an effect."""
        x, y, z = (high + 1 for _, high in self.source.footprint.active or ((0, 0),) * 3)
        return x, y, z

    def argument(self, slot: int) -> ops.Argument:
        return self.launch.arguments[self.code.slots[slot].argument]


def extent_of(tasks: Iterable[Task]) -> Dim3:
    """Return the threads along each axis that cover all these tasks."""
    x, y, z = map(max, zip(*(task.extent for task in tasks)))
    return x, y, z


def integers_of(launch: ops.Launch) -> dict[int, int]:
    """Return the constant integer arguments by position, as the signed numbers that have their bits."""
    return {
        n: int.from_bytes(value.data.tobytes(), "little", signed=True)
        for n, (_, role, value, _) in enumerate(launch.arguments)
        if role == ops.Role.SCALAR
        and isinstance(value, Term)
        and value.op == "const"
        and value.dtype.kind in "biu"
    }


def is_aligned(array: ArrayRef) -> bool:
    return not array.address % array.dtype.alignment


def obstacle(op: ops.Launch) -> str:
    """Say why a launch must keep its threads as they are, in words that follow the kernel's name."""
    code, config = op.code, op.config
    if code is None:
        return "is machine code"
    if config.cluster or config.cooperative:
        return "is launched in clusters or cooperatively"
    if op.barrier:
        return "takes a raw pointer"
    if not all(is_aligned(array) for array, _ in op.arrays()):
        return "works on a copy of an array that is not aligned"
    if any(argument.role == ops.Role.ALIAS for argument in op.arguments):
        return "takes several views of one array from its globals"
    return code.tie or code.unpinnable


def why_alone(item: Item, found: Task | str | None) -> str:
    """Say why a node cannot share a kernel, given what came of making its task."""
    what = f"kernel {item.op.name!r}" if isinstance(item.op, ops.Launch) else f"the {item.op.kind} node"
    return f"{what} at {item.line} {found if isinstance(found, str) else 'needs a node of its own'}"


class Tasks:
    def __init__(self, body: Body, arch: str, surroundings: Surroundings) -> None:
        self.arch, self.surroundings = arch, surroundings
        self._written: SpanIndex[ArrayRef] = SpanIndex()
        self._integers: dict[Code | None, set[tuple[tuple[int, int], ...]]] = defaultdict(set)
        self._known: dict[tuple[ops.Op, int, int], Task | str] = {}
        #: Whether something may write memory that no node names, or wait for one that does.
        self._open = False
        written: dict[object, ArrayRef] = {}
        for op in (item.op for item in walk_once(*body.items)):
            self._open |= op.barrier
            written |= {array.key: array for array, writes in op.arrays() if writes}
            if isinstance(op, ops.Launch):
                self._integers[op.code].add(tuple(integers_of(op).items()))
        for array in written.values():
            self._written.add(array, array)

    def _steady_integers(self, op: ops.Launch) -> dict[int, int]:
        own, everyone = integers_of(op), self._integers[op.code]
        if len(everyone) <= _MOST_VARIANTS:
            return own
        return {n: value for n, value in own.items() if all((n, value) in other for other in everyone)}

    def _table(self, array: ArrayRef, passes: float) -> bytes | None:
        least = _PASSES_FOR_A_BOUND_TABLE if array.storage.kind == StorageKind.DEVICE else _PASSES_FOR_A_TABLE
        small = array.dtype.kind in "biu" and 0 < array.nbytes <= _MOST_TABLE_BYTES and array.layout != "A"
        if self._open or passes < least or array.picks or not small:
            return None
        if any(overlap(array, other) for other in self._written.near(array)):
            return None
        return self.surroundings.contents(array)

    def of(self, item: Item, passes: float) -> Task | str:
        """Return the task of a launch that runs so often, or why it has none."""
        key = item.op, item.serial, (passes >= _PASSES_FOR_A_TABLE) + (passes >= _PASSES_FOR_A_BOUND_TABLE)
        if key not in self._known:
            self._known[key] = self._make(item, passes)
        return self._known[key]

    def _make(self, item: Item, passes: float) -> Task | str:
        op = item.op
        assert isinstance(op, ops.Launch)
        if problem := obstacle(op):
            return problem
        code, config = op.code, op.config
        assert code is not None
        if code.options.launch_bounds or code.options.max_registers or config.shared_memory:
            return "has its own limits on registers, threads or shared memory"
        if any(name.startswith("NRT_") for name in code.facts.operations):
            return "allocates arrays"
        if any(blocks * size >= 2**31 for blocks, size in zip(config.grid, config.block)):
            return "has 2³¹ threads or more along one axis"
        edited = item.serial in self.surroundings.edited
        integers, numbers, tables = {} if edited else self._steady_integers(op), {}, {}
        for n, slot in enumerate(code.slots):
            value = op.arguments[slot.argument].value
            if slot.part in (Part.SIZE, Part.ITEMSIZE):
                numbers[n] = value.size if slot.part == Part.SIZE else value.itemsize
            elif slot.part in (Part.EXTENT, Part.STRIDE):
                numbers[n] = (value.shape if slot.part == Part.EXTENT else value.strides)[slot.number]
            elif slot.part == Part.VALUE and slot.argument in integers:
                numbers[n] = integers[slot.argument]
            elif (
                slot.part == Part.ADDRESS and not edited and (data := self._table(value, passes)) is not None
            ):
                tables[n] = data
        source = specialize(
            code, self.arch, Known(config.grid, config.block, tuple(numbers.items()), tuple(tables.items()))
        )
        if source is None:
            return "calls itself"
        used = tuple((op.arguments[code.slots[n].argument], tables[n]) for n in source.tables)
        return Task(item, op, source, tuple(dict.fromkeys(op.arguments[n].label for n in integers)), used)


def first_contents(array: ArrayRef) -> bytes | None:
    """Serve as `contents` where nobody can reach the graph's own arrays, as in a sweep."""
    storage, (low, high) = array.storage, array.span
    if storage.kind != StorageKind.OWNED or storage.seeding is not None:
        return None
    return (
        np.zeros(high - low, np.uint8) if storage.initial is None else storage.initial[low:high]
    ).tobytes()
