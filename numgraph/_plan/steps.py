"""The steps of a program, and the blocks that order them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numgraph._config import LaunchConfig, TileShape
from numgraph._errors import Line
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind
from numgraph._graph.expr import Term, leaves
from numgraph._graph.order import Access, Tracker, accesses
from numgraph._kernel.faults import Site
from numgraph._kernel.stub import Stub

#: Bounds the size of a control step, and so the number of its predicates.
MOST_ASSIGNMENTS = 16


class Predicate:
    """The switch of one conditional step. An assignment sets it."""


class Cell(NamedTuple):
    """An operand that the host computes from parameters: up to 8 bytes at `offset` in one of the cells."""

    position: int
    offset: int


class BatchSize:
    """The operand that holds the number of points in a batch."""


class SiteNumber(bytes):
    """The operand that holds a position in the program's sites."""


#: A kernel parameter: constant bytes, an array's address, or something that is set later.
Operand = bytes | ArrayRef | Cell | Predicate | BatchSize


class Assignment(NamedTuple):
    """Sets one element. If the guard is off or the value faults, a `flag` gets zero and others stay."""

    target: ArrayRef
    value: Term
    guard: Term | None
    site: Site | None
    flag: bool = False
    predicate: Predicate | None = None
    #: Whether the host is to see it during the run, and with it all that came before.
    publish: bool = False

    @property
    def waits(self) -> bool:
        """Whether it waits for the host."""
        return bool(leaves(self.value, "await"))


@dataclass(eq=False)
class Step:
    #: Positions of the steps, in the same block, that this one follows.
    after: tuple[int, ...] = field(default=(), init=False)
    enabled: bool = field(default=True, init=False)
    #: The serial of the node that it comes from.
    serial: int = field(default=-1, init=False)


@dataclass(eq=False)
class Entry(Step):
    """A launch of generated code. Binding fills in the stub and the operands."""

    stub: Stub = field(init=False)
    operands: tuple[Operand, ...] = field(init=False)


@dataclass(eq=False)
class Call(Entry):
    launch: ops.Launch
    guard: Term | None
    specialize: bool
    line: Line

    @property
    def config(self) -> LaunchConfig:
        return self.launch.config


@dataclass(eq=False)
class Control(Entry):
    assignments: list[Assignment]


@dataclass(eq=False)
class Memset(Step):
    dst: ArrayRef
    #: Of 1, 2 or 4 bytes.
    pattern: bytes


@dataclass(eq=False)
class Memcpy(Step):
    dst: ArrayRef
    src: ArrayRef


@dataclass(eq=False)
class Conditional(Step):
    predicate: Predicate
    repeats: bool
    body: Block


@dataclass(eq=False)
class Host(Step):
    """A callback outside loops and branches. It is skipped if `ready` is given and holds zero."""

    op: ops.HostCall
    #: A contiguous array for each operand that is no constant.
    operands: Sequence[ArrayRef]
    ready: ArrayRef | None

    @property
    def arrays(self) -> list[ArrayRef]:
        """What the host needs to see: the operands, and then `ready`."""
        return [*self.operands, *([] if self.ready is None else [self.ready])]


@dataclass(eq=False)
class Plain(Step):
    """An op that a device takes as it is: an event, an allocation, a free, a library's work or a join."""

    op: ops.Op


def loads_in(*exprs: Term | None) -> Iterator[ArrayRef]:
    """Yield the arrays that lowered expressions read."""
    seen: set[bytes] = set()
    waiting = [expr for expr in exprs if expr is not None]
    while waiting:
        expr = waiting.pop()
        if not expr.on_host and expr.key not in seen:
            seen.add(expr.key)
            waiting += expr.args
            if expr.op == "load":
                yield expr.data


def touched_by(op: ops.Op, guard: Term | None = None) -> set[Access]:
    reads = [(array, False) for array in loads_in(guard, *op.exprs())]
    return accesses([*op.arrays(), *reads], lifetime=isinstance(op, ops.Allocate | ops.Free))


