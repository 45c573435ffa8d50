"""The shapes that a tile can have, and how each lies on a lattice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from numgraph._config import MAX_BLOCK, MAX_GRID, MAX_THREADS, Dim3, TileShape
from numgraph._kernel.affine import hull, volume
from numgraph._kernel.cells.cell import Input
from numgraph._kernel.cells.lattice import three
from numgraph._kernel.cells.patch import Tile, inputs_of, is_sparse
from numgraph._optimize.tiles.queues import Timetable
from numgraph._optimize.tiles.stencil import Stencil, fields_of
from numgraph._plan.limits import Limits

_Choices = dict[int, list[tuple[int, ...]]]
#: Along each axis, by the rank of the lattice: the cells of a patch, and the threads of a block.
_CELLS: _Choices = {
    1: [(1, 2, 4, 8, 16)],
    2: [(1, 2, 4), (1, 2, 4, 8, 12, 16)],
    3: [(1, 2), (1, 2, 4), (1, 2, 4, 8)],
}
_THREADS: _Choices = {
    1: [(64, 128, 256, 512)],
    2: [(16, 32, 64, 128), (4, 6, 8, 12, 16, 24, 32)],
    3: [(16, 32), (4, 8, 16), (1, 2, 4, 8)],
}
_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 128)
#: Of a block that streams: its patches, its threads, the planes that it stores, and the most turns.
_STREAMED_CELLS, _STREAMED_THREADS = ((1,), (2, 3, 4, 6), (1,)), ((32, 64), (4, 8, 16), (1,))
_STREAMED_PLANES, _MOST_STREAMED = (8, 12, 16, 24, 32, 48, 64, 80), 2


class Step(NamedTuple):
    """A stage, as the cost model sees it."""

    #: What most cells read, and what any cell does.
    inputs: tuple[Input, ...]
    all_inputs: tuple[Input, ...]
    #: Instructions and float64 ones, for each cell and for each thread.
    work: tuple[int, int]
    common: tuple[int, int]
    #: What a cell needs besides in a block that meets an edge: guards of stores, and choices between inputs.
    guards: int
    choices: int
    #: The bytes that a launch of its own would move for each cell. There are none if it is sparse.
    moved: int


class Load(NamedTuple):
    """A stencil, as the cost model sees it. Bytes are those of one cell."""

    size: Dim3
    periodic: tuple[bool, ...]
    reach: Dim3
    halos: tuple[tuple[Dim3, Dim3], ...]
    steps: tuple[Step, ...]
    #: The bytes that stay in registers, and that a launch loads and stores.
    held: int
    loaded: int
    stored: int
    has_interior: bool
    #: The turns of one visit to the loop.
    turns: int
    #: For a block that streams through one turn, two and so on: the bytes in its queues, and its lag.
    queues: tuple[tuple[int, int], ...]

    @property
    def rank(self) -> int:
        return sum(size > 1 for size in self.size)


def load_of(stencil: Stencil, turns: int) -> Load:
    steps, tile = [], Tile(stencil.size, (1, 1, 1), (1, 1, 1), (), ())
    for stage in stencil.stages:
        dense = [part for part in stage.parts if not is_sparse(part, stencil.size)]
        reaches = {(r.field, r.written) for part in dense for r in part.reaches}
        choices = {(r.pointer, r.field, r.near) for part in dense for r in part.reaches}
        stores = [r for part in dense for r in part.reaches if r.written]
        boxes = {r.field: hull(other.box for other in stores if other.field == r.field) for r in stores}
        guards = sum(1 + w.size // 4 for w, box in boxes.items() if volume(box) < math.prod(stencil.size))
        steps.append(
            Step(
                tuple(sorted(inputs_of(dense or stage.parts, tile, None))),
                tuple(sorted(inputs_of(stage.parts, tile, None))),
                (sum(part.work[0] for part in dense), sum(part.work[1] for part in dense)),
                (sum(part.common[0] for part in dense), sum(part.common[1] for part in dense)),
                guards,
                len(choices) - len({pointer for pointer, _, _ in choices}),
                sum(field.size for field, _ in reaches),
            )
        )
    live = [field for field in stencil.types if field not in stencil.dead]
    widest = max(sum(field.size for field in fields_of(stage.parts)) for stage in stencil.stages)
    kept = sum(max(field.size, 4) for field in stencil.types if stencil.is_kept(field))
    depths = range(1, min(len(stencil.halos), _MOST_STREAMED) + 1) if stencil.rank == 3 else ()
    timetables = (Timetable(stencil, depth) for depth in depths)
    return Load(
        stencil.size,
        stencil.periodic,
        stencil.reach,
        stencil.halos,
        tuple(steps),
        max(kept, widest // 2),
        sum(field.size for field in live),
        sum(field.size for field in live if field in stencil.written),
        stencil.interior is not None,
        turns,
        tuple((table.held, table.lag) for table in timetables),
    )


class Tiling(NamedTuple):
    """A shape on a lattice."""

    shape: TileShape
    tile: Tile
    #: Along each axis: the blocks, the cells from one to the next, and the halo before and after.
    grid: Dim3
    strides: Dim3
    halos: tuple[Dim3, Dim3]
    #: The spare bytes around the planes, and the bytes of one set of them.
    padding: int
    side: int
    #: The blocks that one multiprocessor should hold.
    occupancy: int = 1
    #: The estimated time of a turn.
    seconds: float = 0

    @property
    def whole(self) -> bool:
        """Whether one block, or one cluster, holds the whole lattice. It then needs no halo and no copy."""
        return self.grid == self.tile.cluster and not (any(self.tile.periodic) or self.tile.streams)

    @property
    def shared_memory(self) -> int:
        return self.padding + (self.side + self.padding) * (2 - self.shape.single)

    @property
    def inner_share(self) -> float:
        """The share of the blocks that meet no edge. One that streams meets those along z only briefly."""
        axes = [*zip(self.grid, self.tile.size)][: 3 - self.tile.streams]
        return math.prod(max(n - 2, 0) / n for n, size in axes if size > 1)

    def has_interior(self, load_has: bool) -> bool:
        """Whether so many blocks meet no edge that they deserve code of their own."""
        return load_has and not self.whole and self.inner_share > (0 if self.tile.streams else 2 / 3)


def fitted(load: Load, shape: TileShape, limits: Limits, planes: int) -> Tiling | None:
    """Lay a shape over the lattice, if it can serve. A thread has `planes` bytes in each set of planes."""
    rank, threads = load.rank, math.prod(shape.threads)
    cluster = three(shape.cluster if axis == rank - 1 else 1 for axis in range(3))
    halos = load.halos[shape.depth - 1] if 0 < shape.depth <= len(load.halos) else None
    flat = shape.cells[2] == shape.threads[2] == shape.cluster == 1
    if shape.planes and not (flat and 0 < shape.depth <= len(load.queues)):
        return None
    axes = []
    for axis, (size, periodic) in enumerate(zip(load.size, load.periodic)):
        streamed = shape.planes * (axis == 2)
        width = streamed or shape.cells[axis] * shape.threads[axis]
        if (width * cluster[axis] >= size and not periodic) or (
            width * cluster[axis] == size and not streamed
        ):
            axes.append((cluster[axis], width, 0, 0, False, periodic))
            continue
        if halos is None or shape.cluster > 1:
            return None
        low, high = halos[0][axis], halos[1][axis]
        if (stride := width - low - high) <= 0:
            return None
        axes.append(
            (-(-(size if periodic else size - low - high) // stride), stride, low, high, periodic, False)
        )
    grid, strides, lows, highs, wraps, closed = zip(*axes)
    reaches = *load.reach[:2], 0 if shape.planes else load.reach[2]
    away = [-(-reach // cells) for reach, cells in zip(reaches, shape.cells)]
    ghosts = three(n * (blocks > 1) for n, blocks in zip(away, cluster))
    tile = Tile(load.size, shape.cells, shape.threads, wraps, closed, cluster, ghosts, shape.planes > 0)
    padding = 8 * sum(n * stride for n, stride in zip(away, tile.strides))
    found = Tiling(shape, tile, grid, strides, (lows, highs), padding, -(-planes * tile.slots // 8) * 8)
    fits = (
        threads <= MAX_THREADS
        and shape.cluster <= limits.most_in_cluster
        and found.shared_memory <= limits.most_shared
        and all(
            n <= most
            for n, most in zip((*shape.threads, *grid, *ghosts), (*MAX_BLOCK, *MAX_GRID, *shape.threads))
        )
        and all(
            size > 1 or cells == count == 1
            for size, cells, count in zip(load.size, shape.cells, shape.threads)
        )
        and max(load.size) < 2**30
    )
    return found if fits else None


def boxes(load: Load, cells: Dim3, limits: Limits) -> Iterator[TileShape]:
    rank = load.rank
    spanning = three(-(-size // count) for size, count in zip(load.size, cells))
    for cluster in (n for n in (1, 2, 4, 8) if n <= limits.most_in_cluster):
        threads = three(-(-n // cluster) if axis == rank - 1 else n for axis, n in enumerate(spanning))
        yield from (TileShape(cells, threads, 0, cluster, single) for single in (False, True))
    depths = [n for n in _DEPTHS if n <= min(len(load.halos), -(-load.turns // 2))]
    options = ([n for n in usual if n < whole] + [whole] for usual, whole in zip(_THREADS[rank], spanning))
    for threads in map(three, itertools.product(*options, *[[1]] * (3 - rank))):
        if threads != spanning and 64 <= math.prod(threads) <= MAX_THREADS:
            yield from (TileShape(cells, threads, depth, 1, False) for depth in depths)


def streams(load: Load, cells: Dim3, depth: int) -> Iterator[TileShape]:
    halos, size = sum(halo[2] for halo in load.halos[depth - 1]), load.size[2]
    evenly = {-(-size // -(-size // planes)) for planes in _STREAMED_PLANES}
    for threads, planes in itertools.product(
        map(three, itertools.product(*_STREAMED_THREADS)), sorted(evenly)
    ):
        yield TileShape(cells, threads, depth, planes=planes + halos)


def patches(load: Load, most: int) -> Iterator[tuple[Dim3, int]]:
    """Yield patches of up to so many cells, each with the depth at which it streams, or with 0."""
    rank = load.rank
    small = math.prod(load.size) <= 8 * MAX_THREADS * most
    # A block that spans a periodic axis must do so exactly.
    options = (
        sorted({*usual, *(n for n in range(1, usual[-1] + 2) if small and periodic and size % n == 0)})
        for usual, size, periodic in zip(_CELLS[rank], load.size, load.periodic)
    )
    for cells in map(three, itertools.product(*options, *[[1]] * (3 - rank))):
        if math.prod(cells) <= most:
            yield cells, 0
    depths = range(1, min(len(load.queues), load.turns // 2) + 1)
    yield from itertools.product(map(three, itertools.product(*_STREAMED_CELLS)), depths)
