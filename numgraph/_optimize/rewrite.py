"""Applies fusion and thread order to the nodes of a body. `loops` says what becomes of each loop in it.

All proofs are made on the arrays as declared. Transposing moves every byte alike, so they still hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from numgraph._config import launch_threads
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import (
    Body,
    Item,
    arrays_in,
    escaping,
    origins_in,
    points_forward,
    walk,
    walk_once,
)
from numgraph._graph.rotation import Rotation
from numgraph._kernel.code import Options
from numgraph._kernel.variant import variant_of
from numgraph._optimize import chunks, cost, fusion, statements, writer
from numgraph._optimize.dependence import stay_apart
from numgraph._optimize.explain import Notes
from numgraph._optimize.place import Place
from numgraph._optimize.region import Extent, Region, outline_inner
from numgraph._optimize.tasks import Surroundings, Task, Tasks
from numgraph._plan.limits import Limits
from numgraph._plan.steps import Settings

#: A graph with more launches than this is rewritten only in loops with many passes and short bodies.
_MOST_LAUNCHES, MANY_PASSES, MOST_ITEMS = 64, 32, 256
#: Below this share of a wave, no order of threads can save a launch's time.
LEAST_TURNED = 1 / 32


class Rewriter:
    def __init__(
        self,
        body: Body,
        settings: Settings,
        limits: Limits,
        surroundings: Surroundings,
        notes: Notes,
        loop: Callable[[Rewriter, Item, Place], Item],
    ) -> None:
        self._loop, self.escaping = loop, escaping(body)
        self.settings, self.limits, self.surroundings, self.notes = settings, limits, surroundings, notes
        self.tasks = Tasks(body, limits.arch, surroundings)
        self.crowded = sum(isinstance(item.op, ops.Launch) for item in walk(*body.items)) > _MOST_LAUNCHES
        self.tied = {serial for item in walk_once(*body.items) for serial in (*item.after, *item.without)}
        self.tied.update(item.serial for item in walk_once(*body.items) if item.irregular)
        #: The tables that are compiled in, with their contents.
        self.assumed: dict[object, tuple[ArrayRef, bytes]] = {}

    def free(self, item: Item) -> bool:
        """Whether a node may lose its own place in the graph."""
        op, serial = item.op, item.serial
        if item.edited or serial in self.tied or serial in self.surroundings.edited:
            return False
        if not (isinstance(op, ops.Launch) and op.code):
            return item.enabled
        # What threads print comes out launch by launch.
        prints = "vprintf i32" in op.code.facts.operations
        return item.enabled and not (op.config.priority or op.config.cluster_policy or prints)

    def assume(self, task: Task) -> None:
        self.assumed |= {argument.value.key: (argument.value, data) for argument, data in task.tables}

    def body(self, body: Body, place: Place) -> Body:
        worth = len(body.items) <= MOST_ITEMS and (place.passes >= MANY_PASSES or not self.crowded)
        # With an edge that points backwards, neighbours in the program may be far apart in time.
        fuses = worth and points_forward(body)
        if fuses and not self.tied:
            body = body._replace(items=tuple(statements.with_own_reads(body.items, self.escaping)))
        reads = (item.op for item in body.items if isinstance(item.op, ops.Read))
        sound = (read for read in reads if not read.src.picks or read.src.storage in place.tables)
        place = place._replace(safe=place.safe.union(read.element.data for read in sound))

        def joins(item: Item) -> bool:
            return fuses and self.free(item) and origins_in(item) <= place.safe

        pairs = (
            list(statements.merged(body.items, self.free, self.escaping))
            if fuses
            else [(i, (i,)) for i in body.items]
        )
        parts = {id(item): originals for item, originals in pairs}
        sharing = [isinstance(item.op, (ops.Launch, *fusion.MOVES)) and joins(item) for item, _ in pairs]
        entries = [
            self._entry(item, place, worth, sharing[n] and sum(sharing[max(n - 1, 0) : n + 2]) > 1)
            for n, (item, _) in enumerate(pairs)
        ]
        items: list[Item] = []
        for each in fusion.groups(
            entries, joins, place.usable, place.layouts, self.limits.rates, self._stopped
        ):
            items += (
                [self._group(each, place)]
                if isinstance(each, list)
                else [self.other(p, place) for p in parts[id(each)]]
            )
        return body._replace(items=tuple(items))

    def _entry(self, item: Item, place: Place, worth: bool, neighboured: bool) -> Task | Item:
        op = item.op
        if not isinstance(op, ops.Launch):
            return item
        moved = place.transposes(op)
        enough = launch_threads(op.config) >= LEAST_TURNED * self.limits.rates.wave
        may_turn = enough and op.config.grid[1:] + op.config.block[1:] != (1,) * 4
        if not (moved or (worth and (neighboured or may_turn or place.passes >= chunks.LEAST_PASSES))):
            return item
        task = self.tasks.of(item, place.passes)
        if isinstance(task, str):
            assert not moved
            where = (op.code and op.code.line) or item.line
            self.notes.stopped(item, f"Its threads stay as they are, because the kernel {task} ({where}).")
            return item
        return task

    def _stopped(self, before: Task, task: Task, problem: str) -> None:
        self.notes.stopped(
            task.item,
            f"It is not fused with {before.launch.name!r} (at {before.item.line}), because {problem}.",
        )

    def other(self, item: Item, place: Place) -> Item:
        op = item.op
        if isinstance(op, ops.Embed):
            return item._replace(op=ops.Embed(op.child._replace(body=self.body(op.child.body, place))))
        if isinstance(op, ops.Loop):
            return self._loop(self, item, place)
        bodies = tuple(self.body(body, place) for body in item.bodies)
        return item._replace(op=op.map(place.view) if place.moved else op, bodies=bodies)

    def launch(self, task: Task, order: cost.Order, place: Place) -> Item:
        """Return a task as a launch of its specialised kernel, in this order of threads."""
        layouts, launch = place.layouts, task.launch
        slots = (slot for slot in task.source.tame if slot in task.source.slots)
        moved = {slot: layouts[key] for slot in slots if (key := task.argument(slot).value.key) in layouts}
        x, y, z = (task.extent[axis] for axis in order.axes)
        code = variant_of(task.code, task.source, launch.config.block, order.axes, (x, y, z), moved)
        self.assume(task)
        self.notes.rewritten(task, order, [task.argument(slot).label for slot in moved])
        return task.item._replace(
            op=launch.map(place.whole).replace(code=code, config=order.config(launch.config))
        )

    def region(
        self, items: Sequence[Item], tasks: Sequence[Task], order: cost.Order, place: Place, loops: bool
    ) -> Item:
        users = [task for task in tasks if task.code.original]
        arrays = list(arrays_in(*items))
        rotations = [
            Rotation([*map(place.whole, sum(r.cycles, ()))], [*map(len, r.cycles)]) for r in place.rotations
        ]
        loops = loops or any(task.source.loops for task in tasks)
        region = Region(
            name="_".join(dict.fromkeys(task.launch.name for task in users)),
            outline=outline_inner(items, self.settings),
            scope=Extent.THREAD,
            config=order.config(users[0].launch.config),
            options=Options(fastmath=users[0].code.options.fastmath),
            extent=order.extent,
            alternates=not loops and math.prod(order.extent) >= self.limits.rates.cached_threads,
            disjoint=stay_apart(arrays, rotations),
        )
        return Item(users[0].item.serial, writer.write(region), users[0].item.line)

    def _group(self, tasks: list[Task], place: Place) -> Item:
        order = cost.best_order(tasks, place.layouts, self.limits.rates)[0]
        if len(tasks) > 1:
            self.notes.fused(tasks)
            return self.region(
                [self.launch(task, order, place) for task in tasks], tasks, order, place, False
            )
        (task,) = tasks
        moved = place.transposes(task.launch)
        constants = (task.numbers or task.tables) and place.passes >= chunks.LEAST_PASSES
        return self.launch(task, order, place) if moved or constants or order.axes != (0, 1, 2) else task.item
