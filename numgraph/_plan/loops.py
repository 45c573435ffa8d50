"""Plans a loop: a while node around an unrolled body, then the passes that remain."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from numgraph._graph import ops
from numgraph._graph.blueprint import Body, Item, bodies_of, origins_in
from numgraph._graph.expr import BOOL, INT, Term, apply, constant, promote
from numgraph._plan import memory
from numgraph._plan.emitter import load

if TYPE_CHECKING:
    from numgraph._plan.planner import Planner

#: After `until` has ended a loop, the rest of the unrolled body still launches, masked. So keep it short.
_UNROLL_WITH_UNTIL = 16
_UNROLL_OF_CHUNKS = 12


def _integer(number: int) -> Term:
    return constant(np.int64(number))


def _fixed_length(op: ops.Loop) -> int | None:
    length = op.length() if op.until is None else None
    return length and min(length, 2**63 - 1)


def _cost(body: Body, budget: int) -> int:
    """Estimate how many nodes one pass of `body` becomes."""
    total = 0
    for item in body.items:
        inner = sum(_cost(part, budget) for part in bodies_of(item))
        if isinstance(item.op, ops.Loop):
            length = _fixed_length(item.op)
            total += budget if length is None else min(length * inner, budget)
        else:
            total += (
                inner + 3 if isinstance(item.op, ops.Branch) else inner or not isinstance(item.op, ops.Read)
            )
    return total


def launches_in(body: Body) -> float:
    """Return the most nodes that one run of `body` can start: infinity if a loop's length is not fixed."""
    total = 0.0
    for item in body.items:
        inner = sum(map(launches_in, bodies_of(item)))
        if isinstance(item.op, ops.Loop):
            length = _fixed_length(item.op)
            total += math.inf if length is None else length and length * inner
        else:
            total += inner or 1
    return total


class LoopPlan:
    def __init__(self, planner: Planner, item: Item) -> None:
        assert isinstance(item.op, ops.Loop)
        self.planner, self.out, self.op, self.body = planner, planner.out, item.op, item.bodies[0]
        self.rotation = self.op.rotation
        self.period = self.rotation.period
        self.start, self.stop, self.step = (
            self._strong(planner.lower(bound)) for bound in (self.op.start, self.op.stop, self.op.step)
        )
        budget = self.out.settings.unroll
        cost = _cost(self.body, budget)
        if isinstance(self.op, ops.Chunks):
            budget = min(budget, _UNROLL_OF_CHUNKS)
        if self.op.until is not None:
            budget, cost = min(budget, _UNROLL_WITH_UNTIL), cost + 1
        self.empty = cost == 0
        #: Passes in the while node's body: whole periods, so that each repeat starts with arrays in place.
        self.unrolled = self.period * max(1, budget // (self.period * max(cost, 1)))
        #: How many passes were done before the present repeat of the body. Only a while node needs it.
        self.done = self.out.scratch((), INT)
        self.counting = False
        self.used = origins_in(*self.body.items).union(
            self.op.until.origins if self.op.until is not None else ()
        )

    @staticmethod
    def _strong(value: Term) -> Term:
        return constant(value.data) if value.op == "const" else value.astype(INT)

    def emit(self) -> None:
        length = _fixed_length(self.op)
        passes = self._fixed(length) if length is not None else self._variable()
        if self.op.count is not None:
            count = self.planner.place(self.op.count)
            self.out.assign(count, promote(Term("index", (passes,), INT, True), count.dtype))

    def _pass(self, offset: int, turn: int | None = None) -> Term | None:
        """Plan one pass, `offset` after those that are counted. Return its `until` condition."""
        assert self.op.index is not None
        if self.op.index.data in self.used:
            self.planner.values[self.op.index.data] = self._index(offset)
        with self.planner.turned(self.rotation, offset if turn is None else turn):
            self.planner.body(self.body)
        return None if self.op.until is None else self.planner.lower(self.op.until)

    def _index(self, offset: int) -> Term:
        index = load(self.done) + _integer(offset) if self.counting else _integer(offset)
        if self.step.op != "const" or self.step.data != 1:
            index = index * self.step
        if self.start.op != "const" or self.start.data != 0:
            index = index + self.start
        return Term("index", (index,), INT, True)

    def _move_home(self, passes: int) -> None:
        for a, b in self.rotation.swaps(passes):
            memory.swap(self.out, self.planner.place(a), self.planner.place(b))

    def _start_counting(self, total: Term) -> None:
        self.counting = True
        self.out.assign(self.done, _integer(0), flag=True)
        if self.out.varies(total) or (self.op.until is not None and self.out.settings.batched):
            self.out.varying.add(self.done.storage)

    def _repeat(self, total: Term, passes: int) -> None:
        """Run `passes` at a time, for as long as that many remain."""
        enough = total - load(self.done) >= _integer(passes)
        test = self.out.test(enough)

        def emit() -> None:
            for offset in range(passes):
                self._pass(offset)
            self.out.assign(self.done, load(self.done) + _integer(passes), last=True)
            self.out.assign(test.flag, enough, flag=True, predicate=test.predicate)

        self.out.conditional(test, emit, repeats=True)

    def _fixed(self, length: int) -> Term:
        total, left = _integer(length), 0 if self.empty else length
        if left >= 2 * self.unrolled:
            self._start_counting(total)
            self._repeat(total, self.unrolled)
            left %= self.unrolled
        for offset in range(left):
            self._pass(offset)
        self._move_home(length % self.period)
        return total

    def _variable(self) -> Term:
        slot, trips = self.out.scratch((), INT), ops.trip_count(self.start, self.stop, self.step)
        self.out.assign(slot, apply(np.maximum, (trips, _integer(0))), flag=True)
        passes = total = load(slot)
        self._start_counting(total)
        tails: list[tuple[Term, Callable[[], object]]] = []
        if self.op.until is not None:
            self._until(total)
            passes = load(self.done)
        elif not self.empty:
            for count in dict.fromkeys((self.unrolled, self.period)):
                self._repeat(total, count)
            left = total - load(self.done)
            tails += [(left > _integer(n), functools.partial(self._pass, n)) for n in range(self.period - 1)]
        turn = passes % _integer(self.period)
        tails += [(turn == _integer(n), functools.partial(self._move_home, n)) for n in range(1, self.period)]
        for test, emit in [(self.out.test(condition), emit) for condition, emit in tails]:
            self.out.conditional(test, emit)
        return passes

    def _until(self, total: Term) -> None:
        out, done = self.out, load(self.done)
        test, again = out.test(done < total), out.scratch((), BOOL)

        def emit() -> None:
            with out.guarded(load(test.flag)):
                for turn in range(self.unrolled):
                    until = self._pass(0, turn)
                    assert until is not None
                    last = turn == self.unrolled - 1
                    out.assign(again, (done + _integer(1) < total) & ~until, flag=True, last=True)
                    out.assign(self.done, done + _integer(1))
                    out.assign(test.flag, load(again), flag=True, predicate=test.predicate if last else None)

        out.conditional(test, emit, repeats=True)
