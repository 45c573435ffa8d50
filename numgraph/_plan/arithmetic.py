"""NumPy's scalar operations, spelled in the few instructions that an entry has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numgraph._graph.expr import COMPARISONS, LIBDEVICE, Term, can_fault
from numgraph._kernel.faults import Fault
from numgraph._kernel.stub import Instruction

_COMPARE = dict(zip(COMPARISONS, ("lt", "le", "gt", "ge", "eq", "ne")))
_PLAIN = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_PLAIN |= {f"{family}_{op}": op for family in ("bitwise", "logical") for op in ("and", "or", "xor")}
_ON_BOOLS = {"add": "or", "multiply": "and"}
_TO_RADIANS = {"deg2rad": True, "radians": True, "rad2deg": False, "degrees": False}

#: A value is the position of its instruction. A complex value is two.
Parts = tuple[int, ...]


def kind_of(dtype: np.dtype) -> str:
    """Return the kind that holds `dtype`, or each part of it."""
    if dtype.kind == "c":
        return f"f{dtype.itemsize // 2}"
    return "i8" if dtype.kind in "mM" else f"{dtype.kind}{dtype.itemsize}"


class Arithmetic:
    """A list of instructions that is being written."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        #: What may go wrong in the values made so far: when, the fault's code, an index and a size.
        self.faults: list[tuple[int, int, int, int]] = []
        self._literals: dict[tuple[str, Any], int] = {}

    def emit(self, op: str, kind: str, *args: int, data: Any = None) -> int:
        self.instructions.append(Instruction(op, kind, args, data))
        return len(self.instructions) - 1

    def kind(self, value: int) -> str:
        return self.instructions[value].kind

    def literal(self, kind: str, number: Any) -> int:
        if (kind, number) not in self._literals:
            self._literals[kind, number] = self.emit("literal", kind, data=number)
        return self._literals[kind, number]

    def like(self, value: int, number: Any) -> int:
        return self.literal(self.kind(value), number)

    def op(self, op: str, a: int, b: int) -> int:
        return self.emit(op, "b1" if op in _COMPARE.values() else self.kind(a), a, b)

    def test(self, op: str, a: int, number: Any) -> int:
        return self.op(op, a, self.like(a, number))

    def select(self, condition: int, a: int, b: int) -> int:
        return self.emit("select", self.kind(a), condition, a, b)

    def negated(self, condition: int) -> int:
        return self.test("xor", condition, 1)

    def fault(self, when: int, code: Fault) -> None:
        zero = self.literal("i8", 0)
        self.faults.append((when, self.literal("i8", int(code)), zero, zero))

    def cast(self, value: int, kind: str) -> int:
        old = self.kind(value)
        if old == kind:
            return value
        if old == "f2" and kind not in ("f4", "f8"):
            return self.cast(self.cast(value, "f4"), kind)
        if kind == "b1":
            return self.test("ne", value, 0)
        if kind == "f2" and old[0] != "f":
            value = self.cast(value, "f8")
        elif old[0] == "f" and kind[0] in "iu" and kind[1] != "8":
            value = self.cast(value, "i8")
        return self.emit("cast", kind, value)

    def math(self, name: str, *args: int) -> int:
        """Call libdevice in double precision, which rounds a float32 result as the host's libm does."""
        return self.cast(
            self.emit("math", "f8", *(self.cast(arg, "f8") for arg in args), data=name), self.kind(args[0])
        )

    def convert(self, parts: Parts, dtype: np.dtype) -> Parts:
        kind = kind_of(dtype)
        if dtype.kind == "c":
            return (*(self.cast(part, kind) for part in parts), self.literal(kind, 0))[:2]
        converted = [self.cast(part, kind) for part in parts]
        return (self.op("or", *converted) if len(parts) == 2 else converted[0],)

    def apply(self, expr: Term, args: list[Parts]) -> Parts:
        """Write one operation of an expression, whose operands are written."""
        op = expr.op
        if op in ("cast", "promote"):
            if can_fault(expr):
                limits, value = np.iinfo(expr.dtype), args[0][0]
                outside = self.op(
                    "or",
                    self.test("lt", value, limits.min),
                    self.test("gt", value, min(limits.max, 2**63 - 1)),
                )
                self.fault(outside, Fault.OVERFLOW)
            return self.convert(args[0], expr.dtype)
        if op == "where":
            return tuple(self.select(args[0][0], a, b) for a, b in zip(args[1], args[2]))
        if op.startswith("logical_"):
            args = [self.convert(arg, expr.dtype) for arg in args]
        if len(args[0]) == 2:
            return self._complex(op, args[0], args[-1])
        # NumPy computes with float16 in float32.
        values = [self.cast(value, "f4") if self.kind(value) == "f2" else value for (value,) in args]
        result = self._real(expr, values[0], values[-1])
        return (self.cast(result, kind_of(expr.dtype)),)

    def _real(self, expr: Term, a: int, b: int) -> int:
        op, kind = expr.op, self.kind(a)
        if op in _COMPARE:
            return self._compare(_COMPARE[op], a, b)
        if op in ("minimum", "maximum", "fmin", "fmax"):
            nan = a if op.endswith("imum") else b
            return self.select(
                self.op("or", self.op("le" if "min" in op else "ge", a, b), self.op("ne", nan, nan)), a, b
            )
        if op in ("positive", "conjugate"):
            return a
        if op == "square":
            return self.op("mul", a, a)
        if kind == "b1" and op in _ON_BOOLS:
            return self.op(_ON_BOOLS[op], a, b)
        if can_fault(expr) and expr.weak and op in ("multiply", "left_shift", "power"):
            self._check_overflow(op, self.cast(a, "f8"), self.cast(b, "f8"))
        if op in _PLAIN:
            return self.op(_PLAIN[op], a, b)
        return self._float(expr, a, b) if kind[0] == "f" else self._integer(expr, a, b)

    def _compare(self, op: str, a: int, b: int) -> int:
        if self.kind(a) == self.kind(b):
            return self.op(op, a, b)
        # An int64 with a uint64: a negative one is the smaller, and otherwise both fit uint64.
        signed_first = self.kind(a) == "i8"
        if_negative = op == "ne" or op in (("lt", "le") if signed_first else ("gt", "ge"))
        unsigned = self.op(op, self.cast(a, "u8"), self.cast(b, "u8"))
        return self.select(
            self.test("lt", a if signed_first else b, 0), self.literal("b1", if_negative), unsigned
        )

    def _check_overflow(self, op: str, x: int, y: int) -> None:
        size = (
            self.math("pow", x, y)
            if op == "power"
            else self.op("mul", x, y if op == "multiply" else self.math("exp2", y))
        )
        self.fault(self.test("ge", self.math("fabs", size), 2.0**63), Fault.OVERFLOW)

    def _integer(self, expr: Term, a: int, b: int) -> int:
        op, zero = expr.op, self.like(a, 0)
        if op in ("floor_divide", "remainder", "fmod"):
            return self._divide_integers(expr, a, b)
        if op in ("left_shift", "right_shift"):
            too_far = self.test("ge", self.cast(b, "u8"), 8 * int(self.kind(a)[1]))
            shifted = self.op("shl" if op == "left_shift" else "shr", a, self.select(too_far, zero, b))
            beyond = (
                zero if op == "left_shift" else self.select(self.test("lt", a, 0), self.like(a, -1), zero)
            )
            return self.select(too_far, beyond, shifted)
        if op == "power":
            negative = self.test("lt", b, 0)
            code, unused = self.literal("i8", int(Fault.NEGATIVE_POWER)), self.literal("i8", 0)
            self.faults.insert(0, (negative, code, unused, unused))
            return self.emit(
                "power", "i8", self.cast(a, "i8"), self.cast(self.select(negative, zero, b), "i8")
            )
        results: dict[str, Callable[[], int]] = {
            "negative": lambda: self.op("sub", zero, a),
            "absolute": lambda: self.select(self.test("lt", a, 0), self.op("sub", zero, a), a),
            "sign": lambda: self._sign(a),
            **dict.fromkeys(["invert", "logical_not"], lambda: self.test("xor", a, -1)),
            **dict.fromkeys(["floor", "ceil", "trunc"], lambda: a),
            **dict.fromkeys(["isnan", "isinf", "isfinite"], lambda: self.literal("b1", op == "isfinite")),
        }
        return results[op]()

    def _sign(self, a: int) -> int:
        rest = self.select(self.test("eq", a, 0), self.like(a, 0), a)
        return self.select(
            self.test("gt", a, 0), self.like(a, 1), self.select(self.test("lt", a, 0), self.like(a, -1), rest)
        )

    def _divide_integers(self, expr: Term, a: int, b: int) -> int:
        by_zero = self.test("eq", b, 0)
        if can_fault(expr):
            self.fault(by_zero, Fault.ZERO_DIVISION)
        # The host's divide instruction traps on the least integer divided by -1.
        flips = self.op("and", self.test("lt", b, 0), self.test("eq", b, -1))
        divisor = self.select(self.op("or", by_zero, flips), self.like(b, 1), b)
        quotient = self.select(flips, self.op("sub", self.like(a, 0), a), self.op("div", a, divisor))
        rest = self.op("rem", a, divisor)
        if expr.op == "fmod":
            return rest
        wraps = self._wraps(rest, b)
        if expr.op == "remainder":
            return self.select(wraps, self.op("add", rest, b), rest)
        return self.select(wraps, self.test("sub", quotient, 1), quotient)

    def _wraps(self, rest: int, b: int) -> int:
        """Whether a truncated division's remainder has the wrong sign for a floored one."""
        return self.op(
            "and", self.test("ne", rest, 0), self.op("ne", self.test("lt", rest, 0), self.test("lt", b, 0))
        )

    def _divide_floats(self, op: str, a: int, b: int) -> int:
        rest, zero = self.math("fmod", a, b), self.like(a, 0)
        wraps = self._wraps(rest, b)
        if op == "remainder":
            floored = self.select(wraps, self.op("add", rest, b), rest)
            return self.select(self.test("eq", rest, 0), self.math("copysign", zero, b), floored)
        ratio, exact = self.op("div", a, b), self.op("div", self.op("sub", a, rest), b)
        exact = self.select(wraps, self.test("sub", exact, 1), exact)
        whole = self.math("floor", exact)
        whole = self.select(
            self.test("gt", self.op("sub", exact, whole), 0.5), self.test("add", whole, 1), whole
        )
        whole = self.select(self.test("eq", exact, 0), self.math("copysign", zero, ratio), whole)
        return self.select(self.test("eq", b, 0), ratio, whole)

    def _negative(self, a: int) -> int:
        width = self.kind(a)[1]
        return self.emit(
            "bits",
            self.kind(a),
            self.test("xor", self.emit("bits", "i" + width, a), -(2 ** (8 * int(width) - 1))),
        )

    def _float(self, expr: Term, a: int, b: int) -> int:
        op = expr.op
        if op in ("floor_divide", "remainder"):
            return self._divide_floats(op, a, b)
        if op in ("power", "float_power"):
            # The device's pow is not always rounded correctly, and the host's is for these.
            exponent = expr.args[1].data if expr.args[1].op == "const" else None
            if exponent in (2, -1):
                return self.op("mul", a, a) if exponent == 2 else self.op("div", self.like(a, 1), a)
            return self.math("pow", a, b)
        if op in _TO_RADIANS:
            pi, half_turn = (np.dtype(self.kind(a)).type(x) for x in (math.pi, 180))
            return self.test("mul", a, float(pi / half_turn if _TO_RADIANS[op] else half_turn / pi))
        results: dict[str, Callable[[], int]] = {
            "negative": lambda: self._negative(a),
            "absolute": lambda: self.math("fabs", a),
            "reciprocal": lambda: self.op("div", self.like(a, 1), a),
            "sign": lambda: self._sign(a),
            "signbit": lambda: self.test("lt", self.emit("bits", "i" + self.kind(a)[1], a), 0),
            **dict.fromkeys(["isnan", "isinf", "isfinite"], lambda: self._classify(op, a)),
        }
        return results[op]() if op in results else self.math(LIBDEVICE.get(op, op), *(a, b)[: len(expr.args)])

    def _classify(self, op: str, a: int) -> int:
        if op == "isnan":
            return self.op("ne", a, a)
        return self.test("eq" if op == "isinf" else "lt", self.math("fabs", a), math.inf)

    def _complex(self, op: str, a: Parts, b: Parts) -> Parts:
        (x, y), (u, v), do = a, b, self.op
        results: dict[str, Callable[[], Parts]] = {
            "real": lambda: (x,),
            "imag": lambda: (y,),
            "positive": lambda: a,
            "negative": lambda: (self._negative(x), self._negative(y)),
            "conjugate": lambda: (x, self._negative(y)),
            "absolute": lambda: (self.math("hypot", x, y),),
            "add": lambda: (do("add", x, u), do("add", y, v)),
            "subtract": lambda: (do("sub", x, u), do("sub", y, v)),
            "divide": lambda: self._divide_complex(a, b),
            "exp": lambda: tuple(do("mul", self.math("exp", x), self.math(f, y)) for f in ("cos", "sin")),
            "equal": lambda: (do("and", do("eq", x, u), do("eq", y, v)),),
            "not_equal": lambda: (do("or", do("ne", x, u), do("ne", y, v)),),
        }
        if op in ("multiply", "square"):
            return do("sub", do("mul", x, u), do("mul", y, v)), do("add", do("mul", x, v), do("mul", y, u))
        if op in ("isnan", "isinf", "isfinite"):
            return (do("and" if op == "isfinite" else "or", self._classify(op, x), self._classify(op, y)),)
        return results[op]()

    def _divide_complex(self, a: Parts, b: Parts) -> Parts:
        """Smith's method, which scales by the divisor's larger part."""
        (x, y), (u, v), do = a, b, self.op
        size = self.math("fabs", u)
        wide = do("ge", size, self.math("fabs", v))
        large, small = self.select(wide, u, v), self.select(wide, v, u)
        ratio = do("div", small, large)
        scale = do("div", self.like(u, 1), do("add", large, do("mul", small, ratio)))
        x_part, y_part = do("mul", x, ratio), do("mul", y, ratio)
        real = self.select(wide, do("add", x, y_part), do("add", x_part, y))
        imag = self.select(wide, do("sub", y, x_part), do("sub", y_part, x))
        by_zero = self.test("eq", large, 0)
        return tuple(
            self.select(by_zero, do("div", top, size), do("mul", part, scale))
            for top, part in zip(a, (real, imag))
        )
