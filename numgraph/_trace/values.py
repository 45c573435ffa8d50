"""`ng.Value`: elementwise arithmetic of arrays, which becomes a kernel where it is assigned or reduced."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from numgraph import _checks as check
from numgraph._errors import NoValueError, raised, refusal, user_line
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, StorageKind, new_array
from numgraph._graph.expr import (
    BOOL,
    ELEMENTWISE,
    FLOAT,
    Origin,
    Symbolic,
    Term,
    apply,
    as_expr,
    can_fault,
    constant,
    is_scalar,
    leaves,
    rewritten,
    where,
)
from numgraph._graph.operators import Operators
from numgraph._trace.current import Target
from numgraph._trace.expressions import Expr

Axes = int | Sequence[int] | None
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


class Elementwise(Operators[Any, Any]):
    """What an `Array` and a `Value` can both do."""

    __slots__ = ()
    __array_priority__ = ELEMENTWISE

    def _builder(self) -> Target:
        raise NotImplementedError

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        if not all(map(_is_operand, operands)):
            return NotImplemented
        return _combine(lambda *terms: _applied(ufunc, terms, True), operands)

    def _fold(self, name: str, axis: Axes, keepdims: bool, out: None, more: dict[str, Any]) -> Any:
        dtype = more.pop("dtype", None) if name in ("sum", "mean") else None
        if more or out is not None:
            raise TypeError(f"the {name} of an array in a graph takes no {next(iter(more), 'out')}=")
        return _reduced(_as_value(self), name, axis, check.flag(keepdims, "keepdims"), dtype)

    def sum(self, axis: Axes = None, *, keepdims: bool = False, out: None = None, **more: Any) -> Any:
        """Add up the elements, in an order that depends on shape and dtype alone.

        Parameters
        ----------
        axis : int or tuple of int, optional
            The axes to reduce. By default, all are.
        keepdims : bool
            Whether the reduced axes stay, with a length of one.
        out : None
            NumPy's functions pass it. To keep the result, assign it to an array.
        **more
            Only `dtype`, the type in which to compute.

        Returns
        -------
        Expr or Value
            It is an expression if no axis is left.
        """
        return self._fold("sum", axis, keepdims, out, more)

    def min(self, axis: Axes = None, *, keepdims: bool = False, out: None = None, **more: Any) -> Any:
        """Find the least element. It is called as `sum` is, but takes no `dtype`."""
        return self._fold("min", axis, keepdims, out, more)

    def max(self, axis: Axes = None, *, keepdims: bool = False, out: None = None, **more: Any) -> Any:
        """Find the greatest element. It is called as `sum` is, but takes no `dtype`."""
        return self._fold("max", axis, keepdims, out, more)

    def mean(self, axis: Axes = None, *, keepdims: bool = False, out: None = None, **more: Any) -> Any:
        """Take the mean of the elements. It is called as `sum` is."""
        return self._fold("mean", axis, keepdims, out, more)

    def any(self, axis: Axes = None, *, keepdims: bool = False, out: None = None, **more: Any) -> Any:
        """Tell whether any element is true. It is called as `sum` is, but takes no `dtype`."""
        return self._fold("any", axis, keepdims, out, more)

    def all(self, axis: Axes = None, *, keepdims: bool = False, out: None = None, **more: Any) -> Any:
        """Tell whether all elements are true. It is called as `sum` is, but takes no `dtype`."""
        return self._fold("all", axis, keepdims, out, more)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **keywords: object) -> Any:
        if method != "__call__" or keywords or ufunc.nout != 1 or ufunc.signature is not None:
            call = "" if method == "__call__" else f".{method}"
            self._refuse(f"np.{ufunc.__name__}{call}{' with keywords' * bool(keywords)}")
        return _combine(lambda *terms: _applied(ufunc, terms, False), operands)

    def __array_function__(self, function: Any, types: object, args: tuple[Any, ...], keywords: Any) -> Any:
        if function is np.where and len(args) == 3:
            return _combine(where, args)
        if function is np.linalg.norm:
            return _norm(*args, **keywords)
        # NumPy's own form calls a method, such as `sum`, or else asks for the contents, which is refused.
        refusals = raised.count
        result = (
            function.__wrapped__(*args, **keywords) if hasattr(function, "__wrapped__") else self._refuse()
        )
        # Some, such as `array_equal`, catch the refusal and answer all the same.
        return result if raised.count == refusals else self._refuse(f"np.{function.__name__}")

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Any:
        """Limit each element to the range from `min` to `max`. Either may be `None`, and `out` must be."""
        if out is not None:
            self._refuse("clip with out=")
        above = self if min is None else np.maximum(self, min)
        return _as_value(above) if max is None else np.minimum(above, max)

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert each element as NumPy's `astype` does."""
        return _combine(lambda term: term.astype(dtype), [self])

    @property
    def real(self) -> Value:
        """The real part of each element."""
        return _combine(lambda term: term.real, [self])

    @property
    def imag(self) -> Value:
        """The imaginary part of each element, which is zero unless the dtype is complex."""
        return _combine(lambda term: term.imag if term.dtype.kind == "c" else where(False, term, 0), [self])

    def conj(self) -> Value:
        """Return the complex conjugate of each element."""
        return self._operate(np.conjugate, self)

    def _refuse(self, what: object = None, *_: object, **__: object) -> NoReturn:
        raise NoValueError(
            f"{self} has contents only while the graph runs, so "
            f"{what if isinstance(what, str) else 'Python'} cannot use them now. Combine it elementwise, "
            "assign it with array[...] = value, or take its sum, min, max, mean, any, all or "
            "np.linalg.norm. For anything else, hand it to the host: ng.callback(fn, value) in a run, or "
            f"sim.read(array) after one.\n  at {user_line()}"
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """In a notebook, whoever ends a cell with an array hopes for its contents."""
        return {
            "text/plain": f"{self!r}\nThis is part of a graph, and has no contents of its own. "
            "sim.read(array) gives those of an executable's array."
        }

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self._refuse()

    __bool__ = __float__ = __int__ = __complex__ = __array__


class Value(Elementwise):
    """What some arithmetic on arrays gives, such as `np.abs(new - old)`, and what `copy_to_host()` gives.

    It holds what the arrays held where it was written, and never changes. Assign it to an array, reduce it,
    index it, or pass it to a callback.

    It combines with arrays, values, expressions and numbers, with NumPy's broadcasting and types. The
    operators are `+`, `-`, `*`, `/`, `//`, `%`, `**`, `&`, `|`, `^`, `~`, `<<`, `>>`, `abs` and the
    comparisons. NumPy's ufuncs, `np.where` and `np.linalg.norm` take it too.

    Attributes
    ----------
    shape : tuple of int
        The number of elements along each axis.
    dtype : numpy.dtype
        The type of the elements.
    """

    __slots__ = ("_origins", "_target", "_term", "dtype", "shape")

    def __init__(
        self, term: Term, shape: tuple[int, ...], origins: frozenset[Origin], target: Target
    ) -> None:
        """The "array" leaves of `term` all have this shape."""
        self._term, self._origins, self._target = term, origins, target
        self.shape, self.dtype = shape, term.dtype

    def _builder(self) -> Target:
        return self._target

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(_arrays_in(self._term)[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def _viewed(self, view: Callable[[ArrayRef], ArrayRef]) -> Value:
        term = _with_arrays(self._term, lambda array: _leaf(view(array)))
        return Value(term, _arrays_in(term)[0].shape, self._origins, self._target)

    def __getitem__(self, index: Any) -> Any:
        """Return an `Expr` if the index names one number, and else a part of the value."""
        view = self._viewed(lambda array: array[index])
        return _element(view) if _arrays_in(self._term)[0].select(index)[1] and not view.dtype.names else view

    @property
    def T(self) -> Value:
        """The value with its axes in reverse order."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> Value:
        """Return the value with its axes in the given order, or with no `axes` in reverse order."""
        return self._viewed(lambda array: array.transpose(*axes))

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> Value:
        """Return the same elements in another shape. `order` can only be "C"."""
        check.choice(order, "order", ["C"])
        try:
            return self._viewed(lambda array: array.reshape(*shape))
        except ValueError:
            return _computed(self, self._term, self.shape)._viewed(lambda array: array.reshape(*shape))

    def ravel(self) -> Value:
        """Return the same elements along one axis."""
        return self.reshape(-1)

    def copy(self) -> Value:
        """Return the value itself, since it never changes."""
        return self

    def __deepcopy__(self, _: object) -> Value:
        return self

    def flatten(self) -> Value:
        """Return the same elements along one axis, as `ravel` does."""
        return self.ravel()

    def __eq__(self, other: Any) -> Any:
        return self._operate(np.equal, self, other)

    def __ne__(self, other: Any) -> Any:
        return self._operate(np.not_equal, self, other)

    __hash__ = None  # type: ignore[assignment]

    def _unchanging(self, *_: object) -> NoReturn:
        raise refusal(
            f"{self} cannot be changed in place. Write `x = x + y` for `x += y`, or keep the numbers in an "
            "array: array[...] = value."
        )

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _unchanging
    __ipow__ = __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _unchanging

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and callable(getattr(np.ndarray, name, None)):
            return lambda *_, **__: self._refuse(f".{name}()")
        raise AttributeError(f"a value has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<Value {self.dtype} {self.shape}>"


# What follows works on the members of values, and no other file does.
# ruff: noqa: SLF001


def _leaf(array: ArrayRef) -> Term:
    return Term("array", (), array.dtype, data=array)


def _arrays_in(term: Term) -> list[ArrayRef]:
    return [leaf.data for leaf in leaves(term, "array")]


def _with_arrays(term: Term, change: Callable[[ArrayRef], Term]) -> Term:
    changed = {leaf.key: change(leaf.data) for leaf in leaves(term, "array")}
    return rewritten(term, lambda part, _: changed.get(part.key))


def _broadcast(term: Term, shape: tuple[int, ...]) -> Term:
    return _with_arrays(
        term, lambda array: _leaf(array.derived(lambda shadow: np.broadcast_to(shadow, shape)))
    )


def _is_operand(value: Any) -> bool:
    arrays = Elementwise | np.ndarray | list | tuple
    return is_scalar(value) or isinstance(value, arrays) or hasattr(type(value), "__cuda_array_interface__")


def value_of(array: Any, target: Target) -> Value:
    """Return what an array holds at this point of the program."""
    kept, origin = target.hold(array)
    return Value(_leaf(kept), kept.shape, frozenset([origin]), target)


def _as_value(operand: Elementwise) -> Value:
    return operand if isinstance(operand, Value) else value_of(operand, operand._builder())


def origins_of(value: Value) -> frozenset[Origin]:
    picks = (pick for array in _arrays_in(value._term) for pick in array.picks)
    return value._origins.union(value._term.origins, *(pick.position.origins for pick in picks))


def key_of(value: Value) -> bytes:
    """It is equal for the values that two passes of a loop make at one place."""
    return value._term.key


def _applied(ufunc: np.ufunc, terms: Sequence[Term], python: bool) -> Term:
    """Where an expression would fault, NumPy's arrays have their own ways."""
    term = apply(ufunc, terms, python)
    last = term.args[-1]
    if term.op == "power" and python and term.dtype.kind == "f" and last.op == "const" and last.data == 0.5:
        return apply(np.sqrt, term.args[:1])
    if term.op == "power" and term.dtype.kind == "i" and (last.op != "const" or last.data < 0):
        raise ValueError(
            "integers can be raised only to a fixed power that is not negative; use .astype(float)"
        )
    if term.op != "power" and can_fault(term):
        return where(last == constant(last.dtype.type(0)), constant(term.dtype.type(0)), term)
    return term


def _combine(make: Callable[..., Term], operands: Iterable[Any]) -> Any:
    given = list(operands)
    target = next(operand for operand in given if isinstance(operand, Elementwise))._builder()
    parts = [
        each if isinstance(each, Value) else as_expr(each) if is_scalar(each) else value_of(each, target)
        for each in given
    ]
    values = [part for part in parts if isinstance(part, Value)]
    shape, origins = (
        np.broadcast_shapes(*(v.shape for v in values)),
        frozenset().union(*map(origins_of, values)),
    )
    target.check_sees(origins)
    terms = [_broadcast(part._term, shape) if isinstance(part, Value) else part for part in parts]
    for term in (term for term in terms if term.dtype.kind not in "biufc"):
        raise TypeError(f"arrays of {term.dtype} have no arithmetic in a graph; use a kernel")
    result = Value(make(*terms), shape, origins, target)
    return result if shape else _element(result)


def _element(value: Value) -> Expr:
    value._target.check_sees(origins_of(value))
    return Expr(_with_arrays(value._term, value._target.read))


def _operation(term: Term, dst: ArrayRef, fold: str | None = None, axes: tuple[int, ...] = ()) -> ops.Compute:
    sources = _arrays_in(term)
    numbers = {array.key: n for n, array in enumerate(sources)}
    value = _with_arrays(term, lambda array: Term("source", (), array.dtype, data=numbers[array.key]))
    return ops.Compute(dst, value, tuple(sources), fold, axes)


def _computed(like: Value, term: Term, shape: tuple[int, ...], *fold: Any) -> Value:
    op = _operation(term, new_array(StorageKind.SCRATCH, shape, term.dtype), *fold)
    result, origin = like._target.compute(op, origins_of(like))
    return Value(_leaf(result), shape, frozenset([origin]), like._target)


def stored(value: Value) -> ArrayRef:
    """Return an array that holds a value."""
    value._target.check_sees(origins_of(value))
    return (value if value._term.op == "array" else _computed(value, value._term, value.shape))._term.data


def assignment(dst: ArrayRef, value: Value) -> ops.Op:
    while value.ndim > dst.ndim and value.shape[0] == 1:
        value = value[0, ...]
    try:
        term = _broadcast(value._term, dst.shape)
    except ValueError:
        raise ValueError(f"the value has shape {value.shape}, which does not fit {dst.shape}") from None
    if term.op == "array" and term.dtype == dst.dtype:
        return ops.Copy(dst, term.data)
    return _operation(term.astype(dst.dtype), dst)


def _reduced(value: Value, name: str, axis: Axes, keepdims: bool, given: DTypeLike | None) -> Any:
    numbers = range(value.ndim) if axis is None else check.integers(axis, "axis", -(2**31))
    axes, term = tuple(sorted(normalize_axis_tuple(tuple(numbers), value.ndim))), value._term
    count = math.prod(value.shape[n] for n in axes)
    if term.dtype.kind not in ("biuf" if name in ("min", "max") else "biufc"):
        raise TypeError(f"cannot take the {name} of {term.dtype}")
    if name in ("min", "max") and not count:
        raise ValueError(f"there is no {name} of no elements")
    dtype: np.dtype = getattr(np, name)(
        np.ones(1, term.dtype), **({} if given is None else {"dtype": given})
    ).dtype
    if name == "mean" and dtype.kind not in "fc":
        raise TypeError(f"the dtype of a mean must be a float, not {dtype}")
    fold = {"mean": "sum", "any": "max", "all": "max"}.get(name, name)
    # `all` looks for an element that fails, so that it holds of no elements.
    term = ~term.astype(BOOL) if name == "all" else term.astype(dtype)
    shape = tuple(size for n, size in enumerate(value.shape) if n not in axes)
    total = _computed(value, term.astype(_SINGLE) if dtype == _HALF else term, shape, fold, axes)
    term = total._term
    if name == "mean":
        term = term.astype(np.result_type(term.dtype, FLOAT)) / count
    term = ~term if name == "all" else term if term.dtype == dtype else term.astype(dtype)
    result = Value(term, shape, total._origins, value._target)
    if keepdims and value.ndim:
        return result[tuple(None if n in axes else slice(None) for n in range(value.ndim))]
    return result if shape else _element(result)


def _norm(x: Elementwise, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    value = _as_value(x)
    value = value if value.dtype.kind in "fc" else value.astype(FLOAT)
    vector = (value.ndim if axis is None else np.size(axis)) == 1
    if isinstance(ord, Symbolic) or not (
        ord is None or (ord in (1, 2, np.inf, -np.inf) if vector else ord == "fro")
    ):
        raise ValueError(
            f"in a graph, norm takes ord=None, for a vector 1, 2 or ±inf, and else 'fro'; not {ord!r}"
        )
    if ord in (1, np.inf, -np.inf):
        return _reduced(abs(value), "sum" if ord == 1 else "max" if ord > 0 else "min", axis, keepdims, None)
    squares = value.real * value.real + value.imag * value.imag if value.dtype.kind == "c" else value * value
    return np.sqrt(_reduced(squares, "sum", axis, keepdims, None))
