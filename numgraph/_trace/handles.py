"""The way from the user's graphs and nodes to what they hold, for the layers that cannot import those."""

from __future__ import annotations

from numgraph import _checks as check
from numgraph._trace.draft import Draft, DraftNode


class GraphHandle:
    """The base of `ng.Graph`."""

    _builder: Draft


class NodeHandle:
    """The base of `ng.Node`."""

    def __init__(self, node: DraftNode) -> None:
        self._node = node


def is_graph(value: object) -> bool:
    return isinstance(value, GraphHandle)


def draft_of(graph: object, complaint: str = "graph must be an ng.Graph") -> Draft:
    if not isinstance(graph, GraphHandle):
        raise TypeError(f"{complaint}, not {check.shown(graph)}")
    return graph._builder  # noqa: SLF001


def draft_node_of(node: NodeHandle) -> DraftNode:
    return node._node  # noqa: SLF001


def serial_of(value: object) -> int | None:
    """Return the serial of a node, which its item has too, or `None` if `value` is no node."""
    return draft_node_of(value).serial if isinstance(value, NodeHandle) else None
