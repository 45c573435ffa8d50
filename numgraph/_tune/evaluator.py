"""Measures and checks candidates, and remembers what it finds."""

from __future__ import annotations

import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgraph._errors import CompileError, DeviceError, Error, OutOfMemoryError, refusal
from numgraph._kernel import cache, linker, toolkit
from numgraph._settings.configuration import Configuration, describe, encode
from numgraph._tune.compare import Outputs, Tolerance
from numgraph._tune.trial import Trial, TrialStatus
from numgraph._tune.workload import Run, Workload
from numgraph._version import __version__

#: A trial takes up to so many samples, and stops at 3 once it has run for so many seconds.
_SAMPLES, _PATIENCE = 7, 0.15
#: A race has at least 3 turns. It has 7 if there is time, and up to 45 while its leaders are close.
_TURNS, _MOST_TURNS = 7, 45
#: A candidate that takes so many times as long as the best is given up early.
_CUTOFF = 1.5
_FIRST_PASSES, _MOST_PASSES = 4, 2**17
#: A gain must be at least this ratio to count.
LEAST_GAIN = 1.01


class _NotKept(Exception):
    """Carries a result past the cache."""


def _power_of_two(number: float) -> int:
    return 1 << max(0, int(number).bit_length() - 1)


def clearly_faster(samples: Sequence[float], untuned: Sequence[float], least: float = LEAST_GAIN) -> bool:
    """Whether a gain is beyond the noise: the quartiles do not overlap, and the medians differ enough."""
    apart = np.percentile(samples, 75) < np.percentile(untuned, 25)
    return bool(apart and statistics.median(untuned) > least * statistics.median(samples))


def ahead(samples: Sequence[float], other: Sequence[float]) -> bool:
    """Whether a gain, however small, is real. The samples are in pairs, so a drift of the clock cancels."""
    ratios = np.divide(other, samples)
    # A sign test, at two and a half standard deviations.
    steady = np.count_nonzero(ratios > 1.003) >= len(ratios) / 2 + 1.25 * math.sqrt(len(ratios))
    return bool(steady) or clearly_faster(samples, other)


def _in_turn(runs: Sequence[Run], seconds: float) -> list[list[float]]:
    """Time the runs one after another, until one is ahead of all the others or the time is up."""
    samples: list[list[float]] = [[] for _ in runs]
    began = time.perf_counter()
    for turn in range(_MOST_TURNS if runs else 0):
        spent = time.perf_counter() - began
        if turn >= 3 and spent > seconds:
            break
        if turn >= _TURNS:
            leader, *others = sorted(samples, key=statistics.median)
            if spent > 4 * _PATIENCE or all(clearly_faster(leader, other) for other in others):
                break
        for n in sorted(range(len(runs)), reverse=turn % 2 == 1):
            samples[n].append(runs[n].time())
    return samples


