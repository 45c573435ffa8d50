"""`ng.tune`."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numgraph import _checks as check
from numgraph._devices import open_device
from numgraph._driver import reentry
from numgraph._errors import warn
from numgraph._run.tracing import traced
from numgraph._sweep.job import output_names
from numgraph._trace.handles import is_graph
from numgraph._tune.compare import Tolerance
from numgraph._tune.judge import Judge
from numgraph._tune.playoff import Playoff
from numgraph._tune.search import Search, score
from numgraph._tune.space import Space, what_would_open
from numgraph._tune.subject import Subject
from numgraph._tune.sweeps import SweepSubject
from numgraph._tune.tuning import Findings, Tuning

#: A search that ends within so many seconds shows no progress bar unless it is asked to.
_QUIET_SECONDS = 2.0


def _amount(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {check.shown(value)}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{what} must be finite and not negative, not {value}")
    return float(value)


@contextmanager
def _bar(progress: bool | None, began: float, budget: float) -> Iterator[Callable[[Search], None]]:
    if progress is False:
        yield lambda search: None
        return
    from tqdm.auto import tqdm

    layout = "tuning: {bar} {n:.0f} of at most {total:.0f} s{postfix}"
    with tqdm(total=budget, bar_format=layout, delay=0 if progress else _QUIET_SECONDS) as bar:

        def report(search: Search) -> None:
            trials = search.trials
            gain = trials[0].seconds / search.best.seconds
            bar.set_postfix_str(f"{len(trials)} trials, best {gain:.2f}x", refresh=False)
            bar.update(min(time.perf_counter() - began, 0.999 * budget) - bar.n)

        yield report


def _notes(search: Search, kept_untuned: bool, passes: int | None) -> list[str]:
    subject, notes = search.subject, []
    closed = what_would_open(subject.model({}).body, subject.space)
    if not search.has_knobs:
        way = closed or "Give candidates in space=: launches of a kernel, or arguments of a model function."
        message = f"There is nothing to tune on {subject.device.label}. {way}"
        warn(message)
        return [message]
    if search.outcome == "interrupted":
        notes.append("The search was interrupted, so the best candidate was not timed again.")
    elif kept_untuned:
        notes.append("No correct candidate was faster by more than the noise.")
    if search.outcome == "out of time":
        notes.append("The budget ran out. Call tune again to go on from the cached trials.")
    if passes is not None and not kept_untuned:
        notes.append(f"The winner was timed and checked with loops shortened to about {passes:,} passes.")
    if wrong := sum(trial.status == "wrong" for trial in search.trials):
        notes.append(f"{wrong} of the candidates gave other results than the untuned graph; see trials.")
    return [*notes, *filter(None, [closed])]


def tune(
    model: Any,
    space: Any = None,
    *,
    points: Any = None,
    outputs: Any = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    budget: float = 30.0,
    device: str | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Time a graph under candidate settings, check each one's results, and return the fastest.

    Every trial starts from the graph's first state, on copies of the caller's arrays. Callbacks and events
    are left out. Trials are cached, and Ctrl-C returns the best so far.

    Parameters
    ----------
    model : Graph or function
        A function returns a graph, and is called with the arguments that `space` names.
    space : dict, optional
        More candidates: a node or a kernel to a list of `LaunchConfig`s, or the name of an argument of the
        model function to its values. The untuned graph has the argument's default, or else the first value.
    points : optional
        Tune a sweep over these points, as `sweep` takes them: also its strategy, batch size and streams.
    outputs : list of str, optional
        The named arrays that must agree with the untuned graph's. By default, all that is written.
    rtol, atol : float
        How far floats may differ, as in `numpy.isclose`.
    budget : float
        The most seconds to spend. The untuned graph is always measured, and a trial is never cut short.
    device : {"cuda", "cuda:1", "cpu"}, optional
        As for `Graph.instantiate`.
    progress : bool, optional
        Whether to show a progress bar. By default, only a long search does.

    Examples
    --------
    >>> tuning = ng.tune(g)
    >>> sim = g.instantiate(tuning=tuning)
    """
    began = time.perf_counter()
    if not is_graph(model) and not callable(model):
        raise TypeError(f"model must be an ng.Graph or a function that returns one, not {check.shown(model)}")
    tolerance, budget = Tolerance(_amount(rtol, "rtol"), _amount(atol, "atol")), _amount(budget, "budget")
    if not budget:
        raise ValueError("budget must be more than 0 seconds")
    progress = None if progress is None else check.flag(progress, "progress")
    reentry.refuse_inside()
    given = model, Space(space), None if outputs is None else output_names(outputs), open_device(device)
    subject = Subject(*given) if points is None else SweepSubject(*given, points)
    judge = Judge(subject, tolerance)
    with traced("numgraph tune"), _bar(progress, began, budget) as report:
        search = Search(judge, began, budget, report)
        try:
            judge.calibrate(budget)
            search.run()
            winner, speedup, passes = Playoff(search).decide()
        except KeyboardInterrupt:
            if not search.trials:
                raise
            search.outcome, winner, passes = "interrupted", min(search.trials, key=score), judge.passes
            speedup = search.trials[0].seconds / winner.seconds
    chosen = next(n for n, trial in enumerate(search.trials) if trial is winner)
    return Tuning(
        Findings(
            graphs=subject.fingerprints(winner.choice),
            device_name=subject.device.name,
            arguments=subject.arguments(winner.choice),
            speedup=speedup,
            search=search.outcome,
            notes=_notes(search, chosen == 0, passes),
            chosen=chosen,
            trials=search.trials,
        )
    )
