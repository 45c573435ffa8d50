"""Compares the nodes that two passes of a loop have made."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numgraph._errors import GraphError, Line, refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import arrays_in
from numgraph._graph.expr import Symbolic, as_expr
from numgraph._graph.rotation import Move
from numgraph._trace.arrays import Array
from numgraph._trace.draft import DraftNode, Scope

FIX = (
    "but a graph repeats a single pass. Compute it from the loop index, as in t * dt, or keep it in an array."
)


def same(a: Any, b: Any) -> bool:
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return isinstance(a, Symbolic) and isinstance(b, Symbolic) and as_expr(a).key == as_expr(b).key
    if isinstance(a, Array) or isinstance(b, Array):
        return a is b
    return bool(a is b or a == b or _same_function(a, b))


def _same_function(a: Any, b: Any) -> bool:
    """A function that the body defines is a new object in each pass."""
    if not hasattr(a, "__closure__") or getattr(b, "__code__", None) is not a.__code__:
        return False
    cells = zip(a.__closure__ or (), b.__closure__ or ())
    return all(x is y for x, y in cells) and all(map(same, a.__defaults__ or (), b.__defaults__ or ()))


def _shown(value: Any, op: ops.Op) -> Any:
    return op.given.args[0] if isinstance(op, ops.Fill) and isinstance(value, bytes) else value


def _operands(node: DraftNode) -> list[tuple[str, Any]]:
    operands = [(place, value) for place, value, _ in node.op.parts()]
    if isinstance(node.op, ops.Embed):
        operands += [("an array of the embedded graph", array) for array, _ in arrays_in(node.freeze())]
    return operands


def compare(before: Scope, after: Scope, line: Line) -> Iterator[Move]:
    """Yield how each array operand changed. Refuse any other difference."""
    for old, new in zip(before.nodes, after.nodes):
        olds, news = _operands(old), _operands(new)
        shapes = [(n.kind, n.name, n.after, [s.case for s in n.bodies]) for n in (old, new)]
        for (place, a), (_, b) in zip(olds, news) if old.kind == new.kind else ():
            if isinstance(a, ArrayRef) and isinstance(b, ArrayRef):
                yield Move(place, a, b, new.line)
            elif not same(a, b):
                values = f"{_shown(a, old.op)}, then {_shown(b, new.op)}"
                raise refusal(
                    f"{place} changes from one pass of the loop to the next ({values}), {FIX}", new.line
                )
        if shapes[0] != shapes[1] or len(olds) != len(news):
            raise _differs(new.line)
        for pair in zip(old.bodies, new.bodies):
            yield from compare(*pair, line)
    if len(before.nodes) != len(after.nodes):
        longer = max(before.nodes, after.nodes, key=len)
        raise _differs(longer[min(len(before.nodes), len(after.nodes))].line)


def _differs(line: Line) -> GraphError:
    return refusal(
        "the loop's body does other work in one pass than in the next, but a graph repeats a single pass. "
        "To act in some passes only, use `with g.when(t % k == 0):`.",
        line,
    )
