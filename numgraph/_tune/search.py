"""Chooses which candidates to try within the budget, and the winner among them."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from numgraph._errors import Error
from numgraph._tune.choice import Choice, Knob
from numgraph._tune.judge import LEAST_GAIN, Judge, clearly_faster
from numgraph._tune.space import Option
from numgraph._tune.trial import Trial

#: The share of the budget that is kept for the final, and the longest that one of its runs should take.
_FINAL_SHARE, _FINAL_SECONDS = 0.15, 0.25
#: Of the tuner's own values, so many that come within this ratio of the best are tried in combination.
_CONTENDERS, _CLOSE = 3, 1.1
#: Stands for a knob's untuned value.
_UNTUNED = object()


class _OutOfTime(Exception):
    pass


def _with(choice: Choice, changes: dict[Knob, Any]) -> Choice:
    return {knob: value for knob, value in {**choice, **changes}.items() if value is not _UNTUNED}


def _key(choice: Choice) -> Any:
    # An argument can be anything, and need not be hashable.
    return frozenset((k, id(value) if k.setting == "argument" else value) for k, value in choice.items())


def _score(trial: Trial) -> float:
    return trial.seconds if trial.correct else math.inf


class Search:
    """First each knob by itself, the costliest first; then, if they fit, all combinations that have hope."""

    def __init__(self, judge: Judge, began: float, budget: float, report: Callable[[Search], None]) -> None:
        self.judge, self.subject, self._report = judge, judge.subject, report
        self._end = began + budget
        self._deadline = began + budget * (1 - _FINAL_SHARE)
        self._tried: dict[Any, Trial] = {}
        #: "exhaustive", "node by node", "out of time" or "interrupted".
        self.outcome = "exhaustive"
        self.has_knobs = True

    @property
    def trials(self) -> list[Trial]:
        """In the order in which they were made. The first is of the untuned graph."""
        return list(self._tried.values())

    @property
    def best(self) -> Trial:
        return min(self._tried.values(), key=_score)

    def _fits(self, count: int) -> bool:
        cost = sum(trial.cost for trial in self._tried.values()) / len(self._tried)
        return time.perf_counter() + count * cost <= self._deadline

    def _try(self, choices: Sequence[Choice]) -> list[Trial]:
        fresh, width = [c for c in choices if _key(c) not in self._tried], min(os.cpu_count() or 1, 16)
        for n, choice in enumerate(fresh):
            if not self._fits(1):
                raise _OutOfTime
            if n % width == 0 and self._fits(width):
                self.subject.precompile(fresh[n : n + width], self.judge.passes)
            self._tried[_key(choice)] = self.judge.trial(choice, self.best.seconds)
            self._report(self)
        return [self._tried[_key(choice)] for choice in choices]

    def _scan(self, start: Trial, option: Option) -> tuple[Trial, list[Any]]:
        """Try each value of one knob. Return the trial to go on from, and the values that have hope."""
        values = [_UNTUNED, *option.values]
        trials = self._try([_with(start.choice, {option.knob: value}) for value in values])
        ranked = sorted(zip(trials, values), key=lambda pair: _score(pair[0]))
        best = ranked[0][0]
        close = [value for trial, value in ranked[:_CONTENDERS] if _score(trial) <= _CLOSE * _score(best)]
        hopeful = [*close, *([_UNTUNED, *option.given] if option.given else [])]
        unique = list({id(value): value for value in hopeful}.values())
        return best if _score(best) * LEAST_GAIN < _score(start) else start, unique

    def _explore(self, start: Trial, options: Sequence[Option]) -> Trial:
        hopeful, current = {}, start
        for option in options:
            current, hopeful[option.knob] = self._scan(current, option)
        count = math.prod(map(len, hopeful.values()))
        if len(options) > 1 and not self._fits(count):
            self.outcome = "node by node"
            return current
        rows = itertools.product(*hopeful.values())
        trials = self._try([_with(start.choice, dict(zip(hopeful, row))) for row in rows])
        return min([current, *trials], key=_score)

    def _options(self, choice: Choice) -> list[Option]:
        """List a graph's knobs: those that decide most first, and among nodes the costliest."""
        options, costs = self.subject.options(choice, self.judge.passes), {}
        if len({option.knob.nodes for option in options} - {()}) > 1 and self._fits(2):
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
        untuned = self._tried[_key({})] = self.judge.trial({}, math.inf)
        arguments = self.subject.argument_options()
        try:
            self._explore(untuned, arguments)
            # Arguments change the graph, and so its knobs. The graph that is fastest as built comes first.
            for n, start in enumerate(sorted((t for t in self.trials if t.correct), key=_score)):
                options = self._options(start.choice)
                self.has_knobs = bool(arguments or options)
                if n and options and not self._fits(sum(len(option.values) for option in options)):
                    self.outcome = "node by node"
                    break
                self._explore(start, options)
        except _OutOfTime:
            self.outcome = "out of time"

    def leaders(self) -> list[Trial]:
        """Return the best trials that beat the untuned graph, with as few settings as do as well."""
        untuned, *others = self.trials
        ranked = sorted(
            (trial for trial in others if _score(trial) < untuned.seconds),
            key=lambda trial: trial.seconds * 1.003 ** len(trial.choice),
        )
        return [trial for trial in ranked[:_CONTENDERS] if trial.seconds <= _CLOSE * ranked[0].seconds]

    def decide(self) -> tuple[Trial, float, int | None]:
        """Hold the final. Return the winner, its speedup, and the passes that it was checked with."""
        untuned = self.trials[0]
        while leaders := self.leaders():
            left = max(self._end - time.perf_counter(), 0.0)
            passes = self.judge.final_passes(untuned, min(_FINAL_SECONDS, left / 24))
            again, *finals = self.judge.final([trial.choice for trial in leaders], passes, left / 2)
            for leader, final in zip(leaders, finals):
                if not final.correct:
                    leader.status, leader.reason = final.status, final.reason
            winner, final = min(zip(leaders, finals), key=lambda pair: _score(pair[1]))
            if final.correct and clearly_faster(final.samples, again.samples):
                return winner, again.seconds / final.seconds, passes
            if final.correct or time.perf_counter() > self._end:
                break
        return untuned, 1.0, None
