"""`ng.sweep` and `ng.Sweep`."""

from __future__ import annotations

import datetime
import functools
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph import _checks as check
from numgraph._api.executable import ClosedError
from numgraph._driver import reentry
from numgraph._errors import warn
from numgraph._run.tracing import traced
from numgraph._sweep import result
from numgraph._sweep.arithmetic import ARITHMETIC, UNRECORDED, MixWarning, joined
from numgraph._sweep.cluster import Cluster
from numgraph._sweep.identity import Claim
from numgraph._sweep.job import Job, Study, output_names
from numgraph._sweep.model import detach
from numgraph._sweep.outcome import Outcome, Status
from numgraph._sweep.points import Points
from numgraph._sweep.recheck import recheck
from numgraph._sweep.solver import PointSolver, Report, Solver
from numgraph._sweep.store import Store, store_path
from numgraph._sweep.strategies import STRATEGIES
from numgraph._trace.handles import is_graph
from numgraph._tune.study import TunedStudy
from numgraph._tune.tuning import read_tuning
from numgraph._version import __version__

if TYPE_CHECKING:
    import xarray

#: Work that ends within so many seconds shows no progress bar unless it is asked to.
_QUIET_SECONDS = 2.0


@functools.cache
def _versions() -> str:
    others = (
        f"{name} {metadata.version(name)}" for name in ("numba", "numba-cuda", "cuda-bindings", "numpy")
    )
    return ", ".join([f"numgraph {__version__}", *others])


def _attribute(value: np.generic) -> Any:
    """Return a parameter's value in a form that netCDF and JSON can both hold."""
    number = value.item()
    if value.dtype.kind in "biu" and abs(number) < 2**31:
        return int(number)
    return number if value.dtype.kind == "f" and np.isfinite(value) else str(value)


def _attributes(study: Study, solver: PointSolver, report: Report, seconds: float) -> dict[str, Any]:
    params = study.first.params if study.first else {}
    return {
        **{
            f"param_{name}": _attribute(p.default)
            for name, p in params.items()
            if name not in study.points.axes
        },
        "device": solver.label,
        "device_name": solver.name,
        "strategy": ", ".join(report.choices) or "none",
        "strategy_reason": "; ".join(filter(None, report.choices.values())),
        "compiles": report.compiles,
        "seconds": seconds,
        "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": _versions(),
    }


class Sweep:
    """A sweep that is kept open, to be called with points again and again, as an optimiser does.

    It takes the arguments of `sweep`, except `points`. After the first call with some axes, later
    calls with those axes compile, allocate and instantiate nothing. Bound arrays are read when it is made.

    Examples
    --------
    >>> with ng.Sweep(g, ["u"]) as run:
    ...     best = scipy.optimize.minimize_scalar(lambda a: misfit(run({"alpha": a}).u), bounds=(0, 0.5))
    """

    def __init__(
        self,
        model: Any,
        outputs: Any,
        *,
        device: str | None = None,
        strategy: str = "auto",
        tuning: Any = None,
        specialize: bool = True,
        post: Any = None,
        store: Any = None,
        client: Any = None,
        progress: bool | None = None,
        checks: bool = False,
        optimize: bool = True,
    ) -> None:
        if not is_graph(model) and not callable(model):
            raise TypeError(
                f"model must be an ng.Graph or a function that returns one, not {check.shown(model)}"
            )
        names = output_names(outputs)
        tuning = read_tuning(tuning)
        reentry.refuse_inside()
        self._job = Job(
            detach(model) if is_graph(model) else model,
            names,
            None if post is None else check.function(post, "post"),
            None if device is None else check.text(device, "device"),
            check.choice(strategy, "strategy", STRATEGIES),
            check.flag(specialize, "specialize"),
            check.flag(checks, "checks"),
            check.flag(optimize, "optimize"),
            store is None,
        )
        self._adjustment = None if tuning is None else tuning._adjustment()
        if self._adjustment is not None:
            self._job = self._adjustment.job(self._job)
        self._progress = None if progress is None else check.flag(progress, "progress")
        self._store = None if store is None else store_path(store)
        self._open_solver = Solver if client is None else functools.partial(Cluster, client)
        self._solver: PointSolver | None = self._open_solver(self._job)
        self._last: Points | None = None
        self._lock, self._busy = threading.RLock(), False
        if tuning is not None:
            tuning._warn_if_elsewhere(self._solver.name)

    def __call__(self, points: Any) -> xarray.Dataset:
        """Run `points`, in any form that `sweep` takes."""
        return self._run(points, once=False)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise ValueError("a sweep cannot be used by its own post or model function; open another one")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    def _run(self, given: Any, once: bool) -> xarray.Dataset:
        reentry.refuse_inside()
        with self._alone(), traced("numgraph sweep"):
            solver, report, began = self._solver, Report(), time.perf_counter()
            if solver is None:
                raise ClosedError("this sweep is closed")
            job, points, adjustment = self._job, Points(given), self._adjustment
            study = Study(job, points) if adjustment is None else TunedStudy(job, points, adjustment)
            self._warn_of_idle_axes(study)
            size = study.points.size

            def fill(sink: result.Rows | Store, spans: list[range]) -> dict[str, Any]:
                mix = MixWarning(sink.arithmetics, self._store)
                if spans:
                    with closing(solver.solve(study, spans, report, once)) as outcomes:
                        self._gather(outcomes, sink, size, size - sum(map(len, spans)), mix)
                mix.check()
                attrs = _attributes(study, solver, report, time.perf_counter() - began)
                return attrs | {ARITHMETIC: joined(sink.arithmetics)}

            if self._store is None:
                rows = result.Rows(range(size), study.schema)
                return result.dataset(rows, study.points, fill(rows, [rows.span] if size else []))
            with closing(Store(self._store, study, Claim(job, study, solver.label))) as store:
                self._accept(store, study, solver)
                missing, failed = store.progress()
                if failed:
                    warn(f"{failed} of {size} points failed in an earlier run, and `status` marks them")
                return store.dataset(fill(store, missing))

    def _accept(self, store: Store, study: Study, solver: PointSolver) -> None:
        """Settle what the store's identity has left open."""
        unknown, warnings = store.verdict
        with ExitStack() as stack:
            solvers = [solver]
            if unknown and UNRECORDED in store.arithmetics and self._job.specialize:
                # Points without a record nearly always have Numba's own bits, which "resident" cannot give.
                unpinned = self._job._replace(specialize=False, strategy="auto")
                solvers.insert(0, stack.enter_context(closing(self._open_solver(unpinned))))
            proved = not unknown or recheck(store, unknown, study, solvers)
        for message in warnings:
            warn(message)
        store.accept(proved and not warnings)

    def _warn_of_idle_axes(self, study: Study) -> None:
        last, self._last = self._last, study.points
        if last is not None and last.axes.keys() == study.points.axes.keys():
            study.points.warn_if_rounded_to(last)
        # Another graph of a model function may use what the first does not.
        elif study.first is not None and not study.arguments:
            for name in sorted(study.first.params.keys() & set(study.swept) - study.first.used_parameters()):
                message = f"no node uses the parameter {name!r}, so its values all give the same result"
                warn(message)

    def _gather(
        self, outcomes: Iterator[Outcome], sink: result.Rows | Store, size: int, done: int, mix: MixWarning
    ) -> None:
        failed, error = 0, None
        with self._bar(size, done) as advance:
            for outcome in outcomes:
                mix.check(outcome.arithmetic)
                sink.put(outcome)
                failed += int(np.count_nonzero(outcome.status >= Status.FAULT))
                error = error or outcome.error
                advance(len(outcome.points))
        if failed:
            message = f"{failed} of {size} points failed, and `status` marks them. The first was {error}"
            warn(message)

    @contextmanager
    def _bar(self, total: int, done: int) -> Iterator[Any]:
        if self._progress is False or (self._progress is None and total == 1):
            yield lambda count: None
            return
        from tqdm.auto import tqdm

        with tqdm(
            total=total, initial=done, unit="point", delay=0 if self._progress else _QUIET_SECONDS
        ) as bar:
            yield bar.update

    def close(self) -> None:
        """Release the device's memory."""
        with self._alone():
            if self._solver is not None:
                self._solver.close()
            self._solver = self._last = None

    def __enter__(self) -> Sweep:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


