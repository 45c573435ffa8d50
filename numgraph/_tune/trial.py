"""The record of one candidate, and its form in JSON."""

from __future__ import annotations

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._config import CLUSTER_POLICIES, LaunchConfig
from numgraph._tune.choice import OF_NODES, OF_WHOLE, Choice, Knob, config_from, keywords_of

#: Each status, and the word that the T4 format has for it.
STATUSES = {
    "ok": "correct",
    "slow": "correct",
    "wrong": "correctness",
    "cannot compile": "compile",
    "cannot run": "runtime",
}


@dataclass
class Trial:
    choice: Choice
    status: str
    reason: str = ""
    samples: tuple[float, ...] = ()
    #: The seconds that it took to compile and instantiate, and those that the whole trial took.
    setup: float = 0.0
    cost: float = 0.0
    cached: bool = False

    @property
    def correct(self) -> bool:
        return self.status in ("ok", "slow")

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples else math.nan

    @property
    def spread(self) -> float:
        """The distance between the quartiles."""
        return float(np.ptp(np.percentile(self.samples, (25, 75)))) if len(self.samples) > 1 else math.nan

    def measured(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "choice"}

    @classmethod
    def read(cls, choice: Choice, fields: dict[str, Any]) -> Trial:
        check.choice(fields["status"], "a trial's status", STATUSES)
        return dataclasses.replace(cls(choice, **fields), samples=tuple(map(float, fields["samples"])))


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


def describe(choice: Choice) -> str:
    return ", ".join(f"{knob.name}={shown(value)}" for knob, value in choice.items()) or "untuned"


def encode(choice: Choice) -> list[dict[str, Any]]:
    return [
        knob._asdict()
        | {"value": keywords_of(value) if knob.nodes and hasattr(value, "grid") else shown(value)}
        for knob, value in sorted(choice.items(), key=lambda pair: pair[0])
    ]


def with_tuples(value: Any) -> Any:
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def _value(setting: str, value: Any) -> Any:
    match setting:
        case "launch":
            return config_from(value) if isinstance(value, dict) else LaunchConfig(1, value).block
        case "priority":
            return check.integer(value, setting)
        case "cluster_policy":
            return check.choice(value, setting, CLUSTER_POLICIES)
        case "chain":
            return check.flag(value, setting)
        case "strategy":
            return check.text(value, setting)
        case "argument":
            return with_tuples(value)
    return check.integer(value, setting, 1)


def decode(entries: list[dict[str, Any]]) -> Choice:
    choice = {}
    for entry in entries:
        setting = check.choice(entry["setting"], "a setting", (*OF_NODES, *OF_WHOLE))
        nodes = check.integers(entry["nodes"], "nodes", 0)
        if bool(nodes) != (setting in OF_NODES):
            raise ValueError(f"the setting {setting!r} cannot have the nodes {list(nodes)}")
        choice[Knob(setting, check.text(entry["name"], "name"), nodes)] = _value(setting, entry["value"])
    return choice
