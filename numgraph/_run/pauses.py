"""Where a run can pause, and what is left to do afterwards.

An outermost loop that pauses writes its record, and the nodes that depend on it are skipped. To go on,
another program runs the remaining passes and those nodes. All that crosses a pause therefore lies in memory
that the executable owns, under names that depend on the graph alone, so another device can go on too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numgraph._errors import Line
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Pick, Storage, StorageKind, new_array
from numgraph._graph.blueprint import (
    Body,
    Item,
    arrays_in,
    bodies_of,
    embedded,
    holds,
    map_operands,
    new_item,
    origins_in,
    predecessors,
    sorted_items,
    walk,
    with_bodies,
)
from numgraph._graph.expr import INT, Origin, Parameter, Term, constant, promote
from numgraph._plan import duration
from numgraph._plan.guards import all_zero, assigning, reading, rewired, unless
from numgraph._plan.holds import without_copies
from numgraph._plan.limits import Limits
from numgraph._plan.loops import LATENCY

#: The record of a loop that has not begun, because one before it has paused.
_SKIPPED = -1


@functools.cache
def passes_parameter(number: int) -> Parameter:
    """Return the parameter that holds the passes that a paused loop has done."""
    return Parameter(f"<passes {number}>", np.int64(0))


def number_of(op: ops.Pausable) -> int:
    return op.record.address // INT.itemsize


def _outside_loops(*items: Item) -> Iterator[Item]:
    for item in items:
        yield item
        for body in () if isinstance(item.op, ops.Loop) else bodies_of(item):
            yield from _outside_loops(*body.items)


def _map_outside_loops(body: Body, change: Callable[[Item], Iterator[Item]]) -> Body:
    def visit(item: Item) -> Item:
        inner = () if isinstance(item.op, ops.Loop) else bodies_of(item)
        return with_bodies(item, (_map_outside_loops(each, change) for each in inner)) if inner else item

    return body._replace(items=tuple(new for item in body.items for new in change(visit(item))))


def _loops(*items: Item) -> list[ops.Pausable]:
    return [item.op for item in _outside_loops(*items) if isinstance(item.op, ops.Pausable)]


def _on_the_way(body: Body, paused: Collection[int]) -> Iterator[Item]:
    """Yield the items of a body, and those of the arms and children in it that hold a paused loop."""
    for item in body.items:
        yield item
        for inner in () if isinstance(item.op, ops.Loop) else bodies_of(item):
            if any(number_of(op) in paused for op in _loops(*inner.items)):
                yield from _on_the_way(inner, paused)


def _waits(body: Body, numbers: Collection[int], in_turn: bool) -> Iterator[tuple[Item, frozenset[int]]]:
    """Yield the items in order, each with the nearest of these loops that it depends on.

    A call of the host depends on all loops before it, and with `in_turn` so does every item.
    """
    preds, passed_on = predecessors(body), dict[int, frozenset[int]]()
    unfollowed = frozenset[int]()
    for item in sorted_items(body):
        waited = frozenset[int]().union(*(passed_on.get(serial, ()) for serial in preds[item.serial]))
        if unfollowed and (in_turn or holds(item, ops.Message)):
            waited |= unfollowed
        own = frozenset(map(number_of, _loops(item))).intersection(numbers)
        passed_on[item.serial] = own or waited
        # A branch may skip its loop, which then says nothing of those before it.
        unfollowed = (unfollowed - waited if own and isinstance(item.op, ops.Loop) else unfollowed) | own
        yield item, waited


def _remainder(body: Body, paused: Collection[int], in_turn: bool) -> list[Item]:
    """Return what a pause of these loops has left undone."""
    items: list[Item] = []
    for item, waited in _waits(body, paused, in_turn):
        op = item.op
        if waited:
            items.append(item)
        elif isinstance(op, ops.Pausable) and number_of(op) in paused:
            start = op.start.astype(INT) + passes_parameter(number_of(op)) * op.step.astype(INT)
            items.append(item._replace(op=op.replace(start=start)))
        elif not isinstance(op, ops.Loop) and (
            left := [i for b in bodies_of(item) for i in _remainder(b, paused, in_turn)]
        ):
            # Of a branch, only the arm that was taken can have paused.
            items.append(embedded(item, left))
    present = {item.serial for item in items}
    return [item._replace(after=item.after & present) for item in items]


class Variant(NamedTuple):
    """The body of one program: of a whole run, or of what a pause has left."""

    body: Body
    #: The loops that can pause in it.
    loops: list[ops.Pausable]


class Pauses:
    def __init__(self, body: Body, limits: Limits, earlier: Pauses | None = None) -> None:
        """The memory of an `earlier` form of the same graph is taken over."""
        self._limits, self._plain = limits, without_copies(body, may_pause=True)
        #: Whether a node can end the run, so that no other may overtake it or be overtaken by it.
        self._in_turn = any(holds(item, ops.Require) for item in body.items)
        outer = list(_outside_loops(*self._plain.items))
        self.count = sum(isinstance(item.op, ops.Loop) for item in outer)
        #: It is equal for graphs in which a pause means the same.
        self.outline = [
            (item.op.kind, [array.form[:3] for array, _ in item.op.arrays()][:1] * item.op.top_level)
            for item in outer
        ] + [item.op.element.dtype for item in outer if isinstance(item.op, ops.Read)]
        self._earlier: dict[str, ArrayRef] = (
            earlier.kept if earlier and earlier.outline == self.outline else {}
        )
        #: Elements and allocations that outlast a pause, by the names under which they are saved.
        self.kept: dict[str, ArrayRef] = {}
        self.records = new_array(StorageKind.OWNED, (self.count,), INT)
        self._allocations = [item.op for item in outer if isinstance(item.op, ops.Allocate)]
        #: By the serial of a node that a pause may leave behind: an element, and the reads that restore it.
        self._restoring: dict[int, tuple[Origin, list[Item]]] = {}
        self._marked = self._mark() if self.count else self._plain

    def _kept(self, name: str, like: ArrayRef | Term) -> ArrayRef:
        shape = like.shape if isinstance(like, ArrayRef) else ()
        new = new_array(StorageKind.OWNED, shape, like.dtype, padded=True)
        return self.kept.setdefault(name, self._earlier.get(name, new))

    def _keeping(self, name: str, op: ops.Read, line: Line) -> Iterator[Item]:
        """Keep an element with its indices, so that the nodes that use it can still report a bad one."""
        reads, picks = [], []
        for n, pick in enumerate(op.src.picks):
            position = pick.position.astype(INT)
            index = self._kept(f"{name} index {n}", position)
            # An index that faults leaves this one, which is out of range.
            yield assigning(index, constant(np.int64(pick.size)), line)
            yield new_item(ops.Keep(index, position, ops.Given()), line)
            read, element = reading(index, line)
            reads.append(read)
            picks.append(Pick(element, pick.size, 0))
        kept = self._kept(name, op.element)
        yield (keep := new_item(ops.Keep(kept, op.element, ops.Given()), line))
        reads.append(new_item(ops.Read(kept.replace(picks=tuple(picks)), op.element), line))
        self._restoring[keep.serial] = op.element.data, reads

    def _mark(self) -> Body:
        """Number the outermost loops, set their counts by nodes of their own, and keep the elements."""
        loops, reads = itertools.count(), itertools.count()
        for n, allocation in enumerate(self._allocations):
            self._kept(f"allocation {n}", allocation.array)

        def marked(item: Item) -> Iterator[Item]:
            op = item.op
            if isinstance(op, ops.Loop):
                number, made = (
                    next(loops),
                    None if op.count is None else new_array(StorageKind.SCRATCH, (), INT),
                )
                seconds = duration.pass_seconds(item.bodies[0].items, self._limits)
                record = self.records[number, ...]
                yield item._replace(
                    op=ops.as_loop(op, ops.Pausable, count=made, record=record, seconds=seconds)
                )
                if op.count is not None and made is not None:
                    read, element = reading(made, item.line)
                    kept = self._kept(f"count {number}", made)
                    again, total = reading(kept, item.line)
                    self._restoring[again.serial] = total.data, [new_item(again.op, item.line)]
                    yield from (read, assigning(kept, element + passes_parameter(number), item.line), again)
                    count = promote(Term("index", (total,), INT, True), op.count.dtype)
                    yield assigning(op.count, count, item.line)._replace(enabled=item.enabled)
                return
            yield item
            if isinstance(op, ops.Read):
                yield from self._keeping(f"element {next(reads)}", op, item.line)

        return _map_outside_loops(self._plain, marked)

    def _is_long(self, op: ops.Pausable) -> bool:
        length = op.length()
        return length is None or (length > 1 and (op.seconds is None or length * op.seconds > LATENCY))

    def _resumed(self, paused: Collection[int]) -> list[Item]:
        """Return what a pause has left, after new reads of the elements that it needs from before."""
        items = _remainder(self._marked, paused, self._in_turn)
        needed, present = origins_in(*items), {item.serial for item in walk(*items)}
        # A child that is embedded in several places keeps its elements in each.
        done = (item.serial for item in _on_the_way(self._marked, paused) if item.serial not in present)
        reads = dict(self._restoring[serial] for serial in done if serial in self._restoring)
        return [*(read for origin in reads if origin in needed for read in reads[origin]), *items]

    def held_back(self, paused: Collection[int]) -> list[bool]:
        """Say of each node outside the loops whether a pause of these has left it undone."""
        left = {item.serial for item in _outside_loops(*_remainder(self._marked, paused, self._in_turn))}
        return [item.serial in left for item in _outside_loops(*self._plain.items)]

    def _guarded(self, body: Body, whole: Sequence[Body], numbers: Collection[int]) -> Body:
        """`body` is a part of one of the `whole` ones. Those say what waits, as they do for `_remainder`."""
        waits = {i.serial: (i, waited) for b in whole for i, waited in _waits(b, numbers, self._in_turn)}

        def waited_by(item: Item) -> frozenset[int]:
            return waits[item.serial][1] if item.serial in waits else frozenset()

        items: list[Item] = []
        for waited, run in itertools.groupby(sorted_items(body), waited_by):
            group = [
                item
                if isinstance(item.op, ops.Loop) or not _loops(item)
                else with_bodies(
                    item,
                    (self._guarded(b, bodies_of(waits[item.serial][0]), numbers) for b in bodies_of(item)),
                )
                for item in run
            ]
            if not waited:
                items += group
                continue
            flags, line = [self.records[n, ...] for n in sorted(waited)], group[0].line
            for loop in (loop for loop in _loops(*group) if number_of(loop) in numbers):
                reads, clear = all_zero(flags, line)
                items += [
                    *reads,
                    assigning(loop.record, (~clear).astype(INT) * constant(np.int64(_SKIPPED)), line),
                ]
            items += unless(flags, group)
        return rewired(body, items)

    def variant(self, paused: Collection[int], may_pause: bool) -> Variant:
        body = Body(tuple(self._resumed(paused))) if paused else self._marked
        numbers = {number_of(op) for op in _loops(*body.items) if may_pause and self._is_long(op)}
        crossing = (
            {a.storage for a, _ in arrays_in(*_remainder(self._marked, {*numbers, *paused}, self._in_turn))}
            if numbers or paused
            else set()
        )
        held: dict[Storage, Storage] = {}
        for n, op in enumerate(self._allocations):
            if op.array.storage in crossing:
                held[op.array.storage] = self.kept[f"allocation {n}"].storage
                # Only a node can allocate such memory, and it is gone when the run ends.
                numbers = (
                    set()
                    if op.memory_type != "device" or op.device is not None or op.peer_access
                    else numbers
                )
        if not (numbers or paused):
            return Variant(self._plain, [])

        def settled(item: Item) -> Iterator[Item]:
            op = item.op
            if isinstance(op, ops.Allocate | ops.Free) and op.array.storage in held:
                op = ops.Join()
            elif isinstance(op, ops.Pausable) and number_of(op) not in numbers:
                op = ops.as_loop(op)
            yield item._replace(op=op)

        def rename(array: ArrayRef) -> ArrayRef:
            return array.replace(storage=held[array.storage]) if array.storage in held else array

        body = _map_outside_loops(body, settled)
        body = map_operands(body, rename) if held else body
        return Variant(self._guarded(body, [self._marked], numbers), _loops(*body.items))
