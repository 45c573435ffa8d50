"""Carries the expressions that a loop or a branch rebinds, by putting reads of cells in their places."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgraph._errors import GraphError, refusal
from numgraph._graph import ops
from numgraph._graph.blueprint import Item, arrays_in, new_item, next_serial
from numgraph._graph.expr import Origin, OriginKind, Term, as_expr, is_scalar, promote
from numgraph._python.reach import is_a
from numgraph._trace import bytecode
from numgraph._trace.cells import Cell, Label, Reading
from numgraph._trace.draft import DraftNode, Scope
from numgraph._trace.expressions import Expr
from numgraph._trace.places import Place, Unsettable
from numgraph._trace.reachable import Reachable

#: A number's dtype, and whether it is one of Python's.
Kind = tuple[np.dtype, bool]
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
#: Reads of cells count the nodes before them in these units.
_MOST_CARRIED = 2**16


def kind_of(term: Term) -> Kind:
    return term.dtype, term.weak


def _in_words(kind: Kind) -> str:
    return f"Python's {type(kind[0].type(0).item()).__name__}" if kind[1] else str(kind[0])


def converted(term: Term, dtype: np.dtype) -> Term:
    return promote(term, dtype) if term.weak or term.dtype == dtype else term.astype(dtype)


def term_in(scope: Scope, value: Any) -> Term | None:
    """Return a number or an expression as a term, if that has a value in `scope`."""
    if not is_a(value, Expr, int, float, complex, np.generic) or not is_scalar(value):
        return None
    term = as_expr(value)
    return term if all(map(scope.sees, term.origins)) else None


def holds(scope: Scope, cell: Cell, term: Term, items: Iterable[Item]) -> bool:
    """Whether `term` is what the cell holds, after some items of `scope` that are given backwards."""
    if term.op != "element" or term.data.scope_serial != scope.serial:
        return False
    for item in items:
        if isinstance(item.op, ops.Read) and item.op.element.data is term.data:
            return item.op.src is cell.array
        if any(written and array.storage is cell.array.storage for array, written in arrays_in(item)):
            return False
    return False


def _distinct(now: Reachable, paths: Iterable[str], known: Iterable[Place]) -> dict[str, Place]:
    """Of several paths to one place, as to a variable and to a closure that shares it, keep the first."""
    kept: dict[str, Place] = {}
    others = list(known)
    for path in paths:
        if not (place := now.place(path)).is_among(others):
            others.append(place)
            kept[path] = place
    return kept


@dataclass
class Carried:
    """One variable, attribute or item."""

    shown: str
    #: What it held before the loop or the branch.
    initial: Term
    kind: Kind
    label: Label | None = None
    cell: Cell | None = None


class Carrier:
    """What loops and branches have in common. Places are known by their paths from the body."""

    def __init__(self, node: DraftNode) -> None:
        self.node, self.cells, self.all = node, node.draft.cells, dict[str, Carried]()

    def initial_values(self, before: Reachable) -> dict[str, Term]:
        found = {path: term_in(self.node.scope, value) for path, value in before.expressions().items()}
        return {path: term for path, term in found.items() if term is not None}

    def retyped(self, each: Carried, old: Kind, new: Kind) -> GraphError:
        start = (
            f"{'' if new[1] else 'np.'}{type(new[0].type(0).item()).__name__ if new[1] else new[0].name}(...)"
        )
        return refusal(
            f"`{each.shown}` is {_in_words(old)} at first and {_in_words(new)} later, but a graph keeps it "
            "in one type, and that would change what is computed. Give it that type throughout: "
            f"ng.variable({start}).",
            self.node.line,
        )

    def can_convert(self, term: Term, dtype: np.dtype, exactly: bool) -> bool:
        """Whether one of Python's numbers can take on another type. Unless `exactly`, a float may round."""
        reading = self.cells.reading_of(term)
        first = term if term.op == "const" else reading and reading.first
        if not term.weak or dtype.kind not in _RANKS or (term.dtype.kind == "c" and dtype.kind != "c"):
            return term.dtype == dtype
        if not exactly and _RANKS[term.dtype.kind] <= _RANKS[dtype.kind]:
            return True
        if not isinstance(first, Term):
            return bool(np.can_cast(term.dtype, dtype))
        with np.errstate(all="ignore"):
            old, new = first.data.item(), first.data.astype(dtype).item()
        return bool(old == new or (old != old and new != new))

    def check_holder(self, path: str, before: Reachable, now: Reachable, may_be_new: bool) -> None:
        """Refuse a number whose object has been replaced, although the device may skip the body."""
        old, new = before.place(path).holder, now.place(path).holder
        if old is None or new is None or old.value is new.value:
            return
        if not may_be_new or any(found.value is new.value for found in before.found.values()):
            raise refusal(
                f"`{new.shown}` is given another object in this {self.node.kind}, and Python does that even "
                f"if the device skips the body. Assign the number itself: {now.found[path].shown} = ...",
                self.node.line,
            )

    def add(self, rebound: Mapping[str, Carried], before: Reachable, values: Mapping[str, Term]) -> None:
        """Take in places that the body has rebound to `values`, and say which of them a name follows."""
        self.all |= rebound
        for label in self.cells.labels:
            if any(each.label is label for each in self.all.values()):
                continue

            def is_named(path: str, label: Label = label) -> bool:
                return before.place(path).name in (label.name, label.variable or label.name)

            initial = self.initial_values(before)
            paths = [path for path, term in initial.items() if self.cells.derives(term, label)]
            unnamed = (p for p in paths if initial[p].op == "element" or label.given() is None)
            paths = [path for path in list(filter(is_named, paths)) or unnamed if path in rebound]
            for path in sorted(
                paths, key=lambda path: initial[path].origins.isdisjoint(values[path].origins)
            )[:1]:
                rebound[path].label = label

    def cell_for(self, path: str, free: Iterable[Item] = ()) -> Cell:
        """A number stays in the cell that it was read from, unless another needs that, or `free` write it.

        Outside loops it also stays in the cell of its name, which is read if the run pauses or fails.
        """
        each, scope = self.all[path], self.node.scope
        if each.cell is None or (each.cell.array.dtype, each.cell.weak) != each.kind:
            reading = self.cells.reading_of(each.initial)
            taken = {
                other.cell.array.storage for other in self.all.values() if other.cell and other is not each
            }
            taken |= {array.storage for array, written in arrays_in(*free) if written}
            stays = reading is not None and kind_of(each.initial) == each.kind and reading.label is each.label
            named = self.node.draft.named[each.label.name] if each.label and not scope.in_loop() else None
            dtype, weak = each.kind
            if reading is not None and stays and reading.cell.array.storage not in taken:
                each.cell = reading.cell
            elif named is not None and named.dtype == dtype and named.storage not in taken:
                each.cell = Cell(named, weak)
            else:
                each.cell = Cell(scope.private(("carried", path, weak), (), dtype), weak)
        return each.cell

    def read(self, path: str, scope: Scope, number: int, first: Term | None = None) -> tuple[Item, Expr]:
        """Return a read for the present end of `scope`, which has had `number` of them there."""
        place = scope.depth, -1 - number - _MOST_CARRIED * scope.end
        origin = Origin(
            OriginKind.ELEMENT, self.node.line, scope.serial, place, scope.original is not None, next_serial()
        )
        op = self.cells.read(Reading(self.cell_for(path), self.all[path].label, first), origin)
        return new_item(op, self.node.line), Expr(op.element)

    def first_of(self, term: Term) -> Term | None:
        reading = self.cells.reading_of(term)
        return reading.first if reading else None

    def assignment(self, path: str, value: Term) -> Item:
        cell = self.cell_for(path)
        return new_item(self.cells.assign(cell, converted(value, cell.array.dtype)), self.node.line)

    def put(self, place: Place, path: str, value: Any) -> None:
        try:
            place.set(value)
        except Unsettable:
            raise refusal(
                f"`{self.all[path].shown}` changes in this {self.node.kind}, and numgraph cannot set it. "
                "Keep the number in a variable, an attribute, a list or a dict.",
                self.node.line,
            ) from None

    def enter(self) -> None:
        """Put the first values into the cells, just before the node."""
        node, scope = self.node, self.node.scope
        node.before = ()
        assert scope.nodes[-1] is node

        def earlier() -> Iterator[Item]:
            items = scope.backwards()
            next(item for item in items if item.serial == node.serial)
            return items

        unset = (
            p for p, each in self.all.items() if not holds(scope, self.cell_for(p), each.initial, earlier())
        )
        node.before = tuple([self.assignment(path, self.all[path].initial) for path in unset])
        node.carried = self.all

    def _last_in(self, place: Place, label: Label) -> Any:
        """Follow the number into an object that has taken its holder's place, as in `s = step(s)`."""
        new = place.get(anew=True)
        return new if is_a(new, Expr) and self.cells.derives(as_expr(new), label) else place.get()

    def leave(self, path: str, place: Place, reads: bool = True) -> None:
        """Let the place hold the cell's value after the node, and let a name follow it."""
        node, each = self.node, self.all[path]
        if reads:
            item, value = self.read(path, node.scope, len(node.behind))
            node.behind += (item,)
            self.put(place, path, value)
        if (label := each.label) is not None:
            label.value, label.variable = functools.partial(self._last_in, place, label), place.name
            label.given = weakref.ref(held) if is_a(held := place.get(), Expr) else lambda: None
            if not node.scope.in_loop():
                node.draft.named[label.name] = self.cell_for(path).array


