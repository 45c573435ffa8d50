"""Makes a graph fit to be run many times: short loops, and no effect outside itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numgraph._graph import ops
from numgraph._graph.blueprint import Body, Item, bodies_of, with_bodies
from numgraph._graph.expr import INT, constant
from numgraph._plan.host import value_of
from numgraph._run.machine import Values


class Shortened(NamedTuple):
    body: Body
    #: About how many passes its deepest nest of loops makes.
    passes: int
    #: Whether a loop may end earlier than it would have.
    cut: bool


def _limited(op: ops.Loop, most: int) -> ops.Loop:
    if all(bound.op == "const" for bound in (op.start, op.stop, op.step)):
        return op.replace(stop=constant(np.int64(int(op.start.data) + most * int(op.step.data))))
    start, stop, step = (bound.astype(INT) for bound in (op.start, op.stop, op.step))
    return op.replace(stop=start + np.minimum(ops.trip_count(start, stop, step), np.int64(most)) * step)


def shorten(body: Body, passes: int | None, values: Values, after_cut: bool = False) -> Shortened:
    """Limit each nest of loops to about `passes`, and switch off callbacks and events.

    Outer loops give way first, so that the nodes run in the same proportions as in a whole run.
    `after_cut` says that a loop before `body` has been shortened.
    """
    items: list[Item] = []
    deepest, cut = 1, False
    for item in body.items:
        parts = [shorten(inner, passes, values, after_cut or cut) for inner in bodies_of(item)]
        item, op = with_bodies(item, tuple(part.body for part in parts)), item.op
        inside = max((part.passes for part in parts), default=1)
        cut |= any(part.cut for part in parts)
        if isinstance(op, ops.Barrier | ops.Message):
            item = item._replace(enabled=False)
        elif isinstance(op, ops.Require) and (after_cut or cut):
            # It may ask for what only the whole loop reaches, such as convergence.
            item = item._replace(op=op.replace(condition=constant(np.True_)))
        elif isinstance(op, ops.Loop) and passes is not None:
            most, length = max(2, passes // inside), op.length(lambda bound: value_of(bound, values))
            too_long = length is None or length > most
            # A sweep may give a parameter a larger value than it has now.
            if too_long or any(bound.params for bound in (op.start, op.stop, op.step)):
                item = item._replace(op=_limited(op, most))
            cut |= too_long
            inside *= most if length is None else max(1, min(length, most))
        deepest = max(deepest, inside)
        items.append(item)
    return Shortened(body._replace(items=tuple(items)), deepest, cut)
