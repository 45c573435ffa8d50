"""Checked calls of the CUDA driver."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from numgraph._errors import DeviceError, OutOfMemoryError

#: After one of these the context is lost, and every later call fails with the same code.
_KERNEL_FAULTS = {700, 702, 710, 714, 715, 716, 717, 718, 719}
_OUT_OF_MEMORY = 2
NOT_READY = 600


def error_for(code: Any, what: str) -> DeviceError:
    reason = f"{code.name}: {(cu.cuGetErrorString(code)[1] or b'').decode()}"
    if int(code) in _KERNEL_FAULTS:
        return DeviceError(
            f"a kernel faulted on the GPU ({reason}). CUDA cannot recover: the process must restart. "
            "To find the kernel and the index, run the graph with device='cpu'."
        )
    return (OutOfMemoryError if int(code) == _OUT_OF_MEMORY else DeviceError)(f"{what} failed ({reason})")


def call(name: str, *args: Any) -> Any:
    """Call the driver. Return its one result, or a list of several."""
    code, *results = getattr(cu, name)(*args)
    if code:
        raise error_for(code, name)
    return results[0] if len(results) == 1 else results


def add_node(graph: Any, deps: list[Any], params: Any) -> Any:
    # CUDA 13 gave the plain name to the form that takes edge data.
    name = "cuGraphAddNode_v2" if hasattr(cu, "cuGraphAddNode_v2") else "cuGraphAddNode"
    return call(name, graph, deps, None, len(deps), params)