class LoopCarrier(Carrier):
    """The first passes show what is rebound, and to which types. Each later one first reads the cells."""

    def __init__(self, node: DraftNode, before: Reachable) -> None:
        super().__init__(node)
        self.block = before.block
        self._before, self._now, self._initial = before, before, self.initial_values(before)
        self._loop_variables = bytecode.loop_variables(before.block.frames[-1])
        self._replaced: list[tuple[Place, Any, Expr]] = []
        #: For each read at the head of a pass: the path that it is for.
        self.paths: dict[Origin, str] = {}
        self.values: dict[str, Term] = {}
        #: Until the types have settled, a pass may take a number to be what it was before the loop.
        self._learning = True
        known = {} if node.original is None else node.original.carried
        for path, each in known.items():
            if path in self._initial:
                self.all[path] = Carried(each.shown, self._initial[path], each.kind, each.label)

    def begin_pass(self, scope: Scope) -> None:
        for path, each in self.all.items():
            first = self.first_of(each.initial) if self._learning else None
            item, value = self.read(path, scope, len(scope.head), first)
            scope.head.append(item)
            self.paths[as_expr(value).data] = path
            place = self._now.place(path)
            self._replaced.append((place, place.get(), value))
            self.put(place, path, value)

    def _is_variable(self, term: Term, name: Any, index: Term) -> bool:
        """Whether a `for` statement's target began as a variable that is meant to keep the last index."""
        readings = filter(None, map(self.cells.readings.get, term.origins))
        named = any(reading.label is not None and reading.label.name == name for reading in readings)
        return named or (self.cells.reading_of(term) is not None and kind_of(term) == kind_of(index))

    def end_pass(self, scope: Scope, index: Term, now: Reachable) -> bool:
        """Return whether the pass has shown something new, so that it cannot stand for the others."""
        values = {path: term_in(scope, now.found[path].value) for path in self._initial if path in now.found}
        for path in self.all:
            if values.get(path) is None:
                raise refusal(
                    f"`{self.all[path].shown}` is carried from pass to pass, so it must hold a number or an "
                    "expression at the end of each, in an object that has no second name.",
                    self.node.line,
                )
        self.values = {path: term for path, term in values.items() if term is not None}
        changed = {
            path: term
            for path, term in self.values.items()
            if path not in self.all and term.key != self._initial[path].key
            if not (term.data is index.data and now.place(path).name in self._loop_variables)
            or self._is_variable(self._initial[path], now.place(path).name, index)
        }
        new = {
            path: Carried(now.found[path].shown, self._initial[path], kind_of(changed[path]))
            for path in _distinct(now, changed, map(now.place, self.all))
        }
        retyped = [path for path, each in self.all.items() if each.kind != kind_of(self.values[path])]
        for path in retyped:
            self.all[path].kind = kind_of(self.values[path])
        for path in () if new or retyped else self.all:
            if not holds(scope, self.cell_for(path), self.values[path], scope.backwards()):
                scope.tail.append(self.assignment(path, self.values[path]))
        self.add(new, self._before, changed)
        # An object that the pass has left behind may have other names.
        for place, held, value in self._replaced:
            if (
                place.get() is value
                and place.found.owner is not None
                and not any(found.value is place.found.owner for found in now.found.values())
            ):
                place.set(held)
        self._now, self._replaced, self._learning = now, [], bool(new or retyped)
        return self._learning

    def finish(self, passes: int | None) -> None:
        """`passes` is the loop's length, if that is fixed."""
        for path, each in self.all.items():
            if not passes:
                self.check_holder(path, self._before, self._now, may_be_new=True)
            initial, dtype = each.initial, each.kind[0]
            fits = self.can_convert(initial, dtype, exactly=not passes) or (
                not initial.weak and np.can_cast(initial.dtype, dtype)
            )
            if not fits and (not passes or initial.dtype.kind not in "biuf" or dtype.kind not in "biufc"):
                raise self.retyped(each, kind_of(initial), each.kind)
        self.enter()
        for path in self.all:
            steady = bool(passes) and all(map(self.node.scope.sees, self.values[path].origins))
            self.node.steady += (self.all[path].shown,) * steady
            self.leave(path, self._now.place(path), reads=not steady)


