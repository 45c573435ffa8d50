"""Cuts a time loop into chunks of passes, each of which one kernel can run by itself.

A chunk is short enough for the GPU to stay responsive, and it begins wherever a periodic branch is taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgraph._graph import ops
from numgraph._graph.blueprint import Body, Item, map_items
from numgraph._graph.expr import BOOL, INT, Origin, OriginKind, Term, constant, promote, rewritten
from numgraph._plan.host import may_fault

#: An integer that may be known only when the graph runs.
Number = Any
LEAST_PASSES = 4
#: The estimated time of a kernel that holds a loop. It leaves room for the estimate to be five times too low.
SECONDS, MOST_PASSES = 0.02, 2**20


class Period(NamedTuple):
    """A branch is taken only where the loop's index is `rest` modulo `length`."""

    length: int
    rest: int


def _bare(term: Term) -> Term:
    """Look through conversions that keep every value."""
    while term.op in ("cast", "promote") and term.dtype == INT and term.args[0].dtype in (INT, BOOL):
        term = term.args[0]
    return term


def _literal(term: Term) -> int | None:
    return int(term.data) if (term := _bare(term)).op == "const" and term.dtype.kind == "i" else None


def period_of(item: Item, index: Term) -> Period | None:
    """Recognise `g.when((t + a) % k == r)` with no other arm, and also with more tests of `t` besides."""
    if not isinstance(item.op, ops.Branch) or [body.case for body in item.bodies] != [1]:
        return None
    return _period(item.op.selector, index)


def _period(test: Term, index: Term) -> Period | None:
    test = _bare(test)
    if test.op in ("bitwise_and", "logical_and") and test.dtype == BOOL:
        plain = test.origins <= {index.data} and not may_fault(test)
        return next(filter(None, (_period(arg, index) for arg in test.args)), None) if plain else None
    if test.op != "equal":
        return None
    left, right = sorted(map(_bare, test.args), key=lambda term: term.op == "const")
    if left.op != "remainder" or left.dtype != INT:
        return None
    counter, length, rest, shift = _bare(left.args[0]), _literal(left.args[1]), _literal(right), 0
    if (
        counter.op in ("add", "subtract")
        and (by := _literal(counter.args[1])) is not None
        and abs(by) < 2**31
    ):
        counter, shift = _bare(counter.args[0]), by if counter.op == "add" else -by
    if counter.data is not index.data or rest is None or not length or length < 0:
        return None
    return Period(length, (rest - shift) % length)


def common_period(periods: Sequence[Period]) -> Period:
    """Return the longest period that names every pass that one of these does."""
    rest = periods[0].rest
    length = math.gcd(*(period.length for period in periods), *(period.rest - rest for period in periods))
    return Period(length, rest % length)


def chunk_length(longest: int, periods: Sequence[Period]) -> int:
    """Return the most passes, up to `longest`, such that no branch is taken inside a chunk."""
    if not periods:
        return longest
    common = common_period(periods).length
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
        self._levels = 0

    def counter(self) -> Term:
        # Terms are told apart by the places of their origins, and no loop of the user's has a negative one.
        self._levels += 1
        place = -1 - self.origin.place[0], self._levels + 64 * self.origin.place[1]
        return Term("index", (), INT, data=Origin(OriginKind.INDEX, self.loop.line, -1, place, False, -1))

    def at_pass(self, items: Iterable[Item], number: Number, turn: int = 0) -> tuple[Item, ...]:
        """Return the items as they are in one pass, which is `turn` after the arrays were last at home."""
        index, rotation = (
            Term("index", (as_term(self.start + number * self.step),), INT, True),
            self.op.rotation,
        )

        def lower(term: Term) -> Term:
            return rewritten(
                term, lambda part, _: index if part.data is self.origin else None if part.origins else part
            )

        def rename(array: Any) -> Any:
            picks = tuple(pick._replace(position=lower(pick.position)) for pick in array.picks)
            return rotation.after(turn, array).replace(picks=picks)

        return map_items(Body(tuple(items)), lambda item: item._replace(op=item.op.map(rename, lower))).items

    def repeat(
        self, first: Number, stop: Number, items: Callable[[Term], Iterable[Item]], kind: type = ops.Loop
    ) -> Item:
        counter = self.counter()
        op = kind(as_term(first), as_term(stop), as_term(1), None, counter)
        return Item(self.loop.serial, op, self.loop.line, bodies=(Body(tuple(items(counter))),))

    def whole_turns(self, length: int, chunk: Callable[[Number, Number], Iterable[Item]]) -> list[Item]:
        """Run `chunk(first, stop)` for each `length` turns of the rotation, of which there are whole ones."""
        turns = self.passes // self.op.rotation.period
        if isinstance(turns, int) and turns <= length:
            return list(chunk(0, turns))
        return [
            self.repeat(
                0,
                -(-turns // length),
                lambda c: chunk(c * length, c * length + least(turns - c * length, length)),
                ops.Chunks,
            )
        ]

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

        return [self.repeat(0, count, stretch, ops.Chunks)]

    def rest(self) -> list[Item]:
        """Return what remains after the whole turns: their last passes as an ordinary loop, and the count."""
        op, items = self.op, []
        left = self.passes % op.rotation.period
        if op.cycles and (isinstance(left, Term) or left):
            first = self.start + (self.passes - left) * self.step
            bounds = {"start": as_term(first), "stop": as_term(first + left * self.step), "count": None}
            items.append(
                Item(self.loop.serial, op.replace(**bounds), self.loop.line, bodies=self.loop.bodies)
            )
        return items + self.counted(self.passes)

    def counted(self, passes: Number) -> list[Item]:
        """Set the loop's `count`, if it has one."""
        if self.op.count is None:
            return []
        count = promote(Term("index", (as_term(passes),), INT, True), self.op.count.dtype)
        return [Item(self.loop.serial, ops.Fill(self.op.count, count, ops.Given()), self.loop.line)]
