"""The pass that runs a loop inside one kernel, where no thread depends on another in any pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from numgraph._graph import ops
from numgraph._graph.arrays import overlap
from numgraph._graph.blueprint import Body, Item, arrays_in, origins_in
from numgraph._graph.expr import Term
from numgraph._optimize import chunks, cost, elementwise, fusion, statements
from numgraph._optimize.dependence import conflict
from numgraph._optimize.periods import Number, Period, periodic_branches
from numgraph._optimize.place import Place
from numgraph._optimize.rewrite import Rewriter
from numgraph._optimize.stretches import Plain
from numgraph._optimize.tasks import Task, why_alone
from numgraph._plan.host import may_fault


def _local_tasks(rewriter: Rewriter, items: Sequence[Item], place: Place) -> Mapping[int, Task] | str:
    """Return a task for each item, by position, if no thread depends on another in any pass."""
    group: dict[int, Task] = {}
    # Fills and copies take their shape from the kernels, so those come first.
    for n, item in sorted(enumerate(items), key=lambda pair: not isinstance(pair[1].op, ops.Launch)):
        if isinstance(item.op, ops.Read):
            continue
        found: Task | str | None = None
        if isinstance(item.op, ops.Launch):
            found = rewriter.tasks.of(item, place.passes)
        elif group and isinstance(item.op, fusion.MOVES):
            found = fusion.beside(item, [*group.values()], False, place.usable)
        if not isinstance(found, Task) or not rewriter.free(item):
            return why_alone(item, found)
        if problem := conflict(found, found) or fusion.obstacle([*group.values()], found):
            return problem
        group[n] = found
    return group or "it has no kernel"


def _obstacle(loop: Item, local: Sequence[Item], place: Place) -> str:
    op = loop.op
    assert isinstance(op, ops.Loop)
    reads = [item.op for item in local if isinstance(item.op, ops.Read)]
    written = [array for array, writes in arrays_in(loop) if writes]
    if op.until is not None or op.step.op != "const":
        return "it has `until`" if op.until is not None else "its step is not a constant"
    if op.count is not None and any(map(may_fault, op.exprs())):
        return "it has `count`, and its bounds may fault"
    if any(overlap(read.src, array) for read in reads for array in written):
        return "it reads an element that it also writes"
    if inner := next((item for item in local if item.bodies), None):
        return why_alone(inner, None)
    used = origins_in(*local).union(*(term.origins for term in op.exprs()))
    known = place.safe.union(read.element.data for read in reads)
    return "" if used <= known else "it uses an element whose index may be out of range"


def in_kernel(rewriter: Rewriter, loop: Item, place: Place, plain: Plain) -> list[Item] | str:
    """Return items that run a loop inside a kernel, or why there are none."""
    op, items, limits = loop.op, loop.bodies[0].items, rewriter.limits
    assert isinstance(op, ops.Loop)
    branches, between = (set(), None) if op.cycles else periodic_branches(loop, rewriter.free, place.safe)
    escaping = origins_in(*(item for item in items if id(item) in branches)) | rewriter.escaping
    unbranched = (item for item in items if id(item) not in branches)
    local = [item for item, _ in statements.merged(unbranched, rewriter.free, escaping)]
    if problem := _obstacle(loop, local, place):
        return problem
    cut, turns = chunks.Chunker(loop), op.rotation.period
    turn = [item for n in range(turns) for item in (cut.at_pass(local, 0, n) if n else local)]
    if isinstance(tasks := _local_tasks(rewriter, turn, place), str):
        return tasks
    group = list(tasks.values())
    order = cost.best_order(group, place.layouts, limits.rates)[0]
    each = cost.pass_seconds(group, order, place.layouts, limits, rewriter.settings.batched)
    most = int(min(chunks.MOST_PASSES, chunks.SECONDS / max(each, 1e-12)))
    # A kernel's `while` usually ends early. If it does not, a few passes are still only a few launches.
    if chunks.LEAST_PASSES * each * cost.usual_share(group) <= chunks.SECONDS:
        most = max(most, chunks.LEAST_PASSES)
    length = chunks.chunk_length(most, between)
    if length * turns < chunks.LEAST_PASSES:
        return "a launch could take only a few passes"

    def turn_of(counter: Number) -> Iterable[Item]:
        for n, item in enumerate(local * turns):
            (at,) = cut.at_pass([item], counter * turns + n // len(local), n // len(local))
            if n in tasks:
                yield rewriter.launch(elementwise.retargeted(tasks[n], at), order, place)
            else:
                yield rewriter.other(at, place)

    def kernel(first: Number, count: Number) -> list[Item]:
        turning = cut.repeat(0, count, lambda n: turn_of(first + n))
        return [rewriter.region([turning], group, order, place, True)]

    def after_a_branch(first: Number, stop: Number) -> list[Item]:
        around = place._replace(safe=place.safe | chunks.as_term(first).origins)
        return [
            *rewriter.body(Body(cut.at_pass(items, first)), around).items,
            *kernel(first + 1, stop - first - 1),
        ]

    def last_passes(first: Number) -> list[Item]:
        return [plain(cut.part(items, first, left), chunks.as_term(first).origins)]

    if between is not None:
        result = cut.between_branches(Period(length, between.rest % length), after_a_branch)
    else:
        result = cut.whole_turns(length, kernel)
    left = cut.passes % turns
    if turns > 1 and (isinstance(left, Term) or left):
        result = cut.going_on(result, cut.passes - left, left, last_passes)
    rewriter.notes.in_kernel(group, loop, length * turns)
    return [*result, *cut.counted(cut.passes)]
