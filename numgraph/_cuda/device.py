"""A GPU: its context, limits, memory and loaded kernels."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph._cuda.limits import read_limits
from numgraph._cuda.stream import CudaStream, Events
from numgraph._driver.calls import call, cu
from numgraph._driver.context import Context, Resource, open_context
from numgraph._errors import GraphError, OutOfMemoryError
from numgraph._graph.arrays import bytes_at
from numgraph._kernel.entry import Binary, build_entry
from numgraph._plan.steps import Call, Program

if TYPE_CHECKING:
    from numgraph._cuda.runner import CudaRunner
    from numgraph._run.channel import Channel
    from numgraph._run.placement import Placement

#: What is kept for the next executable or sweep: pinned buffers of each size up to this, and loaded kernels.
_MOST_SPARE_BYTES, _MOST_SPARES, _RECENT_FUNCTIONS = 2**23, 8, 16
_opening = threading.Lock()


def open_cuda(ordinal: int | None) -> CudaDevice:
    context = open_context(ordinal)
    with _opening:
        return _open(context.ordinal, context.incarnation())


@functools.cache
def _open(ordinal: int, incarnation: int | None) -> CudaDevice:
    """A reset of the context ends all that a device keeps, so each incarnation has a device of its own."""
    return CudaDevice(ordinal)


class Allocation(Resource):
    def __init__(self, device: CudaDevice, handle: Any, release: str, nbytes: int) -> None:
        super().__init__(device, handle, release)
        self.address, self.nbytes = int(handle), nbytes


class CudaDevice(Context):
    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.name = call("cuDeviceGetName", 128, self.handle).partition(b"\0")[0].decode()
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        with self:
            least, greatest = call("cuCtxGetStreamPriorityRange")
        self.limits = read_limits(self.attribute, range(greatest, least + 1))
        self._functions: weakref.WeakValueDictionary[Any, Resource] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Resource] = collections.deque(maxlen=_RECENT_FUNCTIONS)
        self._spare: dict[int, collections.deque[Allocation]] = {}

    def allocate(self, nbytes: int, memory_type: str = "device") -> Allocation:
        size = max(nbytes, 1)
        try:
            with self:
                if memory_type == "host":
                    return Allocation(
                        self,
                        call("cuMemHostAlloc", size, cu.CU_MEMHOSTALLOC_PORTABLE),
                        "cuMemFreeHost",
                        nbytes,
                    )
                if memory_type == "managed":
                    attach = int(cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
                    return Allocation(self, call("cuMemAllocManaged", size, attach), "cuMemFree", nbytes)
                return Allocation(self, call("cuMemAlloc", size), "cuMemFree", nbytes)
        except OutOfMemoryError:
            raise OutOfMemoryError(
                f"{self.label} is out of memory: there is no room for {nbytes:,} bytes"
            ) from None

    def staging(self, nbytes: int) -> np.ndarray:
        """Lend pinned memory. Pinning takes milliseconds, so some that has been returned is kept."""
        size = 1 << max(nbytes - 1, 4095).bit_length()
        if size > _MOST_SPARE_BYTES:
            memory = self.allocate(nbytes, "host")
            return bytes_at(memory.address, nbytes, memory)
        spare = self._spare.setdefault(size, collections.deque(maxlen=_MOST_SPARES))
        try:
            memory = spare.pop()
        except IndexError:
            memory = self.allocate(size, "host")
        data = bytes_at(memory.address, nbytes, memory)
        weakref.finalize(data, spare.append, memory).atexit = False
        return data

    def free_bytes(self) -> int:
        with self:
            return call("cuMemGetInfo")[0]

    def total_bytes(self) -> int:
        return int(call("cuDeviceTotalMem", self.handle))

    def stream(self) -> CudaStream:
        return CudaStream(self)

    def events(self) -> Events:
        return Events(self)

    def check_reach(self, address: int, what: str) -> None:
        names = ("DEVICE_ORDINAL", "MEMORY_TYPE", "IS_MANAGED")
        with self:
            found = [
                cu.cuPointerGetAttribute(
                    getattr(cu.CUpointer_attribute, "CU_POINTER_ATTRIBUTE_" + name), address
                )
                for name in names
            ]
        if found[0][0]:
            raise GraphError(f"{what} is not in memory that CUDA knows; was it freed?")
        home, memory_type, managed = (value for _, value in found)
        if home != self.ordinal and not managed and memory_type == int(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE):
            raise GraphError(f"{what} is on cuda:{home}, but the executable is for {self.label}")

    def function(self, binary: Binary, carveout: int | None) -> Resource:
        """Load a kernel. Its module is unloaded when no executable uses it and it is no longer recent."""
        key = binary.cubin, carveout
        function = self._functions.get(key)
        if function is None:
            function = Resource(self, call("cuModuleLoadData", binary.cubin), "cuModuleUnload")
            function.handle = call("cuModuleGetFunction", function.handle, binary.symbol.encode())
            self._functions[key] = function
            self._recent.append(function)
        return function

    def precompile(self, programs: Iterable[Program]) -> None:
        from numgraph._cuda.kernels import precompile

        precompile(self, programs)

    def registers(self, step: Call) -> int:
        return build_entry(step.stub, self.limits.arch).registers

    def resources(self, step: Call) -> dict[str, float]:
        from numgraph._cuda.resources import resources

        return resources(self, step)

    def build(self, placement: Placement, channel: Channel, device_launch: bool) -> CudaRunner:
        from numgraph._cuda.runner import CudaRunner

        with self:
            return CudaRunner(self, placement, channel, device_launch)
