"""Turns a blueprint into a program."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from numgraph._errors import refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind, overlap
from numgraph._graph.blueprint import Body, Item, arrays_in, escaping, holds, origins_in, sorted_items, walk
from numgraph._graph.expr import BOOL, Origin, Term, constant, substituted
from numgraph._graph.rotation import Rotation
from numgraph._graph.spans import SpanIndex
from numgraph._plan import compute, memory
from numgraph._plan.binding import bind
from numgraph._plan.callbacks import Callbacks
from numgraph._plan.elements import steady_reads
from numgraph._plan.emitter import TRUE, Emitter, checked, load
from numgraph._plan.host import may_fault
from numgraph._plan.loops import LoopPlan
from numgraph._plan.steps import Plain, Program, Settings

#: Ops whose steps a device can switch off and on again without a new executable.
_SWITCHABLE = (ops.Launch, ops.Fill, ops.Copy, ops.Swap)
AnyOp = TypeVar("AnyOp", bound=ops.Op)


def plan(
    body: Body, settings: Settings, rename: ops.Rename = lambda array: array, whole: bool = True
) -> Program:
    """Plan `body`, with each of its arrays placed by `rename`. It may be a part that allocates nothing."""
    planner = Planner(body, settings, rename, whole)
    planner.body(body)
    for storage in list(planner.live):
        planner.free(storage)
    program = bind(planner.out.block, settings, planner.written.keys())
    program.ring = planner.callbacks.ring
    return program


class Planner:
    def __init__(self, body: Body, settings: Settings, rename: ops.Rename, whole: bool) -> None:
        self._rename, self._whole = rename, whole
        self._turn: tuple[tuple[Rotation, int], ...] = ()
        self._repeated: dict[Any, Any] = {}
        self.written: dict[Any, dict[Any, ArrayRef]] = defaultdict(dict)
        for array in (rename(array) for array, written in arrays_in(*body.items) if written):
            self.written[array.storage.space][array.key] = array
        self._writes: SpanIndex[ArrayRef] = SpanIndex()
        for array in (array for arrays in self.written.values() for array in arrays.values()):
            self._writes.add(array, array)
        self._unseen_writes = any(item.op.barrier and not item.op.top_level for item in walk(*body.items))
        self._used = origins_in(*body.items)
        self.out = Emitter(settings, set(self.written), not any(item.without for item in walk(*body.items)))
        #: What each loop index and element stands for, at this point of the plan.
        self.values: dict[Origin, Term] = {}
        self.live: dict[Storage, None] = {}
        self.callbacks = Callbacks(self.out, body)
        self._escaping = escaping(body) if self._used else set()
        reads = (item.op for item in reversed([*walk(*body.items)]) if isinstance(item.op, ops.Read))
        for read in (read for read in reads if read.element.data in self._escaping):
            self._escaping.update(origin for term in read.exprs() for origin in term.origins)
        #: By the id of each body, which `body` keeps alive.
        self._steady: dict[int, set[int]] = {}

    @contextmanager
    def turned(self, rotation: Rotation, passes: int) -> Iterator[None]:
        """Place arrays where they stand after `passes` of a loop."""
        outer, turn = self._rename, self._turn
        self._rename = lambda array: outer(rotation.after(passes, array))
        self._turn = (*turn, (rotation, passes % rotation.period))
        yield
        self._rename, self._turn = outer, turn

    def place(self, array: ArrayRef) -> ArrayRef:
        array = self._rename(array)
        # The planner of the whole graph sees the arrays of a part that is planned by itself.
        if array.storage.kind == StorageKind.ALLOCATED and array.storage not in self.live and self._whole:
            raise refusal(f"{array} is used outside its lifetime", self.out.item.line)
        if not array.picks:
            return array
        return array.replace(
            picks=tuple(pick._replace(position=self.lower(pick.position)) for pick in array.picks)
        )

    def lower(self, expr: Term) -> Term:
        """Replace indices and elements by loads from the device's memory."""
        return substituted(expr, self.values)

    def _placed(self, op: AnyOp) -> AnyOp:
        """Place and lower an op. Passes of a loop in which it is the same get the same object."""
        if not self._turn or any(expr.origins for expr in op.exprs()):
            return op.map(self.place, self.lower)
        if (op, self._turn) not in self._repeated:
            self._repeated[op, self._turn] = op.map(self.place)
        return self._repeated[op, self._turn]

    def body(self, body: Body) -> None:
        out, block, outer = self.out, self.out.block, self.out.item
        inherited = block.follow, block.ignore
        steps: dict[int, list[int]] = {}
        if id(body) not in self._steady:
            self._steady[id(body)] = steady_reads(body, self._escaping)
        followed = {serial for item in body.items for serial in item.after}
        callers: set[int] = set()
        for item in sorted_items(body):
            removed = item.without
            if not block.sparing and holds(item, ops.HostCall):
                # Calls of the host share one ring and one count, so they keep their order.
                removed -= callers
                callers.add(item.serial)
            block.follow = inherited[0].union(*(steps.get(serial, ()) for serial in item.after))
            block.ignore = inherited[1].union(*(steps.get(serial, ()) for serial in removed))
            out.item, first = item, len(out.added)
            if item.enabled or isinstance(item.op, _SWITCHABLE):
                self._item(item, id(item) in self._steady[id(body)])
            if item.serial in followed and len(out.added) == first:
                out.add(Plain(ops.Join()))
            steps[item.serial] = out.added[first:]
        out.item, (block.follow, block.ignore) = outer, inherited

    def _item(self, item: Item, steady: bool) -> None:
        out, op = self.out, item.op
        match op:
            case ops.Read():
                self._read(op, steady)
            case ops.Loop():
                LoopPlan(self, item).emit()
            case ops.Branch():
                self._branch(item, self.lower(op.selector))
            case ops.Embed():
                self.body(op.child.body)
            case ops.Allocate():
                if op.array.storage in self.live:
                    self.free(op.array.storage)
                self.live[op.array.storage] = None
                out.add_op(Plain(op), op)
            case ops.Free():
                self.free(self.place(op.array).storage)
            case ops.Message():
                self.callbacks.post(op, self._placed(op))
            case ops.Callback():
                self.callbacks.drain()
                self.callbacks.call(op, self._placed(op))
            case _:
                self._simple(self._placed(op))

    def _simple(self, op: ops.Op) -> None:
        out = self.out
        match op:
            case ops.Launch(code=None) | ops.Capture() | ops.Library():
                self._opaque(op)
            case ops.Launch():
                memory.launch(out, op)
            case ops.Keep(value=Term() as value):
                out.assign(op.dst, value, quiet=True)
            case ops.Fill():
                memory.fill(out, op.dst, op.value)
            case ops.Copy():
                memory.copy(out, op.dst, op.src)
            case ops.Swap():
                memory.swap(out, op.a, op.b)
            case ops.Reduce():
                compute.reduce(out, op)
            case ops.Compute():
                compute.compute(out, op)
            case ops.Require():
                out.assign(out.scratch((), BOOL, "holds"), Term("require", (op.condition,), BOOL))
            case ops.Publish():
                out.assign(op.dst, TRUE, last=True, publish=True)
            case ops.Record():
                self.callbacks.drain()
                out.add_op(Plain(op), op)
            case _:
                out.add_op(Plain(op), op)

    def _opaque(self, op: ops.Op) -> None:
        """Plan work that has no generated entry to test a guard: in a conditional step if it needs one."""
        out = self.out

        def emit() -> None:
            if isinstance(op, ops.Launch):
                out.call(op, specialize=False)
            else:
                out.add_op(Plain(op), op)

        risky = [expr for expr in op.exprs() if may_fault(expr)]
        if out.guard is None and not risky:
            emit()
        else:
            out.conditional(out.test(checked(TRUE, others=risky)), emit)

    def free(self, storage: Storage) -> None:
        del self.live[storage]
        op = ops.Free(storage.whole)
        self.out.add_op(Plain(op), op)

    def _may_change(self, array: ArrayRef) -> bool:
        return self._unseen_writes or any(overlap(array, other) for other in self._writes.near(array))

    def _read(self, op: ops.Read, steady: bool) -> None:
        origin = op.element.data
        if origin not in self._used:
            return
        src = self.place(op.src)
        value = load(src)
        if not steady and self._may_change(src):
            # The node that uses the element checks its index again, so that it is the one that is skipped.
            slot = self.out.scratch((), src.dtype, "element")
            self.out.assign(slot, value, quiet=True)
            value = checked(load(slot), src.picks)
        self.values[origin] = Term("index", (value,), value.dtype, True) if op.element.weak else value

    def _branch(self, item: Item, selector: Term) -> None:
        matches = {
            body.case: selector == constant(np.int64(body.case))
            for body in item.bodies
            if body.case is not None
        }
        others = [~match for match in matches.values()] or [checked(TRUE, others=[selector])]
        while len(others) > 1:
            others = [functools.reduce(np.logical_and, others[n : n + 2]) for n in range(0, len(others), 2)]
        # Every test comes before any body, which may change what the selector reads.
        tests = [
            self.out.test(others[0] if body.case is None else matches[body.case]) for body in item.bodies
        ]
        for test, body in zip(tests, item.bodies):
            self.out.conditional(test, functools.partial(self.body, body))
