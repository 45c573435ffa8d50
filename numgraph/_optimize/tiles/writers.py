"""Writes the kernel of a tiled loop: load the cells, take some turns, and store those that are right."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from numgraph._graph import ops
from numgraph._graph.expr import Term
from numgraph._kernel.affine import Box
from numgraph._kernel.cells.parts import Field
from numgraph._kernel.cells.patch import known_cells
from numgraph._kernel.types import Part as SlotPart
from numgraph._kernel.types import Slot
from numgraph._llvm.writer import Value, i32, i64
from numgraph._optimize import writer
from numgraph._optimize.region import Region
from numgraph._optimize.tiles.queues import Timetable
from numgraph._optimize.tiles.stages import Stages
from numgraph._plan.steps import Call

_TRUE = Value("i1", "true")
_ANYWHERE = -(2**30), 2**30


class TileWriter(writer.Writer):
    def __init__(self, region: Region, stages: Stages, counter: Term, interior: Box | None) -> None:
        """The region has the launches of a turn for any block, and then those for one in the `interior`."""
        self.stages, self.stencil, self.tiling = stages, stages.stencil, stages.tiling
        self.tile, self.counter, self.interior = stages.tiling.tile, counter, interior
        #: The positions of the arguments that differ from launch to launch, by what they stand for.
        self.open: dict[object, int] = {}
        super().__init__(region)

    def _open(self, key: object, slot: Slot, argument: ops.Argument) -> Value:
        value = self.parameters.get(("tile", key), slot, argument)
        self.open.setdefault(key, len(self.parameters.arguments) - 1)
        return value

    def _number(self, name: str) -> Value:
        return self._open(name, Slot("i64", SlotPart.VALUE), ops.Argument(name, ops.Role.SCALAR, None))

    def _memory(self, field: Field, side: str) -> Value:
        changes = field in self.stencil.written
        side = "source" if not changes else "target" if self.tiling.whole else side
        array, written = self.stencil.arrays[field.array], changes and side == "target"
        argument = ops.Argument("an array", ops.Role.RECORD, array, written)
        return self._open((field.array, side if changes else None), Slot("i8*", SlotPart.ADDRESS), argument)

    def write(self) -> None:
        f, tile, tiling = self.f, self.tile, self.tiling
        self.shared = self.dynamic_shared()
        self.take_private(
            [*self.region.outline.private, *(a.storage for a in self.stages.registers.values())], self.counter
        )
        self.place = [self.real[f"tid.{axis}"] for axis in "xyz"]
        blocks = [self.real[f"ctaid.{axis}"] if n > 1 else i32(0) for axis, n in zip("xyz", tiling.grid)]
        self.blocks, self.corner, self.origin = blocks, [], []
        for axis, block in enumerate(blocks):
            before = tiling.halos[0][axis] * tile.periodic[axis]
            self.corner.append(f.op("sub nsw", f.op("mul nuw nsw", block, tiling.strides[axis]), before))
            self.origin.append(
                f.op("add nsw", self.corner[axis], f.op("mul nuw nsw", self.place[axis], tile.cells[axis]))
            )
        rank = blocks[self.stencil.rank - 1]
        self.threads = [
            self.real | {f"ctaid.{a}": first for a, first in zip("xyz", self.origin)} | {"nctaid.x": rank}
        ]
        steps = (step for step in self.region.outline.program.block.steps if isinstance(step, Call))
        #: For each form of the turn, the call of each stage that has anything to do.
        self.calls = {
            box: {n: next(steps) for n in self.stages.working(box)}
            for box in dict.fromkeys((None, self.interior))
        }
        self._work()

    def _is_interior(self, corner: Sequence[Value], widths: Iterable[int]) -> Value:
        assert self.interior
        corners = [(low, high - width + 1) for (low, high), width in zip(self.interior, widths)]
        return self._inside(corner, corners, (_ANYWHERE,) * 3)

    def _work(self) -> None:
        if self.interior:
            with self.f.when(self._is_interior(self.corner, self.tile.widths)):
                self._run(self.interior)
                self.f.ret_if(_TRUE, i32(0))
        self._run(None)

    def _inside(
        self, cell: Sequence[Value], box: Sequence[tuple[int, int]], known: Sequence[tuple[int, int]]
    ) -> Value:
        f, holds = self.f, _TRUE
        for n, (low, high), (least, most) in zip(cell, box, known):
            holds = f.op("and", holds, f.op("icmp sge", n, low)) if low > least else holds
            holds = f.op("and", holds, f.op("icmp sle", n, high)) if high < most else holds
        return holds

    def _each(
        self, fields: Sequence[Field], side: str, interior: Box | None
    ) -> Iterator[tuple[Field, Value, Value]]:
        """Yield each value of the patch that is to move, with its place in a register and in memory."""
        f, stencil, tile = self.f, self.stencil, self.tile
        loading, known = side == "source", known_cells(tile, interior)
        if tile.streams and not interior:
            known = known[0], known[1], _ANYWHERE
        wrapped = tile if loading and not interior else tile._replace(periodic=(False,) * 3)
        along = wrapped.along(f, self.origin)
        owned = [[_TRUE] * n for n in tile.cells] if loading else [*map(self._owned, range(3), along)]
        groups: dict[tuple[Box, Box | None], list[Field]] = {}
        for field in fields:
            if stencil.is_kept(field) and not (interior and field in stencil.dead):
                groups.setdefault((stencil.cells(field), stencil.dead.get(field)), []).append(field)
        registers = {field: self._registers(field) for field in fields}
        for (box, dead), group in groups.items():
            # Of a field that a turn overwrites, only the rim moves. Most patches have none of it.
            rim = _TRUE if dead is None else f.op("xor", self._all_inside(along, dead, known), 1)
            with f.when(rim):
                for n, position in enumerate(tile.positions):
                    cell = [axis[at] for axis, at in zip(along, position)]
                    wanted = self._inside(cell, box, known)
                    for truths, at in zip(owned, position):
                        wanted = f.op("and", wanted, truths[at])
                    if dead:
                        wanted = f.op("and", wanted, f.op("xor", self._inside(cell, dead, known), 1))
                    # As one base and constants, the addresses of a patch take no registers of their own.
                    parts = zip(wrapped.periodic, cell, self.origin, position)
                    place = [(own, 0) if wraps else (first, at) for wraps, own, first, at in parts]
                    with f.when(wanted):
                        for field in group:
                            yield field, registers[field][n], self._element(field, side, place)

    def _all_inside(self, along: Sequence[Sequence[Value]], box: Box, known: Box) -> Value:
        tests = (self._inside([n], [b], [k]) for cells, b, k in zip(along, box, known) for n in cells)
        return functools.reduce(functools.partial(self.f.op, "and"), tests)

    def _element(self, field: Field, side: str, place: Sequence[tuple[Value, int]]) -> Value:
        f, offset, geometry = self.f, i64(field.component), self.stencil.geometries[field.array]
        for (first, more), stride in zip(place, geometry.strides[: self.stencil.rank]):
            moved = f.op("add nsw", f.convert("sext", first, "i64"), more)
            offset = f.op("add nsw", f.op("mul nsw", moved, stride), offset)
        return f.offset(self._memory(field, side), offset)

    def _span(self, axis: int) -> tuple[Value, Value]:
        """Return the first cell along an axis that this block stores, and the one after its last."""
        f, tiling, block = self.f, self.tiling, self.blocks[axis]
        first = f.op("add nsw", self.corner[axis], tiling.halos[0][axis])
        is_last, stop = (
            f.op("icmp eq", block, tiling.grid[axis] - 1),
            f.op("add nsw", first, tiling.strides[axis]),
        )
        return f.select(f.op("icmp eq", block, 0), i32(0), first), f.select(
            is_last, i32(self.tile.size[axis]), stop
        )

    def _owned(self, axis: int, cells: Sequence[Value]) -> list[Value]:
        """Say of each cell along an axis whether this block stores it."""
        f, tile, (first, stop) = self.f, self.tile, self._span(axis)
        if not (any(halo[axis] for halo in self.tiling.halos) or tile.periodic[axis] or tile.streams):
            return [_TRUE] * len(cells)
        return [f.op("and", f.op("icmp sge", n, first), f.op("icmp slt", n, stop)) for n in cells]

    def _zero(self, field: Field) -> Value:
        return Value(self.stencil.type_of(field), "zeroinitializer")

    def _registers(self, field: Field) -> list[Value]:
        array = self.stages.registers[field]
        return [self.f.offset(self.private[array.storage], at) for at in range(0, array.nbytes, field.size)]

    def _load(self, fields: Sequence[Field], interior: Box | None) -> None:
        for field in fields:
            for register in self._registers(field):
                self.f.store(self._zero(field), register)
        for field, register, memory in self._each(fields, "source", interior):
            self.f.store(self.f.load(self.stencil.type_of(field), memory), register)

    def _store(self, fields: Sequence[Field], interior: Box | None) -> None:
        for field, register, memory in self._each(fields, "target", interior):
            self.f.store(self.f.load(self.stencil.type_of(field), register), memory)

    def _count(self, turn: Value) -> None:
        """Give the loop's index the value that it has in this turn of the launch."""
        f = self.f
        for home, term in self.region.outline.outer.items():
            if term.data is self.counter.data:
                done = f.op("mul", f.convert("zext", turn, "i64"), self.stencil.period)
                f.store(f.op("add", self._number("first"), done), self.private[home])

    def _run(self, interior: Box | None) -> None:
        self._load([*self.stencil.types], interior)
        if math.prod(self.tile.cluster) > 1:
            # A block's shared memory exists only once it has started.
            self.tile.wait(self.f)
        with self.f.count(self.f.convert("trunc", self._number("turns"), "i32")) as turn:
            self._count(turn)
            for call in self.calls[interior].values():
                self.launch(call)
        self._store(sorted(self.stencil.written), interior)


