"""Cuts a time loop into chunks of passes, each of which one kernel can run by itself.

A chunk is short enough for the GPU to stay responsive, and it begins wherever a periodic branch is taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from numgraph._graph import ops
from numgraph._graph.blueprint import Body, Item, holds, map_operands, next_serial, with_values
from numgraph._graph.expr import INT, Origin, OriginKind, Term, constant, promote, where
from numgraph._optimize.periods import Number, Period
from numgraph._plan.guards import assigning, reading
from numgraph._plan.loops import LATENCY

LEAST_PASSES = 4
#: The estimated time of a kernel that holds a loop. It leaves room for the estimate to be five times too low.
SECONDS, MOST_PASSES = 0.02, 2**20


def chunk_length(longest: int, period: Period | None) -> int:
    """Return the most passes, up to `longest`, such that no branch is taken inside a chunk."""
    if period is None:
        return longest
    common = period.length
    fewest = -(-common // max(longest, 1))
    return next((common // parts for parts in range(fewest, fewest + 1000) if common % parts == 0), 1)


def as_term(number: Number) -> Term:
    return number if isinstance(number, Term) else constant(np.int64(number))


def _number(term: Term) -> Number:
    return int(term.data) if term.op == "const" else term.astype(INT)


def least(a: Number, b: Number) -> Number:
    return np.minimum(a, b) if isinstance(a, Term) or isinstance(b, Term) else min(a, b)


def most(a: Number, b: Number) -> Number:
    return np.maximum(a, b) if isinstance(a, Term) or isinstance(b, Term) else max(a, b)


class Chunker:
    """Builds the loops that stand for one. Passes are numbered from 0, whatever its bounds."""

    def __init__(self, loop: Item) -> None:
        assert isinstance(loop.op, ops.Loop) and loop.op.index is not None
        self.loop, self.op, self.origin = loop, loop.op, loop.op.index.data
        self.start, stop, self.step = map(_number, (self.op.start, self.op.stop, self.op.step))
        self.passes = most(ops.trip_count(self.start, stop, self.step), 0)
        self.pause = self.op if isinstance(self.op, ops.Pausable) else None

    def counter(self) -> Term:
        # Terms are told apart by the places of their origins, and no loop of the user's has a negative one.
        place = -1, next_serial()
        return Term("index", (), INT, data=Origin(OriginKind.INDEX, self.loop.line, -1, place, False, -1))

    def at_pass(self, items: Iterable[Item], number: Number, turn: int = 0) -> tuple[Item, ...]:
        """Return the items as they are in one pass, which is `turn` after the arrays were last at home."""
        moved = number if isinstance(self.step, int) and self.step == 1 else number * self.step
        index, rotation = Term("index", (as_term(self.start + moved),), INT, True), self.op.rotation

        body = Body(with_values(items, {self.origin: index}))
        if not turn:
            return body.items
        turned = functools.partial(rotation.after, turn)
        return map_operands(body, turned).items

    def repeat(
        self, first: Number, stop: Number, items: Callable[[Term], Iterable[Item]], kind: type = ops.Loop
    ) -> Item:
        counter = self.counter()
        op = kind(as_term(first), as_term(stop), as_term(1), None, counter)
        return Item(self.loop.serial, op, self.loop.line, bodies=(Body(tuple(items(counter))),))

    def pausable(self, loop: Item, passes: Callable[[Term], Number], seconds: float | None = None) -> Item:
        """Let a new loop pause in the place of this one, unless it is short and nothing in it can.

        `passes(n)` of this one's are done after n of its own, each of which takes `seconds` at most.
        """
        op, items = loop.op, loop.bodies[0].items
        assert isinstance(op, ops.Loop)
        nested, length = holds(loop, ops.Pausable), op.length()
        short = length is not None and (length <= 1 or (seconds is not None and length * seconds <= LATENCY))
        if self.pause is None or (short and not nested):
            return loop
        until = op.until
        if nested:
            read, record = reading(self.pause.record, loop.line)
            items, until = (*items, read), record > 0 if until is None else until | (record > 0)
        done = self.pause.passes_after(as_term(passes(ops.MADE)))
        op = ops.as_loop(
            op,
            ops.Pausable,
            until=until,
            record=self.pause.record,
            passes=done,
            seconds=seconds,
            like=type(op),
        )
        return loop._replace(op=op, bodies=(Body(items),))

    def going_on(
        self, before: Iterable[Item], first: Number, length: Number, items: Callable[[Number], Iterable[Item]]
    ) -> list[Item]:
        """Return `before`, which ends at pass `first`, and then the `items(first)` of `length` more passes.

        If `before` pauses, those passes follow wherever it has ended, and the pause comes after them.
        """
        before = list(before)
        if self.pause is None or not any(holds(item, ops.Pausable) for item in before):
            return [*before, *items(first)]
        (read, record), line = reading(self.pause.record, self.loop.line), self.loop.line
        reached = where(record > 0, record - self.pause.passes_after(as_term(0)), as_term(first))
        moved = assigning(self.pause.record, where(record > 0, record + as_term(length), record), line)
        return [*before, read, *items(reached), moved]

    def whole_turns(self, length: int, chunk: Callable[[Number, Number], Iterable[Item]]) -> list[Item]:
        """Run `chunk(first, count)` for `length` turns of the rotation at a time, and then for the rest.

        A count that the host knows makes a faster kernel than one that is read from memory.
        """
        period = self.op.rotation.period
        turns = self.passes // period
        if isinstance(turns, int) and turns <= length:
            return list(chunk(0, turns))
        whole, left = turns // length, turns % length
        loop = self.repeat(0, whole, lambda c: chunk(c * length, length), ops.LongChunks)
        items = [self.pausable(loop, lambda n: n * (length * period))]
        if isinstance(left, int) and not left:
            return items
        return self.going_on(
            items, (turns - left) * period, left * period, lambda n: chunk(n // period, left)
        )

    def between_branches(
        self, period: Period, chunk: Callable[[Number, Number], Iterable[Item]]
    ) -> list[Item]:
        """Run `chunk(first, stop)` for nonempty stretches that begin at each pass that `period` names."""
        length = period.length
        # Counted from so many passes before the first, the stretches are all whole.
        early = (self.start - period.rest) % length
        count = -(-(self.passes + early) // length) * least(self.passes, 1)

        def stretch(c: Term) -> Iterable[Item]:
            return chunk(most(c * length - early, 0), least(c * length - early + length, self.passes))

        return [self.pausable(self.repeat(0, count, stretch, ops.Chunks), lambda n: n * length - early)]

    def part(self, items: Iterable[Item], first: Number, length: Number, kind: type = ops.Loop) -> Item:
        """Return a loop of these items for `length` passes from pass `first`. It moves its arrays home."""
        loop = self.repeat(0, length, lambda n: self.at_pass(items, first + n), kind)
        return loop._replace(op=loop.op.replace(rotating=self.op.rotating, cycles=self.op.cycles))

    def counted(self, passes: Number) -> list[Item]:
        """Set the loop's `count`, if it has one."""
        if self.op.count is None:
            return []
        count = promote(Term("index", (as_term(passes),), INT, True), self.op.count.dtype)
        return [Item(self.loop.serial, ops.Fill(self.op.count, count, ops.Given()), self.loop.line)]
