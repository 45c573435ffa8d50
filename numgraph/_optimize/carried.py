"""Takes statements such as `step += 1` and `time += dt` out of a loop's passes, so that they cost no launch.

A counter becomes an expression of the loop's index. For any other number that depends only on its kind, one
thread works out the values of many passes beforehand, and the passes read them from a table.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Pick, StorageKind, new_array, overlap
from numgraph._graph.blueprint import (
    Body,
    Item,
    arrays_in,
    map_operands,
    origins_in,
    walk,
    with_values,
)
from numgraph._graph.expr import INT, Origin, Term, where
from numgraph._optimize.chunks import Chunker, as_term
from numgraph._optimize.periods import Number
from numgraph._plan.elements import may_write
from numgraph._plan.guards import assigning, reading
from numgraph._plan.host import may_fault


def _statements(loop: Item, free: Callable[[Item], bool]) -> Iterator[tuple[Item, ArrayRef, Term]]:
    """Yield the items that set one fixed element and cannot fault, each with that element and its value."""
    assert isinstance(loop.op, ops.Loop)
    for item in loop.bodies[0].items:
        op = item.op
        if isinstance(op, ops.Fill) and isinstance(op.value, Term) and op.dst.size == 1 and not op.dst.picks:
            fixed = not any(overlap(op.dst, array) for array, _ in loop.op.arrays())
            if (
                fixed
                and free(item)
                and not may_fault(op.value)
                and not op.dst.address % op.dst.dtype.alignment
            ):
                yield item, op.dst, op.value


def _is(array: ArrayRef, cell: ArrayRef) -> bool:
    same_place = (array.storage.space, array.address) == (cell.storage.space, cell.address)
    return same_place and array.size == 1 and array.dtype == cell.dtype and not array.picks


def unread_statements(loop: Item, free: Callable[[Item], bool], safe: Collection[Origin]) -> set[int]:
    """Return the ids of the statements whose results the loop never uses, so that only the last counts."""
    items = loop.bodies[0].items
    reads = {
        item.op.element.data for item in items if isinstance(item.op, ops.Read) and not item.op.src.picks
    }
    return {
        id(item)
        for item, cell, value in _statements(loop, free)
        if isinstance(item.op, ops.Assign) and value.origins <= reads.union(safe)
        if not any(overlap(cell, array) for array, _ in arrays_in(*(i for i in items if i is not item)))
    }


def _increment(value: Term, reads: Collection[Origin]) -> int | None:
    """Return what `value` adds to one of these elements, if that is a constant."""
    if value.op not in ("add", "subtract") or value.dtype != INT:
        return 0 if isinstance(value.data, Origin) and value.data in reads and value.dtype == INT else None
    rest = _increment(value.args[0], reads)
    if rest is None or value.args[1].op != "const":
        return None
    return rest + int(value.args[1].data) * (1 if value.op == "add" else -1)


def without_a_counter(loop: Item, free: Callable[[Item], bool]) -> tuple[Item, Item] | None:
    """Return a read of a counter's first value, and the loop with no read of that counter."""
    op, items = loop.op, loop.bodies[0].items
    assert isinstance(op, ops.Loop) and op.index is not None
    for item, cell, value in _statements(loop, free) if op.step.op == "const" else ():
        before = items[: next(n for n, each in enumerate(items) if each is item)]
        reads = {id(i): i.op.element for i in before if isinstance(i.op, ops.Read) and _is(i.op.src, cell)}
        others = [each for each in items if each is not item and id(each) not in reads]
        step = _increment(value, {element.data for element in reads.values()})
        if not step or abs(step) >= 2**31 or any(may_write(each, cell) for each in others):
            continue
        if any(overlap(cell, array) for array, _ in arrays_in(*others)):
            continue
        read, first = reading(cell, item.line)
        passes = op.index.astype(INT) - op.start.astype(INT)
        passes = passes if op.step.data == 1 else passes // op.step
        count = first + (passes if step == 1 else passes * as_term(step))
        values = {element.data: Term("index", (count,), INT, element.weak) for element in reads.values()}
        (changed,) = with_values(
            [loop._replace(bodies=(Body(tuple(i for i in items if id(i) not in reads)),))], values
        )
        return read, changed
    return None


