"""Rewrites Numba's IR so that a generated entry decides what each thread sees.

Every function gains a hidden first argument: the thread's twelve index registers, followed by
the device arrays that the kernel took from globals and closures. Names that depend on the order
of compiles are replaced, so that equal kernels have equal text.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence

from numgraph._frontends.numba.frontend import BOUNDS_MARK, Lowered
from numgraph._kernel import toolkit
from numgraph._llvm.writer import Module, struct_type

REGISTERS = tuple(f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz")
THREAD = '%"ng.thread"'
#: Stands for the kernel's own prefix until its digest is known.
PREFIX = "ng_kernel_prefix"

SYMBOL = re.compile(r'@"([^"]+)"')
DEFINED = re.compile(r'^define [^@\n]*@"([^"]+)"', re.M)
BOUNDS_CHECK = re.compile(rf'(%"{re.escape(BOUNDS_MARK)}[.\d]*") = icmp uge (i\d+) ([^,\n]+), ([^,\n]+)')
_REGISTER = re.compile(r'call i32 @"llvm\.nvvm\.read\.ptx\.sreg\.(n?(?:tid|ctaid)\.[xyz])"\(\)')
_UNUSED = re.compile(
    r'^(; ModuleID.*|@"_ZN08NumbaEnv.*|declare i32 @"llvm.nvvm.read.ptx.sreg.n?(tid|ctaid).*)\n', re.M
)


def thread_type(captured: int) -> str:
    return struct_type(["i32"] * len(REGISTERS) + ["i8*"] * captured)


def add_argument(text: str, functions: Collection[str], argument: str) -> str:
    """Put `argument` first in each definition, declaration and call of `functions`."""

    def add(match: re.Match[str]) -> str:
        if match[1] not in functions:
            return match[0]
        return f'@"{match[1]}"({argument}{match[2] or ", "}'

    return re.sub(r'@"([^"]+)"\((\))?', add, text)


def without_bounds_checks(text: str) -> str:
    return BOUNDS_CHECK.sub(r"\1 = icmp ne i32 0, 0", text)


def _in_call_order(lowered: Lowered) -> list[str]:
    home = {name: module for module in lowered.modules for name in DEFINED.findall(module)}
    order = [home[lowered.symbol]]
    for module in order:
        for name in SYMBOL.findall(module):
            if name in home and home[name] not in order:
                order.append(home[name])
    return order


def _pass_captured(text: str, addresses: Sequence[int], thread: str) -> str:
    counter = itertools.count()
    for position, address in enumerate(addresses, len(REGISTERS)):
        constant = f"inttoptr (i64 {address} to i8*)"

        def replace(line: re.Match[str], constant: str = constant, position: int = position) -> str:
            name = f'%"ng.captured.{next(counter)}"'
            return f"  {name} = extractvalue {thread}, {position}\n{line[0].replace(constant, name)}"

        text = re.sub(rf"^.*{re.escape(constant)}.*$", replace, text, flags=re.M)
    return text


def _adapter(lowered: Lowered, body: str, thread: str, linkage: str) -> str:
    """Write the function that entries call: it takes every pointer as `i8*` and returns the status."""
    module = Module(toolkit.module_header())
    f = module.function(PREFIX, "i32", [thread, *erased(lowered.parameters)], linkage, "alwaysinline")
    args = [f.convert("bitcast", arg, type_) for arg, type_ in zip(f.args[1:], lowered.parameters)]
    f.ret(f.call("i32", body, f.args[0], f.variable("i8*"), *args))
    return str(module)


def erased(parameters: Sequence[str]) -> tuple[str, ...]:
    return tuple("i8*" if type_.endswith("*") else type_ for type_ in parameters)


def rewrite(lowered: Lowered, addresses: Sequence[int], *, inline: bool) -> list[str]:
    """Return the kernel's modules, the adapter first. `addresses` are those of captured arrays."""
    modules = _in_call_order(lowered)
    everything = "\n".join(modules)
    functions = {name: f"{PREFIX}_f{n}" for n, name in enumerate(dict.fromkeys(DEFINED.findall(everything)))}
    shared = dict.fromkeys(re.findall(r'@"(_cudapy_smem_[^"]*)"', everything))
    names = functions | {name: f"{PREFIX}_shared{n}" for n, name in enumerate(shared)}
    thread = f"{thread_type(len(addresses))} {THREAD}"

    def convert(text: str) -> str:
        # NVRTC marks its version as one that must match, and LTO refuses modules that disagree on that.
        text = _UNUSED.sub("", text).replace('i32 2, !"Debug Info Version"', 'i32 1, !"Debug Info Version"')
        text = _REGISTER.sub(lambda m: f"extractvalue {thread}, {REGISTERS.index(m[1])}", text)
        text = add_argument(_pass_captured(text, addresses, thread), functions, thread)
        return re.sub(r'"([^"\n]+)"', lambda m: f'"{names.get(m[1], m[1])}"', text)

    converted = [convert(module) for module in modules]
    body = functions[lowered.symbol]
    linkage = "linkonce_odr" if inline else ""
    if inline:
        head = rf'^define (i32 @"{body}"\(.*?\))( noinline)?'
        converted[0] = re.sub(head, rf"define {linkage} \1 alwaysinline", converted[0], flags=re.M)
    return [_adapter(lowered, body, thread_type(len(addresses)), linkage), *converted]
