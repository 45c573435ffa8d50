"""Reads NVVM IR with the host's LLVM, to prove things about it or to run it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from numgraph._frontends.numba.frontend import global_compiler_lock

#: llvmlite shares one LLVM context with Numba, so its users take Numba's lock.
lock = global_compiler_lock

_METADATA = re.compile(r"^(!|target |\s*call void @\"llvm\.dbg\.|declare void @\"llvm\.dbg\.).*\n?", re.M)
_ATTACHED = re.compile(r",? ?![a-z_.]+ !\d+")
_ZEROED_ARRAY = re.compile(r'store (\[\d{3,} x .*\]) zeroinitializer, \1\* (%"[^"]+")')
_MEMSET = '@"llvm.memset.p0.i64"'


def _zeroed(match: re.Match[str]) -> str:
    return f"call void {_MEMSET}(i8* {match[2]}, i8 0, i64 {size_of(match[1])}, i1 false)"


def portable(text: str) -> str:
    """Drop the target, the metadata and the address spaces, and make NVVM's intrinsics plain calls."""
    text = _ATTACHED.sub("", _METADATA.sub("", text))
    text = re.sub(r" addrspace\(\d\)", "", text).replace("addrspacecast", "bitcast")
    text = re.sub(r"^(define .*?)( noinline| optnone)+", r"\1", text, flags=re.M)
    # LLVM would spell out a store for each element of a large local array, which takes minutes.
    text, zeroed = _ZEROED_ARRAY.subn(_zeroed, text)
    if zeroed:
        text += f"\ndeclare void {_MEMSET}(i8*, i8, i64, i1)\n"
    return text.replace("llvm.nvvm.", "nvvm.")


@functools.cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


def machine() -> Any:
    features = llvm.get_host_cpu_features().flatten()
    return _target().create_target_machine(cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True)


def join(texts: Iterable[str], keep: str) -> Any:
    """Link modules into one in which all but `keep` is private and will be inlined."""
    whole = llvm.parse_assembly("")
    whole.triple = llvm.get_process_triple()
    whole.data_layout = str(machine().target_data)
    for text in texts:
        # LLVM's linker drops a linkonce function that nothing has called yet.
        part = llvm.parse_assembly(text.replace("define linkonce_odr", "define weak_odr"))
        part.triple, part.data_layout = whole.triple, whole.data_layout
        whole.link_in(part)
    for function in whole.functions:
        if not function.is_declaration and function.name != keep:
            function.linkage = "internal"
            function.add_function_attribute("alwaysinline")
    whole.verify()
    return whole


def run_passes(module: Any, *names: str) -> None:
    builder = llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options(speed_level=0))
    manager = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)


def optimize(module: Any) -> None:
    builder = llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)


def size_of(type_: str) -> int:
    """Return the bytes that a value of an LLVM type takes."""
    with lock:
        variable = llvm.parse_assembly(f"@v = external global {type_}").get_global_variable("v")
        return int(machine().target_data.get_abi_size(variable.global_value_type))
