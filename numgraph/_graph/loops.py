"""Follows a Python loop's body for a few passes, and proves that one pass stands for all."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from numgraph._errors import GraphError, Line, refusal, user_frame
from numgraph._graph import bytecode, frames, ops
from numgraph._graph.arrays import Array, overlap
from numgraph._graph.blueprint import arrays_in
from numgraph._graph.expr import INT, Expr, Origin, as_expr, condition
from numgraph._graph.nodes import Node, Scope
from numgraph._graph.rotation import Move, Rotation, explain

#: The longest period that is followed: several rotations of different lengths multiply.
MAX_PERIOD = 60
_FIX = (
    "but a graph repeats a single pass. Compute it from the loop index, as in t * dt, or keep it in an array."
)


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

    def _holds_value_of(self, value: Any) -> bool:
        """Whether `value` needs an element or an index of the body, so that any later use is refused."""
        outside = list(self._scope.chain())
        return isinstance(value, Expr) and any(origin.scope not in outside for origin in value.origins)

    def _abandon(self) -> None:
        self._graph._scope = self._scope
        self._graph._version += 1
        if self in self._scope.nodes:
            self._scope.nodes.remove(self)
        self._retire()


class LoopNode(Container):
    """The node of `Graph.loop`. Iterate over it to write the body."""

    def __iter__(self) -> Iterator[Expr]:
        return _Tracer(self._begin(), wrapped=bytecode.running(sys._getframe(1)) != "GET_ITER")


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Expr) or isinstance(b, Expr):
        return isinstance(a, Expr) and isinstance(b, Expr) and a.key == b.key
    if isinstance(a, Array) or isinstance(b, Array):
        return a is b
    return bool(a is b or a == b or _same_function(a, b))


def _same_function(a: Any, b: Any) -> bool:
    """A function that the body defines is a new object in each pass."""
    if not hasattr(a, "__closure__") or getattr(b, "__code__", None) is not a.__code__:
        return False
    cells = zip(a.__closure__ or (), b.__closure__ or ())
    return all(x is y for x, y in cells) and all(map(_same, a.__defaults__ or (), b.__defaults__ or ()))


def _shown(value: Any, op: ops.Op) -> Any:
    return op.given.args[0] if isinstance(op, ops.Fill) and isinstance(value, bytes) else value


def _operands(node: Node) -> list[tuple[str, Any]]:
    operands = [(place, value) for place, value, _ in node._op.parts()]
    if isinstance(node._op, ops.Embed):
        operands += [("an array of the embedded graph", array) for array, _ in arrays_in(node._freeze())]
    return operands


def _compare(before: Scope, after: Scope, line: Line) -> Iterator[Move]:
    """Yield how each array operand changed. Refuse any other difference."""
    for old, new in zip(before.nodes, after.nodes):
        olds, news = _operands(old), _operands(new)
        shapes = [(n.kind, n.name, n._after, [s.case for s in n._scopes]) for n in (old, new)]
        for (place, a), (_, b) in zip(olds, news) if old.kind == new.kind else ():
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


def _stateful_holder(iterator: Iterator[Any]) -> str | None:
    """Name the `zip`, `islice` or the like that holds `iterator`. Python offers no other way to see one."""
    holders = gc.get_referrers(iterator)
    groups = [holder for holder in holders if type(holder) is tuple and len(holder) > 1]
    for cls in map(type, holders + (gc.get_referrers(*groups) if groups else [])):
        if cls in (zip, map) or (cls.__module__ == "itertools" and cls is not itertools.chain):
            return cls.__name__
    return None


class _Tracer(Iterator[Expr]):
    """Yields the index for two whole periods of the rotation: one to learn it, and one to check it."""

    def __init__(self, node: LoopNode, wrapped: bool) -> None:
        self._node: LoopNode | None = node
        #: Whether something other than a `for` statement asked for the iterator.
        self._wrapped = wrapped
        self._frames: list[FrameType] = []
        self._passes: list[tuple[Scope, Expr, Expr | None]] = []
        self._snapshots: list[frames.Variables] = []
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
            self._snapshots.append(frames.Variables(self._frames))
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
            result = as_expr(node._until(), "the result of until")
            graph._check_condition(result, node)
            until = condition(result, "the result of until")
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

    def _variable_moves(
        self, node: LoopNode, earlier: frames.Variables, later: frames.Variables
    ) -> list[Move]:
        before, after = earlier.values, later.values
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
        self._check_driver(node)
        self._check_numpy_elements(node)
        self._check_first_pass(node, op, rotation)
        scope, index, until = self._passes[0]
        members = tuple(member for cycle in rotation.cycles for member in cycle)
        node._op = op.replace(
            index=index, until=until, rotating=members, cycles=tuple(map(len, rotation.cycles))
        )
        node._scopes, node._until = [scope], None
        node._graph._version += 1
        self._node, self._frames = None, []

    def _check_driver(self, node: LoopNode) -> None:
        """Refuse what feeds or counts the passes in Python, even if those that were followed were alike."""
        for path, _, _ in frames.changes(self._snapshots[1].sources, self._snapshots[-1].sources):
            raise refusal(
                f"the loop's body draws from `{path}`, but a graph repeats a single pass. Put the values "
                "in an array before the loop, and index it: table[t].",
                node._line,
            )
        empty = all(inner._hidden for inner in self._passes[0][0].nodes)
        if empty and bytecode.running(self._frames[-1]) != "FOR_ITER":
            raise refusal(
                "the loop was used up before its body was written, as by list() or itertools.product. "
                "Write `for t in g.loop(n):`, with any other loop inside or around it.",
                node._line,
            )
        if self._wrapped and (wrapper := _stateful_holder(self)):
            raise refusal(
                f"the loop is inside {wrapper}(), which would act only in the few passes that Python runs. "
                "Write `for t in g.loop(start, stop, step):`, and take other values from an array: table[t].",
                node._line,
            )

    def _check_numpy_elements(self, node: LoopNode) -> None:
        """Refuse `flag[0] = 0` on a NumPy array that the loop writes, although its contents stay the same."""
        if not node._graph._host_spans:
            return
        written = [array for array, writes in arrays_in(*self._passes[0][0].freeze().items) if writes]
        for path, assigned in bytecode.subscripts_in_loop(self._frames[-1]):
            held = self._snapshots[-1].values.get(path)
            if held is None or held.array is None or not isinstance(held.value, np.ndarray):
                continue
            if (assigned or held.array.ndim == 1) and any(overlap(held.array, array) for array in written):
                raise refusal(
                    f"`{path}` is a NumPy array that the loop's nodes write, and NumPy indexes it only while "
                    f"the graph is built. Index it through the graph: `{path} = g.bind({path})`.",
                    node._line,
                )

    def _check_first_pass(self, node: LoopNode, op: ops.Loop, rotation: Rotation) -> None:
        """A variable that the body sets for good has the wrong value afterwards if no pass runs."""
        bounds = op.start, op.stop, op.step
        if all(bound.op == "const" for bound in bounds) and range(*(int(bound.data) for bound in bounds)):
            return
        for path, old, new in frames.rebound(self._snapshots[0], self._snapshots[-1], self._frames[-1]):
            rotating = new.array is not None and rotation.after(1, new.array) is not new.array
            constant = new.array is not None and old.contents == new.contents is not None
            scratch = constant or (rotating and not bytecode.read_later(self._frames[-1], path))
            if not scratch and not node._holds_value_of(new.value):
                raise refusal(
                    f"`{path}` is set in the body of a loop that may run no pass, so its value afterwards "
                    "cannot be known. Give the variable inside the loop a name of its own.",
                    node._line,
                )

    def __del__(self) -> None:
        node = self._node
        if node is None or node._destroyed or sys.is_finalizing():
            return
        if not self._frames or any(map(bytecode.left_on_purpose, self._frames)):
            node._graph._fault = (
                "the loop was left early, by break or return, but a graph cannot do that. To stop on a "
                "condition, build the graph again with g.loop(n, until=lambda: ...).",
                node._line,
            )
        if node._scope in node._graph._scope.chain():
            node._abandon()