class Evaluator:
    def __init__(self, workload: Workload, tolerance: Tolerance) -> None:
        self.workload, self.tolerance = workload, tolerance
        #: What loops are shortened to in trials; `None` if they run whole.
        self.passes: int | None = None
        self._references: dict[int | None, Outputs] = {}
        toolchain = __version__, toolkit.versions(), linker.version()
        measured = workload.device.name, workload.outputs, tolerance, workload.identity({})
        self._context = repr((toolchain, *measured))

    def memoized(
        self, what: Any, candidates: Sequence[Configuration], find: Callable[[], Any]
    ) -> tuple[Any, bool]:
        """Return what `find` returns, as JSON gives it back, and whether it came from the cache."""
        parts = [repr((encode(candidate), self.workload.identity(candidate))) for candidate in candidates]
        found = []

        def build() -> bytes:
            found.append(json.dumps(find()).encode())
            return found[0]

        key = cache.key_of("tuning", self._context, repr(what), *parts)
        try:
            return json.loads(cache.fetch(key, build) if self.workload.cacheable else build()), not found
        except _NotKept as result:
            return result.args[0], False

    def calibrate(self, budget: float) -> None:
        """Find how far to shorten loops: a run must still be long, and mostly spent in them."""

        def find() -> int | None:
            passes, target = _FIRST_PASSES, 0.0
            while self.workload.shortened({}, passes).cut:
                run = self.workload.prepare({}, passes)
                seconds = min(run.time(), run.time())
                target = target or max(self.workload.least_seconds, min(4 * seconds, budget / 200))
                if seconds >= target / 2 or passes >= _MOST_PASSES:
                    return passes
                passes = min(passes * max(2, _power_of_two(target / seconds)), _MOST_PASSES)
            return None

        self.passes = self.memoized("passes", [{}], find)[0]

    def _reference(self, passes: int | None, run: Run | None = None) -> Outputs:
        """Return the untuned graph's outputs, having seen that it repeats them."""
        if passes not in self._references:
            run = run or self.workload.prepare({}, passes)
            run.time()
            first = run.outputs()
            for _ in range(2):
                began = time.perf_counter()
                run.time()
                if problem := self.tolerance.difference(run.outputs(), first):
                    raise refusal(
                        f"the untuned graph does not repeat its own results: {problem}. Floating-point "
                        "atomics do that. Pass rtol= or atol= to say how far results may differ, or leave "
                        "the array out of outputs=."
                    )
                if time.perf_counter() - began > _PATIENCE:
                    break
            self._references = {passes: first}
        return self._references[passes]

    def trial(self, candidate: Configuration, best: float, first: Callable[[], None] = lambda: None) -> Trial:
        """Try a candidate. A failure of the untuned graph is raised.

        `best` is the time to beat. `first` is called, as part of the trial's cost, unless it is cached.
        """

        def find() -> dict[str, Any]:
            reference = self._reference(self.passes)
            began = time.perf_counter()
            first()
            try:
                trial = self._measure(candidate, reference, best)
            except (Error, ValueError) as error:
                if not candidate:
                    raise
                trial = self._failed(candidate, error)
                if isinstance(error, OutOfMemoryError):
                    raise _NotKept(trial.measured()) from None
            trial.cost = time.perf_counter() - began
            return trial.measured()

        try:
            self.workload.model(candidate)
        except Exception as error:
            return self._failed(candidate, error)
        fields, cached = self.memoized(("trial", self.passes), [candidate], find)
        return Trial.read(candidate, fields | {"cached": cached})

    def _failed(self, candidate: Configuration, error: Exception) -> Trial:
        try:
            self.workload.device.free_bytes()
        except DeviceError:
            error.add_note(f"The tuner was trying: {describe(candidate)}")
            raise error from None
        status = TrialStatus.CANNOT_COMPILE if isinstance(error, CompileError) else TrialStatus.CANNOT_RUN
        return Trial(candidate, status, f"{type(error).__name__}: {error}")

    def _measure(self, candidate: Configuration, reference: Outputs, best: float) -> Trial:
        began = time.perf_counter()
        run = self.workload.prepare(candidate, self.passes)
        setup, first = time.perf_counter() - began, run.time()
        if problem := self.tolerance.difference(run.outputs(), reference):
            return Trial(candidate, TrialStatus.WRONG, problem, (first,), setup)
        samples = [first if first > max(_PATIENCE, 4 * best) else run.time()]
        # One sample of a short run may be mostly a disturbance.
        while len(samples) < 3 and sum(samples) < _PATIENCE / 5:
            samples.append(run.time())
        if min(first, *samples) > _CUTOFF * best:
            return Trial(candidate, TrialStatus.SLOW, "given up early", tuple(samples), setup)
        while len(samples) < 3 or (len(samples) < _SAMPLES and sum(samples) < _PATIENCE):
            samples.append(run.time())
        return Trial(candidate, TrialStatus.OK, "", tuple(samples), setup)

    def passes_for(self, trial: Trial, seconds: float) -> int | None:
        """Return the longest loops with which a candidate runs for at most `seconds`, or those of trials."""
        if self.passes is None:
            return None
        passes = self.passes * _power_of_two(seconds / trial.seconds)
        return passes if self.workload.shortened({}, passes).cut else None

    def race(
        self, candidates: Sequence[Configuration], passes: int | None, seconds: float, check: bool
    ) -> list[Trial]:
        """Time candidates in turn. With `check`, the first is the untuned graph, and the rest must agree."""

        def find() -> list[dict[str, Any]]:
            trials = [Trial(candidate, TrialStatus.OK) for candidate in candidates]
            reference: Outputs = {}
            runs, crowded, began = {}, False, time.perf_counter()
            for n, candidate in enumerate(candidates):
                try:
                    run = self.workload.prepare(candidate, passes)
                    if check and not candidate:
                        reference = self._reference(passes, run)
                    run.time()
                    problem = check and candidate and self.tolerance.difference(run.outputs(), reference)
                    if problem:
                        trials[n] = Trial(candidate, TrialStatus.WRONG, f"when checked again, {problem}")
                    else:
                        runs[n] = run
                except (Error, ValueError) as error:
                    crowded |= isinstance(error, OutOfMemoryError)
                    if not candidate or (crowded and not check):
                        raise
                    trials[n] = self._failed(candidate, error)
            left = seconds if check else seconds - (time.perf_counter() - began)
            for n, samples in zip(runs, _in_turn(list(runs.values()), left)):
                trials[n].samples = tuple(samples)
            found = [trial.measured() for trial in trials]
            if crowded:
                raise _NotKept(found)
            return found

        return list(map(Trial.read, candidates, self.memoized(("race", passes, check), candidates, find)[0]))
