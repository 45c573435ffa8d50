"""`ng.variable`: a number that starts anew in every run, and whose name follows its Python variable."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from types import FrameType, NoneType
from typing import Any

from numgraph._errors import user_frame, user_line, warn
from numgraph._graph.expr import OriginKind, as_expr
from numgraph._python.reach import is_a
from numgraph._trace import frames
from numgraph._trace.builder import Builder
from numgraph._trace.carrying import holds, term_in
from numgraph._trace.cells import Cell, Label, Reading
from numgraph._trace.expressions import Expr

_MOST_CALLERS = 4


def declare(builder: Builder, value: Any, name: str | None) -> Expr:
    term, scope, cells = as_expr(value, "value"), builder.scope, builder.cells
    if name is not None:
        builder.check_declaration("ng.variable with a name", name)
    cell = Cell(scope.private(("variable", term.weak), (), term.dtype), term.weak)
    builder.add(cells.assign(cell, term))
    label = None if name is None else Label(name, user_line(), lambda: None, lambda: None)
    read = cells.read(
        Reading(cell, label, term if term.op == "const" else None), scope.origin(OriginKind.ELEMENT)
    )
    builder.add(read)
    result = Expr(read.element)
    if label is not None:
        label.given, label.value = (
            weakref.ref(result),
            functools.partial(_search, builder, label, user_frame()),
        )
        label.declared = label.given
        label.namesakes = _watch_namesakes(label.name, user_frame())
        builder.named[label.name] = cell.array
        cells.labels.append(label)
    return result


def _watch_namesakes(
    name: str, frame: FrameType, counts: Callable[[Any, Any], bool] = operator.is_not
) -> Callable[[], list[Any]]:
    """Look in the function that makes the variable, and else in those that have called it.

    `counts` is given what a namesake holds now and what it holds later.
    """
    callers = [frame, *itertools.islice(frames.callers_of(frame), _MOST_CALLERS - 1)]

    def look(caller: FrameType) -> dict[str, Any]:
        found = frames.Variables([caller], ()).values.items()
        return {p: held.value for p, held in found if f".{p}".endswith((f".{name}", f"[{name!r}]"))}

    earlier = list(map(look, callers))

    def namesakes() -> list[Any]:
        for caller, before in zip(callers, earlier):
            if changed := [value for path, value in look(caller).items() if counts(before.get(path), value)]:
                return changed
        return []

    return namesakes


def _derives_from(builder: Builder, label: Label, value: Any) -> bool:
    return is_a(value, Expr) and builder.cells.derives(as_expr(value), label)


def _last_value(builder: Builder, label: Label) -> Any:
    """A Python variable of the same name counts first. Return `None` if the name's cell holds its value."""
    terms = ((term_in(builder.scope, value), value) for value in label.namesakes())
    found = list({term.key: value for term, value in terms if term is not None}.values())
    derived = [value for value in found if _derives_from(builder, label, value)]
    if label.variable == label.name and len(derived) > 1:
        # The first state may have been kept beside the one that has been carried.
        found, derived = ([v for v in each if v is not label.declared()] for each in (found, derived))
    if len(derived) == 1:
        found = derived
    # A function that was given the number has carried it under the same name.
    passed_on = label.variable == label.name and found and found[0] is label.declared()
    if len(found) == 1 and not passed_on and (derived or label.variable in (None, label.name)):
        return found[0]
    value = label.value()
    if found and not passed_on and not any(value is each for each in found):
        warn(f"there is no telling which variable holds the last value of {label.name!r}", label.line)
    return None if value is label.given() else value


def _search(builder: Builder, label: Label, frame: FrameType) -> Any:
    """Find the variable of a name that no loop or branch has rebound, in the function that made it."""
    values = frames.Variables([frame], ()).values
    found = {path: held.value for path, held in values.items() if _derives_from(builder, label, held.value)}
    if label.given() is not None or len(found) < 2:
        return next(iter(() if label.given() is not None else found.values()), None)
    warn(
        f"there is no telling which of {', '.join(found)} holds the last value of {label.name!r}, so it "
        "keeps its first. Give the Python variable the same name.",
        label.line,
    )
    return None


def reopen(builder: Builder) -> None:
    """As recording begins again: let the names of earlier blocks follow the variables of their numbers."""

    def counts(label: Label, old: Any, new: Any) -> bool:
        held = term_in(builder.top, old)
        if held is not None and held.key == label.settled:
            return True
        return _derives_from(builder, label, old) or _derives_from(builder, label, new)

    for label in builder.cells.labels:
        label.namesakes = _watch_namesakes(label.name, user_frame(), functools.partial(counts, label))


def settle(builder: Builder) -> None:
    """As recording ends: give each name the value that its variable has been rebound to outside loops."""
    labels, scope = builder.cells.labels, builder.scope
    for label in labels if scope is builder.top else ():
        array, term = builder.named[label.name], term_in(scope, _last_value(builder, label))
        label.settled = label.settled if term is None else term.key
        if term is not None and not holds(scope, Cell(array, term.weak), term, scope.backwards()):
            if term.dtype != array.dtype:
                array = builder.named[label.name] = scope.private(label.name, (), term.dtype)
            builder.add(builder.cells.assign(Cell(array, term.weak), term))
    # They hold frames, and so the user's variables.
    for label in labels:
        label.value, label.namesakes = NoneType, list
