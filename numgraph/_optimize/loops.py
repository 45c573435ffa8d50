"""Chooses what becomes of a loop: tiles, another layout, one kernel, stretches, or plain launches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

from numgraph._config import LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.blueprint import (
    Body,
    Item,
    arrays_in,
    embedded,
    holds,
    map_operands,
    origins_in,
    walk,
)
from numgraph._graph.expr import Origin
from numgraph._kernel.code import Options
from numgraph._kernel.footprints import GUESSED_PASSES
from numgraph._optimize import carried, chunks, cost, elementwise, layout, writer
from numgraph._optimize.dependence import conflict, stay_apart
from numgraph._optimize.explain import Notes
from numgraph._optimize.in_kernel import in_kernel
from numgraph._optimize.periods import Number, Period, periodic_branches
from numgraph._optimize.place import Place
from numgraph._optimize.region import Extent, Region, outline_inner
from numgraph._optimize.rewrite import MANY_PASSES, MOST_ITEMS, Rewriter
from numgraph._optimize.stretches import Stretches, watched_by_until
from numgraph._optimize.tasks import Surroundings, Task
from numgraph._optimize.tiles.loops import Context, TiledLoop
from numgraph._optimize.tiles.stencil import NoStencil
from numgraph._plan.duration import pass_seconds
from numgraph._plan.host import may_fault
from numgraph._plan.limits import Limits
from numgraph._plan.steps import Settings

#: The fewest passes of a stretch, and of one whose arrays must be exchanged at its end.
_LEAST_STRETCH, _LEAST_ODD_STRETCH = 8, 64
#: The passes for which carried numbers are worked out at once: for one point, and for each point of a batch.
_ROWS, _BATCH_ROWS = 2**14, 2**10


def _turned_conflict(op: ops.Loop, tasks: Sequence[Task]) -> bool:
    """Whether a thread may depend on another, in the same pass or from one to the next."""
    rotation = op.rotation
    turned = (
        task._replace(launch=task.launch.map(functools.partial(rotation.after, turn)))
        for turn in range(rotation.period)
        for task in tasks
    )
    return any(conflict(a, b) for b in turned for a in tasks)


def _pruned(items: Iterable[Item]) -> list[Item]:
    """Leave out the reads that none of the items uses."""
    kept: list[Item] = []
    used: set[Origin] = set()
    for item in reversed(list(items)):
        if not isinstance(item.op, ops.Read) or item.op.element.data in used:
            kept.append(item)
            used |= origins_in(item)
    return kept[::-1]


class _Loop:
    def __init__(self, rewriter: Rewriter, item: Item, place: Place, usual: int | None = None) -> None:
        """A loop whose length is not fixed is taken to make `usual` passes."""
        op = item.op
        assert isinstance(op, ops.Loop) and op.index is not None
        self.rewriter, self.item, self.op, self.place = rewriter, item, op, place
        self.items, self.cut = item.bodies[0].items, chunks.Chunker(item)
        self.length = (usual or GUESSED_PASSES) if (length := op.length()) is None else length
        self.inner = place._replace(passes=place.passes * self.length, safe=place.safe | {op.index.data})
        self.launches = [each for each in self.items if isinstance(each.op, ops.Launch)]
        #: Why the faster ways do not serve.
        self.obstacles: list[str] = []

    def rewritten(self) -> Item:
        item, rewriter = self.item, self.rewriter
        worth = item.enabled and self.length >= (MANY_PASSES if rewriter.crowded else chunks.LEAST_PASSES)
        if worth and sum(1 for _ in itertools.islice(walk(item), MOST_ITEMS + 1)) <= MOST_ITEMS:
            ways = self._counted, self._tiled, self._transposed, self._in_kernel, self._split, self._tabled
            for way in ways:
                if (items := way()) is not None:
                    return embedded(item, items)
        self._note_obstacles()
        return self._plain(item, frozenset())

    def _note_obstacles(self) -> None:
        for each, obstacle in itertools.product(self.launches, self.obstacles):
            self.rewriter.notes.stopped(each, f"The loop at {self.item.line} {obstacle}.")

    def _plain(self, loop: Item, origins: frozenset[Origin]) -> Item:
        op = loop.op
        assert isinstance(op, ops.Loop) and op.index is not None
        rotations = (*self.inner.rotations, op.rotation) if op.cycles else self.inner.rotations
        inner = self.inner._replace(rotations=rotations, safe=self.inner.safe | origins | {op.index.data})
        body = self.rewriter.body(loop.bodies[0], inner)
        return loop._replace(op=op.map(inner.whole) if inner.moved else op, bodies=(body,))

    def _task_of(self, item: Item) -> Task | str:
        return self.rewriter.tasks.of(item, self.inner.passes)

    def _again(self, loop: Item, place: Place) -> Item:
        bare = loop._replace(after=frozenset(), without=frozenset())
        return _Loop(self.rewriter, bare, place, self.length).rewritten()

    @property
    def _can_be_cut(self) -> bool:
        """Each part works out the bounds anew, and edited edges would lose their nodes."""
        bounds = self.op.start, self.op.stop
        sound = all(term.origins <= self.place.safe and not may_fault(term) for term in bounds)
        return sound and self.op.step.op == "const" and not any(item.edited for item in self.items)

    def _counted(self) -> list[Item] | None:
        if not self._can_be_cut or not (found := carried.without_a_counter(self.item, self.rewriter.free)):
            return None
        read, loop = found
        assert isinstance(read.op, ops.Read)
        place = self.place._replace(safe=self.place.safe | {read.op.element.data})
        return [self.rewriter.other(read, place), self._again(loop, place)]

    def _tiled(self) -> list[Item] | None:
        rewriter = self.rewriter
        if self.place.moved or rewriter.settings.tile == ():
            return None
        tasks = [task for each in self.launches if isinstance(task := self._task_of(each), Task)]
        moves = any(isinstance(each.op, ops.Copy | ops.Swap) for each in self.items)
        if not tasks or not (moves or _turned_conflict(self.op, tasks)):
            return None
        context = Context(
            rewriter.settings,
            rewriter.limits,
            self._task_of,
            rewriter.free,
            self.inner.safe,
            rewriter.escaping,
            rewriter.surroundings.room,
        )
        try:
            loop = TiledLoop(self.item, self.length, context)
        except NoStencil as why:
            self.obstacles.append(f"is not tiled, because {why}")
            return None
        for task in loop.tasks:
            rewriter.assume(task)
            rewriter.notes.tiled[task.item.serial] = loop
        return loop.items(self._plain)

    def _transposed(self) -> list[Item] | None:
        rewriter, item = self.rewriter, self.item
        room = rewriter.surroundings.room
        chosen = (
            []
            if self.place.moved
            else layout.choose(item, self.length, self._task_of, rewriter.limits.rates, room)
        )
        if not chosen:
            return None
        written = [array for array, writes in arrays_in(item) if writes]

        def copy(dst: ArrayRef, src: ArrayRef) -> Item:
            task = elementwise.row_copy(Item(item.serial, ops.Copy(dst, src), item.line))
            return rewriter.launch(
                task, cost.Order((0, 1, 2), task.extent, task.launch.config.block), Place()
            )

        changed = [moved for moved in chosen if any(overlap(moved.array, array) for array in written)]
        self._note_obstacles()
        loop = self._again(item, self.place._replace(moved=tuple(chosen)))
        return [*(copy(*moved.rows()[::-1]) for moved in chosen), loop, *(copy(*m.rows()) for m in changed)]

    def _in_kernel(self) -> list[Item] | None:
        if isinstance(found := in_kernel(self.rewriter, self.item, self.inner, self._plain), str):
            self.obstacles.append(f"stays outside the kernel, because {found}")
            return None
        return found

    def _part(self, items: Sequence[Item], first: Number, turns: Number, place: Place, usual: int) -> Item:
        """Rewrite a loop of these items, which may be fewer than the body has, for a part of the passes."""
        loop = self.cut.part(items, first, turns * self.op.rotation.period)
        loop = self.cut.pausable(loop, lambda n: first + n, pass_seconds(items, self.rewriter.limits))
        origins = chunks.as_term(first).origins | chunks.as_term(turns).origins
        passes = place.passes * max(self.length // usual, 1)
        return _Loop(
            self.rewriter, loop, place._replace(passes=passes, safe=place.safe | origins), usual
        ).rewritten()

    def _split(self) -> list[Item] | None:
        """Leave periodic branches, and statements whose last result alone counts, out of most passes."""
        rewriter, period = self.rewriter, self.op.rotation.period
        if not self._can_be_cut:
            return None
        branches, between = periodic_branches(self.item, rewriter.free, self.inner.safe)
        skipped = branches | carried.unread_statements(self.item, rewriter.free, self.inner.safe)
        watched, usual = (
            watched_by_until(self.item, branches),
            min(self.length, between.length if between else self.length),
        )
        odd = between is not None and between.length % period
        if not skipped or watched is None or usual < (_LEAST_ODD_STRETCH if odd else _LEAST_STRETCH):
            return None
        work = _pruned(item for item in self.items if id(item) not in skipped)
        watched = [rewriter.other(read, self.place) for read in watched]

        def fast(first: Number, turns: Number) -> list[Item]:
            return [self._part(work, first, turns, self.place, usual)] if work else []

        return Stretches(self.cut, between, watched, 1, fast, self._plain).items()

    def _tabled(self) -> list[Item] | None:
        """Work out carried numbers ahead of the passes that use them."""
        rewriter, cut, period = self.rewriter, self.cut, self.op.rotation.period
        if (
            self.op.until is not None
            or self.length < _LEAST_STRETCH
            or not self._can_be_cut
            or not self.launches
        ):
            return None
        recurrence = carried.Recurrence(self.item, rewriter.free, self.inner.safe)
        if not recurrence.statements or cut.step != 1:
            return None
        rows = min(_BATCH_ROWS if rewriter.settings.batched else _ROWS, self.op.length() or _ROWS)
        rows += -rows % period

        def fast(first: Number, turns: Number) -> list[Item]:
            assert self.op.index is not None
            filling, work, tables = recurrence.split(rows, self.op.index - chunks.as_term(cut.start + first))
            ahead = cut.repeat(0, turns * period, lambda n: cut.at_pass(filling, first + n))
            ahead = map_operands(Body((ahead,)), self.place.view).items[0]
            region = Region(
                "carried_numbers",
                outline_inner([ahead], rewriter.settings),
                Extent.THREAD,
                LaunchConfig(1, 1),
                Options(),
                disjoint=stay_apart(arrays_in(ahead), self.place.rotations),
            )
            place = self.place._replace(tables=self.place.tables.union(table.storage for table in tables))
            loop = self._part(_pruned(work), first, turns, place, rows)
            rewound = recurrence.rewound(cut, first, tables) if holds(loop, ops.Pausable) else ()
            launch = Item(self.item.serial, writer.write(region), self.item.line)
            return [launch, loop, *(rewriter.other(item, place) for item in rewound)]

        for each in self.launches:
            rewriter.notes.did(
                each, f"The numbers that its loop carries are worked out {rows:,} passes ahead."
            )
        one = isinstance(cut.passes, int) and cut.passes <= rows
        return Stretches(cut, None if one else Period(rows, cut.start - 1), [], 0, fast, self._plain).items()


def rewrite(
    body: Body, settings: Settings, limits: Limits, surroundings: Surroundings, notes: Notes
) -> tuple[Body, list[tuple[ArrayRef, bytes]]]:
    """Return the new body, and the tables whose present contents it has compiled in."""
    rewriter = Rewriter(body, settings, limits, surroundings, notes, lambda *given: _Loop(*given).rewritten())
    return rewriter.body(body, Place()), list(rewriter.assumed.values())
