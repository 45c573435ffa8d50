"""The normal form of a kernel, which every front end produces and every later stage reads.

These hold for it:

- One function, `i32 symbol(thread, parameters...)`, has all calls inlined, unless one recurses. It returns a
  status. `thread` holds the twelve index registers, and then the address of each captured array.
- LLVM has cleaned it, but has not touched the order of its floating-point arithmetic. Each product and sum
  has a name that begins with its site, which the copies that unrolling made share.
- A bounds check is a call of `CHECK`, a floored division is one of `DIVMOD`, and barriers and the rest
  of NVVM's intrinsics are calls of `nvvm.*`.
- All dynamic shared arrays are one variable, as they are one memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from numgraph._llvm.model import Instruction, Module
from numgraph._llvm.passes import Unit, size_of
from numgraph._llvm.writer import Value, i64, struct_type

REGISTERS = tuple(f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz")
#: `void (i64 index, i64 size)`, and `{i64, i64} (i64 x, i64 y)`, which gives Python's `divmod`.
CHECK, DIVMOD = "ng_check", "ng_divmod"
ARITHMETIC = ("fadd", "fsub", "fmul")
FLOATS = ("float", "double")
SHARED_SPACE = 3

_PURE = "nounwind willreturn memory(none)"
_SITE = re.compile(r"%ng\.site(\d+)_")
_MASK = "ng.masked."
#: All of libdevice is pure but for the functions that return through a pointer.
_PURE_CALLS = re.compile(rf"__nv_|{DIVMOD}|nvvm\.read\.ptx\.sreg\.(warpsize|laneid)$")
_SIMPLIFY = ("sroa", "sccp", "simplify_cfg", "sroa", "aggressive_dce")
_COMBINE = ("instruction_combine", "sroa", "simplify_cfg") * 2
_UNROLL = ("loop_unroll", "instruction_combine", "simplify_cfg", "sroa", "new_gvn", "simplify_cfg")
#: LLVM would spell out a store for each element of a large local array, which takes minutes.
_LARGE_ARRAY = re.compile(r"\[\d{3,} x ")


def thread_type(captured: int) -> str:
    return struct_type(["i32"] * len(REGISTERS) + ["i8*"] * captured)


def site_of(instruction: Instruction) -> int | None:
    """Return the number of the product or the sum, in the source, that this one is a copy of."""
    match = _SITE.match(instruction.name or "")
    return int(match[1]) if match and instruction.opcode in ARITHMETIC else None


def _prepare(module: Module) -> None:
    """Tell LLVM what it cannot know about a GPU."""

    def change(instruction: Instruction) -> list[Instruction] | None:
        if instruction.opcode == "store" and instruction.operands[0].name == "zeroinitializer":
            array, pointer = instruction.operands
            if _LARGE_ARRAY.match(array.type):
                arguments = pointer, Value("i8", "0"), i64(size_of(array.type)), Value("i1", "false")
                return [module.call(None, "void", "llvm.memset.p0.i64", *arguments)]
        elif instruction.opcode == "mul":
            # Hashes overflow on purpose. What a compiler made of that would depend on the ranges that it knows.
            instruction.flags = ()
        return None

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
    for name, function in module.functions.items():
        if name == CHECK:
            function.attributes = "nounwind memory(inaccessiblemem: readwrite)"
        elif _PURE_CALLS.match(name) and all(p.type != "ptr" for p in function.parameters):
            function.attributes = _PURE
        elif not name.startswith("llvm."):
            function.attributes = "convergent nounwind"


def inlined(module: Module, symbol: str) -> Module:
    """Take the first step, after which the arithmetic is still as the front end wrote it, and has its sites."""
    _prepare(module)
    module = Unit(module).inline_into(symbol).run(_SIMPLIFY).model()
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
    """Return its two operands if both are literals."""
    names = [operand.name for operand in call.operands]
    return [*map(int, names)] if all(name.lstrip("-").isdecimal() for name in names) else []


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
        return [Instruction(old.name, old.callee.split(".")[2], old.type, old.operands)]

    module.rewrite(mask)
    module = _step(module, (*_COMBINE, "loop_simplify", "loop_rotate"))
    module.lines += ["!0 = distinct !{!0, !1}", '!1 = !{!"llvm.loop.unroll.runtime.disable"}']
    for block in (block for function in module.defined for block in function.blocks.values()):
        block[-1].suffix = ", !llvm.loop !0" if block[-1].opcode == "br" else ""
    module = _step(module, _UNROLL)
    module.rewrite(unmask)
    return _step(module, ("new_gvn", "aggressive_dce", "strip_dead_prototype"))
