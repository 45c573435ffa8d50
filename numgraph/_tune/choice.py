"""What the tuner can set, and how a choice of settings changes a graph."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from numgraph._config import LaunchConfig
from numgraph._errors import refusal
from numgraph._graph import ops
from numgraph._graph.blueprint import Body, Item, bodies_of, sorted_items
from numgraph._graph.identity import Identity, add_outline

#: The settings of kernel nodes, in the order in which they are applied, and those of the whole.
OF_NODES = ("launch", "priority", "cluster_policy", "registers")
OF_WHOLE = ("unroll", "chain", "argument", "strategy", "batch", "streams")


class Knob(NamedTuple):
    """One thing to choose. The value of a "launch" is a block shape, or a whole `LaunchConfig`."""

    setting: str
    #: What the reports call it; of an "argument", the argument's name.
    name: str
    #: The positions of its nodes, in `walk` order.
    nodes: tuple[int, ...] = ()


#: The knobs that differ from the untuned graph. An empty choice is the untuned graph.
Choice = Mapping[Knob, Any]


def whole(choice: Choice, setting: str, default: Any = None) -> Any:
    return choice.get(Knob(setting, setting), default)


def arguments_of(choice: Choice) -> dict[str, Any]:
    return {knob.name: value for knob, value in choice.items() if knob.setting == "argument"}


def graph_key(choice: Choice) -> Any:
    """Return what is equal for choices that start from one graph. An argument need not be hashable."""
    return frozenset((name, id(value)) for name, value in arguments_of(choice).items())


def fingerprint(body: Body) -> str:
    """Return, as JSON, the identity by which a tuning knows its graph."""
    identity = Identity()
    add_outline(identity, body)
    return identity.to_json()


def with_bodies(item: Item, bodies: tuple[Body, ...]) -> Item:
    if isinstance(item.op, ops.Embed):
        return item._replace(op=ops.Embed(item.op.child._replace(body=bodies[0])))
    return item._replace(bodies=bodies)


def keywords_of(config: LaunchConfig) -> dict[str, Any]:
    """Return the keywords that make `config` again: of `cover` if they hold an extent."""
    unused = "extent" if config.extent is None else "grid"
    return {name: value for name, value in vars(config).items() if name != unused}


def config_from(keywords: dict[str, Any]) -> LaunchConfig:
    return LaunchConfig.cover(**keywords) if "extent" in keywords else LaunchConfig(**keywords)


def _set(item: Item, knob: Knob, value: Any) -> Item:
    op = item.op
    reshapes = knob.setting == "launch" and not isinstance(value, LaunchConfig)
    if not isinstance(op, ops.Launch) or (reshapes and op.config.extent is None):
        raise refusal(f"the setting {knob.name!r} is for another node than this {op.kind}", item.line)
    if knob.setting == "registers":
        if op.code is None:
            raise refusal("the registers of a cuda.core kernel cannot be limited", item.line)
        options = dataclasses.replace(op.code.options, max_registers=value)
        return item._replace(op=op.replace(code=dataclasses.replace(op.code, options=options)))
    if not isinstance(value, LaunchConfig):
        value = config_from(keywords_of(op.config) | {"block" if reshapes else knob.setting: value})
    bounds = op.code.options.launch_bounds if op.code else ()
    if bounds and value.threads > bounds[0]:
        raise ValueError(f"{op.code} has launch_bounds of {bounds[0]} threads, not {value.threads}")
    return item._replace(op=op.replace(config=value))


def _chained(body: Body) -> Body:
    order = [item.serial for item in sorted_items(body) if not isinstance(item.op, ops.Read)]
    before = dict(zip(order[1:], order))
    return body._replace(
        items=tuple(
            item._replace(after=item.after | {before[item.serial]}) if item.serial in before else item
            for item in body.items
        )
    )


def apply(body: Body, choice: Choice) -> Body:
    """Return `body` with the settings of its nodes, and as a chain if that is chosen."""
    changes: dict[int, list[Knob]] = {}
    for knob in sorted((k for k in choice if k.nodes), key=lambda k: OF_NODES.index(k.setting)):
        for position in knob.nodes:
            changes.setdefault(position, []).append(knob)

    def visit(body: Body, positions: Iterator[int]) -> Body:
        items = []
        for item in body.items:
            for knob in changes.get(next(positions), ()):
                item = _set(item, knob, choice[knob])
            items.append(with_bodies(item, tuple(visit(inner, positions) for inner in bodies_of(item))))
        body = body._replace(items=tuple(items))
        return _chained(body) if whole(choice, "chain") else body

    return visit(body, itertools.count())
