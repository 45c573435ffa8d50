"""The graph that this thread is recording into."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numgraph._api.graph import Graph
    from numgraph._errors import Line


class _Recording(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        #: How many loops and branches are open.
        self.bodies = 0
        #: The body in which other libraries' work is being intercepted, and the last in which it was.
        self.intercepting: Line | None = None
        self.intercepted: Line | None = None


recording = _Recording()


def current_graph() -> Graph | None:
    """Return the graph of the innermost `with g:` block on this thread, or `None` outside any."""
    return recording.graphs[-1] if recording.graphs else None
