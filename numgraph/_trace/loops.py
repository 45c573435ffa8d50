"""Follows a Python loop's body for a few passes, and proves that one pass stands for all."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any

import numpy as np

from numgraph._errors import GraphError, raised, refusal, user_frame, warn
from numgraph._graph import ops
from numgraph._graph.arrays import StorageKind, overlap
from numgraph._graph.blueprint import arrays_in, new_item
from numgraph._graph.expr import (
    INT,
    OriginKind,
    Parameter,
    Term,
    as_expr,
    condition,
    constant,
    constant_value,
)
from numgraph._graph.rotation import Move, Rotation, explain
from numgraph._trace import bytecode, doubts, edits, feedback, frames, late_binding, libraries, watch
from numgraph._trace.carrying import LoopCarrier, term_in
from numgraph._trace.draft import DraftNode, Scope
from numgraph._trace.early_passes import EarlyPasses, Pass
from numgraph._trace.expressions import Expr
from numgraph._trace.nodes import Node
from numgraph._trace.passes import FIX, compare, same
from numgraph._trace.reachable import Block, Reachable

#: The longest period that is followed: several rotations of different lengths multiply.
MAX_PERIOD = 60
#: A loop in which some state changes out of sight is followed for so many passes at most.
_MOST_PASSES = 1024
#: A loop is begun anew so many times at most, each time that a pass shows more carried numbers or new types.
_MOST_RESTARTS = 32


class LoopNode(Node):
    """The node of `Graph.loop`. Iterate over it to write the body."""

    def __iter__(self) -> Iterator[Expr]:
        """Yield the loop's index as an expression, for the few passes that Python runs."""
        return _Tracer(self._node.begin(), wrapped=bytecode.running(sys._getframe(1)) != "GET_ITER")


def _default_value(bound: Term) -> np.generic | None:
    return bound.default if isinstance(bound, Parameter) else constant_value(bound)


