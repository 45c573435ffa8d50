"""The record of one candidate, and its form in JSON."""

from __future__ import annotations

import dataclasses
import enum
import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._config import CLUSTER_POLICIES, LaunchConfig
from numgraph._settings.configuration import (
    OF_NODES,
    Configuration,
    Setting,
    Tunable,
    config_from,
    keywords_of,
)


class TrialStatus(enum.StrEnum):
    """Tables and saved tunings show these values."""

    OK = "ok"
    #: Correct, but given up after few samples.
    SLOW = "slow"
    WRONG = "wrong"
    CANNOT_COMPILE = "cannot compile"
    CANNOT_RUN = "cannot run"


@dataclass
class Trial:
    configuration: Configuration
    status: TrialStatus
    reason: str = ""
    samples: tuple[float, ...] = ()
    #: The seconds that it took to compile and instantiate, and those that the whole trial took.
    setup: float = 0.0
    cost: float = 0.0
    cached: bool = False

    @property
    def correct(self) -> bool:
        return self.status in (TrialStatus.OK, TrialStatus.SLOW)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples else math.nan

    @property
    def spread(self) -> float:
        """The distance between the quartiles."""
        return float(np.ptp(np.percentile(self.samples, (25, 75)))) if len(self.samples) > 1 else math.nan

    def measured(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "configuration"}

    @classmethod
    def read(cls, configuration: Configuration, fields: dict[str, Any]) -> Trial:
        status = check.choice(fields["status"], "a trial's status", [s.value for s in TrialStatus])
        samples = tuple(map(float, fields["samples"]))
        return dataclasses.replace(cls(configuration, **fields), status=TrialStatus(status), samples=samples)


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
