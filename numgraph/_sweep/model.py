"""A graph cut loose for sweeping: it refers to no memory of the caller's, and can be pickled."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from numgraph._errors import refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Blueprint, Body, Item, arrays_in, map_items, walk
from numgraph._graph.expr import Parameter, Term
from numgraph._run.mirrors import Mirrors
from numgraph._trace.handles import draft_of


class Model(NamedTuple):
    body: Body
    params: dict[str, Parameter]
    named: dict[str, ArrayRef]

    def used_parameters(self) -> set[str]:
        exprs = [expr for item in walk(*self.body.items) for expr in item.op.exprs()]
        arrays = [*self.named.values(), *(array for array, _ in arrays_in(*self.body.items))]
        exprs += [array.storage.seeding[0] for array in arrays if array.storage.seeding is not None]
        return {name for expr in exprs for name in expr.params}

    def map(self, rename: ops.Rename, lower: Callable[[Term], Term] = lambda expr: expr) -> Model:
        body = map_items(self.body, lambda item: item._replace(op=item.op.map(rename, lower)))
        return Model(body, self.params, {name: rename(array) for name, array in self.named.items()})


def _refuse_shared_writes(item: Item) -> None:
    """Refuse memory that every point would write, since a sweep cannot give each its own."""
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


@dataclasses.dataclass
class _Kept:
    """The last model of a graph, and what has been planned for it. The graph holds this."""

    blueprint: Blueprint
    model: Model
    plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    #: The engine of the last single sweep in the process, if that was of this graph.
    spare: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def is_of(self, blueprint: Blueprint) -> bool:
        names = [
            [(name, id(value)) for name, value in (each.params | each.named).items()]
            for each in (self.blueprint, blueprint)
        ]
        return self.blueprint.body == blueprint.body and names[0] == names[1]


_kept: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


def plans_of(model: Model) -> dict[Hashable, Any]:
    """Return a place for plans, which the graph's next sweep gets again if nothing can have changed."""
    kept = _kept.get(id(model))
    return {} if kept is None else kept.plans


def take_spare(model: object, key: Hashable) -> Any:
    """Return the spare engine if it was left for this model and key. Any other makes room for a new one."""
    kept = _kept.get(id(model))
    engine = None if kept is None else kept.spare.pop(key, None)
    _drop_spares()
    return engine


def leave_spare(model: object, key: Hashable, engine: object) -> None:
    _drop_spares()
    if (kept := _kept.get(id(model))) is not None:
        kept.spare[key] = engine


def _drop_spares() -> None:
    for reference in _kept.valuerefs():
        if (kept := reference()) is not None:
            kept.spare.clear()


def detach(graph: object) -> Model:
    """Freeze `graph`, reading the arrays that are bound to it once, now."""
    draft = draft_of(graph, "the model function must return an ng.Graph")
    blueprint = draft.blueprint()
    if isinstance(kept := draft.last_sweep, _Kept) and kept.is_of(blueprint):
        return kept.model
    blueprint.check_complete()
    for item in walk(*blueprint.body.items):
        _refuse_shared_writes(item)
    arrays = blueprint.arrays()
    body = map_items(blueprint.body, _without_references)
    model = Model(body, blueprint.params, blueprint.named).map(Mirrors(arrays, copied=True).rename)
    draft.last_sweep = None
    if not any(array.storage.foreign for array in arrays):
        draft.last_sweep = _kept[id(model)] = _Kept(blueprint, model)
    return model
