"""The stages of a stencil as launches of patches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, StorageKind, new_array
from numgraph._graph.blueprint import Item
from numgraph._kernel import cache
from numgraph._kernel.affine import Box, meet
from numgraph._kernel.cells.parts import Field, Part
from numgraph._kernel.cells.patch import Patch, inputs_of, planes_of
from numgraph._kernel.code import NormalForm
from numgraph._kernel.types import Part as SlotPart
from numgraph._kernel.types import Slot
from numgraph._optimize.tiles.shapes import Tiling
from numgraph._optimize.tiles.stencil import Stage, Stencil, fields_of


def scratch(nbytes: int) -> ArrayRef:
    return new_array(StorageKind.SCRATCH, (nbytes,), np.dtype(np.uint8))


class Stages:
    """Turns the stages into launches of patches, on a thread's registers and a block's planes."""

    def __init__(self, stencil: Stencil, tiling: Tiling) -> None:
        self.stencil, self.tiling, count = stencil, tiling, math.prod(tiling.tile.cells)
        fields = {*stencil.types, *(s.field(own) for s in stencil.stages for own in self._fields(s.parts))}
        self.registers = {w: scratch(count * w.size) for w in sorted(fields)}
        self.planes = scratch(tiling.shared_memory + 1)

    def _fields(self, parts: Sequence[Part]) -> list[Field]:
        return sorted({*fields_of(parts), *(field for field, _ in inputs_of(parts, self.tiling.tile, None))})

    def _launch(self, stage: Stage, interior: Box | None, side: int, waits_first: bool) -> Item:
        task, tiling, code = stage.task, self.tiling, stage.task.code
        parts = tuple(part for part in stage.parts if not interior or meet(part.box, interior))
        fields = tuple((own, self.stencil.type_of(stage.field(own))) for own in self._fields(parts))
        slots = [
            Slot("i8*", SlotPart.NULL) if parameter in stage.state else code.slots[slot]
            for parameter, slot in enumerate(task.source.slots)
        ]
        needed = planes_of(inputs_of(parts, tiling.tile, interior), tiling.tile)
        assert sum(field.size for field, _ in needed) * tiling.tile.slots <= tiling.side
        planes = self.planes.replace(
            address=tiling.padding + side * (tiling.side + tiling.padding), shape=(1,)
        )
        own = [*(self.registers[stage.field(field)] for field, _ in fields), planes]
        slots += (Slot("i8*", SlotPart.ADDRESS, len(task.launch.arguments) + n) for n in range(len(own)))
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

    def working(self, interior: Box | None) -> list[int]:
        """Return the positions of the stages that have anything to do there."""
        stages = enumerate(self.stencil.stages)
        return [n for n, s in stages if not interior or any(meet(part.box, interior) for part in s.parts)]

    def turn(self, interior: Box | None) -> Iterator[tuple[int, Item]]:
        """Yield each launch with its pass. Exchanges use two sets of planes in turn, unless there is one."""
        tile, single = self.tiling.tile, self.tiling.shape.single
        stages = [self.stencil.stages[n] for n in self.working(interior)]
        exchanges = [s for s in stages if planes_of(inputs_of(s.parts, tile, interior), tile)]
        places = {id(stage): n for n, stage in enumerate(exchanges)}
        for stage in stages:
            n = places.get(id(stage), -1)
            waits_first = n >= 0 and (single or (n == 0 and len(exchanges) % 2 == 1))
            yield stage.turn, self._launch(stage, interior, 0 if single else n % 2, waits_first)
