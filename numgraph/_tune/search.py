"""Chooses which candidates to try within the budget."""

from __future__ import annotations

import enum
import itertools
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from numgraph._errors import Error
from numgraph._settings.configuration import Configuration, Setting, Tunable, encode, graph_key
from numgraph._tune.evaluator import LEAST_GAIN, Evaluator
from numgraph._tune.space import Domain
from numgraph._tune.trial import Trial, TrialStatus

#: The shares of the budget by which combinations must end, and all but the final.
_COMBINED_BY, _SEARCHED_BY = 0.65, 0.85
#: Combinations are begun if those fit of each tunable's best so many values within this ratio of its best.
_CONTENDERS, _CLOSE = 3, 1.1
#: A candidate within this ratio of the best is promising, and its round costs as much as so many trials.
_PROMISING, _ROUND_COST = 1.25, 3
#: So many candidates are compiled side by side.
_WIDTH = min(os.cpu_count() or 1, 16)
#: Stands for a tunable's untuned value.
UNTUNED = object()

#: For each tunable: its values, the fastest first, each with the seconds that it took.
Ranking = dict[Tunable, list[tuple[float, Any]]]


class SearchStatus(enum.StrEnum):
    """How far a search came. `Tuning.search` shows these values."""

    EXHAUSTIVE = "exhaustive"
    NODE_BY_NODE = "node by node"
    OUT_OF_TIME = "out of time"
    INTERRUPTED = "interrupted"


class OutOfTime(Exception):
    pass


def changed(candidate: Configuration, changes: dict[Tunable, Any]) -> Configuration:
    return {tunable: value for tunable, value in {**candidate, **changes}.items() if value is not UNTUNED}


def _key(candidate: Configuration) -> Hashable:
    # An argument can be anything, and need not be hashable.
    return frozenset((k, id(v) if k.setting is Setting.ARGUMENT else v) for k, v in candidate.items())


def score(trial: Trial) -> float:
    return trial.seconds if trial.correct else math.inf


def _combinations(ranking: Ranking) -> Iterator[dict[Tunable, Any]]:
    """Yield every combination. The more a value lost by itself, the later it comes in."""
    taken = {tunable: [values[0][1]] for tunable, values in ranking.items()}
    yield {tunable: values[0] for tunable, values in taken.items()}
    rest = [(s / values[0][0], k, value) for k, values in ranking.items() for s, value in values[1:]]
    for _, tunable, value in sorted(rest, key=lambda entry: entry[0]):
        rows = itertools.product(*(taken | {tunable: [value]}).values())
        yield from (dict(zip(taken, row)) for row in rows)
        taken[tunable].append(value)


