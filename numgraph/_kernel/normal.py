"""The normal form of a kernel, which every front end produces and every later stage reads.

These hold for it:

- One function, `i32 symbol(thread, parameters...)`, has all calls inlined, unless one recurses. It returns a
  status. `thread` holds the twelve index registers, the address of each captured array, and each number that
  comes from a closure.
- LLVM has cleaned it, but has not touched the order of its floating-point arithmetic. Each product and sum
  has a name that begins with its site, which the copies that unrolling made share.
- A bounds check is a call of `CHECK`, a floored division is one of `DIVMOD`, and barriers and the rest
  of NVVM's intrinsics are calls of `nvvm.*`.
- Integers wrap, a shift by any count is defined, and a conversion from a float saturates, at no fewer than
  16 bits.
- All dynamic shared arrays are one variable, as they are one memory.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable

from numgraph._llvm import flow
from numgraph._llvm.model import Builder, Instruction, Module
from numgraph._llvm.passes import Unit, size_of
from numgraph._llvm.writer import Value, i64, struct_type

REGISTERS = tuple(f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz")
#: `void (i64 index, i64 size, i64 number)`, and `{i64, i64} (i64 x, i64 y)`, which gives Python's `divmod`.
CHECK, DIVMOD = "ng_check", "ng_divmod"
#: `i32 ()`, which gives 0 in a way that no compiler can see through. Only pinned code has it.
OPAQUE_ZERO = "ng_zero"
ARITHMETIC = ("fadd", "fsub", "fmul")
FLOATS = ("float", "double")
SHARED_SPACE = 3

_PURE = "nounwind willreturn memory(none)"
_SITE = re.compile(r"%ng\.site(\d+)_")
_MASK = "ng.masked."
#: The type at whose ends a conversion from a float saturates. For a byte, a GPU keeps the low bits of 16.
_CONVERTED = {"i8": "i16", "i16": "i16", "i32": "i32", "i64": "i64"}
#: All of libdevice is pure but for the functions that return through a pointer.
_PURE_CALLS = re.compile(rf"__nv_|{DIVMOD}|{OPAQUE_ZERO}|nvvm\.read\.ptx\.sreg\.(warpsize|laneid)$")
_SIMPLIFY = ("sroa", "sccp", "aggressive_dce")
#: Jumps are threaded first. Otherwise the counter of a `range` would become a select, which hides its length.
_COMBINE = (
    *("instruction_combine", "sroa") * 2,
    "jump_threading",
    "simplify_cfg",
    "instruction_combine",
    "sroa",
)
#: A loop whose length is a literal is unrolled up to so many passes and instructions, in so many rounds.
_MOST_TRIPS, _MOST_UNROLLED, _MOST_LEVELS = 64, 6000, 10
_UNROLL = ("loop_unroll", "instruction_combine", "simplify_cfg", "sroa", "new_gvn", "simplify_cfg")
#: LLVM would spell out a store for each element of a large local array, which takes minutes.
_LARGE_ARRAY = re.compile(r"\[\d{3,} x ")


def thread_type(captured: int, closure: Iterable[str] = ()) -> str:
    return struct_type(["i32"] * len(REGISTERS) + ["i8*"] * captured + [*closure])


def site_of(instruction: Instruction) -> int | None:
    """Return the number of the product or the sum, in the source, that this one is a copy of."""
    match = _SITE.match(instruction.name or "")
    return int(match[1]) if match and instruction.opcode in ARITHMETIC else None


def _saturated(module: Module, old: Instruction) -> list[Instruction]:
    b, (x,), type_ = Builder(module, "ng.converted"), old.operands, _CONVERTED[old.type]
    if x.type == "half":
        x = b.let("fpext", "float", x)
    whole = b.call(type_, f"llvm.{old.opcode}.sat.{type_}.{'f32' if x.type == 'float' else 'f64'}", x)
    if type_ != old.type:
        b.let("trunc", old.type, whole)
    b.made[-1].name = old.name
    return b.made


def _defined(module: Module, old: Instruction) -> list[Instruction] | None:
    """Give a GPU's result to what LLVM leaves undefined, and so would treat anew in each surrounding."""
    if old.opcode in ("add", "sub", "mul") and old.flags == ("nsw",):
        old.flags = ()
    elif old.opcode in ("fptosi", "fptoui") and old.type in _CONVERTED:
        return _saturated(module, old) if old.operands[0].type in (*FLOATS, "half") else None
    elif old.opcode in ("shl", "lshr", "ashr") and old.type[0] == "i":
        # A count past the width shifts every bit out.
        (x, count), last = old.operands, Value(old.type, str(int(old.type[1:]) - 1))
        fits = Instruction(module.fresh("ng.shift"), "icmp", "i1", [count, last], ("ule",))
        shifted = Instruction(module.fresh("ng.shift"), old.opcode, old.type, [x, count])
        signs = Instruction(module.fresh("ng.shift"), "ashr", old.type, [x, last])
        rest = signs.value if old.opcode == "ashr" else Value(old.type, "0")
        return [
            fits,
            shifted,
            signs,
            Instruction(old.name, "select", old.type, [fits.value, shifted.value, rest]),
        ]
    return None


