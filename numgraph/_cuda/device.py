"""A GPU: its context, limits, memory and loaded kernels."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph._compile.entry import Binary
from numgraph._cuda.driver import call, cu, error_for
from numgraph._errors import DeviceError, GraphError, OutOfMemoryError
from numgraph._graph.arrays import bytes_at
from numgraph._run import callbacks
from numgraph._run.device import NoDeviceError

if TYPE_CHECKING:
    from numgraph._cuda.runner import CudaRunner
    from numgraph._cuda.stream import CudaStream
    from numgraph._run.placement import Placement

#: The first driver with conditional nodes.
_OLDEST_DRIVER = 12040
#: What is kept for the next executable or sweep: pinned buffers of each size up to this, and loaded kernels.
_MOST_SPARE_BYTES, _MOST_SPARES, _RECENT_FUNCTIONS = 2**23, 8, 16


def gpu_count() -> int:
    """Raise `NoDeviceError` only if there is no driver or no GPU. A GPU that cannot be used is no excuse."""
    try:
        (code,) = cu.cuInit(0)
    except Exception:
        raise NoDeviceError("there is no CUDA driver") from None
    if code in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        raise NoDeviceError(f"there is no usable GPU: {code.name}")
    if code == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError(
            f"CUDA does not start ({code.name}). It cannot in a fork of a process that has used it: start "
            "workers with multiprocessing.get_context('spawn'), or pass device='cpu'."
        )
    if code:
        raise DeviceError(f"{error_for(code, 'starting CUDA')}. To do without the GPU, pass device='cpu'.")
    return int(call("cuDeviceGetCount"))


def open_cuda(ordinal: int | None) -> CudaDevice:
    """Open a GPU: by default the one whose context is current, as Numba, CuPy and PyTorch set it."""
    count = gpu_count()
    if ordinal is None:
        ordinal = int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
    if ordinal >= count:
        raise (DeviceError if count else NoDeviceError)(
            f"there is no device cuda:{ordinal}; this machine has {count} GPUs"
        )
    with _opening:
        return _open(ordinal)


_opening = threading.Lock()


@functools.cache
def _open(ordinal: int) -> CudaDevice:
    return CudaDevice(ordinal)


class Resource:
    """A driver object that is released with the last reference to it."""

    def __init__(self, device: CudaDevice, handle: Any, release: str, keep: Any = None) -> None:
        self.handle, self.keep = handle, keep
        # At exit the driver cleans up by itself, and may already be gone.
        weakref.finalize(self, callbacks.outside, device.release, release, handle).atexit = False


class Allocation(Resource):
    def __init__(self, device: CudaDevice, handle: Any, release: str, nbytes: int) -> None:
        super().__init__(device, handle, release)
        self.address, self.nbytes = int(handle), nbytes


class CudaDevice:
    """As a context manager, it makes the GPU's primary context current, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        if (version := call("cuDriverGetVersion")) < _OLDEST_DRIVER:
            raise DeviceError(
                f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}; numgraph needs 12.4"
            )
        self.ordinal: int | None = ordinal
        self.label = f"cuda:{ordinal}"
        self.handle = call("cuDeviceGet", ordinal)
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)
        self.name = call("cuDeviceGetName", 128, self.handle).partition(b"\0")[0].decode()
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.arch = "sm_{}{}".format(*self.capability)
        #: As Numba does, kernels are linked with the features that only this architecture has.
        self.link_arch = self.arch + "a" * (self.capability >= (9, 0))
        self.most_shared = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.cache_bytes = self.attribute("L2_CACHE_SIZE")
        self.processors = self.attribute("MULTIPROCESSOR_COUNT")
        with self:
            least, greatest = call("cuCtxGetStreamPriorityRange")
        self.priorities = range(greatest, least + 1)
        self._functions: weakref.WeakValueDictionary[Any, Resource] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Resource] = collections.deque(maxlen=_RECENT_FUNCTIONS)
        self._spare: dict[int, collections.deque[Allocation]] = {}

    def attribute(self, name: str) -> int:
        return call(
            "cuDeviceGetAttribute", getattr(cu.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name), self.handle
        )

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: Any) -> None:
        cu.cuCtxPopCurrent()

    def release(self, function: str, handle: Any) -> None:
        """Release something. It cannot fail in a way that the caller could mend."""
        if not cu.cuCtxPushCurrent(self.context)[0]:
            getattr(cu, function)(handle)
            cu.cuCtxPopCurrent()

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
        from numgraph._cuda.stream import CudaStream

        return CudaStream(self)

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

    def build(self, placement: Placement, errors: list[BaseException], device_launch: bool) -> CudaRunner:
        from numgraph._cuda.runner import CudaRunner

        with self:
            return CudaRunner(self, placement, errors, device_launch)