class Block:
    """Steps in an order in which they may run, each with those that it must follow."""

    def __init__(self, sparing: bool = False) -> None:
        """With `sparing`, one step may stand for many in the edges. Then no edge may be removed."""
        self.sparing = sparing
        self.steps: list[Step] = []
        self.touched: set[Access] = set()
        self.has_barrier = False
        #: The user's own edges, for the node being planned: steps to follow, and steps not to.
        self.follow: frozenset[int] = frozenset()
        self.ignore: frozenset[int] = frozenset()
        self._tracker: Tracker[int] = Tracker(removals=not sparing)

    def add(self, step: Step, touched: Iterable[Access] = (), barrier: bool = False) -> int:
        """Append a step, or merge it into the control step before it. Return its position."""
        last = self.steps[-1] if self.steps else None
        if (
            isinstance(step, Control)
            and isinstance(last, Control)
            and len(last.assignments) < MOST_ASSIGNMENTS
            # An edge that is removed from one node must not take that of another with it.
            and (self.sparing or last.serial == step.serial)
            # On the CPU the host hears of a message only between steps, so the next must not wait here.
            and not (any(each.publish for each in last.assignments) and step.assignments[0].waits)
        ):
            last.assignments += step.assignments
            step = last
        else:
            self.steps.append(step)
        position, touched = len(self.steps) - 1, set(touched)
        self.touched |= touched
        found = self._tracker.add(position, touched, barrier, self.sparing, self.ignore)
        before = {*found, *self.follow, *step.after} - {position}
        # CUDA runs a plain chain fastest, so edges that another implies are left out.
        implied = {earlier for n in before for earlier in self.steps[n].after} if len(before) > 1 else set()
        step.after = tuple(sorted(before - implied))
        return position

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            if isinstance(step, Conditional):
                yield from step.body.walk()


@dataclass(frozen=True)
class Settings:
    """The choices that shape a program."""

    specialize: bool = True
    #: Whether kernels keep their bounds checks.
    checked: bool = False
    #: Whether the passes may run. Without `specialize` they never do.
    optimize: bool = True
    #: For a batch: the parameters that differ between its points. `None` plans for a single point.
    swept: frozenset[str] | None = None
    #: About how many nodes a loop's body is unrolled to. A pass of a while node costs some 4 µs.
    unroll: int = 100
    #: Whether the steps will be written into one kernel, so that a compile for each costs nothing more.
    in_one_kernel: bool = False
    #: The fewest and the most points that will run side by side.
    points: tuple[int, int] = (1, 1)
    #: A shape for each tiled loop that it fits. `()` is for no tiles, and `None` asks the cost model.
    tile: TileShape | tuple[()] | None = None
    #: Whether a loop is tiled exactly if one block or one cluster can hold all of it.
    on_chip: bool = False
    #: The `poll_interval` of the device. With `None`, loops never look at the host.
    polling: int | None = None

    @property
    def batched(self) -> bool:
        return self.swept is not None


@dataclass(eq=False)
class Ring:
    """The mapped memory through which messages reach the host. Message n lies in row n modulo their count."""

    rows: ArrayRef
    #: A row begins with a position in this list. It gives the call, and where its operands lie in row 0.
    layouts: list[tuple[ops.HostCall, list[ArrayRef]]] = field(default_factory=list)


@dataclass(eq=False)
class Program:
    block: Block
    settings: Settings
    #: Expressions of parameters that the host evaluates, and passes to kernels through node updates.
    cells: list[Term]
    #: Those that differ between the points of a batch, each with the memory that holds a cell for each point.
    columns: dict[bytes, tuple[Term, Storage]]
    #: The record of faults.
    status: Storage
    sites: list[Site]
    #: All the memory that it uses, apart from the caller's device arrays, and which of it each point has.
    storages: list[Storage]
    replicated: set[Any]
    ring: Ring | None = None
    #: The tables whose contents are compiled in. It must not run once one holds other bytes.
    assumed: Sequence[tuple[ArrayRef, bytes]] = ()
    #: Returns the shapes that may serve its tiled loops as well as their own, if it has any.
    other_tiles: Callable[[], Sequence[TileShape]] | None = None
    #: Returns a row for each of the user's kernel nodes: its name, how it runs, and notes.
    explain: Callable[[], Sequence[tuple[str, str, str]]] = list


#: A cell holds a value of up to 16 bytes, and then the code of the fault that computing it met.
CELL_BYTES, CELL_FAULT = 32, 16


#: CUDA rounds allocations up to this. So under Numba a kernel that writes a little too far does no harm.
_ALLOCATION_UNIT = 512


def stride_of(storage: Storage, padding: bool = True) -> int:
    """Return the distance from one point's copy of `storage` to the next, or to what follows it."""
    if padding and (storage.padded or storage.kind == StorageKind.ALLOCATED):
        unit = _ALLOCATION_UNIT
    else:
        unit = 256 if storage.nbytes > 2048 else 16
    return -(-max(storage.nbytes, 1) // unit) * unit
