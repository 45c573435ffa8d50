"""What the layers above the builder may ask of the user's graphs and nodes."""

from __future__ import annotations

from typing import Any

from numgraph._trace.builder import Builder
from numgraph._trace.nodes import Node


def is_graph(value: Any) -> bool:
    return isinstance(value, Builder)


def serial_of(value: Any) -> int | None:
    """Return the serial of a node, which its item has too, or `None` if `value` is no node."""
    return value._serial if isinstance(value, Node) else None
