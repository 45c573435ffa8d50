"""Picks the winner among the trials.

Trials are short and are taken at different moments, so they cannot rank candidates that are close.
Those meet in heats, where they run in turn, and the last one standing meets the untuned graph in a final.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from numgraph._errors import OutOfMemoryError
from numgraph._tune.choice import Choice, Knob, graph_key
from numgraph._tune.judge import ahead, clearly_faster
from numgraph._tune.search import UNTUNED, OutOfTime, Search, changed, score
from numgraph._tune.trial import Trial

T = TypeVar("T")

#: So many candidates meet the one to beat at a time, since each may hold memory of its own.
_RIVALS = 3
#: The longest that one run of the final should take.
_FINAL_SECONDS = 0.25
#: Two executables that are alike can differ by this much, so a smaller gain may be a loss in the next one.
_WINNING_GAIN = 1.03


def _groups(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[n : n + _RIVALS] for n in range(0, len(items), _RIVALS)]


def _handicapped(trial: Trial) -> float:
    return score(trial) * 1.003 ** len(trial.choice)


class Playoff:
    def __init__(self, search: Search) -> None:
        self.search, self.judge, self.untuned = search, search.judge, search.trials[0]
        self.champion, self._heats = min(search.trials, key=_handicapped), 0
        # Loops were shortened to suit the untuned graph, and may be too short for a much faster one.
        seconds = min(2 * search.subject.least_seconds, search.budget / 300)
        self._passes = self.judge.passes_for(self.champion, seconds)

    def _race(self, trials: Sequence[Trial], passes: int | None, seconds: float, check: bool) -> list[Trial]:
        results = self.judge.race([trial.choice for trial in trials], passes, seconds, check)
        for trial, result in zip(trials, results):
            if not result.correct:
                trial.status, trial.reason = result.status, result.reason
        return results

    def _heat(self, choices: Sequence[Choice], heats_left: int) -> None:
        search = self.search
        if not search.settled(("heat", self._heats), lambda: search.fits(2 * len(choices) + 1)):
            raise OutOfTime
        rivals = [t for t in search.attempt(choices, math.inf) if t.correct and t is not self.champion]
        if not rivals:
            return
        entrants, seconds = [self.champion, *rivals], (search.deadline - time.perf_counter()) / heats_left
        results = self._race(entrants, self._passes, seconds, check=False)
        ranked = sorted(zip(entrants, results), key=lambda pair: score(pair[1]))
        self.champion, fastest = ranked[0]
        # A setting must earn its place: one that makes no difference may be of a node that has not run.
        for trial, result in ranked[1:]:
            simpler = result.correct and len(trial.choice) < len(self.champion.choice)
            if simpler and not ahead(fastest.samples, result.samples):
                self.champion = trial
        self._heats += 1

    def _hold_heats(self) -> None:
        """First the fastest trials and the fastest of each graph, then each knob's values on the champion."""
        ranked = sorted(self.search.trials, key=_handicapped)
        ranked = [trial for trial in ranked if self.search.has_hope(score(trial), ranked[0].seconds)]
        of_graphs = {graph_key(trial.choice): trial for trial in reversed(ranked)}
        front = {
            id(trial): trial for trial in (*ranked[: _RIVALS + 1], *sorted(of_graphs.values(), key=score))
        }
        groups = _groups([trial.choice for trial in front.values() if trial is not self.champion])
        for n, group in enumerate(groups):
            self._heat(group, len(groups) - n + len(self._variations()))
        variations = self._variations()
        for n, changes in enumerate(variations):
            self._heat([changed(self.champion.choice, change) for change in changes], len(variations) - n)

    def _variations(self) -> list[Sequence[dict[Knob, Any]]]:
        """Group the values that have hope. Each knob gets a heat before any gets a second."""
        ranking = self.search.rankings.get(graph_key(self.champion.choice), {})
        each = [
            _groups([{knob: value} for value in sorted(values, key=lambda value: value is not UNTUNED)])
            for knob, values in self.search.hopeful(ranking).items()
        ]
        return [group for groups in itertools.zip_longest(*each) for group in groups if group]

    def _finalists(self) -> list[Trial]:
        """Return the champion, or if there is none the best trials that beat the untuned graph."""
        if self._heats and self.champion.correct:
            return [] if self.champion is self.untuned else [self.champion]
        ranked = sorted((t for t in self.search.trials if score(t) < self.untuned.seconds), key=_handicapped)
        return [trial for trial in ranked[:_RIVALS] if self.search.has_hope(trial.seconds, ranked[0].seconds)]

    def decide(self) -> tuple[Trial, float, int | None]:
        """Return the winner, its speedup, and the passes that it was checked with."""
        search, untuned = self.search, self.untuned
        with suppress(OutOfTime, OutOfMemoryError):
            self._hold_heats()

        def left() -> float:
            return max(search.end - time.perf_counter(), 0.0)

        passes = self.judge.passes_for(
            untuned, search.settled("final", lambda: min(_FINAL_SECONDS, left() / 24))
        )
        while finalists := self._finalists():
            again, *finals = self._race([untuned, *finalists], passes, left() / 2, check=True)
            winner, final = min(zip(finalists, finals), key=lambda pair: score(pair[1]))
            if final.correct and clearly_faster(final.samples, again.samples, _WINNING_GAIN):
                return winner, again.seconds / final.seconds, passes
            if final.correct or not left():
                break
        return untuned, 1.0, None
