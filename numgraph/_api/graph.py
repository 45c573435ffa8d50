"""`ng.Graph`: the calls that describe a simulation."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._api.executable import Executable
from numgraph._config import LaunchConfig
from numgraph._errors import refusal, user_frame, user_line
from numgraph._graph import dot, ops
from numgraph._graph.arrays import ArrayRef, array_of, new_array
from numgraph._graph.blueprint import Item
from numgraph._graph.expr import INT, Parameter, as_expr, condition, promote, whole_number
from numgraph._graph.random import STATE
from numgraph._trace import make, recording, watch
from numgraph._trace.arguments import make_launch
from numgraph._trace.branches import SwitchNode, WhenNode
from numgraph._trace.builder import Builder
from numgraph._trace.current import recording as thread
from numgraph._trace.foreign import host_copy, require_array
from numgraph._trace.holders import Holders
from numgraph._trace.loops import LoopNode
from numgraph._trace.nodes import Node

MEMORY_TYPES = ("device", "host", "managed")


class Graph(Builder):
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

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[ExitStack] = []
        self._entered_at = self._scope

    def __enter__(self) -> Graph:
        block = ExitStack()
        if not self._blocks:
            self._entered_at = self._scope
        block.enter_context(recording.patches.applied())
        block.enter_context(watch.mlir_launches())
        thread.graphs.append(self)
        block.callback(thread.graphs.pop)
        self._blocks.append(block)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        if len(self._blocks) == 1 and self._scope is not self._entered_at:
            self._end_watches()
        self._blocks.pop().close()
        if self._blocks:
            return
        watched, self._host_arrays = self._host_arrays, {}
        shared, self._shared_arrays = self._shared_arrays, {}
        self._interrupted = self._interrupted if kind is None else None
        watch.explain(error)
        thread.intercepted = None
        if kind is not None:
            return
        self._report_interruption(refuse=True)
        self._check_sound()
        for entry in watched.values():
            self._check_host_array(*entry)
        for sampled in shared.values():
            watch.warn_if_changed(*sampled)
        self._check_flags()
        if self._binds:
            self._holders = Holders(self, user_frame())

    def param(self, name: str, default: Any) -> Parameter:
        """Make a named scalar that can change between runs. It has the type that Numba gives `default`."""
        self._check_outside_loops("g.param")
        self._check_new_name(name, parameter=True)
        self._params[name] = param = Parameter(name, default)
        return param

    def array(self, data: Any, name: str | None = None) -> ArrayRef:
        """Make an array that starts as a copy of `data`. Each executable has its own."""
        self._check_outside_loops("g.array")
        self._check_new_name(name)
        contents = host_copy(data, "data")
        self._check_not_stale(data)
        check.element_type(contents.dtype, "the dtype of data")
        return self._adopt(array_of(contents), name)

    def zeros(self, shape: Any, dtype: Any = np.float64, name: str | None = None) -> ArrayRef:
        """Make an array that starts as zeros. Each executable has its own."""
        self._check_outside_loops("g.zeros")
        self._check_new_name(name)
        return self._adopt(
            new_array("owned", check.integers(shape, "shape", 0), check.element_type(dtype)), name
        )

    def bind(self, array: Any, name: str | None = None) -> ArrayRef:
        """Use the caller's array, which all executables then share.

        A device array (Numba, CuPy, PyTorch) is used in place. A NumPy array is copied in before
        each run, and what the graph writes is copied back. Passing an array to a node binds it too.
        """
        self._check_new_name(name)
        view = require_array(array, "array")
        if view is not array:
            view.storage.graph, view.storage.name = self, name
        if name is not None:
            if view.picks or view.storage.kind == "allocated":
                raise ValueError("an array that exists only during a run cannot be bound to a name")
            self._named[name] = view
        return view

    def random_states(
        self, n: int, seed: Any, subsequence_start: int = 0, name: str | None = None
    ) -> ArrayRef:
        """Make the states of Numba's `create_xoroshiro128p_states`.

        `seed` may be a parameter, or an expression of parameters; setting one of them reseeds.
        """
        self._check_outside_loops("g.random_states")
        self._check_new_name(name)
        value = as_expr(seed, "seed")
        if value.dtype.kind not in "iu" or not value.on_host:
            raise TypeError(f"seed must be an integer or an integer parameter, not {check.shown(seed)}")
        seeding = value, check.integer(subsequence_start, "subsequence_start", 0)
        return self._adopt(new_array("owned", (check.integer(n, "n", 0),), STATE, seeding=seeding), name)

    def launch(
        self, kernel: Any, config: LaunchConfig, *args: Any, after: Any = (), name: str | None = None
    ) -> Node:
        """Add a launch of a `@cuda.jit` kernel, a `Kernel` or a `cuda.core` kernel.

        The arguments are all that Numba takes, and parameters and expressions wherever a scalar goes.
        """
        return self._add(make_launch(kernel, config, args), after, name)

    def fill(self, dst: Any, value: Any, *, after: Any = (), name: str | None = None) -> Node:
        """Set every element of `dst` to a number or an expression."""
        return self._add(make.fill(dst, value), after, name)

    def copy(self, dst: Any, src: Any, *, after: Any = (), name: str | None = None) -> Node:
        """Copy `src` to `dst`. They have one dtype; `src` is broadcast; they may overlap."""
        return self._add(make.copy(dst, src), after, name)

    def swap(self, a: Any, b: Any, *, after: Any = (), name: str | None = None) -> Node:
        """Exchange the contents of two arrays."""
        return self._add(make.swap(a, b), after, name)

    def reduce(
        self, op: str, src: Any, out: Any, axis: Any = None, *, after: Any = (), name: str | None = None
    ) -> Node:
        """Put the "sum", "min" or "max" of `src` into `out`, which with no `axis` has one element.

        NaN spreads. The order of a sum depends on shape alone, so its bits repeat on every device.
        """
        return self._add(make.reduce(op, src, out, axis), after, name)

    def allocate(
        self,
        shape: Any,
        dtype: Any,
        *,
        device: Any = None,
        memory_type: str = "device",
        peer_access: Any = None,
        after: Any = (),
        name: str | None = None,
    ) -> ArrayRef:
        """Add an allocation node and return its array, whose first contents are undefined.

        The array exists from here until `free`, or until the graph's end. `memory_type` is "device",
        "host" or "managed". `device` is the GPU that holds it; `peer_access` lists others that use it.
        """
        array = new_array("allocated", check.integers(shape, "shape", 0), check.element_type(dtype))
        if not isinstance(peer_access, list | tuple | None):
            raise TypeError(f"peer_access must be a list of devices, not {check.shown(peer_access)}")
        op = ops.Allocate(
            array,
            None if device is None else _ordinal(device, "device"),
            check.choice(memory_type, "memory_type", MEMORY_TYPES),
            tuple(_ordinal(peer, "each entry of peer_access") for peer in peer_access or ()),
        )
        array.storage.life["allocate"] = self._add(op, after, name)
        self._adopt(array, None).storage.name = name
        return array

    def free(self, array: ArrayRef, *, after: Any = (), name: str | None = None) -> Node:
        """Add a node that frees an array from `allocate`."""
        if not isinstance(array, ArrayRef):
            raise TypeError(f"array must be an array from g.allocate, not {check.shown(array)}")
        storage = array.storage
        if storage.kind != "allocated" or storage.graph is not self or array.key != storage.whole.key:
            raise refusal(
                f"only a whole array from this graph's allocate can be freed, and {array} is not one"
            )
        if "free" in storage.life:
            raise refusal(f"{array} was already freed at {storage.life['free']._line}")
        storage.life["free"] = self._add(ops.Free(array), after, name)
        return storage.life["free"]

    def loop(
        self,
        start: Any,
        stop: Any = ...,
        step: Any = 1,
        *,
        until: Callable[[], Any] | None = None,
        count: Any = None,
        after: Any = (),
        name: str | None = None,
    ) -> LoopNode:
        """Repeat a body on the device: `for t in g.loop(n)` has the effect of `for t in range(n)`.

        The Python body runs only a few times. It may change no Python state, except which array
        stands where: `u, out = out, u`.

        Parameters
        ----------
        start, stop, step : int or expression
            As for `range`. They are read once.
        until : function, optional
            Returns a condition that is tested after each pass, and ends the loop when true.
        count : array, optional
            One element, which receives the number of passes that ran.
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
        if count is not None:
            count = make.fill(count, 0).dst
            if count.size != 1 or count.dtype.kind not in "iuf":
                raise ValueError(f"count must be a numeric array of one element, not {count}")
        node = self._add(ops.Loop(bounds[0], bounds[1], bounds[2], count), after, name, LoopNode)
        assert node._pending is not None
        node._pending._until = until
        return node

    def when(self, cond: Any, *, after: Any = (), name: str | None = None) -> WhenNode:
        """Run a body only if `cond` holds on the device: `with g.when(err[0] > tol):`."""
        self._check_condition(as_expr(cond, "cond"))
        return self._add(ops.Branch(promote(condition(cond, "cond"), INT)), after, name, WhenNode)

    def otherwise(self) -> WhenNode:
        """Give the `when` block just before this one a body for the other case."""
        last = self._scope.nodes[-1] if self._scope.nodes else None
        if not isinstance(last, WhenNode) or len(last._scopes) != 1:
            raise refusal("g.otherwise() must come right after a `with g.when(...):` block")
        public = last._twin if isinstance(last._twin, WhenNode) else last
        public._pending = last
        return public

    def switch(self, expr: Any, *, after: Any = (), name: str | None = None) -> SwitchNode:
        """Choose a body by an integer: `with g.switch(mode) as s:`, then `with s.case(0):` and so on.

        If no case matches, `s.default()` runs, or else nothing.
        """
        self._check_condition(as_expr(expr, "the selector"))
        return self._add(ops.Branch(whole_number(expr, "the selector")), after, name, SwitchNode)

    def callback(
        self, fn: Callable[..., Any], *arrays: Any, after: Any = (), name: str | None = None
    ) -> Node:
        """Call `fn` on the host with NumPy copies of `arrays`.

        It runs on a thread of the driver's and must not call CUDA. Its exception is raised at the next wait.
        """
        return self._add(make.callback(fn, arrays), after, name)

    def capture(self, fn: Callable[..., Any], *arrays: Any, after: Any = (), name: str | None = None) -> Node:
        """Make a node of the work that another library puts on a stream. GPU only.

        At each instantiation `fn(stream, *views)` is called. The executable keeps what it returns, such
        as an FFT plan, and the memory that CuPy allocates during the call.
        """
        return self._add(make.capture(fn, arrays), after, name)

    def record(self, event: Any, *, after: Any = (), name: str | None = None) -> Node:
        """Record an event when all earlier nodes are done."""
        return self._add(make.record(event), after, name)

    def wait(self, event: Any, *, after: Any = (), name: str | None = None) -> Node:
        """Hold all later nodes until an event has happened."""
        return self._add(make.wait(event), after, name)

    def embed(self, child: Graph, *, after: Any = (), name: str | None = None) -> Node:
        """Run another graph, as it is now, as one node. This graph gains its parameters and names."""
        op = make.embed(child)
        self._with_children(Item(-1, op, user_line()))
        node: Node = self._add(op, after, name)
        self._note_child(node)
        return node

    def join(self, *nodes: Node, after: Any = (), name: str | None = None) -> Node:
        """Add an empty node that follows `nodes`."""
        return self._add(ops.Join(), self._nodes_in(nodes) + self._nodes_in(after), name)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """All nodes in program order, with those inside loops and branches."""
        return tuple(n for node in self._top.nodes for n in node._descendants() if not n._hidden)

    @property
    def edges(self) -> set[tuple[Node, Node]]:
        """All pairs of a node and one that waits for it."""
        return {(pred, node) for node in self.nodes for pred in node.pred}

    def to_dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""
        return dot.to_dot(self._blueprint().body)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return dot.picture(self.to_dot(), repr(self))

    def __repr__(self) -> str:
        names = f"parameters: {check.listed(self._params)}; arrays: {check.listed(self._named)}"
        return f"<Graph of {len(self.nodes)} nodes; {names}>"

    def instantiate(
        self,
        device: str | None = None,
        *,
        tuning: Any = None,
        specialize: bool = True,
        device_launch: bool = False,
        checks: bool = False,
        optimize: bool = True,
    ) -> Executable:
        """Compile the graph as it is now, and give it memory on a device.

        Parameters
        ----------
        device : {"cuda", "cuda:1", "cpu"}, optional
            By default the GPU, or with a warning the CPU if there is none.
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
        """
        return Executable(
            self,
            device,
            tuning=tuning,
            specialize=specialize,
            device_launch=device_launch,
            checks=checks,
            optimize=optimize,
        )


def _ordinal(device: Any, what: str) -> int:
    """Read a GPU's number from an integer, "cuda:1", or a device object of Numba, CuPy or cuda.core."""
    if isinstance(device, str) and device.startswith("cuda:") and device[5:].isdecimal():
        return int(device[5:])
    return check.integer(getattr(device, "device_id", getattr(device, "id", device)), what, 0)
