"""Scalars that get their value when the graph runs: parameters, loop indices, elements."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from numgraph import _checks as check
from numgraph._errors import NoValueError, refusal, user_line, warn
from numgraph._python.authors import is_users_frame
from numgraph._trace.bytecode import looks_up

if TYPE_CHECKING:
    from numgraph._trace.nodes import Scope

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
MAX_DEPTH = 100
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
PRINTING = "To report progress, run a shorter loop again and again, and print sim.read(array) between runs."
_WEAK_TYPES = {"i": int, "f": float, "c": complex}

#: Ufuncs that libdevice has, under its name.
LIBDEVICE = {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")}
LIBDEVICE |= {
    name: name
    for name in [
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sqrt",
        "cbrt",
        "hypot",
        "rint",
    ]
}
#: What the device can compute, and for which kinds of dtype. On parameters alone, any ufunc will do.
_ON_DEVICE = {
    **dict.fromkeys(LIBDEVICE, "f"),
    **dict.fromkeys(["copysign", "signbit", "fabs", "deg2rad", "rad2deg", "radians", "degrees"], "f"),
    **dict.fromkeys([*_BITWISE, "left_shift", "right_shift"], "biu"),
    **dict.fromkeys(
        [*COMPARISONS, "floor_divide", "remainder", "fmod", "power", "float_power", "sign"], "biuf"
    ),
    **dict.fromkeys(["minimum", "maximum", "fmin", "fmax", "floor", "ceil", "trunc"], "biuf"),
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "negative", "positive", "square"], "biufc"),
    **dict.fromkeys(["absolute", "conjugate", "equal", "not_equal", "isnan", "isinf", "isfinite"], "biufc"),
    **dict.fromkeys(["logical_and", "logical_or", "logical_xor", "logical_not"], "biufc"),
    "exp": "fc",
    "reciprocal": "f",
}


class Origin:
    """The loop pass or the read that gives an expression its value, and the scope in which it holds."""

    def __init__(self, kind: str, scope: Scope, serial: int = -1) -> None:
        self.kind, self.serial = kind, serial
        self.scope: Scope | None = scope
        self.line = user_line()
        # Equal in every pass of a loop, so that passes can be compared.
        self._label = f"{kind}[{scope.depth}.{len(scope.nodes)}]"

    def __repr__(self) -> str:
        return self._label

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"scope": None}


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(is_scalar(operand) for operand in operands):
            return NotImplemented
        return apply(ufunc, operands[::-1] if reflected else operands, python=True)

    return method


class Term:
    """A scalar that is computed each time the graph runs.

    Parameters, loop indices and array elements are expressions. They combine with numbers through
    Python's operators and NumPy's ufuncs, by NumPy 2's rules of promotion.

    Attributes
    ----------
    dtype : numpy.dtype
        The type with which the value reaches a kernel.
    weak : bool
        Whether it promotes as a Python number does.
    """

    def __init__(
        self, op: str, args: tuple[Term, ...], dtype: np.dtype, weak: bool = False, data: Any = None
    ) -> None:
        self.op, self.args, self.dtype, self.weak, self.data = op, args, dtype, weak, data
        self.depth: int = 1 + max([arg.depth for arg in args]) if args else 1
        self.params: dict[str, Parameter] = {}
        self.origins: frozenset[Origin] = frozenset([data] if isinstance(data, Origin) else [])
        #: Whether constants and parameters alone decide the value.
        self.on_host: bool = op not in ("index", "element", "load", "bounds", "checked") and all(
            arg.on_host for arg in args
        )
        for arg in args:
            self.params |= arg.params
            self.origins |= arg.origins
        detail = data.tobytes() if op == "const" else data.key if op == "load" else data
        identity = repr((op, dtype.str, weak, detail, [arg.key for arg in args]))
        self.key: bytes = hashlib.blake2b(identity.encode(), digest_size=16).digest()

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __lshift__, __rlshift__ = _operator(np.left_shift), _operator(np.left_shift, True)
    __rshift__, __rrshift__ = _operator(np.right_shift), _operator(np.right_shift, True)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    def __eq__(self, other: Any) -> Any:
        return _operator(np.equal)(self, other)

    def __ne__(self, other: Any) -> Any:
        return _operator(np.not_equal)(self, other)

    def __hash__(self) -> int:
        # A set or a dict of numbers would never find it: `t in {100, 200}` would be false in every pass.
        caller = sys._getframe(1)
        if self.origins and not caller.f_globals.get("__name__", "").startswith("numgraph."):
            self._no_value()
        if is_users_frame(caller) and self.dtype.kind in "biu" and looks_up(caller):
            warn(
                f"{self} is looked up in a set or a dict, where no number will ever match it, whatever "
                "value it is given. To choose by a parameter, use `with g.switch(mode) as s:`."
            )
        return object.__hash__(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Term:
        if method != "__call__" or keywords or ufunc.nout != 1 or not all(map(is_scalar, operands)):
            raise TypeError(
                f"np.{ufunc.__name__} takes an expression only with other scalars, and no keywords"
            )
        return apply(ufunc, operands)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], keywords: Any) -> Any:
        if keywords or not all(map(is_scalar, args)):
            return NotImplemented
        if function is np.where and len(args) == 3:
            return where(*args)
        if function is np.clip and len(args) == 3:
            return apply(np.minimum, (apply(np.maximum, args[:2]), args[2]))
        if function in (np.round, np.around):
            self._no_value()
        return getattr(self, function.__name__) if function in (np.real, np.imag) else NotImplemented

    def astype(self, dtype: Any) -> Term:
        """Convert as NumPy's `astype` does."""
        dtype = check.element_type(dtype)
        if dtype.kind not in "biufc" or self.dtype.kind not in "biufc":
            raise TypeError(f"an expression of type {self.dtype} cannot be converted to {dtype}")
        if self.dtype.kind == "c" and dtype.kind not in "bc":
            raise TypeError(
                f"converting a complex expression to {dtype} would drop a part; use .real or .imag"
            )
        return Term("cast", (self,), dtype)

    @property
    def real(self) -> Term:
        return self._part("real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Term:
        return self._part("imag") if self.dtype.kind == "c" else constant(self.dtype.type(0), self.weak)

    def _part(self, which: str) -> Term:
        return Term(which, (self,), np.dtype(f"f{self.dtype.itemsize // 2}"), self.weak)

    def _no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise NoValueError(
            f"the expression {self} has a value only while the graph runs, so Python cannot use it now. "
            "To branch on it use `with g.when(condition):`; to loop, `g.loop(n, until=...)`; to convert "
            "it, `.astype(dtype)`; for math, min and max, NumPy's functions, such as np.minimum; and to "
            f"index, an array of the graph's. {PRINTING}"
            f"\n  at {user_line()}"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __round__ = __array__ = _no_value

    def __format__(self, spec: str) -> str:
        if spec:
            self._no_value()
        if self.origins and is_users_frame(sys._getframe(1)) and self._is_open():
            warn(f"{self} has a value only while the graph runs, so this text holds its name. {PRINTING}")
        return str(self)

    def _is_open(self) -> bool:
        """Whether it belongs to a loop's first pass, or to no loop."""
        return all(origin.scope is None or origin.scope.model is None for origin in self.origins)

    def _text(self, depth: int) -> str:
        if self.op == "const":
            return str(self.data)
        if self.op in ("param", "index", "element"):
            return self.data if self.op == "param" else "t" if self.op == "index" else "<element>"
        if self.op == "promote":
            return self.args[0]._text(depth)
        name = self.dtype.name if self.op == "cast" else self.op
        return f"{name}({', '.join(arg._text(depth - 1) for arg in self.args) if depth else '...'})"

    def __repr__(self) -> str:
        return self._text(4)


class Parameter(Term):
    """A named scalar that can change between runs. `Graph.param` makes it."""

    def __init__(self, name: str, default: Any) -> None:
        if isinstance(default, Term) or not is_scalar(default):
            raise TypeError(f"the default of parameter {name!r} must be a number, not {check.shown(default)}")
        first = as_expr(default)
        super().__init__("param", (), first.dtype, first.weak, name)
        self.name, self.default = name, first.data
        self.params = {name: self}


def is_scalar(value: Any) -> bool:
    if isinstance(value, np.generic | np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "biufcmM" and value.dtype.char not in "gG"
    return isinstance(value, Term | int | float | complex)


def constant(value: Any, weak: bool = False) -> Term:
    return Term("const", (), value.dtype, weak, value)


def as_expr(value: Any, what: str = "the value") -> Term:
    if isinstance(value, Term):
        return value
    if not is_scalar(value):
        raise TypeError(f"{what} must be a number or an expression, not {check.shown(value)}")
    if isinstance(value, np.generic | np.ndarray):
        return constant(np.asarray(value)[()])
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{what} is {value}, which does not fit in 64 bits")
    number = np.array(value)[()]
    return constant(number, weak=number.dtype.kind != "u")


def promote(value: Term, dtype: np.dtype) -> Term:
    """Convert as NumPy does without being asked: a Python integer that does not fit is an error."""
    if value.dtype == dtype:
        return value
    if value.op != "const":
        return Term("promote", (value,), dtype)
    try:
        with np.errstate(over="ignore"):
            return constant(np.array(value.data.item() if value.weak else value.data, dtype)[()])
    except OverflowError:
        raise ValueError(f"the integer {value.data} does not fit in {dtype}") from None


def condition(value: Any, what: str) -> Term:
    expr = as_expr(value, what)
    return expr if expr.dtype == BOOL else expr.astype(bool)


def whole_number(value: Any, what: str) -> Term:
    """Read an integer, or an integer expression, as int64."""
    expr = as_expr(value, what)
    if expr.dtype.kind not in "iu" and not (expr.dtype == BOOL and expr.op != "const"):
        raise TypeError(f"{what} must be an integer, not {expr.dtype} ({expr}); use // or .astype(int)")
    if expr.dtype == np.uint64:
        # Wrapped into int64, a huge index would count from the end.
        if expr.op != "const":
            expr = apply(np.minimum, (expr, 2**63 - 1))
        elif expr.data >= 2**63:
            raise ValueError(f"{what} is {expr.data}, which does not fit in int64")
    return promote(expr, INT)


def _promoting_type(value: Term) -> Any:
    return _WEAK_TYPES.get(value.dtype.kind, value.dtype) if value.weak else value.dtype


def where(test: Any, a: Any, b: Any) -> Term:
    choices = as_expr(a), as_expr(b)
    dtype = np.result_type(*(x.dtype.type(0).item() if x.weak else x.dtype for x in choices))
    return Term("where", (condition(test, "the condition"), *(promote(x, dtype) for x in choices)), dtype)


def apply(ufunc: np.ufunc, operands: Any, python: bool = False) -> Term:
    """Build `ufunc(*operands)`. With `python`, it was written as an operator."""
    name, args = ufunc.__name__, [as_expr(operand) for operand in operands]
    if max(arg.depth for arg in args) > MAX_DEPTH:
        raise refusal(f"an expression is nested more than {MAX_DEPTH} deep; compute it in a kernel")
    all_weak = all(arg.weak for arg in args)
    if python and all_weak:
        args = _as_python_would(name, args)
    types = [arg.dtype if all_weak else _promoting_type(arg) for arg in args]
    if name in COMPARISONS and all(arg.dtype.kind in "biu" for arg in args):
        # NumPy compares integers by value, even a Python integer that the other type cannot hold.
        types = [arg.dtype for arg in args]
    try:
        *inputs, output = ufunc.resolve_dtypes((*types, None))
    except TypeError as error:
        raise TypeError(f"np.{name} is not defined for {', '.join(str(a.dtype) for a in args)}") from error
    promoted = tuple(promote(arg, dtype) for arg, dtype in zip(args, inputs))
    result = Term(name, promoted, output, python and all_weak, data="operator" if python else None)
    if getattr(np, name, None) is not ufunc:
        raise TypeError(f"{name} is not one of NumPy's ufuncs, so an expression cannot use it")
    if name == "power" and output.kind == "c" and not result.on_host and _is_two(promoted[1]):
        return Term("square", promoted[:1], output, result.weak)
    if not result.on_host and any(dtype.kind not in _ON_DEVICE.get(name, "") for dtype in inputs):
        raise TypeError(f"np.{name} of {inputs[0]} cannot depend on a loop index or an element; use a kernel")
    return result


def _is_two(value: Term) -> bool:
    return value.op == "const" and bool(value.data == 2)


def _as_python_would(name: str, args: list[Term]) -> list[Term]:
    """Python counts with bools as integers, and makes a float of a negative power."""
    if name not in _BITWISE:
        args = [promote(arg, INT) if arg.dtype == BOOL else arg for arg in args]
    if name == "power" and args[1].op == "const" and args[1].dtype == INT and args[1].data < 0:
        args[1] = promote(args[1], FLOAT)
    return args


def substituted(expr: Term, values: Mapping[Origin, Term], done: dict[int, Term] | None = None) -> Term:
    """Replace each loop index and element by its entry in `values`."""
    if not expr.origins:
        return expr
    if isinstance(expr.data, Origin):
        return values[expr.data]
    done = {} if done is None else done
    if id(expr) not in done:
        args = tuple(substituted(arg, values, done) for arg in expr.args)
        done[id(expr)] = Term(expr.op, args, expr.dtype, expr.weak, expr.data)
    return done[id(expr)]


def can_fault(expr: Term) -> bool:
    """Whether this one operation can divide an integer by zero, or overflow where Python would not."""
    if expr.dtype.kind not in "iu":
        return False
    if expr.op == "promote":
        return expr.args[0].weak and expr.args[0].dtype == INT
    if expr.op in ("floor_divide", "remainder", "fmod"):
        return expr.args[1].op != "const" or expr.args[1].data == 0
    return expr.op == "power" or (expr.weak and expr.op in ("multiply", "left_shift"))
