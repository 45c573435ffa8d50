"""Follows a Python loop's body for a few passes, and proves that one pass stands for all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import numpy as np

from numgraph._errors import GraphError, raised, refusal, user_frame, warn
from numgraph._graph import ops
from numgraph._graph.arrays import overlap
from numgraph._graph.blueprint import arrays_in
from numgraph._graph.expr import INT, Origin, Parameter, Term, as_expr, condition
from numgraph._graph.rotation import Move, Rotation, explain
from numgraph._trace import bytecode, doubts, frames, watch
from numgraph._trace.nodes import Node, Scope, next_serial
from numgraph._trace.passes import FIX, compare, same
from numgraph._trace.reachable import Block, Reachable, Sight

#: The longest period that is followed: several rotations of different lengths multiply.
MAX_PERIOD = 60
#: A loop in which some state changes out of sight is followed for so many passes at most.
_MOST_PASSES = 1024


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
        return isinstance(value, Term) and any(origin.scope not in outside for origin in value.origins)

    def _note_interruption(self, body: Scope, errors: int) -> None:
        """An exception is leaving `body`. `errors` is the count of numgraph's own from when it began."""
        if body.nodes and raised.count == errors:
            self._graph._interrupted = self.kind, self._line, next_serial()

    def _abandon(self) -> None:
        self._graph._scope = self._scope
        self._graph._version += 1
        if self in self._scope.nodes:
            self._scope.nodes.remove(self)
        self._retire()


class LoopNode(Container):
    """The node of `Graph.loop`. Iterate over it to write the body."""

    _sight = Sight(frozenset(), False)

    def __iter__(self) -> Iterator[Term]:
        return _Tracer(self._begin(), wrapped=bytecode.running(sys._getframe(1)) != "GET_ITER")


