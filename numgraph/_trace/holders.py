"""Where a program keeps the arrays that a graph has bound, so that a replaced one can be noticed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from numgraph._graph.arrays import ArrayRef, Storage, overlap
from numgraph._graph.blueprint import Body, arrays_in
from numgraph._graph.spans import SpanIndex
from numgraph._python.names import names_in
from numgraph._python.reach import Found, attributes_of, is_a
from numgraph._trace.frames import array_or_none, is_array
from numgraph._trace.reachable import walk_from

#: The arrays that any graph has been seen to bind.
_bound: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _held(owner: Any, key: Any) -> Any:
    """Return what `owner` holds under a name or an index, without running any of its code."""
    if is_a(owner, dict):
        return dict.get(owner, key)
    if is_a(owner, list, tuple) and type(key) is int:
        return owner[key] if key < len(owner) else None
    if is_a(owner, FunctionType):
        return owner.__globals__.get(key)
    known = getattr(owner, "__dict__", ())
    return known[key] if key in known else attributes_of(owner).get(key)


class Holder(NamedTuple):
    """An attribute, an item or a global that held `value`. `keys` lead to it from `anchor`."""

    shown: str
    anchor: Callable[[], Any]
    keys: tuple[Any, ...]
    value: Callable[[], Any]
    array: ArrayRef

    def now(self) -> Any:
        value = self.anchor()
        for key in self.keys:
            value = _held(value, key)
        return value

    def is_replaced_by(self, value: Any, siblings: Holders | None) -> bool:
        """Whether `value` is another array in the same kind of memory, and so no copy that was read back."""
        # A program that has built another graph on the new array knows that this one has the old.
        array = (
            None
            if _bound.get(id(value)) is value and not (siblings and siblings.has(value))
            else array_or_none(value)
        )
        return (
            array is not None
            and array.key != self.array.key
            and array.storage.kind == self.array.storage.kind
        )


def _holder(found: Found, parents: dict[int, Found], array: ArrayRef, script: Any) -> Holder | None:
    """Begin as far out as names and indices lead: `solver.state` may be replaced as well as its `u`."""
    keys, step = [], found
    while step.key is not None and _held(step.owner, step.key) is step.value:
        keys.append(step.key)
        step = parents[id(step.owner)]
    if not found.depth and script.get(found.path) is found.value:
        keys, step = [found.path], Found("", script)
    # Only the array's place matters, and its memory must be free to go.
    place = array.replace(storage=Storage(array.storage.kind, 0))
    return (
        Holder(found.shown, reference(step.value), tuple(keys[::-1]), reference(found.value), place)
        if keys
        else None
    )


class Holders:
    def __init__(self, body: Body, frame: FrameType) -> None:
        """Search what `frame` can reach for the arrays that `body` has bound."""
        bound: SpanIndex[ArrayRef] = SpanIndex()
        used = {array.key: array for array, _ in arrays_in(*body.items) if array.storage.foreign}
        for array in used.values():
            bound.add(array, array)
        walk = walk_from([frame], names_in(frame.f_code))
        parents = {id(found.value): found for found in reversed(walk.found)}
        self.all: list[Holder] = []
        for found in walk.found:
            held = array_or_none(found.value) if is_array(found.value) else None
            if held is not None and any(overlap(held, array) for array in bound.near(held)):
                self.all += filter(None, [_holder(found, parents, held, frame.f_globals)])
        for holder in self.all:
            with suppress(TypeError):
                _bound[id(holder.value())] = holder.value()

    def has(self, value: Any) -> bool:
        return any(holder.value() is value for holder in self.all)
