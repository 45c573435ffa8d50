"""`ng.Executable`: a graph on a device, with its state."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import EllipsisType
from typing import TYPE_CHECKING

import numpy as np

from numgraph import _checks as check
from numgraph._api.executable_node import Edit, ExecutableNode
from numgraph._api.hints import ArrayLike, Data, Number
from numgraph._devices import open_device
from numgraph._driver import reentry
from numgraph._driver.calls import cu
from numgraph._errors import Error, GraphError, warn
from numgraph._graph.arrays import ArrayRef, StorageKind
from numgraph._graph.blueprint import Blueprint, is_carried, map_items, sorted_items
from numgraph._measure.profile import profile
from numgraph._plan.steps import Settings
from numgraph._run import checkpoint, takeover, turns
from numgraph._run.nvtx_ranges import traced
from numgraph._run.rebinding import Bindings
from numgraph._run.state import State
from numgraph._run.values import defaults, read_values
from numgraph._run.view import View
from numgraph._settings.apply import WrittenLaunches
from numgraph._trace import feedback, make
from numgraph._trace.arrays import Array
from numgraph._trace.draft import Draft
from numgraph._trace.expressions import Expr
from numgraph._trace.foreign import as_array, host_copy, require_array
from numgraph._trace.handles import GraphHandle, draft_node_of, draft_of
from numgraph._trace.nodes import Node
from numgraph._tune.tuning import Tuning, overrides_of

if TYPE_CHECKING:
    import pandas


class ClosedError(GraphError, ValueError):
    """An executable or a sweep was used after it was closed."""


_PAUSED = "The run is paused. sim.resume() goes on with it, and sim.read and sim.save work meanwhile."
_ABANDONED = (
    "Leaving the `with` block has closed the executable, so its run cannot be resumed. To keep a run "
    "after an interrupt, write sim = g.instantiate() with no `with`."
)


def _drop(state: State) -> None:
    """Let a run in flight end before its memory goes, although nobody is left to wait for it."""
    try:
        state.close(abandon=False)
    except Exception as error:
        warnings.warn(
            f"an executable was dropped with an error that nobody waited for: {error}", stacklevel=1
        )


class Executable:
    """A graph that is ready to run, with its own arrays and parameter values.

    `Graph.instantiate` makes it. Later edits of the graph do not reach it, unless `update` is asked to
    take them over. It has one state, so each thread that runs by itself needs its own. Use it in a `with`
    block, or call `close`, to release its memory at a known time.

    Attributes
    ----------
    device : str
        "cuda:<number>" or "cpu".
    device_name : str
        Such as "NVIDIA H100 80GB HBM3".
    """

    def __init__(
        self,
        graph: GraphHandle,
        device: str | None = None,
        *,
        tuning: Tuning | None = None,
        specialize: bool = True,
        device_launch: bool = False,
        checks: bool = False,
        optimize: bool = True,
        progress: bool | None = None,
    ) -> None:
        draft = draft_of(graph)
        self._tuning = overrides_of(tuning)
        self._written = WrittenLaunches()
        specialize, device_launch = (
            check.flag(specialize, "specialize"),
            check.flag(device_launch, "device_launch"),
        )
        checks = check.flag(checks, "checks")
        progress = None if progress is None else check.flag(progress, "progress")
        reentry.refuse_inside()
        blueprint, opened = self._blueprint_of(draft), open_device(device)
        self.device, self.device_name = opened.label, opened.name
        settings = Settings(specialize, checked=checks, optimize=check.flag(optimize, "optimize"))
        if self._tuning is not None:
            self._tuning.warn_if_elsewhere(opened.name)
            settings = self._tuning.settings(settings)
        with traced("numgraph instantiate"):
            self._state: State | None = State(blueprint, opened, settings, device_launch, progress)
        #: The graph that it was last made from, whose later parameters an update of a node may use.
        self._draft: Draft | None = draft
        self._set_by_user: set[str] = set()
        self._bindings, self._turns = Bindings(draft.lend_holders()), turns.Turns()
        self._lock = threading.RLock()
        self._finalizer = weakref.finalize(self, reentry.outside, _drop, self._state)
        self._finalizer.atexit = False

    def _blueprint_of(self, draft: Draft) -> Blueprint:
        blueprint = draft.blueprint()
        if self._tuning is None:
            return blueprint
        body = self._tuning.body(blueprint.body)
        self._written.note(blueprint.body, body)
        return blueprint._replace(body=body)

    @contextmanager
    def _open(self) -> Iterator[State]:
        reentry.refuse_inside()
        with self._lock:
            if self._state is None:
                raise ClosedError(
                    "this executable is closed, by close() or by the end of its `with` block; "
                    "g.instantiate() makes a new one"
                )
            try:
                yield self._state
            except KeyboardInterrupt as interrupt:
                if self.paused and _PAUSED not in getattr(interrupt, "__notes__", ()):
                    interrupt.add_note(_PAUSED)
                raise

    def run(self, /, **params: Number) -> None:
        """Set parameters, which stay set, run once from the present state, and wait.

        The run comes after earlier work on the default stream, and on the streams that bound arrays name.
        """
        with self._open() as state, traced("numgraph run"):
            self._turns.take(turns.RUN)
            self._bindings.warn_if_replaced(state.blueprint)
            self._set(state, params)
            self._run_and_wait(state, resume=False)

    def _run_and_wait(self, state: State, resume: bool) -> None:
        assert self._draft is not None
        state.prepare(resume=resume, waits=True)
        with feedback.watching_inputs(self._draft):
            state.start(None, waits=True)
            state.wait()

    def start(self, stream: object = None) -> None:
        """Begin a run and return. `stream` may be of Numba, CuPy, PyTorch or cuda.core, or a raw handle."""
        with self._open() as state, traced("numgraph start"):
            self._turns.take(turns.RUN)
            self._bindings.warn_if_replaced(state.blueprint)
            state.prepare(resume=False, waits=False)
            state.start(stream, waits=False)

    def stop(self) -> None:
        """Ask the run in flight to pause at the end of a pass of its outermost loop, and return at once.

        Any thread, a signal handler or a callback may call this. The wait then returns, and `paused` says
        whether the run has paused or has ended first. With no run in flight it does nothing.
        """
        if flight := getattr(self._state, "flight", None):
            flight.stop()

    @property
    def paused(self) -> bool:
        """Whether the last wait has found the run paused, or `load` has brought a paused one."""
        return bool(getattr(self._state, "paused", None))

    def resume(self) -> None:
        """Go on with a paused run, and wait. It ends with the bits of a run that had never paused."""
        with self._open() as state, traced("numgraph run"):
            state.wait()
            if not state.paused:
                raise GraphError(
                    "there is no paused run to resume; sim.run() begins one from the present state"
                )
            self._turns.take(turns.RUN)
            self._bindings.warn_if_replaced(state.blueprint)
            self._run_and_wait(state, resume=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Wait, and write a checkpoint: the arrays, the parameters, and the place of a paused run.

        It holds the arrays that the graph owns, and those of the caller's that it writes. `numpy.load` reads
        it. Whatever goes wrong, an earlier file at `path` stays whole until the new one is.
        """
        with self._open() as state:
            file = check.path(path, "path")
            self._turns.take(turns.READ)
            state.wait()
            checkpoint.save(state, file, self._written.restored(state.blueprint))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Wait, and take the state from a checkpoint of the same graph, from any process or device.

        If it was saved during a pause, `resume` goes on from there. The file of another graph, or a damaged
        one, is a `ValueError` and changes nothing.
        """
        with self._open() as state:
            file = check.path(path, "path")
            state.wait()
            found = checkpoint.read(state, file, self._written.restored(state.blueprint))
            self._turns.take(turns.PREPARE)
            checkpoint.restore(state, found)
            self._set_by_user.update(found.values)

    def synchronize(self) -> None:
        """Wait for the runs that were started, and raise the first error that they met."""
        with self._open() as state:
            state.wait()

    def _set(self, state: State, params: dict[str, Number]) -> None:
        if params:
            state.set(read_values(state.blueprint.params, params))
            self._set_by_user.update(params)

    def update(self, graph: GraphHandle | EllipsisType = ..., /, **params: Number) -> None:
        """Set parameters, or take over the edits of a graph of the same topology.

        Parameters change through node updates, with no compile. Floats round to the parameter's type;
        a value that it cannot hold is refused. With a graph, the arrays keep their state, and the
        parameters that were set keep their values. Runs already started are not affected.
        """
        with self._open() as state:
            self._turns.take(turns.SET)
            if graph is ...:
                self._set(state, params)
                return
            draft = draft_of(graph, "update takes an ng.Graph, or parameters as keywords")
            blueprint = takeover.carry_over(state.blueprint, self._blueprint_of(draft))
            same_graph = draft is self._draft
            blueprint = self._bindings.applied(blueprint) if same_graph else blueprint
            changes = read_values(blueprint.params, params)
            kept = {name: state.values[name] for name in self._set_by_user & state.values.keys()}
            owned = state.machine.owned
            taken_over = {
                new: old
                for new, old in takeover.matching_storages(state.blueprint, blueprint).items()
                if old in owned and new not in owned
            }
            owned.update({new: owned[old] for new, old in taken_over.items()})
            try:
                state.load(blueprint, state.values | defaults(blueprint.params) | kept)
            except BaseException:
                for new in taken_over:
                    del owned[new]
                raise
            if not same_graph:
                state.paused = {}
                self._draft, self._bindings = draft, Bindings(draft.lend_holders())
            state.set(changes)
            self._set_by_user.update(params)

    def rebind(self, old: ArrayLike | str, new: ArrayLike) -> None:
        """Use another array of the caller's in the place of a bound one, which may be given by its name.

        It must have the same shape, dtype and strides. Views of the old array become views of the new one.
        Nothing is copied, and neither the graph nor a run that has started is affected.
        """
        with self._open() as state:
            self._turns.take(turns.PREPARE)
            pair = self._array(state, old), require_array(new, "new")
            state.load(self._bindings.rebound(state.blueprint, *pair), state.values)
            self._bindings.note(*pair)

    @property
    def params(self) -> dict[str, np.generic]:
        """The present value of each parameter."""
        with self._open() as state:
            return {name: state.values[name][0] for name in state.blueprint.params}

    def _array(self, state: State, which: object) -> ArrayRef:
        if isinstance(which, str):
            if which not in state.blueprint.named:
                raise ValueError(check.unknown("array", which, state.blueprint.named))
            return state.blueprint.named[which]
        array = as_array(which)
        if array is None:
            hint = (
                "; for one element, use a slice: a[i:i + 1]. For a carried number, give its name: "
                "ng.variable(0.0, name='time'), and then sim.read('time')"
            ) * isinstance(which, Expr)
            raise TypeError(f"expected an array of the graph or its name, not {check.shown(which)}{hint}")
        storage = array.storage
        if array.picks or storage.kind == StorageKind.ALLOCATED:
            raise ValueError(f"{array} exists only during a run; copy it to an array from g.zeros")
        if (
            not storage.foreign
            and storage not in state.machine.owned
            and storage.graph_serial not in state.blueprint.graph_serials
        ):
            raise ValueError(
                f"{array} belongs to another graph. If the graph was built again, instantiate it again."
            )
        # What g.bind returned stands for whichever array is bound in its place.
        return self._bindings.moved(array) if isinstance(which, Array) else array

    def read(self, array_or_name: ArrayLike | str) -> np.ndarray:
        """Wait, and return a NumPy copy of an array."""
        with self._open() as state:
            array = self._array(state, array_or_name)
            self._turns.take(turns.READ)
            state.wait()
            return state.read(array)

    def write(self, array_or_name: ArrayLike | str, data: Data) -> None:
        """Wait, and replace an array's contents with `data`: of the same shape, or one value for all."""
        with self._open() as state:
            array = self._array(state, array_or_name)
            if not array.storage.writable:
                raise ValueError(f"{array} is read-only")
            listed = array.dtype.names and isinstance(data, list | tuple)
            contents = make.converted(data if listed else host_copy(data, "data"), array.dtype, "data")
            if contents.ndim and contents.shape != array.shape:
                raise ValueError(f"data has shape {contents.shape}, but {array} has {array.shape}")
            self._turns.take(turns.PREPARE)
            state.wait()
            if not state.paused and is_carried(array, state.blueprint.body):
                warn(
                    f"{array_or_name!r} is an ng.variable, which starts anew in every run, so the next run "
                    "overwrites this. To choose its first value, start it from a parameter: "
                    "ng.variable(g.param('start', 0.0))."
                )
            state.write(array, contents)

    def view(self, array_or_name: ArrayLike | str) -> View:
        """Return an array without a copy, for DLPack and the CUDA (on the CPU, NumPy's) array interface.

        It keeps its memory alive, even after `close`. Handing it to a library waits for runs in flight.
        """
        with self._open() as state:
            array = self._array(state, array_or_name)
            if array.storage.kind == StorageKind.HOST:
                raise ValueError(
                    f"{array} is the caller's NumPy array, which needs no view; or use g.array(data)"
                )
            self._turns.take(turns.READ)
            state.wait()
            address, owner = state.locate(array)
            if not array.storage.foreign:
                state.assumptions.distrust(array, owner)
            return View(array, address, state.device.ordinal, owner, state.machine.stream.synchronize)

    def reset(self) -> None:
        """Give the graph's own arrays their first contents again. Parameters keep their values.

        It is refused if the graph writes an array of the caller's, of which it keeps no copy.
        """
        with self._open() as state:
            self._turns.take(turns.PREPARE)
            state.reset()

    def profile(self) -> pandas.DataFrame:
        """Wait, and return a table of each node's time and resources. The state is left as it was.

        Each node is timed alone, on a copy of the present state, in the first pass of its loops.
        Callbacks are not called.
        """
        from numgraph._measure.table import Table

        with self._open() as state, traced("numgraph profile"):
            state.wait()
            return Table(profile(state))

    def explain(self) -> pandas.DataFrame:
        """Return a table of what the optimiser did, with a row for each kernel node.

        `node` is its name, and `how` is "alone", "fused" or "tiled". `notes` says what was done, and what
        in the kernel stopped more. Printing the table, or showing it in a notebook, gives the notes whole.
        """
        from numgraph._measure.table import Table

        with self._open() as state:
            state.use_program()
            return Table(state.machine.program.explain(), columns=["node", "how", "notes"])

    def __getitem__(self, node: Node) -> ExecutableNode:
        """Return this executable's own copy of a node, to update or disable it."""
        if not isinstance(node, Node):
            raise TypeError(
                f"an executable is indexed by a node, not {check.shown(node)}; for an array, use read"
            )
        return ExecutableNode(draft_node_of(node), self._open, self._change)

    def _change(self, edit: Edit) -> None:
        """Replace the item that has the serial of the one that `edit` returns."""
        with self._open() as state:
            new, old = edit(state, self._bindings.moved), state.blueprint
            body = map_items(old.body, lambda item: new if item.serial == new.serial else item)
            sorted_items(body)
            assert self._draft is not None
            gathered = self._draft.assemble(body)
            serials = tuple(dict.fromkeys((*old.graph_serials, *gathered.graph_serials)))
            blueprint = gathered._replace(graph_serials=serials)
            state.load(blueprint, defaults(blueprint.params) | state.values)

    @property
    def handle(self) -> cu.CUgraphExec:
        """The raw `CUgraphExec`. Updating a node may replace it, and so may asking for a node's handles."""
        with self._open() as state:
            return state.raw_handle("exec")

    @property
    def graph_handle(self) -> cu.CUgraph:
        """The raw `CUgraph` that `handle` was instantiated from."""
        with self._open() as state:
            return state.raw_handle("graph")

    def close(self) -> None:
        """Wait for runs in flight, raising any error that they met, and release everything.

        A run that was stopped or interrupted is abandoned instead.
        """
        self._close(abandon=False)

    def _close(self, abandon: bool) -> None:
        reentry.refuse_inside()
        flight = getattr(self._state, "flight", None)
        if flight and flight.stopping and flight.running:
            flight.machine.abandon()
        with self._lock:
            state, self._state = self._state, None
            self._finalizer.detach()
            self._draft, self._bindings = None, Bindings(None)
            if state is not None:
                try:
                    state.close(abandon)
                finally:
                    # A compile leaves frames for the collector, and those may still refer to the state.
                    vars(state).clear()

    def __enter__(self) -> Executable:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if _PAUSED in (notes := getattr(error, "__notes__", [])) and self.paused:
            notes[notes.index(_PAUSED)] = _ABANDONED
        with suppress(*[Error] * (kind is not None)):
            self._close(abandon=kind is not None and not issubclass(kind, Exception))

    def __repr__(self) -> str:
        # It takes no lock, so that it answers while another thread waits for a run.
        if (state := self._state) is None:
            return f"<closed Executable on {self.device}>"
        stage = "started " if state.running else "paused " * self.paused
        params = ", ".join(f"{name}={state.values[name][0]!s}" for name in state.blueprint.params)
        return f"<{stage}Executable on {self.device}{'; ' * bool(params)}{params}>"