class _Tracer(Iterator[Expr]):
    """Yields the index for two whole periods of the rotation: one to learn it, and one to check it.

    Before those come as many periods as it takes to learn which numbers the loop carries.
    """

    def __init__(self, node: DraftNode, wrapped: bool) -> None:
        self._node: DraftNode | None = node
        #: Whether something other than a `for` statement asked for the iterator.
        self._wrapped = wrapped
        self._frames: list[FrameType] = []
        self._passes: list[Pass] = []
        self._early, self._restarts = EarlyPasses(), 0
        self._carrier: LoopCarrier | None = None
        self._snapshots: list[frames.Variables] = []
        self._moves: dict[Any, Move] = {}
        self._open: tuple[Scope, Term] | None = None
        self._period = 0
        #: What the body can reach, before the first pass and after each.
        self._reachable: list[Reachable] = []
        #: Something there that changes from period to period, and the passes to follow because of it.
        self._drifting, self._most = "", 0
        self._watch, self._errors = ExitStack(), 0
        node.draft.watches[self._watch] = None
        #: What `until` last returned, and whether it read the clock.
        self._until: Term | None = None
        self._clock = False

    def __next__(self) -> Expr:
        node = self._node
        if node is None:
            raise StopIteration
        try:
            self._frames = self._frames or frames.frames_from(user_frame())
            node.draft.check_sound()
            now = self._look(node)
            if self._open is not None:
                self._end_pass(node, *self._open, now)
            if (
                self._period
                and len(self._early) % self._period
                and not (len(self._early) + len(self._passes)) % self._period
            ):
                # The pass that is kept must find the arrays where the first one did.
                self._restart(node)
            if self._period and len(self._passes) == 2 * self._period:
                self._check_driver(node)
                self._check_drift(node)
            if not self._period or len(self._passes) < max(2 * self._period, self._most):
                return Expr(self._begin_pass(node))
            self._finish(node, explain(self._moves.values(), complete=True))
        except BaseException as error:
            self._release(error)
            node.abandon()
            watch.explain(error)
            raise
        raise StopIteration

    def _release(self, error: BaseException | None = None) -> None:
        if self._node is not None:
            self._node.draft.watches.pop(self._watch, None)
        self._node, self._frames, self._reachable, self._carrier = None, [], [], None
        if error is not None:
            watch.abandon(self._watch)

    def _look(self, node: DraftNode) -> Reachable | None:
        """An outer loop sees for itself what changes in its later passes, so there one look may be spared."""
        original, now = node.original, None
        carries = (self._carrier is not None and self._carrier.all) or (
            original is not None and original.carried
        )
        if carries or (original is None and not self._drifting):
            now = Reachable(self._carrier.block if self._carrier else Block(self._frames, node.until))
            self._carrier = self._carrier or LoopCarrier(node, now)
        if self._drifting:
            return now
        if original is not None:
            node.sight = original.sight
        elif now is not None:
            self._reachable.append(now)
            node.sight = now.sight._replace(ids=self._reachable[0].sight.ids)
        self._snapshots.append(frames.Variables(self._frames, node.sight.ids))
        return now

    def _restart(self, node: DraftNode) -> None:
        """Set aside the passes so far. The next one is the first that may be kept."""
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            raise refusal(
                "the types of the numbers that this loop carries change from pass to pass", node.line
            )
        for traced in self._passes:
            self._early.add(traced)
        for traced in self._passes:
            libraries.forget(traced.scope)
            for inner in traced.scope.nodes:
                inner.retire()
        self._passes, self._period, self._moves = [], 0, {}
        del self._snapshots[1:], self._reachable[1:]

    def _set_up_only(self, node: DraftNode) -> bool:
        """If only the first pass has given work to CuPy or PyTorch, do that now, as a plain program would."""
        done = [*self._early.bodies, *(traced.body for traced in self._passes)]
        if len(done) != 2 or not libraries.work_in(done[0]) or libraries.work_in(done[1]):
            return False
        libraries.run_now(done[0])
        self._early.drop_libraries = True
        node.draft.shared_arrays.clear()
        return True

    def _check_drift(self, node: DraftNode) -> None:
        """If state changes that the nodes have not shown so far, follow the loop further: they may yet."""
        if not self._reachable:
            return
        changes = self._reachable[-1].changes_since(self._reachable[self._period])
        self._drifting = next((shown for _, shown in changes), "")
        op, draft = node.op, node.draft
        assert isinstance(op, ops.Loop)
        # Passes that the program might never reach could fail for no fault of its own.
        if self._drifting and node.until is None and (length := op.length(_default_value)):
            size = 1 + sum(1 for _ in self._passes[0].scope.descendants())
            most = min(length, _MOST_PASSES, draft.spare_nodes // size)
            self._most = most - most % self._period
            draft.spare_nodes -= self._most * size

    def _begin_pass(self, node: DraftNode) -> Term:
        scope, self._errors = node.open(), raised.count
        if self._passes and scope.original is None:
            scope.original = self._passes[0].scope
        self._watch.enter_context(watch.body(scope, node.sight))
        if self._carrier is not None:
            self._carrier.begin_pass(scope)
        self._open = scope, Term("index", (), INT, True, scope.origin(OriginKind.INDEX))
        return self._open[1]

    def _check_alike(self) -> None:
        """Refuse a late pass that differs from the one a period before it."""
        cause = f"`{self._drifting}` changes from one pass of the loop to the next"
        try:
            for move in compare(self._passes[-1 - self._period].body, self._passes[-1].body):
                if move.old.key != move.new.key:
                    raise move.refused("but not as it did in the passes before")
        except GraphError as error:
            raise GraphError(f"{cause}, and in pass {len(self._passes)} that shows: {error}") from None

    def _end_pass(self, node: DraftNode, scope: Scope, index: Term, now: Reachable | None) -> None:
        draft, carrier = node.draft, self._carrier
        if draft.scope is not scope:
            raise refusal("a loop or a branch inside this loop was left open", node.line)
        until = result = None
        if node.until is not None:
            returned, self._clock = doubts.call_until(node.until)
            result = as_expr(returned, "the result of until")
            if draft.host_spans:
                doubts.check_condition(result, node.line)
            until = condition(result, "the result of until")
            edits.checked(DraftNode(draft, scope, ops.Join(), None), ops.Branch(until))
        self._watch.close()
        draft.scope = node.scope
        if node.met is not None and until is not None:
            scope.tail.append(
                new_item(ops.Assign(node.met, until.astype(node.met.dtype), ops.Given()), node.line)
            )
        news = carrier is not None and now is not None and carrier.end_pass(scope, index, now)
        self._passes.append(
            Pass(scope, body := scope.freeze(), index, until, carrier.values if carrier else {})
        )
        self._until = result
        done = len(self._passes)
        if self._drifting:
            self._check_alike()
        elif self._set_up_only(node) | news:
            self._restart(node)
            return
        if done == 1 or self._drifting:
            return
        first = self._passes[0]
        self._note(compare(self._passes[-2].body, body))
        if not same(first.until, until):
            raise refusal(
                f"the result of until changes from one pass of the loop to the next, {FIX}", node.line
            )
        self._note(self._variable_moves(node, *self._snapshots[-2:]))
        back = all(move.old.key == move.new.key for move in compare(first.body, body))
        if (
            not self._period
            and back
            and not self._variable_moves(node, self._snapshots[1], self._snapshots[-1])
        ):
            self._period = done - 1
        explain(self._moves.values(), complete=done > MAX_PERIOD)
        if done > MAX_PERIOD and not self._period:
            raise refusal(
                f"the loop's arrays are not back in their places after {MAX_PERIOD} passes", node.line
            )

    def _note(self, moves: Iterable[Move]) -> None:
        for move in moves:
            self._moves.setdefault((move.place, move.old.key, move.new.key), move)

    def _variable_moves(
        self, node: DraftNode, earlier: frames.Variables, later: frames.Variables
    ) -> list[Move]:
        before, after = earlier.values, later.values
        for path in sorted(before.keys() ^ after.keys()):
            raise refusal(
                f"`{path}` comes or goes from one pass of the loop to the next, but a graph repeats a single "
                "pass. To collect values, use ng.callback(values.append, x), or write row t of an array.",
                node.line,
            )
        return self._moved(node, frames.changes(before, after), before)

    def _moved(
        self, node: DraftNode, changes: list[tuple[str, frames.Held, frames.Held]], before: frames.Snapshot
    ) -> list[Move]:
        moves = []
        known = {held.array.key for held in before.values() if held.array is not None}
        known |= {key for _, *keys in self._moves for key in keys}
        for path, old, new in changes:
            if old.array is None or new.array is None or old.array.key == new.array.key:
                values = "" if old.array is not None else f" ({old.value}, then {new.value})"
                raise refusal(
                    f"`{path}` changes from one pass of the loop to the next{values}, {FIX}", node.line
                )
            # A NumPy array that each pass makes afresh, with the same contents, is only a constant.
            if (
                new.array.storage.kind != StorageKind.HOST
                or new.array.key in known
                or old.contents != new.contents
            ):
                moves.append(Move(f"`{path}`", old.array, new.array, node.line, variable=True))
        return moves

    def _finish(self, node: DraftNode, rotation: Rotation) -> None:
        op = node.op
        assert isinstance(op, ops.Loop)
        self._check_numpy_elements(node)
        self._check_first_pass(node, op, rotation)
        libraries.check_rotation(rotation, self._moves.values())
        # A loop inside another is built again in each of that one's passes.
        if node.original is None:
            self._voice_doubts(node, op, rotation)
        scope, _, index, until, _ = self._passes[0]
        if self._carrier is not None:
            self._early.check(self._passes[0], self._period, self._carrier)
            self._carrier.finish(op.length())
        if node.met is not None:
            unmet = ops.Assign(node.met, constant(node.met.dtype.type(0)), ops.Given())
            node.before += (new_item(unmet, node.line),)
        members = tuple(member for cycle in rotation.cycles for member in cycle)
        node.op = op.replace(
            index=index, until=until, rotating=members, cycles=tuple(map(len, rotation.cycles))
        )
        node.bodies, node.until = [scope], None
        node.draft.version += 1
        self._release()

    def _voice_doubts(self, node: DraftNode, op: ops.Loop, rotation: Rotation) -> None:
        frame, line = self._frames[-1], node.line
        if node.until is not None and self._until is not None:
            doubts.check_until(node.until, self._until, self._clock, line)
        if self._drifting:
            warn(
                f"`{self._drifting}` changes from one pass of the loop to the next, but Python runs only "
                f"{len(self._passes)} passes, and a graph repeats the first. If any work depends on it, "
                "start it as ng.variable(...), or compute it from the loop index, as in t * dt.",
                line,
            )
        elif self._reachable and self._reachable[-1].cut:
            warn("the body can reach too many objects to see whether any changes from pass to pass", line)
        if self._is_empty() and bytecode.private_variables(frame):
            warn(
                f"this comprehension gives the loop no work, and gets items from only {len(self._passes)} "
                "passes. Write `for t in g.loop(n):`, with the work in its body.",
                line,
            )
        doubts.check_generators(frame, line)
        traded = self._reachable[-1].traded_since(self._reachable[-2])
        late_binding.check_traded(self._passes[0].scope, traded)
        feedback.note_inputs(self._passes[0].scope, self._reachable[-1])
        if rotation.cycles:
            moving = {move.place.strip("`") for move in self._moves.values() if move.variable}
            passes = op.length() if node.until is None else None
            written = [array for array, writes in arrays_in(*self._passes[0].body.items) if writes]
            doubts.check_aliases(self._snapshots[-1], moving, (rotation, passes, written), frame, line)

    def _is_empty(self) -> bool:
        scope = self._passes[0].scope
        return all(inner.hidden for inner in scope.nodes) and not scope.tail

    def _check_driver(self, node: DraftNode) -> None:
        """Refuse what feeds or counts the passes in Python, even if those that were followed were alike."""
        for path, _, _ in frames.changes(self._snapshots[1].sources, self._snapshots[-1].sources):
            raise refusal(
                f"the loop's body draws from `{path}`, but a graph repeats a single pass. Put the values "
                "in an array before the loop, and index it: table[t].",
                node.line,
            )
        if self._is_empty() and not bytecode.in_for(self._frames[-1]):
            raise refusal(
                "the loop was used up before its body was written, as by list() or itertools.product. "
                "Write `for t in g.loop(n):`, with any other loop inside or around it.",
                node.line,
            )
        if self._wrapped and (wrapper := doubts.stateful_holder(self)):
            raise refusal(
                f"the loop is inside {wrapper}(), which would act only in the few passes that Python runs. "
                "Write `for t in g.loop(start, stop, step):`, and take other values from an array: table[t].",
                node.line,
            )

    def _check_numpy_elements(self, node: DraftNode) -> None:
        """Refuse `flag[0] = 0` on a NumPy array that the loop writes, although its contents stay the same."""
        if not node.draft.host_spans:
            return
        written = [array for array, writes in arrays_in(*self._passes[0].body.items) if writes]
        for path, assigned in bytecode.subscripts_in_loop(self._frames[-1]):
            held = self._snapshots[-1].values.get(path)
            if held is None or held.array is None or not isinstance(held.value, np.ndarray):
                continue
            if (assigned or held.array.ndim == 1) and any(overlap(held.array, array) for array in written):
                raise refusal(
                    f"`{path}` is a NumPy array that the loop's nodes write, and NumPy indexes it only while "
                    f"the graph is built. Index it through the graph: `{path} = g.bind({path})`.",
                    node.line,
                )

    def _check_first_pass(self, node: DraftNode, op: ops.Loop, rotation: Rotation) -> None:
        """A variable that the body sets for good has the wrong value afterwards if no pass runs."""
        if op.length():
            return
        for path, old, new in frames.rebound(self._snapshots[0], self._snapshots[-1], self._frames[-1]):
            rotating = new.array is not None and rotation.after(1, new.array) is not new.array
            constant = new.array is not None and old.contents == new.contents is not None
            scratch = constant or (rotating and not bytecode.read_later(self._frames[-1], path))
            carried = isinstance(old.value, Expr) and term_in(node.scope, old.value) is not None
            if not scratch and not carried and not node.holds_value_of(new.value):
                raise refusal(
                    f"`{path}` is set in the body of a loop that may run no pass, so its value afterwards "
                    "cannot be known. Start a number as ng.variable(...), or give the variable inside the "
                    "loop a name of its own.",
                    node.line,
                )

    def __del__(self) -> None:
        node = self._node
        if node is None or sys.is_finalizing():
            return
        node.draft.watches.pop(self._watch, None)
        watch.abandon(self._watch)
        if node.destroyed:
            return
        if not self._frames or any(map(bytecode.left_on_purpose, self._frames)):
            node.draft.fault = (
                "the loop was left early, by break or return, but a graph cannot do that. To stop on a "
                "condition, build the graph again with g.loop(n, until=lambda: ...).",
                node.line,
            )
        elif self._open is not None:
            node.note_interruption(self._open[0], self._errors)
        if node.scope in node.draft.scope.chain():
            node.abandon()
