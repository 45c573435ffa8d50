"""Restates Numba's signed `%` and `//`, with the same values, so that a constant divisor makes them cheap.

Numba divides in 64 bits and then corrects the signs. NVVM cannot see that the remainder is never
negative, that 32 bits would do, or that a power of two needs only a mask. A third of the instructions of
a periodic stencil would go to that.
"""

from __future__ import annotations

import re

from numgraph._llvm.writer import Function, Module, Value

_NAME = r'%"[^"\n]*"'
_DIVISION = re.compile(
    rf"  (?P<quotient>{_NAME}) = sdiv i64 (?P<x>[^,\n]+), (?P<y>[^,\n]+)\n"
    rf"  (?P<remainder>{_NAME}) = srem i64 (?P=x), (?P=y)\n"
    rf"  (?P<signs>{_NAME}) = xor i64 (?P=y), (?P=remainder)\n"
    rf"  (?P<differ>{_NAME}) = icmp slt i64 (?P=signs), 0\n"
    rf"  (?P<left>{_NAME}) = icmp ne i64 (?P=remainder), 0\n"
    rf"  (?P<corrects>{_NAME}) = and i1 (?P=left), (?P=differ)\n"
)
_RESTATED = r"""  \g<signs> = call {i64, i64} @"ng_divmod"(i64 \g<x>, i64 \g<y>)
  \g<quotient> = extractvalue {i64, i64} \g<signs>, 0
  \g<remainder> = extractvalue {i64, i64} \g<signs>, 1
  \g<corrects> = icmp ne i32 0, 0
"""


def _floored(f: Function, x: Value, y: Value) -> list[Value]:
    left = f.op("srem", x, y)
    wrong = f.op("and", f.op("icmp ne", left, 0), f.op("icmp slt", f.op("xor", left, y), 0))
    down = f.convert("sext", wrong, x.type)
    return [f.op("add", f.op("sdiv", x, y), down), f.op("add", left, f.op("and", y, down))]


def _definition() -> str:
    f = Module().helper("ng_divmod", "{i64, i64}", ["i64", "i64"])
    x, y = f.args
    last = f.op("sub", y, 1)
    small = f.op("icmp ult", last, 2**31 - 1)
    one_bit = f.op("and", small, f.op("icmp eq", f.op("and", y, last), 0))
    masked = f.op("and", x, last)
    f.ret_if(one_bit, f.struct([f.op("ashr", x, f.call("i64", "llvm.ctpop.i64", last)), masked]))
    wide = f.fresh("wide")
    f.break_unless(f.op("and", small, f.op("icmp eq", f.op("lshr", f.op("add", x, 2**31), 32), 0)), wide)
    quotient, remainder = _floored(f, f.convert("trunc", x, "i32"), f.convert("trunc", y, "i32"))
    f.ret(f.struct([f.convert("sext", quotient, "i64"), f.convert("zext", remainder, "i64")]))
    f.label(wide)
    f.ret(f.struct(_floored(f, x, y)))
    return str(f)


def with_foldable_modulo(text: str) -> str:
    text, count = _DIVISION.subn(_RESTATED, text)
    if not count:
        return text
    declared = "" if '@"llvm.ctpop.i64"' in text else 'declare i64 @"llvm.ctpop.i64"(i64)'
    return "\n".join([text, _definition(), declared])
