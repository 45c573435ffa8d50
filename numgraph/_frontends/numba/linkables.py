"""Device code that Numba wraps or brings along, and the headers that it needs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numba.cuda
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory
from numba.cuda.core import config
from numba.cuda.cuda_paths import get_cuda_paths
from numba.cuda.cudadrv import linkable_code
from numba.cuda.memory_management.nrt import NRT_LIBRARY as RUNTIME_SOURCE

from numgraph._kernel import toolkit
from numgraph._kernel.kernel import read_inputs
from numgraph._kernel.pieces import Piece

_HOME = Path(numba.cuda.__file__).parent
RESHAPE_SOURCE = _HOME / "reshape_funcs.cu"
_KINDS = {
    linkable_code.CUSource: "cu",
    linkable_code.PTXSource: "ptx",
    linkable_code.LTOIR: "ltoir",
    linkable_code.Cubin: "cubin",
    linkable_code.Fatbin: "fatbin",
    linkable_code.Object: "object",
    linkable_code.Archive: "library",
}


def _own_headers() -> list[str]:
    found = [get_cuda_paths()["include_dir"].info, find_nvidia_header_directory("cccl")]
    own = _HOME / "include" / str(nvrtc.nvrtcVersion()[1])
    return [str(own), *filter(None, found), str(_HOME / "memory_management")]


toolkit.own_headers.append(_own_headers)
toolkit.users_headers.append(lambda: [*filter(None, (config.CUDA_NVRTC_EXTRA_SEARCH_PATHS or "").split(":"))])


def read_linkable(value: Any) -> Piece | None:
    if value is RESHAPE_SOURCE:
        return Piece("cu", str(value), value.read_bytes(), builtin=True)
    kind = next((kind for cls, kind in _KINDS.items() if isinstance(value, cls)), None)
    if kind is None:
        return None
    callbacks = [f for f in (value.setup_callback, value.teardown_callback) if f is not None]
    own = bool(callbacks) and all(f.__module__.startswith("numba.") for f in callbacks)
    if callbacks and not own:
        raise TypeError(f"{value.name} has a setup or teardown callback, which numgraph cannot call")
    data = value.data.encode() if isinstance(value.data, str) else bytes(value.data)
    return Piece(kind, value.name, data, own or value is RUNTIME_SOURCE)


def read_links(values: Iterable[Any]) -> tuple[Piece, ...]:
    return tuple(sorted(set(read_inputs(read_linkable(value) or value for value in values))))
