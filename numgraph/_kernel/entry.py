"""The `__global__` function around a form, and its cubin.

The entry hands the kernel its launch dimensions as constants and tells the compiler the range of
each index. After LTO that removes Numba's handling of negative indices and turns `%` by a shape
into a multiplication.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

from numgraph._config import Dim3
from numgraph._kernel import linker, toolkit
from numgraph._kernel.bounds import with_bounds_checks
from numgraph._kernel.code import Options
from numgraph._kernel.form import Form, stored_type
from numgraph._kernel.instructions import write_thread
from numgraph._kernel.modulo import with_foldable_modulo
from numgraph._kernel.pieces import read_piece
from numgraph._kernel.rewrite import REGISTERS, thread_type, without_bounds_checks
from numgraph._llvm.writer import Function, Module, Value, i32, i64

_BOUND_NAMES = ("maxntidx", "minctasm", "cluster_max_blocks")
#: No kernel can use so many registers that a block of this size would not launch.
_ALWAYS_FITS = 256


class Layout(NamedTuple):
    """How real blocks stand for those of the user's launch."""

    #: Each does the work of so many, along x, y and z. Then no written array may overlap another.
    tile: Dim3 = (1, 1, 1)
    #: Whether the entry takes a last word, which makes the blocks count down if it is not zero.
    reversible: bool = False


DIRECT = Layout()


class Binary(NamedTuple):
    cubin: bytes
    symbol: str
    log: str

    @property
    def registers(self) -> int:
        return int(re.findall(r"[Uu]sed (\d+) registers", self.log.partition(f"'{self.symbol}'")[2])[0])


def register(f: Function, name: str) -> Value:
    return f.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")


def _below(f: Function, value: Value, limit: int) -> Value:
    if limit == 1:
        return i32(0)
    f.call("void", "llvm.assume", f.op("icmp ult", value, limit))
    return value


def _launch(f: Function, form: Form, layout: Layout) -> None:
    seen = {name: register(f, name) for name in REGISTERS}
    point = i64(0)
    if form.batched:
        depth = seen["nctaid.z"] = i32(form.grid[2]) if form.grid else f.args[0]
        point = f.convert("zext", f.op("udiv", seen["ctaid.z"], depth), "i64")
        seen["ctaid.z"] = f.op("urem", seen["ctaid.z"], depth)
    for axis, size in zip("xyz", form.block or ()):
        seen[f"ntid.{axis}"], seen[f"tid.{axis}"] = i32(size), _below(f, seen[f"tid.{axis}"], size)
    for axis, size, count in zip("xyz", form.grid or (), layout.tile):
        block, real = seen[f"ctaid.{axis}"], size // count
        if layout.reversible:
            block = f.select(f.op("icmp ne", f.args[-1], 0), f.op("sub", i32(real - 1), block), block)
        seen[f"nctaid.{axis}"], seen[f"ctaid.{axis}"] = i32(size), _below(f, block, real)
    for offsets in itertools.product(*map(range, layout.tile)):
        blocks = {
            f"ctaid.{axis}": f.op("add nuw nsw", f.op("mul nuw nsw", seen[f"ctaid.{axis}"], count), offset)
            for axis, count, offset in zip("xyz", layout.tile, offsets)
            if count > 1
        }
        f.call(
            "i32", "ng_thread", f.struct(list((seen | blocks).values())), point, *f.args[: len(form.words)]
        )


def _control(f: Function, form: Form) -> None:
    """Run the step for every point in one block, and open each gate that any point opens."""
    thread, bits = register(f, "tid.x"), f.variable("i32", i32(0))
    with f.count(f.args[0], thread, register(f, "ntid.x")) as point:
        nobody = Value(thread_type(0), "zeroinitializer")
        opened = f.call("i32", "ng_thread", nobody, f.convert("zext", point, "i64"), *f.args)
        f.store(f.op("or", f.load("i32", bits), opened), bits)
    for n, handle in enumerate(f.args[1 : 1 + form.gates]):
        is_open = f.op("and", f.op("lshr", f.load("i32", bits), n), 1)
        if form.batched:
            is_open = f.call("i32", "llvm.nvvm.barrier0.or", is_open)
        with f.when(f.op("icmp eq", thread, 0)):
            f.call("void", "cudaGraphSetConditional", handle, is_open)


def symbol_of(form: Form) -> str:
    """Name the entry after its kernel, so that a profiler shows the user's name."""
    return "numgraph_" + (re.sub(r"[^A-Za-z0-9_]", "_", form.code.name) if form.code else "control")


def annotate(f: Function, **properties: int) -> None:
    """Mark `f` as a kernel, with these NVVM properties."""
    pointer = f'void ({", ".join(arg.type for arg in f.args)})* @"{f.name}"'
    notes = {"kernel": 1, **properties}
    f.module.parts += [
        f'!{n} = !{{{pointer}, !"{name}", i32 {notes[name]}}}' for n, name in enumerate(notes, 1)
    ]
    f.module.parts.append(f"!nvvm.annotations = !{{{', '.join(f'!{n + 1}' for n in range(len(notes)))}}}")
    f.module.parts.append(
        f'@llvm.used = appending global [1 x i8*] [i8* bitcast ({pointer} to i8*)], section "llvm.metadata"'
    )


def entry_module(form: Form, layout: Layout = DIRECT) -> str:
    module = Module(toolkit.module_header())
    write_thread(module, "ng_thread", form)
    f = module.function(
        symbol_of(form), "void", [*map(stored_type, form.words), *["i32"] * layout.reversible]
    )
    if form.code is None:
        _control(f, form)
    else:
        _launch(f, form, layout)
    f.ret()
    options = form.code.options if form.code else Options()
    bounds = dict(zip(_BOUND_NAMES, options.launch_bounds))
    threads = form.block[0] * form.block[1] * form.block[2] if form.block else 0
    if threads > _ALWAYS_FITS and not bounds and not options.max_registers:
        bounds["maxntidx"] = threads
    annotate(f, **bounds)
    if layout.tile == DIRECT.tile:
        return str(module)
    return re.sub(rf'@"{f.name}"\(.*', lambda head: head[0].replace("i8* %", "i8* noalias %"), str(module))


def link_entry(form: Form, arch: str, output: str, layout: Layout = DIRECT) -> linker.Output:
    code = form.code
    if code is None:
        return linker.link("control step", [entry_module(form)], [], arch, Options(), output)
    modules = list(code.modules if form.checked else map(without_bounds_checks, code.modules))
    if form.grid is not None:
        modules = list(map(with_foldable_modulo, modules))
    modules.insert(0, entry_module(form, layout))
    if form.checked:
        modules = with_bounds_checks(modules, symbol_of(form))
    pieces = list(code.links)
    if code.cooperative:
        pieces.append(read_piece(toolkit.device_runtime()))
    return linker.link(code.name, modules, pieces, arch, code.options, output)


def _build(form: Form, arch: str, layout: Layout) -> Binary:
    cubin, log = link_entry(form, arch, "cubin", layout)
    return Binary(cubin, symbol_of(form), log)


_remembered = functools.lru_cache(maxsize=512)(_build)


def build_entry(form: Form, arch: str, layout: Layout = DIRECT) -> Binary:
    # Remembering a form would keep its captured arrays alive, and hide an edited header.
    forget = form.code and (
        form.code.captured or any(p.kind == "cu" and not p.builtin for p in form.code.links)
    )
    return (_build if forget else _remembered)(form, arch, layout)
