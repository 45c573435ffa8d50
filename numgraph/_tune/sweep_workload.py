"""A sweep as the workload that is tuned."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from numgraph._errors import refusal
from numgraph._kernel import cache
from numgraph._measure.shorten import shorten
from numgraph._run.device import Device
from numgraph._run.values import defaults
from numgraph._settings.apply import Overrides
from numgraph._settings.configuration import Configuration, Setting, Tunable
from numgraph._settings.matching import fingerprint
from numgraph._sweep.family import Member
from numgraph._sweep.identity import identify
from numgraph._sweep.job import MOST_POINTS_AT_ONCE, Job, Study, frozen, pieces
from numgraph._sweep.model import Model
from numgraph._sweep.outcome import any_result
from numgraph._sweep.points import Points
from numgraph._sweep.result import Rows
from numgraph._sweep.solver import Request, Solver
from numgraph._sweep.strategies import STRATEGIES
from numgraph._tune.compare import written_names
from numgraph._tune.space import Domain, Space
from numgraph._tune.workload import Run, Workload

#: A trial runs the first points: at most so many, and as many as give so many bytes.
_MOST_POINTS, _MOST_BYTES = 4096, 2**28
_BATCHES, _STREAMS = (8, 32, 128, 512, 2048), (1, 2, 4, 8, 16)


class SweepRun:
    """It is timed by the clock, since transfers and the host's own work are part of a sweep."""

    def __init__(self, job: Job, study: Study, span: range, probes: Sequence[int]) -> None:
        """The points of `span` are timed and checked, and those of `probes` only checked."""
        self._solver, self._request, self._probes = Solver(job), Request(study, once=True), probes
        self._rows = Rows(span, study.schema)
        # The first run compiles and instantiates.
        self.time()
        if not any_result(self._rows.status):
            raise refusal(
                f"every point failed, so no result can be checked. The first was {self._rows.error}"
            )

    def time(self) -> float:
        began = time.perf_counter()
        self._solver.fill(self._request, self._rows)
        return time.perf_counter() - began

    def outputs(self) -> dict[str, np.ndarray]:
        job, schema = self._solver.job, self._request.study.schema
        probed = (Solver(job).fill(self._request, Rows(range(n, n + 1), schema)) for n in self._probes)
        parts = [self._rows, *probed]
        variables = {repr(name): np.concatenate([rows.variables[name] for rows in parts]) for name in schema}
        return {"the points' status": np.concatenate([rows.status for rows in parts])} | variables


class SweepWorkload(Workload):
    least_seconds = 0.04

    def __init__(
        self, model: Any, space: Space, outputs: Sequence[str] | None, device: Device, points: object
    ) -> None:
        self._points = Points(points)
        for name in space.arguments.keys() & self._points.axes.keys():
            raise ValueError(f"{name!r} is both an axis of points and a key of space")
        self._frozen = frozen(model)
        super().__init__(model, space, outputs, device)
        self.outputs = outputs or written_names(self.model({}))
        if not self.outputs:
            raise ValueError("the graph writes no named array, so a sweep has no outputs; give one a name=")
        study = self._untuned({})[1]
        self._span = range(min(study.points.size, _MOST_POINTS, max(1, _MOST_BYTES // study.point_bytes)))
        self.points = len(self._span)
        #: A point for each kind of graph that the timed points do not build.
        self._probes = [point for point in self._graphs({}).values() if point not in self._span]

    def _study(self, overrides: Overrides, *then: Callable[[Model], Model]) -> tuple[Job, Study]:
        job = Job(self._frozen, tuple(self.outputs or ()), None, self.device.label, "auto", True)
        job = job.overridden(overrides, *then)
        return job, Study(job, copy.copy(self._points))

    def _untuned(self, candidate: Configuration) -> tuple[Job, Study]:
        """Return the sweep with the arguments of `candidate`, and none of its other settings."""
        return self._study(self.overrides(candidate)._replace(configuration={}))

    def _build(self, candidate: Configuration) -> Model:
        study = self._untuned(candidate)[1]
        if study.first is None or not study.points.size:
            raise ValueError("points is empty, so there is no sweep to tune")
        return study.first

    def _identify(self, candidate: Configuration) -> str:
        job, study = self._untuned(candidate)
        compiled = (Member(model).structure for model in study.models(job))
        return cache.key_of(identify(job, study, self.device.label).to_json(), *compiled)

    def _graphs(self, candidate: Configuration) -> dict[str, int]:
        """Return the fingerprints of the sweep's graphs, each with the first point that has it."""
        job, study = self._untuned(candidate)
        found: dict[str, int] = {}
        for span in pieces([range(study.points.size if study.arguments else 1)], MOST_POINTS_AT_ONCE):
            combinations, which = study.combinations(span)
            for first in sorted(np.unique(which, return_index=True)[1].tolist()):
                model = self._noted(study.build(job, combinations[which[first]]))
                found.setdefault(fingerprint(model.body), span[first])
        return found

    def fingerprints(self, candidate: Configuration) -> list[str]:
        graphs = self._graphs(candidate).items()
        return sorted(graph for graph, point in graphs if point in self._span or point in self._probes)

    def prepare(self, candidate: Configuration, passes: int | None) -> Run:
        def shortened(model: Model) -> Model:
            return model._replace(body=shorten(model.body, passes, defaults(model.params)).body)

        return SweepRun(*self._study(self.overrides(candidate), shortened), self._span, self._probes)

    def precompile(self, candidates: Iterable[Configuration], passes: int | None) -> None:
        """Do nothing: what a sweep compiles depends on the strategy that it takes."""

    def domains(self, candidate: Configuration, passes: int | None) -> list[Domain]:
        size, limits = self.points, self.device.limits
        barred = ("auto",) if limits.warp > 1 else ("auto", "resident")
        found: dict[Setting, list[Any]] = {Setting.STRATEGY: [s for s in STRATEGIES if s not in barred]}
        if size > 1:
            found[Setting.BATCH] = [*(n for n in _BATCHES if n < size), size]
            found[Setting.STREAMS] = [n for n in _STREAMS if n <= min(size, limits.processors)]
        own = [Domain(Tunable.of_graph(k), tuple(values)) for k, values in found.items() if values]
        return own + super().domains(candidate, passes)
