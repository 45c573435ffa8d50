"""Compares the nodes that two passes of a loop have made."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, MethodType
from typing import Any

import numpy as np

from numgraph._errors import GraphError, refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Blueprint, Body, Item, arrays_in
from numgraph._graph.expr import Origin, Symbolic, Term, as_expr, promote
from numgraph._graph.rotation import Move
from numgraph._python.reach import PLAIN
from numgraph._python.source import digest
from numgraph._trace.arrays import Array

FIX = (
    "but a graph repeats a single pass. Start a number that changes as ng.variable(...), or compute it from "
    "the loop index, as in t * dt."
)


def same(a: Any, b: Any) -> bool:
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return isinstance(a, Symbolic) and isinstance(b, Symbolic) and as_expr(a).key == as_expr(b).key
    if isinstance(a, Array) or isinstance(b, Array):
        return a is b
    if isinstance(a, Blueprint) and isinstance(b, Blueprint):
        # A child with callbacks is given a new body in each pass, and keeps all else.
        return a.named is b.named or a == b
    if isinstance(a, ops.Constant) and isinstance(b, ops.Constant):
        return type(a.value) is type(b.value) and (
            same(a.value, b.value) or repr(a.value) == repr(b.value) == "nan"
        )
    if isinstance(a, functools.partial) and isinstance(b, functools.partial):
        parts = [(each.func, *each.args, *itertools.chain(*each.keywords.items())) for each in (a, b)]
        return len(parts[0]) == len(parts[1]) and all(map(same, *parts))
    if isinstance(a, MethodType) and isinstance(b, MethodType):
        return same(a.__self__, b.__self__) and same(a.__func__, b.__func__)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return a is b
    return bool(a is b or a == b or _same_function(a, b))


def _same_function(a: Any, b: Any) -> bool:
    """A function that the body defines is a new object in each pass."""
    if not hasattr(a, "__closure__") or getattr(b, "__code__", None) is not a.__code__:
        return False
    cells = zip(a.__closure__ or (), b.__closure__ or ())
    defaults = [(*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()) for f in (a, b)]
    return all(x is y or _hold_the_same(x, y) for x, y in cells) and all(map(same, *defaults))


def _hold_the_same(a: CellType, b: CellType) -> bool:
    """Each call of a helper has new cells for its variables."""
    try:
        x, y = a.cell_contents, b.cell_contents
    except ValueError:
        return False
    return x is y or (type(x) is type(y) and type(x) in PLAIN and x == y)


def _shown(value: Any, op: ops.Op) -> Any:
    return op.given.args[0] if isinstance(op, ops.Fill) and isinstance(value, bytes) else value


def _operands(item: Item) -> list[tuple[str, Any]]:
    operands = [(place, value) for place, value, _ in item.op.parts()]
    if isinstance(item.op, ops.Embed):
        operands += [("an array of the embedded graph", array) for array, _ in arrays_in(item)]
    return operands


def _form(item: Item) -> tuple[Any, ...]:
    return item.op.kind, item.name, item.after, [body.case for body in item.bodies]


def compare(before: Body, after: Body) -> Iterator[Move]:
    """Yield how each array operand changed. Refuse any other difference."""
    for old, new in zip(before.items, after.items):
        olds, news = _operands(old), _operands(new)
        if isinstance(new.op, ops.Library) and not (
            isinstance(old.op, ops.Library) and old.op.work == new.op.work
        ):
            raise differs(new)
        for (place, a), (_, b) in zip(olds, news) if old.op.kind == new.op.kind else ():
            if isinstance(a, ArrayRef) and isinstance(b, ArrayRef):
                yield Move(place, a, b, new.line)
            elif not same(a, b):
                values = f"{_shown(a, old.op)}, then {_shown(b, new.op)}"
                raise refusal(
                    f"{place} changes from one pass of the loop to the next ({values}), {FIX}", new.line
                )
        if _form(old) != _form(new) or len(olds) != len(news):
            raise differs(old if isinstance(old.op, ops.Library) else new)
        for pair in zip(old.bodies, new.bodies):
            yield from compare(*pair)
    if len(before.items) != len(after.items):
        raise differs(max(before.items, after.items, key=len)[min(len(before.items), len(after.items))])


def differs(item: Item) -> GraphError:
    if isinstance(item.op, ops.Library):
        return refusal(
            "CuPy or PyTorch does other work in one pass of the loop than in the next, but a graph repeats "
            "a single pass. Change arrays in place, as in `u *= 0.5` or `u[...] = f(u)`, set things up "
            "before the loop, and draw random numbers with a generator whose state is on the GPU.",
            item.line,
        )
    return refusal(
        "the loop's body does other work in one pass than in the next, but a graph repeats a single pass. "
        "To act in some passes only, use ng.cond or `with g.when(t % k == 0):`.",
        item.line,
    )


class Outline:
    """What a pass computes, apart from how its carried numbers get there.

    It shows whether a pass that was traced before those were known does what the later ones do.
    """

    def __init__(self, starts: Mapping[Origin, Term], with_arrays: bool) -> None:
        """`starts` gives the first value of each carried number that the pass has read."""
        self._starts, self._with_arrays = starts, with_arrays
        self._numbers: dict[Origin, int] = {}
        self._terms: dict[int, tuple[Term, str]] = {}

    def term(self, term: Term, dtype: np.dtype | None = None) -> str:
        """Describe a term, converted to `dtype`."""
        if dtype is not None and dtype != term.dtype:
            known = term.op == "const" and dtype.kind in "fc"
            return self.term(promote(term, dtype)) if known else digest(dtype.str, self.term(term))
        if id(term) not in self._terms:
            if isinstance(term.data, Origin) and term.data in self._starts:
                text = self.term(self._starts[term.data], term.dtype)
            elif term.op in ("promote", "cast"):
                text = self.term(term.args[0], term.dtype)
            elif isinstance(term.data, Origin):
                text = digest(term.dtype.str, self._numbers.setdefault(term.data, len(self._numbers)))
            else:
                detail = term.key if not term.args else None
                detail = term.data.tobytes() if term.op == "const" else detail
                text = digest(term.op, term.dtype.str, detail, [self.term(arg) for arg in term.args])
            self._terms[id(term)] = term, text
        return self._terms[id(term)][1]

    def _operand(self, value: Any) -> Any:
        if isinstance(value, ArrayRef):
            own = value.storage.graph_serial is None and value.storage.writable and not value.storage.foreign
            where = None if own or not self._with_arrays else value.key[:2]
            return where, value.form[:3], [self.term(pick.position) for pick in value.picks]
        return self.term(value) if isinstance(value, Term) else value

    def of(self, items: Iterable[Item]) -> Iterator[tuple[Item, list[Any]]]:
        for item in items:
            yield item, [item.op.kind, *(self._operand(value) for _, value in _operands(item))]
            for body in item.bodies:
                yield from self.of(body.items)


def first_difference(
    early: Iterable[tuple[Item, list[Any]]], late: Iterable[tuple[Item, list[Any]]]
) -> Item | None:
    """Return the first item in which two outlines differ."""
    for first, second in itertools.zip_longest(early, late):
        if (
            first is None
            or second is None
            or len(first[1]) != len(second[1])
            or not all(map(same, first[1], second[1]))
        ):
            return (first or second)[0]
    return None
