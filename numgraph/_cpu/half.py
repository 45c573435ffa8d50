"""float16 on the host. Numba reaches it through C++ shims, whose text says what each one does."""

from __future__ import annotations

import re

from numgraph._cpu import libdevice
from numgraph._kernel.code import Code
from numgraph._llvm import model
from numgraph._llvm.model import Builder, Instruction
from numgraph._llvm.writer import Function, Value, i32, i64

_BINARY = {
    "+": "fadd",
    "-": "fsub",
    "*": "fmul",
    "/": "fdiv",
    "hadd": "fadd",
    "hsub": "fsub",
    "hmul": "fmul",
    "hdiv": "fdiv",
}
_COMPUTES = {"fadd", "fsub", "fmul", "fdiv", "frem", "fneg", "fcmp", "fpext", "fptrunc"}
_COMPUTES |= {"sitofp", "uitofp", "fptosi", "fptoui"}
_COMPARE = {"==": "oeq", "!=": "une", "<": "olt", "<=": "ole", ">": "ogt", ">=": "oge"}
_COMPARE |= {"heq": "oeq", "hne": "one", "hlt": "olt", "hle": "ole", "hgt": "ogt", "hge": "oge"}
_LIBM = (
    "sin",
    "cos",
    "tanh",
    "log",
    "log2",
    "log10",
    "exp",
    "exp2",
    "exp10",
    "sqrt",
    "floor",
    "ceil",
    "rint",
    "trunc",
)
_RENAMED = {"habs": "fabs", "hmax": "fmax", "hmin": "fmin", "hfma": "fma"} | {
    "h" + name: name for name in _LIBM
}


def widen(f: Function, bits: Value) -> Value:
    """Convert a float16's bits to a double."""
    wide = f.convert("zext", bits, "i64")
    size = f.op("shl", f.op("and", wide, 0x7FFF), 42)
    finite = f.op(
        "fmul", f.convert("bitcast", size, "double"), libdevice.number(Value("double", ""), 2.0**1008)
    )
    special = f.op("icmp uge", size, 0x7C00 << 42)
    result = f.select(special, f.op("or", size, 0x7FF << 52), f.convert("bitcast", finite, "i64"))
    return f.convert("bitcast", f.op("or", result, f.op("shl", f.op("lshr", wide, 15), 63)), "double")


def narrow(f: Function, x: Value) -> Value:
    """Round a float or a double to a float16's bits, ties to even."""
    x = f.convert("fpext", x, "double")
    size = libdevice.intrinsic(f, "fabs", x)
    scaled = f.convert("bitcast", size, "i64")
    # Rebias the exponent and round the significand from 52 bits to 10.
    rounded = f.op("add", f.op("add", scaled, 2**41 - 1), f.op("and", f.op("lshr", scaled, 42), 1))
    normal = libdevice.intrinsic(f, "umin", f.op("sub", f.op("lshr", rounded, 42), 1008 << 10), i64(0x7C00))
    steps = libdevice.intrinsic(f, "rint", f.op("fmul", size, libdevice.number(x, 2.0**24)))
    result = f.select(
        f.op("fcmp olt", size, libdevice.number(x, 2.0**-14)),
        f.call("i64", "llvm.fptoui.sat.i64.f64", steps),
        normal,
    )
    sign = f.op("shl", f.op("lshr", f.convert("bitcast", x, "i64"), 63), 15)
    return f.convert("trunc", f.select(f.op("fcmp uno", x, x), i64(0x7FFF), f.op("or", result, sign)), "i16")


def convert(f: Function, ptx: str, returns: str, x: Value) -> Value:
    """Implement `cvt.<rounding>.<to>.<from>`, where one side is f16."""
    *_, to, source = ptx.split(".")
    if to == "f16":
        return narrow(
            f, x if source[0] == "f" else f.convert("sitofp" if source[0] == "s" else "uitofp", x, "double")
        )
    wide = widen(f, x)
    if to[0] == "f":
        return f.convert("fptrunc", wide, returns)
    whole = libdevice.intrinsic(f, "rint" if ".rni." in ptx else "trunc", wide)
    return f.call(returns, f"llvm.fpto{'s' if to[0] == 's' else 'u'}i.sat.{returns}.f64", whole)


def _compute(f: Function, op: str, values: list[Value]) -> Value | None:
    x, one = values[0], libdevice.number(values[0], 1)
    if len(values) == 2 and op in _BINARY:
        return f.op(_BINARY[op], *values)
    if op in _COMPARE:
        return f.op("fcmp " + _COMPARE[op], *values)
    if op in ("-", "hneg", "+"):
        return x if op == "+" else f.let("double", f"fneg {x}")
    if op in ("hrcp", "hrsqrt"):
        return f.op("fdiv", one, x if op == "hrcp" else libdevice.libm(f, "sqrt", x))
    if op == "hisnan":
        return f.op("fcmp uno", x, x)
    return libdevice.libm(f, _RENAMED[op], *values) if op in _RENAMED else None


def shim(f: Function, name: str, args: list[Value], code: Code | None) -> Value | None:
    """Write the body of one of Numba's shims, if it works on float16 alone."""
    source = "\n".join(piece.data.decode() for piece in (code.links if code else ()) if piece.builtin)
    head = rf"{re.escape(name)}\((__half|bool) &retval((?: ?, __half\* \w+)+)\)"
    match = re.search(head + r" {\s*retval = (?:operator|__)?([^(]+)\(", source)
    result = match and _compute(f, match[3], [widen(f, f.load("i16", pointer)) for pointer in args[1:]])
    if not result:
        return None
    f.store(f.convert("zext", result, "i8") if result.type == "i1" else narrow(f, result), args[0])
    return i32(0)


def in_doubles(module: model.Module, old: Instruction) -> list[Instruction] | None:
    """Restate an operation on LLVM's own `half`, for which many hosts have no instruction and no library."""
    types = {old.type, *(value.type for value in old.operands)}
    if "half" not in types or old.opcode not in _COMPUTES:
        return None
    b, name, narrows = Builder(module, "ng.half"), old.name, old.type == "half"
    old.operands = [
        b.call("double", "ptx.cvt.f64.f16", b.let("bitcast", "i16", v)) if v.type == "half" else v
        for v in old.operands
    ]
    old.name, old.type = module.fresh("ng.half"), "double" if narrows else old.type
    if old.opcode in ("fpext", "fptrunc"):
        widths = old.operands[0].type, old.type
        old.opcode = "bitcast" if widths[0] == widths[1] else "fpext" if widths[0] == "float" else "fptrunc"
    b.made.append(old)
    if narrows:
        b.let("bitcast", "half", b.call("i16", "ptx.cvt.rn.f16.f64", old.value))
    b.made[-1].name = name
    return b.made