class Search:
    """First each tunable by itself, the costliest first; then all combinations, or as many as fit."""

    def __init__(
        self, evaluator: Evaluator, began: float, budget: float, report: Callable[[Search], None]
    ) -> None:
        self.evaluator, self.workload, self._report = evaluator, evaluator.workload, report
        self.budget, self.end = budget, began + budget
        self.deadline, self._combined_by = began + budget * _SEARCHED_BY, began + budget * _COMBINED_BY
        self._tried: dict[Hashable, Trial] = {}
        #: The seconds of all trials, and the candidates whose compiling is among those but are untried.
        self._cost, self._ahead = 0.0, 0
        #: The fastest correct trial so far.
        self.best: Trial
        #: What each graph's tunables did by themselves, under its `graph_key`.
        self.rankings: dict[Hashable, Ranking] = {}
        self.status = SearchStatus.EXHAUSTIVE
        self.has_tunables = True

    @property
    def trials(self) -> list[Trial]:
        """In the order in which they were made. The first is of the untuned graph."""
        return list(self._tried.values())

    @property
    def _mean_cost(self) -> float:
        return self._cost / (len(self._tried) + self._ahead)

    def fits(self, count: int, deadline: float | None = None) -> bool:
        """Whether there is time for so many more trials."""
        deadline = self.deadline if deadline is None else deadline
        return time.perf_counter() + count * self._mean_cost <= deadline

    def is_promising(self, seconds: float, best: float) -> bool:
        # A very short run is mostly the noise of its launch.
        return seconds <= _PROMISING * best + self.workload.least_seconds / 50

    def promising(self, ranking: Ranking) -> dict[Tunable, list[Any]]:
        return {k: [v for s, v in row if self.is_promising(s, row[0][0])] for k, row in ranking.items()}

    def replayed(self, what: Any, decide: Callable[[], Any]) -> Any:
        """Make a decision that depends on the clock, or repeat that of an earlier call in the same position.

        Cached trials take no time, so a second call would otherwise spend its whole budget on new ones.
        """
        position = len(self._tried), sum(sum(trial.samples) for trial in self._tried.values())
        return self.evaluator.memoized((what, self.budget, position), [], decide)[0]

    def attempt(self, candidates: Sequence[Configuration], deadline: float | None = None) -> list[Trial]:
        """Return the trial of each candidate, making those that are missing."""
        fresh, compiled = [c for c in candidates if _key(c) not in self._tried], 0

        def compile_ahead() -> None:
            nonlocal compiled
            if n >= compiled and self.fits(len(fresh[n : n + _WIDTH]), deadline):
                compiled, self._ahead = n + _WIDTH, len(fresh[n : n + _WIDTH])
                self.workload.precompile(fresh[n:compiled], self.evaluator.passes)

        for n, candidate in enumerate(fresh):
            if not self.fits(1, deadline):
                raise OutOfTime
            self._add(self.evaluator.trial(candidate, self.best.seconds, compile_ahead))
            self._report(self)
        return [self._tried[_key(candidate)] for candidate in candidates]

    def _add(self, trial: Trial) -> None:
        self.best = min(self.best, trial, key=score) if self._tried else trial
        self._tried[_key(trial.configuration)] = trial
        self._cost, self._ahead = self._cost + trial.cost, max(self._ahead - 1, 0)

    def _scan(self, start: Trial, domains: Sequence[Domain]) -> Ranking:
        """Try each value of one tunable after another, going on from what gains."""
        ranking = {}
        for tunable, others in domains:
            values = [UNTUNED, *others]
            trials = self.attempt([changed(start.configuration, {tunable: value}) for value in values])
            # A node's setting that was wrong once could pass in a combination only by luck.
            barred = TrialStatus.WRONG if tunable.nodes else None
            kept = [(score(t), v) for t, v in zip(trials, values) if t.status is not barred]
            ranking[tunable] = sorted(kept, key=lambda pair: pair[0])
            if score(best := min(trials, key=score)) * LEAST_GAIN < score(start):
                start = best
        return ranking

    def _combine(self, start: Configuration, ranking: Ranking) -> None:
        candidates = (changed(start, row) for row in _combinations(ranking))
        fresh, before = (c for c in candidates if _key(c) not in self._tried), len(self._tried)
        close = [sum(s <= _CLOSE * v[0][0] for s, _ in v[:_CONTENDERS]) for v in ranking.values()]

        def go_on() -> tuple[int, bool]:
            rounds = _ROUND_COST * self._mean_cost * sum(map(len, self.promising(ranking).values()))
            deadline = min(self._combined_by, self.deadline - rounds)
            with suppress(OutOfTime):
                if self.fits(math.prod(close), deadline):
                    while some := list(itertools.islice(fresh, _WIDTH)):
                        self.attempt(some, deadline)
                    return len(self._tried), True
            return len(self._tried), False

        if len(ranking) > 1:
            count, whole = self.replayed(("combinations", encode(start)), go_on)
            if len(self._tried) == before:
                self.attempt(list(itertools.islice(fresh, count - before)))
            if not whole:
                self.status = SearchStatus.NODE_BY_NODE

    def _domains(self, candidate: Configuration) -> list[Domain]:
        """List a graph's tunables: those that decide most first, and among nodes the costliest."""
        domains, costs = self.workload.domains(candidate, self.evaluator.passes), {}
        if len({domain.tunable.nodes for domain in domains} - {()}) > 1 and self.fits(2):
            # One pass of a loop may leave a state that later nodes cannot take. Program order will do.
            with suppress(Error):
                measure = partial(self.workload.costs, candidate)
                costs = dict(self.evaluator.memoized("costs", [candidate], measure)[0])

        def rank(domain: Domain) -> tuple[int, float]:
            setting, _, nodes = domain.tunable
            stage = {Setting.STRATEGY: 0, Setting.TILE: 1, Setting.LAUNCH: 2, Setting.PRIORITY: 4}.get(
                setting, 3
            )
            return stage, (-sum(costs.get(n, 0.0) for n in nodes) if nodes else -math.inf)

        return sorted(domains, key=rank)

    def run(self) -> None:
        self._add(self.evaluator.trial({}, math.inf))
        arguments = self.workload.argument_domains()
        scanned: list[Configuration] = []
        try:
            self._combine({}, self._scan(self.best, arguments))
            # Arguments change the graph, and so its tunables. The graph that is fastest as built comes first.
            for start in sorted((t for t in self.trials if t.correct), key=score):
                domains = self._domains(start.configuration)
                self.has_tunables = bool(arguments or domains)
                count = sum(len(domain.values) for domain in domains)
                if scanned and count and not self.replayed(("scan", count), partial(self.fits, count)):
                    self.status = SearchStatus.NODE_BY_NODE
                    break
                self.rankings[graph_key(start.configuration)] = self._scan(start, domains)
                scanned.append(start.configuration)
            for candidate in scanned:
                self._combine(candidate, self.rankings[graph_key(candidate)])
        except OutOfTime:
            self.status = SearchStatus.OUT_OF_TIME
