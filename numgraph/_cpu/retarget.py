"""Rewrites a kernel's NVVM IR for the host.

Every function gains one more hidden argument, `HOST`: the block's shared memory, the thread's
mailbox, the size of dynamic shared memory and the thread's lane. Whatever the IR only declares
is defined by `intrinsics`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from numgraph._cpu import intrinsics
from numgraph._cpu.mailbox import HOST
from numgraph._errors import CompileError
from numgraph._kernel.code import SHARED_ARRAY, Code
from numgraph._kernel.rewrite import BOUNDS_CHECK, DEFINED, add_argument
from numgraph._llvm import hostir
from numgraph._llvm.writer import Module

_HOST_ARGUMENT = f'{HOST} %"ng.host"'
_DECLARATION = re.compile(r'^declare (.+?) @"([^"]+)"\((.*)\).*\n?', re.M)
_ASSEMBLY = re.compile(r'call (\S+) asm[^"]*"([^"]*)", "[^"]*"\s*\(([^()]*)\)')
_SATURATED = re.compile(r"= (fpto[su]i) (float|double) (\S+) to (i32|i64)\b")
_SHIFT = re.compile(r'= (shl|lshr|ashr) (i32|i64) ([^,\s]+), (%"[^"]+")')
_FUNCTION = re.compile(r"^(define .*\s*\{\n.*:\n)((?:.*\n)*?\})", re.M)
_ALLOCA = re.compile(r"^ +%\S+ = alloca (?!.*, i\d+ %).*\n", re.M)
_LOCAL_ARRAY = re.compile(r"= alloca (\[\d{3,} x .*\])")
#: CUDA's limit on a thread's local memory. Far more would overflow the host's stack.
_MOST_LOCAL = 512 * 1024


class Retargeted(NamedTuple):
    modules: list[str]
    #: Bytes of static shared memory. Dynamic shared memory follows it.
    shared: int
    #: "", or the widest group whose threads wait for one another: "block" or "grid".
    waits: str


def _place_shared(text: str, offsets: dict[str, int]) -> str:
    def address(match: re.Match[str]) -> str:
        base = f'{match[1][:-1]}.base"'
        moved = f"getelementptr i8, i8* {base}, i64 {offsets[match[2]]}"
        return f"{base} = extractvalue {_HOST_ARGUMENT}, 0\n  {match[1]} = {moved}"

    return re.sub(
        r'(%"[^"]+") = addrspacecast .* addrspace\(3\)\* @"([^"]+)" to i8\*',
        address,
        SHARED_ARRAY.sub("", text),
    )


def _shared_offsets(text: str) -> tuple[dict[str, int], int]:
    offsets, size = {}, 0
    arrays = list(SHARED_ARRAY.finditer(text))
    for name, dynamic, type_, alignment in (match.groups() for match in arrays):
        if not dynamic:
            offsets[name] = size = size + -size % int(alignment)
            size += hostir.size_of(type_)
    size += -size % 128
    return {match[1]: size for match in arrays} | offsets, size


def _local_bytes(texts: Sequence[str]) -> int:
    """Return the size of the local arrays of the function that has the most."""
    functions = (function for text in texts for function in text.split("\ndefine "))
    sizes = (sum(map(hostir.size_of, _LOCAL_ARRAY.findall(function))) for function in functions)
    return max(sizes, default=0)


def _hoist_allocas(function: re.Match[str]) -> str:
    """Move a function's variables to its start.

    Around any other, inlining saves and restores the stack pointer, which is stale once a thread has waited.
    """
    head, body = function.groups()
    return head + "".join(_ALLOCA.findall(body)) + _ALLOCA.sub("", body)


def _types_of(arguments: str) -> list[str]:
    return [argument.split()[0] for argument in arguments.split(",") if argument.strip()]


def retarget(texts: Sequence[str], code: Code | None) -> Retargeted:
    runtime = intrinsics.Runtime(Module(), code)
    offsets, shared = _shared_offsets("\n".join(texts))
    sites = itertools.count()
    if (local := _local_bytes(texts)) > _MOST_LOCAL:
        raise CompileError(
            f"{code} has {local:,} bytes of local arrays, and CUDA allows a thread {_MOST_LOCAL:,}; "
            "pass a work array as an argument"
        )

    def refuse(what: str) -> CompileError:
        return CompileError(f"the CPU device cannot run {code}: it uses {what}. Run it on a GPU.")

    def convert(text: str) -> str:
        added: set[str] = set()

        def called(returns: str, name: str, arguments: str) -> str:
            added.add(f'declare {returns} @"{name}"({", ".join(_types_of(arguments))})\n')
            return f'call {returns} @"{name}"({arguments})'

        def assembly(match: re.Match[str]) -> str:
            name = intrinsics.name_of_assembly(match[2])
            if name is None:
                raise refuse(f"inline PTX ({match[2]!r})")
            return called(match[1], name, f"i64 {next(sites)}" if "activemask" in name else match[3])

        def saturated(match: re.Match[str]) -> str:
            # A GPU clamps a float that an integer cannot hold, where LLVM leaves the result undefined.
            suffix = f"{match[4]}.{'f32' if match[2] == 'float' else 'f64'}"
            return "= " + called(match[4], f"llvm.{match[1]}.sat.{suffix}", f"{match[2]} {match[3]}")

        text = _FUNCTION.sub(_hoist_allocas, hostir.portable(_place_shared(text, offsets)))
        text = _SATURATED.sub(saturated, _ASSEMBLY.sub(assembly, text))
        text = _SHIFT.sub(
            lambda m: "= " + called(m[2], f"ng.{m[1]}.{m[2]}", f"{m[2]} {m[3]}, {m[2]} {m[4]}"), text
        )
        if match := re.search(r'\basm [^"]*"([^"]*)"', text):
            raise refuse(f"inline PTX ({match[1]!r})")
        text = BOUNDS_CHECK.sub(
            lambda m: f"{m[1]} = " + called("i1", f"ng.check.{m[2]}", f"{m[2]} {m[3]}, {m[2]} {m[4]}"), text
        )
        return text + "\n" + "".join(sorted(added))

    converted = [convert(text) for text in texts]
    functions = {name for text in converted for name in DEFINED.findall(text)}
    for text in converted:
        for returns, name, arguments in _DECLARATION.findall(text):
            if name not in functions and not name.startswith("llvm."):
                if not runtime.define(name, returns, _types_of(arguments)):
                    if name.startswith("NRT_"):
                        raise refuse("Numba's runtime to allocate arrays")
                    own = name.startswith(("__nv_", "nvvm.")) or name.endswith("_nbst")
                    raise refuse(
                        f"{name}, which has no host version" if own else f"{name!r} from linked device code"
                    )
                functions.add(name)
    modules = [add_argument(text, functions, _HOST_ARGUMENT) for text in converted]
    return Retargeted([*modules, str(runtime.module)], shared, runtime.waits)
