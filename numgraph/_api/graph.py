"""`ng.Graph`: the calls that describe a simulation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Literal, NoReturn, cast, get_args

import numpy as np
from numpy.typing import DTypeLike

from numgraph import _checks as check
from numgraph._api.executable import Executable
from numgraph._api.hints import After, ArrayLike, Data, Integer, KernelLike, Number, Scalar, Shape
from numgraph._config import LaunchConfig
from numgraph._errors import GraphError, refusal
from numgraph._graph import display, dot, ops
from numgraph._graph.arrays import StorageKind, array_of, new_array
from numgraph._graph.blueprint import Blueprint
from numgraph._graph.expr import INT, Parameter, as_expr, condition, promote, whole_number
from numgraph._graph.random import STATE
from numgraph._trace import doubts, edits, make, variables
from numgraph._trace.arguments import make_launch
from numgraph._trace.arrays import Array, unwrap, wrap
from numgraph._trace.branches import SwitchNode, WhenNode
from numgraph._trace.builder import Builder
from numgraph._trace.current import recording
from numgraph._trace.draft import DraftNode
from numgraph._trace.expressions import Param
from numgraph._trace.foreign import host_copy
from numgraph._trace.handles import GraphHandle
from numgraph._trace.loops import LoopNode
from numgraph._trace.nodes import Node
from numgraph._trace.recording import current_builder, patches
from numgraph._tune.tuning import Tuning

MemoryType = Literal["device", "host", "managed"]


class Graph(GraphHandle):
    """A description of work for a device. Building one needs no GPU.

    Nodes behave as if they ran in the order in which they were added. Each call that adds work
    returns its `Node`, and takes `after=` (a node or several, as extra predecessors) and `name=`.
    Inside `with g:`, Numba's own launches and device copies are added instead of run.

    Examples
    --------
    >>> with ng.Graph() as g:
    ...     u, out = g.array(first, name="u"), g.zeros(first.shape, first.dtype)
    ...     for t in g.loop(1000):
    ...         diffuse[8, 128](u, out, 0.1)
    ...         u, out = out, u
    >>> sim = g.instantiate()
    """

    _builder: Builder

    def __init__(self) -> None:
        self._builder = Builder(self)

    def __enter__(self) -> Graph:
        self._builder.begin_recording(patches.applied())
        if self._builder.in_last_block:
            variables.reopen(self._builder)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            if error is None and self._builder.in_last_block:
                variables.settle(self._builder)
        finally:
            self._builder.end_recording(error)

    def param(self, name: str, default: Number) -> Param:
        """Make a named scalar that can change between runs. It has the type that Numba gives `default`."""
        self._builder.check_declaration("g.param", name, parameter=True)
        self._builder.params[name] = param = Parameter(name, default, self._builder.serial)
        return Param(param)

    def array(self, data: Data, name: str | None = None) -> Array:
        """Make an array that starts as a copy of `data`. Each executable has its own."""
        self._builder.check_declaration("g.array", name)
        contents = host_copy(data, "data")
        self._builder.check_not_stale(data)
        check.element_type(contents.dtype, "the dtype of data")
        return wrap(self._builder.declare(array_of(contents, **self._builder.marks(name))))

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float64, name: str | None = None) -> Array:
        """Make an array that starts as zeros. Each executable has its own."""
        self._builder.check_declaration("g.zeros", name)
        layout = check.integers(shape, "shape", 0), check.element_type(dtype)
        return wrap(self._builder.declare(new_array(StorageKind.OWNED, *layout, **self._builder.marks(name))))

    def bind(self, array: ArrayLike, name: str | None = None) -> Array:
        """Use the caller's array, which all executables then share.

        A device array (Numba, CuPy, PyTorch) is used in place. A NumPy array is copied in before
        each run, and what the graph writes is copied back. Passing an array to a node binds it too.
        """
        return wrap(self._builder.bind(array, name))

    def random_states(
        self, n: int, seed: Integer, subsequence_start: int = 0, name: str | None = None
    ) -> Array:
        """Make the states of Numba's `create_xoroshiro128p_states`.

        `seed` may be a parameter, or an expression of parameters; setting one of them reseeds.
        """
        self._builder.check_declaration("g.random_states", name)
        value = as_expr(seed, "seed")
        if value.dtype.kind not in "iu" or not value.on_host:
            raise TypeError(f"seed must be an integer or an integer parameter, not {check.shown(seed)}")
        seeding = value, check.integer(subsequence_start, "subsequence_start", 0)
        shape, marks = (check.integer(n, "n", 0),), self._builder.marks(name)
        array = new_array(StorageKind.OWNED, shape, STATE, seeding=seeding, **marks)
        return wrap(self._builder.declare(array))

    def launch(
        self,
        kernel: KernelLike,
        config: LaunchConfig,
        *args: object,
        after: After = (),
        name: str | None = None,
    ) -> Node:
        """Add a launch of a `@cuda.jit` kernel, a `Kernel` or a `cuda.core` kernel.

        The arguments are all that Numba takes, and parameters and expressions wherever a scalar goes.
        """
        return self._builder.add(make_launch(kernel, config, args), after, name).public

    def fill(
        self,
        dst: ArrayLike,
        value: Scalar | tuple[object, ...] | str | bytes,
        *,
        after: After = (),
        name: str | None = None,
    ) -> Node:
        """Set every element of `dst` to a number or an expression."""
        return self._builder.add(make.fill(dst, value), after, name).public

    def copy(self, dst: ArrayLike, src: ArrayLike, *, after: After = (), name: str | None = None) -> Node:
        """Copy `src` to `dst`. They have one dtype; `src` is broadcast; they may overlap."""
        return self._builder.add(make.copy(dst, src), after, name).public

    def swap(self, a: ArrayLike, b: ArrayLike, *, after: After = (), name: str | None = None) -> Node:
        """Exchange the contents of two arrays."""
        return self._builder.add(make.swap(a, b), after, name).public

    def reduce(
        self,
        op: Literal["sum", "min", "max"],
        src: ArrayLike,
        out: ArrayLike,
        axis: int | Sequence[int] | None = None,
        *,
        after: After = (),
        name: str | None = None,
    ) -> Node:
        """Put the "sum", "min" or "max" of `src` into `out`, which with no `axis` has one element.

        NaN spreads. The order of a sum depends on shape alone, so its bits repeat on every device.
        """
        return self._builder.add(make.reduce(op, src, out, axis), after, name).public

    def allocate(
        self,
        shape: Shape,
        dtype: DTypeLike,
        *,
        device: object = None,
        memory_type: MemoryType = "device",
        peer_access: Sequence[object] | None = None,
        after: After = (),
        name: str | None = None,
    ) -> Array:
        """Add an allocation node and return its array, whose first contents are undefined.

        The array exists from here until `free`, or until the graph's end. `memory_type` is "device",
        "host" or "managed". `device` is the GPU that holds it; `peer_access` lists others that use it.
        """
        layout = check.integers(shape, "shape", 0), check.element_type(dtype)
        array = new_array(StorageKind.ALLOCATED, *layout, **self._builder.marks(name))
        if not isinstance(peer_access, list | tuple | None):
            raise TypeError(f"peer_access must be a list of devices, not {check.shown(peer_access)}")
        op = ops.Allocate(
            array,
            None if device is None else _ordinal(device, "device"),
            check.choice(memory_type, "memory_type", get_args(MemoryType)),
            tuple(_ordinal(peer, "each entry of peer_access") for peer in peer_access or ()),
        )
        return wrap(self._builder.allocate(op, after, name))

    def free(self, array: Array, *, after: After = (), name: str | None = None) -> Node:
        """Add a node that frees an array from `allocate`."""
        if not isinstance(array, Array):
            raise TypeError(f"array must be an array from g.allocate, not {check.shown(array)}")
        return self._builder.free(unwrap(array), after, name).public

    def loop(
        self,
        start: Integer,
        stop: Integer | EllipsisType = ...,
        step: Integer = 1,
        *,
        until: Callable[[], Scalar] | None = None,
        count: ArrayLike | None = None,
        met: ArrayLike | None = None,
        after: After = (),
        name: str | None = None,
    ) -> LoopNode:
        """Repeat a body on the device: `for t in g.loop(n)` has the effect of `for t in range(n)`.

        The Python body runs only a few times. It may change no Python state, except which array
        stands where, as in `u, out = out, u`, and what holds an expression, as in `time += dt`.

        Parameters
        ----------
        start, stop, step : int or expression
            As for `range`. They are read once.
        until : function, optional
            Returns a condition that is tested after each pass, and ends the loop when true.
        count : array, optional
            One element, which receives the number of passes that ran.
        met : array, optional
            One element, which receives 1 if `until` has ended the loop, and 0 if it has run out of passes.
        """
        start, stop = (0, start) if stop is ... else (start, stop)
        bounds = [
            whole_number(value, f"the loop's {n}")
            for n, value in (("start", start), ("stop", stop), ("step", step))
        ]
        if bounds[2].op == "const" and bounds[2].data == 0:
            raise ValueError("the loop's step must not be zero")
        if until is not None:
            check.function(until, "until")
        counter = None if count is None else make.fill(count, 0).dst
        if counter is not None and (counter.size != 1 or counter.dtype.kind not in "iuf"):
            raise ValueError(f"count must be a numeric array of one element, not {counter}")
        flag = None if met is None else make.fill(met, 0)
        if flag is not None and (until is None or flag.dst.size != 1 or flag.dst.dtype.kind not in "biuf"):
            raise ValueError(
                f"met must be a numeric array of one element, in a loop with until; it is {flag.dst}"
            )
        if flag is not None:
            edits.checked(DraftNode(self._builder, self._builder.scope, flag, None), flag)
        node = self._builder.add(ops.Loop(bounds[0], bounds[1], bounds[2], counter), after, name, LoopNode)
        node.until, node.met = until, None if flag is None else flag.dst
        return node.public

    def when(self, cond: Scalar, *, after: After = (), name: str | None = None) -> WhenNode:
        """Run a body only if `cond` holds on the device: `with g.when(err[0] > tol):`."""
        if self._builder.host_spans:
            doubts.check_condition(as_expr(cond, "cond"))
        return self._builder.add(
            ops.Branch(promote(condition(cond, "cond"), INT)), after, name, WhenNode
        ).public

    def otherwise(self) -> WhenNode:
        """Give the `when` block just before this one a body for the other case."""
        last = self._builder.scope.nodes[-1] if self._builder.scope.nodes else None
        if last is None or not isinstance(last.public, WhenNode) or len(last.bodies) != 1:
            raise refusal("g.otherwise() must come right after a `with g.when(...):` block")
        (last.original or last).pending = last
        return last.public

    def switch(self, expr: Integer, *, after: After = (), name: str | None = None) -> SwitchNode:
        """Choose a body by an integer: `with g.switch(mode) as s:`, then `with s.case(0):` and so on.

        If no case matches, `s.default()` runs, or else nothing.
        """
        if self._builder.host_spans:
            doubts.check_condition(as_expr(expr, "the selector"))
        return self._builder.add(
            ops.Branch(whole_number(expr, "the selector")), after, name, SwitchNode
        ).public

    def callback(
        self, fn: Callable[..., object], *arrays: object, after: After = (), name: str | None = None
    ) -> Node:
        """Call `fn` on the host, with what its arguments hold at this point of the program.

        Arrays and values arrive as NumPy copies, expressions as numbers, and anything else as it is. Calls
        come in program order, and must not use the GPU. An exception is raised at the next wait; in a loop or
        a branch it also ends the run.
        """
        return self._builder.add(make.callback(fn, arrays), after, name).public

    def require(self, condition: Scalar, message: str, *, after: After = (), name: str | None = None) -> Node:
        """End the run here unless `condition` holds. The wait then raises a `DeviceError` with the message.

        In a sweep, the point gets the status of a fault.
        """
        return self._builder.add(make.require(condition, message), after, name).public

    def capture(
        self, fn: Callable[..., object], *arrays: ArrayLike, after: After = (), name: str | None = None
    ) -> Node:
        """Make a node of the work that another library puts on a stream. GPU only.

        At each instantiation `fn(stream, *views)` is called. The executable keeps what it returns, such
        as an FFT plan, and the memory that CuPy allocates during the call.
        """
        return self._builder.add(make.capture(fn, arrays), after, name).public

    def record(self, event: object, *, after: After = (), name: str | None = None) -> Node:
        """Record an event when all earlier nodes are done."""
        return self._builder.add(make.record(event), after, name).public

    def wait(self, event: object, *, after: After = (), name: str | None = None) -> Node:
        """Hold all later nodes until an event has happened."""
        return self._builder.add(make.wait(event), after, name).public

    def embed(self, child: Graph, *, after: After = (), name: str | None = None) -> Node:
        """Run another graph, as it is now, as one node. This graph gains its parameters and names."""
        return self._builder.embed(child, after, name).public

    def join(self, *nodes: Node, after: After = (), name: str | None = None) -> Node:
        """Add an empty node that follows `nodes`."""
        preds = self._builder.nodes_in(nodes) + self._builder.nodes_in(after)
        return self._builder.add(ops.Join(), [pred.public for pred in preds], name).public

    @property
    def nodes(self) -> tuple[Node, ...]:
        """All nodes in program order, with those inside loops and branches."""
        return tuple(node.public for node in self._builder.top.descendants() if not node.hidden)

    @property
    def edges(self) -> set[tuple[Node, Node]]:
        """All pairs of a node and one that waits for it."""
        return {(pred, node) for node in self.nodes for pred in node.pred}

    def _blueprint(self) -> Blueprint:
        return self._builder.blueprint()

    def to_dot(self) -> str:
        """Return the graph in Graphviz's DOT language.

        A notebook shows a graph as the picture of this text, or as an outline if Graphviz is missing.
        """
        return dot.to_dot(self._blueprint())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        try:
            return display.display_data(self._blueprint(), repr(self))
        except GraphError as error:
            return {"text/plain": f"{self!r}\nIt cannot run as it is: {error}"}

    # A type checker would take this to mean that a graph has every attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            message = f"'Graph' object has no attribute {name!r}"
            if not name.startswith("_") and name in vars(Executable):
                message += f". An executable has it: write sim = g.instantiate(), and then use sim.{name}"
            raise AttributeError(message, name=name, obj=self)

    def __repr__(self) -> str:
        names = (
            f"parameters: {check.listed(self._builder.params)}; arrays: {check.listed(self._builder.named)}"
        )
        return f"<Graph of {len(self.nodes)} nodes; {names}>"

    def instantiate(
        self,
        device: str | None = None,
        *,
        tuning: Tuning | None = None,
        specialize: bool = True,
        device_launch: bool = False,
        checks: bool = False,
        optimize: bool = True,
        progress: bool | None = None,
    ) -> Executable:
        """Compile the graph as it is now, and give it memory on a device.

        Parameters
        ----------
        device : str, optional
            "cuda", "cuda:1" or "cpu". By default the GPU, or with a warning the CPU if there is none.
        tuning : Tuning, optional
            The settings that `ng.tune` found for this graph.
        specialize : bool
            Compile shapes and launch dimensions into the kernels. `False` gives Numba's own code.
        device_launch : bool
            Let kernels launch the executable's `handle`. CUDA then allows only kernels, copies and fills.
        checks : bool
            Keep the kernels' bounds checks on a GPU, as the CPU device always does.
        optimize : bool
            `False` gives one node for each launch, with the same bits. `specialize=False` implies it.
        progress : bool, optional
            Whether to show a bar for the outermost loop. By default, only a run that lasts for seconds does.
        """
        return Executable(
            self,
            device,
            tuning=tuning,
            specialize=specialize,
            device_launch=device_launch,
            checks=checks,
            optimize=optimize,
            progress=progress,
        )


def current_graph() -> Graph | None:
    """Return the graph of the innermost `with g:` block on this thread, or `None` outside any."""
    return cast(Graph, current_builder().graph) if recording.builders else None


def _ordinal(device: object, what: str) -> int:
    """Read a GPU's number from an integer, "cuda:1", or a device object of Numba, CuPy or cuda.core."""
    if isinstance(device, str) and device.startswith("cuda:") and device[5:].isdecimal():
        return int(device[5:])
    return check.integer(getattr(device, "device_id", getattr(device, "id", device)), what, 0)
