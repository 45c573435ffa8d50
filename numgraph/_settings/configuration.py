"""What can be tuned, and a configuration: a value for some of it."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from numgraph._config import LaunchConfig


class Setting(enum.StrEnum):
    """The kinds of tunable. Saved tunings hold these values."""

    #: Its value is a block shape, or a whole `LaunchConfig`.
    LAUNCH = "launch"
    PRIORITY = "priority"
    CLUSTER_POLICY = "cluster_policy"
    REGISTERS = "registers"
    UNROLL = "unroll"
    CHAIN = "chain"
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
