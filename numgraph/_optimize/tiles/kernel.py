"""Writes the kernel of a tiled loop: load the tile, take some turns, and store the cells that are right."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind, new_array
from numgraph._graph.blueprint import Item
from numgraph._graph.expr import Term
from numgraph._kernel import cache
from numgraph._kernel.affine import Box, meet
from numgraph._kernel.cells.parts import Field
from numgraph._kernel.cells.patch import Patch, inputs_of, known_cells, planes_of
from numgraph._kernel.code import NormalForm, Options
from numgraph._kernel.types import Part, Slot
from numgraph._llvm.writer import Value, i32, i64
from numgraph._optimize import writer
from numgraph._optimize.region import Extent, Region, outline_inner
from numgraph._optimize.tiles.shapes import Tiling
from numgraph._optimize.tiles.stencil import Stage, Stencil, fields_of
from numgraph._plan.steps import Call, Settings

_BYTE = np.dtype(np.uint8)
_TRUE = Value("i1", "true")


class _Stages:
    """Turns the stages into launches of patches, on a thread's registers and a block's planes."""

    def __init__(self, stencil: Stencil, tiling: Tiling) -> None:
        self.stencil, self.tiling, count = stencil, tiling, math.prod(tiling.tile.cells)
        self.registers = {w: new_array(StorageKind.SCRATCH, (count * w.size,), _BYTE) for w in stencil.types}
        self.planes = new_array(StorageKind.SCRATCH, (tiling.shared_memory + 1,), _BYTE)

    def _launch(self, stage: Stage, interior: Box | None, side: int, waits_first: bool) -> Item:
        task, tiling, code = stage.task, self.tiling, stage.task.code
        parts = tuple(part for part in stage.parts if not interior or meet(part.box, interior))
        fields = tuple((own, self.stencil.types[stage.field(own)]) for own in fields_of(parts))
        slots = [
            Slot("i8*", Part.NULL) if parameter in stage.state else code.slots[slot]
            for parameter, slot in enumerate(task.source.slots)
        ]
        planes = self.planes.replace(
            address=tiling.padding + side * (tiling.side + tiling.padding), shape=(1,)
        )
        own = [*(self.registers[stage.field(field)] for field, _ in fields), planes]
        slots += (Slot("i8*", Part.ADDRESS, len(task.launch.arguments) + n) for n in range(len(own)))
        arguments = (*task.launch.arguments, *(ops.Argument("a tile", ops.Role.RECORD, a, True) for a in own))
        patch = Patch(
            name=code.name,
            symbol="ng_" + cache.key_of(repr((parts, fields, tiling.tile, interior, waits_first)))[:24],
            slots=tuple(slots),
            options=code.options,
            original=(),
            normal=NormalForm("", "", code.facts),
            links=code.links,
            line=code.line,
            block=task.launch.config.block,
            parts=parts,
            fields=fields,
            tile=tiling.tile,
            interior=interior,
            waits_first=waits_first,
        )
        return task.item._replace(op=ops.Launch(patch, LaunchConfig(1, 1), arguments, ops.Given()))

    def turn(self, interior: Box | None) -> Iterator[tuple[int, Item]]:
        """Yield each launch with its pass. Exchanges use two sets of planes in turn, unless there is one."""
        tile, single = self.tiling.tile, self.tiling.shape.single
        stages = [
            s for s in self.stencil.stages if not interior or any(meet(p.box, interior) for p in s.parts)
        ]
        exchanges = [s for s in stages if planes_of(inputs_of(s.parts, tile, interior), tile)]
        places = {id(stage): n for n, stage in enumerate(exchanges)}
        for stage in stages:
            n = places.get(id(stage), -1)
            waits_first = n >= 0 and (single or (n == 0 and len(exchanges) % 2 == 1))
            yield stage.turn, self._launch(stage, interior, 0 if single else n % 2, waits_first)


class _Writer(writer.Writer):
    def __init__(
        self, region: Region, stages: _Stages, counter: Term, interior: Box | None, edgy: int
    ) -> None:
        """The first `edgy` launches of the region serve any block, and the rest one in the `interior`."""
        self.stages, self.stencil, self.tiling, self.tile = (
            stages,
            stages.stencil,
            stages.tiling,
            stages.tiling.tile,
        )
        self.counter, self.interior, self.edgy = counter, interior, edgy
        #: The positions of the arguments that differ from launch to launch, by what they stand for.
        self.open: dict[object, int] = {}
        super().__init__(region)

    def _open(self, key: object, slot: Slot, argument: ops.Argument) -> Value:
        value = self.parameters.get(("tile", key), slot, argument)
        self.open.setdefault(key, len(self.parameters.arguments) - 1)
        return value

    def _number(self, name: str) -> Value:
        return self._open(name, Slot("i64", Part.VALUE), ops.Argument(name, ops.Role.SCALAR, None))

    def _memory(self, field: Field, side: str) -> Value:
        changes = field in self.stencil.written
        side = "source" if not changes else "target" if self.tiling.whole else side
        array, written = self.stencil.arrays[field.array], changes and side == "target"
        argument = ops.Argument("an array", ops.Role.RECORD, array, written)
        return self._open((field.array, side if changes else None), Slot("i8*", Part.ADDRESS), argument)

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
        steps = self.region.outline.program.block.steps
        calls = [step for step in steps if isinstance(step, Call)]
        assert len(calls) == len(steps)
        if self.interior:
            widths = (cells * threads - 1 for cells, threads in zip(tile.cells, tile.threads))
            corners = tuple((low, high - width) for (low, high), width in zip(self.interior, widths))
            with f.when(self._inside(self.corner, corners, ((-(2**30), 2**30),) * 3)):
                self._run(calls[self.edgy :], self.interior)
                f.ret_if(_TRUE, i32(0))
        self._run(calls[: self.edgy], None)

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
        wrapped = tile if loading and not interior else tile._replace(periodic=(False,) * 3)
        along = wrapped.along(f, self.origin)
        owned = [[_TRUE] * n for n in tile.cells] if loading else [*map(self._owned, range(3), along)]
        groups: dict[tuple[Box, Box | None], list[Field]] = {}
        for field in fields:
            if stencil.is_kept(field) and not (interior and field in stencil.dead):
                groups.setdefault((stencil.cells(field), stencil.dead.get(field)), []).append(field)
        for (n, position), ((box, dead), group) in itertools.product(
            enumerate(tile.positions), groups.items()
        ):
            cell = [axis[at] for axis, at in zip(along, position)]
            wanted = self._inside(cell, box, known)
            for truths, at in zip(owned, position):
                wanted = f.op("and", wanted, truths[at])
            if dead:
                wanted = f.op("and", wanted, f.op("xor", self._inside(cell, dead, known), 1))
            with f.when(wanted):
                for field in group:
                    offset, geometry = i64(field.component), stencil.geometries[field.array]
                    for axis, stride in enumerate(geometry.strides[: stencil.rank]):
                        # As one base and constants, the addresses of a patch take no registers of their own.
                        first, more = (
                            (cell[axis], 0) if wrapped.periodic[axis] else (self.origin[axis], position[axis])
                        )
                        moved = f.op("add nsw", f.convert("sext", first, "i64"), more)
                        offset = f.op("add nsw", f.op("mul nsw", moved, stride), offset)
                    register = f.offset(self.private[self.stages.registers[field].storage], n * field.size)
                    yield field, register, f.offset(self._memory(field, side), offset)

    def _owned(self, axis: int, cells: Sequence[Value]) -> list[Value]:
        """Say of each cell along an axis whether this block stores it."""
        f, tiling, size = self.f, self.tiling, self.tile.size[axis]
        (low, high), blocks, block = (
            (halo[axis] for halo in tiling.halos),
            tiling.grid[axis],
            self.blocks[axis],
        )
        first = f.op("add nsw", self.corner[axis], low)
        stop = f.select(
            f.op("icmp eq", block, blocks - 1), i32(size), f.op("add nsw", first, tiling.strides[axis])
        )
        first = f.select(f.op("icmp eq", block, 0), i32(0), first)
        if not (low or high or self.tile.periodic[axis]):
            return [_TRUE] * len(cells)
        return [f.op("and", f.op("icmp sge", n, first), f.op("icmp slt", n, stop)) for n in cells]

    def _run(self, calls: Sequence[Call], interior: Box | None) -> None:
        f, stencil = self.f, self.stencil
        for field, array in self.stages.registers.items():
            zero = Value(stencil.types[field], "zeroinitializer")
            for at in range(0, array.nbytes, field.size):
                f.store(zero, f.offset(self.private[array.storage], at))
        for field, register, memory in self._each([*stencil.types], "source", interior):
            f.store(f.load(stencil.types[field], memory), register)
        if math.prod(self.tile.cluster) > 1:
            # A block's shared memory exists only once it has started.
            self.tile.wait(f)
        homes = [home for home, term in self.region.outline.outer.items() if term.data is self.counter.data]
        with f.count(f.convert("trunc", self._number("turns"), "i32")) as n:
            for home in homes:
                done = f.op("mul", f.convert("zext", n, "i64"), stencil.period)
                f.store(f.op("add", self._number("first"), done), self.private[home])
            for call in calls:
                self.launch(call)
        for field, register, memory in self._each(sorted(stencil.written), "target", interior):
            f.store(f.load(stencil.types[field], register), memory)


class TiledKernel:
    """`reads` has the elements that each pass of a turn reads. All indices count by `counter`."""

    def __init__(
        self,
        stencil: Stencil,
        tiling: Tiling,
        reads: Sequence[Sequence[Item]],
        counter: Term,
        settings: Settings,
    ) -> None:
        stages = _Stages(stencil, tiling)
        interior = stencil.interior if tiling.has_interior(True) else None
        turns = [list(stages.turn(box)) for box in dict.fromkeys((None, interior))]
        items = [
            item
            for turn in turns
            for n, before in enumerate(reads)
            for item in (*before, *(launch for own, launch in turn if own == n))
        ]
        users = [stage.task for stage in stencil.stages if stage.task.code.original]
        threads, cluster = math.prod(tiling.shape.threads), tiling.tile.cluster
        homes: Mapping[Storage, int] = {stages.planes.storage: 0}
        region = Region(
            name="tiled_" + "_".join(dict.fromkeys(task.launch.name for task in users)),
            outline=outline_inner(items, settings),
            scope=Extent.THREAD,
            config=LaunchConfig(
                tiling.grid,
                tiling.shape.threads,
                shared_memory=tiling.shared_memory,
                cluster=cluster if math.prod(cluster) > 1 else None,
            ),
            options=Options(
                fastmath=users[0].code.options.fastmath, launch_bounds=(threads, tiling.occupancy)
            ),
            shared=homes,
        )
        written = _Writer(region, stages, counter, interior, len(turns[0]))
        self._launch, self._open, self._item = writer.launch_of(written), written.open, users[0].item
        #: A launch reads its halos while others store theirs, so it writes to a second copy of each array.
        self.twins: dict[int, ArrayRef] = {
            key[0]: _twin(stencil.arrays[key[0]])
            for key in self._open
            if isinstance(key, tuple) and key[1] == "target" and not tiling.whole
        }

    def launch(self, first: Term, turns: Term, returning: bool = False) -> Item:
        """Take turns from the arrays to their twins, or back. With no twins they are taken in place."""
        arguments = list(self._launch.arguments)
        values: dict[object, object] = {"first": first, "turns": turns}
        values |= {(n, "source" if returning else "target"): twin for n, twin in self.twins.items()}
        for key, position in self._open.items():
            arguments[position] = arguments[position]._replace(
                value=values.get(key, arguments[position].value)
            )
        return Item(self._item.serial, self._launch.replace(arguments=tuple(arguments)), self._item.line)


def _twin(array: ArrayRef) -> ArrayRef:
    room = new_array(StorageKind.SCRATCH, (array.span[1] - array.address,), _BYTE)
    return array.replace(storage=room.storage, address=0)
