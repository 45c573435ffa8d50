"""The caller's arrays: NumPy, Numba, CuPy, PyTorch and others with an array interface."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._compile._numba.typesystem import device_strides
from numgraph._graph.arrays import Array, Storage, c_strides, host_view
from numgraph._graph.expr import Expr


def _is_tensor(value: Any) -> bool:
    return any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(value).__mro__)


def device_interface(value: Any) -> dict[str, Any] | None:
    if _is_tensor(value):
        value = value.detach()
    return None if isinstance(value, type) else getattr(value, "__cuda_array_interface__", None)


def _wrap(kind: str, owner: Any, address: int, shape: Any, strides: Any, dtype: Any, writable: bool) -> Array:
    dtype = check.element_type(dtype, "the array's dtype")
    shape = tuple(map(int, shape))
    strides = c_strides(shape, dtype.itemsize) if strides is None else tuple(map(int, strides))
    return Array(Storage(kind, 0, owner=owner, writable=writable), address or 0, shape, strides, dtype)


def as_array(value: Any) -> Array | None:
    """View any library's array in place, or return `None` if `value` is not one."""
    if isinstance(value, Array):
        return value
    if (interface := device_interface(value)) is not None:
        # The interface loses a record's fields, which the object still knows.
        known = getattr(value, "dtype", None)
        dtype = known if isinstance(known, np.dtype) else interface["typestr"]
        address, readonly = interface["data"]
        return _wrap(
            "device",
            value,
            address,
            interface["shape"],
            device_strides(value, interface),
            dtype,
            not readonly,
        )
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array cannot be used on a device, which would ignore its mask")
    if _is_tensor(value):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray) or (isinstance(value, np.void) and value.dtype.names):
        data = np.asarray(value)
        # A view of its own keeps NumPy from resizing the memory in place.
        return _wrap(
            "host", data.view(), data.ctypes.data, data.shape, data.strides, data.dtype, data.flags.writeable
        )
    return None


def require_array(value: Any, what: str) -> Array:
    array = as_array(value)
    if array is None:
        hint = "; for one element as an array, write a[i, ...]" * isinstance(value, Expr)
        raise TypeError(f"{what} must be an array, not {check.shown(value)}{hint}")
    return array


def host_copy(value: Any, what: str) -> np.ndarray:
    """Return the present contents of any library's array, or of nested lists, as a NumPy array."""
    if isinstance(value, Array):
        raise TypeError(f"{what} must have contents now, but {value} has them only in a run; use g.copy")
    array = as_array(value)
    if array is not None and array.storage.kind == "device":
        from numgraph._cuda.interop import download

        return download(array)
    if array is not None:
        return host_view(array, array.address, array.storage.owner)
    if isinstance(value, str | bytes):
        raise TypeError(f"{what} must be an array, not {check.shown(value)}")
    data = np.asarray(value)
    if data.dtype.hasobject:
        raise TypeError(f"{what} must be an array of numbers, not {check.shown(value)}")
    return data


def checksum(data: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
