"""A specialised kernel as `Code` again: with its own order of threads, and with some arrays transposed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numgraph._config import Dim3
from numgraph._kernel import cache, threads
from numgraph._kernel.code import Code, NormalForm
from numgraph._kernel.footprints import Pointer, pointers_into
from numgraph._kernel.normal import DIVMOD, thread_type
from numgraph._kernel.specialize import FUNCTION, INDICES, Specialized
from numgraph._llvm import flow, writer
from numgraph._llvm.model import Builder, Function, Instruction, Module
from numgraph._llvm.passes import Unit
from numgraph._llvm.writer import Value, i64


class Transposed(NamedTuple):
    """An array with `columns` elements of `itemsize` bytes a row, kept with columns `pitch` bytes apart."""

    columns: int
    itemsize: int
    pitch: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rewritten(Code):
    """A kernel that a pass has made from a specialised one."""

    #: The block that the user's kernel sees.
    block: Dim3

    def module(self) -> Module:
        """Return its normal form, which is pinned."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Variant(Rewritten):
    """It is right for any block shape, and any grid that covers `extent`."""

    source: Specialized
    #: For each real axis: the axis of the user's launch that it runs along, and how many threads it has.
    axes: Dim3
    extent: Dim3
    #: By position among the slots.
    transposed: tuple[tuple[int, Transposed], ...]

    def module(self) -> Module:
        wrapper = writer.Module()
        f = wrapper.function(self.symbol, "i32", [thread_type(0), *(slot.type for slot in self.slots)])
        indices = threads.covered(f, threads.unpack(f, f.args[0]), self.extent)
        ordered = [indices[self.axes.index(axis)] for axis in range(3)]
        blocks = [f.op("udiv", index, size) for index, size in zip(ordered, self.block)]
        f.ret(f.call("i32", FUNCTION, *(f.convert("zext", n, "i64") for n in ordered + blocks), *f.args[1:]))
        module = Unit(self.source.text).model()
        function = module.functions[FUNCTION]
        for position, layout in self.transposed:
            _transpose(module, function, function.parameters[len(INDICES) + position], layout)
        return Unit(wrapper, module).inline_into(self.symbol).model()


def _linear(pointer: Pointer, definitions: Mapping[str, Instruction]) -> tuple[Counter[Value], int]:
    """Write the bytes by which a pointer has moved as a sum of values with factors, and a constant."""
    terms, constant, waiting = Counter[Value](), 0, [(factor, index, 8) for factor, index in pointer.indices]
    while waiting:
        factor, value, depth = waiting.pop()
        source = definitions.get(value.name) if depth else None
        opcode = "" if source is None else "add" if "disjoint" in source.flags else source.opcode
        by = flow.literal(source.operands[1]) if source and opcode in ("mul", "shl") else None
        if (literal := flow.literal(value)) is not None:
            constant += factor * literal
        elif source and opcode in ("add", "sub"):
            a, b = source.operands
            waiting += [(factor, a, depth - 1), (-factor if opcode == "sub" else factor, b, depth - 1)]
        elif source and by is not None and abs(by) < (2**31 if opcode == "mul" else 31):
            waiting.append((factor * (by if opcode == "mul" else 2**by), source.operands[0], depth - 1))
        else:
            terms[value] += factor
    return terms, constant


def _transpose(module: Module, function: Function, parameter: Value, layout: Transposed) -> None:
    """Send each access to where its byte now lies. No access may span two elements."""
    definitions, row = function.definitions(), layout.columns * layout.itemsize
    pointers = pointers_into(0, parameter, function.users())
    assert pointers is not None
    after: dict[str, list[Instruction]] = {}
    for pointer in pointers:
        b, (terms, constant) = Builder(module, "ng.moved"), _linear(pointer, definitions)
        # If the column is known only at run time, the whole offset is divided: parts of it may overflow.
        unit = 1 if any(factor % row for factor in terms.values()) else row
        rows, rest = i64(constant // unit), i64(constant % unit)
        for value, factor in terms.items():
            wrapped = (factor // unit + 2**63) % 2**64 - 2**63
            rows = b.op("add", b.op("mul", value, wrapped), rows)
        if unit == 1:
            both = b.call("{ i64, i64 }", DIVMOD, rows, i64(row))
            rows, rest = (b.let("extractvalue", "i64", both, suffix=f", {n}") for n in (0, 1))
        column = b.op("udiv", rest, layout.itemsize)
        offset = b.op("add", b.op("mul", column, layout.pitch), b.op("urem", rest, layout.itemsize))
        offset = b.op("add", b.op("mul", rows, layout.itemsize), offset)
        moved = b.let("getelementptr", "ptr", parameter, offset, target="i8")
        after[pointer.value.name] = b.made
        for user, _ in pointer.uses:
            user.operands = [moved if operand == pointer.value else operand for operand in user.operands]
    function.rewrite(lambda old: [old, *after[old.name]] if old.name in after else None)
    function.prepend(after.get(parameter.name, ()))


def variant_of(
    code: Code,
    source: Specialized,
    block: Dim3,
    axes: Dim3,
    extent: Dim3,
    transposed: Mapping[int, Transposed],
) -> Variant:
    """`transposed` goes by the slots of `code`."""
    moved = tuple((n, transposed[slot]) for n, slot in enumerate(source.slots) if slot in transposed)
    written = frozenset(n for n, slot in enumerate(source.slots) if slot in code.facts.written)
    facts = code.facts._replace(written=written, loops=source.loops, operations=source.operations)
    return Variant(
        name=code.name,
        symbol="ng_" + cache.key_of(source.key, repr((block, axes, extent, moved)))[:24],
        slots=tuple(code.slots[slot] for slot in source.slots),
        options=code.options,
        original=(),
        normal=NormalForm("", "", facts),
        links=code.links,
        line=code.line,
        source=source,
        axes=axes,
        extent=extent,
        block=block,
        transposed=moved,
    )
