"""What a real thread of a stub does, on either device, and the `__global__` function and cubin for a GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numgraph._errors import CompileError
from numgraph._kernel import linker, lowering, threads, toolkit
from numgraph._kernel.code import Code, Options, RegionCode
from numgraph._kernel.instructions import write_stub
from numgraph._kernel.normal import thread_type
from numgraph._kernel.pin import pinned
from numgraph._kernel.stub import Stub, stored_type
from numgraph._kernel.variant import Rewritten
from numgraph._llvm import model
from numgraph._llvm.typed import print_typed
from numgraph._llvm.writer import Function, Module, Value, i32, i64

#: `void (thread, operands...)`, for a real thread. A device supplies the loop or the launch around it.
ENTRY = "ng_entry"
_BOUND_NAMES = ("maxntidx", "minctasm", "cluster_max_blocks")
#: No kernel can use so many registers that a block of this size would not launch.
_ALWAYS_FITS = 256


class Binary(NamedTuple):
    cubin: bytes
    symbol: str
    log: str

    @property
    def registers(self) -> int:
        return int(re.findall(r"[Uu]sed (\d+) registers", self.log.partition(f"'{self.symbol}'")[2])[0])


def run_control(
    f: Function,
    stub: Stub,
    real: threads.Thread,
    operands: Sequence[Value],
    assign: Callable[[int, Value], object],
) -> None:
    """Run a control step for every point, in one block. A predicate holds if it does for any point."""
    rank, bits = real["tid.x"], f.variable("i32", i32(0))
    with f.count(operands[0], rank, real["ntid.x"]) as point:
        nobody = Value(thread_type(0), "zeroinitializer")
        found = f.call("i32", write_stub(f.module, stub), nobody, f.convert("zext", point, "i64"), *operands)
        f.store(f.op("or", f.load("i32", bits), found), bits)
    for n in range(stub.predicates):
        holds = f.op("and", f.op("lshr", f.load("i32", bits), n), 1)
        if stub.batched:
            holds = f.call("i32", "llvm.nvvm.barrier0.or", holds)
        with f.when(f.op("icmp eq", rank, 0)):
            assign(n, holds)


def write_entry(module: Module, stub: Stub) -> Function:
    f = module.helper(ENTRY, "void", [thread_type(0), *map(stored_type, stub.operands)])
    thread, point, operands = threads.unpack(f, f.args[0]), i64(0), f.args[1:]
    if stub.code is None:
        set_handle = functools.partial(f.call, "void", "cudaGraphSetConditional")
        run_control(f, stub, thread, operands, lambda n, holds: set_handle(operands[1 + n], holds))
    else:
        if stub.batched:
            point, thread = threads.unstacked(f, thread, i32(stub.grid[2]) if stub.grid else operands[0])
        if stub.grid and stub.block:
            # A region states the range of the block index itself. Saying it twice makes NVVM lose track.
            thread = threads.with_dimensions(
                f, thread, stub.grid, stub.block, not isinstance(stub.code, RegionCode)
            )
        f.call("i32", write_stub(module, stub), threads.pack(f, thread), point, *operands)
    f.ret()
    return f


def lowered(code: Code, stub: Stub, arch: str) -> model.Module:
    """Return the normal form of one of a stub's kernels, as that stub runs it."""
    if not (code.normal.text or isinstance(code, Rewritten)):
        raise CompileError(f"{code} {code.facts.tie}, so it can run only on a GPU and with checks=False")
    if isinstance(code, Rewritten):
        module = code.module()
    else:
        module = model.read(pinned(code, arch) if stub.grid else code.normal.text)
    lowering.lower_checks(module, stub.checked)
    return module


def symbol_of(stub: Stub) -> str:
    """Name the `__global__` function after its kernel, so that a profiler shows the user's name."""
    return "numgraph_" + (re.sub(r"[^A-Za-z0-9_]", "_", stub.code.name) if stub.code else "control")


def _global_module(stub: Stub) -> str:
    module = Module(toolkit.module_header())
    write_entry(module, stub)
    f = module.function(symbol_of(stub), "void", map(stored_type, stub.operands))
    f.noalias = isinstance(stub.code, RegionCode) and stub.code.disjoint
    f.call("void", ENTRY, threads.pack(f, threads.hardware(f)), *f.args)
    f.ret()
    options = stub.code.options if stub.code else Options()
    bounds = dict(zip(_BOUND_NAMES, options.launch_bounds))
    count = stub.block[0] * stub.block[1] * stub.block[2] if stub.block else 0
    if count > _ALWAYS_FITS and not bounds and not options.max_registers:
        bounds["maxntidx"] = count
    return str(module) + toolkit.kernel_metadata(f, **bounds)


def _kernel_modules(code: Code, stub: Stub, arch: str) -> list[str]:
    if stub.grid is None and not stub.checked:
        return list(code.original)
    texts = list(code.original) if isinstance(code, RegionCode) else []
    for kernel in {kernel.symbol: kernel for kernel in code.kernels}.values():
        module = lowered(kernel, stub, arch)
        function = module.functions[kernel.symbol]
        function.linkage, function.attributes = (
            ("", "") if code.options.debug else ("linkonce_odr", "alwaysinline")
        )
        try:
            texts.append(toolkit.module_header() + print_typed(module))
        except model.Unsupported:
            raise CompileError(
                f"{kernel} {kernel.unpinnable}, so it can run only with checks=False"
            ) from None
    return [*texts, toolkit.module_header() + lowering.operations(foldable=stub.grid is not None)]


def link_entry(stub: Stub, arch: str, output: linker.Product) -> linker.Output:
    code = stub.code
    if code is None:
        return linker.link("control step", [_global_module(stub)], [], arch, Options(), output)
    key = repr((code.symbol, stub.grid is None, stub.checked))
    modules: list[str | linker.Deferred] = [
        _global_module(stub),
        linker.Deferred(key, lambda: _kernel_modules(code, stub, arch)),
    ]
    return linker.link(code.name, modules, linker.pieces_of(code), arch, code.options, output)


def _build(stub: Stub, arch: str) -> Binary:
    cubin, log = link_entry(stub, arch, "cubin")
    return Binary(cubin, symbol_of(stub), log)


_remembered = functools.lru_cache(maxsize=512)(_build)


def build_entry(stub: Stub, arch: str) -> Binary:
    # Remembering a stub would keep its captured arrays alive, and hide an edited header.
    kernels = stub.code.kernels if stub.code else ()
    forget = any(
        code.captured or any(p.kind == "cu" and not p.builtin for p in code.links) for code in kernels
    )
    return (_build if forget else _remembered)(stub, arch)
