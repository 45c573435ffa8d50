"""A graph frozen at one moment. Executables and sweeps are made from this, so later edits miss them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import UnionType
from typing import NamedTuple

from numgraph._errors import GraphError, Line, refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.expr import Origin, OriginKind, Parameter, Term, replaced
from numgraph._graph.order import Access, Tracker, accesses, closing_cycles, in_order

MAX_NODES, MAX_NESTING = 500_000, 16
#: Graphs, scopes, nodes and reads share one count, so serials tell which of any two came first.
next_serial = itertools.count().__next__


def too_many_nodes(line: Line | None = None) -> GraphError:
    return refusal(f"a graph has at most {MAX_NODES:,} nodes; repeat work with g.loop", line)


class Item(NamedTuple):
    """A frozen node. Serials rise in program order, and are those of the nodes that the user holds."""

    serial: int
    op: ops.Op
    line: Line
    name: str | None = None
    bodies: tuple[Body, ...] = ()
    #: The serials of predecessors that the user added, and of those that the user removed.
    after: frozenset[int] = frozenset()
    without: frozenset[int] = frozenset()
    enabled: bool = True
    #: Whether it is in a loop whose first pass does not show which arrays overlap in the others.
    irregular: bool = False

    @property
    def edited(self) -> bool:
        """Whether the order of the items and their arrays say too little for a proof about it."""
        return bool(self.after or self.without or self.irregular)


def new_item(op: ops.Op, line: Line) -> Item:
    """Make an item for which the user holds no node."""
    return Item(next_serial(), op, line)


class Body(NamedTuple):
    items: tuple[Item, ...]
    #: In a branch: the selector's value that runs this body. `None` runs when no other does.
    case: int | None = None


def bodies_of(item: Item) -> tuple[Body, ...]:
    return (item.op.child.body,) if isinstance(item.op, ops.Embed) else item.bodies


def walk(*items: Item) -> Iterator[Item]:
    """Yield the items and all that they hold, in program order."""
    for item in items:
        yield item
        for body in bodies_of(item):
            yield from walk(*body.items)


def walk_once(*items: Item) -> Iterator[Item]:
    """Like `walk`, but enter a child only once, however often it is embedded."""
    waiting, seen = list(items[::-1]), set()
    while waiting:
        yield (item := waiting.pop())
        for body in bodies_of(item)[::-1]:
            if id(body) not in seen:
                seen.add(id(body))
                waiting += body.items[::-1]


def _own_items(body: Body) -> Iterator[Item]:
    for item in body.items:
        yield item
        for inner in item.bodies:
            yield from _own_items(inner)


def arrays_in(*items: Item) -> Iterator[tuple[ArrayRef, bool]]:
    return (pair for item in walk(*items) for pair in item.op.arrays())


def origins_in(*items: Item) -> set[Origin]:
    return {origin for item in walk(*items) for expr in item.op.exprs() for origin in expr.origins}


def is_carried(array: ArrayRef, body: Body) -> bool:
    """Whether `array` holds a carried number, which every run of `body` sets anew."""
    assigned = (item.op.dst.key for item in walk_once(*body.items) if isinstance(item.op, ops.Assign))
    return not array.ndim and array.key in assigned


def holds(item: Item, kind: type | UnionType) -> bool:
    """Whether the item, or one inside it, has an op of this class."""
    return any(isinstance(inner.op, kind) for inner in walk_once(item))


def with_bodies(item: Item, bodies: Iterable[Body]) -> Item:
    if isinstance(item.op, ops.Embed):
        return item._replace(op=ops.Embed(item.op.child._replace(body=next(iter(bodies)))))
    return item._replace(bodies=tuple(bodies))


def embedded(item: Item, items: Iterable[Item]) -> Item:
    """Put several items in the place of one, with its edges."""
    return item._replace(op=ops.Embed(Blueprint(Body(tuple(items)), {}, {}, ())), bodies=())


def escaping(body: Body, seen: frozenset[Origin] = frozenset()) -> set[Origin]:
    """Return the elements that are used outside the body that reads them, as those of an `until` are."""
    found: set[Origin] = set()
    for item in body.items:
        op = item.op
        found.update(origin for term in op.exprs() for origin in term.origins - seen)
        for inner in bodies_of(item):
            found |= escaping(inner, seen)
        seen |= {op.element.data} if isinstance(op, ops.Read) else frozenset()
    return {origin for origin in found if origin.kind == OriginKind.ELEMENT}


def _touched(item: Item) -> set[Access]:
    touched = accesses(arrays_in(item), lifetime=isinstance(item.op, ops.Allocate | ops.Free))
    # Calls of the host come in program order.
    return touched | {Access(ops.Message, 0, 1, True)} if holds(item, ops.Message) else touched


def points_forward(body: Body) -> bool:
    """Whether every edge that the user has added follows program order."""
    return all(serial < item.serial for item in body.items for serial in item.after)


def predecessors(body: Body) -> dict[int, dict[int, None]]:
    """Work out the edges of one body, by serial: those that memory implies, as the user has edited them."""
    removals = any(item.without for item in body.items)
    preds = _edges(body, removals)
    if removals and not points_forward(body) and (closing := closing_cycles(_edges(body, False), preds)):
        # An edge that a removed one stood for gives way where the user has ordered its nodes otherwise.
        items = (item._replace(without=item.without | closing[item.serial]) for item in body.items)
        return predecessors(body._replace(items=tuple(items)))
    return preds


def _edges(body: Body, removals: bool) -> dict[int, dict[int, None]]:
    tracker: Tracker[int] = Tracker(removals)
    readers: dict[Origin, int] = {}
    preds: dict[int, dict[int, None]] = {}
    for item in body.items:
        barrier = any(inner.op.barrier for inner in walk(item))
        found = tracker.add(item.serial, _touched(item), barrier, ignored=item.without)
        if readers:
            found |= {readers[origin]: None for origin in origins_in(item) if origin in readers}
        if isinstance(item.op, ops.Read):
            readers[item.op.element.data] = item.serial
        preds[item.serial] = {s: None for s in (*found, *sorted(item.after)) if s not in item.without}
    return preds


def visible_predecessors(body: Body) -> dict[int, set[int]]:
    """Return the edges that the user sees. They pass through hidden nodes, such as reads of elements."""
    reads = {item.serial for item in body.items if item.op.hidden}
    found: dict[int, set[int]] = {}
    # Only visible nodes can be given edges by hand, so a read always comes before those that follow it.
    for serial, preds in predecessors(body).items():
        found[serial] = {s for pred in preds for s in (found[pred] if pred in reads else [pred])}
    return {serial: preds for serial, preds in found.items() if serial not in reads}


def sorted_items(body: Body) -> tuple[Item, ...]:
    """Return the items in an order that respects every edge."""
    if points_forward(body):
        return body.items
    by_serial = {item.serial: item for item in body.items}
    order = in_order(list(by_serial), predecessors(body))
    if order is None:
        raise refusal("this would make a cycle: a node would have to run after itself")
    return tuple(by_serial[serial] for serial in order)


def map_items(body: Body, change: Callable[[Item], Item]) -> Body:
    """Return `body` with `change` applied to every item, the innermost first."""

    def visit(item: Item) -> Item:
        if isinstance(item.op, ops.Embed):
            child = item.op.child
            item = item._replace(op=ops.Embed(child._replace(body=map_items(child.body, change))))
        elif item.bodies:
            item = item._replace(bodies=tuple(map_items(inner, change) for inner in item.bodies))
        return change(item)

    return body._replace(items=tuple(map(visit, body.items)))


def map_operands(body: Body, rename: ops.Rename, lower: Callable[[Term], Term] = lambda expr: expr) -> Body:
    """Return `body` with each array and expression replaced, at every depth."""
    return map_items(body, lambda item: item._replace(op=item.op.map(rename, lower)))


def with_values(items: Iterable[Item], values: Mapping[Origin, Term]) -> tuple[Item, ...]:
    """Put terms in the place of some loop indices and elements, in the indices of arrays too."""

    def lower(term: Term) -> Term:
        return replaced(term, values)

    def rename(array: ArrayRef) -> ArrayRef:
        picks = tuple(pick._replace(position=lower(pick.position)) for pick in array.picks)
        return array.replace(picks=picks) if picks else array

    return map_operands(Body(tuple(items)), rename, lower).items


def _is_irregular(loop: Item) -> bool:
    """Whether an update has given one of a loop's nodes an array that meets other memory in each pass."""
    if not (isinstance(loop.op, ops.Loop) and loop.op.cycles):
        return False
    arrays = (array for item in walk_once(*loop.bodies[0].items) for array, _ in item.op.arrays())
    return any(map(loop.op.rotation.splits, arrays))


