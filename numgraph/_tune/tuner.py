"""The stages of one call of `ng.tune`: calibrate, search, race, and report."""

from __future__ import annotations

import time

from numgraph._errors import warn
from numgraph._progress import progress_bar
from numgraph._run.nvtx_ranges import traced
from numgraph._tune.evaluator import Evaluator
from numgraph._tune.race import FinalRace
from numgraph._tune.search import Search, SearchStatus, score
from numgraph._tune.space import note_on_fixed_blocks
from numgraph._tune.trial import TrialStatus
from numgraph._tune.tuning import Tuning, TuningRecord

_BAR = "tuning: {bar} {n:.0f} of at most {total:.0f} s{postfix}"


def _notes(search: Search, kept_untuned: bool, passes: int | None) -> list[str]:
    workload, notes = search.workload, []
    closed = note_on_fixed_blocks(workload.model({}).body, workload.space)
    if not search.has_tunables:
        way = closed or "Give candidates in space=: launches of a kernel, or arguments of a model function."
        message = f"There is nothing to tune on {workload.device.label}. {way}"
        warn(message)
        return [message]
    if search.status is SearchStatus.INTERRUPTED:
        notes.append("The search was interrupted, so the best candidate was not timed again.")
    elif kept_untuned:
        notes.append("No correct candidate was faster by more than the noise.")
    if search.status is SearchStatus.OUT_OF_TIME:
        notes.append("The budget ran out. Call tune again to go on from the cached trials.")
    if passes is not None and not kept_untuned:
        notes.append(f"The winner was timed and checked with loops shortened to about {passes:,} passes.")
    if wrong := sum(trial.status is TrialStatus.WRONG for trial in search.trials):
        notes.append(f"{wrong} of the candidates gave other results than the untuned graph; see trials.")
    return [*notes, *filter(None, [closed])]


def run_tuner(evaluator: Evaluator, began: float, budget: float, progress: bool | None) -> Tuning:
    """`began` is when the budget began to be spent, by `time.perf_counter`."""
    workload = evaluator.workload
    with traced("numgraph tune"), progress_bar(progress, budget, bar_format=_BAR) as show:

        def report(search: Search) -> None:
            trials, spent = search.trials, min(time.perf_counter() - began, 0.999 * budget)
            show(spent, f"{len(trials)} trials, best {trials[0].seconds / search.best.seconds:.2f}x")

        search = Search(evaluator, began, budget, report)
        try:
            evaluator.calibrate(budget)
            search.run()
            winner, speedup, passes = FinalRace(search).decide()
        except KeyboardInterrupt:
            if not search.trials:
                raise
            search.status = SearchStatus.INTERRUPTED
            winner, passes = min(search.trials, key=score), evaluator.passes
            speedup = search.trials[0].seconds / winner.seconds
    chosen = next(n for n, trial in enumerate(search.trials) if trial is winner)
    graphs, arguments = workload.fingerprints(winner.configuration), workload.arguments(winner.configuration)
    name, status, notes = workload.device.name, search.status.value, _notes(search, chosen == 0, passes)
    return Tuning(TuningRecord(graphs, name, arguments, speedup, status, notes, chosen, search.trials))
