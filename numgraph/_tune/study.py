"""A sweep whose graphs take the settings of a tuning, or of a candidate for one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from numgraph._sweep.job import Job, Study
from numgraph._sweep.model import Model
from numgraph._sweep.points import Points
from numgraph._sweep.strategies import Tuned
from numgraph._tune.choice import Choice, whole


class Adjustment(NamedTuple):
    """It can be sent to another process."""

    change: Callable[[Model], Model]
    choice: Choice
    arguments: dict[str, Any]

    def job(self, job: Job) -> Job:
        strategy = whole(self.choice, "strategy", job.strategy)
        if job.strategy not in ("auto", strategy):
            raise ValueError(
                f"strategy is {job.strategy!r}, but the tuning chose {strategy!r}; leave one out"
            )
        if isinstance(job.model, Model):
            return job._replace(model=self.change(job.model), strategy=strategy)
        parameters = inspect.signature(job.model).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        arguments = {name: v for name, v in self.arguments.items() if takes_any or name in parameters}
        return job._replace(model=functools.partial(job.model, **arguments), strategy=strategy)


class TunedStudy(Study):
    """The study of a job that came from `adjustment.job`."""

    def __init__(self, job: Job, points: Points, adjustment: Adjustment) -> None:
        self._change = adjustment.change
        self.tuned = Tuned(*(whole(adjustment.choice, name) for name in ("unroll", "streams", "batch")))
        super().__init__(job, points)

    def _make(self, job: Job, positions: dict[str, int]) -> Model:
        model = super()._make(job, positions)
        return model if isinstance(job.model, Model) else self._change(model)
