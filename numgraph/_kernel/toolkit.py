"""NVVM and NVRTC."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvrtc, nvvm

from numgraph._errors import CompileError
from numgraph._kernel import cache
from numgraph._llvm import passes
from numgraph._llvm.syntax import Unsupported
from numgraph._llvm.writer import Function

INSTALL = "Install the CUDA compilers with numgraph's cu13 or cu12 extra: pip install '.[cu13]' in the clone."
#: Each front end adds a function that returns the folders of its own headers, and one for its users' headers.
own_headers: list[Callable[[], list[str]]] = []
users_headers: list[Callable[[], list[str]]] = []


@functools.cache
def module_header() -> str:
    """Return the lines that begin an NVVM module. They use metadata node 0."""
    try:
        version = ", ".join(f"i32 {number}" for number in nvvm.ir_version())
    except Exception as error:
        raise CompileError(f"libNVVM could not be loaded: {error}\n{INSTALL}") from error
    return (
        f'target triple = "{passes.TRIPLE}"\ntarget datalayout = "{passes.DATA_LAYOUT}"\n'
        f"!nvvmir.version = !{{!0}}\n!0 = !{{{version}}}\n"
    )


def kernel_metadata(f: Function, **properties: int) -> str:
    """Return the lines that make `f` a kernel, with these NVVM properties. They use nodes 1 to 4."""
    pointer = f'void ({", ".join(arg.type for arg in f.args)})* @"{f.name}"'
    notes = {"kernel": 1, **properties}
    lines = [f'!{n} = !{{{pointer}, !"{name}", i32 {notes[name]}}}' for n, name in enumerate(notes, 1)]
    lines.append(f"!nvvm.annotations = !{{{', '.join(f'!{n + 1}' for n in range(len(notes)))}}}")
    used = f"[1 x i8*] [i8* bitcast ({pointer} to i8*)]"
    return "\n".join([*lines, f'@llvm.used = appending global {used}, section "llvm.metadata"\n'])


@functools.cache
def versions() -> dict[str, str]:
    """Return what identifies NVIDIA's compilers. libNVVM's own version number rarely changes."""
    module_header()
    library = pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path
    return {
        "numba-cuda": importlib.metadata.version("numba-cuda"),
        "nvvm": f"{nvvm.version()} {os.path.getsize(library) if library else ''}",
        "nvrtc": ".".join(map(str, nvrtc.nvrtcVersion()[1:])),
    }


@functools.cache
def identity() -> str:
    """Return a digest of every compiler, numgraph's own included. It is part of each key of the cache."""
    home = Path(__file__).parents[1]
    sources = (path for name in ("_llvm", "_kernel", "_frontends") for path in (home / name).rglob("*.py"))
    return cache.key_of(repr((versions(), passes.VERSION)), *map(Path.read_bytes, sorted(sources)))


def _virtual(arch: str) -> str:
    """Name the newest virtual architecture, of those that the toolkit knows, whose code `arch` can run."""
    number = int(re.sub(r"\D", "", arch))
    known = nvrtc.nvrtcGetSupportedArchs()[1]
    older = [each for each in known if each < number]
    return arch.replace("sm", "compute") if number in known or not older else f"compute_{max(older)}"


@contextmanager
def _program(modules: Sequence[str]) -> Iterator[int]:
    program = nvvm.create_program()
    try:
        for data in map(str.encode, modules):
            nvvm.add_module_to_program(program, data, len(data), "")
        yield program
    except nvvm.nvvmError as error:
        log = bytearray(nvvm.get_program_log_size(program))
        nvvm.get_program_log(program, log)
        raise CompileError(f"{error}\n{log.decode(errors='replace').rstrip(chr(0))}") from None
    finally:
        nvvm.destroy_program(program)


def verify(module: str) -> None:
    """Raise `Unsupported` if NVVM does not take a module."""
    try:
        with _program([module]) as program:
            nvvm.verify_program(program, 1, [f"-arch={_virtual('sm_90')}"])
    except CompileError as error:
        raise Unsupported(f"IR that is not valid there ({str(error).strip().splitlines()[-1]})") from error


@functools.cache
def _libdevice() -> bytes:
    return Path(pathfinder.find_bitcode_lib("device")).read_bytes()


@functools.cache
def _knows(*flags: str) -> bool:
    try:
        with _program([module_header()]) as program:
            nvvm.compile_program(program, len(flags), flags)
    except CompileError:
        return False
    return True


def compile_ir(
    modules: Sequence[str], arch: str, *, lto: bool, fastmath: bool, opt: bool, debug: bool
) -> bytes:
    """Compile NVVM IR to LTO-IR or to PTX, with the flags that Numba would use."""
    flags = [f"-arch={_virtual(arch)}", f"-opt={3 * opt}", *["-gen-lto"] * lto]
    flags += ["-ftz=1", "-fma=1", "-prec-div=0", "-prec-sqrt=0"] * fastmath
    if debug:
        flags += ["-g", *["-numba-debug"] * _knows(*flags, "-g", "-numba-debug")]
    try:
        with _program(modules) as program:
            nvvm.verify_program(program, len(flags), flags)
            nvvm.lazy_add_module_to_program(program, _libdevice(), len(_libdevice()), "")
            nvvm.compile_program(program, len(flags), flags)
            result = bytearray(nvvm.get_compiled_result_size(program))
            nvvm.get_compiled_result(program, result)
    except CompileError as error:
        raise CompileError(f"NVVM failed for {arch}: {error}") from None
    return bytes(result)


def compile_cpp(source: bytes, name: str, arch: str, *, lto: bool) -> bytes:
    """Compile CUDA C++ to LTO-IR or to PTX."""
    folders = [folder for find in own_headers + users_headers for folder in find()]
    flags = [f"-arch={arch}", "-rdc=true", *["-dlto"] * lto, *(f"-I{folder}" for folder in folders)]
    _, program = nvrtc.nvrtcCreateProgram(source, name.encode(), 0, [], [])

    def read(what: str) -> bytes:
        buffer = bytes(bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1] + 1))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer[:-1]

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC could not compile {name!r} for {arch}:\n{log}")
        return read("LTOIR" if lto else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def device_runtime() -> str:
    """Return the path of the archive that grid synchronization needs."""
    return str(pathfinder.find_static_lib("cudadevrt"))
