"""A graph while it can still change: its scopes and nodes, and how they freeze into a blueprint."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

import numpy as np

from numgraph._errors import GraphError, Line, raised, refusal, user_frame, user_line, warn
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, StorageKind, new_array
from numgraph._graph.blueprint import (
    MAX_NESTING,
    Blueprint,
    Body,
    Item,
    assemble,
    next_serial,
    visible_predecessors,
    walk,
)
from numgraph._graph.expr import Origin, OriginKind, Parameter, as_expr
from numgraph._python.reach import Found
from numgraph._trace import doubts, watch
from numgraph._trace.cells import Cells
from numgraph._trace.expressions import Expr
from numgraph._trace.holders import Holders
from numgraph._trace.reachable import Sight
from numgraph._trace.values import Value, origins_of


class Scope:
    """The nodes of the graph's top level, of one pass of a loop, or of one arm of a branch."""

    def __init__(
        self, owner: DraftNode | None = None, original: Scope | None = None, case: int | None = None
    ) -> None:
        self.owner, self.case, self.serial = owner, case, next_serial()
        #: In a loop's later passes: the scope that the first pass built at this place.
        self.original = original
        self.nodes: list[DraftNode] = []
        #: How many more it has had, which the user has destroyed.
        self.destroyed = 0
        #: The reads and assignments of carried numbers that come before its nodes, and after them.
        self.head: list[Item] = []
        self.tail: list[Item] = []
        #: What all passes share at this place, such as working memory. Only that of `first` is used.
        self.shared: dict[Any, Any] = {}
        #: How many nodes have been counted, what their children hold, and the graph's edits at that time.
        self.counted = 0, 0, 0
        self.depth: int = owner.scope.depth + 1 if owner else 0
        if self.depth > MAX_NESTING:
            raise refusal(f"loops and branches are nested more than {MAX_NESTING} deep")
        self._edges: tuple[int, Edges, Edges] = (-1, {}, {})

    def chain(self) -> Iterator[Scope]:
        """Yield this scope and those around it."""
        yield self
        if self.owner is not None:
            yield from self.owner.scope.chain()

    def originals(self) -> list[Scope]:
        """Return the scopes that this one repeats, one for each loop around it that is in a later pass."""
        return [] if self.original is None else [self.original, *self.original.originals()]

    @property
    def first(self) -> Scope:
        """The scope that stays in the graph, of which this one may be a repetition."""
        return self if self.original is None else self.original.first

    @property
    def end(self) -> int:
        """The position of the next node. What is made at different positions must never be taken for one."""
        return len(self.nodes) + self.destroyed

    def private(self, purpose: Any, shape: tuple[int, ...], dtype: np.dtype) -> ArrayRef:
        """Return an array of numgraph's own for the present end of this scope: the same one in every pass."""
        key, shared = (self.end, purpose, shape, dtype), self.first.shared
        if key not in shared:
            # What lies outside loops may have to outlast a pause.
            shared[key] = new_array(
                StorageKind.SCRATCH if self.in_loop() else StorageKind.OWNED, shape, dtype
            )
        return shared[key]

    def in_loop(self) -> bool:
        return any(scope.owner and isinstance(scope.owner.op, ops.Loop) for scope in self.chain())

    def origin(self, kind: OriginKind) -> Origin:
        """Mark the present end of this scope as the place where a value arises."""
        serial = next_serial() if kind == OriginKind.ELEMENT else -1
        place = self.depth, self.end
        return Origin(kind, user_line(), self.serial, place, self.original is not None, serial)

    def sees(self, origin: Origin) -> bool:
        return any(scope.serial == origin.scope_serial for scope in self.chain())

    def descendants(self) -> Iterator[DraftNode]:
        """Yield its nodes in program order, with all that they hold."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.descendants()

    def backwards(self) -> Iterator[Item]:
        """Yield its items from the last to the first."""
        yield from reversed(self.tail)
        for node in reversed(self.nodes):
            yield from (*reversed(node.behind), node.freeze(), *reversed(node.before))
        yield from reversed(self.head)

    def freeze(self) -> Body:
        return Body(tuple(self.backwards())[::-1], self.case)

    def edges(self, version: int) -> tuple[Edges, Edges]:
        """Return the predecessors and the successors of each node that the user can see."""
        if self._edges[0] != version:
            by_serial = {node.serial: node for node in self.nodes}
            found = visible_predecessors(self.freeze())
            preds = {by_serial[serial]: [by_serial[s] for s in sorted(found[serial])] for serial in found}
            succs: Edges = {node: [] for node in preds}
            for node, found_nodes in preds.items():
                for pred in found_nodes:
                    succs[pred].append(node)
            self._edges = version, preds, succs
        return self._edges[1:]


class DraftNode:
    """The builder's record of one node.

    Each pass of a loop makes its own, so that passes can be compared. Only the first pass's stay in the
    graph, and the user is given their `public` nodes in every pass.
    """

    #: Its `ng.Node`. That of its `original`, if it has one.
    public: Any = None
    #: In a loop's later passes: the node of the first pass that this one repeats.
    original: DraftNode | None = None
    #: Of a loop or a branch: the node that awaits a body, which is this one or a repetition of it.
    pending: DraftNode | None = None
    #: Of a loop that is being built: the user's condition, and what its body can reach.
    until: Callable[[], Any] | None = None
    sight = Sight(frozenset(), False)
    #: Of an embedding: the `ng.Graph` that it was given, which the op knows only by its serial.
    child: object = None
    #: As in `Item`.
    after: frozenset[int] = frozenset()
    without: frozenset[int] = frozenset()
    destroyed = False
    #: Of a loop or a branch: the assignments of the numbers that it carries, and the reads of them after it.
    before: tuple[Item, ...] = ()
    behind: tuple[Item, ...] = ()
    #: What it carries, by the paths that lead there from the body.
    carried: Mapping[str, Any] = MappingProxyType({})
    #: Of a loop: those carried numbers whose last value later nodes compute without it.
    steady: tuple[str, ...] = ()
    #: Of a branch that carries something: what its next arm needs.
    carrier: Any = None
    #: Of a loop: the element that tells whether `until` has ended it.
    met: ArrayRef | None = None
    #: Whether it comes from `ng.loop` or `ng.cond`, and of the latter the function that is its present arm.
    portable = False
    function: Callable[[], object] | None = None

    def __init__(self, draft: Draft, scope: Scope, op: ops.Op, name: str | None) -> None:
        self.draft, self.scope, self.op, self.name = draft, scope, op, name
        self.serial, self.line = next_serial(), user_line()
        self.bodies: list[Scope] = []

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def hidden(self) -> bool:
        return self.op.hidden

    @functools.cached_property
    def library_keep(self) -> dict[Any, Any]:
        """Of a loop or a branch: what the work of CuPy and PyTorch in it needs to stay alive."""
        return {}

    def freeze(self) -> Item:
        bodies = tuple(scope.freeze() for scope in self.bodies)
        return Item(self.serial, self.op, self.line, self.name, bodies, self.after, self.without)

    def check_alive(self) -> None:
        if self.destroyed:
            raise GraphError(f"{self} was destroyed")

    def retire(self) -> None:
        for node in [self, *(inner for body in self.bodies for inner in body.descendants())]:
            node.destroyed, node.bodies, node.op, node.child = True, [], _Gone(node.kind), None
            self.draft.inputs.pop(node, None)

    def begin(self) -> DraftNode:
        """Return the node whose body the user is about to write."""
        node, self.pending = self.pending, None
        if node is None:
            bar = ". If it is inside tqdm, take it out: a long run shows a bar of its own"
            raise refusal(
                f"{self} already has its body; call g.{self.kind} again{bar * isinstance(self.op, ops.Loop)}"
            )
        if node.draft.scope.nodes[-1:] != [node]:
            raise refusal(
                f"other work was added after {self} was made; make it right where its body is written"
            )
        return node

    def open(self, case: int | None = None) -> Scope:
        """Make a new body the place where nodes go."""
        done = len(self.bodies)
        originals = self.original.bodies if self.original else []
        scope = Scope(self, originals[done] if done < len(originals) else None, case)
        self.draft.scope = scope
        return scope

    def holds_value_of(self, value: Any) -> bool:
        """Whether `value` needs an element or an index of the body, so that any later use is refused."""
        origins = (
            origins_of(value)
            if isinstance(value, Value)
            else as_expr(value).origins
            if isinstance(value, Expr)
            else ()
        )
        return not all(map(self.scope.sees, origins))

    def note_interruption(self, body: Scope, errors: int) -> None:
        """An exception is leaving `body`. `errors` is the count of numgraph's own from when it began."""
        if body.nodes and raised.count == errors:
            self.draft.interrupted = self.kind, self.line, next_serial()

    def abandon(self) -> None:
        self.draft.scope = self.scope
        self.draft.version += 1
        if self in self.scope.nodes:
            self.scope.nodes.remove(self)
        self.retire()

    def __repr__(self) -> str:
        name = self.name or (self.op.name if isinstance(self.op, ops.Launch) else None)
        named = f" {name!r}" if name else ""
        return f"<{'destroyed ' * self.destroyed}{self.kind} node{named} from {self.line}>"


