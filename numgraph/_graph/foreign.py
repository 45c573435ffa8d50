"""The caller's arrays: NumPy, Numba, CuPy, PyTorch and others with an array interface."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from cuda.core.utils import StridedMemoryView

from numgraph import _checks as check
from numgraph._compile._numba.typesystem import device_strides
from numgraph._graph.arrays import Array, Storage, c_strides, host_view
from numgraph._graph.expr import Expr

_DLPACK_CPU = 1
_MASKED = "a masked array cannot be used on a device, which would ignore its mask"


def _is_tensor(value: Any) -> bool:
    return any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(value).__mro__)


def device_interface(value: Any) -> dict[str, Any] | None:
    if _is_tensor(value):
        value = value.detach()
    return None if isinstance(value, type) else getattr(value, "__cuda_array_interface__", None)


class _Exported:
    """GPU memory that cuda.core has described, in the form of the CUDA array interface."""

    def __init__(self, source: Any) -> None:
        self._source, self._view = source, source
        if not isinstance(source, StridedMemoryView):
            self._view = StridedMemoryView.from_dlpack(source, stream_ptr=-1)
        self.dtype = self._view.dtype

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        view = self._view
        strides = view.strides and tuple(stride * self.dtype.itemsize for stride in view.strides)
        layout = {"shape": view.shape, "strides": strides, "typestr": self.dtype.str}
        return layout | {"data": (view.ptr, view.readonly), "version": 3}

    def follow(self) -> None:
        """Have the source make the legacy default stream wait for its work, since DLPack names no stream."""
        if self._source is not self._view:
            self._source.__dlpack__(stream=1)


def settle(owner: Any) -> None:
    """Order the work that may be writing a device array before the legacy default stream, if need be."""
    if type(owner) is _Exported:
        owner.follow()


def _through_dlpack(value: Any) -> Any:
    """Return a NumPy array or an `_Exported` for what offers DLPack, and `None` for the rest."""
    if isinstance(value, StridedMemoryView):
        return _Exported(value) if value.is_device_accessible else None
    # Arrow's arrays and host tensors are better read in their own ways.
    if not hasattr(type(value), "__dlpack_device__") or hasattr(value, "to_numpy"):
        return None
    source = value.detach() if _is_tensor(value) else value
    if source.__dlpack_device__()[0] == _DLPACK_CPU or (_is_tensor(value) and not value.is_cuda):
        return None if _is_tensor(value) or hasattr(value, "__array__") else np.from_dlpack(value)
    return _Exported(source)


def _wrap(kind: str, owner: Any, address: int, shape: Any, strides: Any, dtype: Any, writable: bool) -> Array:
    dtype = check.element_type(dtype, "the array's dtype")
    shape = tuple(map(int, shape))
    strides = c_strides(shape, dtype.itemsize) if strides is None else tuple(map(int, strides))
    return Array(Storage(kind, 0, owner=owner, writable=writable), address or 0, shape, strides, dtype)


def as_array(value: Any) -> Array | None:
    """View any library's array in place, or return `None` if `value` is not one."""
    if isinstance(value, Array):
        return value
    if _is_tensor(value) and (value.is_conj() or value.is_neg()):
        raise TypeError(
            "PyTorch has only noted that this tensor is conjugated or negated, and a device would ignore "
            "that; pass tensor.resolve_conj().resolve_neg()"
        )
    interface = device_interface(value)
    # The interface loses a record's fields, which the object still knows. For bfloat16 it has no name.
    known = getattr(value, "dtype", None)
    vague = interface is None or (interface["typestr"][1] == "V" and not isinstance(known, np.dtype))
    if vague and not isinstance(value, np.ndarray) and (exported := _through_dlpack(value)) is not None:
        return as_array(exported)
    if interface is not None:
        if interface.get("mask") is not None:
            raise TypeError(_MASKED)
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
        raise TypeError(_MASKED)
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
    array = as_array(value.resolve_conj().resolve_neg() if _is_tensor(value) else value)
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