def _prepare(module: Module) -> None:
    """Tell LLVM what it cannot know about a GPU."""

    def change(instruction: Instruction) -> list[Instruction] | None:
        if instruction.opcode == "store" and instruction.operands[0].name == "zeroinitializer":
            array, pointer = instruction.operands
            if _LARGE_ARRAY.match(array.type):
                arguments = pointer, Value("i8", "0"), i64(size_of(array.type)), Value("i1", "false")
                return [module.call(None, "void", "llvm.memset.p0.i64", *arguments)]
        return _defined(module, instruction)

    module.rewrite(change)
    module.expand_constants("ng.constant")
    dynamic = [
        v.name for v in module.variables.values() if v.space == SHARED_SPACE and "external" in v.linkage
    ]
    for function in module.defined:
        function.attributes = ""
        # Around a variable that is made later, inlining saves and restores the stack pointer.
        fixed = [i for i in function.instructions() if i.opcode == "alloca" and "%" not in repr(i.operands)]
        function.rewrite(dict.fromkeys(fixed, ()).get)
        function.prepend(fixed)
        function.substitute(dict(zip(dynamic[1:], dynamic[:1] * len(dynamic))))
    declare_effects(module)


def declare_effects(module: Module) -> None:
    for name, function in module.functions.items():
        if name == CHECK:
            function.attributes = "nounwind memory(inaccessiblemem: readwrite)"
        elif _PURE_CALLS.match(name) and all(p.type != "ptr" for p in function.parameters):
            function.attributes = _PURE
        elif not name.startswith("llvm."):
            function.attributes = "convergent nounwind"


def inlined(module: Module, symbol: str) -> Module:
    """Take the first step, after which the arithmetic is as the front end wrote it, and has its sites."""
    _prepare(module)
    # The checks do not return yet, so LLVM would conclude that a call of a function from itself cannot fail.
    passes = [name for name in _SIMPLIFY if name != "sccp" or not flow.recurses(module)]
    module = Unit(module).run(["sroa"]).inline_into(symbol).run(passes).model()
    for function in module.defined:
        names = {}
        for instruction in function.instructions():
            if instruction.opcode == "fsub" and instruction.operands[0].name == "-0.000000e+00":
                instruction.opcode, instruction.operands = "fneg", instruction.operands[1:]
            elif instruction.opcode in ARITHMETIC and instruction.type in FLOATS:
                assert instruction.name is not None
                names[instruction.name] = instruction.name = module.fresh("ng.site").replace("e.", "e") + "_"
        function.substitute(names)
    return module


