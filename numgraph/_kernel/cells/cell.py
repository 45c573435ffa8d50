"""A part as a function from the values that a cell reads to those that it leaves, with no address in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numgraph._config import Dim3
from numgraph._kernel.affine import Box, hull, meet, volume
from numgraph._kernel.cells.hazards import uniform_values
from numgraph._kernel.cells.parts import CELL, Field, Part
from numgraph._kernel.footprints import Analysis, price
from numgraph._kernel.normal import CHECK, DIVMOD, OPAQUE_ZERO, declare_effects
from numgraph._kernel.specialize import FUNCTION, INDICES
from numgraph._llvm import flow, model
from numgraph._llvm.model import Builder, Function, Instruction, Module
from numgraph._llvm.passes import Unit
from numgraph._llvm.writer import Value, i64, struct_type

#: A field, and the distance to the cell whose value it is.
Input = tuple[Field, Dim3]
HERE = (0, 0, 0)
_TRUE = Value("i1", "true")
#: A branch with no more instructions than this is computed for all cells, even if few take it.
_SHORT = 8


class Signature(NamedTuple):
    """The function takes a cell's x, y and z, the inputs, and the kernel's own parameters."""

    inputs: tuple[Input, ...]
    outputs: tuple[Field, ...]


def signature_of(part: Part, cells: Box) -> Signature:
    reaches = [reach for reach in part.reaches if meet(reach.box, cells)]
    return Signature(
        tuple(sorted({(reach.field, reach.near) for reach in reaches})),
        tuple(sorted({reach.field for reach in reaches if reach.written})),
    )


class _Builder(Builder):
    def inside(self, box: Box, known: Box) -> Value:
        """Test whether the cell, which lies in `known`, lies in `box`."""
        holds = _TRUE
        for cell, (low, high), (least, most) in zip(CELL, box, known):
            if low > least or high < most:
                moved = self.op("sub", self.let("trunc", "i32", cell), low)
                holds = self.op("and", holds, self.op("icmp ule", moved, high - low))
        return holds

    def chosen(self, choices: Sequence[tuple[Value, list[Box]]], known: Box) -> Value:
        """Select the value in one of whose boxes the cell lies."""
        (result, _), *rest = sorted(choices, key=lambda choice: -sum(map(volume, choice[1])))
        for value, boxes in rest:
            others = [box for other, more in choices if other != value for box in more]
            for box in boxes if any(meet(hull(boxes), other) for other in others) else [hull(boxes)]:
                result = self.let("select", value.type, self.inside(box, known), value, result)
        return result


def _decided(analysis: Analysis) -> Iterable[tuple[str, str]]:
    """Yield the comparisons that come out alike for all the cells that reach them."""
    for label, box in analysis.boxes.items():
        for each in analysis.function.blocks[label]:
            if each.opcode == "icmp" and (truth := analysis.values(box).truth(each.value)) is not None:
                yield each.value.name, str(truth).lower()


def _decide_switches(analysis: Analysis) -> None:
    """Give a switch of which no cell takes a case a literal that matches none."""
    for label in analysis.boxes:
        last = analysis.function.blocks[label][-1]
        targets = {target for source, target in analysis.flow.edges if source == label}
        if last.opcode == "switch" and last.operands[1] not in last.operands[3::2]:
            taken = {flow.literal(case) for case in last.operands[2::2]}
            spare = next((n for n in range(128) if n not in taken), None)
            if targets == {last.operands[1].name} and spare is not None and last.operands[0].type == "i64":
                last.operands[0] = i64(spare)


def _harmless(each: Instruction) -> bool:
    """Whether it may be computed where the kernel would not have."""
    if each.opcode in ("sdiv", "udiv", "srem", "urem") or each.callee == DIVMOD:
        return (flow.literal(each.operands[1]) or 0) > 0
    if each.opcode == "call":
        pure = each.callee.startswith(("__nv_", "llvm.", OPAQUE_ZERO))
        return pure and each.type != "void" and all(value.type != "ptr" for value in each.operands)
    return each.type != "void" and each.opcode not in ("phi", "load", "alloca")


def _hoist(function: Function, common: Iterable[str], varying: Sequence[Value]) -> None:
    """Move arithmetic out of branches. They become selects, and a patch shares what its cells all compute."""
    (first, *order), uniform, common = flow.in_order(function), uniform_values(function, varying), set(common)
    entry = function.blocks[first]
    ready = {each.name for each in entry} | {each.name for each in function.parameters}
    for label in order:
        block = function.blocks[label]
        for each in block[:] if label in common or len(block) <= _SHORT else ():
            worth = price(each) <= 1 or (each.name in uniform and label in common)
            if worth and _harmless(each) and all(v.name in ready or v.name[0] != "%" for v in each.operands):
                block.remove(each)
                entry.insert(-1, each)
                ready.add(each.name)


def cell_function(part: Part, name: str, cells: Box, types: dict[Field, str]) -> Module:
    """Write the function for the cells of a box. One outside the part's own box keeps its values."""
    module, own = model.read(part.text), meet(part.box, cells)
    function, signature = module.functions.pop(FUNCTION), signature_of(part, cells)
    assert own is not None
    analysis = Analysis(function, (1, 1, 1), own)
    function.substitute(dict(_decided(analysis)))
    _decide_switches(analysis)
    thread = function.definitions()

    b = _Builder(module, "ng.in")
    values = {each: Value(types[each[0]], module.fresh("ng.in")) for each in signature.inputs}
    places = {each: b.let("alloca", "ptr", target=value.type) for each, value in values.items()}
    nowhere = b.let("alloca", "ptr", target="i64")
    for each, value in values.items():
        b.let("store", "void", value, places[each])
    boxes: dict[str, dict[Value, list[Box]]] = {reach.pointer: defaultdict(list) for reach in part.reaches}
    for reach in part.reaches:
        if box := meet(reach.box, own):
            boxes[reach.pointer][places[reach.field, reach.near]].append(box)
    pointers = {old: b.chosen([*each.items()], own) if each else nowhere for old, each in boxes.items()}
    start, end = (Value("label", label) for label in (next(iter(function.blocks)), "%ng.end"))
    b.let("br", "void", b.inside(part.box, cells), start, end)

    def change(old: Instruction) -> list[Instruction] | None:
        if old.opcode != "getelementptr":
            old.operands = [pointers.get(value.name, value) for value in old.operands]
        if old.callee == CHECK:
            old.operands += [
                Value("i64", each.name) if each.name in thread else Value("i64", "0") for each in INDICES[:3]
            ]
        return [Instruction(None, "br", "void", [end])] if old.opcode == "ret" else None

    function.rewrite(change)
    locals_ = [each for each in function.blocks[start.name] if each.opcode == "alloca"]
    function.rewrite(dict.fromkeys(locals_, ()).get)
    first, b.made = locals_ + b.made, []
    result = Value(struct_type(types[field] for field in signature.outputs), "undef")
    for n, field in enumerate(signature.outputs):
        result = b.let(
            "insertvalue",
            result.type,
            result,
            b.let("load", types[field], places[field, HERE]),
            suffix=f", {n}",
        )
    b.let("ret", "void", result)
    function.blocks = {"%ng.begin": first, **function.blocks, end.name: b.made}
    function.name, function.returns = f'@"{name}"', result.type
    function.parameters[: len(CELL)] = varying = [*CELL[:3], *values.values()]
    module.functions[name] = function
    if CHECK in module.functions:
        module.functions[CHECK].parameters = [Value("i64", "")] * 6

    common = [label for label, box in analysis.boxes.items() if 2 * volume(box) >= volume(own)]
    for passes in (["instruction_combine", "sroa", "aggressive_dce"], ["simplify_cfg"]):
        module = Unit(module).run(passes).model()
        _hoist(module.functions[name], common, varying)
    # Once LLVM knows that they are pure, the cells of a patch share a call such as `sin(t)`.
    declare_effects(module := Unit(module).run(["simplify_cfg"]).model())
    return module
