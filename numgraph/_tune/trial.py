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
from numgraph._settings.configuration import Configuration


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
