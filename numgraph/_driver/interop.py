"""Streams, events and arrays of other libraries, as driver handles."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._driver.calls import call, cu
from numgraph._driver.context import open_context
from numgraph._driver.exchange import device_interface, settle

#: The handles of the legacy default stream, and of this thread's own default stream.
DEFAULT_STREAMS = (1, 2)
_PER_THREAD_SETTINGS = ("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM")
#: The thread's own default stream, if Numba or CuPy use it. CUDA does not order it with an executable's.
UNORDERED_DEFAULTS = {
    DEFAULT_STREAMS[1] for name in _PER_THREAD_SETTINGS if os.environ.get(name, "0") not in ("", "0")
}


def _number(handle: Any) -> int:
    return (handle.value or 0) if isinstance(handle, ctypes.c_void_p) else int(handle or 0)


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return _number((protocol() if callable(protocol) else protocol)[1])
    if isinstance(stream, cu.CUstream):
        return int(stream)
    for name in ("cuda_stream", "ptr", "handle"):
        if "Stream" in type(stream).__name__ and hasattr(stream, name):
            return _number(getattr(stream, name))
    # Any other small number is no handle, and the driver would crash on it.
    if type(stream) is int and (0 <= stream <= max(DEFAULT_STREAMS) or stream >= 2**20):
        return stream
    raise TypeError(
        f"stream must be a CUDA stream of Numba, CuPy, PyTorch or cuda.core, not {check.shown(stream)}"
    )


def event_handle(event: Any) -> Any:
    if isinstance(event, cu.CUevent):
        return event
    if hasattr(event, "cuda_event") and not event.cuda_event:
        # PyTorch creates an event when it is first recorded.
        event.record()
    for name in ("cuda_event", "ptr", "handle"):
        if hasattr(event, name):
            return cu.CUevent(_number(getattr(event, name)))
    raise TypeError(
        f"on a GPU, an event must be of Numba, CuPy, PyTorch or cuda.core, not {check.shown(event)}"
    )


def stream_named_by(array: Any) -> int | None:
    settle(array)
    stream = (device_interface(array) or {}).get("stream")
    if stream is None and type(array).__module__.startswith("torch"):
        # PyTorch's interface names no stream, and its work goes to the current one.
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    return stream


def read_bytes(data: np.ndarray, address: int, owners: list[Any]) -> None:
    """Copy the caller's device memory to the host, after the work that may still be writing it."""
    with open_context(None):
        code, home = cu.cuPointerGetAttribute(
            cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
    # Each GPU has default streams of its own.
    with open_context(None if code or home < 0 else int(home)):
        for stream in {*DEFAULT_STREAMS, *filter(None, map(stream_named_by, owners))}:
            # Nothing that a stream captures runs, and a wait would spoil the capture.
            if not int(call("cuStreamIsCapturing", stream)):
                call("cuStreamSynchronize", stream)
        if data.size:
            call("cuMemcpy", data.ctypes.data, address, data.nbytes)


def signal_from_host(event: Any, record: bool) -> None:
    """Record or wait for a CUDA event on behalf of the CPU device."""
    with open_context(None):
        if record:
            call("cuEventRecord", event_handle(event), DEFAULT_STREAMS[1])
        call("cuEventSynchronize", event_handle(event))


def wait_on_host(stream: Any) -> None:
    handle = stream_handle(stream)
    if handle or not isinstance(stream, int):
        with open_context(None):
            call("cuStreamSynchronize", handle)


class CaptureStream:
    """The stream that `Graph.capture` hands over, in the forms that libraries look for."""

    def __init__(self, handle: int) -> None:
        self.ptr = self.handle = self.cuda_stream = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def __index__(self) -> int:
        return self.ptr


def cupy_stream(cupy: Any, stream: CaptureStream) -> Any:
    wrap = getattr(cupy.cuda.Stream, "from_external", None)
    return wrap(stream) if wrap else cupy.cuda.ExternalStream(stream.ptr)


@contextmanager
def private_cupy_memory(stream: CaptureStream) -> Iterator[Any]:
    """Make `stream` CuPy's current one, and give CuPy a pool that nothing else will draw from."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        yield None
        return
    pool, plans = cupy.cuda.MemoryPool(), list[Any]()
    with cupy_stream(cupy, stream), cupy.cuda.using_allocator(pool.malloc):
        # A cached FFT plan would share its work area with other users, and could be evicted.
        cache = cupy.fft.config.get_plan_cache()
        cache.clear()
        try:
            yield pool, plans
        finally:
            plans += [node.plan for _, node in cache]
            cache.clear()
