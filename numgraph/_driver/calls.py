"""Checked calls of the CUDA driver."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from numgraph._errors import DeviceError, OutOfMemoryError

#: After one of these the context is lost, and every later call fails with the same code.
_FATAL = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_OUT_OF_MEMORY, _WATCHDOG = 2, 702
#: Errors of the system, for which no kernel is to blame.
_OF_THE_SYSTEM = {226, 810, 911}
NOT_READY = 600


def error_for(code: Any, what: str) -> DeviceError:
    reason = f"{code.name}: {(cu.cuGetErrorString(code)[1] or b'').decode()}"
    if int(code) in _FATAL:
        cause, advice = (
            "a kernel faulted on the GPU",
            " To find the kernel and the index, use checks=True or device='cpu'.",
        )
        if int(code) == _WATCHDOG:
            cause = "the watchdog of a GPU that drives a display ended a long kernel"
            advice = " Use a GPU with no display, or shorter kernels: in a sweep, strategy='batch'."
        elif int(code) in _OF_THE_SYSTEM:
            cause, advice = "the GPU or its driver failed", ""
        return DeviceError(f"{cause} ({reason}). CUDA cannot recover: the process must restart.{advice}")
    return (OutOfMemoryError if int(code) == _OUT_OF_MEMORY else DeviceError)(f"{what} failed ({reason})")


def call(name: str, *args: Any) -> Any:
    """Call the driver. Return its one result, or a list of several."""
    code, *results = getattr(cu, name)(*args)
    if code:
        raise error_for(code, name)
    return results[0] if len(results) == 1 else results


def add_node(graph: Any, deps: list[Any], params: Any) -> Any:
    # CUDA 13 gave the plain name to the form that takes edge data, for which 12.9 does not take `None`.
    edge_data = [None] if cu.CUDA_VERSION >= 13000 else []
    return call("cuGraphAddNode", graph, deps, *edge_data, len(deps), params)
