"""The nodes of a graph that is being built, and the edits that they allow."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, MutableSet
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from numgraph import _checks as check
from numgraph._errors import GraphError, refusal, user_line
from numgraph._graph import ops
from numgraph._graph.blueprint import (
    MAX_NESTING,
    Body,
    Item,
    arrays_in,
    assemble,
    predecessors,
    sorted_items,
    walk,
    walk_once,
)
from numgraph._trace import make

if TYPE_CHECKING:
    from numgraph._api.graph import Graph

_serials = itertools.count()


def next_serial() -> int:
    return next(_serials)


class Scope:
    """The nodes of the graph's top level, of one pass of a loop, or of one arm of a branch."""

    def __init__(
        self, owner: Node | None = None, model: Scope | None = None, case: int | None = None
    ) -> None:
        self.owner, self.case = owner, case
        #: In a loop's later passes: the scope that the first pass built at this place.
        self.model = model
        self.nodes: list[Node] = []
        #: How many nodes have been counted, what their children hold, and the graph's edits at that time.
        self.counted = 0, 0, 0
        self.depth: int = owner._scope.depth + 1 if owner else 0
        if self.depth > MAX_NESTING:
            raise refusal(f"loops and branches are nested more than {MAX_NESTING} deep")
        self._edges: tuple[int, dict[Node, list[Node]], dict[Node, list[Node]]] = (-1, {}, {})

    def chain(self) -> Iterator[Scope]:
        """Yield this scope and those around it."""
        yield self
        if self.owner is not None:
            yield from self.owner._scope.chain()

    def freeze(self) -> Body:
        return Body(tuple(node._freeze() for node in self.nodes), self.case)

    def edges(self, version: int) -> tuple[dict[Node, list[Node]], dict[Node, list[Node]]]:
        """Return the predecessors and the successors of each node that the user can see."""
        if self._edges[0] != version:
            by_serial = {node._serial: node for node in self.nodes}
            seen: dict[Node, list[Node]] = {}
            for serial, found in predecessors(self.freeze()).items():
                direct = [by_serial[s] for s in found]
                through = (p for node in direct for p in (seen[node] if node._hidden else [node]))
                seen[by_serial[serial]] = sorted(set(through), key=lambda node: node._serial)
            preds = {node: found for node, found in seen.items() if not node._hidden}
            succs: dict[Node, list[Node]] = {node: [] for node in preds}
            for node, found_nodes in preds.items():
                for pred in found_nodes:
                    succs[pred].append(node)
            self._edges = version, preds, succs
        return self._edges[1:]