def _literals(call: Instruction) -> list[int]:
    """Return its first two operands if both are literals."""
    numbers = [number for number in map(flow.literal, call.operands[:2]) if number is not None]
    return numbers if len(numbers) == 2 else []


def _passes_always(check: Instruction) -> bool:
    return bool(numbers := _literals(check)) and 0 <= numbers[0] < numbers[1]


def _step(module: Module, passes: Iterable[str]) -> Module:
    module.rewrite(lambda each: [] if each.callee == CHECK and _passes_always(each) else None)
    for function in module.defined:
        calls = {
            each.value.name: _literals(each) for each in function.instructions() if each.callee == DIVMOD
        }
        known = {name: divmod(xy[0], xy[1]) for name, xy in calls.items() if xy and xy[1] > 0}
        function.substitute({name: "{{ i64 {}, i64 {} }}".format(*both) for name, both in known.items()})
    return Unit(module).run(passes).model()


def _mark_loops(module: Module) -> bool:
    """Ask LLVM to unroll the short innermost loops, and no other. Return whether there are any."""
    module.lines += [
        '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}',
        '!2 = distinct !{!2, !3}\n!3 = !{!"llvm.loop.unroll.full"}',
    ]
    found = False
    for function in module.defined:
        loops = {next(iter(loop)): loop for loop in flow.loops(function)}
        trips = {head: flow.trip_count(loop) or math.inf for head, loop in loops.items()}
        short = {
            head
            for head, loop in loops.items()
            if trips[head] <= _MOST_TRIPS and trips[head] * sum(map(len, loop.values())) <= _MOST_UNROLLED
        }
        for head, loop in loops.items():
            unrolled = short & loop.keys() == {head}
            found |= unrolled
            for block in (block for block in loop.values() if head in flow.successors(block)):
                block[-1].suffix = f", !llvm.loop !{2 * unrolled}"
    return found


def _unrolled(module: Module, fold: Callable[[Module], bool]) -> Module:
    """Simplify, and unroll the short loops. `fold` may put in more constants, and says whether it did."""
    for level in range(_MOST_LEVELS):
        if fold(module) or not level:
            module = _step(
                module, (*_COMBINE, "simplify_cfg", "loop_simplify", "loop_rotate", "instruction_combine")
            )
        elif not _mark_loops(module):
            break
        else:
            module = _step(module, _UNROLL)
    return module


def simplified(module: Module, fold: Callable[[Module], bool]) -> Module:
    """Clean pinned code again, after constants have been put into it."""
    declare_effects(module)
    return _step(
        _unrolled(module, fold), ("new_gvn", "aggressive_dce", "simplify_cfg", "strip_dead_prototype")
    )


def cleaned(module: Module) -> Module:
    """Take the second step. It unrolls loops whose length is a literal, since Numba writes `x**2` as one."""

    # LLVM reorders sums where that is exact, which would change which products they can fuse with.
    def mask(old: Instruction) -> list[Instruction] | None:
        if site_of(old) is None:
            return None
        callee = f"{_MASK}{old.opcode}.{old.type}"
        return [module.call(old.name, old.type, callee, *old.operands, attributes=_PURE + " speculatable")]

    def unmask(old: Instruction) -> list[Instruction] | None:
        if not old.callee.startswith(_MASK):
            return None
        opcode, others = old.callee.split(".")[2], [v for v in old.operands if v.name != "-1.000000e+00"]
        if opcode == "fmul" and len(others) == 1:
            return [Instruction(old.name, "fneg", old.type, others)]
        return [Instruction(old.name, opcode, old.type, old.operands)]

    module.rewrite(mask)
    module = _step(_unrolled(module, lambda module: False), ("new_gvn", "simplify_cfg"))
    module.rewrite(unmask)
    return _step(module, ("new_gvn", "aggressive_dce", "simplify_cfg", "strip_dead_prototype"))
