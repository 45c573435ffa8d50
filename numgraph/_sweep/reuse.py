"""What a graph keeps from one sweep to the next: its model, its plans and a spare engine."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Hashable
from typing import Any

from numgraph._graph import ops
from numgraph._graph.blueprint import Blueprint, holds
from numgraph._sweep.model import Model, model_of
from numgraph._trace.handles import draft_of


@dataclasses.dataclass
class _Kept:
    """The last model of a graph, and what has been planned for it. The graph holds this."""

    blueprint: Blueprint
    model: Model
    plans: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    #: The engine of the last single sweep in the process, if that was of this graph.
    spare: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def idle(self) -> set[str]:
        return self.model.idle_parameters()

    def is_of(self, blueprint: Blueprint) -> bool:
        names = [
            [(name, id(value)) for name, value in (each.params | each.named).items()]
            for each in (self.blueprint, blueprint)
        ]
        return self.blueprint.body == blueprint.body and names[0] == names[1]


_kept: weakref.WeakValueDictionary[int, _Kept] = weakref.WeakValueDictionary()


def idle_parameters(model: Model) -> set[str]:
    kept = _kept.get(id(model))
    return model.idle_parameters() if kept is None else kept.idle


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
    """Freeze `graph`. If nothing can have changed since its last sweep, the model is the same one."""
    draft = draft_of(graph, "the model function must return an ng.Graph")
    blueprint = draft.blueprint()
    if isinstance(kept := draft.last_sweep, _Kept) and kept.is_of(blueprint):
        return kept.model
    model, draft.last_sweep = model_of(blueprint), None
    # The function of a capture may do other work when it is called again.
    captures = any(holds(item, ops.Capture) for item in blueprint.body.items)
    if not captures and not any(array.storage.foreign for array in blueprint.arrays()):
        draft.last_sweep = _kept[id(model)] = _Kept(blueprint, model)
    return model
