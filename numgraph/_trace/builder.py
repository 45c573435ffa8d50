"""The bookkeeping behind `Graph`: where a node goes, and what must hold when it is added."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from numgraph import _checks as check
from numgraph._errors import Line, refusal, user_frame, warn
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, array_of, overlap
from numgraph._graph.blueprint import (
    MAX_NODES,
    Blueprint,
    Body,
    Item,
    arrays_in,
    assemble,
    too_many_nodes,
    walk,
)
from numgraph._graph.expr import BOOL, COMPARISONS, Origin, Parameter, Term, is_scalar
from numgraph._trace import doubts, make, watch
from numgraph._trace.current import recording
from numgraph._trace.foreign import as_array, checksum, host_copy, require_array
from numgraph._trace.holders import Holders
from numgraph._trace.loops import Container
from numgraph._trace.nodes import Node, Scope, next_serial, require_node

if TYPE_CHECKING:
    from numgraph._api.graph import Graph

N = TypeVar("N", bound=Node)


class Builder:
    def __init__(self) -> None:
        self._top = self._scope = Scope()
        self._params: dict[str, Parameter] = {}
        self._named: dict[str, ArrayRef] = {}
        #: For each set of names that an embedded graph brings, a node that brings it.
        self._children: dict[frozenset[str], Node] = {}
        self._constants: weakref.WeakValueDictionary[Any, Storage] = weakref.WeakValueDictionary()
        self._arrays_made = 0
        #: Counts changes, so that edges are worked out again only after one.
        self._version = 0
        #: Counts those of them that did not just add a node.
        self._edits = 0
        #: The body as it was last embedded, and the version that it had then. Parents share it.
        self._embedded: tuple[int, Blueprint] | None = None
        self._has_backward_edges = False
        #: Scopes in which a switch is open, and only its cases may be written.
        self._between_cases: list[Scope] = []
        #: Why the graph can never be completed, once a loop has been left early.
        self._fault: tuple[str, Line] | None = None
        #: The kind and the line of a loop or a branch that an exception took out of the graph, and when.
        self._interrupted: tuple[str, Line, int] | None = None
        #: How many more nodes may be built only to see whether a loop's later passes differ.
        self._spare_nodes = 2**13
        #: For each loop that is open: what watches its present pass.
        self._watches: dict[ExitStack, None] = {}
        #: Whether a node has been given an array of the caller's.
        self._binds = False
        #: Whether `check_flags` has looked at the code that builds the graph.
        self._flags_checked = False
        #: While recording: each array of CuPy's or PyTorch's that a node uses, with its checksum then.
        self._shared_arrays: dict[Any, tuple[ArrayRef, Any, Line]] = {}
        #: While recording: each NumPy array that a node uses, with the checksum that it had then.
        self._host_arrays: dict[Any, tuple[np.ndarray, int, Line]] = {}
        #: Where the program keeps the bound arrays. An executable takes it over, and leaves a weak reference.
        self._holders: Holders | weakref.ref[Holders] | None = None
        #: The spans of NumPy memory that nodes have written. Other memory needs no search of the nodes.
        self._host_spans: set[tuple[int, int]] = set()

    @property
    def _self(self) -> Graph:
        return cast("Graph", self)

    def _lend_holders(self) -> Holders | None:
        """They may lead to the executable, which the graph must not keep alive."""
        holders = self._holders() if isinstance(self._holders, weakref.ref) else self._holders
        if holders is None and self._binds:
            holders = Holders(self._self, user_frame())
        self._holders = None if holders is None else weakref.ref(holders)
        return holders

    def _check_sound(self) -> None:
        if self._fault is not None:
            raise refusal(*self._fault)

    def _check_new_name(self, name: Any, parameter: bool = False) -> None:
        if name is None and not parameter:
            return
        known = self._with_children() if self._children else None
        # A parent may declare a parameter of its children, to give it one default.
        params = self._params if parameter or known is None else known.params
        if check.text(name, "name") in params or name in (known.named if known else self._named):
            raise ValueError(f"the graph already has a parameter or an array named {name!r}")

    def _note_child(self, node: Node) -> None:
        assert isinstance(node._op, ops.Embed)
        if names := frozenset(node._op.child.params.keys() | node._op.child.named.keys()):
            self._children[names] = node

    def _with_children(self, *added: Item) -> Blueprint:
        """Gather the names of the graph, its children and any that are `added`, or refuse a clash."""
        items = (node._freeze() for node in self._children.values() if not node._destroyed)
        return assemble(self._self, Body((*items, *added)))

    def _check_outside_loops(self, what: str) -> None:
        self._check_sound()
        if any(scope.owner and scope.owner.kind == "loop" for scope in self._scope.chain()):
            raise refusal(f"{what} inside a loop would make a new one in each pass; make it before the loop")

    def _adopt(self, array: ArrayRef, name: str | None) -> ArrayRef:
        storage = array.storage
        storage.graph, storage.name, storage.ordinal = self._self, name, self._arrays_made
        self._arrays_made += 1
        if name is not None:
            self._named[name] = array
        return array

    def _add(self, op: ops.Op, after: Any = (), name: Any = None, cls: type[N] = Node) -> N:  # type: ignore[assignment]
        """Append a node. In a loop's later passes, return the node that the first pass made."""
        self._check_sound()
        scope = self._scope
        if scope in self._between_cases:
            raise refusal("inside `with g.switch(...) as s:`, all work must be inside a `with s.case(k):`")
        embedded = op.child.size if isinstance(op, ops.Embed) else 0
        if len(scope.nodes) >= MAX_NODES or (embedded and self._size_of(scope) + embedded >= MAX_NODES):
            raise too_many_nodes()
        node = cls(self._self, scope, op, None if name is None else check.text(name, "name"))
        node._checked(op)
        edges = [self._edge(pred, node) for pred in self._nodes_in(after)]
        self._watch_host_arrays(node)
        for first, second in filter(None, edges):
            second._after |= {first._serial}
        if scope.model is not None and len(scope.nodes) < len(scope.model.nodes):
            twin = scope.model.nodes[len(scope.nodes)]
            node._twin = (twin._twin or twin) if type(twin) is cls else None
        scope.nodes.append(node)
        self._version += 1
        public = cast(N, node._twin or node)
        if isinstance(public, Container):
            public._pending = cast(Container, node)
        return public

    def _size_of(self, scope: Scope) -> int:
        """Count the nodes of a scope, with those of its children."""
        counted, total, edits = scope.counted if scope.counted[2] == self._edits else (0, 0, self._edits)
        ops_added = (node._op for node in scope.nodes[counted:])
        total += sum(op.child.size for op in ops_added if isinstance(op, ops.Embed))
        scope.counted = len(scope.nodes), total, edits
        return len(scope.nodes) + total

    def _nodes_in(self, after: Any) -> list[Node]:
        if isinstance(after, Node) or after is None:
            after = [] if after is None else [after]
        if isinstance(after, str) or not hasattr(after, "__iter__"):
            raise TypeError(f"after must be a node or a sequence of nodes, not {check.shown(after)}")
        return [require_node(node, self._self, "each entry of after") for node in after]

    def _edge(self, pred: Node, node: Node) -> tuple[Node, Node] | None:
        """Lift both ends, through the loops and branches around them, to the scope that they share."""
        holders = {holder._scope: holder for holder in _holders(pred)}
        for second in _holders(node):
            first = holders.get(second._scope) or next(
                (holders[m] for m in _models(second._scope) if m in holders), None
            )
            if first is not None:
                # Other arms of the same branch never run in the same pass.
                return None if first is (second._twin or second) else (first, second)
        return None

    def _watch_host_arrays(self, node: Node) -> None:
        if self._self not in recording.graphs:
            return
        for array, _ in node._op.arrays():
            if array.storage.kind == "host":
                data = array.storage.owner
                key = data.ctypes.data, data.shape, data.strides
                if key in self._host_arrays:
                    self._check_host_array(*self._host_arrays[key])
                else:
                    self._host_arrays[key] = data, checksum(data), node._line
            elif watch.is_shared(array) and array.size and array.key not in self._shared_arrays:
                self._shared_arrays[array.key] = array, watch.sample(array), node._line

    def _check_host_array(self, data: np.ndarray, before: int, line: Line) -> None:
        if checksum(data) != before:
            raise refusal(
                f"the NumPy array that is used at {line} was changed afterwards, but the graph reads it only "
                "when it runs, so both uses would see the new contents. Write it through the graph: "
                "a = g.bind(array); a[i] = x."
            )

    def _read(self, view: ArrayRef) -> Term:
        if view.dtype.kind not in "biufcmM":
            raise TypeError(f"an element of {view.dtype} cannot be part of an expression")
        element = Term("element", (), view.dtype, data=Origin("element", self._scope, next_serial()))
        self._add(ops.Read(view, element))
        return element

    def _assign(self, dst: ArrayRef, value: Any) -> None:
        """Add `dst[...] = value`. Host data is taken as it is now, unless an earlier node writes it."""
        array = as_array(value)
        if isinstance(value, ArrayRef) or (array is not None and array.storage.kind == "device"):
            self._add(make.copy(dst, array))
        elif array is not None and self._writes_on_host(array):
            self._check_not_taken_before()
            self._add(make.copy(dst, array))
        elif is_scalar(value) or (dst.dtype.kind not in "biufc" and not isinstance(value, list | np.ndarray)):
            self._add(make.fill(dst, value))
        else:
            data = value if dst.dtype.names else host_copy(value, "the value")
            self._add(make.copy(dst, self._constant(make.converted(data, dst.dtype, "the value"))))

    def _check_not_taken_before(self) -> None:
        """Refuse an assignment whose source was a constant in the loop's first pass, and is written since."""
        scope = self._scope
        for model in _models(scope):
            for node in model.nodes[len(scope.nodes) :][:1]:
                if isinstance(node._op, ops.Fill) or any(
                    array.storage.kind == "owned" and not array.storage.writable
                    for array, _ in node._op.arrays()
                ):
                    raise refusal(
                        "the NumPy array that is assigned here is written later in the loop, so its present "
                        "contents cannot stand for every pass. Write g.copy(dst, array)."
                    )

    def _writes_on_host(self, array: ArrayRef) -> bool:
        """Whether `array` is NumPy memory that an earlier node writes."""
        low, high = array.span
        near = array.storage.kind == "host" and any(a < high and low < b for a, b in self._host_spans)
        return near and self._uses(array, written_only=True)

    def _check_not_stale(self, data: Any) -> None:
        array = as_array(data) if self._self in recording.graphs else None
        if array is not None and self._writes_on_host(array):
            raise refusal(f"{array} would be read now, before the nodes that write it have run; use g.copy")

    def _check_condition(self, value: Term, loop: Node | None = None) -> None:
        """Refuse a condition that NumPy has already decided, if the graph writes NumPy arrays."""
        if self._host_spans and _decided_by_numpy(value, against_parameters=loop is not None):
            raise refusal(
                "NumPy has computed this condition now, before the nodes that write NumPy arrays have run. "
                "To test an element of one, index it through the graph: g.bind(array)[0]. If the condition "
                "is meant to be fixed, write bool(condition).",
                loop._line if loop else None,
            )

    def _constant(self, data: np.ndarray) -> ArrayRef:
        """Return a hidden array that holds `data`: the same one for the same data."""
        key = data.dtype, data.shape, hashlib.blake2b(data.tobytes()).digest()
        storage = self._constants.get(key) or array_of(data, writable=False).storage
        self._constants[key] = storage
        return storage.whole

    def _copy_to_device(self, dst: ArrayRef, src: Any, now: Callable[[], Any] | None = None) -> None:
        source = require_array(src, "the source")
        if isinstance(src, ArrayRef) or source.storage.kind == "device":
            # Numba ignores axes of length one here.
            same = [n for n in dst.shape if n != 1] == [n for n in source.shape if n != 1]
            self._add(
                make.copy(dst, source.reshape(dst.shape) if same and dst.shape != source.shape else source)
            )
            return
        if now is None or self._scope.depth or self._uses(dst):
            raise refusal(
                "copy_to_device from the host would happen now, once, and not at this point of each run. "
                "To make it part of the graph write array[...] = data; between runs, use sim.write."
            )
        now()

    def _uses(self, array: ArrayRef, written_only: bool = False) -> bool:
        scopes = (earlier for scope in self._scope.chain() for earlier in (scope, *_models(scope)))
        uses = (use for scope in scopes for node in scope.nodes for use in arrays_in(node._freeze()))
        return any(overlap(array, used) for used, written in uses if written or not written_only)

    def _end_watches(self) -> None:
        """A loop that was left can stay alive, in a generator or a traceback, but must not go on watching."""
        while self._watches:
            watch.abandon(self._watches.popitem()[0])

    def _report_interruption(self, refuse: bool) -> None:
        """Only warn if nodes have been added since, which may be a fallback that does the lost work."""
        interrupted, self._interrupted = self._interrupted, None
        if interrupted is None:
            return
        kind, line, serial = interrupted
        message = (
            f"an exception left this {kind} and was caught outside it, so the graph lacks all of its work. "
            "To stop on a condition, use g.loop(n, until=lambda: ...); otherwise catch it inside the body."
        )
        if refuse and all(node._serial < serial for node in self._self.nodes):
            self._fault = self._fault or (message, line)
        else:
            warn(message, line)

    def _check_flags(self) -> None:
        def used() -> set[str]:
            exprs = (expr for item in walk(*self._top.freeze().items) for expr in item.op.exprs())
            return {name for expr in exprs for name in expr.params}

        if self._params and not self._flags_checked:
            self._flags_checked = True
            doubts.check_flags(self._params.values(), used, user_frame())

    def _as_child(self) -> Blueprint:
        version = self._version + len(self._params) + len(self._named)
        if self._embedded is None or self._embedded[0] != version or self._fault or self._scope.owner:
            self._embedded = version, self._blueprint()
        return self._embedded[1]

    def _blueprint(self) -> Blueprint:
        self._check_sound()
        self._report_interruption(refuse=False)
        self._check_flags()
        if self._scope.owner is not None:
            self._end_watches()
            raise refusal(
                f"the {self._scope.owner.kind} is still open. "
                "A loop must run to its end: use until= and not break.",
                self._scope.owner._line,
            )
        for node in (inner for outer in self._top.nodes for inner in outer._descendants()):
            if isinstance(node, Container) and node._pending is not None:
                usage = "for t in g.loop(n):" if node.kind == "loop" else "with"
                raise refusal(f"this {node.kind} was given no body; use it with `{usage}`", node._line)
        return assemble(self._self, self._top.freeze())


def _decided_by_numpy(value: Term, against_parameters: bool) -> bool:
    """Whether a NumPy scalar, such as `array[0] < limit` gives, is the condition or one of its terms."""
    if value.op == "const":
        return not value.weak
    if value.op in ("bitwise_and", "bitwise_or") and value.dtype == BOOL:
        return any(_decided_by_numpy(arg, against_parameters) for arg in value.args)
    # With a NumPy scalar on its left and a parameter on its right, a comparison arrives as a ufunc.
    return (
        against_parameters
        and value.op in COMPARISONS
        and value.on_host
        and value.data is None
        and value.args[0].op == "const"
    )


def _holders(node: Node) -> list[Node]:
    """Return the node and the loops and branches around it, from the inside out."""
    return [node, *(scope.owner for scope in node._scope.chain() if scope.owner)]


def _models(scope: Scope) -> list[Scope]:
    return [] if scope.model is None else [scope.model, *_models(scope.model)]
