"""The kernel of a tiled loop, and its launches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from numgraph._config import LaunchConfig
from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._graph.blueprint import Item
from numgraph._graph.expr import Term
from numgraph._kernel.code import Options
from numgraph._optimize import writer
from numgraph._optimize.region import Extent, Region, outline_inner
from numgraph._optimize.tiles.shapes import Tiling
from numgraph._optimize.tiles.stages import Stages, scratch
from numgraph._optimize.tiles.stencil import Stencil
from numgraph._optimize.tiles.writers import StreamWriter, TileWriter
from numgraph._plan.steps import Settings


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
        stages = Stages(stencil, tiling)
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
        write = StreamWriter if tiling.shape.planes else TileWriter
        written = write(region, stages, counter, interior)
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
    return array.replace(storage=scratch(array.span[1] - array.address).storage, address=0)
