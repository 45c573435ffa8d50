"""The block that Numba's `forall` takes."""

from __future__ import annotations

from typing import Any

from numba import cuda
from numba.cuda.dispatcher import CUDADispatcher, ForAll

from numgraph._frontends.numba.frontend import contexts

#: What Numba takes on a GPU for a kernel with few registers.
_USUAL_BLOCK = 1024
_chosen: dict[Any, int] = {}


def forall_block(kernel: Any, code: Any, shared: int, on_gpu: bool) -> int:
    """Ask Numba, since the answer depends on the registers of its own build of the kernel.

    `code` is numgraph's compile of `kernel`.
    """
    if not on_gpu:
        return min((_USUAL_BLOCK, *code.options.launch_bounds[:1]))
    key = code.digest, shared, cuda.get_current_device().id
    if key not in _chosen:
        contexts()
        # A dispatcher of its own, so that the user's does not freeze today's globals.
        own = CUDADispatcher(kernel.py_func, targetoptions=kernel.targetoptions)
        own.compile(code.signature)
        _chosen[key] = int(ForAll(own, 1, 0, 0, shared)._compute_thread_per_block(own))
    return _chosen[key]
