"""What the optimiser may take as fixed in one executable. Whatever has changed once is no longer assumed."""

from __future__ import annotations

from collections.abc import Hashable

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Body, Item, walk
from numgraph._optimize.tasks import integers_of
from numgraph._run.device import Memory


def _compiled_in(item: Item) -> Hashable:
    op = item.op
    return item.enabled, isinstance(op, ops.Launch) and (
        op.code and op.code.digest,
        op.config,
        tuple(integers_of(op).items()),
    )


class Assumptions:
    def __init__(self) -> None:
        #: Whether the host may have written one of the graph's own arrays since the last run.
        self.written = False
        #: Whether the caller has a raw handle, and so can run the graph unseen.
        self.unwatched = False
        self._distrusted: set[Hashable] = set()
        #: Nodes are known by their positions, which an update from another graph keeps.
        self._nodes: list[tuple[int, Hashable]] = []
        self._edited: set[int] = set()

    def trusts(self, array: ArrayRef, memory: Memory | None) -> bool:
        return not self.unwatched and (memory.address if memory else array.key) not in self._distrusted

    def distrust(self, array: ArrayRef, memory: Memory | None) -> None:
        self._distrusted.add(memory.address if memory else array.key)

    def keep_alone(self, serial: int) -> bool:
        """Give a node a launch of its own from now on. Return whether that is new."""
        positions = {n for n, node in enumerate(self._nodes) if node[0] == serial} - self._edited
        self._edited |= positions
        return bool(positions)

    def edited(self, body: Body) -> set[int]:
        """Take note of a new body, and return the serials of the nodes that have ever changed."""
        old, self._nodes = self._nodes, [(item.serial, _compiled_in(item)) for item in walk(*body.items)]
        if len(old) == len(self._nodes):
            self._edited |= {n for n, (a, b) in enumerate(zip(old, self._nodes)) if a[1] != b[1]}
        else:
            self._edited = set()
        return {self._nodes[n][0] for n in self._edited}
