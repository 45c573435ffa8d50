"""A region: nodes that one kernel will stand for, and how. A pass chooses it, and `writer` writes it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numgraph._config import Dim3, LaunchConfig
from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._graph.blueprint import Body, Item
from numgraph._graph.expr import Parameter, Term
from numgraph._kernel.code import Options
from numgraph._plan.planner import plan
from numgraph._plan.steps import Program, Settings

#: A block's shared memory begins with this many bytes for each predicate of its program.
PREDICATE_BYTES = 4


class Extent(enum.Enum):
    """What runs the whole of a region."""

    #: Each real thread, for its own share of the launch. It never waits for another.
    THREAD = enum.auto()
    #: One block, with a barrier after each step. Nothing around such a region moves its arrays.
    BLOCK = enum.auto()


class Outline(NamedTuple):
    """Nodes, planned by themselves and for one point."""

    program: Program
    #: What they take from the loops and reads around them, by the name of the parameter that stands for it.
    outer: Mapping[str, Term]


@dataclass(frozen=True)
class Region:
    name: str
    outline: Outline
    scope: Extent
    #: The real launch.
    config: LaunchConfig
    options: Options
    #: Where each array that lives in shared memory begins. The home of all others is device memory.
    shared: Mapping[Storage, int] = field(default_factory=dict)
    #: A real block does the work of so many, along x, y and z.
    tile: Dim3 = (1, 1, 1)
    #: Whether the blocks count down in every other launch.
    alternates: bool = False
    #: Whether no array that is written overlaps another.
    disjoint: bool = False


def outline(body: Body, settings: Settings, whole: bool = True) -> Outline:
    """Plan a body that takes no index and no element from around it."""
    return Outline(plan(body, dataclasses.replace(settings, swept=None, in_one_kernel=True), whole=whole), {})


def outline_inner(items: Sequence[Item], settings: Settings) -> Outline:
    """Plan simple nodes from inside a body. Indices and elements are computed outside, and passed in."""
    names: dict[bytes, Parameter] = {}
    outer: dict[str, Term] = {}

    def passed(term: Term) -> Term:
        if term.on_host:
            return term
        if term.key not in names:
            # No parameter of the user's has such a name.
            names[term.key] = Parameter(f"#{len(names)}", term.dtype.type(0))
            outer[names[term.key].name] = term
        return names[term.key]

    def indexed(array: ArrayRef) -> ArrayRef:
        return array.replace(
            picks=tuple(pick._replace(position=passed(pick.position)) for pick in array.picks)
        )

    body = Body(tuple(Item(item.serial, item.op.map(indexed, passed), item.line) for item in items))
    return outline(body, settings, whole=False)._replace(outer=outer)


def covering(array: ArrayRef) -> ArrayRef:
    """Return the view of all that an array can be, whatever its indices turn out to be."""
    shape = (*(pick.size for pick in array.picks), *array.shape)
    return array.replace(
        shape=shape, strides=(*(pick.stride for pick in array.picks), *array.strides), picks=()
    )
