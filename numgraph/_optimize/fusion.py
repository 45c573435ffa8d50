"""Chooses the neighbouring nodes to fuse: those whose threads depend only on their own work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from numgraph._graph import ops
from numgraph._graph.blueprint import Item
from numgraph._optimize import cost, elementwise
from numgraph._optimize.dependence import conflict, shared_slots
from numgraph._optimize.statements import Statement
from numgraph._optimize.tasks import Task, extent_of
from numgraph._plan.limits import Rates

#: These bound the time to compile a kernel, and its parameters.
_MOST_TASKS, _MOST_OPERATIONS, _MOST_SLOTS = 12, 8000, 200
#: The ops that can become tasks beside a kernel.
MOVES = (ops.Fill, ops.Copy, Statement)


def obstacle(group: Sequence[Task], task: Task, before: bool = False) -> str:
    """Say why a task cannot be in one kernel with a group. It comes after the group, or else `before` it."""
    tasks = [*group, task]
    if len({each.code.options.fastmath for each in tasks if each.code.original}) > 1:
        return "only one of them uses fastmath"
    size = sum(sum(each.source.operations.values()) for each in tasks)
    if (
        len(tasks) > _MOST_TASKS
        or size > _MOST_OPERATIONS
        or sum(len(t.source.slots) for t in tasks) > _MOST_SLOTS
    ):
        return "one kernel would grow too long"
    if not cost.can_cover(tasks):
        return "their launches have very different shapes"
    return next(
        filter(None, (conflict(task, each) if before else conflict(each, task) for each in group)), ""
    )


def _pays(group: Sequence[Task], task: Task, layouts: cost.Layouts, rates: Rates) -> bool:
    """Independent work already runs beside its neighbour, but a statement is not worth a launch."""
    if not (isinstance(task.item.op, Statement) or any(any(shared_slots(each, task)) for each in group)):
        return False
    apart = sum(cost.best_order(tasks, layouts, rates)[1] for tasks in (group, [task]))
    return cost.best_order([*group, task], layouts, rates)[1] < apart


def beside(item: Item, group: Sequence[Task], before: bool, usable: Callable[[Task], bool]) -> Task | None:
    """Return a fill or a copy as a task that can join a group, if there is a way."""
    ways = elementwise.tasks_beside(item, extent_of(group))
    return next((task for task in ways if usable(task) and not obstacle(group, task, before)), None)


def groups(
    entries: Iterable[Task | Item],
    joins: Callable[[Item], bool],
    usable: Callable[[Task], bool],
    layouts: cost.Layouts,
    rates: Rates,
    stopped: Callable[[Task, Task, str], None],
) -> Iterator[list[Task] | Item]:
    """Yield the entries in order, with the tasks in groups. `joins` says which nodes may share a kernel.

    `stopped` hears of each kernel that could not join the one before it.
    """
    group: list[Task] = []
    waiting: list[Item] = []

    def joining(item: Item, before: bool) -> Task | None:
        task = beside(item, group, before, usable)
        return task if task and _pays(group, task, layouts, rates) else None

    for entry in entries:
        if isinstance(entry, Task) and group and joins(entry.item):
            problem = obstacle(group, entry)
            if not problem and _pays(group, entry, layouts, rates):
                group.append(entry)
                continue
            last = next(task for task in reversed(group) if task.code.original)
            stopped(last, entry, problem or "one kernel would not be faster")
        moves = isinstance(entry, Item) and isinstance(entry.op, MOVES) and joins(entry)
        if moves and group and isinstance(entry, Item) and (task := joining(entry, False)):
            group.append(task)
            continue
        yield from [group] * bool(group)
        group = []
        if isinstance(entry, Task) and joins(entry.item):
            group = [entry]
            while waiting and (task := joining(waiting[-1], True)):
                group.insert(0, task)
                waiting.pop()
        if isinstance(entry, Item) and moves:
            waiting.append(entry)
            continue
        yield from waiting
        waiting = []
        if not group:
            yield [entry] if isinstance(entry, Task) else entry
    yield from waiting
    yield from [group] * bool(group)
