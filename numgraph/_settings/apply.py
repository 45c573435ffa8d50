"""How a configuration changes a graph and the settings of its program."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numgraph._config import LaunchConfig
from numgraph._errors import refusal, warn
from numgraph._graph import ops
from numgraph._graph.blueprint import (
    Blueprint,
    Body,
    Item,
    bodies_of,
    map_items,
    sorted_items,
    walk,
    with_bodies,
)
from numgraph._plan.steps import Settings
from numgraph._settings.configuration import (
    OF_NODES,
    Configuration,
    Setting,
    Tunable,
    config_from,
    graph_setting,
    keywords_of,
    tile_of,
)
from numgraph._settings.matching import fitting_part


def _set(item: Item, tunable: Tunable, value: Any) -> Item:
    op = item.op
    reshapes = tunable.setting is Setting.LAUNCH and not isinstance(value, LaunchConfig)
    if not isinstance(op, ops.Launch) or (reshapes and op.config.extent is None):
        raise refusal(f"the setting {tunable.name!r} is for another node than this {op.kind}", item.line)
    if tunable.setting is Setting.REGISTERS:
        if op.code is None:
            raise refusal("the registers of a cuda.core kernel cannot be limited", item.line)
        options = dataclasses.replace(op.code.options, max_registers=value)
        return item._replace(op=op.replace(code=dataclasses.replace(op.code, options=options)))
    if not isinstance(value, LaunchConfig):
        value = config_from(keywords_of(op.config) | {"block" if reshapes else tunable.setting.value: value})
    bounds = op.code.options.launch_bounds if op.code else ()
    if bounds and value.threads > bounds[0]:
        raise ValueError(f"{op.code} has launch_bounds of {bounds[0]} threads, not {value.threads}")
    return item._replace(op=op.replace(config=value))


def _chained(body: Body) -> Body:
    order = [item.serial for item in sorted_items(body) if not item.op.hidden]
    before = dict(zip(order[1:], order))
    items = (i._replace(after=i.after | {before[i.serial]}) if i.serial in before else i for i in body.items)
    return body._replace(items=tuple(items))


def apply(body: Body, configuration: Configuration) -> Body:
    """Return `body` with the settings of its nodes, and as a chain if that is chosen."""
    changes: dict[int, list[Tunable]] = {}
    for tunable in sorted((k for k in configuration if k.nodes), key=lambda k: OF_NODES.index(k.setting)):
        for position in tunable.nodes:
            changes.setdefault(position, []).append(tunable)

    def visit(body: Body, positions: Iterator[int]) -> Body:
        items = []
        for item in body.items:
            for tunable in changes.get(next(positions), ()):
                item = _set(item, tunable, configuration[tunable])
            items.append(with_bodies(item, tuple(visit(inner, positions) for inner in bodies_of(item))))
        body = body._replace(items=tuple(items))
        return _chained(body) if graph_setting(configuration, Setting.CHAIN) else body

    return visit(body, itertools.count())


class Overrides(NamedTuple):
    """All that an executable or a sweep needs of a tuning or of a candidate. It can be pickled."""

    configuration: Configuration
    #: For the model function: every argument that was in the space, changed or not.
    arguments: dict[str, Any]
    device_name: str
    #: The fingerprints of the graphs that it was checked on. A candidate, which is yet to be, has `None`.
    graphs: Sequence[str] | None = None

    def body(self, body: Body) -> Body:
        """Return `body` with the settings, or refuse a graph that they were not checked on."""
        if self.graphs is None:
            return apply(body, self.configuration)
        return apply(body, fitting_part(self.configuration, self.graphs, body, self.arguments))

    def settings(self, settings: Settings) -> Settings:
        unroll = graph_setting(self.configuration, Setting.UNROLL, settings.unroll)
        return dataclasses.replace(settings, unroll=unroll, tile=tile_of(self.configuration))

    def warn_if_elsewhere(self, device_name: str) -> None:
        if device_name != self.device_name:
            warn(f"this tuning was measured on {self.device_name}, and may not suit {device_name}")


class WrittenLaunches:
    """The launches that a tuning has replaced. A checkpoint knows its graph by those."""

    def __init__(self) -> None:
        self._by_tuned: dict[tuple[int, LaunchConfig], LaunchConfig] = {}

    def note(self, written: Body, tuned: Body) -> None:
        for old, new in zip(walk(*written.items), walk(*tuned.items), strict=True):
            if isinstance(old.op, ops.Launch) and isinstance(new.op, ops.Launch):
                self._by_tuned[new.serial, new.op.config] = old.op.config

    def restored(self, blueprint: Blueprint) -> Blueprint:
        """Undo the tuning's launches, which have been checked to leave the results as they are."""

        def undo(item: Item) -> Item:
            if not isinstance(op := item.op, ops.Launch):
                return item
            return item._replace(
                op=op.replace(config=self._by_tuned.get((item.serial, op.config), op.config))
            )

        return blueprint._replace(body=map_items(blueprint.body, undo)) if self._by_tuned else blueprint
