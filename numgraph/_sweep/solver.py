"""Computes ranges of points, for a graph or for a function that builds one for each of some values."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from numgraph._devices import open_device
from numgraph._graph.arrays import ArrayRef
from numgraph._plan.steps import Settings
from numgraph._run.device import arithmetic_of
from numgraph._sweep.engine import Batch, Columns, Engine
from numgraph._sweep.family import Family, Member
from numgraph._sweep.job import MOST_POINTS_AT_ONCE, Job, Study, pieces
from numgraph._sweep.model import Model
from numgraph._sweep.outcome import Outcome, finish
from numgraph._sweep.recipe import Recipe
from numgraph._sweep.result import Rows

#: The graphs of a model function are built so many at a time, or as many as hold so many bytes.
_MOST_MEMBERS, _MOST_BYTES = 1024, 2**28
_KEPT_ENGINES = 8


@dataclass
class Report:
    """What a call of a sweep took."""

    #: The strategies that were used, each with the reason why no faster one was.
    choices: dict[str, str] = field(default_factory=dict)
    compiles: int = 0


class PointSolver(Protocol):
    """Computes the points of one job, in this process or in others."""

    #: Of the device.
    label: str
    name: str

    def solve(self, study: Study, spans: Iterable[range], report: Report, once: bool) -> Generator[Outcome]:
        """Yield outcomes, each valid until the next. With `once`, no larger call will follow."""

    def close(self) -> None: ...


class Solver:
    """Keeps the engines of one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.device = open_device(job.device)
        self.label, self.name = self.device.label, self.device.name
        self.arithmetic = arithmetic_of(self.device, job.specialize)
        self._engines: OrderedDict[Hashable, Engine] = OrderedDict()
        #: For the engine of each family: the values that are built into it.
        self._fixed: dict[Hashable, tuple[bytes | None, ...]] = {}
        self._forms: set[Any] = set()

    def solve(self, study: Study, spans: Iterable[range], report: Report, once: bool) -> Generator[Outcome]:
        spans = list(spans)
        batches: Any
        if isinstance(self.job.model, Model):
            key, size = frozenset(study.swept), sum(map(len, spans)) if once else None
            if key not in self._engines:
                self._add_engine(key, study, self.job.model, [], {}, size, report)
            batches = self._use_engine(key, report).run(spans, study.columns)
        else:
            # Families finish their points out of order, and a store holds those until their chunk is whole.
            window = max(1, min(MOST_POINTS_AT_ONCE, _MOST_BYTES // study.point_bytes))
            batches = (
                b for span in pieces(spans, window) for b in self._by_family(study, span, report, once)
            )
        # If `post` raises, its traceback must not keep the lanes running.
        with closing(batches):
            for batch in batches:
                yield finish(batch, self.job.post, self.arithmetic)

    def fill(self, rows: Rows, study: Study, report: Report, once: bool) -> str | None:
        """Compute the points of `rows`. Return what went wrong at the first that failed."""
        error = None
        with closing(self.solve(study, [rows.span], report, once)) as outcomes:
            for outcome in outcomes:
                rows.put(outcome)
                error = error or outcome.error
        return error

    def close(self) -> None:
        self._engines.clear()

    def _add_engine(
        self,
        key: Hashable,
        study: Study,
        model: Model,
        swept: list[str],
        given: dict[str, ArrayRef],
        size: int | None,
        report: Report,
    ) -> None:
        """`swept` and `given` are the parameters and arrays that vary besides the study's axes."""
        while len(self._engines) >= _KEPT_ENGINES:
            self._fixed.pop(self._engines.popitem(last=False)[0], None)
        arrays = {name: model.named[name] for name in study.points.arrays}
        params = [name for name in study.swept if name not in arrays]
        recipe = Recipe(model, self.job.outputs, [*swept, *params], given | arrays)
        settings = Settings(self.job.specialize, checked=self.job.checks, optimize=self.job.optimize)
        engine = Engine(recipe, self.device, self.job.strategy, settings, size, self.job.tuned)
        self._engines[key] = engine
        report.compiles += len(engine.forms - self._forms)
        self._forms |= engine.forms

    def _use_engine(self, key: Hashable, report: Report) -> Engine:
        self._engines.move_to_end(key)
        report.choices.setdefault(*self._engines[key].choice)
        return self._engines[key]

    def _by_family(self, study: Study, span: range, report: Report, once: bool) -> Iterator[Batch]:
        combinations, which = study.combinations(span)
        for members in self._alike(study, combinations):
            yield from self._run_family(study, members, span, which, report, once)

    def _alike(self, study: Study, combinations: list[dict[str, int]]) -> Iterator[dict[int, Member]]:
        """Build the graphs, and yield those of one kind together, each under its combination's number."""
        groups: dict[Hashable, dict[int, Member]] = {}
        count = held = 0
        for number, positions in enumerate(combinations):
            member = Member(study.build(self.job, positions))
            groups.setdefault(member.kind, {})[number] = member
            count, held = count + 1, held + sum(storage.nbytes for storage in member.storages)
            if count == _MOST_MEMBERS or held >= _MOST_BYTES:
                yield from groups.values()
                groups, count, held = {}, 0, 0
        yield from groups.values()

    def _run_family(
        self,
        study: Study,
        numbered: dict[int, Member],
        span: range,
        which: np.ndarray,
        report: Report,
        once: bool,
    ) -> Iterator[Batch]:
        numbers, members = np.array(list(numbered)), list(numbered.values())
        chosen = np.flatnonzero(np.isin(which, numbers)) + span.start
        key = members[0].kind, frozenset(study.swept)
        family = Family(members, study.swept, self._fixed.get(key))
        if key not in self._engines or family.fixed != self._fixed[key]:
            self._engines.pop(key, None)
            self._add_engine(key, study, *family.model(), len(chosen) if once else None, report)
            self._fixed[key] = family.fixed

        def columns(part: np.ndarray) -> Columns:
            return {
                **study.columns(part),
                **family.columns(np.searchsorted(numbers, which[part - span.start])),
            }

        return self._use_engine(key, report).run([chosen], columns)
