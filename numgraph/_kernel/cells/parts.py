"""A launch as a stencil: for each cell that it writes, the cells at fixed distances that it reads.

A thread that writes several cells, as one at opposite edges does, has a part for each. A part is the kernel
with only those stores, as a function of the cell. The owner of the cell runs it.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from numgraph._config import Dim3
from numgraph._kernel import cache, toolkit
from numgraph._kernel.affine import Box, hull, meet, volume
from numgraph._kernel.cells import hazards
from numgraph._kernel.cells.lattice import (
    Geometry,
    Placement,
    around,
    box_of,
    placement_of,
    shifted,
    three,
    within,
)
from numgraph._kernel.footprints import Access, Analysis, Pointer, moved_type, pointers_into, price
from numgraph._kernel.normal import CHECK
from numgraph._kernel.specialize import FUNCTION, INDICES
from numgraph._llvm import flow, model
from numgraph._llvm.model import Builder, Instruction
from numgraph._llvm.passes import Unit
from numgraph._llvm.writer import Value, i64

#: The first parameters of a part's function. The next three are not used.
CELL = tuple(Value("i64", f"%ng.cell.{axis}") for axis in ("x", "y", "z", "a", "b", "c"))
#: The farthest that a cell may read, and the widths of the edge in which it may read in other ways.
MOST_REACH, _MARGINS = 8, (0, 1, 2, 3, 4, 6, 8)
#: Each layer of an edge, and each cell of a corner, is analysed by itself. This bounds the time to compile.
_MOST_PIECES = 100
_TYPES = ("i8", "i16", "i32", "i64", "float", "double")
_UNBOUNDED = "uses {}, and not at a fixed distance from the cell that it writes"


class Obstacle(Exception):
    """Words that follow the kernel's name. `{}` stands for a parameter, at the line of a bounds check."""

    def __init__(self, words: str, parameter: int = -1, check: int = -1) -> None:
        super().__init__(words, parameter, check)


class View(NamedTuple):
    """A pointer parameter, by its position after the indices. It points `start` bytes into an array."""

    parameter: int
    array: int
    start: int
    geometry: Geometry
    #: Whether the loop writes the array. If not, an access that is no stencil's may stay in device memory.
    changes: bool


class Launched(NamedTuple):
    """A specialised kernel on a lattice."""

    text: str
    threads: Box
    block: Dim3
    views: tuple[View, ...]
    size: Dim3
    #: Whether a thread that writes nothing must still fail its bounds checks.
    checked: bool


class Field(NamedTuple):
    """One component of an array, in every cell."""

    array: int
    component: int
    size: int
    #: In a tile that streams, each plane along z that a cell reads counts as a field of its own.
    plane: int = 0


class Reach(NamedTuple):
    """Each cell of `box` may touch a field of the cell that is `distance` away."""

    pointer: str
    field: Field
    type: str
    box: Box
    distance: Dim3
    #: The shortest way there, if the lattice wraps around.
    near: Dim3
    written: bool


class Part(NamedTuple):
    text: str
    #: The cells that have anything to do, and those among them that all read alike.
    box: Box
    core: Box
    reaches: tuple[Reach, ...]
    #: The fields that every cell of `surely` writes.
    overwrites: tuple[Field, ...]
    surely: Box
    #: Whether the core has less to do than the rest.
    has_edges: bool
    #: Estimates for a cell of the core, and for what all cells share: instructions, and float64 ones.
    work: tuple[int, int]
    common: tuple[int, int]


class _Use(NamedTuple):
    view: View
    pointer: Pointer
    operation: Instruction
    access: Access


class _Piece(NamedTuple):
    box: Box
    analysis: Analysis
    found: Sequence[tuple[_Use, tuple[Dim3, int] | None]]


