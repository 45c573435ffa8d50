"""Picks the winner among the trials.

Trials are short and are taken at different moments, so they cannot rank candidates that are close.
Those race the incumbent, the best so far, in rounds where they run in turn. The last incumbent then races
the untuned graph in a final, where its results are checked again.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from numgraph._errors import OutOfMemoryError
from numgraph._settings.configuration import Configuration, Tunable, graph_key
from numgraph._tune.evaluator import ahead, clearly_faster
from numgraph._tune.search import UNTUNED, OutOfTime, Search, changed, score
from numgraph._tune.trial import Trial

T = TypeVar("T")

#: So many candidates race the incumbent at a time, since each may hold memory of its own.
_CHALLENGERS = 3
#: The longest that one run of the final should take.
_FINAL_SECONDS = 0.25
#: Two executables that are alike can differ by this much, so a smaller gain may be a loss in the next one.
_WINNING_GAIN = 1.03


def _groups(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[n : n + _CHALLENGERS] for n in range(0, len(items), _CHALLENGERS)]


def _penalized(trial: Trial) -> float:
    """Of two trials that are about as fast, prefer the one with fewer settings."""
    return score(trial) * 1.003 ** len(trial.configuration)


class FinalRace:
    def __init__(self, search: Search) -> None:
        self.search, self.evaluator, self.untuned = search, search.evaluator, search.trials[0]
        self.incumbent, self._rounds = min(search.trials, key=_penalized), 0
        # Loops were shortened to suit the untuned graph, and may be too short for a much faster one.
        seconds = min(2 * search.workload.least_seconds, search.budget / 300)
        self._passes = self.evaluator.passes_for(self.incumbent, seconds)

    def _race(self, trials: Sequence[Trial], passes: int | None, seconds: float, check: bool) -> list[Trial]:
        results = self.evaluator.race([trial.configuration for trial in trials], passes, seconds, check)
        for trial, result in zip(trials, results):
            if not result.correct:
                trial.status, trial.reason = result.status, result.reason
        return results

    def _round(self, candidates: Sequence[Configuration], rounds_left: int) -> None:
        search = self.search
        if not search.replayed(("round", self._rounds), lambda: search.fits(2 * len(candidates) + 1)):
            raise OutOfTime
        tried = search.attempt(candidates, math.inf)
        challengers = [trial for trial in tried if trial.correct and trial is not self.incumbent]
        if not challengers:
            return
        entrants = [self.incumbent, *challengers]
        seconds = (search.deadline - time.perf_counter()) / rounds_left
        results = self._race(entrants, self._passes, seconds, check=False)
        ranked = sorted(zip(entrants, results), key=lambda pair: score(pair[1]))
        self.incumbent, fastest = ranked[0]
        # A setting must earn its place: one that makes no difference may be of a node that has not run.
        for trial, result in ranked[1:]:
            simpler = result.correct and len(trial.configuration) < len(self.incumbent.configuration)
            if simpler and not ahead(fastest.samples, result.samples):
                self.incumbent = trial
        self._rounds += 1

    def _hold_rounds(self) -> None:
        """Race the fastest trials and each graph's fastest, then each tunable's values on the incumbent."""
        ranked = sorted(self.search.trials, key=_penalized)
        ranked = [trial for trial in ranked if self.search.is_promising(score(trial), ranked[0].seconds)]
        of_graphs = {graph_key(trial.configuration): trial for trial in reversed(ranked)}
        front = {id(t): t for t in (*ranked[: _CHALLENGERS + 1], *sorted(of_graphs.values(), key=score))}
        groups = _groups([trial.configuration for trial in front.values() if trial is not self.incumbent])
        for n, group in enumerate(groups):
            self._round(group, len(groups) - n + len(self._variations()))
        variations = self._variations()
        for n, changes in enumerate(variations):
            candidates = [changed(self.incumbent.configuration, change) for change in changes]
            self._round(candidates, len(variations) - n)

    def _variations(self) -> list[Sequence[dict[Tunable, Any]]]:
        """Group the values that are promising. Each tunable gets a round before any gets a second."""
        ranking = self.search.rankings.get(graph_key(self.incumbent.configuration), {})
        each = [
            _groups([{tunable: value} for value in sorted(values, key=lambda value: value is not UNTUNED)])
            for tunable, values in self.search.promising(ranking).items()
        ]
        return [group for groups in itertools.zip_longest(*each) for group in groups if group]

    def _finalists(self) -> list[Trial]:
        """Return the incumbent, or if there is none the best trials that beat the untuned graph."""
        if self._rounds and self.incumbent.correct:
            return [] if self.incumbent is self.untuned else [self.incumbent]
        ranked = sorted((t for t in self.search.trials if score(t) < self.untuned.seconds), key=_penalized)
        return [t for t in ranked[:_CHALLENGERS] if self.search.is_promising(t.seconds, ranked[0].seconds)]

    def decide(self) -> tuple[Trial, float, int | None]:
        """Return the winner, its speedup, and the passes that it was checked with."""
        search, untuned = self.search, self.untuned
        with suppress(OutOfTime, OutOfMemoryError):
            self._hold_rounds()

        def left() -> float:
            return max(search.end - time.perf_counter(), 0.0)

        seconds = search.replayed("final", lambda: min(_FINAL_SECONDS, left() / 24))
        passes = self.evaluator.passes_for(untuned, seconds)
        while finalists := self._finalists():
            again, *finals = self._race([untuned, *finalists], passes, left() / 2, check=True)
            winner, final = min(zip(finalists, finals), key=lambda pair: score(pair[1]))
            if final.correct and clearly_faster(final.samples, again.samples, _WINNING_GAIN):
                return winner, again.seconds / final.seconds, passes
            if final.correct or not left():
                break
        return untuned, 1.0, None