class Node:
    """One piece of work in a graph. The calls of `Graph` make nodes.

    Attributes
    ----------
    name : str or None
        The name that it was given.
    """

    def __init__(self, graph: Graph, scope: Scope, op: ops.Op, name: str | None) -> None:
        self.name = name
        self._graph, self._scope, self._op = graph, scope, op
        self._serial, self._line = next_serial(), user_line()
        self._scopes: list[Scope] = []
        self._after: frozenset[int] = frozenset()
        self._without: frozenset[int] = frozenset()
        self._destroyed = False
        #: In a loop's later passes: the node of the first pass that this one repeats.
        self._twin: Node | None = None

    @property
    def _hidden(self) -> bool:
        return isinstance(self._op, ops.Read)

    def _freeze(self) -> Item:
        bodies = tuple(scope.freeze() for scope in self._scopes)
        return Item(self._serial, self._op, self._line, self.name, bodies, self._after, self._without)

    def _check_alive(self) -> None:
        if self._destroyed:
            raise GraphError(f"{self} was destroyed")

    def _descendants(self) -> Iterator[Node]:
        yield self
        for scope in self._scopes:
            for node in scope.nodes:
                yield from node._descendants()

    @property
    def kind(self) -> str:
        """What the node does: "kernel", "copy", "fill", "loop", "branch" and so on."""
        return self._op.kind

    @property
    def operands(self) -> dict[str, Any]:
        """The present value of each keyword that `update` takes."""
        self._check_alive()
        return make.operands_of(self._op)[1]

    @property
    def pred(self) -> MutableSet[Node]:
        """The nodes that this one waits for. Adding and removing edits the graph."""
        self._check_alive()
        return _Neighbours(self, incoming=True)

    @pred.setter
    def pred(self, nodes: Iterable[Node]) -> None:
        _Neighbours(self, incoming=True).become(nodes)

    @property
    def succ(self) -> MutableSet[Node]:
        """The nodes that wait for this one. Adding and removing edits the graph."""
        self._check_alive()
        return _Neighbours(self, incoming=False)

    @succ.setter
    def succ(self, nodes: Iterable[Node]) -> None:
        _Neighbours(self, incoming=False).become(nodes)

    @contextmanager
    def _editing(self, others: Iterable[Node] = ()) -> Iterator[None]:
        """Undo an edit of these nodes if it is refused or makes a cycle."""
        self._check_alive()
        graph = self._graph
        saved = [(node, node._op, node._after, node._without) for node in (self, *others)]
        try:
            yield
            if graph._has_backward_edges:
                for scope in self._scope.chain():
                    sorted_items(scope.freeze())
        except BaseException:
            for node, *state in saved:
                node._op, node._after, node._without = state  # type: ignore[assignment]
            raise
        finally:
            graph._version += 1
            graph._edits += 1
            graph._embedded = None

    def _check_not_tracing(self) -> None:
        if self._graph._scope.depth:
            raise refusal("a node cannot be updated or destroyed while a loop or a branch is being built")

    def update(self, **changes: Any) -> None:
        """Change some operands, named as in the call that made the node.

        A kernel node takes `kernel=`, `config=` and `args=`; a copy `dst=` and `src=`; a fill `dst=`
        and `value=`; a callback `fn=` and `arrays=`; and so on. Only later executables see the
        change. If it is refused, nothing changes.
        """
        with self._editing():
            self._check_not_tracing()
            self._op = self._checked(make.updated(self._op, changes))
            if isinstance(self._op, ops.Embed):
                assemble(self._graph, self._graph._top.freeze())
                self._graph._note_child(self)

    def _checked(self, op: ops.Op) -> ops.Op:
        """Refuse an op that cannot stand where this node stands."""
        item = Item(self._serial, op, self._line)
        scopes = list(self._scope.chain())
        held = list(walk_once(item)) if isinstance(op, ops.Embed) else [item]
        if self._scope.depth:
            for inner in held:
                if inner.op.top_level:
                    raise refusal(
                        f"a {inner.op.kind} node cannot be inside a loop or a branch, as CUDA bars it there. "
                        "Put it before or after, or run the loop in parts: each run goes on from the last."
                    )
        if isinstance(op, ops.Embed) and self._graph in op.child.graphs:
            raise refusal("a graph cannot embed itself")
        for origin in (origin for expr in op.exprs() for origin in expr.origins):
            what = "the loop index" if origin.kind == "index" else "an element"
            if origin.scope not in scopes:
                raise refusal(
                    f"{what} from {origin.line} is used outside the loop pass, the branch or the graph "
                    "that it belongs to. Keep the value in a one-element array, or use count= for the "
                    "number of passes."
                )
            if origin.serial > self._serial:
                raise refusal(f"the element from {origin.line} is read after this node runs; index it before")
        own = {inner.op.array.storage for inner in held if isinstance(inner.op, ops.Allocate)}
        for array, written in (pair for inner in held for pair in inner.op.arrays()):
            self._graph._binds |= array.storage.foreign
            if written and array.storage.kind == "host":
                self._graph._host_spans.add(array.span)
            if array.storage.kind != "allocated" or array.storage in own:
                continue
            born, died = (array.storage.life.get(event) for event in ("allocate", "free"))
            if born is None or born._serial > self._serial:
                raise refusal(f"{array} is not allocated at this point of the graph")
            if died is not None and died._serial < self._serial:
                raise refusal(f"{array} is used after it was freed at {died._line}")
        return op

    def destroy(self) -> None:
        """Remove the node, and all that it holds. Doing so again has no effect."""
        if self._destroyed:
            return
        self._check_not_tracing()
        op, graph = self._op, self._graph
        if isinstance(op, ops.Allocate):
            for item in walk(*graph._top.freeze().items):
                if item.op is not op and any(a.storage is op.array.storage for a, _ in item.op.arrays()):
                    raise refusal(f"{op.array} is still used at {item.line}; destroy that node first")
        followers = [node for node in self._scope.nodes if self._serial in node._after]
        position = self._scope.nodes.index(self)
        try:
            with self._editing(followers):
                del self._scope.nodes[position]
                for node in followers:
                    node._after -= {self._serial}
        except GraphError:
            self._scope.nodes.insert(position, self)
            raise
        if isinstance(op, ops.Allocate | ops.Free):
            del op.array.storage.life[op.kind]
        self._retire()

    def _retire(self) -> None:
        for node in list(self._descendants()):
            node._destroyed, node._scopes, node._op = True, [], _Gone(node._op.kind)

    def __repr__(self) -> str:
        name = self.name or (self._op.name if isinstance(self._op, ops.Launch) else None)
        named = f" {name!r}" if name else ""
        return f"<{'destroyed ' * self._destroyed}{self.kind} node{named} from {self._line}>"


