"""Lets a value read its arrays in place, wherever nothing writes them between its making and its use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Pick, Storage, overlap
from numgraph._graph.blueprint import Body, Item, bodies_of, holds, with_bodies
from numgraph._plan.elements import may_write


def _in_place(view: ArrayRef, hold: ops.Hold) -> ArrayRef | None:
    """Return the elements of the held array for a view of its copy, if they are a strided view there too."""
    copy, src = hold.dst, hold.src
    if src.layout == "C":
        return view.replace(
            storage=src.storage, address=src.address + view.address, picks=src.picks + view.picks
        )
    first = [int(n) for n in np.unravel_index(view.address // copy.itemsize, copy.shape)]
    lows, highs, strides = list(first), list(first), []
    for size, stride in (*zip(view.shape, view.strides), *(pick[1:] for pick in view.picks)):
        axis = next(n for n, unit in enumerate(copy.strides) if stride % unit == 0)
        steps = stride // copy.strides[axis] * (size > 1)
        (highs if steps > 0 else lows)[axis] += steps * (size - 1)
        strides.append(steps * src.strides[axis])
    if min(lows) < 0 or any(high >= size for high, size in zip(highs, copy.shape)):
        return None
    address = src.address + sum(n * stride for n, stride in zip(first, src.strides))
    picks = tuple(Pick(*pick[:2], stride) for pick, stride in zip(view.picks, strides[view.ndim :]))
    return ArrayRef(
        src.storage, address, view.shape, tuple(strides[: view.ndim]), view.dtype, src.picks + picks
    )


def _uses(item: Item, copy: Storage) -> bool:
    inside = (_uses(inner, copy) for body in bodies_of(item) for inner in body.items)
    return any(array.storage is copy for array, _ in item.op.arrays()) or any(inside)


class _Needed(Exception):
    pass


def _redirected(item: Item, hold: ops.Hold) -> Item:
    def rename(array: ArrayRef) -> ArrayRef:
        view = _in_place(array, hold) if array.storage is hold.dst.storage and array.size else array
        if view is None:
            raise _Needed
        return view

    if not _uses(item, hold.dst.storage):
        return item
    op = item.op.map(rename)
    if isinstance(op, ops.Compute) and op.fold is None:
        # Each thread reads its own element before it writes that, and no other.
        if any(overlap(op.dst, array) and array.key != op.dst.key for array in op.sources):
            raise _Needed
    elif may_write(item, hold.src):
        raise _Needed
    bodies = (
        body._replace(items=tuple(_redirected(i, hold) for i in body.items)) for body in bodies_of(item)
    )
    return with_bodies(item._replace(op=op), bodies)


def _without(hold: ops.Hold, later: list[Item], may_pause: bool) -> Iterator[Item]:
    last = max((n for n, item in enumerate(later) if _uses(item, hold.dst.storage)), default=-1)
    if any(may_write(item, hold.src) for item in later[: max(last, 0)]):
        raise _Needed
    if may_pause and any(holds(item, ops.Loop) for item in later[: last + 1]):
        raise _Needed
    return (_redirected(item, hold) for item in later)


def without_copies(body: Body, may_pause: bool = False) -> Body:
    """Drop each `Hold` or make it a `Snapshot`, since later passes may part it from its users.

    If the outermost loops `may_pause`, the user can write any array during them.
    """
    if not any(holds(item, ops.Hold) for item in body.items):
        return body
    items = [
        with_bodies(
            item,
            (without_copies(b, may_pause and not isinstance(item.op, ops.Loop)) for b in bodies_of(item)),
        )
        for item in body.items
    ]
    edited = any(item.edited for item in items)
    for n in reversed(range(len(items))):
        if isinstance(hold := items[n].op, ops.Hold):
            items[n] = items[n]._replace(op=ops.Snapshot(hold.dst, hold.src))
            if not edited:
                with suppress(_Needed):
                    items[n:] = list(_without(hold, items[n + 1 :], may_pause))
    return body._replace(items=tuple(items))