def _length(op: ops.Loop, defaults: bool = False) -> int | None:
    """Return the number of passes if it is fixed, or with `defaults` if bare parameters decide it."""
    bounds = [
        b.default if defaults and isinstance(b, Parameter) else b.data for b in (op.start, op.stop, op.step)
    ]
    if not all(isinstance(bound, np.integer) for bound in bounds) or not bounds[2]:
        return None
    start, stop, step = map(int, bounds)
    return max(0, -((start - stop) // step))


class _Tracer(Iterator[Term]):
    """Yields the index for two whole periods of the rotation: one to learn it, and one to check it."""

    def __init__(self, node: LoopNode, wrapped: bool) -> None:
        self._node: LoopNode | None = node
        #: Whether something other than a `for` statement asked for the iterator.
        self._wrapped = wrapped
        self._frames: list[FrameType] = []
        self._passes: list[tuple[Scope, Term, Term | None]] = []
        self._snapshots: list[frames.Variables] = []
        self._moves: dict[Any, Move] = {}
        self._open: tuple[Scope, Term] | None = None
        self._period = 0
        #: What the body can reach, before the first pass and after each.
        self._reachable: list[Reachable] = []
        #: Something there that changes from period to period, and the passes to follow because of it.
        self._drifting, self._most = "", 0
        self._watch, self._errors = ExitStack(), 0
        node._graph._watches[self._watch] = None
        #: What `until` last returned, and whether it read the clock.
        self._until: Term | None = None
        self._clock = False

    def __next__(self) -> Term:
        node = self._node
        if node is None:
            raise StopIteration
        try:
            self._frames = self._frames or frames.frames_from(user_frame())
            node._graph._check_sound()
            if not self._drifting:
                self._look(node)
            if self._open is not None:
                self._end_pass(node, *self._open)
            if self._period and len(self._passes) == 2 * self._period:
                self._check_driver(node)
                self._check_drift(node)
            if not self._period or len(self._passes) < max(2 * self._period, self._most):
                return self._begin_pass(node)
            self._finish(node, explain(self._moves.values(), complete=True))
        except BaseException as error:
            self._release(error)
            node._abandon()
            watch.explain(error)
            raise
        raise StopIteration

    def _release(self, error: BaseException | None = None) -> None:
        if self._node is not None:
            self._node._graph._watches.pop(self._watch, None)
        self._node, self._frames, self._reachable = None, [], []
        if error is not None:
            watch.abandon(self._watch)

    def _look(self, node: LoopNode) -> None:
        """An outer loop sees for itself what changes in its later passes, so there one look is spared."""
        if isinstance(node._twin, LoopNode):
            node._sight = node._twin._sight
        else:
            block = self._reachable[0].body if self._reachable else Block(self._frames, node._until)
            self._reachable.append(Reachable(block))
            node._sight = self._reachable[0].sight._replace(
                has_array_library=self._reachable[-1].sight.has_array_library
            )
        self._snapshots.append(frames.Variables(self._frames, node._sight.ids))

    def _check_drift(self, node: LoopNode) -> None:
        """If state changes that the nodes have not shown so far, follow the loop further: they may yet."""
        if not self._reachable:
            return
        changes = self._reachable[-1].changes_since(self._reachable[self._period])
        self._drifting = next((shown for _, shown in changes), "")
        op, graph = node._op, node._graph
        assert isinstance(op, ops.Loop)
        # Passes that the program might never reach could fail for no fault of its own.
        if self._drifting and node._until is None and (length := _length(op, defaults=True)):
            size = 1 + sum(1 for inner in self._passes[0][0].nodes for _ in inner._descendants())
            most = min(length, _MOST_PASSES, graph._spare_nodes // size)
            self._most = most - most % self._period
            graph._spare_nodes -= self._most * size

    def _begin_pass(self, node: LoopNode) -> Term:
        # The first pass may set things up with CuPy or PyTorch, as it would in a plain program.
        intercept = bool(self._passes) and node._sight.has_array_library
        self._watch.enter_context(watch.body(node._line, intercept))
        scope, self._errors = node._open(), raised.count
        if self._passes and scope.model is None:
            scope.model = self._passes[0][0]
        self._open = scope, Term("index", (), INT, True, Origin("index", scope))
        return self._open[1]

    def _check_alike(self, node: LoopNode, scope: Scope) -> None:
        """Refuse a late pass that differs from the one a period before it."""
        cause = f"`{self._drifting}` changes from one pass of the loop to the next"
        try:
            for move in compare(self._passes[-1 - self._period][0], scope, node._line):
                if move.old.key != move.new.key:
                    raise move.refused("but not as it did in the passes before")
        except GraphError as error:
            raise GraphError(f"{cause}, and in pass {len(self._passes)} that shows: {error}") from None

    def _end_pass(self, node: LoopNode, scope: Scope, index: Term) -> None:
        graph = node._graph
        if graph._scope is not scope:
            raise refusal("a loop or a branch inside this loop was left open", node._line)
        until = result = None
        if node._until is not None:
            returned, self._clock = doubts.call_until(node._until)
            result = as_expr(returned, "the result of until")
            graph._check_condition(result, node)
            until = condition(result, "the result of until")
            Node(graph, scope, ops.Join(), None)._checked(ops.Branch(until))
        self._watch.close()
        graph._scope = node._scope
        self._passes.append((scope, index, until))
        self._until = result
        done = len(self._passes)
        if self._drifting:
            self._check_alike(node, scope)
        if done == 1 or self._drifting:
            return
        (first, _, first_until), (previous, _, _) = self._passes[0], self._passes[-2]
        self._note(compare(previous, scope, node._line))
        if not same(first_until, until):
            raise refusal(
                f"the result of until changes from one pass of the loop to the next, {FIX}", node._line
            )
        self._note(self._variable_moves(node, *self._snapshots[-2:]))
        back = all(move.old.key == move.new.key for move in compare(first, scope, node._line))
        if (
            not self._period
            and back
            and not self._variable_moves(node, self._snapshots[1], self._snapshots[-1])
        ):
            self._period = done - 1
        explain(self._moves.values(), complete=done > MAX_PERIOD)
        if done > MAX_PERIOD and not self._period:
            raise refusal(
                f"the loop's arrays are not back in their places after {MAX_PERIOD} passes", node._line
            )

    def _note(self, moves: Iterable[Move]) -> None:
        for move in moves:
            self._moves.setdefault((move.place, move.old.key, move.new.key), move)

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
        known |= {key for _, *keys in self._moves for key in keys}
        for path, old, new in changes:
            if old.array is None or new.array is None or old.array.key == new.array.key:
                values = "" if old.array is not None else f" ({old.value}, then {new.value})"
                raise refusal(
                    f"`{path}` changes from one pass of the loop to the next{values}, {FIX}", node._line
                )
            # A NumPy array that each pass makes afresh, with the same contents, is only a constant.
            if new.array.storage.kind != "host" or new.array.key in known or old.contents != new.contents:
                moves.append(Move(f"`{path}`", old.array, new.array, node._line, variable=True))
        return moves

    def _finish(self, node: LoopNode, rotation: Rotation) -> None:
        op = node._op
        assert isinstance(op, ops.Loop)
        self._check_numpy_elements(node)
        self._check_first_pass(node, op, rotation)
        # A loop inside another is built again in each of that one's passes.
        if node._twin is None:
            self._voice_doubts(node, op, rotation)
        scope, index, until = self._passes[0]
        members = tuple(member for cycle in rotation.cycles for member in cycle)
        node._op = op.replace(
            index=index, until=until, rotating=members, cycles=tuple(map(len, rotation.cycles))
        )
        node._scopes, node._until = [scope], None
        node._graph._version += 1
        self._release()

    def _voice_doubts(self, node: LoopNode, op: ops.Loop, rotation: Rotation) -> None:
        frame, line = self._frames[-1], node._line
        if node._until is not None and self._until is not None:
            doubts.check_until(node._until, self._until, self._clock, line)
        if self._drifting:
            warn(
                f"`{self._drifting}` changes from one pass of the loop to the next, but Python runs only "
                f"{len(self._passes)} passes, and a graph repeats the first. If any work depends on it, "
                "compute it from the loop index, as in t * dt, or keep it in an array.",
                line,
            )
        elif self._reachable and self._reachable[-1].cut:
            warn("the body can reach too many objects to see whether any changes from pass to pass", line)
        doubts.check_generators(frame, line)
        if rotation.cycles:
            moving = {move.place.strip("`") for move in self._moves.values() if move.variable}
            passes = _length(op) if node._until is None else None
            written = [array for array, writes in arrays_in(*self._passes[0][0].freeze().items) if writes]
            doubts.check_aliases(self._snapshots[-1], moving, (rotation, passes, written), frame, line)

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
        if self._wrapped and (wrapper := doubts.stateful_holder(self)):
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
        if _length(op):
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
        if node is None or sys.is_finalizing():
            return
        node._graph._watches.pop(self._watch, None)
        watch.abandon(self._watch)
        if node._destroyed:
            return
        if not self._frames or any(map(bytecode.left_on_purpose, self._frames)):
            node._graph._fault = (
                "the loop was left early, by break or return, but a graph cannot do that. To stop on a "
                "condition, build the graph again with g.loop(n, until=lambda: ...).",
                node._line,
            )
        elif self._open is not None:
            node._note_interruption(self._open[0], self._errors)
        if node._scope in node._graph._scope.chain():
            node._abandon()