def sweep(
    model: Any,
    points: Any,
    outputs: Any,
    *,
    device: str | None = None,
    strategy: str = "auto",
    tuning: Any = None,
    specialize: bool = True,
    post: Any = None,
    store: Any = None,
    client: Any = None,
    progress: bool | None = None,
    checks: bool = False,
    optimize: bool = True,
) -> xarray.Dataset:
    """Run a graph at many points, each from the same first state.

    Parameters
    ----------
    model : Graph or function
        A function returns a graph, and is called for each value of the axes that its arguments name.
    points : dict, DataFrame, structured array or list of dicts
        A dict of sequences gives every combination, with a dimension for each key. The others give
        one dimension, `point`, in row order, as do tables of polars and Arrow, and a Dataset whose
        variables share one dimension. An axis names a parameter, an argument of the model
        function, or an array, whose first contents it then gives.
    outputs : list of str
        The named arrays to keep.
    device : {"cuda", "cuda:1", "cpu"}, optional
        As for `Graph.instantiate`.
    strategy : {"auto", "resident", "batch", "update"}
        All give the same bits. "resident" keeps a point in one block's shared memory, "batch" serves
        many points with each launch, and "update" serves any graph.
    tuning : Tuning, optional
        The settings that `ng.tune` found. A model function is also given `tuning.arguments`.
    specialize : bool
        As for `Graph.instantiate`.
    post : function, optional
        Maps one point's dict of outputs to the dict that is kept.
    store : path, optional
        A Zarr store to fill. If it holds part of the same sweep, only the rest is computed.
    client : distributed.Client, optional
        A Dask cluster to compute on.
    progress : bool, optional
        Whether to show a progress bar. By default, only long work does.
    checks : bool
        As for `Graph.instantiate`. A point at which an index is out of range gets status 2.
    optimize : bool
        As for `Graph.instantiate`. With `False`, "auto" never chooses "resident".

    Returns
    -------
    xarray.Dataset
        A variable for each output, and `status`: 0 ok, 1 not finite, 2 a fault such as an index out
        of range, 3 an exception in `post`.

    Examples
    --------
    >>> ng.sweep(g, {"alpha": np.linspace(0.05, 0.25, 256)}, outputs=["u"]).u.plot()
    """
    with Sweep(
        model,
        outputs,
        device=device,
        strategy=strategy,
        tuning=tuning,
        specialize=specialize,
        post=post,
        store=store,
        client=client,
        progress=progress,
        checks=checks,
        optimize=optimize,
    ) as opened:
        return opened._run(points, once=True)
