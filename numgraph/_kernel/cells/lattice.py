"""Where the cells of a lattice lie in an array, and which thread of a launch writes each.

The lattice's x runs along the memory, whichever axis of the launch the user gave to that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from numgraph._config import Dim3
from numgraph._kernel.affine import Box, Range, hull
from numgraph._kernel.footprints import Access


def three(values: Iterable[int]) -> Dim3:
    x, y, z = values
    return x, y, z


def box_of(ranges: Iterable[Range]) -> Box:
    x, y, z = ranges
    return x, y, z


def all_cells(sizes: Dim3) -> Box:
    return box_of((0, size - 1) for size in sizes)


def shifted(box: Box, by: Dim3) -> Box:
    return box_of((low + n, high + n) for (low, high), n in zip(box, by))


def within(inner: Box, outer: Box) -> bool:
    return hull([inner, outer]) == outer


def around(box: Box, core: Box) -> Iterator[tuple[int, Box]]:
    """Cut what is left of a box without its core into slabs. Yield each, with the axis across it."""
    for axis, ((low, high), (first, last)) in enumerate(zip(box, core)):
        for part in ((low, first - 1), (last + 1, high)):
            if part[0] <= part[1]:
                yield axis, box_of((*core[:axis], part, *box[axis + 1 :]))


class Geometry(NamedTuple):
    """An array as cells. All that one cell holds of it are its components, each known by its byte."""

    sizes: Dim3
    strides: Dim3
    #: The stride and the size of each axis that picks a component, and the bytes of an element.
    others: tuple[tuple[int, int], ...]
    itemsize: int

    @property
    def rank(self) -> int:
        return sum(map(bool, self.strides))

    def offset(self, cell: Iterable[int]) -> int:
        return sum(n * stride for n, stride in zip(cell, self.strides))

    def locate(self, offset: int, size: int) -> tuple[Dim3, int] | None:
        """Return the cell and the component at an offset, if `size` bytes there are a part of one element."""
        left, found = offset, {}
        for stride, count in sorted([*zip(self.strides[: self.rank], self.sizes), *self.others])[::-1]:
            found[stride], left = divmod(left, stride)
            if not 0 <= found[stride] < count:
                return None
        cell = three(found.get(stride, 0) for stride in self.strides)
        aligned = all(n % size == 0 for n in (offset, *self.strides))
        return (cell, offset - self.offset(cell)) if aligned and left + size <= self.itemsize else None

    def target(self, access: Access, start: int) -> tuple[Dim3, int] | None:
        """Return the one distance from each cell of an access's box to the one it touches, and the component.

        The access counts its bytes from `start`.
        """
        moves = [
            (own, stride) for own, stride, (a, b) in zip(access.strides, self.strides, access.box) if a < b
        ]
        if access.offset is None or access.steps or any(own != stride for own, stride in moves):
            return None
        corner = [low for low, _ in access.box]
        at = start + access.offset + sum(n * stride for n, stride in zip(corner, access.strides))
        if (found := self.locate(at, access.size)) is None:
            return None
        distance = three(there - here for there, here in zip(found[0], corner))
        return (distance, found[1]) if within(shifted(access.box, distance), all_cells(self.sizes)) else None


def geometry_of(
    axes: Iterable[tuple[int, int]], itemsize: int, walks: Sequence[tuple[int, int]], jumps: Iterable[int]
) -> Geometry | None:
    """Guess the lattice in an array whose axes have these strides and sizes. Every access is checked later.

    `walks` has the bytes from thread to thread in each access, with the number of threads that follow one
    another so. `jumps` has the bytes between two accesses of one thread, which show the rows of a flat array.
    """
    nested = sorted((stride, size) for stride, size in axes if size > 1)
    ends = [itemsize, *(stride * size for stride, size in nested)]
    if any(stride < end for (stride, _), end in zip(nested, ends)):
        return None
    steps = sorted({stride for stride, count in walks if stride and count > 1})
    if len(nested) == len(steps) == 1:
        for jump in sorted(jumps):
            # A nearer jump is one between neighbours in a row, or in a plane.
            whole = jump > 8 * steps[-1] and jump % steps[-1] == ends[1] % jump == 0
            steps += [jump] * (whole and len(steps) < 3)
    for step in steps:
        for n, (stride, size) in enumerate(nested):
            if stride < step < stride * size and step % stride == 0 and stride * size % step == 0:
                nested[n : n + 1] = [(stride, step // stride), (step, stride * size // step)]
                break
    moving = [
        (stride, size)
        for stride, size in nested
        if any(0 < step < stride * size and step * (count - 1) >= stride for step, count in walks)
    ]
    if not 0 < len(moving) <= 3:
        return None
    strides, sizes = zip(*moving, *[(0, 1)] * (3 - len(moving)))
    return Geometry(three(sizes), three(strides), tuple(a for a in nested if a not in moving), itemsize)


class Placement(NamedTuple):
    """Which thread writes each cell of `box`. Along each axis of the launch it is linear in the cell."""

    factors: tuple[Dim3, ...]
    constants: Dim3
    box: Box

    def thread(self, cell: Sequence[int]) -> Dim3:
        pairs = zip(self.factors, self.constants)
        return three(first + sum(a * b for a, b in zip(factors, cell)) for factors, first in pairs)

    @property
    def threads(self) -> Box:
        return box_of((min(axis), max(axis)) for axis in zip(*map(self.thread, itertools.product(*self.box))))

    def joined(self, other: Placement) -> Placement | None:
        """Return one placement for both, if the threads of `other` write the cells that they write here."""
        fixed = (axis for axis in range(3) if not any(factors[axis] for factors in self.factors))
        if any(self.box[axis] != other.box[axis] for axis in fixed):
            return None
        if any(self.thread(cell) != other.thread(cell) for cell in itertools.product(*other.box)):
            return None
        return self._replace(box=hull([self.box, other.box]))


def placement_of(store: Access, start: int, geometry: Geometry) -> Placement | None:
    """Invert a store, unless two threads may write one cell. It counts its bytes from `start`."""
    if store.offset is None or store.steps:
        return None
    corner = [low for low, _ in store.box]
    at = start + store.offset + sum(n * stride for n, stride in zip(corner, store.strides))
    if (found := geometry.locate(at, store.size)) is None:
        return None
    cell, ranges, factors = found[0], dict[int, Range](), []
    for stride, (low, high) in zip(store.strides, store.box):
        own = [0, 0, 0]
        if low < high:
            if not stride or abs(stride) not in geometry.strides:
                return None
            first, last = sorted((0, (high - low) * stride))
            # A flat index runs on from the end of a row into the next one.
            for axis in range(geometry.strides.index(abs(stride)), geometry.rank):
                unit, size = geometry.strides[axis], geometry.sizes[axis]
                if axis in ranges:
                    return None
                first, last, own[axis] = first + cell[axis] * unit, last + cell[axis] * unit, unit // stride
                if first >= 0 and last < size * unit:
                    ranges[axis] = first // unit, last // unit
                    break
                ranges[axis] = 0, size - 1
                if (*geometry.strides, 0)[axis + 1] != size * unit:
                    return None
        factors.append(three(own))
    constants = three(n - sum(a * b for a, b in zip(own, cell)) for n, own in zip(corner, factors))
    return Placement(tuple(factors), constants, box_of(ranges.get(a, (cell[a],) * 2) for a in range(3)))
