"""The graph that this thread is recording into."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numgraph._graph.graph import Graph


class _Recording(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []


recording = _Recording()


def current_graph() -> Graph | None:
    """Return the graph of the innermost `with g:` block on this thread, or `None` outside any."""
    return recording.graphs[-1] if recording.graphs else None
