"""Catches the GPU work that CuPy and PyTorch are asked to do, before it runs.

Both put their work on a current stream. While that is one that captures, the work becomes nodes of a
CUDA graph that nobody launches, and a read on the host fails.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from numgraph._driver import interop
from numgraph._driver.calls import call, cu
from numgraph._driver.context import Context, Resource, open_context
from numgraph._frontends.registry import DEFAULT
from numgraph._python.patching import Patches

#: The libraries keep the memory that was used on a stream for that stream, so streams are used again.
_idle: dict[Context, list[Resource]] = {}


class Caught:
    #: Whether work was put on the stream, or something was done that a capture forbids.
    work = False


@functools.cache
def _without_waits(cupy: Any, torch: Any) -> Patches:
    """A wait for the GPU is harmless in a body, but CUDA forbids it during a capture."""
    patches = Patches()
    DEFAULT.skip_waits(patches)
    waits = []
    if cupy is not None:
        streams = (cupy.cuda.Stream, cupy.cuda.ExternalStream, cupy.cuda.Device)
        owners = {next(base for base in cls.__mro__ if "synchronize" in vars(base)) for cls in streams}
        waits += [(owner, "synchronize") for owner in owners] + [(cupy.cuda.runtime, "deviceSynchronize")]
    if torch is not None:
        waits += [(torch._C, "_cuda_synchronize"), (torch.cuda.Stream, "synchronize")]  # noqa: SLF001
    for owner, name in waits:
        patches.replace(owner, name)(lambda original, *args: None)
    return patches


@contextmanager
def _capturing(device: Context, caught: Caught) -> Iterator[int]:
    idle = _idle.setdefault(device, [])
    with device:
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        stream = idle.pop() if idle else Resource(device, call("cuStreamCreate", flags), "cuStreamDestroy")
        call("cuStreamBeginCapture", stream.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield int(stream.handle)
    finally:
        with device:
            code, graph = cu.cuStreamEndCapture(stream.handle)
            caught.work = bool(code) or call("cuGraphGetNodes", graph, 0)[1] > 0
            if not code:
                call("cuGraphDestroy", graph)
        idle.append(stream)


@contextmanager
def intercepted(caught: Caught) -> Iterator[None]:
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    torch = torch if torch is not None and torch.cuda.is_initialized() else None
    with ExitStack() as stack:
        if (cupy is not None and cupy.cuda.is_available()) or torch is not None:
            device = open_context(None)
            stream = stack.enter_context(_capturing(device, caught))
            stack.enter_context(_without_waits(cupy, torch).applied())
            if cupy is not None:
                stack.enter_context(interop.cupy_stream(cupy, interop.CaptureStream(stream)))
            if torch is not None:
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream, device.ordinal)))
        yield
