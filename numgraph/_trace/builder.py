"""Adds to a graph: where a node goes, and what must hold when it is added."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._errors import Line, refusal, user_frame, user_line
from numgraph._frontends.registry import frontends
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind, array_of, overlap
from numgraph._graph.blueprint import MAX_NODES, Blueprint, Body, Item, arrays_in, too_many_nodes
from numgraph._graph.expr import Origin, OriginKind, Term, is_scalar
from numgraph._trace import edits, late_binding, libraries, make, values, watch
from numgraph._trace.arrays import Array
from numgraph._trace.current import builders, recording
from numgraph._trace.draft import Draft, DraftNode, Scope
from numgraph._trace.foreign import as_array, checksum, host_copy, require_array
from numgraph._trace.handles import GraphHandle
from numgraph._trace.holders import Holders
from numgraph._trace.nodes import Node, require_node
from numgraph._trace.selftest import check_python


class Builder(Draft):
    """A call that it refuses leaves the draft as it was, so every check comes before the first change."""

    def __init__(self, graph: GraphHandle) -> None:
        super().__init__()
        #: The `ng.Graph` that holds this builder.
        self.graph = graph
        builders[self.serial] = self
        self._constants: weakref.WeakValueDictionary[Any, Storage] = weakref.WeakValueDictionary()
        self._arrays_made = 0
        #: The `with g:` blocks that are open, and the scope in which the outermost began.
        self._blocks: list[ExitStack] = []
        self._entered_at = self.scope
        #: While recording: each NumPy array that a node uses, with the checksum that it had then.
        self._host_arrays: dict[Any, tuple[np.ndarray, int, Line]] = {}

    @property
    def in_last_block(self) -> bool:
        """Whether recording ends with the `with g:` block that is open."""
        return len(self._blocks) == 1

    def begin_recording(self, patches: AbstractContextManager[Any]) -> None:
        block = ExitStack()
        if not self._blocks:
            self._entered_at, self._frontends = self.scope, frontends()
        block.enter_context(patches)
        recording.builders.append(self)
        block.callback(recording.builders.pop)
        self._blocks.append(block)

    def end_recording(self, error: BaseException | None) -> None:
        if self.in_last_block and self.scope is not self._entered_at:
            self.end_watches()
        self._blocks.pop().close()
        if self._blocks:
            return
        watched, self._host_arrays = self._host_arrays, {}
        shared, self.shared_arrays = self.shared_arrays, {}
        reached, self.reached = self.reached, {}
        self.interrupted = self.interrupted if error is None else None
        self.cut_short = None if error is None else (type(error).__name__, user_line(), self.version)
        watch.explain(error)
        watch.warn_if_imported(self._frontends)
        recording.captured_at = None
        if error is not None:
            return
        self.report_interruption(refuse=True)
        self.check_sound()
        for entry in watched.values():
            self._check_host_array(*entry)
        for sampled in shared.values():
            watch.warn_if_changed(*sampled)
        late_binding.check_unchanged(reached)
        if reached and self.binds:
            late_binding.check_numpy_arrays(reached, self.top)
        self.check_flags()
        if self.binds:
            self.holders = Holders(self.top.freeze(), user_frame())

    def _check_new_name(self, name: Any, parameter: bool = False) -> None:
        if name is None and not parameter:
            return
        known = self._with_children() if self.children else None
        # A parent may declare a parameter of its children, to give it one default.
        params = self.params if parameter or known is None else known.params
        if check.text(name, "name") in params or name in (known.named if known else self.named):
            raise ValueError(f"the graph already has a parameter or an array named {name!r}")

    def _with_children(self, *added: Item) -> Blueprint:
        """Gather the names of the graph, its children and any that are `added`, or refuse a clash."""
        items = (node.freeze() for node in self.children.values() if not node.destroyed)
        return self.assemble(Body((*items, *added)))

    def check_declaration(self, what: str, name: Any, parameter: bool = False) -> None:
        """Refuse a new array or parameter inside a loop, or under a name that is taken."""
        self.check_sound()
        if self.scope.in_loop():
            raise refusal(f"{what} inside a loop would make a new one in each pass; make it before the loop")
        self._check_new_name(name, parameter)

    def marks(self, name: str | None) -> dict[str, Any]:
        """Return the fields of a `Storage` that make it this graph's next array."""
        return {"graph_serial": self.serial, "name": name, "ordinal": self._arrays_made}

    def declare(self, array: ArrayRef) -> ArrayRef:
        """Take in an array that was made with `marks`."""
        self._arrays_made += 1
        if array.name is not None:
            self.named[array.name] = array
        return array

    def bind(self, array: Any, name: str | None = None) -> ArrayRef:
        self._check_new_name(name)
        view = require_array(array, "array")
        if not isinstance(array, Array):
            view = view.replace(storage=dataclasses.replace(view.storage, **self.marks(name)))
        if name is not None:
            if view.picks or view.storage.kind == StorageKind.ALLOCATED:
                raise ValueError("an array that exists only during a run cannot be bound to a name")
            self.named[name] = view
        return view

    def allocate(self, op: ops.Allocate, after: Any, name: str | None) -> ArrayRef:
        array, node = op.array, self.add(op, after, name)
        edits.lifetimes[array.storage] = {ops.Allocate: (node.serial, node.line)}
        self._arrays_made += 1
        return array

    def free(self, array: ArrayRef, after: Any, name: str | None) -> DraftNode:
        storage = array.storage
        ours = storage.kind == StorageKind.ALLOCATED and storage.graph_serial == self.serial
        if not ours or array.key != storage.whole.key:
            raise refusal(
                f"only a whole array from this graph's allocate can be freed, and {array} is not one"
            )
        if freed := edits.lifetimes[storage].get(ops.Free):
            raise refusal(f"{array} was already freed at {freed[1]}")
        node = self.add(ops.Free(array), after, name)
        edits.lifetimes[storage][ops.Free] = node.serial, node.line
        return node

    def embed(self, child: object, after: Any, name: str | None) -> DraftNode:
        op = make.embed(child)
        self._with_children(Item(-1, op, user_line()))
        node = self.add(op, after, name)
        self.note_child(node.original or node, child)
        return node

    def add(self, op: ops.Op, after: Any = (), name: Any = None, cls: type[Node] = Node) -> DraftNode:
        """Append a node, which the user sees as a `cls`."""
        self.check_sound()
        if cls is not Node:
            check_python()
        libraries.flush(self)
        scope, op = self.scope, make.placed(op, self.scope.depth)
        if scope in self.between_cases:
            raise refusal("inside `with g.switch(...) as s:`, all work must be inside a `with s.case(k):`")
        embedded = op.child.size if isinstance(op, ops.Embed) else 0
        if len(scope.nodes) >= MAX_NODES or (embedded and self._size_of(scope) + embedded >= MAX_NODES):
            raise too_many_nodes()
        node = DraftNode(self, scope, op, None if name is None else check.text(name, "name"))
        edits.checked(node, op)
        edges = [self._edge(pred, node) for pred in self.nodes_in(after)]
        if self.binds:
            self._watch_host_arrays(node)
        for first, second in filter(None, edges):
            second.after |= {first.serial}
        if scope.original is not None and len(scope.nodes) < len(scope.original.nodes):
            earlier = scope.original.nodes[len(scope.nodes)]
            node.original = (earlier.original or earlier) if type(earlier.public) is cls else None
        node.public = node.original.public if node.original else cls(node)
        if cls is not Node:
            (node.original or node).pending = node
        if self._blocks and isinstance(op, ops.HostCall):
            late_binding.note(node, op)
        scope.nodes.append(node)
        self.version += 1
        return node

    def _size_of(self, scope: Scope) -> int:
        """Count the nodes of a scope, with those of its children."""
        counted, total, _ = scope.counted if scope.counted[2] == self.edits else (0, 0, 0)
        ops_added = (node.op for node in scope.nodes[counted:])
        total += sum(op.child.size for op in ops_added if isinstance(op, ops.Embed))
        scope.counted = len(scope.nodes), total, self.edits
        return len(scope.nodes) + total

    def nodes_in(self, after: Any) -> list[DraftNode]:
        if isinstance(after, Node) or after is None:
            after = [] if after is None else [after]
        if isinstance(after, str) or not hasattr(after, "__iter__"):
            raise TypeError(f"after must be a node or a sequence of nodes, not {check.shown(after)}")
        return [require_node(node, self, "each entry of after") for node in after]

    def _edge(self, pred: DraftNode, node: DraftNode) -> tuple[DraftNode, DraftNode] | None:
        """Lift both ends, through the loops and branches around them, to the scope that they share."""
        around = {outer.scope: outer for outer in _enclosing(pred)}
        for second in _enclosing(node):
            first = around.get(second.scope) or next(
                (around[m] for m in second.scope.originals() if m in around), None
            )
            if first is not None:
                # Other arms of the same branch never run in the same pass.
                return None if first is (second.original or second) else (first, second)
        return None

    def _watch_host_arrays(self, node: DraftNode) -> None:
        if self not in recording.builders:
            return
        for array, _ in node.op.arrays():
            if array.storage.kind == StorageKind.HOST:
                data = array.storage.owner
                key = data.ctypes.data, data.shape, data.strides
                if key in self._host_arrays:
                    self._check_host_array(*self._host_arrays[key])
                else:
                    self._host_arrays[key] = data, checksum(data), node.line
            elif watch.is_shared(array) and array.size and array.key not in self.shared_arrays:
                self.shared_arrays[array.key] = array, watch.sample(array), node.line

    def _check_host_array(self, data: np.ndarray, before: int, line: Line) -> None:
        if checksum(data) != before:
            raise refusal(
                f"the NumPy array that is used at {line} was changed afterwards, but the graph reads it only "
                "when it runs, so both uses would see the new contents. Write it through the graph: "
                "a = g.bind(array); a[i] = x."
            )

    def read(self, view: ArrayRef) -> Term:
        if view.dtype.kind not in "biufcmM":
            raise TypeError(f"an element of {view.dtype} cannot be part of an expression")
        element = Term("element", (), view.dtype, data=self.scope.origin(OriginKind.ELEMENT))
        self.add(ops.Read(view, element))
        return element

    def assign(self, dst: ArrayRef, value: Any) -> None:
        """Add `dst[...] = value`. Host data is taken as it is now, unless an earlier node writes it."""
        array = as_array(value)
        if isinstance(value, values.Value):
            self.check_sees(values.origins_of(value))
            self.add(values.assignment(make.target(dst, "dst"), value))
        elif isinstance(value, Array) or (array is not None and array.storage.kind == StorageKind.DEVICE):
            self.add(make.copy(dst, array))
        elif array is not None and self._writes_on_host(array):
            self._check_not_taken_before()
            self.add(make.copy(dst, array))
        elif is_scalar(value) or (dst.dtype.kind not in "biufc" and not isinstance(value, list | np.ndarray)):
            self.add(make.fill(dst, value))
        else:
            data = value if dst.dtype.names else host_copy(value, "the value")
            self.add(make.copy(dst, self._constant(make.converted(data, dst.dtype, "the value"))))

    def _new_value(self, shape: tuple[int, ...], dtype: np.dtype) -> ArrayRef:
        libraries.flush(self)
        return self.scope.private("value", shape, dtype)

    def hold(self, value: Any) -> tuple[ArrayRef, Origin]:
        """Return an array that keeps what another holds now, and the place from which it does."""
        array = as_array(value)
        on_host = array is None or (
            array.storage.kind == StorageKind.HOST and not isinstance(value, Array | ArrayRef)
        )
        if array is not None and on_host and self._writes_on_host(array):
            self._check_not_taken_before()
        elif array is None or on_host:
            data = host_copy(value, "an operand")
            check.element_type(data.dtype, "the dtype of an operand")
            return self._constant(data), self.top.origin(OriginKind.INDEX)
        kept = self._new_value(array.shape, array.dtype)
        self.add(ops.Hold(kept, array))
        return kept, self.scope.origin(OriginKind.ELEMENT)

    def compute(self, op: ops.Compute, origins: Iterable[Origin]) -> tuple[ArrayRef, Origin]:
        """Add `op`, with new memory for a result like its own."""
        self.check_sees(origins)
        result = self._new_value(op.dst.shape, op.dst.dtype)
        self.add(op.replace(dst=result))
        return result, self.scope.origin(OriginKind.ELEMENT)

    def check_sees(self, origins: Iterable[Origin]) -> None:
        for origin in (origin for origin in origins if not self.scope.sees(origin)):
            raise refusal(
                f"a value of the array at {origin.line} is used outside the loop pass, the branch or the "
                "graph that it belongs to. Keep it in an array that is made before: kept[...] = value."
            )

    def is_portable(self) -> bool:
        return any(scope.owner is not None and scope.owner.portable for scope in self.scope.chain())

    def _check_not_taken_before(self) -> None:
        """Refuse an assignment whose source was a constant in the loop's first pass, and is written since."""
        scope = self.scope
        for original in scope.originals():
            for node in original.nodes[len(scope.nodes) :][:1]:
                if isinstance(node.op, ops.Fill) or any(
                    array.storage.kind == StorageKind.OWNED and not array.storage.writable
                    for array, _ in node.op.arrays()
                ):
                    raise refusal(
                        "the NumPy array that is assigned here is written later in the loop, so its present "
                        "contents cannot stand for every pass. Write g.copy(dst, array)."
                    )

    def _writes_on_host(self, array: ArrayRef) -> bool:
        """Whether `array` is NumPy memory that an earlier node writes."""
        low, high = array.span
        if array.storage.kind != StorageKind.HOST:
            return False
        return any(a < high and low < b for a, b in self.host_spans) and self.uses(array, written_only=True)

    def check_not_stale(self, data: Any) -> None:
        array = as_array(data) if self in recording.builders else None
        if array is not None and self._writes_on_host(array):
            raise refusal(f"{array} would be read now, before the nodes that write it have run; use g.copy")

    def _constant(self, data: np.ndarray) -> ArrayRef:
        """Return a hidden array that holds `data`: the same one for the same data."""
        key = data.dtype, data.shape, hashlib.blake2b(data.tobytes()).digest()
        storage = self._constants.get(key) or array_of(data, writable=False).storage
        self._constants[key] = storage
        return storage.whole

    def copy_to_device(self, dst: ArrayRef, src: Any, now: Callable[[], Any] | None = None) -> None:
        if isinstance(src, values.Value):
            if src.dtype != dst.dtype:
                raise TypeError(f"a copy does not convert: dst is {dst.dtype} and src is {src.dtype}")
            self.assign(dst, src)
            return
        source = require_array(src, "the source")
        if isinstance(src, Array) or source.storage.kind == StorageKind.DEVICE:
            # Numba ignores axes of length one here.
            same = [n for n in dst.shape if n != 1] == [n for n in source.shape if n != 1]
            self.add(
                make.copy(dst, source.reshape(dst.shape) if same and dst.shape != source.shape else source)
            )
            return
        if now is None or self.scope.depth or self.uses(dst):
            raise refusal(
                "copy_to_device from the host would happen now, once, and not at this point of each run. "
                "To make it part of the graph write array[...] = data; between runs, use sim.write."
            )
        now()

    def uses(self, array: ArrayRef, written_only: bool = False) -> bool:
        scopes = (earlier for scope in self.scope.chain() for earlier in (scope, *scope.originals()))
        uses = (use for scope in scopes for node in scope.nodes for use in arrays_in(node.freeze()))
        return any(overlap(array, used) for used, written in uses if written or not written_only)


def _enclosing(node: DraftNode) -> list[DraftNode]:
    """Return the node and the loops and branches around it, from the inside out."""
    return [node, *(scope.owner for scope in node.scope.chain() if scope.owner)]
