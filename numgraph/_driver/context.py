"""Finds the GPUs, and holds their primary contexts."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from numgraph._driver import reentry
from numgraph._driver.calls import call, cu, error_for
from numgraph._errors import DeviceError

#: The first driver with conditional nodes.
_OLDEST_DRIVER = 12040


class NoDeviceError(DeviceError):
    """There is no driver, or no GPU at all."""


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


class Context:
    """As a context manager, it makes a GPU's primary context current, and then restores the caller's."""

    def __init__(self, ordinal: int) -> None:
        if (version := call("cuDriverGetVersion")) < _OLDEST_DRIVER:
            raise DeviceError(
                f"the driver supports CUDA {version // 1000}.{version % 1000 // 10}; numgraph needs 12.4"
            )
        self.ordinal = ordinal
        self.label = f"cuda:{ordinal}"
        self.handle = call("cuDeviceGet", ordinal)
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)

    def attribute(self, name: str) -> int:
        return call(
            "cuDeviceGetAttribute", getattr(cu.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_" + name), self.handle
        )

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: Any) -> None:
        cu.cuCtxPopCurrent()

    def incarnation(self) -> int | None:
        """A number that changes when the context is reset, as by Numba's `cuda.close()`."""
        code, number = cu.cuCtxGetId(self.context)
        return None if code else int(number)

    def release(self, function: str, handle: Any, incarnation: int | None) -> None:
        """Release something, unless a reset has. It cannot fail in a way that the caller could mend."""
        if incarnation == self.incarnation() and not cu.cuCtxPushCurrent(self.context)[0]:
            getattr(cu, function)(handle)
            cu.cuCtxPopCurrent()


def open_context(ordinal: int | None) -> Context:
    """Open a GPU: by default the one whose context is current, as Numba, CuPy and PyTorch set it."""
    count = gpu_count()
    if ordinal is None:
        ordinal = int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0
    if ordinal >= count:
        raise (DeviceError if count else NoDeviceError)(
            f"there is no device cuda:{ordinal}; this machine has {count} GPUs"
        )
    context = _context(ordinal)
    if context.incarnation() is None:
        # It has been reset, and nothing has started it since.
        call("cuDevicePrimaryCtxRetain", context.handle)
    return context


_context = functools.cache(Context)


class Resource:
    """A driver object that is released with the last reference to it."""

    def __init__(self, context: Context, handle: Any, release: str, keep: Any = None) -> None:
        self.handle, self.keep, self.incarnation = handle, keep, context.incarnation()
        # At exit the driver cleans up by itself, and may already be gone.
        arguments = release, handle, self.incarnation
        weakref.finalize(self, reentry.outside, context.release, *arguments).atexit = False
