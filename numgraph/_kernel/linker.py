"""NVVM and nvJitLink, behind the cache."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from cuda.bindings import nvjitlink

from numgraph import _checks as check
from numgraph._errors import CompileError
from numgraph._kernel import cache, toolkit
from numgraph._kernel.code import Code, Options
from numgraph._kernel.pieces import Piece, read_piece

#: The first nvJitLink whose incremental links can stay LTO-IR.
INCREMENTAL_VERSION = (13, 3)
_FLAGS = {"cubin": ["-Xptxas=-v", "-verbose"], "lines": ["-lineinfo"], "ptx": ["-ptx"], "ltoir": ["-r"]}


#: What a link makes. "lines" is a cubin with a line table.
Product = Literal["cubin", "lines", "ptx", "ltoir"]


class Deferred(NamedTuple):
    """NVVM modules that take time to write, and a text that stands for them in the cache."""

    key: str
    write: Callable[[], list[str]]


class Output(NamedTuple):
    data: bytes
    log: str


def version() -> tuple[int, int]:
    try:
        major, minor = nvjitlink.version()
    except Exception as error:
        raise CompileError(f"nvJitLink could not be loaded: {error}\n{toolkit.INSTALL}") from error
    return major, minor


def check_arch(arch: Any) -> str:
    if not re.fullmatch(r"sm_\d{2,3}[af]?", check.text(arch, "arch")):
        raise ValueError(f"arch must look like 'sm_90', not {arch!r}")
    return str(arch)


def _compiled(piece: Piece, arch: str, lto: bool) -> Piece:
    if piece.kind != "cu":
        return piece
    # Headers can change while the source does not, so only a front end's own sources are remembered.
    compile_cpp = _compile_builtin if piece.builtin else toolkit.compile_cpp
    data = compile_cpp(piece.data, piece.name, arch, lto=lto)
    return Piece("ltoir" if lto else "ptx", piece.name, data)


_compile_builtin = functools.lru_cache(maxsize=16)(toolkit.compile_cpp)


def _from_ir(name: str, modules: Sequence[str], arch: str, options: Options) -> list[Piece]:
    # NVVM takes debug information one module at a time.
    groups = [[module] for module in modules] if options.debug else [list(modules)]
    flags = {flag: getattr(options, flag) for flag in ("lto", "fastmath", "opt", "debug")}
    return [
        Piece("ltoir" if options.lto else "ptx", name, toolkit.compile_ir(g, arch, **flags)) for g in groups
    ]


def pieces_of(code: Code) -> list[Piece]:
    return [*code.links, *([read_piece(toolkit.device_runtime())] if code.cooperative else [])]


def link(
    name: str,
    modules: Sequence[str | Deferred],
    pieces: Sequence[Piece],
    arch: str,
    options: Options,
    output: Product = "cubin",
) -> Output:
    """Compile NVVM `modules`, and link them with `pieces`."""
    if output == "ltoir" and (version() < INCREMENTAL_VERSION or not hasattr(nvjitlink, "get_linked_ltoir")):
        raise CompileError(
            "an incremental link needs nvJitLink {}.{} or later and a cuda-bindings to match; "
            "this is nvJitLink {}.{}".format(*INCREMENTAL_VERSION, *version())
        )
    settings = repr((arch, options, output, version(), toolkit.identity()))
    inputs = [_compiled(piece, arch, options.lto) for piece in pieces]

    def build() -> bytes:
        texts = [text for each in modules for text in ([each] if isinstance(each, str) else each.write())]
        everything = (_from_ir(name, texts, arch, options) if texts else []) + inputs
        if output == "ptx":
            # nvJitLink writes PTX only from LTO-IR. Other inputs take no part in LTO.
            given = [piece.data.rstrip(b"\0") for piece in everything if piece.kind == "ptx"]
            optimized = [piece for piece in everything if piece.kind == "ltoir"]
            made = _run_linker(name, optimized, arch, options, output).data if optimized else b""
            return b"\0" + b"\n".join([made.rstrip(b"\0"), *given])
        result = _run_linker(name, everything, arch, options, output)
        return result.log.encode() + b"\0" + result.data

    keys = (each if isinstance(each, str) else each.key for each in modules)
    key = cache.key_of(settings, *keys, *(part for piece in inputs for part in (piece.kind, piece.data)))
    log, _, data = cache.fetch(key, build).partition(b"\0")
    return Output(data, log.decode())


@functools.cache
def _knows(flag: str) -> bool:
    try:
        nvjitlink.destroy(nvjitlink.create(2, ["-arch=sm_80", flag]))
    except nvjitlink.nvJitLinkError:
        return False
    return True


def _run_linker(name: str, pieces: Sequence[Piece], arch: str, options: Options, output: str) -> Output:
    # nvJitLink's own cache would leave out the resource report, and mishandles incremental links.
    flags = [f"-arch={arch}", *["-no-cache"] * _knows("-no-cache")]
    if any(piece.kind == "ltoir" for piece in pieces):
        flags.append("-lto")
    if options.max_registers:
        flags.append(f"-maxrregcount={options.max_registers}")
    flags += _FLAGS[output]
    try:
        handle = nvjitlink.create(len(flags), flags)
    except nvjitlink.nvJitLinkError as error:
        raise CompileError(f"nvJitLink refused the options {' '.join(flags)}: {error}") from error
    try:
        for piece in pieces:
            data = piece.data.rstrip(b"\0") + b"\0" if piece.kind == "ptx" else piece.data
            nvjitlink.add_data(
                handle, getattr(nvjitlink.InputType, piece.kind.upper()), data, len(data), piece.name
            )
        nvjitlink.complete(handle)
        return Output(_read(handle, "linked_" + output.replace("lines", "cubin")), _log(handle, "info"))
    except nvjitlink.nvJitLinkError as error:
        log = re.sub(r"\b_Z\w+", lambda match: _demangled(match[0]), _log(handle, "error"))
        log = re.sub(r"\bng_[0-9a-f]{24}\w*", lambda _: name, log)
        raise CompileError(f"nvJitLink could not link {name!r} for {arch} ({error}):\n{log}") from None
    finally:
        nvjitlink.destroy(handle)


def _read(handle: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(handle))
    if buffer:
        getattr(nvjitlink, f"get_{what}")(handle, buffer)
    return bytes(buffer)


def _log(handle: int, kind: str) -> str:
    return _read(handle, f"{kind}_log").replace(b"\0", b"").decode(errors="replace").strip()


def _demangled(symbol: str) -> str:
    library = ctypes.util.find_library("stdc++") if os.name == "posix" else None
    if library is None:
        return symbol
    demangle = ctypes.CDLL(library)["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(symbol.encode(), None, None, None)
    if not address:
        return symbol
    readable = ctypes.string_at(address).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return readable
