"""`ng.Array`: an `ArrayRef` as the user sees it, whose elements add nodes."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from numgraph import _checks as check
from numgraph._errors import refusal, warn
from numgraph._graph.arrays import ArrayRef, StorageKind, array_of, host_view
from numgraph._graph.expr import is_scalar
from numgraph._trace.current import Target, builders, recording
from numgraph._trace.expressions import Expr
from numgraph._trace.values import Elementwise, Value, value_of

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


def _in_place(combine: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Array]:
    def method(array: Array, other: Any) -> Array:
        result = combine(array, other)
        if not np.can_cast(result.dtype, array.dtype, "same_kind"):
            raise TypeError(f"the result is {result.dtype}, which {array} cannot hold in place")
        array[...] = result
        return array

    return method


class Array(Elementwise):
    """An array in a graph. `Graph.array`, `zeros`, `bind`, `allocate` and `random_states` make one.

    It has no contents of its own. `Executable.read` gives those of an executable. Slices, `T`, `reshape`,
    `view` and record fields give views. Indexing one element gives an `Expr`, which is read at that point of
    the program.

    Arithmetic gives a `Value`, and an array has all the operators of one but two: `==` and `!=` between
    arrays ask whether they are the same array, so compare elements with `np.equal`. An operator such as `+=`
    adds a node that changes the array in place.
    """

    __slots__ = ("__weakref__", "_ref")

    def __init__(self, ref: ArrayRef) -> None:
        self._ref = ref

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of elements along each axis."""
        return self._ref.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return self._ref.strides

    @property
    def dtype(self) -> np.dtype:
        """The type of the elements."""
        return self._ref.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._ref.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._ref.size

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self._ref.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self._ref.nbytes

    @property
    def name(self) -> str | None:
        """The name that the array was given, or `None`. A view has the name of the array that it views."""
        return self._ref.name

    @overload
    def __getitem__(self, index: slice | EllipsisType | None) -> Array: ...
    @overload
    def __getitem__(self, index: Index) -> Any: ...
    def __getitem__(self, index: Index) -> Array | Expr:
        """Return an `Expr` if the index names one number, and else a view. An index may be an expression."""
        view, single = self._ref.select(index)
        return Expr(_builder_for(view).read(view)) if single and view.dtype.names is None else wrap(view)

    def __setitem__(self, index: Index, value: object) -> None:
        """Add a node that assigns a number, an expression, a value, an array or host data: `a[i] = x`."""
        view = self._ref[index]
        # `a[i:j] += x` ends by assigning the view to itself.
        if not (isinstance(value, Array) and unwrap(value).key == view.key):
            _builder_for(view).assign(view, value)

    def __len__(self) -> int:
        return len(self._ref)

    @property
    def T(self) -> Array:
        """A view with the axes in reverse order."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> Array:
        """Return a view with the axes in the given order, or with no `axes` in reverse order."""
        return wrap(self._ref.transpose(*axes))

    def reshape(self, *shape: int | Sequence[int]) -> Array:
        """Return a view of another shape. A shape that would need a copy is a `ValueError`."""
        return wrap(self._ref.reshape(*shape))

    def ravel(self) -> Array:
        """Return a view with one axis. If that would need a copy, it is a `ValueError`."""
        return self.reshape(-1)

    def view(self, dtype: DTypeLike) -> Array:
        """Return the same bytes as another dtype."""
        return wrap(self._ref.derived(lambda shadow: shadow.view(check.element_type(dtype))))

    def copy_to_device(self, ary: object, stream: object = 0) -> None:
        """Add a copy from another device array, as Numba's method of this name makes one.

        `stream` is ignored. To assign data from the host, write `array[...] = data`.
        """
        _builder_for(self._ref).copy_to_device(self._ref, ary)

    def copy_to_host(self, ary: None = None, stream: object = 0) -> Value:
        """Return what the array holds at this point of the program, as a value.

        Nothing goes to the host. The arguments are Numba's: `ary` must be `None`, and `stream` is ignored.
        """
        if ary is not None:
            self._refuse("copy_to_host into an array")
        return value_of(self, self._builder())

    def _builder(self) -> Target:
        return _builder_for(self._ref)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        """The copy is another array with the same first contents, which an earlier node may have changed."""
        if recording.builders and recording.builders[-1].uses(self._ref, written_only=True):
            raise refusal(
                f"{self} would be copied now, before the nodes that write it have run. Take its contents "
                "as a value, with array.copy_to_host(), or assign them to another array: kept[...] = array."
            )
        ref = self._ref
        if ref.storage.kind == StorageKind.HOST and not ref.picks:
            # A copy of the reference would still point into the caller's memory.
            return wrap(array_of(host_view(ref, ref.address), graph_serial=ref.storage.graph_serial))
        if ref.storage.kind == StorageKind.DEVICE:
            warn(f"a deep copy of {self} shares its memory on the GPU. Copy your own array, and bind that.")
            return self
        return Array(copy.deepcopy(ref, memo))

    def __eq__(self, other: object) -> bool:
        if is_scalar(other):
            raise TypeError(
                f"{self} cannot be compared with a number by ==; use np.equal, or compare an element: "
                f"array[0] == {other!r}"
            )
        return NotImplemented

    __hash__ = object.__hash__

    __iadd__, __isub__, __imul__, __itruediv__ = map(
        _in_place, (operator.add, operator.sub, operator.mul, operator.truediv)
    )
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, (operator.floordiv, operator.mod, operator.pow))
    __iand__, __ior__, __ixor__ = map(_in_place, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = map(_in_place, (operator.lshift, operator.rshift))

    def __repr__(self) -> str:
        return repr(self._ref)
