"""What can be tuned, and a configuration: a value for some of it, with its forms in words and in JSON."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from numgraph import _checks as check
from numgraph._config import CLUSTER_POLICIES, LaunchConfig, TileShape


class Setting(enum.StrEnum):
    """The kinds of tunable. Saved tunings hold these values."""

    #: Its value is a block shape, or a whole `LaunchConfig`.
    LAUNCH = "launch"
    PRIORITY = "priority"
    CLUSTER_POLICY = "cluster_policy"
    REGISTERS = "registers"
    UNROLL = "unroll"
    CHAIN = "chain"
    #: Its value is a `TileShape` as plain tuples, or `()` for no tiles.
    TILE = "tile"
    #: An argument of the model function.
    ARGUMENT = "argument"
    STRATEGY = "strategy"
    BATCH = "batch"
    STREAMS = "streams"


#: The settings of kernel nodes, in the order of applying: a whole launch would undo those after it.
OF_NODES = (Setting.LAUNCH, Setting.PRIORITY, Setting.CLUSTER_POLICY, Setting.REGISTERS)


class Tunable(NamedTuple):
    """A tunable parameter. It has nodes exactly if its setting is in `OF_NODES`."""

    setting: Setting
    #: What the reports call it; of an argument, the argument's name.
    name: str
    #: The positions of its nodes, in `walk` order.
    nodes: tuple[int, ...] = ()

    @classmethod
    def of_graph(cls, setting: Setting) -> Tunable:
        return cls(setting, setting.value)


#: The tunables that differ from the untuned graph. An empty configuration is the untuned graph.
Configuration = Mapping[Tunable, Any]


def graph_setting(configuration: Configuration, setting: Setting, default: Any = None) -> Any:
    return configuration.get(Tunable.of_graph(setting), default)


def arguments_of(configuration: Configuration) -> dict[str, Any]:
    return {k.name: value for k, value in configuration.items() if k.setting is Setting.ARGUMENT}


def graph_key(configuration: Configuration) -> Hashable:
    """Return what is equal for configurations of one graph. An argument need not be hashable."""
    return frozenset((name, id(value)) for name, value in arguments_of(configuration).items())


def keywords_of(config: LaunchConfig) -> dict[str, Any]:
    """Return the keywords that make `config` again: of `cover` if they hold an extent."""
    unused = "extent" if config.extent is None else "grid"
    return {name: value for name, value in vars(config).items() if name != unused}


def config_from(keywords: dict[str, Any]) -> LaunchConfig:
    return LaunchConfig.cover(**keywords) if "extent" in keywords else LaunchConfig(**keywords)


def is_plain(value: Any) -> bool:
    """Whether JSON gives `value` back as it was."""
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def shown(value: Any) -> Any:
    """Return a value in the form that a table or a label takes."""
    if is_plain(value):
        return value
    if not isinstance(value, LaunchConfig):
        return getattr(value, "__name__", None) or str(value)
    return "[{}]".format(", ".join(f"{name}={v!r}" for name, v in keywords_of(value).items() if v))


def describe(configuration: Configuration) -> str:
    return ", ".join(f"{k.name}={shown(value)}" for k, value in configuration.items()) or "untuned"


def encode(configuration: Configuration) -> list[dict[str, Any]]:
    return [
        tunable._asdict()
        | {"value": keywords_of(value) if tunable.nodes and hasattr(value, "grid") else shown(value)}
        for tunable, value in sorted(configuration.items(), key=lambda pair: pair[0])
    ]


def with_tuples(value: Any) -> Any:
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def _tile(cells: Any, threads: Any, depth: Any, cluster: Any, single: Any, planes: Any) -> tuple[Any, ...]:
    sizes = (LaunchConfig(1, each).block for each in (cells, threads))
    numbers = check.integer(depth, "a tile's depth", 0), check.integer(cluster, "a tile's cluster", 1)
    return (
        *sizes,
        *numbers,
        check.flag(single, "a tile's single buffer"),
        check.integer(planes, "a tile's planes", 0),
    )


def tile_of(configuration: Configuration) -> TileShape | tuple[()] | None:
    value = graph_setting(configuration, Setting.TILE)
    return value and TileShape(*value)


def _value(setting: Setting, value: Any) -> Any:
    match setting:
        case Setting.LAUNCH:
            return config_from(value) if isinstance(value, dict) else LaunchConfig(1, value).block
        case Setting.PRIORITY:
            return check.integer(value, setting.value)
        case Setting.CLUSTER_POLICY:
            return check.choice(value, setting.value, CLUSTER_POLICIES)
        case Setting.CHAIN:
            return check.flag(value, setting.value)
        case Setting.TILE:
            return () if value == [] else _tile(*value)
        case Setting.STRATEGY:
            return check.text(value, setting.value)
        case Setting.ARGUMENT:
            return with_tuples(value)
    return check.integer(value, setting.value, 1)


def decode(entries: list[dict[str, Any]]) -> Configuration:
    configuration = {}
    for entry in entries:
        setting = Setting(check.choice(entry["setting"], "a setting", [s.value for s in Setting]))
        nodes = check.integers(entry["nodes"], "nodes", 0)
        if bool(nodes) != (setting in OF_NODES):
            raise ValueError(f"the setting {setting.value!r} cannot have the nodes {list(nodes)}")
        tunable = Tunable(setting, check.text(entry["name"], "name"), nodes)
        configuration[tunable] = _value(setting, entry["value"])
    return configuration
