"""NVVM and NVRTC, as Numba finds and configures them."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

import numba.cuda
import numba_cuda  # type: ignore[import-untyped]
from cuda.bindings import nvrtc as nvrtc_api
from cuda.bindings import nvvm as nvvm_api
from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib
from numba.cuda.core import config
from numba.cuda.cuda_paths import get_cuda_paths
from numba.cuda.cudadrv import libs, linkable_code, nvrtc, nvvm
from numba.cuda.memory_management.nrt import NRT_LIBRARY as RUNTIME_SOURCE

from numgraph._errors import CompileError

INSTALL = "Install the CUDA compilers with numgraph's cu13 or cu12 extra: pip install '.[cu13]' in the clone."
_NUMBA = os.path.dirname(numba.cuda.__file__)
RESHAPE_SOURCE = os.path.join(_NUMBA, "reshape_funcs.cu")

_KINDS = {
    linkable_code.CUSource: "cu",
    linkable_code.PTXSource: "ptx",
    linkable_code.LTOIR: "ltoir",
    linkable_code.Cubin: "cubin",
    linkable_code.Fatbin: "fatbin",
    linkable_code.Object: "object",
    linkable_code.Archive: "library",
}


@functools.cache
def module_header() -> str:
    """Return the lines that begin an NVVM module. They use metadata node 0."""
    try:
        compiler = nvvm.NVVM()
        version = ", ".join(f"i32 {number}" for number in compiler.get_ir_version())
    except Exception as error:
        raise CompileError(f"libNVVM could not be loaded: {error}\n{INSTALL}") from error
    return (
        f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{compiler.data_layout}"\n'
        f"!nvvmir.version = !{{!0}}\n!0 = !{{{version}}}\n"
    )


@functools.cache
def versions() -> dict[str, str]:
    """Return what identifies each compiler. libNVVM's own version number rarely changes."""
    module_header()
    library = load_nvidia_dynamic_lib("nvvm").abs_path
    return {
        "numba-cuda": numba_cuda.__version__,
        "nvvm": f"{nvvm_api.version()} {os.path.getsize(library) if library else ''}",
        "nvrtc": ".".join(map(str, nvrtc_api.nvrtcVersion()[1:])),
    }


def _capability(arch: str) -> tuple[int, int, str]:
    match = re.fullmatch(r"sm_(\d+)(\d)([af]?)", arch)
    assert match is not None
    return int(match[1]), int(match[2]), match[3]


def compile_ir(modules: list[str], arch: str, *, lto: bool, **options: Any) -> bytes:
    """Compile NVVM IR to LTO-IR or to PTX."""
    if lto:
        options["gen-lto"] = None
    try:
        return bytes(nvvm.compile_ir(modules, arch=nvrtc.get_arch_option(*_capability(arch)), **options))
    except Exception as error:
        raise CompileError(f"NVVM failed for {arch}: {error}") from error


def extra_include_paths() -> list[str]:
    """Return the folders of the user's own headers."""
    return [path for path in (config.CUDA_NVRTC_EXTRA_SEARCH_PATHS or "").split(":") if path]


def _include_paths() -> list[str]:
    """Return the folders in which Numba would look for headers."""
    own = os.path.join(_NUMBA, "include", str(nvrtc_api.nvrtcVersion()[1]))
    found = [get_cuda_paths()["include_dir"].info, find_nvidia_header_directory("cccl")]
    return [own, *filter(None, found), os.path.join(_NUMBA, "memory_management"), *extra_include_paths()]


def compile_cpp(source: bytes, name: str, arch: str, *, lto: bool) -> bytes:
    """Compile CUDA C++ to LTO-IR or to PTX. Numba's own wrapper would ask for a driver."""
    flags = [f"-arch={arch}", "-rdc=true", *["-dlto"] * lto, *(f"-I{path}" for path in _include_paths())]
    _, program = nvrtc_api.nvrtcCreateProgram(source, name.encode(), 0, [], [])

    def read(what: str) -> bytes:
        buffer = bytes(bytearray(getattr(nvrtc_api, f"nvrtcGet{what}Size")(program)[1] + 1))
        getattr(nvrtc_api, f"nvrtcGet{what}")(program, buffer)
        return buffer[:-1]

    try:
        if nvrtc_api.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC could not compile {name!r} for {arch}:\n{log}")
        return read("LTOIR" if lto else "PTX")
    finally:
        nvrtc_api.nvrtcDestroyProgram(program)


def device_runtime() -> str:
    """Return the path of the archive that grid synchronization needs."""
    return str(libs.get_cudalib("cudadevrt", static=True))


def read_linkable(value: Any) -> tuple[str, str, str | bytes, bool] | None:
    """Read a `cuda.CUSource` or its kin as (kind, name, data, whether it is Numba's own)."""
    kind = next((kind for cls, kind in _KINDS.items() if isinstance(value, cls)), None)
    if kind is None:
        return None
    callbacks = [f for f in (value.setup_callback, value.teardown_callback) if f is not None]
    own = bool(callbacks) and all(f.__module__.startswith("numba.") for f in callbacks)
    if callbacks and not own:
        raise TypeError(f"{value.name} has a setup or teardown callback, which numgraph cannot call")
    return kind, value.name, value.data, own or value is RUNTIME_SOURCE
