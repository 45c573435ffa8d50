"""`ng.sweep` and `ng.Sweep`."""

from __future__ import annotations

import datetime
import functools
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph import _checks as check
from numgraph._errors import user_line
from numgraph._graph.graph import Graph
from numgraph._run import callbacks
from numgraph._run.executable import ClosedError
from numgraph._run.tracing import traced
from numgraph._sweep import result
from numgraph._sweep.model import Model, detach
from numgraph._sweep.outcome import Outcome, Status
from numgraph._sweep.points import Points
from numgraph._sweep.solver import Job, Solver
from numgraph._sweep.strategies import STRATEGIES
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
    ) -> None:
        if not isinstance(model, Graph) and not callable(model):
            raise TypeError(
                f"model must be an ng.Graph or a function that returns one, not {check.shown(model)}"
            )
        if not isinstance(outputs, str | list | tuple):
            raise TypeError(f"outputs must be a list of the names of arrays, not {check.shown(outputs)}")
        names = [
            check.text(name, "each of outputs")
            for name in ([outputs] if isinstance(outputs, str) else outputs)
        ]
        if not names:
            raise ValueError("outputs must name at least one array")
        if tuning is not None:
            raise TypeError(f"tuning must be None, not {check.shown(tuning)}")
        callbacks.refuse_inside()
        self._job = Job(
            detach(model) if isinstance(model, Graph) else model,
            tuple(dict.fromkeys(names)),
            None if post is None else check.function(post, "post"),
            None if device is None else check.text(device, "device"),
            check.choice(strategy, "strategy", STRATEGIES),
            check.flag(specialize, "specialize"),
        )
        self._progress = None if progress is None else check.flag(progress, "progress")
        self._store = self._cluster = None
        if store is not None:
            from numgraph._sweep.store import store_path

            self._store = store_path(store)
        if client is not None:
            from numgraph._sweep.cluster import Cluster

            self._cluster = Cluster(client, self._job)
        self._solver: Any = self._cluster or Solver(self._job)
        self._lock = threading.Lock()

    def __call__(self, points: Any) -> xarray.Dataset:
        """Run `points`, in any form that `sweep` takes."""
        return self._run(points, once=False)

    def _first_model(self, points: Points) -> Model | None:
        arguments = self._job.arguments(points)
        if any(len(points.axes[name]) == 0 for name in arguments):
            return None
        return self._job.build(points, dict.fromkeys(arguments, 0))

    def _run(self, given: Any, once: bool) -> xarray.Dataset:
        callbacks.refuse_inside()
        with self._lock, traced("numgraph sweep"):
            if self._solver is None:
                raise ClosedError("this sweep is closed")
            began, job, points, solver = time.perf_counter(), self._job, Points(given), self._solver
            first = self._first_model(points)
            points.resolve(first, job.arguments(points))
            if "status" in points.axes or ("point" in points.axes and points.labels is not None):
                raise ValueError(
                    "an axis cannot be named 'status', nor a column 'point': the dataset needs these names"
                )
            schema: result.Schema = {}
            if first is not None and job.post is None:
                schema = {name: (first.named[name].shape, first.named[name].dtype) for name in job.outputs}
            for name, (shape, _) in schema.items():
                result.dims_of(name, len(shape), points)
            solver.size, solver.choices, compiles = points.size if once else None, {}, solver.compiles
            unswept = {
                name: p for name, p in (first.params if first else {}).items() if name not in points.axes
            }
            attrs = {f"param_{name}": _attribute(param.default) for name, param in unswept.items()}

            def described() -> dict[str, Any]:
                return attrs | {
                    "device": solver.label,
                    "device_name": solver.name,
                    "strategy": ", ".join(solver.choices) or "none",
                    "strategy_reason": "; ".join(filter(None, solver.choices.values())),
                    "compiles": solver.compiles - compiles,
                    "seconds": time.perf_counter() - began,
                    "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
                    "versions": _versions(),
                }

            if self._store is not None:
                from numgraph._sweep.store import Store

                store = Store(self._store, job, points, first, schema, solver.label)
                self._fill(store, points, first, store.missing())
                return store.dataset(described())
            rows = result.Rows(range(points.size), schema)
            self._fill(rows, points, first, [rows.span] if points.size else [])
            return result.dataset(rows, points, described())

    def _fill(self, sink: Any, points: Points, first: Model | None, spans: list[range]) -> None:
        if not spans:
            return
        failed, error = 0, None
        done = points.size - sum(map(len, spans))
        with (
            self._bar(points.size, done) as advance,
            closing(self._solver.solve(points, first, spans)) as outcomes,
        ):
            outcome: Outcome
            for outcome in outcomes:
                sink.put(outcome)
                failed, error = (
                    failed + np.count_nonzero(outcome.status >= Status.FAULT),
                    error or outcome.error,
                )
                advance(len(outcome.points))
        if failed:
            message = (
                f"{failed} of {points.size} points failed, and `status` marks them. The first was {error}"
            )
            warnings.warn_explicit(message, RuntimeWarning, *user_line())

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
        with self._lock:
            if self._cluster is not None and self._solver is not None:
                self._cluster.close()
            self._solver = None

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
) -> xarray.Dataset:
    """Run a graph at many points, each from the same first state.

    Parameters
    ----------
    model : Graph or function
        A function returns a graph, and is called for each value of the axes that its arguments name.
    points : dict, DataFrame, structured array or list of dicts
        A dict of sequences gives every combination, with a dimension for each key. The others give
        one dimension, `point`, in row order. An axis names a parameter, an argument of the model
        function, or an array, whose first contents it then gives.
    outputs : list of str
        The named arrays to keep.
    device : {"cuda", "cuda:1", "cpu"}, optional
        As for `Graph.instantiate`.
    strategy : {"auto", "batch", "update"}
        All give the same bits. "batch" serves many points with each launch; "update" serves any graph.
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
    ) as opened:
        return opened._run(points, once=True)
