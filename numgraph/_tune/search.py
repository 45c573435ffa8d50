"""Chooses which candidates to try within the budget."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from numgraph._errors import Error
from numgraph._tune.choice import Choice, Knob, graph_key
from numgraph._tune.judge import LEAST_GAIN, Judge
from numgraph._tune.space import Option
from numgraph._tune.trial import Trial, encode

#: The shares of the budget by which combinations must end, and all but the final.
_COMBINED_BY, _SEARCHED_BY = 0.65, 0.85
#: Combinations are begun if those fit of each knob's best so many values within this ratio of its best.
_CONTENDERS, _CLOSE = 3, 1.1
#: A candidate within this ratio of the best has hope, and its heat costs as much as so many trials.
_HOPE, _HEAT_COST = 1.25, 3
#: So many candidates are compiled side by side.
_WIDTH = min(os.cpu_count() or 1, 16)
#: Stands for a knob's untuned value.
UNTUNED = object()

#: For each knob: its values, the fastest first, each with the seconds that it took.
Ranking = dict[Knob, list[tuple[float, Any]]]


class OutOfTime(Exception):
    pass


def changed(choice: Choice, changes: dict[Knob, Any]) -> Choice:
    return {knob: value for knob, value in {**choice, **changes}.items() if value is not UNTUNED}


def _key(choice: Choice) -> Any:
    # An argument can be anything, and need not be hashable.
    return frozenset((k, id(value) if k.setting == "argument" else value) for k, value in choice.items())


def score(trial: Trial) -> float:
    return trial.seconds if trial.correct else math.inf


def _combinations(ranking: Ranking) -> Iterator[dict[Knob, Any]]:
    """Yield every combination. The more a value lost by itself, the later it comes in."""
    taken = {knob: [values[0][1]] for knob, values in ranking.items()}
    yield {knob: values[0] for knob, values in taken.items()}
    rest = [(s / values[0][0], knob, value) for knob, values in ranking.items() for s, value in values[1:]]
    for _, knob, value in sorted(rest, key=lambda entry: entry[0]):
        yield from (dict(zip(taken, row)) for row in itertools.product(*(taken | {knob: [value]}).values()))
        taken[knob].append(value)


class Search:
    """First each knob by itself, the costliest first; then all combinations, or as many as fit."""

    def __init__(self, judge: Judge, began: float, budget: float, report: Callable[[Search], None]) -> None:
        self.judge, self.subject, self._report = judge, judge.subject, report
        self.budget, self.end = budget, began + budget
        self.deadline, self._combined_by = began + budget * _SEARCHED_BY, began + budget * _COMBINED_BY
        self._tried: dict[Any, Trial] = {}
        self._cost = 0.0
        #: The fastest correct trial so far.
        self.best: Trial
        #: What each graph's knobs did by themselves, under its `graph_key`.
        self.rankings: dict[Any, Ranking] = {}
        #: "exhaustive", "node by node", "out of time" or "interrupted".
        self.outcome = "exhaustive"
        self.has_knobs = True

    @property
    def trials(self) -> list[Trial]:
        """In the order in which they were made. The first is of the untuned graph."""
        return list(self._tried.values())

    @property
    def _mean_cost(self) -> float:
        return self._cost / len(self._tried)

    def fits(self, count: int, deadline: float | None = None) -> bool:
        """Whether there is time for so many more trials."""
        return time.perf_counter() + count * self._mean_cost <= (
            self.deadline if deadline is None else deadline
        )

    def has_hope(self, seconds: float, best: float) -> bool:
        # A very short run is mostly the noise of its launch.
        return seconds <= _HOPE * best + self.subject.least_seconds / 50

    def hopeful(self, ranking: Ranking) -> dict[Knob, list[Any]]:
        return {k: [v for s, v in values if self.has_hope(s, values[0][0])] for k, values in ranking.items()}

    def settled(self, what: Any, decide: Callable[[], Any]) -> Any:
        """Make a decision that depends on the clock, or repeat that of an earlier call in the same position.

        Cached trials take no time, so a second call would otherwise spend its whole budget on new ones.
        """
        position = len(self._tried), sum(sum(trial.samples) for trial in self._tried.values())
        return self.judge.remembered((what, self.budget, position), [], decide)[0]

    def attempt(self, choices: Sequence[Choice], deadline: float | None = None) -> list[Trial]:
        """Return the trial of each choice, making those that are missing."""
        fresh, compiled = [c for c in choices if _key(c) not in self._tried], 0

        def compile_ahead() -> None:
            nonlocal compiled
            if n >= compiled and self.fits(len(fresh[n : n + _WIDTH]), deadline):
                compiled = n + _WIDTH
                self.subject.precompile(fresh[n:compiled], self.judge.passes)

        for n, choice in enumerate(fresh):
            if not self.fits(1, deadline):
                raise OutOfTime
            self._add(self.judge.trial(choice, self.best.seconds, compile_ahead))
            self._report(self)
        return [self._tried[_key(choice)] for choice in choices]

    def _add(self, trial: Trial) -> None:
        self.best = min(self.best, trial, key=score) if self._tried else trial
        self._tried[_key(trial.choice)] = trial
        self._cost += trial.cost

    def _scan(self, start: Trial, options: Sequence[Option]) -> Ranking:
        """Try each value of one knob after another, going on from what gains."""
        ranking = {}
        for knob, others in options:
            values = [UNTUNED, *others]
            trials = self.attempt([changed(start.choice, {knob: value}) for value in values])
            # A node's setting that was wrong once could pass in a combination only by luck.
            kept = [(score(t), v) for t, v in zip(trials, values) if t.status != "wrong" or not knob.nodes]
            ranking[knob] = sorted(kept, key=lambda pair: pair[0])
            if score(best := min(trials, key=score)) * LEAST_GAIN < score(start):
                start = best
        return ranking

    def _combine(self, start: Choice, ranking: Ranking) -> None:
        choices = (changed(start, row) for row in _combinations(ranking))
        fresh, before = (c for c in choices if _key(c) not in self._tried), len(self._tried)
        close = [sum(s <= _CLOSE * v[0][0] for s, _ in v[:_CONTENDERS]) for v in ranking.values()]

        def go_on() -> tuple[int, bool]:
            heats = _HEAT_COST * self._mean_cost * sum(map(len, self.hopeful(ranking).values()))
            deadline = min(self._combined_by, self.deadline - heats)
            with suppress(OutOfTime):
                if self.fits(math.prod(close), deadline):
                    while some := list(itertools.islice(fresh, _WIDTH)):
                        self.attempt(some, deadline)
                    return len(self._tried), True
            return len(self._tried), False

        if len(ranking) > 1:
            count, whole = self.settled(("combinations", encode(start)), go_on)
            if len(self._tried) == before:
                self.attempt(list(itertools.islice(fresh, count - before)))
            if not whole:
                self.outcome = "node by node"

    def _options(self, choice: Choice) -> list[Option]:
        """List a graph's knobs: those that decide most first, and among nodes the costliest."""
        options, costs = self.subject.options(choice, self.judge.passes), {}
        if len({option.knob.nodes for option in options} - {()}) > 1 and self.fits(2):
            try:
                costs = dict(self.judge.remembered("costs", [choice], lambda: self.subject.costs(choice))[0])
            except Error:
                # One pass of a loop may leave a state that later nodes cannot take. Program order will do.
                costs = {}

        def rank(option: Option) -> tuple[int, float]:
            stage = {"strategy": 0, "launch": 1, "priority": 3}.get(option.knob.setting, 2)
            return stage, -sum(
                costs.get(n, 0.0) for n in option.knob.nodes
            ) if option.knob.nodes else -math.inf

        return sorted(options, key=rank)

    def run(self) -> None:
        self._add(self.judge.trial({}, math.inf))
        arguments = self.subject.argument_options()
        scanned: list[Choice] = []
        try:
            self._combine({}, self._scan(self.best, arguments))
            # Arguments change the graph, and so its knobs. The graph that is fastest as built comes first.
            for start in sorted((t for t in self.trials if t.correct), key=score):
                options = self._options(start.choice)
                self.has_knobs = bool(arguments or options)
                count = sum(len(option.values) for option in options)
                if scanned and count and not self.settled(("scan", count), partial(self.fits, count)):
                    self.outcome = "node by node"
                    break
                self.rankings[graph_key(start.choice)] = self._scan(start, options)
                scanned.append(start.choice)
            for choice in scanned:
                self._combine(choice, self.rankings[graph_key(choice)])
        except OutOfTime:
            self.outcome = "out of time"
