"""A graph cut loose for sweeping: it refers to no memory of the caller's, and can be pickled."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from numgraph._errors import refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Blueprint, Body, Item, arrays_in, map_items, map_operands, walk
from numgraph._graph.expr import Parameter, Term
from numgraph._run.mirrors import Mirrors


class Model(NamedTuple):
    body: Body
    params: dict[str, Parameter]
    named: dict[str, ArrayRef]

    def idle_parameters(self) -> set[str]:
        """Return the parameters that no node uses."""
        exprs = [expr for item in walk(*self.body.items) for expr in item.op.exprs()]
        arrays = [*self.named.values(), *(array for array, _ in arrays_in(*self.body.items))]
        exprs += [array.storage.seeding[0] for array in arrays if array.storage.seeding is not None]
        return self.params.keys() - {name for expr in exprs for name in expr.params}

    def map(self, rename: ops.Rename, lower: Callable[[Term], Term] = lambda expr: expr) -> Model:
        body = map_operands(self.body, rename, lower)
        return Model(body, self.params, {name: rename(array) for name, array in self.named.items()})


def _refuse_shared_writes(item: Item) -> None:
    """Refuse memory that every point would write, since a sweep cannot give each its own."""
    if isinstance(item.op, ops.Library):
        raise refusal(f"a sweep or a tuning {ops.Library.COPIES}", item.line)
    for argument in item.op.arguments if isinstance(item.op, ops.Launch) else ():
        if argument.written and argument.role in (ops.Role.CAPTURED, ops.Role.POINTER):
            raise refusal(
                f"{argument.label} may be written, so the points of a sweep would share it and the "
                "caller's memory would change. Pass it to the kernel as an array.",
                item.line,
            )


def _without_references(item: Item) -> Item:
    op = item.op
    if isinstance(op, ops.Embed):
        op = ops.Embed(Blueprint(op.child.body, {}, {}, ()))
    elif isinstance(op, ops.Fill):
        op = op.replace(given=ops.Given())
    elif isinstance(op, ops.Launch):
        # A cuda.core kernel has no code, so the launch needs the kernel itself.
        op = op.replace(given=op.given._replace(kernel=None if op.code else op.given.kernel, args=()))
        if op.code is not None and op.code.captured:
            op = op.replace(code=dataclasses.replace(op.code, captured=((),) * len(op.code.captured)))
    return item._replace(op=op)


def model_of(blueprint: Blueprint) -> Model:
    """Read the arrays that are bound to a graph once, now."""
    blueprint.check_complete()
    for item in walk(*blueprint.body.items):
        _refuse_shared_writes(item)
    body = map_items(blueprint.body, _without_references)
    return Model(body, blueprint.params, blueprint.named).map(Mirrors(blueprint.arrays(), copied=True).rename)
