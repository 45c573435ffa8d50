"""The shapes that a tile can have, and the part of the cost model that ranks them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from numgraph._config import MAX_BLOCK, MAX_GRID, MAX_THREADS, Dim3, TileShape
from numgraph._kernel.affine import hull, volume
from numgraph._kernel.cells.cell import Input
from numgraph._kernel.cells.lattice import three
from numgraph._kernel.cells.patch import Tile, inputs_of, is_sparse, planes_of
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
_STREAMED_CELLS, _STREAMED_THREADS = ((1, 2), (1, 2, 3, 4, 6, 8), (1,)), ((16, 32, 64), (4, 8, 16), (1,))
_STREAMED_PLANES, _MOST_STREAMED = (8, 12, 16, 24, 32, 48, 64), 3
#: These bound the time to compile: the cells of a patch, and the instructions of a turn.
_MOST_CELLS, _MOST_CELLS_ON_THE_CPU, _MOST_INSTRUCTIONS = 32, 8, 6000
#: Of one multiprocessor.
_REGISTERS, _MOST_REGISTERS, _MOST_BLOCKS = 2**16, 255, 16
#: These are fitted to the times of a thousand tilings on an H200. First come the cycles for a byte that each
#: thread moves in shared memory and for an access to device memory, and the bytes that a stored line costs.
_SHARED_BYTE, _ACCESS, _STORED_LINE = 0.65, 11, 180
#: The cycles to issue a cluster's barrier, and to pass it.
_CLUSTER_BARRIER = 50, 520
#: Of a block that streams: the cycles for an access, those that it adds at an edge, and the wait in a round.
_STREAMED_ACCESS, _STREAMED_ROUND = (5, 30), 400
#: Operations of a core in a second, and what it spends on a thread's wait at a barrier.
_CPU_OPERATIONS, _CPU_WAIT = 1e9, 30


class Step(NamedTuple):
    """A stage, as the cost model sees it."""

    inputs: tuple[Input, ...]
    #: Instructions and float64 ones, for each cell and for each thread.
    work: tuple[int, int]
    common: tuple[int, int]
    #: The instructions that a cell needs besides, in a block that meets an edge.
    edges: int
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
                (sum(part.work[0] for part in dense), sum(part.work[1] for part in dense)),
                (sum(part.common[0] for part in dense), sum(part.common[1] for part in dense)),
                guards + len(choices) - len({pointer for pointer, _, _ in choices}),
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


class _Exchange(NamedTuple):
    """What a thread moves through shared memory in a step: the bytes, and those that it has in planes."""

    moved: int
    planes: int


@functools.lru_cache(maxsize=4096)
def _exchange(given: tuple[Input, ...], cells: Dim3, streams: bool) -> _Exchange:
    tile = Tile((1, 1, 1), cells, (1, 1, 1), (), (), streams=streams)
    inputs = tile.seen(given)
    loads = {(field, *tile.neighbour(at, near)) for at in tile.positions for field, near in inputs}
    stored = [field.size for field, _ in planes_of(inputs, tile)]
    sizes = [field.size for field, away, _ in loads if any(away)] + stored
    return _Exchange(sum(max(size, 4) for size in sizes), sum(stored))


def fitted(load: Load, shape: TileShape, limits: Limits, planes: int) -> Tiling | None:
    """Lay a shape over the lattice, if it can serve. A thread has `planes` bytes in each set of planes."""
    rank, threads = sum(size > 1 for size in load.size), math.prod(shape.threads)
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


class _Patch:
    """What follows from the cells of a patch alone. Times are in cycles."""

    def __init__(self, load: Load, cells: Dim3, limits: Limits, streamed: int) -> None:
        """`streamed` is the depth of a block that streams, or else 0."""
        self.load, self.limits, self.count = load, limits, math.prod(cells)
        exchanges = [_exchange(step.inputs, cells, streamed > 0) for step in load.steps]
        dense = [(step, each) for step, each in zip(load.steps, exchanges) if step.moved]
        self.planes, self.waits = max(each.planes for each in exchanges), sum(e.planes > 0 for e in exchanges)
        self.instructions = sum(self.count * s.work[0] + s.common[0] for s, _ in dense) + 4 * len(load.steps)
        self.edges = self.count * sum(step.edges for step in load.steps)
        self.doubles = sum(self.count * step.work[1] + step.common[1] for step, _ in dense)
        self.moved = sum(each.moved for _, each in dense)
        self.itemsize = max(field.size for step in load.steps for field, _ in step.inputs)
        self.accesses = self.count * (load.loaded + load.stored) / self.itemsize
        widest = max(sum(max(field.size, 4) for field, _ in step.inputs) for step in load.steps)
        # The compiler interleaves the arithmetic of up to eight cells.
        temporaries = max(sum(step.work) for step in load.steps) * (min(self.count, 8) - 1) // 15
        held, self.lag = load.queues[streamed - 1] if streamed else (load.held, 0)
        self.registers = (self.count * held + widest) // 4 + temporaries + 11
        if streamed:
            # In each round every value moves up in its queue, and addresses and guards stay in registers.
            self.instructions += self.count * held // 4 // streamed
            self.registers += 20 + 2 * self.count

    def _turn(self, tiling: Tiling, edgy: float) -> tuple[float, float]:
        """Return how long a warp keeps its scheduler busy in a turn, and how long it waits."""
        rates, shape = self.limits.rates, tiling.shape
        waits = (self.waits * 2 if shape.single else self.waits + self.waits % 2) * (shape.cluster > 1)
        issued = self.instructions + self.edges * edgy + waits * _CLUSTER_BARRIER[0]
        if shape.planes:
            issued += self.accesses * (_STREAMED_ACCESS[0] + _STREAMED_ACCESS[1] * edgy) / shape.depth
        busy = max(issued, self.doubles * rates.lanes / rates.float64_lanes) + _SHARED_BYTE * self.moved
        return busy, waits * _CLUSTER_BARRIER[1] + _STREAMED_ROUND * (shape.planes > 0) / max(shape.depth, 1)

    def _transfer(self, tiling: Tiling, points: int) -> float:
        """Return the time to load and store one block's tile."""
        load, rates, shape = self.load, self.limits.rates, tiling.shape
        threads, owned = math.prod(shape.threads), math.prod(tiling.strides)
        # A patch that is wide along x spreads a warp's access over more lines. Stores pay for each.
        lines = shape.cells[0] ** 0.75 * self.itemsize / 4 + 0.7 * 32 / min(shape.threads[0], 32)
        stores = load.stored / self.itemsize * min(owned / threads, self.count * (shape.planes or 1))
        issued = 0 if shape.planes else self.accesses * _ACCESS * 32 / rates.lanes
        cycles = -(-threads // 32) * (issued + stores * lines * _STORED_LINE / rates.cache_bytes)
        if math.prod(load.size) * points * (load.loaded + load.stored) <= rates.cached_bytes:
            return cycles
        moved = (load.loaded + load.stored) * owned * (1 + 32 / (tiling.strides[0] * self.itemsize))
        return max(cycles, moved * rates.processors * rates.clock / rates.memory_speed)

    def timed(self, tiling: Tiling, points: int) -> Tiling | None:
        load, limits, rates, shape = self.load, self.limits, self.limits.rates, tiling.shape
        warps, registers = -(-math.prod(shape.threads) // 32), -(-self.registers // 8) * 8
        share = math.prod(tiling.grid) * points / rates.processors
        blocks = math.ceil(share)
        held = min(
            _REGISTERS // 4 // (32 * registers) * 4 // warps,
            rates.threads // (32 * warps),
            (limits.most_shared + 1024) // (tiling.shared_memory + 1024),
            _MOST_BLOCKS,
            blocks,
        )
        if not held or registers > _MOST_REGISTERS:
            return None
        turns = load.turns if tiling.whole else min(shape.depth, load.turns)
        # If all blocks run at once, those at the edges set the time.
        plain = tiling.has_interior(load.has_interior) and blocks > held
        busy, idle = self._turn(tiling, 1 - plain * (tiling.inner_share if shape.planes else 1))
        transfer, rounds = self._transfer(tiling, points), turns * ((shape.planes or 1) + self.lag)

        def together(count: int) -> float:
            """Blocks on one multiprocessor hide a part of one another's waits and transfers."""
            turns_of_a_scheduler = -(-count * warps * 32 // rates.lanes) + 0.25
            less, more = sorted((turns_of_a_scheduler * rounds * busy, count * transfer))
            return count and more + less / count**0.75 + rounds * idle / count**0.5

        cycles = blocks // held * together(held) + together(blocks % held)
        if points > 1 and blocks > held:
            # A sweep's next launch, on another stream, takes the multiprocessors that this one leaves idle.
            cycles *= share / blocks
        return tiling._replace(occupancy=held, seconds=(rates.launch + cycles / rates.clock) / turns)

    def on_the_cpu(self, tiling: Tiling, points: int) -> Tiling:
        shape = tiling.shape
        rounds = math.prod((*tiling.grid, *shape.threads)) * ((shape.planes or 1) + self.lag)
        turns = self.load.turns if tiling.whole else min(shape.depth, self.load.turns)
        each = self.instructions + self.waits * _CPU_WAIT + self.count * self.load.loaded / turns
        return tiling._replace(seconds=points * rounds * each / _CPU_OPERATIONS)


def untiled_seconds(load: Load, limits: Limits, points: int) -> float:
    """Estimate a turn as launches of their own. They are taken to be well fused and laid out."""
    rates, cells = limits.rates, math.prod(load.size) * points
    cached = points > 1 and math.prod(load.size) * load.held < rates.cached_bytes
    speed = (
        rates.bytes_per_second * 0.8
        if cached or cells * load.held < rates.cached_bytes
        else rates.memory_speed
    )
    total = 0.0
    for step in load.steps:
        work = max(
            (step.work[0] + step.common[0] + 4 * len(step.inputs)) / rates.lanes,
            (step.work[1] + step.common[1]) / rates.float64_lanes,
        )
        total += cells * max(work * bool(step.moved) / rates.processors / rates.clock, step.moved / speed)
        total += rates.launch * any(any(near) for _, near in step.inputs)
    return max(total, rates.launch)


def _shapes(load: Load, cells: Dim3, limits: Limits) -> Iterator[TileShape]:
    rank = sum(size > 1 for size in load.size)
    spanning = three(-(-size // count) for size, count in zip(load.size, cells))
    for cluster in (n for n in (1, 2, 4, 8) if n <= limits.most_in_cluster):
        threads = three(-(-n // cluster) if axis == rank - 1 else n for axis, n in enumerate(spanning))
        yield from (TileShape(cells, threads, 0, cluster, single) for single in (False, True))
    depths = [n for n in _DEPTHS if n <= min(len(load.halos), -(-load.turns // 2))]
    options = ([n for n in usual if n < whole] + [whole] for usual, whole in zip(_THREADS[rank], spanning))
    for threads in map(three, itertools.product(*options, *[[1]] * (3 - rank))):
        if threads != spanning and 64 <= math.prod(threads) <= MAX_THREADS:
            yield from (TileShape(cells, threads, depth, 1, False) for depth in depths)


def _streamed_shapes(load: Load, cells: Dim3, depth: int) -> Iterator[TileShape]:
    halos, size = sum(halo[2] for halo in load.halos[depth - 1]), load.size[2]
    evenly = {-(-size // -(-size // planes)) for planes in _STREAMED_PLANES}
    for threads, planes in itertools.product(
        map(three, itertools.product(*_STREAMED_THREADS)), sorted(evenly)
    ):
        yield TileShape(cells, threads, depth, planes=planes + halos)


def _patches(load: Load, most: int) -> Iterator[Dim3]:
    rank = sum(size > 1 for size in load.size)
    small = math.prod(load.size) <= 8 * MAX_THREADS * _MOST_CELLS
    # A block that spans a periodic axis must do so exactly.
    options = (
        sorted({*usual, *(n for n in range(1, usual[-1] + 2) if small and periodic and size % n == 0)})
        for usual, size, periodic in zip(_CELLS[rank], load.size, load.periodic)
    )
    return (
        three(each) for each in itertools.product(*options, *[[1]] * (3 - rank)) if math.prod(each) <= most
    )


def tiling_with(load: Load, shape: TileShape, limits: Limits, points: int) -> Tiling | None:
    patch = _Patch(load, shape.cells, limits, min(shape.depth, len(load.queues)) if shape.planes else 0)
    tiling = fitted(load, shape, limits, patch.planes)
    if tiling and limits.warp == 1:
        return patch.on_the_cpu(tiling, points)
    # One that needs too many registers is slow, but right.
    return tiling and (
        patch.timed(tiling, points) or tiling._replace(seconds=untiled_seconds(load, limits, points))
    )


@functools.lru_cache(maxsize=256)
def ranked(load: Load, limits: Limits, points: int) -> tuple[Tiling, ...]:
    """Return the tilings for so many points, the fastest first, with the best depth of each block."""
    best: dict[object, Tiling] = {}
    most = _MOST_CELLS if limits.warp > 1 else _MOST_CELLS_ON_THE_CPU
    kinds = [(cells, 0) for cells in _patches(load, most)]
    depths = range(1, min(len(load.queues), load.turns // 2) + 1)
    kinds += itertools.product(map(three, itertools.product(*_STREAMED_CELLS)), depths)
    for cells, streamed in kinds:
        patch = _Patch(load, cells, limits, streamed)
        if patch.instructions * (streamed or 1) > _MOST_INSTRUCTIONS or patch.registers > _MOST_REGISTERS:
            continue
        for shape in _streamed_shapes(load, cells, streamed) if streamed else _shapes(load, cells, limits):
            tiling = fitted(load, shape, limits, patch.planes)
            tiling = tiling and (patch.timed if limits.warp > 1 else patch.on_the_cpu)(tiling, points)
            key = cells, shape.threads, shape.cluster, shape.single, streamed
            if tiling and (key not in best or tiling.seconds < best[key].seconds):
                best[key] = tiling
    return tuple(sorted(best.values(), key=lambda tiling: tiling.seconds))
