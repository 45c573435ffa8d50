"""One launch of a stencil as `Code` for a patch: the cells that one real thread keeps in its registers.

The thread publishes the cells that its neighbours read, waits for them, and computes its new values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from numgraph._config import Dim3
from numgraph._kernel import threads
from numgraph._kernel.affine import Box, meet, volume
from numgraph._kernel.cells.cell import HERE, Input, cell_function, signature_of
from numgraph._kernel.cells.lattice import all_cells, box_of, three
from numgraph._kernel.cells.parts import Field, Part
from numgraph._kernel.normal import thread_type
from numgraph._kernel.variant import Rewritten
from numgraph._llvm import model
from numgraph._llvm.passes import Unit
from numgraph._llvm.writer import Function, Module, Value, i32, i64, struct_type

CLUSTER_BARRIER = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
#: It gives the same place in the shared memory of block `$2` of the cluster, which is `$3` blocks further on.
CLUSTER_ADDRESS = "mapa.u64 $0, $1, $2;"


class Tile(NamedTuple):
    """How a block holds cells. Each field is a size, or a truth, along x, y and z."""

    #: Of the lattice, of a patch, and of the block.
    size: Dim3
    cells: Dim3
    threads: Dim3
    #: Whether a patch may lie past an end of the lattice, and then stands for the cells at the other end.
    periodic: tuple[bool, ...]
    #: Whether the block spans the lattice exactly, so that its first and last threads are neighbours.
    closed: tuple[bool, ...]
    #: The blocks that share the lattice, and the rows of threads that each has a copy of from the next.
    cluster: Dim3 = (1, 1, 1)
    ghosts: Dim3 = (0, 0, 0)
    #: Whether the block has one plane at a time.
    streams: bool = False

    def seen(self, inputs: Iterable[Input]) -> list[Input]:
        """Return a cell's inputs as the patch finds them."""
        if not self.streams:
            return list(inputs)
        return [(field._replace(plane=z), (x, y, 0)) for field, (x, y, z) in inputs]

    @property
    def positions(self) -> list[Dim3]:
        return [three(each[::-1]) for each in itertools.product(*map(range, self.cells[::-1]))]

    @property
    def widths(self) -> Dim3:
        return three(a * b for a, b in zip(self.cells, self.threads))

    @property
    def slots(self) -> int:
        """The places in a plane: one for each thread, and for each ghost."""
        return math.prod(n + 2 * ghosts for n, ghosts in zip(self.threads, self.ghosts))

    @property
    def strides(self) -> Dim3:
        return 1, self.threads[0], self.threads[0] * self.threads[1]

    def neighbour(self, position: Dim3, distance: Dim3) -> tuple[Dim3, Dim3]:
        """Return how many threads away a cell lies, and its position in that thread's patch."""
        away, there = zip(*(divmod(a + b, n) for a, b, n in zip(position, distance, self.cells)))
        return three(away), three(there)

    def along(self, f: Function, origin: Sequence[Value]) -> list[list[Value]]:
        """Return the coordinates of a patch's cells along each axis."""
        found = []
        for first, count, size, periodic in zip(origin, self.cells, self.size, self.periodic):
            # No halo is wider than this.
            lap = size * -(-1024 // size) * periodic
            cells = [f.op("add nsw", first, lap + n) for n in range(count)]
            found.append([f.op("urem", cell, size) if periodic else cell for cell in cells])
        return found

    def wait(self, f: Function) -> None:
        if math.prod(self.cluster) > 1:
            f.do(f'call void asm sideeffect "{CLUSTER_BARRIER}", "~{{memory}}"()')
        else:
            f.call("void", "llvm.nvvm.barrier0")


def planes_of(inputs: Iterable[tuple[Field, Dim3]], tile: Tile) -> dict[tuple[Field, Dim3], int]:
    """Return where the plane begins of each cell of a patch that another thread reads."""
    found = ((field, *tile.neighbour(at, near)) for field, near in inputs for at in tile.positions)
    wanted = sorted(
        {(field, there) for field, away, there in found if any(away)}, key=lambda w: (-w[0].size, w)
    )
    return dict(zip(wanted, itertools.accumulate((f.size * tile.slots for f, _ in wanted), initial=0)))


def is_sparse(part: Part, size: Dim3) -> bool:
    """Whether most patches have none of its cells, as is so along an edge or at a point."""
    return 4 * volume(part.box) <= math.prod(size)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Patch(Rewritten):
    """Its slots are the kernel's, the patch's values of each field, and then the planes.

    The thread's `tid` is its place in the block, `ctaid` is its first cell, and `nctaid.x` is the block's
    place in the cluster.
    """

    parts: tuple[Part, ...]
    fields: tuple[tuple[Field, str], ...]
    tile: Tile
    #: If it is given, all the block's cells lie in it.
    interior: Box | None
    #: Whether other threads may still be reading the planes when this one comes to write them.
    waits_first: bool

    def module(self) -> model.Module:
        writer = _Writer(self)
        unit = Unit(writer.module, *writer.cells).inline_into(self.symbol)
        return unit.run(["sroa", "new_gvn", "aggressive_dce", "simplify_cfg", "strip_dead_prototype"]).model()


def known_cells(tile: Tile, interior: Box | None) -> Box:
    """Return the cells that a patch may have."""
    spans = zip(tile.size, tile.periodic, tile.closed)
    return interior or box_of(
        (0, n - 1 if wraps or closed or n == 1 else 2**31 - 1) for n, wraps, closed in spans
    )


def inputs_of(parts: Iterable[Part], tile: Tile, interior: Box | None) -> set[tuple[Field, Dim3]]:
    cells = interior or all_cells(tile.size)
    return {each for part in parts for each in tile.seen(signature_of(part, cells).inputs)}


class _Writer:
    def __init__(self, patch: Patch) -> None:
        self.patch, self.tile, self.types = patch, patch.tile, dict(patch.fields)
        self.module, self.cells = Module(), list[model.Module]()
        f = self.f = self.module.function(
            patch.symbol, "i32", [thread_type(0), *(s.type for s in patch.slots)]
        )
        thread, count = threads.unpack(f, f.args[0]), len(patch.slots) - len(patch.fields)
        self.place, self.origin = ([thread[f"{name}.{axis}"] for axis in "xyz"] for name in ("tid", "ctaid"))
        self.arguments, self.shared, self.rank = f.args[1:count], f.args[-1], thread["nctaid.x"]
        self.registers = dict(zip(self.types, f.args[count:]))
        self.planes = planes_of(inputs_of(patch.parts, self.tile, patch.interior), self.tile)
        if self.planes:
            self._exchange()
        for n, part in enumerate(patch.parts):
            with f.when(self._near(part, HERE)) if is_sparse(part, self.tile.size) else nullcontext():
                self._compute(part, f"{patch.symbol}_{n}")
        f.ret(i32(0))

    def _own(self, field: Field, position: Dim3) -> Value:
        return self.f.offset(self.registers[field], self.tile.positions.index(position) * field.size)

    def _near(self, part: Part, margin: Dim3) -> Value:
        """Test whether the patch may have a cell within a margin of the part's box."""
        f, tile, holds = self.f, self.tile, Value("i1", "true")
        for axis, ((low, high), size) in enumerate(zip(part.box, tile.size)):
            low, high = low - margin[axis] - tile.cells[axis] + 1, high + margin[axis]
            gap = f.op("sub", self.origin[axis], low)
            if tile.periodic[axis] or tile.closed[axis]:
                gap = f.op("urem", f.op("add", gap, size * (1 + -(-1024 // size))), size)
            holds = f.op("and", holds, f.op("icmp ule", gap, high - low))
        return holds

    def _slot(self, away: Dim3) -> Value:
        """Return the place in a plane of the thread that is so far away."""
        f, tile, total = self.f, self.tile, i32(0)
        for axis, stride in enumerate(tile.strides):
            place, count = self.place[axis], tile.threads[axis]
            if away[axis] and tile.closed[axis] and tile.cluster[axis] == 1:
                place = f.op("urem", f.op("add nuw nsw", place, away[axis] % count), count)
                away = three(0 if n == axis else each for n, each in enumerate(away))
            total = f.op("add nuw nsw", total, f.op("mul nuw nsw", place, stride))
        further = sum((n + ghosts) * stride for n, ghosts, stride in zip(away, tile.ghosts, tile.strides))
        return f.op("add nsw", f.convert("zext", total, "i64"), further)

    def _in_plane(self, shared: Value, slot: Value, field: Field, position: Dim3) -> Value:
        f = self.f
        return f.offset(f.offset(shared, f.op("mul nsw", slot, field.size)), self.planes[field, position])

    def _publish(self, shared: Value, slot: Value, planes: Iterable[tuple[Field, Dim3]]) -> None:
        for field, position in planes:
            value = self.f.load(self.types[field], self._own(field, position))
            self.f.store(value, self._in_plane(shared, slot, field, position))

    def _to_neighbours(self, axis: int) -> None:
        """Copy the outer rows of threads into the ghost rows of the blocks on either side."""
        f, tile, patch = self.f, self.tile, self.patch
        count, ghosts, blocks = tile.threads[axis], tile.ghosts[axis], tile.cluster[axis]
        inputs = inputs_of(patch.parts, tile, patch.interior)
        found = [(field, *tile.neighbour(at, near)) for field, near in inputs for at in tile.positions]
        for way, test, row in ((-1, "ult", ghosts), (1, "uge", count - ghosts)):
            with f.when(f.op("icmp " + test, self.place[axis], row)):
                rank = f.op("urem", f.op("add", self.rank, blocks + way), blocks)
                operands = f"{self.shared}, {rank}, {f.op('sub', rank, self.rank)}"
                there = f.let("i8*", f'call i8* asm "{CLUSTER_ADDRESS}", "=l,l,r,r"({operands})')
                slot = f.op("sub", self._slot(HERE), way * count * tile.strides[axis])
                self._publish(there, slot, sorted({(w, at) for w, away, at in found if away[axis] * way < 0}))

    def _exchange(self) -> None:
        f, tile, parts = self.f, self.tile, self.patch.parts
        if self.patch.waits_first:
            tile.wait(f)
        wanted = Value("i1", "false")
        for part in parts:
            margin = three(max(abs(reach.near[axis]) for reach in part.reaches) for axis in range(3))
            if any(margin):
                sparse = is_sparse(part, tile.size)
                wanted = f.op("or", wanted, self._near(part, margin)) if sparse else Value("i1", "true")
        with f.when(wanted):
            for axis in (axis for axis in range(3) if tile.ghosts[axis]):
                self._to_neighbours(axis)
            self._publish(self.shared, self._slot(HERE), self.planes)
        tile.wait(f)

    def _inputs(self, inputs: Sequence[tuple[Field, Dim3]]) -> Iterator[tuple[Dim3, list[Value]]]:
        """Yield each position with its values from before this part. Each is loaded when first needed."""
        f, tile = self.f, self.tile
        fields = dict.fromkeys(field for field, _ in inputs)
        values = {
            (w, HERE, at): f.load(self.types[w], self._own(w, at)) for w in fields for at in tile.positions
        }
        for position in tile.positions:
            keys = [(field, *tile.neighbour(position, near)) for field, near in inputs]
            for field, away, there in (key for key in keys if key not in values):
                pointer = self._in_plane(self.shared, self._slot(away), field, there)
                values[field, away, there] = f.load(self.types[field], pointer)
            yield position, [values[key] for key in keys]

    def _compute(self, part: Part, name: str) -> None:
        f, known = self.f, known_cells(self.tile, self.patch.interior)
        assert meet(part.box, known)
        self.cells.append(cell_function(part, name, known, self.types))
        signature = signature_of(part, known)
        tile = self.tile._replace(periodic=(False,) * 3) if self.patch.interior else self.tile
        along = [[f.convert("zext", n, "i64") for n in axis] for axis in tile.along(f, self.origin)]
        returns = struct_type(self.types[field] for field in signature.outputs)
        for position, values in self._inputs(tile.seen(signature.inputs)):
            cell = (axis[n] if size > 1 else i64(0) for axis, n, size in zip(along, position, tile.size))
            results = f.call(returns, name, *cell, *values, *self.arguments)
            for n, field in enumerate(signature.outputs):
                f.store(f.field(results, n, self.types[field]), self._own(field, position))
