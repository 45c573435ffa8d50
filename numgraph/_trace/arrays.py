"""`ng.Array`: an `ArrayRef` as the user sees it, whose elements add nodes."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NoReturn, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from numgraph import _checks as check
from numgraph._errors import NoValueError, refusal, user_line
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.expr import is_scalar
from numgraph._trace.current import Target, builders, recording
from numgraph._trace.expressions import Expr

_Axis: TypeAlias = int | np.integer | Expr | slice | EllipsisType | None
#: A string names a field of a record.
Index: TypeAlias = _Axis | tuple[_Axis, ...] | str

#: By the id of the `ArrayRef`, so that `node.operands` gives back the very arrays that the user holds.
_arrays: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def wrap(ref: ArrayRef) -> Array:
    return _arrays.setdefault(id(ref), Array(ref))


def unwrap(array: Array) -> ArrayRef:
    return array._ref  # noqa: SLF001


def _builder_for(ref: ArrayRef) -> Target:
    builder = recording.builders[-1] if recording.builders else builders.get(ref.storage.graph_serial)
    if builder is None:
        raise refusal(f"{ref} has no graph to add this to; keep its graph, or write this inside `with g:`")
    return builder


def _forwarded(name: str) -> Any:
    return property(operator.attrgetter(f"_ref.{name}"))


class Array:
    """An array in a graph. `Graph.array`, `zeros`, `bind` and `allocate` make one.

    It has no contents until the graph is instantiated. Slices, `T`, `reshape`, `view` and record
    fields give views. Indexing one element gives an expression, read at that point of the program.
    Assignment, `a[i] = x`, adds a fill or a copy.

    Attributes
    ----------
    shape, strides, dtype, ndim, size, itemsize, nbytes
        As in NumPy.
    name : str or None
        The name of the array that this one views.
    """

    __slots__ = ("__weakref__", "_ref")

    shape: tuple[int, ...] = _forwarded("shape")
    strides: tuple[int, ...] = _forwarded("strides")
    dtype: np.dtype = _forwarded("dtype")
    ndim: int = _forwarded("ndim")
    size: int = _forwarded("size")
    itemsize: int = _forwarded("itemsize")
    nbytes: int = _forwarded("nbytes")
    name: str | None = _forwarded("name")

    def __init__(self, ref: ArrayRef) -> None:
        self._ref = ref

    @overload
    def __getitem__(self, index: slice | EllipsisType | None) -> Array: ...
    @overload
    def __getitem__(self, index: Index) -> Any: ...
    def __getitem__(self, index: Index) -> Array | Expr:
        """Return an `Expr` if the index names one number, and else an `Array`. Only the shape can tell."""
        view, single = self._ref.select(index)
        return Expr(_builder_for(view).read(view)) if single and view.dtype.names is None else wrap(view)

    def __setitem__(self, index: Index, value: object) -> None:
        _builder_for(self._ref).assign(self._ref[index], value)

    def __len__(self) -> int:
        return len(self._ref)

    @property
    def T(self) -> Array:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> Array:
        return wrap(self._ref.transpose(*axes))

    def reshape(self, *shape: int | Sequence[int]) -> Array:
        """Return a view of another shape. A shape that would need a copy is a `ValueError`."""
        return wrap(self._ref.reshape(*shape))

    def ravel(self) -> Array:
        return self.reshape(-1)

    def view(self, dtype: DTypeLike) -> Array:
        """Return the same bytes as another dtype."""
        return wrap(self._ref.derived(lambda shadow: shadow.view(check.element_type(dtype))))

    def copy_to_device(self, ary: object, stream: object = 0) -> None:
        """Add a copy from another device array, as Numba's method of this name makes one."""
        _builder_for(self._ref).copy_to_device(self._ref, ary)

    def copy_to_host(self, *_: object, **__: object) -> NoReturn:
        """Refuse: use `Executable.read` after a run."""
        raise NoValueError(
            f"{self} has contents only while the graph runs. Read it with sim.read(array) after a run; "
            "keep a snapshot with g.copy, which in a loop is g.copy(frames[t // k], array); or, outside "
            f"loops and branches, look at it with g.callback.\n  at {user_line()}"
        )

    __array__ = __bool__ = copy_to_host

    def __eq__(self, other: object) -> bool:
        if is_scalar(other):
            raise TypeError(
                f"{self} cannot be compared with a number; compare an element: array[0] == {other}"
            )
        return NotImplemented

    __hash__ = object.__hash__

    def _no_arithmetic(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"{self} has no arithmetic of its own. Launch a kernel, use g.reduce for a sum, a minimum or a "
            "maximum, or compute with one element: array[0]."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _no_arithmetic
    __lt__ = __le__ = __gt__ = __ge__ = _no_arithmetic

    def __repr__(self) -> str:
        return repr(self._ref)
