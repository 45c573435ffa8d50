"""Puts steps into the block that is being planned."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from numgraph._errors import Line
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Pick, StorageKind, new_array
from numgraph._graph.blueprint import Item
from numgraph._graph.expr import BOOL, INT, Term, constant
from numgraph._graph.order import Access, accesses
from numgraph._kernel.faults import Site
from numgraph._plan.steps import (
    Assignment,
    Block,
    Call,
    Conditional,
    Control,
    Plain,
    Predicate,
    Settings,
    Step,
    loads_in,
    touched_by,
)

TRUE = constant(np.True_)


def load(array: ArrayRef) -> Term:
    return Term("load", tuple(pick.position for pick in array.picks), array.dtype, data=array)


def checked(value: Term, picks: Iterable[Pick] = (), others: Iterable[Term] = ()) -> Term:
    """Return `value`, made to fault if an index of `picks` is out of range or one of `others` faults."""
    checks = (*(Term("bounds", (pick.position,), INT, data=pick.size) for pick in picks), *others)
    return Term("checked", (value, *checks), value.dtype) if checks else value


class Test(NamedTuple):
    """A condition that has been evaluated, and can open a conditional step."""

    flag: ArrayRef
    predicate: Predicate


class Emitter:
    def __init__(self, settings: Settings, varying: set[Any], sparing: bool) -> None:
        self.settings = settings
        self.block = Block(sparing)
        #: A flag that must be set for steps to act. It masks the ended points of a batch.
        self.guard: Term | None = None
        #: The memory whose contents may differ between the points of a batch.
        self.varying = varying
        self.item = Item(-1, ops.Join(), Line("", 0))
        #: The positions of the steps that have been added to this block, in order.
        self.added: list[int] = []
        self._scratch: dict[Any, ArrayRef] = {}
        self._touched: dict[Any, set[Access]] = {}

    def scratch(
        self, shape: tuple[int, ...], dtype: np.dtype, purpose: Any = None, padded: bool = False
    ) -> ArrayRef:
        """Return working memory. All passes of a loop share what one node asks for with one `purpose`."""
        key = self.item.serial, shape, dtype, purpose
        if purpose is None or key not in self._scratch:
            self._scratch[key] = new_array(StorageKind.SCRATCH, shape, dtype, padded=padded)
        return self._scratch[key]

    def add(self, step: Step, touched: Iterable[Access] = (), barrier: bool = False) -> None:
        # A control step may come to hold other nodes' work. That of a disabled node sets only scratch.
        step.serial, step.enabled = self.item.serial, self.item.enabled or isinstance(step, Control)
        self.added.append(self.block.add(step, touched, barrier))

    def add_op(self, step: Step, op: ops.Op) -> None:
        self.block.has_barrier |= op.barrier
        key = op, self.guard is not None and self.guard.key
        if key not in self._touched:
            self._touched[key] = touched_by(op, self.guard)
        self.add(step, self._touched[key], op.barrier)

    def call(self, launch: ops.Launch, specialize: bool) -> None:
        specialize |= self.settings.in_one_kernel
        self.add_op(Call(launch, self.guard, specialize, self.item.line), launch)

    def varies(self, value: Term) -> bool:
        """Whether the points of a batch may disagree on `value`, or on whether it is computed at all."""
        swept = self.settings.swept
        if swept is None:
            return False
        loaded = any(array.storage in self.varying for array in loads_in(value))
        return self.guard is not None or loaded or not swept.isdisjoint(value.params)

    def assign(
        self,
        target: ArrayRef,
        value: Term,
        *,
        flag: bool = False,
        predicate: Predicate | None = None,
        quiet: bool = False,
        last: bool = False,
        publish: bool = False,
    ) -> None:
        """Set one element. If `quiet`, it reports no fault. The `last` of a body follows all the rest."""
        if self.varies(value):
            self.varying.add(target.storage)
        op = self.item.op
        what = op.message if value.op == "require" and isinstance(op, ops.Require) else None
        what = f"an expression of a {op.kind} node" if what is None else what
        site = Site(what, self.item.line) if self.item.enabled and not quiet else None
        reads = loads_in(value, self.guard, *(pick.position for pick in target.picks))
        touched = accesses([(target, True), *((array, False) for array in reads)])
        assignment = Assignment(target, value, self.guard, site, flag, predicate, publish)
        self.add(Control([assignment]), touched, last)

    def test(self, condition: Term) -> Test:
        result = Test(self.scratch((), BOOL), Predicate())
        self.assign(result.flag, condition, flag=True, predicate=result.predicate)
        return result

    @contextmanager
    def guarded(self, guard: Term | None) -> Iterator[None]:
        before, self.guard = self.guard, guard
        yield
        self.guard = before

    @contextmanager
    def if_in_range(self, *arrays: ArrayRef) -> Iterator[None]:
        """Skip all the steps of a node if one of its indices is out of range."""
        picks = [pick for array in arrays for pick in array.picks]
        if not picks:
            yield
            return
        ready = self.scratch((), BOOL)
        self.assign(ready, checked(TRUE, picks), flag=True)
        with self.guarded(load(ready)):
            yield

    def conditional(self, test: Test, emit: Callable[[], object], repeats: bool = False) -> None:
        """Add a step that runs what `emit` adds, if or while any point's test holds."""
        outer, added = self.block, self.added
        body = self.block = Block(outer.sparing)
        self.added = []
        with self.guarded(load(test.flag) if test.flag.storage in self.varying else None):
            emit()
        self.block, self.added = outer, added
        if body.steps:
            outer.has_barrier |= body.has_barrier
            touched = body.touched | accesses([(test.flag, False)])
            self.add(Conditional(test.predicate, repeats, body), touched, body.has_barrier)
        else:
            # A predicate must belong to a conditional step.
            body.add(Plain(ops.Join()))
            self.add(Conditional(test.predicate, False, body), accesses([(test.flag, False)]))
