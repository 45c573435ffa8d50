"""`ng.sweep` and `ng.Sweep`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from numgraph import _checks as check
from numgraph._api.executable import ClosedError
from numgraph._api.graph import Graph
from numgraph._driver import reentry
from numgraph._run.nvtx_ranges import traced
from numgraph._sweep.coordinator import Coordinator
from numgraph._sweep.job import Job, check_model, frozen, output_names, wants_point
from numgraph._sweep.outcome import Post
from numgraph._sweep.store import store_path
from numgraph._sweep.strategies import STRATEGIES
from numgraph._sweep.tables import PointsLike
from numgraph._tune.tuning import Tuning, overrides_of

if TYPE_CHECKING:
    import distributed
    import xarray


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
        model: Graph | Callable[..., Graph],
        outputs: str | Sequence[str],
        *,
        device: str | None = None,
        strategy: str = "auto",
        tuning: Tuning | None = None,
        specialize: bool = True,
        post: Post | None = None,
        store: str | os.PathLike[str] | None = None,
        client: distributed.Client | None = None,
        progress: bool | None = None,
        checks: bool = False,
        optimize: bool = True,
    ) -> None:
        check_model(model)
        names, overrides = output_names(outputs), overrides_of(tuning)
        reentry.refuse_inside()
        job = Job(
            frozen(model),
            names,
            None if post is None else check.function(post, "post"),
            None if device is None else check.text(device, "device"),
            check.choice(strategy, "strategy", STRATEGIES),
            check.flag(specialize, "specialize"),
            check.flag(checks, "checks"),
            check.flag(optimize, "optimize"),
            store is None,
        )
        if post is not None:
            wants_point(post)
        job = job if overrides is None else job.overridden(overrides)
        progress = None if progress is None else check.flag(progress, "progress")
        path = None if store is None else store_path(store)
        self._coordinator: Coordinator | None = Coordinator(job, path, client, progress)
        self._lock, self._busy, self._store = threading.RLock(), False, path
        if overrides is not None:
            overrides.warn_if_elsewhere(self._coordinator.solver.name)

    def __call__(self, points: PointsLike) -> xarray.Dataset:
        """Run `points`, in any form that `sweep` takes, and return a dataset as it does.

        A single value, as in `run({"alpha": 0.2})`, keeps a dimension of length one.
        """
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

    def _run(self, points: PointsLike, once: bool) -> xarray.Dataset:
        reentry.refuse_inside()
        with self._alone(), traced("numgraph sweep"):
            if self._coordinator is None:
                raise ClosedError("this sweep is closed")
            try:
                result = self._coordinator.run(points, once)
            except KeyboardInterrupt as interrupt:
                if self._store is not None:
                    interrupt.add_note(
                        f"Finished points are in the store {self._store}. The same call computes the rest."
                    )
                raise
            if once:
                self._coordinator.solver.hand_on()
            return result

    def close(self) -> None:
        """Release the device's memory."""
        with self._alone():
            if self._coordinator is not None:
                self._coordinator.solver.close()
            self._coordinator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def sweep(
    model: Graph | Callable[..., Graph],
    points: PointsLike,
    outputs: str | Sequence[str],
    *,
    device: str | None = None,
    strategy: str = "auto",
    tuning: Tuning | None = None,
    specialize: bool = True,
    post: Post | None = None,
    store: str | os.PathLike[str] | None = None,
    client: distributed.Client | None = None,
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
    device : str, optional
        As for `Graph.instantiate`.
    strategy : {"auto", "resident", "batch", "update"}
        All give the same bits. "resident" keeps a point in one block or one cluster, "batch" serves
        many points with each launch, and "update" serves any graph.
    tuning : Tuning, optional
        The settings that `ng.tune` found. A model function is also given `tuning.arguments`.
    specialize : bool
        As for `Graph.instantiate`.
    post : function, optional
        Maps one point's dict of outputs to the dict that is kept. If it requires a second argument, it
        also gets the dict of the point's values.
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
        of range or a failed `require`, 3 an exception in `post`.
        `attrs["arithmetic"]` names what decided the last bits.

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
        return opened._run(points, once=True)  # noqa: SLF001
