"""Follows a Python loop's body for a few passes, and proves that one pass stands for all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from numgraph._errors import GraphError, Line, refusal, user_frame
from numgraph._graph import frames, ops
from numgraph._graph.arrays import Array
from numgraph._graph.expr import INT, Expr, Origin, condition
from numgraph._graph.nodes import Node, Scope
from numgraph._graph.rotation import Move, Rotation, explain

#: The longest period that is followed: several rotations of different lengths multiply.
MAX_PERIOD = 60
_FIX = "but a graph repeats a single pass. Compute it from the loop index: t * dt."


class Container(Node):
    """A node whose body is written after the call that makes it."""

    #: The node that awaits its body: this one, or its repetition in a later pass of a loop around it.
    _pending: Container | None = None
    _until: Callable[[], Any] | None = None

    def _begin(self) -> Any:
        node, self._pending = self._pending, None
        if node is None:
            raise refusal(f"{self} already has its body; call g.{self.kind} again")
        if node._graph._scope.nodes[-1:] != [node]:
            raise refusal(
                f"other work was added after {self} was made; make it right where its body is written"
            )
        return node

    def _open(self, case: int | None = None) -> Scope:
        """Make a new body the place where nodes go."""
        done = len(self._scopes)
        models = self._twin._scopes if self._twin else []
        scope = Scope(self, models[done] if done < len(models) else None, case)
        self._graph._scope = scope
        return scope

    def _abandon(self) -> None:
        self._graph._scope = self._scope
        self._graph._version += 1
        if self in self._scope.nodes:
            self._scope.nodes.remove(self)
        self._retire()


class LoopNode(Container):
    """The node of `Graph.loop`. Iterate over it to write the body."""

    def __iter__(self) -> Iterator[Expr]:
        return _Tracer(self._begin())


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Expr) or isinstance(b, Expr):
        return isinstance(a, Expr) and isinstance(b, Expr) and a.key == b.key
    return bool(a is b or a == b or _same_function(a, b))


def _same_function(a: Any, b: Any) -> bool:
    """A function that the body defines is a new object in each pass."""
    if not hasattr(a, "__closure__") or getattr(b, "__code__", None) is not a.__code__:
        return False
    cells = zip(a.__closure__ or (), b.__closure__ or ())
    return all(x is y for x, y in cells) and all(map(_same, a.__defaults__ or (), b.__defaults__ or ()))


def _shown(value: Any, op: ops.Op) -> Any:
    return op.given.args[0] if isinstance(op, ops.Fill) and isinstance(value, bytes) else value


def _compare(before: Scope, after: Scope, line: Line) -> Iterator[Move]:
    """Yield how each array operand changed. Refuse any other difference."""
    for old, new in zip(before.nodes, after.nodes):
        olds, news = list(old._op.parts()), list(new._op.parts())
        shapes = [(n.kind, n.name, n._after, [s.case for s in n._scopes]) for n in (old, new)]
        for (place, a, _), (_, b, _) in zip(olds, news) if old.kind == new.kind else ():
            if isinstance(a, Array) and isinstance(b, Array):
                yield Move(place, a, b, new._line)
            elif not _same(a, b):
                values = f"{_shown(a, old._op)}, then {_shown(b, new._op)}"
                raise refusal(
                    f"{place} changes from one pass of the loop to the next ({values}), {_FIX}", new._line
                )
        if shapes[0] != shapes[1] or len(olds) != len(news):
            raise _differs(new._line)
        for pair in zip(old._scopes, new._scopes):
            yield from _compare(*pair, line)
    if len(before.nodes) != len(after.nodes):
        longer = max(before.nodes, after.nodes, key=len)
        raise _differs(longer[min(len(before.nodes), len(after.nodes))]._line)


def _differs(line: Line) -> GraphError:
    return refusal(
        "the loop's body does other work in one pass than in the next, but a graph repeats a single pass. "
        "To act in some passes only, use `with g.when(t % k == 0):`.",
        line,
    )


class _Tracer(Iterator[Expr]):
    """Yields the index for two whole periods of the rotation: one to learn it, and one to check it."""

    def __init__(self, node: LoopNode) -> None:
        self._node: LoopNode | None = node
        self._frames: list[FrameType] = []
        self._passes: list[tuple[Scope, Expr, Expr | None]] = []
        self._snapshots: list[frames.Snapshot] = []
        self._moves: list[Move] = []
        self._open: tuple[Scope, Expr] | None = None
        self._period = 0

    def __next__(self) -> Expr:
        node = self._node
        if node is None:
            raise StopIteration
        try:
            self._frames = self._frames or frames.frames_from(user_frame())
            node._graph._check_sound()
            self._snapshots.append(frames.snapshot(self._frames))
            if self._open is not None:
                self._end_pass(node, *self._open)
            if not self._period or len(self._passes) < 2 * self._period:
                return self._begin_pass(node)
            self._finish(node, explain(self._moves, complete=True))
        except BaseException:
            self._node, self._frames = None, []
            node._abandon()
            raise
        raise StopIteration

    def _begin_pass(self, node: LoopNode) -> Expr:
        scope = node._open()
        if self._passes and scope.model is None:
            scope.model = self._passes[0][0]
        self._open = scope, Expr("index", (), INT, True, Origin("index", scope))
        return self._open[1]

    def _end_pass(self, node: LoopNode, scope: Scope, index: Expr) -> None:
        graph = node._graph
        if graph._scope is not scope:
            raise refusal("a loop or a branch inside this loop was left open", node._line)
        until = None
        if node._until is not None:
            until = condition(node._until(), "the result of until")
            Node(graph, scope, ops.Join(), None)._checked(ops.Branch(until))
        graph._scope = node._scope
        self._passes.append((scope, index, until))
        done = len(self._passes)
        if done == 1:
            return
        (first, _, first_until), (previous, _, _) = self._passes[0], self._passes[-2]
        self._moves += _compare(previous, scope, node._line)
        if not _same(first_until, until):
            raise refusal(
                f"the result of until changes from one pass of the loop to the next, {_FIX}", node._line
            )
        self._moves += self._variable_moves(node, *self._snapshots[-2:])
        back = all(move.old.key == move.new.key for move in _compare(first, scope, node._line))
        if (
            not self._period
            and back
            and not self._variable_moves(node, self._snapshots[1], self._snapshots[-1])
        ):
            self._period = done - 1
        explain(self._moves, complete=done > MAX_PERIOD)
        if done > MAX_PERIOD and not self._period:
            raise refusal(
                f"the loop's arrays are not back in their places after {MAX_PERIOD} passes", node._line
            )

    def _variable_moves(self, node: LoopNode, before: frames.Snapshot, after: frames.Snapshot) -> list[Move]:
        for path in sorted(before.keys() ^ after.keys()):
            raise refusal(
                f"`{path}` comes or goes from one pass of the loop to the next, but a graph repeats a single "
                "pass. To collect values, make an array before the loop and write its row t.",
                node._line,
            )
        return self._moved(node, frames.changes(before, after), before)

    def _moved(
        self, node: LoopNode, changes: list[tuple[str, frames.Held, frames.Held]], before: frames.Snapshot
    ) -> list[Move]:
        moves = []
        known = {held.array.key for held in before.values() if held.array is not None}
        known |= {move.new.key for move in self._moves} | {move.old.key for move in self._moves}
        for path, old, new in changes:
            if old.array is None or new.array is None or old.array.key == new.array.key:
                values = "" if old.array is not None else f" ({old.value}, then {new.value})"
                raise refusal(
                    f"`{path}` changes from one pass of the loop to the next{values}, {_FIX}", node._line
                )
            # A NumPy array that each pass makes afresh, with the same contents, is only a constant.
            if new.array.storage.kind != "host" or new.array.key in known or old.contents != new.contents:
                moves.append(Move(f"`{path}`", old.array, new.array, node._line, variable=True))
        return moves

    def _finish(self, node: LoopNode, rotation: Rotation) -> None:
        op = node._op
        assert isinstance(op, ops.Loop)
        self._check_first_pass(node, op, rotation)
        scope, index, until = self._passes[0]
        members = tuple(member for cycle in rotation.cycles for member in cycle)
        node._op = op.replace(
            index=index, until=until, rotating=members, cycles=tuple(map(len, rotation.cycles))
        )
        node._scopes, node._until = [scope], None
        node._graph._version += 1
        self._node, self._frames = None, []

    def _check_first_pass(self, node: LoopNode, op: ops.Loop, rotation: Rotation) -> None:
        """A variable that the body sets for good has the wrong value afterwards if no pass runs."""
        bounds = op.start, op.stop, op.step
        if all(bound.op == "const" for bound in bounds) and range(*(int(bound.data) for bound in bounds)):
            return
        counters = frames.loop_variables(self._frames[-1].f_code)
        for path, old, new in frames.changes(self._snapshots[0], self._snapshots[-1]):
            # What holds an element or an index of the body is refused wherever it is used later.
            stale = isinstance(new.value, Expr) and any(
                o.scope not in list(node._scope.chain()) for o in new.value.origins
            )
            scratch = new.array is not None and (
                rotation.after(1, new.array) is not new.array or old.contents == new.contents is not None
            )
            if path not in counters and not stale and not scratch:
                raise refusal(
                    f"`{path}` is set in the body of a loop that may run no pass, so its value afterwards "
                    "cannot be known. Give the variable inside the loop a name of its own.",
                    node._line,
                )

    def __del__(self) -> None:
        node = self._node
        if node is None or node._destroyed or sys.is_finalizing():
            return
        if not self._frames or any(map(frames.left_on_purpose, self._frames)):
            node._graph._fault = (
                "the loop was left early, by break or return, but a graph cannot do that. To stop on a "
                "condition, build the graph again with g.loop(n, until=lambda: ...).",
                node._line,
            )
        if node._scope in node._graph._scope.chain():
            node._abandon()