class _Gone(ops.Op):
    """What a destroyed node keeps of its op, so that it holds no array alive."""

    def __init__(self, kind: str) -> None:
        vars(self)["kind"] = kind


def require_node(value: Any, graph: Graph, what: str) -> Node:
    if not isinstance(value, Node):
        raise TypeError(f"{what} must be an ng.Node, not {check.shown(value)}")
    value._check_alive()
    if value._graph is not graph:
        raise refusal(f"{value} belongs to another graph")
    return value


class _Neighbours(MutableSet[Node]):
    def __init__(self, node: Node, incoming: bool) -> None:
        self._node, self._incoming = node, incoming

    def _members(self) -> list[Node]:
        node = self._node
        node._check_alive()
        return node._scope.edges(node._graph._version)[not self._incoming][node]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._members())

    def __len__(self) -> int:
        return len(self._members())

    def __contains__(self, value: object) -> bool:
        return any(value is member for member in self._members())

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}"

    @classmethod
    def _from_iterable(cls, values: Iterable[Any]) -> set[Any]:
        return set(values)

    def _edit(self, added: Iterable[Any] = (), removed: Iterable[Any] = ()) -> None:
        node = self._node
        changes = [(require_node(n, node._graph, "a neighbour"), True) for n in added]
        changes += [(require_node(n, node._graph, "a neighbour"), False) for n in removed if n in self]
        with node._editing(other for other, _ in changes):
            for other, wanted in changes:
                first, second = (other, node) if self._incoming else (node, other)
                (_connect if wanted else _disconnect)(first, second)

    def add(self, value: Node) -> None:
        self._edit(added=[value])

    def discard(self, value: Node) -> None:
        self._edit(removed=[require_node(value, self._node._graph, "a neighbour")])

    def remove(self, value: Node) -> None:
        super().remove(require_node(value, self._node._graph, "a neighbour"))

    def update(self, *groups: Iterable[Node]) -> None:
        self._edit(added=itertools.chain(*groups))

    def clear(self) -> None:
        self._edit(removed=list(self))

    def become(self, nodes: Iterable[Node]) -> None:
        if not (isinstance(nodes, _Neighbours) and vars(nodes) == vars(self)):
            wanted = list(nodes)
            self._edit(wanted, [member for member in self if not any(member is node for node in wanted)])

    def __ior__(self, nodes: Any) -> Any:  # type: ignore[misc]
        self._edit(added=nodes)
        return self

    def __isub__(self, nodes: Any) -> Any:  # type: ignore[misc]
        self._edit(removed=list(nodes))
        return self


def _connect(first: Node, second: Node) -> None:
    if first is second:
        raise refusal(f"{first} cannot wait for itself")
    if first._scope is not second._scope:
        raise refusal(
            f"an edge cannot cross the border of a loop or a branch, as one from {first} to {second} would"
        )
    second._after |= {first._serial}
    second._without -= {first._serial}
    second._graph._has_backward_edges |= first._serial > second._serial


def _disconnect(first: Node, second: Node) -> None:
    storages = [{array.storage for array, _ in arrays_in(node._freeze())} for node in (first, second)]
    if {first.kind, second.kind} & {"allocate", "free"} and storages[0] & storages[1]:
        raise refusal(f"without the edge from {first} to {second}, memory would be used outside its lifetime")
    second._after -= {first._serial}
    second._without |= {first._serial}
    second._graph._version += 1
    if first in second.pred:
        raise refusal(f"the edge from {first} to {second} orders the read of an element, so it must stay")
