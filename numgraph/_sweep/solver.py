"""Computes ranges of points, for a graph or for a function that builds one for each of some values."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from numgraph._devices import open_device
from numgraph._graph.arrays import ArrayRef
from numgraph._plan.steps import Settings
from numgraph._run.device import arithmetic_of
from numgraph._sweep.engine import Engine, Plan
from numgraph._sweep.family import Family, Member
from numgraph._sweep.job import MOST_POINTS_AT_ONCE, Job, Study, pieces
from numgraph._sweep.lane import Batch, Columns
from numgraph._sweep.model import Model
from numgraph._sweep.outcome import Outcome, finish
from numgraph._sweep.recipe import Recipe
from numgraph._sweep.result import Rows
from numgraph._sweep.reuse import leave_spare, plans_of, take_spare
from numgraph._sweep.strategies import Choice, Strategy, choose

#: The graphs of a model function are built so many at a time, or as many as hold so many bytes.
_MOST_MEMBERS, _MOST_BYTES = 1024, 2**28
_KEPT_ENGINES, _MANY_POINTS = 8, 256
#: The most memory that a single sweep leaves in place for the next.
_MOST_SPARE_BYTES = 2**28


@dataclass
class Request:
    """One call of a sweep. The solver that serves it adds what that took."""

    study: Study
    #: Whether no larger call will follow, so that engines may be sized for this one.
    once: bool
    #: The first choice of each strategy that was used.
    choices: dict[str, Choice] = field(default_factory=dict)
    compiles: int = 0
    #: Whether points should be handed over as they end, before the others of their batch.
    early: bool = False
    #: It is called again and again while the solver waits.
    idle: Callable[[], object] = bool


class PointSolver(Protocol):
    """Computes the points of one job, in this process or in others."""

    #: Of the device.
    label: str
    name: str

    def solve(self, request: Request, spans: Sequence[range]) -> Generator[Outcome]:
        """Yield outcomes, each valid until the next."""

    def close(self) -> None: ...

    def hand_on(self) -> None:
        """After a single sweep that has ended well: leave what the next one of the same graph can use."""
        self.close()

    def fill(self, request: Request, rows: Rows) -> Rows:
        with closing(self.solve(request, [rows.span])) as outcomes:
            for outcome in outcomes:
                rows.put(outcome)
        return rows


class Solver(PointSolver):
    """Keeps the engines of one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.device = open_device(job.device)
        self.label, self.name = self.device.label, self.device.name
        self.arithmetic = arithmetic_of(self.device, job.specialize)
        #: The least recently used comes first.
        self._engines: OrderedDict[Hashable, Engine] = OrderedDict()
        #: For the engine of each family: the values that are built into it.
        self._fixed: dict[Hashable, tuple[bytes | None, ...]] = {}
        self._stubs: set[Any] = set()
        #: An engine that a later sweep could use as it is, with all that it was made from.
        self._reusable: tuple[Hashable, Engine] | None = None

    def solve(self, request: Request, spans: Sequence[range]) -> Generator[Outcome]:
        study = request.study
        batches: Any
        if isinstance(self.job.model, Model):
            key = frozenset(study.swept)
            if key not in self._engines:
                recipe = functools.partial(self._recipe, request, self.job.model, [], {})
                self._add_engine(request, key, recipe, sum(map(len, spans)))
            # An interruption can leave gaps all over a store.
            groups: Sequence[Any] = (
                spans if len(spans) < 2 else [np.concatenate([np.array(s) for s in spans])]
            )
            batches = self._use_engine(request, key).run(groups, study.columns, request.idle)
        else:
            # Families finish their points out of order, and a store holds those until their chunk is whole.
            window = max(1, min(MOST_POINTS_AT_ONCE, _MOST_BYTES // study.point_bytes))
            batches = (batch for span in pieces(spans, window) for batch in self._by_family(request, span))
        # If `post` raises, its traceback must not keep the lanes running.
        post = study.bound(self.job.post)
        with closing(batches):
            for batch in batches:
                yield finish(batch, post, self.arithmetic)
                request.idle()

    def hand_on(self) -> None:
        if self._reusable is not None and self._reusable[1].nbytes <= _MOST_SPARE_BYTES:
            leave_spare(self.job.model, *self._reusable)
        self.close()

    def close(self) -> None:
        self._engines.clear()
        self._reusable = None

    def _recipe(self, request: Request, model: Model, swept: list[str], given: dict[str, ArrayRef]) -> Recipe:
        """`swept` and `given` are the parameters and arrays that vary besides the study's axes."""
        study = request.study
        arrays = {name: model.named[name] for name in study.points.arrays}
        params = [name for name in study.swept if name not in arrays]
        return Recipe(model, self.job.outputs, [*swept, *params], given | arrays, request.early)

    def _add_engine(self, request: Request, key: Hashable, recipe: Callable[[], Recipe], points: int) -> None:
        while len(self._engines) >= _KEPT_ENGINES:
            self._fixed.pop(self._engines.popitem(last=False)[0], None)
        job, size, limits = self.job, points if request.once else None, self.device.limits
        # Tiles are chosen for the first call, and also for the many points that a later one may bring.
        expected = max(points, 1), max(points, 1 if request.once else _MANY_POINTS)
        settings = Settings(job.specialize, job.checks, job.optimize, points=expected, tile=job.tuned.tile)
        plans = plans_of(job.model) if isinstance(job.model, Model) else {}
        which = (
            tuple(request.study.swept),
            job.outputs,
            job.strategy,
            limits,
            settings,
            size,
            job.tuned.unroll,
            request.early,
        )
        if (plan := plans.pop(which, None)) is None:
            made, wanted = recipe(), Strategy(job.strategy)
            plan = Plan(made, *choose(wanted, made, limits, settings, size, job.tuned.unroll, self._room))
        made_from = which, job.tuned, id(self.device)
        engine = take_spare(job.model, made_from) or Engine(plan, self.device, size, job.tuned)
        self._engines[key] = engine
        # A plan that was made with a warning is made again, so that the warning is too.
        if job.strategy in (Strategy.AUTO, plan.choice.strategy) and not job.checks:
            plans[which] = plan
            self._reusable = (made_from, engine) if isinstance(job.model, Model) else None
        for old in list(plans)[:-_KEPT_ENGINES]:
            plans.pop(old, None)
        request.compiles += len(engine.stubs - self._stubs)
        self._stubs |= engine.stubs

    def _room(self) -> int:
        """A point's own state, and its first contents, take at least as much again as the passes add."""
        return self.device.free_bytes() // 4

    def _use_engine(self, request: Request, key: Hashable) -> Engine:
        self._engines.move_to_end(key)
        request.choices.setdefault(self._engines[key].choice.strategy, self._engines[key].choice)
        return self._engines[key]

    def _by_family(self, request: Request, span: range) -> Iterator[Batch]:
        combinations, which = request.study.combinations(span)
        for members in self._alike(request.study, combinations):
            yield from self._run_family(request, members, span, which)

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
        self, request: Request, numbered: dict[int, Member], span: range, which: np.ndarray
    ) -> Iterator[Batch]:
        study, numbers, members = request.study, np.array(list(numbered)), list(numbered.values())
        chosen = np.flatnonzero(np.isin(which, numbers)) + span.start
        key = members[0].kind, frozenset(study.swept)
        family = Family(members, study.swept, self._fixed.get(key))
        if key not in self._engines or family.fixed != self._fixed[key]:
            self._engines.pop(key, None)
            self._add_engine(
                request, key, functools.partial(self._recipe, request, *family.model()), len(chosen)
            )
            self._fixed[key] = family.fixed

        def columns(part: np.ndarray) -> Columns:
            positions = np.searchsorted(numbers, which[part - span.start])
            return {**study.columns(part), **family.columns(positions)}

        return self._use_engine(request, key).run([chosen], columns, request.idle)