class Recurrence:
    """The statements of a loop that depend only on one another, its index, and what it never changes."""

    def __init__(self, loop: Item, free: Callable[[Item], bool], safe: Collection[Origin]) -> None:
        self.items, self.line = loop.bodies[0].items, loop.line
        assert isinstance(loop.op, ops.Loop)
        self._rotating, self._safe = loop.op.rotating, safe
        self._reads = {
            item.op.element.data: item.op.src for item in self.items if isinstance(item.op, ops.Read)
        }
        self.statements = {id(item): (cell, value) for item, cell, value in _statements(loop, free)}
        while unfit := [key for key, pair in self.statements.items() if not self._fits(*pair)]:
            del self.statements[unfit[0]]
        cells = [cell for cell, _ in self.statements.values()]
        self.cells = [
            cell for n, cell in enumerate(cells) if not any(_is(other, cell) for other in cells[:n])
        ]
        sources = (
            self._reads.get(origin) for _, value in self.statements.values() for origin in value.origins
        )
        # Where no statement reads another's result, each can join a kernel, which costs less.
        if not any(source is not None and self._cell_of(source) is not None for source in sources):
            self.statements, self.cells = {}, []

    def _fits(self, cell: ArrayRef, value: Term) -> bool:
        others = [item for item in self.items if id(item) not in self.statements]
        cells = [each for each, _ in self.statements.values()]

        def is_known(origin: Origin) -> bool:
            if (src := self._reads.get(origin)) is None or src.picks:
                return origin in self._safe
            moves = any(overlap(src, array) for array in self._rotating)
            shared = any(overlap(src, each) and not _is(src, each) for each in cells)
            return not (moves or shared or any(may_write(item, src) for item in others))

        def can_move(item: Item, array: ArrayRef) -> bool:
            arguments = item.op.arguments if isinstance(item.op, ops.Launch) else ()
            raw = isinstance(item.op, ops.Launch) and item.op.code is None
            return _is(array, cell) and not raw and all(a.role != ops.Role.ALIAS for a in arguments)

        uses = ((item, a) for item in walk(*self.items) for a, _ in item.op.arrays() if overlap(a, cell))
        return (
            all(map(is_known, value.origins))
            and not any(may_write(item, cell) for item in others)
            and all(can_move(item, array) for item, array in uses)
        )

    def _cell_of(self, array: ArrayRef) -> int | None:
        return next((n for n, cell in enumerate(self.cells) if _is(array, cell)), None)

    def split(self, rows: int, row: Term) -> tuple[list[Item], list[Item], list[ArrayRef]]:
        """Return a pass that fills one row of the tables, the rest of the pass, and the tables.

        The first tables hold the value of each cell as a pass begins.
        """
        tables = [new_array(StorageKind.SCRATCH, (rows,), cell.dtype) for cell in self.cells]
        present: dict[int, ArrayRef] = {}
        filling, rest = list[Item](), list[Item]()
        needed = origins_in(*(item for item in self.items if id(item) in self.statements))

        def store(n: int, table: ArrayRef) -> None:
            read, value = reading(self.cells[n][(0,) * self.cells[n].ndim], self.line)
            present[n] = ArrayRef(table.storage, 0, (), (), table.dtype, (Pick(row, rows, table.itemsize),))
            filling.extend([read, assigning(present[n], value, self.line)])

        def rename(array: ArrayRef) -> ArrayRef:
            if (n := self._cell_of(array)) is None:
                return array
            if n not in present:
                tables.append(new_array(StorageKind.SCRATCH, (rows,), array.dtype))
                store(n, tables[-1])
            return present[n].replace(shape=array.shape, strides=array.strides)

        for n in range(len(self.cells)):
            store(n, tables[n])
        for item in self.items:
            if id(item) in self.statements:
                filling.append(item)
                present.pop(self._cell_of(self.statements[id(item)][0]) or 0, None)
                continue
            if isinstance(item.op, ops.Read) and item.op.element.data in needed:
                filling.append(item)
            rest += map_operands(Body((item,)), rename).items
        return filling, rest, tables

    def rewound(self, cut: Chunker, first: Number, tables: Sequence[ArrayRef]) -> Iterator[Item]:
        """After a pause in the passes from `first`, take the cells back to where those have ended."""
        assert cut.pause is not None
        read, record = reading(cut.pause.record, self.line)
        row = where(record > 0, record - cut.pause.passes_after(as_term(first)), as_term(0))
        yield read
        for cell, table in zip(self.cells, tables):
            (early, then), (late, now) = (
                reading(table[row], self.line),
                reading(cell[(0,) * cell.ndim], self.line),
            )
            yield from (early, late, assigning(cell, where(record > 0, then, now), self.line))
