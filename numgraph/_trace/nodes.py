"""`ng.Node`: a node as the user sees it, with its edges as sets."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, MutableSet
from typing import Any

from numgraph import _checks as check
from numgraph._errors import GraphError, refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.expr import Term
from numgraph._trace import edits, make
from numgraph._trace.arrays import wrap
from numgraph._trace.draft import Draft, DraftNode
from numgraph._trace.expressions import Expr
from numgraph._trace.handles import NodeHandle, draft_node_of


class Node(NodeHandle):
    """One piece of work in a graph. Each call of `Graph` that adds work returns one."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "enabled":
            raise AttributeError("a node is disabled in one executable: sim[node].enabled = False")
        super().__setattr__(name, value)

    @property
    def name(self) -> str | None:
        """The name that it was given."""
        return self._node.name

    @name.setter
    def name(self, name: str | None) -> None:
        self._node.name = name

    @property
    def kind(self) -> str:
        """What the node does: "kernel", "copy", "fill", "loop", "branch" and so on."""
        return self._node.kind

    @property
    def operands(self) -> dict[str, Any]:
        """The present value of each keyword that `update` takes."""
        self._node.check_alive()
        if isinstance(self._node.op, ops.Embed):
            return {"child": self._node.child}
        return {keyword: _public(value) for keyword, value in make.operands_of(self._node.op)[1].items()}

    @property
    def pred(self) -> MutableSet[Node]:
        """The nodes that this one waits for. Adding and removing edits the graph."""
        self._node.check_alive()
        return _Neighbours(self._node, incoming=True)

    @pred.setter
    def pred(self, nodes: Iterable[Node]) -> None:
        _Neighbours(self._node, incoming=True).become(nodes)

    @property
    def succ(self) -> MutableSet[Node]:
        """The nodes that wait for this one. Adding and removing edits the graph."""
        self._node.check_alive()
        return _Neighbours(self._node, incoming=False)

    @succ.setter
    def succ(self, nodes: Iterable[Node]) -> None:
        _Neighbours(self._node, incoming=False).become(nodes)

    def update(self, **changes: object) -> None:
        """Change some operands, named as in the call that made the node.

        Only later executables see the change. If it is refused, nothing changes. The keywords depend on the
        node's `kind`, and a kind that is not listed has none.

        | Kind | Keywords |
        |---|---|
        | kernel | `kernel`, `config`, `args` |
        | fill | `dst`, `value` |
        | copy | `dst`, `src` |
        | swap | `a`, `b` |
        | reduce | `op`, `src`, `out`, `axis` |
        | callback, capture | `fn`, `arrays` |
        | record, wait | `event` |
        | require | `condition`, `message` |
        | child | `child` |
        """
        edits.update(self._node, changes)

    def destroy(self) -> None:
        """Remove the node, and all that it holds. Doing so again has no effect."""
        edits.destroy(self._node)

    def __repr__(self) -> str:
        return repr(self._node)


def _public(value: Any) -> Any:
    if isinstance(value, ArrayRef):
        return wrap(value)
    if isinstance(value, Term | ops.Constant):
        return Expr(value) if isinstance(value, Term) else value.value
    own = type(value) is tuple and value and isinstance(value[0], ArrayRef | Term | ops.Constant)
    return tuple(map(_public, value)) if own else value


def require_node(value: object, draft: Draft, what: str) -> DraftNode:
    if not isinstance(value, Node):
        raise TypeError(f"{what} must be an ng.Node, not {check.shown(value)}")
    node = draft_node_of(value)
    node.check_alive()
    if node.draft is not draft:
        raise refusal(f"{value} belongs to another graph")
    return node


class _Neighbours(MutableSet[Node]):
    def __init__(self, node: DraftNode, incoming: bool) -> None:
        self._node, self._incoming = node, incoming

    def _members(self) -> list[Node]:
        node = self._node
        node.check_alive()
        return [other.public for other in node.scope.edges(node.draft.version)[not self._incoming][node]]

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
        changes = [(require_node(n, node.draft, "a neighbour"), True) for n in added]
        changes += [(require_node(n, node.draft, "a neighbour"), False) for n in removed if n in self]
        with edits.editing(node, [other for other, _ in changes]):
            for other, wanted in changes:
                first, second = (other, node) if self._incoming else (node, other)
                (edits.connect if wanted else edits.disconnect)(first, second)

    def add(self, value: Node) -> None:
        self._edit(added=[value])

    def discard(self, value: Node) -> None:
        require_node(value, self._node.draft, "a neighbour")
        self._edit(removed=[value])

    def remove(self, value: Node) -> None:
        require_node(value, self._node.draft, "a neighbour")
        super().remove(value)

    def update(self, *groups: Iterable[Node]) -> None:
        self._edit(added=itertools.chain(*groups))

    def clear(self) -> None:
        self.become(())

    def become(self, nodes: Iterable[Node]) -> None:
        if not (isinstance(nodes, _Neighbours) and vars(nodes) == vars(self)):
            staying = list(nodes)

            def others() -> list[Node]:
                return [member for member in self if not any(member is node for node in staying)]

            self._edit(staying, others())
            # A removed edge may have stood for others. They go too, unless the read of an element needs them.
            while revealed := others():
                try:
                    self._edit(removed=revealed[:1])
                except GraphError:
                    staying.append(revealed[0])

    def __ior__(self, nodes: Any) -> Any:  # type: ignore[misc]
        self._edit(added=nodes)
        return self

    def __isub__(self, nodes: Any) -> Any:  # type: ignore[misc]
        self._edit(removed=list(nodes))
        return self
