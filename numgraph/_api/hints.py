"""The types of what the public calls take. Libraries that share no base class are matched by protocol."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from numgraph._kernel.kernel import Kernel
from numgraph._trace.arrays import Array
from numgraph._trace.expressions import Expr
from numgraph._trace.nodes import Node


class SupportsCudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


class CoreKernel(Protocol):
    """A kernel that `cuda.core` has loaded."""

    @property
    def arguments_info(self) -> Sequence[object]: ...


KernelLike: TypeAlias = Kernel | Callable[..., object] | CoreKernel
#: An array that a node can use in place, and anything that has contents to copy.
ArrayLike: TypeAlias = Array | np.ndarray | SupportsCudaArray | SupportsDLPack
Data: TypeAlias = npt.ArrayLike | SupportsCudaArray | SupportsDLPack
Number: TypeAlias = complex | np.generic
Scalar: TypeAlias = Number | Expr
Integer: TypeAlias = int | np.integer | Expr
Shape: TypeAlias = int | Sequence[int]
After: TypeAlias = Node | Iterable[Node] | None
