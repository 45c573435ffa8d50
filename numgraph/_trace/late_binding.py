"""Warnings about what a callback takes from around it, and not through its arguments.

A plain program calls a callback at its line. A graph calls it in a run, when the Python around that line has
long ended, so it finds every variable as the building left it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from numgraph._errors import Line, warn
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, StorageKind, overlap
from numgraph._graph.blueprint import arrays_in
from numgraph._python.names import names_among
from numgraph._python.reach import Found, Walk, is_a
from numgraph._trace.arrays import Array
from numgraph._trace.draft import DraftNode, Scope
from numgraph._trace.expressions import Expr
from numgraph._trace.frames import array_or_none, is_array
from numgraph._trace.passes import same
from numgraph._trace.reachable import CallWalk, walk_from
from numgraph._trace.states import is_value
from numgraph._trace.values import Value


def roots_of(op: ops.HostCall) -> dict[str, Any]:
    return {"fn": op.fn, "args": tuple(each.value for each in op.operands if isinstance(each, ops.Constant))}


def _reach(op: ops.HostCall) -> Walk:
    return walk_from([], names_among(()), roots_of(op))


def _is_on_the_gpu(value: Any) -> bool:
    array = None if is_a(value, Array) else array_or_none(value)
    return array is not None and array.storage.kind == StorageKind.DEVICE


def _differs(old: Any, new: Any) -> bool:
    # A callback can use these only for their shapes and types.
    if old is new or is_a(old, Expr, Value) or (is_array(old) and not is_a(old, np.ndarray)):
        return False
    if is_value(old):
        return not is_value(new) or repr(old) != repr(new)
    return not (is_a(old, FunctionType, MethodType) and same(old, new))


def note(node: DraftNode, op: ops.HostCall) -> None:
    """Remember what a callback can reach now. A loop's last pass counts: each may make its own objects."""
    reach = _reach(op)
    node.draft.reached[node.original or node] = op, [found for found in reach.found if found.depth]
    on_the_gpu = (found for found in reach.found if _is_on_the_gpu(found.value))
    if node.original is None and "copy_to_host" in reach.named and (found := next(on_the_gpu, None)):
        _warn(found.shown, "is on the GPU, where a callback cannot read it", node.line)


def check_traded(body: Scope, traded: Mapping[int, str]) -> None:
    """`traded` names the objects that trade places in a loop, by their ids."""
    for node in body.descendants() if traded else ():
        reached = _reach(node.op).found if isinstance(node.op, ops.HostCall) else ()
        if name := next((traded[id(found.value)] for found in reached if id(found.value) in traded), None):
            node.draft.reached.pop(node, None)
            warn(
                f"this callback can reach `{name}`, which trades places with another object from pass to "
                "pass. Only arrays do that in a graph, so every call gets the same object. Pass the loop "
                "index to the callback, and choose there.",
                node.line,
            )


def check_unchanged(reached: Mapping[DraftNode, tuple[ops.HostCall, list[Found]]]) -> None:
    """Compare what `note` has kept with the present. Each line draws one warning at most."""
    warned = set()
    for node, (op, then) in reached.items():
        if node.destroyed or node.line in warned:
            continue
        now = {found.path: found.value for found in _reach(op).found}
        changed = (found for found in then if found.path in now and _differs(found.value, now[found.path]))
        if found := next(changed, None):
            warned.add(node.line)
            _warn(found.shown, "is set again after this line, so it finds the later value", node.line)


def check_numpy_arrays(reached: Mapping[DraftNode, tuple[ops.HostCall, list[Found]]], top: Scope) -> None:
    """A run works on copies of NumPy arrays. A callback finds their old contents, and cannot change them."""
    uses = [use for use in arrays_in(*top.freeze().items) if use[0].storage.kind == StorageKind.HOST]
    used = {array.key: array for array, _ in uses}.values()
    written = {array.key: array for array, writes in uses if writes}.values()

    def is_among(value: Any, arrays: Iterable[ArrayRef]) -> bool:
        array = array_or_none(value) if is_a(value, np.ndarray) else None
        return array is not None and any(overlap(array, other) for other in arrays)

    for node in {node.line: node for node in reached if used and not node.destroyed}.values():
        arrays = [
            found for found in CallWalk(roots_of(reached[node][0])).found if is_among(found.value, used)
        ]
        if found := next((found for found in arrays if is_among(found.value, written)), None):
            _warn(found.shown, "gets what the graph writes only when the run has ended", node.line)
        elif arrays:
            node.draft.inputs.setdefault(node, []).extend(arrays)


def _warn(name: str, problem: str, line: Line) -> None:
    warn(
        f"this callback is called only when the graph runs. It uses `{name}`, which {problem}. "
        "Pass that as an argument: ng.callback(fn, value).",
        line,
    )
