"""Cuts a loop into stretches. Most passes of each run in a faster way, and its last ones as written.

Those last passes take the periodic branches, and do whatever else the faster way leaves out.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from numgraph._graph import ops
from numgraph._graph.arrays import overlap
from numgraph._graph.blueprint import Item, arrays_in, holds, origins_in, walk
from numgraph._graph.expr import Origin, Term
from numgraph._optimize.chunks import Chunker, as_term, least, most
from numgraph._optimize.periods import Number, Period
from numgraph._plan.elements import may_write
from numgraph._plan.guards import unless

#: Rewrites a loop that stays one of launches, given the further values that cannot fault in it.
Plain = Callable[[Item, frozenset[Origin]], Item]


def watched_by_until(loop: Item, branches: Collection[int]) -> list[Item] | None:
    """Return the reads behind `until`, if only the `branches` with these ids can change it. Else `None`."""
    op, items = loop.op, loop.bodies[0].items
    assert isinstance(op, ops.Loop) and op.index is not None
    if op.until is None:
        return []
    counted = op.count is not None and any(overlap(op.count, array) for array, _ in arrays_in(*items))
    if not branches or counted or op.index.data in op.until.origins:
        return None
    watched = []
    for n, item in enumerate(items):
        if isinstance(read := item.op, ops.Read) and read.element.data in op.until.origins:
            others = (other for k, other in enumerate(items) if k > n or id(other) not in branches)
            moves = any(overlap(read.src, array) for array in op.rotating)
            if moves or origins_in(item) or any(may_write(other, read.src) for other in others):
                return None
            watched.append(item)
    own = {item.op.element.data for item in walk(*items) if isinstance(item.op, ops.Read)}
    return watched if len(own & op.until.origins) == len(watched) else None


class Stretches(NamedTuple):
    cut: Chunker
    #: A stretch ends with each pass that this names. With `None` the whole loop is one stretch.
    between: Period | None
    #: The reads behind `until`. They follow each stretch as they are, so they must know of any new layout.
    watched: list[Item]
    #: So many passes at least run as they are written.
    trailing: int
    #: Returns the items for so many turns from a pass. The number of turns is a multiple of `multiple`.
    fast: Callable[[Number, Number], Iterable[Item]]
    plain: Plain
    multiple: int = 1

    def items(self) -> list[Item]:
        cut, passes = self.cut, self.cut.passes
        if self.between is None:
            return [*self._stretch(0, passes), *cut.counted(passes)]
        length = self.between.length
        head = (self.between.rest - cut.start) % length + 1
        if cut.op.until is not None:
            return self._until(head, length)
        head = least(head, passes)
        whole = (passes - head) // length
        if isinstance(head, int) and head == length:
            head, whole = 0, whole + 1
        parts = [self._stretch(0, head)]
        if isinstance(whole, Term) or whole:
            middle = cut.repeat(0, whole, lambda n: self._stretch(head + n * length, length), ops.Chunks)
            parts.append([cut.pausable(middle, lambda n: head + n * length)])
        parts.append(self._stretch(head + whole * length, passes - head - whole * length))
        items: list[Item] = []
        for part in parts:
            paused = cut.pause is not None and any(holds(item, ops.Pausable) for item in items)
            items += unless([cut.pause.record], part) if paused and cut.pause else part
        return [*items, *cut.counted(passes)]

    def _until(self, head: Number, length: int) -> list[Item]:
        """The first pass is a stretch of its own, since `until` may hold from the start."""
        cut, passes = self.cut, self.cut.passes

        def end(n: Number) -> Number:
            return least(most(head + (n - 1) * length, least(n + 1, 1)), passes)

        def stretch(n: Term) -> list[Item]:
            first = end(n - 1) * least(n, 1)
            return [*self._stretch(first, end(n) - first), *cut.counted(end(n)), *self.watched]

        count = (-(-most(passes - head, 0) // length) + 2) * least(passes, 1)
        loop = cut.repeat(0, count, stretch, ops.Chunks)
        loop = loop._replace(op=loop.op.replace(until=cut.op.until))
        return [*cut.counted(0), cut.pausable(loop, lambda n: end(n - 1))]

    def _stretch(self, first: Number, length: Number) -> list[Item]:
        cut, period = self.cut, self.cut.op.rotation.period
        turns = most(length - self.trailing, 0) // period
        turns = turns - turns % self.multiple if self.multiple > 1 else turns
        left = length - turns * period
        fast = self.fast(first, turns) if isinstance(turns, Term) or turns else ()
        if isinstance(left, int) and not left:
            return list(fast)

        def rest(start: Number) -> list[Item]:
            return [
                self.plain(
                    cut.part(cut.loop.bodies[0].items, start, left, ops.Chunks), as_term(start).origins
                )
            ]

        return cut.going_on(fast, first + turns * period, left, rest)