class BranchCarrier(Carrier):
    """Each arm starts from the values before the branch, and assigns the cells of what it has rebound."""

    def __init__(self, node: DraftNode) -> None:
        super().__init__(node)
        self._places: dict[str, Place] = {}
        #: What those held after the arms before this one.
        self._after: dict[str, Any] = {}

    def begin_arm(self) -> None:
        self._after = {path: place.get() for path, place in self._places.items()}
        for path, place in self._places.items():
            self.put(place, path, Expr(self.all[path].initial))

    def _common(self, each: Carried, value: Term, settled: bool) -> Kind:
        """One of Python's numbers takes on the type of the other, as it would in a sum with it."""
        old, new = each.kind, kind_of(value)
        if old == new or (self.can_convert(value, old[0], exactly=True) and (settled or not old[1])):
            return old
        if not settled and self.can_convert(each.initial, new[0], exactly=True):
            return new
        if self.can_convert(value, old[0], exactly=True):
            return old
        raise self.retyped(each, old, new)

    def end_arm(self, scope: Scope, before: Reachable, now: Reachable) -> None:
        initial = self.initial_values(before)
        values = {path: term_in(scope, now.found[path].value) for path in initial if path in now.found}
        changed = {p: term for p, term in values.items() if term is not None and term.key != initial[p].key}
        for path in changed:
            self.check_holder(path, before, now, may_be_new=False)
        known, new = dict(self._places), _distinct(now, changed, self._places.values())
        self.add(
            {p: Carried(now.found[p].shown, initial[p], kind_of(initial[p])) for p in new}, before, changed
        )
        self._places |= new
        earlier = [item for body in self.node.bodies for item in body.backwards()]
        for path, place in self._places.items():
            if (value := term_in(scope, place.get())) is None:
                raise refusal(
                    f"`{self.all[path].shown}` must hold a number or an expression after each arm",
                    self.node.line,
                )
            self.all[path].kind = self._common(self.all[path], value, settled=path in known)
            self.cell_for(path, earlier)
            scope.tail.append(self.assignment(path, value))

    def finish(self) -> None:
        """The node has just been left, though another arm may follow."""
        self.enter()
        for path, place in self._places.items():
            if path in self._after:
                self.put(place, path, self._after[path])
            self.leave(path, place, reads=path not in self._after)
