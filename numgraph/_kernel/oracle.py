"""Finds out which products and sums a plain launch of a kernel would fuse.

PTX does not tell, since ptxas makes many of the fusions. So the kernel is compiled with a line number for
each site of its arithmetic, and the cubin's line table shows which instructions each site became.
"""

from __future__ import annotations

import dataclasses
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from numgraph._kernel import linker, lowering, threads, toolkit
from numgraph._kernel.code import Code
from numgraph._kernel.normal import site_of
from numgraph._llvm import model, writer
from numgraph._llvm.passes import Unit
from numgraph._llvm.typed import print_typed

#: For each site: how many instructions that are "mul", "add" and "fma" it became.
Observed = dict[int, Counter[str]]

_ENTRY = "ng_plain"
#: The line of site 0. All else is on the line before it.
_FIRST_LINE = 100
#: From sm_70 on, an instruction has 16 bytes, and its low nine bits name the operation. NVIDIA does not
#: document these. Should they change, the pin would only stop matching Numba's choice.
_INSTRUCTION_BYTES, _OPCODE_MASK = 16, 0x1FF
_OPCODES = {0x20: "mul", 0x21: "add", 0x23: "fma", 0x28: "mul", 0x29: "add", 0x2B: "fma"}
_DEBUG_UNIT = """\
!llvm.dbg.cu = !{!10}
!llvm.module.flags = !{!11}
!10 = distinct !DICompileUnit(language: DW_LANG_C_plus_plus, file: !12, emissionKind: DebugDirectivesOnly)
!11 = !{i32 1, !"Debug Info Version", i32 3}
!12 = !DIFile(filename: "sites", directory: "/")
!13 = !DISubroutineType(types: !{})
!14 = distinct !DISubprogram(name: "plain", scope: !12, file: !12, line: 1, type: !13,
  isDefinition: true, unit: !10)
"""


def _number_lines(module: model.Module) -> None:
    entry, lines = module.functions[_ENTRY], set()
    entry.attributes = "!dbg !14"
    for instruction in entry.instructions():
        site = site_of(instruction)
        lines.add(line := _FIRST_LINE - 1 if site is None else _FIRST_LINE + site)
        instruction.suffix += f", !dbg !{line}"
    module.lines += [
        _DEBUG_UNIT,
        *(f"!{line} = !DILocation(line: {line}, scope: !14)" for line in sorted(lines)),
    ]


def _plain_launch(code: Code) -> str:
    wrapper = writer.Module()
    f = wrapper.function(_ENTRY, "void", [slot.type for slot in code.slots])
    threads.call_kernel(f, code, threads.hardware(f), f.args)
    f.ret()
    kernel = model.read(code.normal.inlined)
    lowering.lower_checks(kernel, checked=False)
    module = Unit(wrapper, kernel, lowering.operations(foldable=False)).inline_into(_ENTRY).model()
    return toolkit.module_header() + print_typed(module, _number_lines) + toolkit.kernel_metadata(f)


def _lines_and_opcodes(cubin: bytes) -> Iterator[tuple[int, int]]:
    from elftools.common.utils import struct_parse
    from elftools.dwarf.lineprogram import LineProgram
    from elftools.dwarf.structs import DWARFStructs
    from elftools.elf.elffile import ELFFile

    sections = {section.name: section for section in ELFFile(io.BytesIO(cubin)).iter_sections()}
    if ".debug_line" not in sections:
        return
    text, table = sections[".text." + _ENTRY].data(), io.BytesIO(sections[".debug_line"].data())
    structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
    header = struct_parse(structs.Dwarf_lineprog_header, table)
    program = LineProgram(header, table, structs, 10 + header["header_length"], 4 + header["unit_length"])
    rows = (entry.state for entry in program.get_entries() if entry.state)
    # Only the entry has lines, so the first sequence is its own.
    for row, following in itertools.pairwise(rows):
        for at in range(row.address, following.address, _INSTRUCTION_BYTES):
            yield row.line, int.from_bytes(text[at : at + 2], "little") & _OPCODE_MASK
        if following.end_sequence:
            return


def observe(code: Code, arch: str) -> Observed:
    # A limit on registers is a setting of the tuner, and must not change the answer.
    options = dataclasses.replace(code.options, max_registers=None)
    cubin = linker.link(code.name, [_plain_launch(code)], linker.pieces_of(code), arch, options, "lines").data
    found: Observed = defaultdict(Counter)
    for line, opcode in _lines_and_opcodes(cubin):
        if line >= _FIRST_LINE and opcode in _OPCODES:
            found[line - _FIRST_LINE][_OPCODES[opcode]] += 1
    return found
