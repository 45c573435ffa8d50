"""Where an op may stand, and the changes that a node allows once it is in a graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numgraph._errors import GraphError, Line, refusal, warn
from numgraph._graph import ops
from numgraph._graph.arrays import Storage, StorageKind
from numgraph._graph.blueprint import Item, arrays_in, sorted_items, walk, walk_once
from numgraph._graph.expr import OriginKind
from numgraph._trace import make
from numgraph._trace.draft import DraftNode

#: Of allocated memory: the serial and the line of its `Allocate` and its `Free`. An embedded graph may use
#: its parent's memory, so this is no part of one draft. A value must not lead back to its key.
lifetimes = weakref.WeakKeyDictionary[Storage, dict[type[ops.Op], tuple[int, Line]]]()


def checked(node: DraftNode, op: ops.Op) -> ops.Op:
    """Refuse an op that cannot stand where this node stands."""
    held = [op]
    if isinstance(op, ops.Embed):
        held = [item.op for item in walk_once(Item(node.serial, op, node.line))]
    own = {inner.array.storage for inner in held if isinstance(inner, ops.Allocate)}
    if node.scope.depth:
        for inner in held:
            if inner.top_level:
                raise refusal(
                    f"this {inner.kind} node cannot be inside a loop or a branch, as CUDA bars it there. "
                    "Put it before or after, or run the loop in parts: each run goes on from the last."
                )
    if isinstance(op, ops.Embed) and node.draft.serial in op.child.graph_serials:
        raise refusal("a graph cannot embed itself")
    for origin in (origin for expr in op.exprs() for origin in expr.origins):
        what = "the loop index" if origin.kind == OriginKind.INDEX else "an element"
        if not node.scope.sees(origin):
            raise refusal(
                f"{what} from {origin.line} is used outside the loop pass, the branch or the graph that it "
                "belongs to. To carry a number out of a body, or to the next pass, start its variable "
                "before that as ng.variable(...). For the number of passes, use count=."
            )
        if origin.serial > node.serial:
            raise refusal(f"the element from {origin.line} is read after this node runs; index it before")
    for array, written in [pair for inner in held for pair in inner.arrays()]:
        node.draft.binds |= array.storage.foreign
        if written and array.storage.kind == StorageKind.HOST:
            node.draft.host_spans.add(array.span)
        if array.storage.kind != StorageKind.ALLOCATED or array.storage in own:
            continue
        born, died = map(lifetimes.get(array.storage, {}).get, (ops.Allocate, ops.Free))
        if born is None or born[0] > node.serial:
            raise refusal(f"{array} is not allocated at this point of the graph")
        if died is not None and died[0] < node.serial:
            raise refusal(f"{array} is used after it was freed at {died[1]}")
    return op


@contextmanager
def editing(node: DraftNode, others: Iterable[DraftNode] = ()) -> Iterator[None]:
    """Undo an edit of these nodes if it is refused or makes a cycle."""
    node.check_alive()
    draft = node.draft
    saved = [(n, n.op, n.after, n.without) for n in (node, *others)]
    try:
        yield
        if draft.has_backward_edges:
            for scope in node.scope.chain():
                sorted_items(scope.freeze())
    except BaseException:
        for n, op, after, without in saved:
            n.op, n.after, n.without = op, after, without
        raise
    finally:
        draft.version += 1
        draft.edits += 1
        draft.embedded = None


def _check_not_tracing(node: DraftNode) -> None:
    if node.draft.scope.depth:
        raise refusal("a node cannot be updated or destroyed while a loop or a branch is being built")


def update(node: DraftNode, changes: dict[str, Any]) -> None:
    with editing(node):
        _check_not_tracing(node)
        node.op = checked(node, make.placed(make.updated(node.op, changes), node.scope.depth))
        if isinstance(node.op, ops.Embed):
            node.draft.assemble(node.draft.top.freeze())
            node.draft.note_child(node, changes.get("child", node.child))


def warn_if_steady(node: DraftNode) -> None:
    """The loop is about to be skipped, which cannot take back what Python has assigned."""
    if node.steady:
        warn(
            f"`{node.steady[0]}` keeps the value that this loop gives it even without the loop, since that "
            "is the same in every pass. To skip the loop and the assignment, make the loop's length a "
            "parameter, and set it to 0."
        )


def destroy(node: DraftNode) -> None:
    if node.destroyed:
        return
    _check_not_tracing(node)
    op, draft = node.op, node.draft
    if isinstance(op, ops.Allocate):
        for item in walk(*draft.top.freeze().items):
            if item.op is not op and any(a.storage is op.array.storage for a, _ in item.op.arrays()):
                raise refusal(f"{op.array} is still used at {item.line}; destroy that node first")
    warn_if_steady(node)
    followers = [other for other in node.scope.nodes if node.serial in other.after]
    position = node.scope.nodes.index(node)
    try:
        with editing(node, followers):
            del node.scope.nodes[position]
            for other in followers:
                other.after -= {node.serial}
    except GraphError:
        node.scope.nodes.insert(position, node)
        raise
    node.scope.destroyed += 1
    # What it would have carried keeps its first value.
    if position:
        node.scope.nodes[position - 1].behind += (*node.before, *node.behind)
    else:
        node.scope.head += (*node.before, *node.behind)
    if isinstance(op, ops.Allocate | ops.Free):
        del lifetimes[op.array.storage][type(op)]
    node.retire()


def connect(first: DraftNode, second: DraftNode) -> None:
    if first is second:
        raise refusal(f"{first} cannot wait for itself")
    if first.scope is not second.scope:
        raise refusal(
            f"an edge cannot cross the border of a loop or a branch, as one from {first} to {second} would"
        )
    second.after |= {first.serial}
    second.without -= {first.serial}
    second.draft.has_backward_edges |= first.serial > second.serial


def disconnect(first: DraftNode, second: DraftNode) -> None:
    storages = [{array.storage for array, _ in arrays_in(node.freeze())} for node in (first, second)]
    if {type(first.op), type(second.op)} & {ops.Allocate, ops.Free} and storages[0] & storages[1]:
        raise refusal(f"without the edge from {first} to {second}, memory would be used outside its lifetime")
    second.after -= {first.serial}
    second.without |= {first.serial}
    second.draft.version += 1
    if first in second.scope.edges(second.draft.version)[0][second]:
        raise refusal(f"the edge from {first} to {second} orders the read of an element, so it must stay")