class StreamWriter(TileWriter):
    """In each round it loads one plane, takes every stage one plane further, and stores one plane."""

    def _at(self, front: Value, lag: int) -> None:
        self.origin[2] = self.threads[0]["ctaid.z"] = self.f.op("sub nsw", front, lag)

    def _copy(self, to: Sequence[Value], source: Sequence[Value], field: Field) -> None:
        for target, origin in zip(to, source):
            self.f.store(self.f.load(self.stencil.type_of(field), origin), target)

    def _work(self) -> None:
        f, count = self.f, math.prod(self.tile.cells)
        self.table = Timetable(self.stencil, self.tiling.shape.depth)
        self.queues = {
            version: [
                [
                    f.variable(self.stencil.type_of(version.field), self._zero(version.field))
                    for _ in range(count)
                ]
                for _ in range(length)
            ]
            for version, length in self.table.lengths.items()
        }
        self.front, stop = (
            f.variable("i32", self.corner[2]),
            f.op("add nsw", self._span(2)[1], self.table.lag),
        )

        def goes_on() -> Value:
            return f.op("icmp slt", f.load("i32", self.front), stop)

        def inside() -> Value:
            last = f.op("sub nsw", f.load("i32", self.front), self.table.lag)
            widths = *self.tile.widths[:2], self.table.lag + 1
            return f.op("and", goes_on(), self._is_interior([*self.corner[:2], last], widths))

        with f.forever() as end:
            if self.interior:
                # The two forms of a round share the planes in different ways, so barriers keep them apart.
                with f.when(inside()):
                    self.tile.wait(f)
                    with f.forever() as edge:
                        self._round(self.interior)
                        f.break_unless(inside(), edge)
                    self.tile.wait(f)
            f.break_unless(goes_on(), end)
            self._round(None)

    def _round(self, interior: Box | None) -> None:
        f, table, queues, front = self.f, self.table, self.queues, self.f.load("i32", self.front)
        for version in table.loaded:
            self._at(front, table.lags[version])
            self._load([version.field], interior)
            self._copy(queues[version][0], self._registers(version.field), version.field)
        for position, entry in enumerate(table.entries):
            turn, stage = divmod(position, len(self.stencil.stages))
            for window, (version, age) in entry.reads.items():
                self._copy(self._registers(window), queues[version][age], window)
            if call := self.calls[interior].get(stage):
                self._count(i32(turn))
                self._at(front, entry.lag)
                self.launch(call)
            for version in entry.writes:
                self._copy(queues[version][0], self._registers(version.field), version.field)
        for version in table.stored:
            self._at(front, table.lags[version])
            self._copy(self._registers(version.field), queues[version][0], version.field)
            self._store([version.field], interior)
        for version, queue in queues.items():
            for older, newer in itertools.pairwise(reversed(queue)):
                self._copy(older, newer, version.field)
        f.store(f.op("add nsw", front, 1), self.front)
