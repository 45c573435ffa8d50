"""Finds the elements that need no copy, since their memory stays as it is for as long as they are used."""

from __future__ import annotations

from collections.abc import Collection

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.blueprint import Body, Item, arrays_in, origins_in, walk_once
from numgraph._graph.expr import Origin

#: An element that is used further on than this is copied, which bounds the time to plan.
_MOST_ITEMS = 64


def may_write(item: Item, array: ArrayRef) -> bool:
    if any(inner.op.barrier and not inner.op.top_level for inner in walk_once(item)):
        return True
    return any(written and overlap(array, other) for other, written in arrays_in(item))


def steady_reads(body: Body, escaping: Collection[Origin]) -> set[int]:
    """Return the ids of such reads among the items of `body`. `escaping` elements are used outside it."""
    items = body.items
    reads = [(n, item) for n, item in enumerate(items) if isinstance(item.op, ops.Read)]
    if not reads or any(item.edited for item in items):
        return set()
    last = {origin: n for n, item in enumerate(items) for origin in origins_in(item)}
    found = set()
    for n, item in reversed(reads):
        op = item.op
        assert isinstance(op, ops.Read)
        end = len(items) + _MOST_ITEMS if op.element.data in escaping else last.get(op.element.data, n)
        # The indices of an element are worked out again wherever it is used.
        last |= {origin: max(last[origin], end) for origin in origins_in(item)}
        if end - n <= _MOST_ITEMS:
            # One thread sets one element, and it has loaded all that it needs before it stores.
            # An element at an index may be set by a thread for each of its words.
            alone = isinstance(user := items[end].op, ops.Fill) and user.dst.size == 1 and not user.dst.picks
            if not any(may_write(each, op.src) for each in items[n + 1 : end + (not alone)]):
                found.add(id(item))
    return found