def _marked(item: Item) -> Item:
    if not _is_irregular(item):
        return item
    return item._replace(bodies=(map_items(item.bodies[0], lambda inner: inner._replace(irregular=True)),))


class Blueprint(NamedTuple):
    body: Body
    params: dict[str, Parameter]
    named: dict[str, ArrayRef]
    #: The serial of the graph itself, then of those that it embeds.
    graph_serials: tuple[int, ...]
    #: How deep its children are nested.
    depth: int = 0
    #: The number of its nodes, with those of its children.
    size: int = 0

    def arrays(self) -> list[ArrayRef]:
        """List the arrays that have names, and then those that nodes use."""
        return [*self.named.values(), *(array for array, _ in arrays_in(*self.body.items))]

    def check_complete(self) -> None:
        """Refuse arrays and parameters of a graph that is no part of this one."""
        known = {None, *self.graph_serials}
        for item in walk(*self.body.items):
            for array, _ in item.op.arrays():
                if not array.storage.foreign and array.storage.graph_serial not in known:
                    raise refusal(
                        f"{array} belongs to another graph, which this one does not embed", item.line
                    )
            for name, param in (pair for expr in item.op.exprs() for pair in expr.params.items()):
                if param.graph_serial not in self.graph_serials:
                    raise refusal(
                        f"parameter {name!r} belongs to another graph, which this one does not embed",
                        item.line,
                    )


