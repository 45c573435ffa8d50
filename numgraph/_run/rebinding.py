"""Puts other arrays of the caller's in the place of those that a graph has bound."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from numgraph._errors import refusal, warn
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, overlap
from numgraph._graph.blueprint import Blueprint, Body, arrays_in, map_operands, walk
from numgraph._graph.rotation import contains, shifted
from numgraph._run.device import Memory
from numgraph._trace.holders import Holders, reference


class _Pair(NamedTuple):
    """The views of `old` that also lie in each of `within` become views of `new`."""

    old: ArrayRef
    new: ArrayRef
    within: tuple[ArrayRef, ...] = ()

    @property
    def source(self) -> list[Any]:
        return [array.key for array in (self.old, *self.within)]


def _moved(array: ArrayRef, pairs: list[_Pair]) -> ArrayRef:
    """The first pair that applies decides."""
    for old, new, within in pairs if array.storage.foreign and array.size else ():
        if all(contains(outer, array) for outer in (old, *within)):
            return shifted(array, old, new)
    return array


def _renamed(blueprint: Blueprint, pairs: list[_Pair]) -> Blueprint:
    def rename(array: ArrayRef) -> ArrayRef:
        return _moved(array, pairs)

    body = map_operands(blueprint.body, rename)
    return blueprint._replace(body=body, named={name: rename(a) for name, a in blueprint.named.items()})


def _check(blueprint: Blueprint, old: ArrayRef, new: ArrayRef) -> None:
    if not (old.storage.foreign and new.storage.foreign):
        owned = new if old.storage.foreign else old
        raise ValueError(f"{owned} is the graph's own, and no array of the caller's; use sim.write")
    if old.form != new.form:
        raise ValueError(
            f"the new array must have the shape, dtype and strides of {old}, which are {old.strides}, "
            f"but it is {new} with {new.strides}. For another, build the graph anew."
        )
    if (new.address - old.address) % math.gcd(old.dtype.alignment, old.address):
        raise ValueError(f"the new array is not aligned for {new.dtype}")
    used = [*arrays_in(*blueprint.body.items), *((array, False) for array in blueprint.named.values())]
    inside = [(array, written) for array, written in used if array.size and contains(old, array)]
    for array, _ in used:
        if array.size and not contains(old, array) and (overlap(array, old) or overlap(array, new)):
            which, hint = ("old", "the whole") if overlap(array, old) else ("new", "a third")
            raise ValueError(f"the {which} array overlaps {array}, which is bound too; rebind {hint} array")
    if not inside and old.size:
        raise ValueError(f"{old} is not bound to this executable; the array that it uses now comes first")
    if not new.storage.writable and any(written for _, written in inside):
        raise ValueError(f"the new array is read-only, but the graph writes {old}")


def without_loans(body: Body, owned: Mapping[Storage, Memory]) -> Body:
    """Name the graph's own arrays in the place of the caller's that `sim.view` has lent from them."""
    storages = {array.storage for array, _ in arrays_in(*body.items)} if owned else set()
    places = [(owned[storage].address, storage) for storage in storages if storage in owned]

    def rename(array: ArrayRef) -> ArrayRef:
        for start, storage in places if array.storage.foreign and array.size else ():
            if start <= array.address < start + storage.nbytes:
                return array.replace(storage=storage, address=array.address - start)
        return array

    if not any(storage.foreign for storage in storages) or all(
        rename(array) is array for array, _ in arrays_in(*body.items)
    ):
        return body
    for loop in walk(*body.items):
        members = loop.op.rotating if isinstance(loop.op, ops.Loop) else ()
        for member, array in ((member, array) for member in members for array, _ in arrays_in(loop)):
            if overlap(rename(member), rename(array)) and not overlap(member, array):
                raise refusal(
                    f"{array} shares its memory with {member}, which trades places with another array in "
                    "this loop; pass a copy of the view",
                    loop.line,
                )
    return map_operands(body, rename)


class Bindings:
    """Which arrays one executable uses in place of its graph's, and where the program keeps them."""

    def __init__(self, holders: Holders | None) -> None:
        self._pairs: list[_Pair] = []
        # The graph refers to them weakly.
        self._holders, self._warned = holders, set[int]()
        self._watched = list(holders.all) if holders else []

    def moved(self, array: ArrayRef) -> ArrayRef:
        """Return what stands for one of the graph's arrays."""
        return _moved(array, self._pairs)

    def applied(self, blueprint: Blueprint) -> Blueprint:
        return _renamed(blueprint, self._pairs) if self._pairs else blueprint

    def rebound(self, blueprint: Blueprint, old: ArrayRef, new: ArrayRef) -> Blueprint:
        """Return the executable's present description with `new` for `old`, or refuse."""
        _check(blueprint, old, new)
        return _renamed(blueprint, [_Pair(old, new)])

    def note(self, old: ArrayRef, new: ArrayRef) -> None:
        pair = [_Pair(old, new)]
        self._warned.clear()
        # Only the graph's own arrays are remembered, so that those in between can be freed.
        known = any(contains(present, old) for _, present, _ in self._pairs)
        pairs: list[_Pair] = []
        for first, present, within in self._pairs:
            if overlap(present, old) and not contains(old, present):
                # Only a part of what stands for `first` is replaced.
                part = _Pair(shifted(old, present, first), new, (first, *within))
                if all(part.source != other.source for other in pairs):
                    pairs.append(part)
            pairs.append(_Pair(first, _moved(present, pair), within))
        self._pairs = pairs + pair * (not known)
        self._watched = [holder._replace(array=_moved(holder.array, pair)) for holder in self._watched]

    def warn_if_replaced(self, blueprint: Blueprint) -> None:
        for n, holder in enumerate(self._watched):
            if (now := holder.now()) is not holder.value():
                self._watched[n] = holder._replace(value=reference(now))
                # An update of its nodes may have released the array.
                used = (array for array, _ in arrays_in(*blueprint.body.items))
                if (
                    n not in self._warned
                    and holder.is_replaced_by(now, self._holders)
                    and any(overlap(array, holder.array) for array in used)
                ):
                    self._warned.add(n)
                    warn(
                        f"`{holder.shown}` has been replaced by another array, but the executable still uses "
                        "the old one. Call sim.rebind(old, new), or write the new contents into the old "
                        "array."
                    )
