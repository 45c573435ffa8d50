"""LLVM itself: it parses, links, verifies and transforms. Each job has a context of its own, so no lock."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from numgraph._llvm import model
from numgraph._llvm.syntax import NAME, closing, members
from numgraph._llvm.writer import Value, i64

TRIPLE = "nvptx64-nvidia-cuda"
DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
VERSION = llvm.llvm_version_info
#: LLVM would upgrade NVVM's intrinsics to forms that NVVM does not take, so here they go without "llvm.".
_INTRINSIC = re.compile(r'(@"?)llvm\.nvvm\.')
#: The first line of a definition, in two parts, and what LLVM prints between its parameters and attributes.
_INTERNAL = re.compile(rf"^(define internal [^@\n]*@{NAME})(.*)", re.M)
_BEFORE_ATTRIBUTES = re.compile(r"(?: (?:local_)?unnamed_addr| addrspace\(\d+\))*")


@functools.cache
def _gpu() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(cpu="sm_75")


@functools.cache
def _host_target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


def _host() -> Any:
    features = llvm.get_host_cpu_features().flatten()
    return _host_target().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=2, jit=True
    )


#: The C functions of this process that host code may call, apart from the C library's.
host_functions: set[str] = set()


def add_host_function(name: str, address: int) -> None:
    llvm.add_symbol(name, address)
    host_functions.add(name)


def _parsed(text: str, context: Any) -> Any:
    module = llvm.parse_assembly(text, context)
    # If both became garbage in one cycle, as in a traceback, the context could be freed before the module.
    weakref.finalize(module, id, context)
    return module


def _always_inlined(definition: re.Match[str]) -> str:
    head, rest = definition.groups()
    before = _BEFORE_ATTRIBUTES.match(rest, closing(rest, 0))
    assert before is not None
    return f"{head}{rest[: before.end()]} alwaysinline{rest[before.end() :]}"


class Native(NamedTuple):
    address: int
    #: Keeps the code alive.
    engine: Any


class Unit:
    """Modules that LLVM has linked into one and verified: every edit of a model is checked in this way."""

    def __init__(self, *parts: object, host: bool = False) -> None:
        self._machine, context = _host() if host else _gpu(), llvm.create_context()
        self._module = whole = _parsed("", context)
        whole.triple = llvm.get_process_triple() if host else TRIPLE
        whole.data_layout = str(self._machine.target_data) if host else DATA_LAYOUT
        for text in map(str, parts):
            # LLVM's linker drops a linkonce function that nothing has called yet.
            text = _INTRINSIC.sub(r"\1nvvm.", text).replace("define linkonce_odr", "define weak_odr")
            # The parser takes from the layout each alignment that is left out.
            layout = f'target datalayout = "{DATA_LAYOUT}"\n' * ("target datalayout" not in text[:200])
            part = _parsed(layout + text, context)
            part.triple, part.data_layout = whole.triple, whole.data_layout
            whole.link_in(part)
        whole.verify()
        self._combined = False

    def run(self, passes: Iterable[str]) -> Unit:
        for threads, names in itertools.groupby(passes, lambda name: name == "jump_threading"):
            # For a GPU, LLVM threads no jump. With no room to copy code, it threads only the plainest.
            machine = _host_target().create_target_machine() if threads else self._machine
            builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
            manager = llvm.create_new_module_pass_manager()
            for name in names:
                self._combined |= name == "instruction_combine"
                getattr(manager, f"add_{name}_pass")(*[0] * threads)
            manager.run(self._module, builder)
        return self

    def inline_into(self, name: str) -> Unit:
        """Leave only this function, and those that call themselves."""
        for function in self._module.functions:
            if not function.is_declaration and function.name != name:
                function.linkage = "internal"
        # In text, since llvmlite's `add_function_attribute` marks the result in some of its releases.
        text = _INTERNAL.sub(_always_inlined, str(self._module))
        self._module = _parsed(text, llvm.create_context())
        return self.run(["always_inliner", "global_dead_code_eliminate"])

    def model(self) -> model.Module:
        """Once instructions have been combined, addresses come in steps of one index."""
        self.run(["instruction_namer"])
        module = model.read(str(self._module))
        for function in module.defined if self._combined else ():
            _split_addresses(function)
        return module

    def jit(self, name: str) -> Native:
        """Optimize for the host, and compile."""
        builder = llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(speed_level=2))
        builder.getModulePassManager().run(self._module, builder)
        engine = llvm.create_mcjit_compiler(self._module, _host())
        engine.finalize_object()
        return Native(engine.get_function_address(name), engine)


def _measured(type_: str, measure: Callable[[Any, Any], int]) -> int:
    """Hand `measure` the GPU's data layout and LLVM's form of a type, which lives as long as its module."""
    module = _parsed(f"@v = external global {type_}", llvm.create_context())
    variable = module.get_global_variable("v")
    return int(measure(llvm.create_target_data(DATA_LAYOUT), variable.global_value_type))


@functools.lru_cache(maxsize=1024)
def size_of(type_: str) -> int:
    """Return the bytes that a value of an LLVM type takes."""
    return _measured(type_, lambda layout, parsed: layout.get_abi_size(parsed))


@functools.lru_cache(maxsize=1024)
def _offset_of(struct: str, position: int) -> int:
    return _measured(struct, lambda layout, parsed: layout.get_element_offset(parsed, position))


def _steps(address: model.Instruction) -> Iterator[tuple[str, Value]]:
    """Yield a type and a count of it for each index of a `getelementptr`."""
    type_, (first, *rest) = address.target, address.operands[1:]
    yield type_, first
    for index in rest:
        if type_[0] == "[":
            type_ = members(type_)[0]
            yield type_, index
        else:
            yield "i8", i64(_offset_of(type_, int(index.name)))
            type_ = members(type_)[int(index.name)]


def _split_addresses(function: model.Function) -> None:
    """LLVM 22 leaves one index in each step of an address, which analyses rely on. Older ones merge steps."""
    taken = function.definitions()
    names = (name for n in itertools.count() if (name := f"%ng.step.{n}") not in taken)

    def split(old: model.Instruction) -> list[model.Instruction] | None:
        if old.opcode != "getelementptr" or len(old.operands) <= 2 or re.search(r"%|<\d", old.target):
            return None
        pointer, made = old.operands[0], []
        for type_, count in [step for step in _steps(old) if step[1].name != "0"] or [("i8", i64(0))]:
            made.append(
                model.Instruction(next(names), old.opcode, old.type, [pointer, count], old.flags, type_)
            )
            pointer = made[-1].value
        made[-1].name = old.name
        return made

    function.rewrite(split)
