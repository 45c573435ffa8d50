"""Applies the passes that rest on footprints to a body: layout, loops in a kernel, fusion and thread order.

All proofs are made on the arrays as declared. Transposing moves every byte alike, so they still hold.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from numgraph._config import launch_threads
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.blueprint import Blueprint, Body, Item, arrays_in, origins_in, walk, walk_once
from numgraph._graph.expr import Origin, Term
from numgraph._graph.rotation import Rotation
from numgraph._kernel.code import Options
from numgraph._kernel.footprints import GUESSED_PASSES
from numgraph._kernel.variant import variant_of
from numgraph._optimize import chunks, cost, elementwise, fusion, layout, statements, writer
from numgraph._optimize.blocks import LEAST_REVERSED
from numgraph._optimize.dependence import conflict, stay_apart
from numgraph._optimize.explain import Notes
from numgraph._optimize.region import Extent, Region, outline_inner
from numgraph._optimize.tasks import Surroundings, Task, Tasks
from numgraph._optimize.tiles.loops import Context, TiledLoop
from numgraph._optimize.tiles.stencil import NoStencil
from numgraph._plan.host import may_fault
from numgraph._plan.limits import Limits
from numgraph._plan.steps import Settings

#: A graph with more launches than this is rewritten only in loops with many passes and short bodies.
_MOST_LAUNCHES, _MANY_PASSES, _MOST_ITEMS = 64, 32, 256
#: Below this, no order of threads can save a launch's time.
LEAST_TURNED = 2**13


class _Place(NamedTuple):
    """Where a body stands."""

    #: How often a run reaches it.
    passes: float = 1
    rotations: tuple[Rotation, ...] = ()
    moved: tuple[layout.Moved, ...] = ()
    #: The indices and elements from around it whose values cannot fault.
    safe: frozenset[Origin] = frozenset()

    @property
    def layouts(self) -> cost.Layouts:
        return {moved.array.key: moved.layout for moved in self.moved}

    def whole(self, array: ArrayRef) -> ArrayRef:
        """Return the memory that a kernel, or a rotation, has in the place of an array."""
        return next((moved.home for moved in self.moved if moved.array.key == array.key), array)

    def transposes(self, launch: ops.Launch) -> bool:
        return any(self.whole(array) is not array for array, _ in launch.arrays())

    def view(self, array: ArrayRef) -> ArrayRef:
        return next((new for moved in self.moved if (new := moved.view(array)) is not None), array)

    def usable(self, task: Task) -> bool:
        """Whether the arrays of a fill or a copy are each transposed whole, or not at all."""
        pairs = itertools.product(task.launch.arrays(), self.moved)
        return all(
            array.key == moved.array.key or not overlap(array, moved.array) for (array, _), moved in pairs
        )


def _embedded(item: Item, items: Iterable[Item]) -> Item:
    """Put several items in the place of one, with its edges."""
    return item._replace(op=ops.Embed(Blueprint(Body(tuple(items)), {}, {}, ())), bodies=())


class Rewriter:
    def __init__(
        self, body: Body, settings: Settings, limits: Limits, surroundings: Surroundings, notes: Notes
    ) -> None:
        self.settings, self.limits, self.surroundings, self.notes = settings, limits, surroundings, notes
        self.tasks = Tasks(body, limits.arch, surroundings)
        self.crowded = sum(isinstance(item.op, ops.Launch) for item in walk(*body.items)) > _MOST_LAUNCHES
        self.tied = {serial for item in walk_once(*body.items) for serial in (*item.after, *item.without)}
        #: The tables that are compiled in, with their contents.
        self.assumed: dict[object, tuple[ArrayRef, bytes]] = {}

    def _free(self, item: Item) -> bool:
        """Whether a node may lose its own place in the graph."""
        op, serial = item.op, item.serial
        if item.after or item.without or serial in self.tied or serial in self.surroundings.edited:
            return False
        if not (isinstance(op, ops.Launch) and op.code):
            return item.enabled
        # What threads print comes out launch by launch.
        prints = "vprintf i32" in op.code.facts.operations
        return item.enabled and not (op.config.priority or op.config.cluster_policy or prints)

    def body(self, body: Body, place: _Place, others: Iterable[Term] = ()) -> Body:
        """`others` are expressions after the body that may use its elements."""
        worth = len(body.items) <= _MOST_ITEMS and (place.passes >= _MANY_PASSES or not self.crowded)
        # With an edge that points backwards, neighbours in the program may be far apart in time.
        fuses = worth and all(serial < item.serial for item in body.items for serial in item.after)
        reads = (item.op for item in body.items if isinstance(item.op, ops.Read))
        place = place._replace(
            safe=place.safe.union(read.element.data for read in reads if not read.src.picks)
        )

        def joins(item: Item) -> bool:
            return fuses and self._free(item) and origins_in(item) <= place.safe

        pairs = (
            list(statements.merged(body.items, self._free, others))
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
                else [self._other(p, place) for p in parts[id(each)]]
            )
        return body._replace(items=tuple(items))

    def _entry(self, item: Item, place: _Place, worth: bool, neighboured: bool) -> Task | Item:
        op = item.op
        if not isinstance(op, ops.Launch):
            return item
        moved = place.transposes(op)
        may_turn = (
            launch_threads(op.config) >= LEAST_TURNED and op.config.grid[1:] + op.config.block[1:] != (1,) * 4
        )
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

    def _other(self, item: Item, place: _Place) -> Item:
        op = item.op
        if isinstance(op, ops.Embed):
            return item._replace(op=ops.Embed(op.child._replace(body=self.body(op.child.body, place))))
        if isinstance(op, ops.Loop):
            return self._loop(item, place)
        bodies = tuple(self.body(body, place) for body in item.bodies)
        return item._replace(op=op.map(place.view) if place.moved else op, bodies=bodies)

    def _launch(self, task: Task, order: cost.Order, place: _Place) -> Item:
        """Return a task as a launch of its specialised kernel, in this order of threads."""
        layouts, launch = place.layouts, task.launch
        slots = (slot for slot in task.source.tame if slot in task.source.slots)
        moved = {slot: layouts[key] for slot in slots if (key := task.argument(slot).value.key) in layouts}
        x, y, z = (task.extent[axis] for axis in order.axes)
        code = variant_of(task.code, task.source, launch.config.block, order.axes, (x, y, z), moved)
        self.assumed |= {argument.value.key: (argument.value, data) for argument, data in task.tables}
        self.notes.rewritten(task, order, [task.argument(slot).label for slot in moved])
        return task.item._replace(
            op=launch.map(place.whole).replace(code=code, config=order.config(launch.config))
        )

    def _region(
        self, items: Sequence[Item], tasks: Sequence[Task], order: cost.Order, place: _Place, loops: bool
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
            alternates=not loops and math.prod(order.extent) >= LEAST_REVERSED,
            disjoint=stay_apart(arrays, rotations),
        )
        return Item(users[0].item.serial, writer.write(region), users[0].item.line)

    def _group(self, tasks: list[Task], place: _Place) -> Item:
        order = cost.best_order(tasks, place.layouts, self.limits.rates)[0]
        if len(tasks) > 1:
            self.notes.fused(tasks)
            return self._region(
                [self._launch(task, order, place) for task in tasks], tasks, order, place, False
            )
        (task,) = tasks
        moved = place.transposes(task.launch)
        constants = (task.numbers or task.tables) and place.passes >= chunks.LEAST_PASSES
        return (
            self._launch(task, order, place) if moved or constants or order.axes != (0, 1, 2) else task.item
        )

    def _loop(self, item: Item, place: _Place) -> Item:
        op = item.op
        assert isinstance(op, ops.Loop) and op.index is not None
        length = op.length()
        length = GUESSED_PASSES if length is None else length
        inner = place._replace(passes=place.passes * length, safe=place.safe | {op.index.data})
        worth = item.enabled and length >= (_MANY_PASSES if self.crowded else chunks.LEAST_PASSES)
        worth = worth and sum(1 for _ in itertools.islice(walk(item), _MOST_ITEMS + 1)) <= _MOST_ITEMS
        if worth and not place.moved and (tiled := self._tiled(item, length, inner)) is not None:
            return _embedded(item, tiled)
        if worth and not place.moved:
            chosen = layout.choose(
                item,
                length,
                lambda each: self.tasks.of(each, inner.passes),
                self.limits.rates,
                self.surroundings.room,
            )
            if chosen:
                return self._transposed(item, place._replace(moved=tuple(chosen)))
        if worth:
            if not isinstance(found := self._in_kernel(item, inner), str):
                return _embedded(item, found)
            for each in (each for each in item.bodies[0].items if isinstance(each.op, ops.Launch)):
                self.notes.stopped(
                    each, f"The loop at {item.line} stays outside the kernel, because {found}."
                )
        return self._plain_loop(item, inner)

    def _tiled(self, item: Item, length: int, inner: _Place) -> list[Item] | None:
        items = item.bodies[0].items
        launches = [each for each in items if isinstance(each.op, ops.Launch)]
        tasks = [task for each in launches if isinstance(task := self.tasks.of(each, inner.passes), Task)]
        moves = any(isinstance(each.op, ops.Copy) for each in items)
        local = not (moves or self._turned_conflict(item, tasks))
        if self.settings.tile == () or not tasks or local:
            return None
        context = Context(
            self.settings,
            self.limits,
            lambda each: self.tasks.of(each, inner.passes),
            self._free,
            inner.safe,
            self.surroundings.room,
        )
        try:
            loop = TiledLoop(item, length, context)
        except NoStencil as why:
            for each in launches:
                self.notes.stopped(each, f"The loop at {item.line} is not tiled, because {why}.")
            return None

        def plain(rest: Item, origins: frozenset[Origin]) -> Item:
            assert isinstance(rest.op, ops.Loop) and rest.op.index is not None
            return self._plain_loop(rest, inner._replace(safe=inner.safe | origins | {rest.op.index.data}))

        for task in loop.tasks:
            self.assumed |= {argument.value.key: (argument.value, data) for argument, data in task.tables}
            self.notes.tiled[task.item.serial] = loop
        return loop.items(plain)

    @staticmethod
    def _turned_conflict(loop: Item, tasks: Sequence[Task]) -> bool:
        """Whether a thread may depend on another, in the same pass or from one to the next."""
        assert isinstance(loop.op, ops.Loop)
        rotation = loop.op.rotation
        turned = (
            task._replace(launch=task.launch.map(functools.partial(rotation.after, turn)))
            for turn in range(rotation.period)
            for task in tasks
        )
        return any(conflict(a, b) for b in turned for a in tasks)

    def _plain_loop(self, item: Item, inner: _Place) -> Item:
        assert isinstance(item.op, ops.Loop)
        rotations = (*inner.rotations, item.op.rotation) if item.op.cycles else inner.rotations
        body = self.body(item.bodies[0], inner._replace(rotations=rotations), item.op.exprs())
        return item._replace(op=item.op.map(inner.whole) if inner.moved else item.op, bodies=(body,))

    def _transposed(self, item: Item, place: _Place) -> Item:
        written = [array for array, writes in arrays_in(item) if writes]

        def copy(dst: ArrayRef, src: ArrayRef) -> Item:
            task = elementwise.row_copy(Item(item.serial, ops.Copy(dst, src), item.line))
            return self._launch(task, cost.Order((0, 1, 2), task.extent, task.launch.config.block), _Place())

        changed = [moved for moved in place.moved if any(overlap(moved.array, array) for array in written)]
        loop = self._loop(item._replace(after=frozenset(), without=frozenset()), place)
        return _embedded(
            item, [*(copy(*m.rows()[::-1]) for m in place.moved), loop, *(copy(*m.rows()) for m in changed)]
        )

    def _local_tasks(self, items: Sequence[Item], place: _Place) -> Mapping[int, Task] | str:
        """Return a task for each item, by position, if no thread depends on another in any pass."""
        group: dict[int, Task] = {}
        # Fills and copies take their shape from the kernels, so those come first.
        for n, item in sorted(enumerate(items), key=lambda pair: not isinstance(pair[1].op, ops.Launch)):
            if isinstance(item.op, ops.Read):
                continue
            found: Task | str | None = None
            if isinstance(item.op, ops.Launch):
                found = self.tasks.of(item, place.passes)
            elif group and isinstance(item.op, fusion.MOVES):
                found = fusion.beside(item, [*group.values()], False, place.usable)
            if not isinstance(found, Task) or not self._free(item):
                what = (
                    f"kernel {item.op.name!r}"
                    if isinstance(item.op, ops.Launch)
                    else f"the {item.op.kind} node"
                )
                return (
                    f"{what} at {item.line} {found if isinstance(found, str) else 'needs a node of its own'}"
                )
            if problem := conflict(found, found) or fusion.obstacle([*group.values()], found):
                return problem
            group[n] = found
        return group or "it has no kernel"

    def _in_kernel(self, loop: Item, place: _Place) -> list[Item] | str:
        """Return items that run a loop inside a kernel, if its passes are local to a thread, or why not."""
        op, items = loop.op, loop.bodies[0].items
        assert isinstance(op, ops.Loop) and op.index is not None
        periodic = op.step.op == "const" and op.step.data == 1 and not op.cycles
        periods = {
            n: p
            for n, item in enumerate(items)
            if periodic and self._free(item) and (p := chunks.period_of(item, op.index))
        }
        branches = (term for item in walk(*(items[n] for n in periods)) for term in item.op.exprs())
        unbranched = (item for n, item in enumerate(items) if n not in periods)
        local = [item for item, _ in statements.merged(unbranched, self._free, branches)]
        reads = [item.op for item in local if isinstance(item.op, ops.Read)]
        written = [array for array, writes in arrays_in(loop) if writes]
        cut, turns = chunks.Chunker(loop), op.rotation.period

        if op.until is not None or op.step.op != "const":
            return "it has `until`" if op.until is not None else "its step is not a constant"
        if op.count is not None and any(map(may_fault, op.exprs())):
            return "it has `count`, and its bounds may fault"
        if any(overlap(read.src, array) for read in reads for array in written):
            return "it reads an element that it also writes"
        used = origins_in(*local).union(*(term.origins for term in op.exprs()))
        if not used <= place.safe.union(read.element.data for read in reads):
            return "it uses an element whose index may be out of range"
        tasks = self._local_tasks(
            [item for turn in range(turns) for item in (cut.at_pass(local, 0, turn) if turn else local)],
            place,
        )
        if isinstance(tasks, str):
            return tasks
        group = list(tasks.values())
        order = cost.best_order(group, place.layouts, self.limits.rates)[0]
        each = cost.pass_seconds(group, order, place.layouts, self.limits, self.settings.batched)
        most = int(min(chunks.MOST_PASSES, chunks.SECONDS / max(each, 1e-12)))
        # A kernel's `while` usually ends early. If it does not, a few passes are still only a few launches.
        if chunks.LEAST_PASSES * each * cost.usual_share(group) <= chunks.SECONDS:
            most = max(most, chunks.LEAST_PASSES)
        length = chunks.chunk_length(most, [*periods.values()])
        if length * turns < chunks.LEAST_PASSES:
            return "a launch could take only a few passes"

        def turn_of(counter: chunks.Number) -> Iterable[Item]:
            for n, item in enumerate(local * turns):
                (at,) = cut.at_pass([item], counter * turns + n // len(local), n // len(local))
                yield (
                    self._launch(elementwise.retargeted(tasks[n], at), order, place)
                    if n in tasks
                    else self._other(at, place)
                )

        def kernel(first: chunks.Number, stop: chunks.Number) -> list[Item]:
            return [self._region([cut.repeat(first, stop, turn_of)], group, order, place, True)]

        def after_a_branch(first: chunks.Number, stop: chunks.Number) -> list[Item]:
            safe = place.safe | (first.origins if hasattr(first, "origins") else frozenset())
            return [
                *self.body(Body(cut.at_pass(items, first)), place._replace(safe=safe)).items,
                *kernel(first + 1, stop),
            ]

        if periods:
            result = cut.between_branches(
                chunks.Period(length, next(iter(periods.values())).rest % length), after_a_branch
            )
        else:
            result = cut.whole_turns(length, kernel)
        for item in cut.rest():
            result.append(self._plain_loop(item, place) if isinstance(item.op, ops.Loop) else item)
        self.notes.in_kernel(group, loop, length * turns)
        return result


def rewrite(
    body: Body, settings: Settings, limits: Limits, surroundings: Surroundings, notes: Notes
) -> tuple[Body, list[tuple[ArrayRef, bytes]]]:
    """Return the new body, and the tables whose present contents it has compiled in."""
    rewriter = Rewriter(body, settings, limits, surroundings, notes)
    return rewriter.body(body, _Place()), list(rewriter.assumed.values())
