"""The permutation of arrays that explains how one pass of a loop differs from the next."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgraph._errors import GraphError, Line, refusal
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.spans import SpanIndex

MAX_CYCLE = 8


class Move(NamedTuple):
    """A place that held `old` in one pass holds `new` in the next. The place is a variable or an operand."""

    place: str
    old: ArrayRef
    new: ArrayRef
    line: Line
    variable: bool = False

    def refused(self, why: str) -> GraphError:
        return refusal(
            f"{self.place} changes from one pass of the loop to the next ({self.old}, then {self.new}), "
            f"{why}. A graph repeats a single pass, in which arrays of one shape and dtype may only trade "
            f"places, {MAX_CYCLE} at most. Make arrays before the loop, and index rows with the loop "
            "index: frames[t].",
            self.line,
        )


def _addresses(array: ArrayRef) -> np.ndarray:
    total = np.array([array.address])
    for size, stride in (*zip(array.shape, array.strides), *(pick[1:] for pick in array.picks)):
        total = np.add.outer(total, np.arange(size) * stride).ravel()
    return total


def contains(outer: ArrayRef, inner: ArrayRef) -> bool:
    (low, high), (inner_low, inner_high) = outer.span, inner.span
    if outer.storage.space != inner.storage.space or inner_low < low or inner_high > high:
        return False
    if outer.layout != "A" or outer.key == inner.key:
        return True
    starts, wanted = np.sort(_addresses(outer)), _addresses(inner)
    nearest = starts[np.searchsorted(starts, wanted, side="right") - 1]
    return bool(np.all(wanted + inner.itemsize <= nearest + outer.itemsize))


def shifted(array: ArrayRef, old: ArrayRef, new: ArrayRef) -> ArrayRef:
    return array.replace(storage=new.storage, address=array.address - old.address + new.address)


class Rotation:
    """After each pass, whatever held a member of a cycle holds the next member."""

    def __init__(self, members: Sequence[ArrayRef] = (), lengths: Sequence[int] = ()) -> None:
        ends = list(itertools.accumulate(lengths))
        self.cycles = [tuple(members[end - length : end]) for end, length in zip(ends, lengths)]
        self.period = math.lcm(*lengths)
        self._places: SpanIndex[tuple[tuple[ArrayRef, ...], int]] = SpanIndex()
        for cycle in self.cycles:
            for n, member in enumerate(cycle):
                self._places.add(member, (cycle, n))

    def after(self, passes: int, array: ArrayRef) -> ArrayRef:
        """Return what stands where `array` stood, `passes` passes later."""
        if passes % self.period and array.size:
            for cycle, n in self._places.near(array):
                if contains(cycle[n], array):
                    return shifted(array, cycle[n], cycle[(n + passes) % len(cycle)])
        return array

    def splits(self, array: ArrayRef) -> bool:
        """Whether `array` stays in place although some of its memory moves on."""
        members = (cycle[n] for cycle, n in self._places.near(array))
        return any(overlap(member, array) and not contains(member, array) for member in members)

    def swaps(self, passes: int) -> Iterator[tuple[ArrayRef, ArrayRef]]:
        """Yield the exchanges that bring each array's contents home, if the loop ends after `passes`."""
        for cycle in self.cycles:
            length = len(cycle)
            for first in range(math.gcd(length, passes)):
                orbit = [(first + n * passes) % length for n in range(length // math.gcd(length, passes))]
                yield from ((cycle[a], cycle[b]) for a, b in itertools.pairwise(orbit))


def _unit(move: Move) -> tuple[ArrayRef, ArrayRef]:
    """Return what rotates for a move. An operand that no variable explains stands for its whole array."""
    old, new = move.old.storage, move.new.storage
    alike = old is not new and not old.foreign and old.layout == new.layout
    if not move.variable and alike and move.old.address == move.new.address:
        return old.whole, new.whole
    return move.old.replace(picks=()), move.new.replace(picks=())


def explain(moves: Iterable[Move], complete: bool) -> Rotation:
    """Find the rotation behind `moves`, or refuse. Until the period is `complete`, cycles may be open."""
    moves = [move for move in moves if move.old.size or move.new.size]
    changed = [move for move in moves if move.old.key != move.new.key]
    units: list[tuple[ArrayRef, ArrayRef, Move]] = []
    sources: SpanIndex[tuple[ArrayRef, ArrayRef, Move]] = SpanIndex()
    for move in sorted(changed, key=lambda move: (not move.variable, -move.old.nbytes)):
        if move.old.form != move.new.form:
            raise move.refused("and they differ in shape, strides, dtype or index")
        if not any(contains(old, move.old) for old, _, _ in sources.near(move.old)):
            units.append((*_unit(move), move))
            sources.add(units[-1][0], units[-1])
    for move in moves:
        for old, new, cause in sources.near(move.old):
            if overlap(old, move.old) and not (
                contains(old, move.old) and shifted(move.old, old, new).key == move.new.key
            ):
                raise cause.refused(f"while {move.place}, which shares its memory, does not change with it")
    targets: SpanIndex[ArrayRef] = SpanIndex()
    for _, new, cause in units:
        if any(overlap(new, other) for other in targets.near(new)):
            raise cause.refused("but no exchange of arrays explains it")
        targets.add(new, new)
    following = {old.key: (new, cause) for old, new, cause in units}
    members: list[ArrayRef] = []
    lengths, placed = [], set[Any]()
    for first, _, cause in units:
        cycle = [first]
        while cycle[-1].key in following and (new := following[cycle[-1].key][0]).key != first.key:
            cycle.append(new)
            if len(cycle) > MAX_CYCLE:
                raise cause.refused("and it never comes back")
        if complete and cycle[-1].key not in following:
            raise cause.refused("but no exchange of arrays explains it")
        if not first.storage.writable:
            raise cause.refused("but it is read-only, so its contents cannot be moved back")
        if first.key not in placed:
            placed.update(member.key for member in cycle)
            members += cycle
            lengths.append(len(cycle))
    return Rotation(members, lengths)