def assemble(own: Blueprint) -> Blueprint:
    """Add its children's names to a graph's `own`. A parameter's name means one parameter in all."""
    body, params, named = own.body, dict(own.params), dict(own.named)
    graphs = dict.fromkeys(own.graph_serials)
    depth = size = 0
    for item in _own_items(body):
        size += 1 + (item.op.child.size if isinstance(item.op, ops.Embed) else 0)
        if size > MAX_NODES:
            raise too_many_nodes(item.line)
        if isinstance(item.op, ops.Embed):
            child = item.op.child
            depth = max(depth, child.depth + 1)
            if depth > MAX_NESTING:
                raise refusal(f"graphs are embedded in one another more than {MAX_NESTING} deep", item.line)
            graphs |= dict.fromkeys(child.graph_serials)
            for name, param in child.params.items():
                known = params.setdefault(name, param)
                defaults_differ = (
                    known.default.tobytes() != param.default.tobytes() and name not in own.params
                )
                if known.key != param.key or defaults_differ:
                    raise refusal(
                        f"parameter {name!r} is {known.default!r} in one graph and {param.default!r} in "
                        "an embedded one; give them one type and declare it in the parent, or rename one",
                        item.line,
                    )
            for name, array in child.named.items():
                if named.setdefault(name, array).key != array.key:
                    raise refusal(
                        f"an embedded graph has another array named {name!r}; rename one", item.line
                    )
    for name in params.keys() & named.keys():
        raise refusal(f"{name!r} names both a parameter and an array; rename one")
    if any(map(_is_irregular, _own_items(body))):
        body = map_items(body, _marked)
    return Blueprint(body, params, named, tuple(graphs), depth, size)