def _inset(box: Box, margin: int) -> Box:
    return box_of((min(a + margin, (a + b) // 2), max(b - margin, (a + b) // 2)) for a, b in box)


class _Kernel:
    def __init__(self, module: model.Module, launched: Launched, block: Dim3) -> None:
        self.module, self.function, self.block = module, module.functions[FUNCTION], block
        self.users = self.function.users()
        self.pointers: list[tuple[View, Pointer]] = []
        for view in launched.views:
            parameter = self.function.parameters[len(INDICES) + view.parameter]
            if (found := pointers_into(view.parameter, parameter, self.users)) is None and view.changes:
                raise Obstacle("hands on the address of {}", view.parameter)
            self.pointers += ((view, pointer) for pointer in found or ())

    def uses(self, box: Box) -> tuple[Analysis, list[_Use]]:
        analysis = Analysis(self.function, self.block, box)
        accesses = ((v, p, analysis.accesses(p, self.users)) for v, p in self.pointers)
        return analysis, [_Use(v, p, *pair) for v, p, pairs in accesses for pair in pairs]

    def pieces(self, box: Box) -> Iterator[_Piece]:
        """Cut a box into pieces in which every distance is fixed. The core comes first."""
        for margin in _MARGINS:
            analysis, uses = self.uses(core := _inset(box, margin))
            found = [(use, use.view.geometry.target(use.access, use.view.start)) for use in uses]
            loose = [use for use, target in found if use.view.changes and target is None]
            if not loose or volume(core) == 1:
                break
        if loose:
            raise Obstacle(_UNBOUNDED, loose[0].view.parameter, loose[0].access.check)
        if math.prod(b - a + 1 - (d - c) for (a, b), (c, d) in zip(box, core)) > _MOST_PIECES:
            raise Obstacle("reaches too far across the edges")
        yield _Piece(core, analysis, found)
        for axis, slab in around(box, core):
            for n in range(slab[axis][0], slab[axis][1] + 1):
                yield from self.pieces(box_of((*slab[:axis], (n, n), *slab[axis + 1 :])))


def _doubtful_checks(analysis: Analysis) -> Iterator[tuple[Instruction, Box]]:
    for label, box in analysis.boxes.items():
        for check in (each for each in analysis.function.blocks[label] if each.callee == CHECK):
            index, size = map(analysis.values(box).exact, check.operands[:2])
            if index.low < 0 or index.high >= size.low:
                yield check, box


def _families(kernel: _Kernel, launched: Launched) -> list[tuple[Placement, set[Instruction]]]:
    """Group the stores by the cell that a thread writes. The largest group comes first."""
    placed = []
    for view, _, operation, access in kernel.uses(launched.threads)[1]:
        if operation.opcode not in ("load", "store") or operation.flags:
            raise Obstacle("changes {} atomically", view.parameter, access.check)
        if access.written:
            if (placement := placement_of(access, view.start, view.geometry)) is None:
                raise Obstacle("writes {}, and not one cell for each thread", view.parameter, access.check)
            placed.append((placement, operation))
    families: list[tuple[Placement, set[Instruction]]] = []
    for placement, store in sorted(placed, key=lambda pair: -volume(pair[0].box)):
        for n, (family, stores) in enumerate(families):
            if joined := family.joined(placement):
                families[n] = joined, stores | {store}
                break
        else:
            families.append((placement, {store}))
    if any(a[1] & b[1] for a, b in itertools.combinations(families, 2)):
        raise Obstacle("chooses between cells that are far apart for one store")
    if not all(within(family.threads, launched.threads) for family, _ in families):
        raise Obstacle("is launched for a part of a row")
    return families


def _by_cell(kernel: _Kernel, launched: Launched, placement: Placement, kept: set[Instruction]) -> _Kernel:
    """Return the kernel as a function of the cell, with only these of its stores."""
    module = model.read(str(kernel.module))
    function = module.functions[FUNCTION]
    stores = {
        op for _, pointer in kernel.pointers for _, ops in pointer.uses for op in ops if op.opcode == "store"
    }
    pairs = zip(kernel.function.instructions(), function.instructions())
    function.rewrite({copy: () for original, copy in pairs if original in stores - kept}.get)
    b = Builder(module, "ng.placed")
    thread, block = function.parameters[:3], function.parameters[3:6]
    for axis, (factors, constant) in enumerate(zip(placement.factors, placement.constants)):
        total = i64(constant)
        for cell, factor in zip(CELL, factors):
            total = b.op("add", b.op("mul", cell, factor), total) if factor else total
        b.made += [
            Instruction(thread[axis].name, "add", "i64", [total, i64(0)]),
            Instruction(block[axis].name, "udiv", "i64", [thread[axis], i64(launched.block[axis])]),
        ]
    function.prepend(b.made)
    function.parameters[:6] = CELL
    return _Kernel(Unit(module).run(["aggressive_dce", "simplify_cfg"]).model(), launched, (1, 1, 1))


def _nearest(distance: Dim3, size: Dim3) -> Dim3:
    return three(min(n, n - period, n + period, key=abs) for n, period in zip(distance, size))


class _Study:
    """Works out one part."""

    def __init__(self, kernel: _Kernel, launched: Launched, placement: Placement) -> None:
        self.kernel, self.function, self.size = kernel, kernel.function, launched.size
        self.box, self.pieces = placement.box, list(kernel.pieces(placement.box))
        self.doubts = [pair for piece in self.pieces for pair in _doubtful_checks(piece.analysis)]
        self.uniform = hazards.uniform_values(self.function, CELL)
        found = [pair for piece in self.pieces for pair in piece.found]
        self.uses: dict[Reach, list[_Use]] = defaultdict(list)
        for view in launched.views:
            own = [(use, target) for use, target in found if use.view == view]
            try:
                reaches = [self._reach(*pair) for pair in own]
                self._check_halo(view, {use.operation for use, _ in own})
            except Obstacle:
                if view.changes:
                    raise
                continue
            for reach, (use, _) in zip(reaches, own):
                self.uses[reach].append(use)

    @functools.cached_property
    def colourings(self) -> Mapping[str, frozenset[tuple[str, hazards.Colouring]]]:
        return hazards.colourings(Analysis(self.function, (1, 1, 1), self.box), self.uniform)

    def _reach(self, use: _Use, target: tuple[Dim3, int] | None) -> Reach:
        access, type_ = use.access, moved_type(use.operation)
        near = _nearest(target[0], self.size) if target else (MOST_REACH + 1,) * 3
        if target is None or max(map(abs, near)) > (0 if access.written else MOST_REACH):
            raise Obstacle(_UNBOUNDED.replace("a fixed", "a short, fixed"), access.slot, access.check)
        if type_ not in _TYPES:
            raise Obstacle(f"moves a {type_} of {{}} at once", access.slot, access.check)
        field = Field(use.view.array, target[1], access.size)
        return Reach(use.pointer.value.name, field, type_, access.box, target[0], near, access.written)

    def _check_halo(self, view: View, loads: set[Instruction]) -> None:
        """The cells of a halo compute with wrong values, so nothing that can go wrong may depend on those."""
        wrong, home = hazards.tainted(self.function, loads), self.pieces[0].analysis.flow.home
        fields = {pointer.value.name for other, pointer in self.kernel.pointers if other.changes}
        risky = [check for check, _ in self.doubts]
        risky += (each for each in home if each.opcode == "getelementptr" and each.name not in fields)
        for each in risky:
            reached = each.callee == CHECK and home[each] in wrong
            if reached or any(value.name in wrong for value in each.operands[each.callee != CHECK :]):
                check = (flow.literal(each.operands[2]) or 0) if each.callee == CHECK else -1
                raise Obstacle("has an index that depends on the values of {}", view.parameter, check)

    def _overwritten(self, analysis: Analysis) -> frozenset[Field]:
        """Return the fields that every way through the function writes."""
        fields = {
            use.operation: reach.field
            for reach, uses in self.uses.items()
            for use in uses
            if reach.written and use.operation.operands[1] == use.pointer.value
        }
        done: dict[str, frozenset[Field]] = {}
        for label in analysis.boxes:
            before = [done[source] for source, target in analysis.flow.edges if target == label]
            own = (fields[each] for each in self.function.blocks[label] if each in fields)
            done[label] = frozenset.intersection(*before or [frozenset()]).union(own)
        ends = [fields for label, fields in done.items() if not flow.successors(self.function.blocks[label])]
        return frozenset.intersection(*ends)

    def _work(self, analysis: Analysis) -> tuple[tuple[int, int], tuple[int, int]]:
        """Count what a cell computes and what all cells share, once the distances are compiled in."""
        taken = {use.operation for uses in self.uses.values() for use in uses}
        reached = [each for label in analysis.boxes for each in self.function.blocks[label]]
        forks = [label for label, _ in analysis.flow.edges]
        roots = [each.operands[0].name for each in reached if each.opcode == "store"]
        roots += (self.function.blocks[b][-1].operands[0].name for b in forks if forks.count(b) > 1)
        definitions = {each.name: each for each in reached if each.name and each not in taken}
        live = [definitions[name] for name in flow.sources(roots, definitions)]

        def count(shared: bool) -> tuple[int, int]:
            group = [each for each in live if (each.name in self.uniform) == shared]
            return sum(map(price, group)), sum(price(each) for each in group if each.type == "double")

        return count(False), count(True)

    def part(self) -> Part | None:
        boxes = [*(reach.box for reach in self.uses if reach.written), *(box for _, box in self.doubts)]
        if not boxes:
            return None
        box = hull(boxes)
        core = meet(self.pieces[0].box, box) or box
        whole, inner, middle = (Analysis(self.function, (1, 1, 1), b) for b in (box, core, _inset(core, 2)))
        reaches = [reach._replace(box=part) for reach in self.uses if (part := meet(reach.box, box))]
        choices = {(reach.pointer, reach.field, reach.near) for reach in reaches}
        everywhere, in_core = self._overwritten(whole), self._overwritten(inner)
        has_edges = len(choices) > len({r.pointer for r in reaches}) or self._work(whole) > self._work(inner)
        kept, module = {check for check, _ in self.doubts}, model.read(str(self.kernel.module))
        pairs = zip(self.function.instructions(), module.functions[FUNCTION].instructions())
        module.rewrite({copy: () for each, copy in pairs if each.callee == CHECK and each not in kept}.get)
        return Part(
            str(module),
            box,
            core,
            tuple(reaches),
            tuple(sorted(in_core)),
            box if everywhere == in_core else core,
            has_edges,
            *self._work(middle),
        )


def _race(studies: Sequence[_Study], uniform: set[str]) -> _Use | None:
    """Find an access whose result would depend on the order of the threads, or on that of the parts."""
    every = [(study, reach, uses) for study in studies for reach, uses in study.uses.items()]
    for (ours, store, stores), (theirs, other, uses) in itertools.product(
        [entry for entry in every if entry[1].written], every
    ):
        if store.field != other.field or not meet(store.box, shifted(other.box, other.distance)):
            continue
        if ours is theirs and (
            not any(other.distance) or _coloured_apart(ours, stores + uses, other.distance)
        ):
            continue
        values = {use.operation.operands[0].name if other.written else "%" for use in stores + uses}
        # Stores of one value may come in any order.
        if len(values) > 1 or any(name[0] == "%" and name not in uniform for name in values):
            return uses[0]
    return None


def _coloured_apart(study: _Study, uses: Sequence[_Use], distance: Dim3) -> bool:
    """Whether two cells so far apart cannot both get as far as these accesses."""
    guards, home = study.colourings, study.pieces[0].analysis.flow.home
    common = frozenset.intersection(*(guards.get(home[use.operation], frozenset()) for use in uses))
    return any(sum(a * b for a, b in zip(factors, distance)) % modulus for _, (modulus, *factors) in common)


def _parts(launched: Launched) -> list[Part]:
    kernel = _Kernel(Unit(launched.text).model(), launched, launched.block)
    if any(flow.loops(kernel.function)):
        raise Obstacle("has a loop that cannot be unrolled")
    families = _families(kernel, launched)
    idle = around(launched.threads, families[0][0].threads) if families else [(0, launched.threads)]
    for _, slab in idle if launched.checked else ():
        if any(_doubtful_checks(Analysis(kernel.function, launched.block, slab))):
            raise Obstacle("may fail a bounds check in a thread that writes no cell")
    studies = [_Study(_by_cell(kernel, launched, *family), launched, family[0]) for family in families]
    if use := _race(studies, hazards.uniform_values(kernel.function, kernel.function.parameters[:6])):
        raise Obstacle("uses {} in a cell that another thread may write", use.access.slot, use.access.check)
    return [part for study in studies if (part := study.part())]


def _plain(value: object) -> object:
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else value


def _typed(part: Part) -> Part:
    reaches = tuple(Reach(name, Field(*field), *rest) for name, field, *rest in part.reaches)  # type: ignore[arg-type]
    return part._replace(reaches=reaches, overwrites=tuple(Field(*field) for field in part.overwrites))


@functools.lru_cache(maxsize=256)
def parts_of(launched: Launched) -> tuple[Part, ...] | Obstacle:
    def build() -> bytes:
        try:
            return repr((_plain(_parts(launched)), None)).encode()
        except Obstacle as obstacle:
            return repr(((), obstacle.args)).encode()

    key = cache.key_of(toolkit.identity(), "parts", repr(launched))
    parts, obstacle = ast.literal_eval(cache.fetch(key, build).decode())
    return Obstacle(*obstacle) if obstacle else tuple(_typed(Part(*part)) for part in parts)
