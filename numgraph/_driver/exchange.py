"""The protocols through which libraries describe their GPU arrays."""

from __future__ import annotations

from typing import Any

from cuda.core.utils import StridedMemoryView


def is_tensor(value: Any) -> bool:
    return any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(value).__mro__)


def device_interface(value: Any) -> dict[str, Any] | None:
    if is_tensor(value):
        value = value.detach()
    return None if isinstance(value, type) else getattr(value, "__cuda_array_interface__", None)


class Exported:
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
    if type(owner) is Exported:
        owner.follow()