class _Gone(ops.Op):
    """What a destroyed node keeps of its op, so that it holds no array alive."""

    def __init__(self, kind: str) -> None:
        vars(self)["kind"] = kind


Edges = dict[DraftNode, list[DraftNode]]


class Draft:
    """What a graph holds so far. `Builder` adds to it, and `edits` changes what is there."""

    def __init__(self) -> None:
        self.serial = next_serial()
        #: The top level, and the scope where the next node goes.
        self.top = self.scope = Scope()
        #: What the last sweep of this graph has kept for the next.
        self.last_sweep: object = None
        self.params: dict[str, Parameter] = {}
        self.named: dict[str, ArrayRef] = {}
        self.cells = Cells()
        #: For each set of names that an embedded graph brings, a node that brings it.
        self.children: dict[frozenset[str], DraftNode] = {}
        #: Counts changes, so that edges are worked out again only after one.
        self.version = 0
        #: Counts those of them that did not just add a node.
        self.edits = 0
        #: The body as it was last embedded, and the version that it had then. Parents share it.
        self.embedded: tuple[int, Blueprint] | None = None
        self.has_backward_edges = False
        #: Scopes in which a switch is open, and only its cases may be written.
        self.between_cases: list[Scope] = []
        #: Why the graph can never be completed, once a loop has been left early.
        self.fault: tuple[str, Line] | None = None
        #: The kind and the line of a loop or a branch that an exception took out of the graph, and when.
        self.interrupted: tuple[str, Line, int] | None = None
        #: The name of the exception that ended the last `with g:` block, its line, and the version then.
        self.cut_short: tuple[str, Line, int] | None = None
        #: How many more nodes may be built only to see whether a loop's later passes differ.
        self.spare_nodes = 2**13
        #: For each loop that is open: what watches its present pass.
        self.watches: dict[ExitStack, None] = {}
        #: Whether a node has been given an array of the caller's.
        self.binds = False
        #: Whether `check_flags` has looked at the code that builds the graph.
        self._flags_checked = False
        #: Where the program keeps the bound arrays. An executable takes it over, and leaves a weak reference.
        self.holders: Holders | weakref.ref[Holders] | None = None
        #: The spans of NumPy memory that nodes have written. Other memory needs no search of the nodes.
        self.host_spans: set[tuple[int, int]] = set()
        #: While recording: each array of CuPy's or PyTorch's that a node uses, with its checksum then.
        self.shared_arrays: dict[Any, tuple[ArrayRef, Any, Line]] = {}
        #: While recording: each callback as it was last added, with what it could reach then.
        self.reached: dict[DraftNode, tuple[ops.HostCall, list[Found]]] = {}
        #: For some callbacks: the numbers and NumPy arrays that they can reach, and that the graph reads.
        self.inputs: dict[DraftNode, list[Found]] = {}

    def lend_holders(self) -> Holders | None:
        """They may lead to the executable, which the graph must not keep alive."""
        holders = self.holders() if isinstance(self.holders, weakref.ref) else self.holders
        if holders is None and self.binds:
            holders = Holders(self.top.freeze(), user_frame())
        self.holders = None if holders is None else weakref.ref(holders)
        return holders

    def check_sound(self) -> None:
        if self.fault is not None:
            raise refusal(*self.fault)

    def note_child(self, node: DraftNode, child: object) -> None:
        assert isinstance(node.op, ops.Embed)
        node.child = child
        if names := frozenset(node.op.child.params.keys() | node.op.child.named.keys()):
            self.children[names] = node

    def end_watches(self) -> None:
        """A loop that was left can stay alive, in a generator or a traceback, but must not go on watching."""
        while self.watches:
            watch.abandon(self.watches.popitem()[0])

    def report_interruption(self, refuse: bool) -> None:
        """Only warn if nodes have been added since, which may be a fallback that does the lost work."""
        interrupted, self.interrupted = self.interrupted, None
        if interrupted is None:
            return
        kind, line, serial = interrupted
        message = (
            f"an exception left this {kind} and was caught outside it, so the graph lacks all of its work. "
            "To stop on a condition, use g.loop(n, until=lambda: ...); otherwise catch it inside the body."
        )
        if refuse and all(node.serial < serial for node in self.top.descendants() if not node.hidden):
            self.fault = self.fault or (message, line)
        else:
            warn(message, line)

    def _warn_if_cut_short(self) -> None:
        """In a notebook, the graph of a cell that has failed lives on. Later changes may have mended it."""
        if self.cut_short is not None and self.cut_short[2] == self.version:
            error, line, _ = self.cut_short
            warn(
                f"this graph may be incomplete, because the `with` block that built it, at {line}, "
                f"ended with {error}. Mend that, and build the graph again."
            )

    def check_flags(self) -> None:
        def used() -> set[str]:
            exprs = (expr for item in walk(*self.top.freeze().items) for expr in item.op.exprs())
            return {name for expr in exprs for name in expr.params}

        if self.params and not self._flags_checked:
            self._flags_checked = True
            doubts.check_flags(self.params.values(), used, user_frame())

    def as_child(self) -> Blueprint:
        version = self.version + len(self.params) + len(self.named)
        if self.embedded is None or self.embedded[0] != version or self.fault or self.scope.owner:
            self.embedded = version, self.blueprint()
        return self.embedded[1]

    def blueprint(self) -> Blueprint:
        self.check_sound()
        self.report_interruption(refuse=False)
        self.check_flags()
        if self.scope.owner is not None:
            self.end_watches()
            raise refusal(
                f"the {self.scope.owner.kind} is still open. "
                "A loop must run to its end: use until= and not break.",
                self.scope.owner.line,
            )
        for node in self.top.descendants():
            if node.pending is not None or (isinstance(node.op, ops.Loop) and not node.bodies):
                usage = "for t in g.loop(n):" if isinstance(node.op, ops.Loop) else "with"
                raise refusal(f"this {node.kind} was given no body; use it with `{usage}`", node.line)
        self._warn_if_cut_short()
        return self.assemble(self.cells.without_unused(self.top.freeze(), self.named.values()))

    def assemble(self, body: Body) -> Blueprint:
        """Give `body` this graph's present names, and those of the children in it, or refuse a clash."""
        return assemble(Blueprint(body, self.params, self.named, (self.serial,)))
