"""NVIDIA's libdevice, through the host's libm and LLVM's intrinsics."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
import re
import struct
from collections.abc import Callable

from numgraph._llvm.writer import Function, Value

_SUFFIX = {"float": "f32", "double": "f64", "i32": "i32", "i64": "i64"}
_IN_LLVM = {
    name: name for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "nearbyint", "copysign", "fma")
}
_IN_LLVM |= {
    "fmin": "minnum",
    "fmax": "maxnum",
    "fsqrt_rn": "sqrt",
    "dsqrt_rn": "sqrt",
    "fma_rn": "fma",
    "fmaf_rn": "fma",
}
_IN_LLVM |= {
    "brev": "bitreverse",
    "brevll": "bitreverse",
    "min": "smin",
    "max": "smax",
    "llmin": "smin",
    "llmax": "smax",
}
_IN_LLVM |= {"umin": "umin", "umax": "umax", "ullmin": "umin", "ullmax": "umax"}


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)


def number(like: Value, value: float) -> Value:
    exact = struct.unpack("f", struct.pack("f", value))[0] if like.type == "float" else value
    return Value(like.type, "0x" + struct.pack(">d", exact).hex())


def intrinsic(f: Function, name: str, *args: Value) -> Value:
    return f.call(args[0].type, f"llvm.{name}.{_SUFFIX[args[0].type]}", *args)


def libm(f: Function, name: str, *args: Value) -> Value:
    _libm()
    return f.call(args[0].type, name + "f" * (args[0].type == "float"), *args)


def _power(f: Function, x: Value, n: Value) -> Value:
    """Multiply as libdevice does, by repeated squaring."""
    left, base, result = (
        f.variable("i32", f.select(f.op("icmp slt", n, 0), f.op("mul", n, -1), n)),
        f.variable(x.type, x),
        f.variable(x.type, number(x, 1)),
    )
    with f.forever() as end:
        bits, square, product = f.load("i32", left), f.load(x.type, base), f.load(x.type, result)
        f.break_unless(f.op("icmp ne", bits, 0), end)
        f.store(f.select(f.convert("trunc", bits, "i1"), f.op("fmul", product, square), product), result)
        f.store(f.op("fmul", square, square), base)
        f.store(f.op("lshr", bits, 1), left)
    product = f.load(x.type, result)
    return f.select(f.op("icmp slt", n, 0), f.op("fdiv", number(x, 1), product), product)


def _high_half(f: Function, extend: str, a: Value, b: Value) -> Value:
    width = int(a.type[1:])
    product = f.op("mul", *(f.convert(extend, x, f"i{2 * width}") for x in (a, b)))
    return f.convert("trunc", f.op("lshr", product, width), a.type)


def _first_set(f: Function, x: Value) -> Value:
    return f.select(f.op("icmp eq", x, 0), x, f.op("add", intrinsic(f, "cttz", x, Value("i1", "0")), 1))


_Rule = Callable[..., Value]
_RULES: dict[str, _Rule] = {
    "isnan[df]": lambda f, x: f.op("fcmp uno", x, x),
    "isinf[df]": lambda f, x: f.op("fcmp oeq", intrinsic(f, "fabs", x), number(x, math.inf)),
    "isfinited|finitef": lambda f, x: f.op("fcmp olt", intrinsic(f, "fabs", x), number(x, math.inf)),
    "signbit[df]": lambda f, x: f.op("fcmp olt", intrinsic(f, "copysign", number(x, 1), x), number(x, 0)),
    **{
        f"[fd]{op}_rn": functools.partial(lambda op, f, a, b: f.op("f" + op, a, b), op)
        for op in ("add", "sub", "mul", "div")
    },
    "fast_fdividef": lambda f, a, b: f.op("fdiv", a, b),
    "[fd]rcp_rn": lambda f, x: f.op("fdiv", number(x, 1), x),
    "rsqrtf?|frsqrt_rn": lambda f, x: f.op("fdiv", number(x, 1), intrinsic(f, "sqrt", x)),
    "rcbrtf?": lambda f, x: f.op("fdiv", number(x, 1), libm(f, "cbrt", x)),
    "normcdff?": lambda f, x: f.op(
        "fmul", libm(f, "erfc", f.op("fmul", x, number(x, -math.sqrt(0.5)))), number(x, 0.5)
    ),
    "saturatef": lambda f, x: intrinsic(f, "minnum", intrinsic(f, "maxnum", x, number(x, 0)), number(x, 1)),
    "powif?": _power,
    "popc(ll)?": lambda f, x: intrinsic(f, "ctpop", x),
    "clz(ll)?": lambda f, x: intrinsic(f, "ctlz", x, Value("i1", "0")),
    "ffs(ll)?": _first_set,
    "(ll)?abs": lambda f, x: intrinsic(f, "abs", x, Value("i1", "0")),
    "mul(64)?hi": lambda f, a, b: _high_half(f, "sext", a, b),
    "umul(64)?hi": lambda f, a, b: _high_half(f, "zext", a, b),
    r"\w+_as_\w+": lambda f, x: f.convert(
        "bitcast", x, {"float": "i32", "i32": "float", "double": "i64", "i64": "double"}[x.type]
    ),
}


def implement(f: Function, name: str, returns: str, args: list[Value]) -> Value | None:
    """Write the body of `__nv_<name>` and return its result, or `None` if the host has no such thing."""
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, name):
            result = rule(f, *args)
            return f.convert("zext" if result.type == "i1" else "trunc", result, returns)
    name = name.removeprefix("fast_")
    plain = name[:-1] if args and args[0].type == "float" and name.endswith("f") else name
    if plain in _IN_LLVM:
        return intrinsic(f, _IN_LLVM[plain], *args)
    return f.call(returns, name, *args) if hasattr(_libm(), name) else None
