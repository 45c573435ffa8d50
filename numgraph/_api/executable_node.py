"""`ng.ExecutableNode`: an executable's own copy of one node."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from numgraph import _checks as check
from numgraph._driver.calls import cu
from numgraph._errors import GraphError
from numgraph._graph import ops
from numgraph._graph.blueprint import Item, walk
from numgraph._run.state import State
from numgraph._trace import edits, make
from numgraph._trace.draft import DraftNode

#: Makes a new item, given the state and what `rebind` has put in the place of each of the graph's arrays.
Edit = Callable[[State, ops.Rename], Item]


class ExecutableNode:
    """An executable's own copy of one node. `sim[node]` gives it."""

    def __init__(
        self,
        node: DraftNode,
        opened: Callable[[], AbstractContextManager[State]],
        change: Callable[[Edit], None],
    ) -> None:
        self._node, self._open, self._change = node, opened, change
        with opened() as state:
            self._item(state)

    def _item(self, state: State) -> Item:
        self._node.check_alive()
        for item in walk(*state.blueprint.body.items):
            if item.serial == self._node.serial:
                return item
        raise GraphError(
            f"{self._node} is no part of this executable: it is of another graph, or was added later"
        )

    def update(self, **changes: object) -> None:
        """Change some operands, as `Node.update` does, in this executable alone.

        It may compile or instantiate again. State, addresses and views survive.
        """

        def edit(state: State, rebound: ops.Rename) -> Item:
            item = self._item(state)
            op = edits.checked(
                self._node, make.placed(make.updated(item.op, changes), self._node.scope.depth)
            )
            # A launch is made again from the arguments that it was first given.
            kept = isinstance(op, ops.Launch) and "args" not in changes
            return item._replace(op=op.map(rebound) if kept else op)

        self._change(edit)

    @property
    def enabled(self) -> bool:
        """Whether the node runs. It can be assigned. A disabled node still orders the nodes around it."""
        with self._open() as state:
            return self._item(state).enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        enabled = check.flag(value, "enabled")
        if isinstance(self._node.op, ops.Allocate | ops.Free) and not enabled:
            raise GraphError(
                f"{self._node} cannot be disabled: memory would be used outside its lifetime, or leak"
            )
        if not enabled:
            edits.warn_if_steady(self._node)
        self._change(lambda state, _: self._item(state)._replace(enabled=enabled))

    @property
    def handles(self) -> list[cu.CUgraphNode]:
        """The raw `CUgraphNode`s that the node became: several, if a loop around it was unrolled."""
        with self._open() as state:
            return state.raw_handle(self._item(state).serial)

    def __repr__(self) -> str:
        return f"<ExecutableNode of {self._node}>"
