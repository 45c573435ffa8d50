"""The pass that tiles a time loop. Its last passes, and those that take a periodic branch, stay launches."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from numgraph._graph import ops
from numgraph._graph.arrays import overlap
from numgraph._graph.blueprint import Body, Item, arrays_in, origins_in
from numgraph._graph.expr import Origin, Term
from numgraph._optimize import chunks, cost, elementwise, statements
from numgraph._optimize.chunks import Chunker, as_term, least
from numgraph._optimize.periods import Number, periodic_branches
from numgraph._optimize.statements import Statement
from numgraph._optimize.stretches import Plain, Stretches, watched_by_until
from numgraph._optimize.tasks import Task, why_alone
from numgraph._optimize.tiles.cost import fastest, ranked, tiling_with, untiled_seconds
from numgraph._optimize.tiles.elements import element_task
from numgraph._optimize.tiles.kernel import TiledKernel
from numgraph._optimize.tiles.shapes import Load, Tiling, load_of
from numgraph._optimize.tiles.stencil import NoStencil, Stencil
from numgraph._plan.duration import most_seconds
from numgraph._plan.host import may_fault
from numgraph._plan.limits import Limits
from numgraph._plan.steps import Settings

#: These bound the time to compile, and the kernel's parameters.
_MOST_STAGES, _MOST_SLOTS = 48, 400
#: So many tilings are worth a tuner's time.
_ALTERNATIVES = 12


class Context(NamedTuple):
    settings: Settings
    limits: Limits
    #: Returns the task of a launch, or why it has none.
    task_of: Callable[[Item], Task | str]
    #: Whether a node may lose its own place in the graph.
    free: Callable[[Item], bool]
    #: The indices and elements from around the loop whose values cannot fault.
    safe: frozenset[Origin]
    #: The elements that are used outside the body that reads them.
    escaping: Collection[Origin]
    #: Returns how many bytes of working memory may be added.
    room: Callable[[], int]


def _tasks(items: Iterable[Item], context: Context) -> Iterator[Task]:
    for item in items:
        op = item.op
        make = element_task if isinstance(op, Statement) else elementwise.by_element
        found = context.task_of(item) if isinstance(op, ops.Launch) else make(item)
        if not isinstance(found, Task) or not context.free(item):
            raise NoStencil(why_alone(item, found))
        yield found


def _retargeted(task: Task, item: Item) -> Task:
    return (isinstance(item.op, Statement) and element_task(item)) or elementwise.retargeted(task, item)


def _choose(load: Load, settings: Settings, limits: Limits) -> tuple[Tiling, float]:
    """Return the tiling, and the time of a turn on a GPU. The CPU tiles where a GPU would."""
    gpu, points, on_chip = dataclasses.replace(limits, warp=32), settings.points, settings.on_chip
    given = settings.tile and tiling_with(load, settings.tile, limits, points[1])
    if given and (given.whole or not on_chip):
        return given, 0
    if (best := fastest(load, gpu, points, on_chip)) is None:
        raise NoStencil("no cluster can hold its arrays" if on_chip else "tiles would not be faster")
    return (limits.warp == 1 and fastest(load, limits, points, on_chip)) or best, best.seconds


class TiledLoop:
    """It raises `NoStencil`. A visit to the loop is taken to make `length` passes."""

    def __init__(self, loop: Item, length: int, context: Context) -> None:
        op, items = loop.op, loop.bodies[0].items
        assert isinstance(op, ops.Loop) and op.index is not None
        self.loop, self.op, self.context, self.cut = loop, op, context, Chunker(loop)
        if op.step.op != "const":
            raise NoStencil("its step is not a constant")
        if op.count is not None and any(map(may_fault, op.exprs())):
            raise NoStencil("it has `count`, and its bounds may fault")
        periods, self.between = periodic_branches(loop, context.free, context.safe)
        merged = (item for item, _ in statements.merged(items, context.free, context.escaping))
        work = [item for item in merged if id(item) not in periods and not isinstance(item.op, ops.Read)]
        self.tasks = list(_tasks(work, context))
        reads = self._reads(work, periods)
        period, users = op.rotation.period, [task for task in self.tasks if task.code.original]
        if not users:
            raise NoStencil("it has no kernel")
        computing = [task for task in self.tasks if task.code.original or isinstance(task.item.op, Statement)]
        if len({task.code.options.fastmath for task in computing}) > 1:
            raise NoStencil("only some of its work uses fastmath")
        if (
            period * len(work) > _MOST_STAGES
            or period * sum(len(t.source.slots) for t in self.tasks) > _MOST_SLOTS
        ):
            raise NoStencil("one kernel would grow too long")

        self.counter = self.cut.counter()
        # The index is a run of whole passes from wherever a launch begins.
        passes = [self.cut.at_pass([*reads, *work], self.counter + n, n) for n in range(period)]
        self.reads = [each[: len(reads)] for each in passes]
        self.stencil = Stencil(
            [[*map(_retargeted, self.tasks, each[len(reads) :])] for each in passes],
            context.settings.checked,
        )
        if not any(self.stencil.reach):
            raise NoStencil("no cell reads another")
        # The last passes write again what tiles do not store, and must be through before a branch looks.
        before = itertools.takewhile(lambda item: item.serial != work[-1].serial, items)
        early = bool(periods) and any(id(item) in periods or isinstance(item.op, ops.Read) for item in before)
        self.trailing = max(self.stencil.revival + early, bool(periods))
        turns = (min(length, self.between.length if self.between else length) - self.trailing) // period
        if turns * period < chunks.LEAST_PASSES:
            raise NoStencil("a launch could take only a few passes")
        self.load = load_of(self.stencil, turns)
        self.tiling, seconds = _choose(self.load, context.settings, context.limits)
        plain = untiled_seconds(self.load, context.limits, context.settings.points[1])
        #: The estimated time of a pass on a GPU, with those that stay launches.
        self.seconds = (seconds * turns + plain * self.trailing / period) / (turns * period + self.trailing)
        limits = context.limits
        #: An upper estimate on this device. The model of tiles is of a GPU, and seldom five times too low.
        self._most_seconds = (
            5 * self.seconds
            if seconds and limits.warp > 1
            else most_seconds((i for i in items if id(i) not in periods), limits)
        )
        twins = sum(
            self.stencil.arrays[n].span[1] - self.stencil.arrays[n].span[0] for n in self.stencil.changing
        )
        if not self.tiling.whole and twins > context.room():
            raise NoStencil("there is no room for a second copy of its arrays")

    def _reads(self, work: Sequence[Item], branches: Collection[int]) -> list[Item]:
        """Return the elements that the tiles read. Check those, and the ones in `until`."""
        op, items = self.op, self.loop.bodies[0].items
        written = [*(array for array, writes in arrays_in(*work) if writes), *op.rotating]
        reads = {item.op.element.data: item for item in items if isinstance(item.op, ops.Read)}
        used = origins_in(*work)
        for origin, item in reversed(reads.items()):
            used |= origins_in(item) if origin in used else set()
        for item in (reads[origin] for origin in reads.keys() & used):
            if any(overlap(source, array) for source, _ in item.op.arrays() for array in written):
                raise NoStencil(f"the element that is read at {item.line} may change in every pass")
        bounds = (origin for term in (op.start, op.stop) for origin in term.origins)
        if not used.union(bounds) <= self.context.safe.union(reads):
            raise NoStencil("it uses an element whose index may be out of range")
        if (watched := watched_by_until(self.loop, branches)) is None:
            raise NoStencil("its `until` may end it after any pass")
        self.watched = watched
        return [item for origin, item in reads.items() if origin in used]

    @property
    def alternatives(self) -> list[Tiling]:
        """Other tilings that may be as fast: the best of each patch, and this block with other depths."""
        limits, points, shape = self.context.limits, self.context.settings.points[1], self.tiling.shape
        best = ranked(self.load, limits, points)
        kinds = {
            (t.shape.cells, t.shape.cluster, t.whole, t.tile.streams): t
            for t in reversed(best[: 10 * _ALTERNATIVES])
        }
        depths = {shape.depth + n * -(-shape.depth // 4) for n in (-1, 1)} if not self.tiling.whole else ()
        near = [tiling_with(self.load, shape._replace(depth=n), limits, points) for n in sorted(depths)]
        found = {
            t.shape: t
            for t in (*best[:4], *filter(None, near), *sorted(kinds.values(), key=lambda t: t.seconds))
        }
        return [tiling for tiling in found.values() if tiling.shape != shape][:_ALTERNATIVES]

    @property
    def depth(self) -> int:
        """The most turns in a launch."""
        if not self.tiling.whole:
            return self.tiling.shape.depth
        limits, batched = self.context.limits, self.context.settings.batched
        points = cost.most_points(math.prod(self.stencil.size), limits) if batched else 1
        slowest = tiling_with(self.load._replace(turns=chunks.MOST_PASSES), self.tiling.shape, limits, points)
        assert slowest is not None
        return max(1, min(int(chunks.SECONDS / slowest.seconds), chunks.MOST_PASSES))

    def items(self, plain: Plain) -> list[Item]:
        """Return what stands for the loop."""
        self._kernel = TiledKernel(self.stencil, self.tiling, self.reads, self.counter, self.context.settings)
        # A block that streams has its depth compiled in.
        multiple = 2 * self.depth if self.tiling.shape.planes else 1
        return Stretches(
            self.cut, self.between, self.watched, self.trailing, self._turns, plain, multiple
        ).items()

    def _turns(self, first: Number, turns: Number) -> list[Item]:
        """Take so many turns from the pass `first`. Launches with halos come in pairs, there and back."""
        period, cut, whole = self.stencil.period, self.cut, self.tiling.whole
        each = self.depth * (1 if whole else 2)
        full, left = turns // each, turns % each

        def launches(start: Number, count: Number) -> Iterator[Item]:
            there = count if whole else count // 2
            yield self._kernel.launch(as_term(start), as_term(there))
            if not whole:
                yield self._kernel.launch(as_term(start + there * period), as_term(count - there), True)

        def last(start: Number) -> Iterable[Item]:
            if not isinstance(left, Term):
                return launches(start, left)
            body = Body(tuple(launches(start, left)), 1)
            return [Item(self.loop.serial, ops.Branch(least(left, 1)), self.loop.line, bodies=(body,))]

        items = []
        if isinstance(full, Term) or full:
            kind = ops.LongChunks if whole else ops.Loop
            loop = cut.repeat(0, full, lambda n: launches(first + n * (each * period), each), kind)
            slowest = None if whole else each * period * self._most_seconds
            items.append(cut.pausable(loop, lambda n: first + n * (each * period), slowest))
        if self.tiling.shape.planes or not (isinstance(left, Term) or left):
            return items
        return cut.going_on(items, first + full * (each * period), left * period, last)
