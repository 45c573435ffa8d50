"""Scalar statements such as `time[0] += dt`, each as one self-contained op that can join a kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Item, origins_in
from numgraph._graph.expr import Origin, Term, rewritten
from numgraph._plan.emitter import load


@dataclass(frozen=True, eq=False)
class Statement(ops.Op):
    """It exists only inside the optimiser. In `value`, a "source" is the element with that position."""

    kind = "fill"
    outputs = ("dst",)
    dst: ArrayRef
    value: Term
    sources: tuple[ArrayRef, ...]

    def loading(self) -> Term:
        return rewritten(
            self.value, lambda term, _: load(self.sources[term.data]) if term.op == "source" else None
        )


def merged(
    items: Iterable[Item], free: Callable[[Item], bool], others: Iterable[Term] = ()
) -> Iterator[tuple[Item, tuple[Item, ...]]]:
    """Yield each item with those that it stands for. A statement absorbs its own reads just before it.

    `others` are expressions outside the items that may use their elements.
    """
    items, reads = list(items), list[Item]()
    uses = Counter(origin for item in items for origin in origins_in(item))
    uses.update(origin for term in others for origin in term.origins)
    for item in items:
        op = item.op
        if isinstance(op, ops.Read) and not op.src.picks and uses[op.element.data] == 1 and free(item):
            reads.append(item)
            continue
        sources = {read.op.element.data: read.op.src for read in reads if isinstance(read.op, ops.Read)}
        if isinstance(op, ops.Read) and op.src.picks and origins_in(item).isdisjoint(sources):
            yield item, (item,)
            continue
        value = op.value if isinstance(op, ops.Fill) and op.dst.size == 1 and free(item) else None
        if reads and isinstance(op, ops.Fill) and isinstance(value, Term) and sources.keys() <= value.origins:
            yield (
                item._replace(op=Statement(op.dst, _numbered(value, [*sources]), (*sources.values(),))),
                (*reads, item),
            )
        else:
            yield from ((each, (each,)) for each in (*reads, item))
        reads = []
    yield from ((read, (read,)) for read in reads)


def _numbered(value: Term, origins: list[Origin]) -> Term:
    def rule(term: Term, _: Term | None) -> Term | None:
        if not isinstance(term.data, Origin) or term.data not in origins:
            return None
        return Term(
            "index", (Term("source", (), term.dtype, data=origins.index(term.data)),), term.dtype, term.weak
        )

    return rewritten(value, rule)
