"""What is known about a kernel. It is worked out once, from the values of its normal form.

An operation that is on no list here is unknown, and then nothing may be assumed about the kernel.
"""

from __future__ import annotations

import enum
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from numgraph._kernel.normal import ARITHMETIC, CHECK, DIVMOD, FLOATS, REGISTERS, SHARED_SPACE
from numgraph._llvm import flow
from numgraph._llvm.model import Function, Instruction, Module
from numgraph._llvm.passes import size_of


class Scope(enum.IntEnum):
    """The widest group of threads that may wait for one another, or share what is their own."""

    NONE = 0
    WARP = 1
    BLOCK = 2
    GRID = 3
    UNKNOWN = 4


class Facts(NamedTuple):
    scope: Scope
    #: What gives it that scope or ties its arrays down, as words that follow the kernel's name.
    tie: str
    #: Whether it may read the hardware's own index along z, and so see how a batch stacks its points.
    sees_z: bool
    #: The slots that it may write through.
    written: frozenset[int]
    loops: int
    #: How often each opcode and function occurs, as "fmul double" or "__nv_exp double".
    operations: Mapping[str, int]
    #: Bytes of static shared memory.
    shared: int
    #: Why its arithmetic cannot be pinned, as words that follow the kernel's name; empty if it can.
    unpinnable: str


_ALONE = Scope.NONE, ""
_WARP = Scope.WARP, "uses warp operations"
#: What each function that a kernel does not define itself, and each line of PTX, needs of other threads.
_KNOWN = {
    rf"{re.escape(CHECK)}|{re.escape(DIVMOD)}|__nv_\w+|vprintf|NRT_\w+|numba_attempt_nocopy_reshape": _ALONE,
    r"_Z\w+_nbst|____\w+__Z\w+|nvvm\.atomic\.load\.(add|inc|dec)\..*|nvvm\.read\.ptx\.sreg\.warpsize": _ALONE,
    r"llvm\.(mem(set|cpy|move)|lifetime|assume|stack(save|restore)|[su](min|max|cmp)|abs|fsh[lr]|ct(pop|lz|tz)"
    r"|bswap|bitreverse|[su](add|sub|mul)"
    r"|fabs|copysign|sqrt|fma|m(in|ax)num|floor|ceil|trunc|rint)(\..*)?": _ALONE,
    r"llvm\.fpto[su]i\.sat\..*|(cvt|tanh\.approx)(\.\w+)+ [$\d, ]+;": _ALONE,
    r"(ld|st)\.global(\.\w+)+ [][$\d, ]+;": (Scope.NONE, "has cache hints, which work only in device memory"),
    r"nvvm\.(shfl\.sync|vote|match|bar\.warp)\..*|nvvm\.read\.ptx\.sreg\.laneid": _WARP,
    r"activemask\.b32 \$0;|mov\.u32 \$0, %lanemask_lt;": _WARP,
    r"nvvm\.barrier0(\.(popc|and|or))?": (Scope.BLOCK, "has barriers of its own"),
    r"mov\.u32 \$0, %dynamic_smem_size;": (Scope.BLOCK, "has shared memory of its own"),
    r"trap;": (Scope.BLOCK, "may stop the whole launch"),
    r"cudaCG(GetIntrinsicHandle|Synchronize)": (Scope.GRID, "has barriers of its own"),
    r"nvvm\.membar\.\w+": (Scope.GRID, "uses memory fences, so its threads may wait for one another"),
    r"nanosleep\.u32 \$0;": (Scope.GRID, "sleeps, so its threads may wait for one another"),
}
_Z = re.compile(r"n?(ctaid|clusterid)(?!\.[xy])")
_HINTED_LOAD = re.compile(r"ld\.global(\.\w+)+ \$0, \[\$1\];")
_FLOAT_IN_PTX = re.compile(r"\.b?f(16|32|64)")
#: Numba's float16 and bfloat16 operations are C++, which the linker may fuse. These are mangled names.
_HALF_PRODUCT = re.compile(r"_Z(m[lL]|\d+__hmul)\w+_nbst")
_HALF_SUM = re.compile(r"_Z(p[lLp]|m[iIm]|\d+__h(add|sub))\w+_nbst")
#: The result of these is a pointer into whatever their operands point into, or holds one.
_PASS_POINTERS = ("getelementptr", "bitcast", "addrspacecast", "phi", "select", "freeze", "insertvalue")


def _outside_calls(module: Module) -> Iterator[Instruction]:
    for function in module.defined:
        for each in function.instructions():
            if each.opcode == "call" and not (each.callee and module.functions[each.callee].blocks):
                yield each


def _need(call: Instruction) -> tuple[Scope, str]:
    what = call.callee or (call.assembly or "").strip()
    for pattern, need in _KNOWN.items():
        if re.fullmatch(pattern, what):
            return need
    if call.assembly is not None:
        return Scope.UNKNOWN, "uses inline PTX"
    if what.startswith(("nvvm.", "llvm.")):
        return Scope.UNKNOWN, f"uses the intrinsic {what}, which numgraph does not know"
    return Scope.UNKNOWN, "links other code, which would see the real thread indices"


def _observes(instruction: Instruction) -> bool:
    """Whether it sees what other threads write meanwhile."""
    ordered = instruction.opcode == "load" and bool(instruction.flags)
    return ordered or instruction.opcode in ("atomicrmw", "cmpxchg") or "atomic" in instruction.callee.lower()


def _polls(loop: Mapping[str, list[Instruction]], loops: list[dict[str, list[Instruction]]]) -> bool:
    """Whether a loop ends on what an atomic operation in it has seen, and so may wait for another thread."""
    inner = {
        each for other in loops if other.keys() < loop.keys() for block in other.values() for each in block
    }
    definitions = {each.name: each for block in loop.values() for each in block if each.name}

    def retries(swap: Instruction) -> bool:
        # A swap that expects what it last saw needs no other thread. Numba's atomic `max` is one.
        own = swap.opcode == "cmpxchg" and swap not in inner
        return own and swap.name in flow.sources([swap.operands[1].name], definitions)

    exits = (block[-1] for block in loop.values() if not loop.keys() >= set(flow.successors(block)))
    conditions = flow.sources((operand.name for last in exits for operand in last.operands), definitions)
    return any(_observes(definitions[name]) and not retries(definitions[name]) for name in conditions)


def _needs(module: Module) -> Iterator[tuple[Scope, str]]:
    yield _ALONE
    yield from map(_need, _outside_calls(module))
    if any(variable.space == SHARED_SPACE for variable in module.variables.values()):
        yield Scope.BLOCK, "has shared memory of its own"
    instructions = [each for function in module.defined for each in function.instructions()]
    if any(each.opcode == "fence" for each in instructions):
        yield _KNOWN[r"nvvm\.membar\.\w+"]
    # A function that calls itself is a loop too.
    recurses = len(module.defined) > 1 and any(map(_observes, instructions))
    nests = [list(flow.loops(function)) for function in module.defined]
    if recurses or any(_polls(loop, loops) for loops in nests for loop in loops):
        yield (
            Scope.GRID,
            "ends a loop on the result of an atomic operation, so its threads may wait for one another",
        )


def _only_reads(user: Instruction, name: str) -> bool:
    if user.callee.startswith(("llvm.memcpy", "llvm.memmove")):
        return user.operands[0].name != name
    return user.opcode in ("load", "icmp") or bool(_HINTED_LOAD.fullmatch(user.assembly or ""))


def _may_write(names: list[str], users: Mapping[str, list[Instruction]]) -> bool:
    """Whether anything derived from these pointers is stored through, stored away or handed to a call."""
    seen = set(names)
    for name in names:
        for user in users.get(name, ()):
            if user.opcode in _PASS_POINTERS or (user.opcode == "extractvalue" and "ptr" in user.type):
                assert user.name is not None
                names += [user.name] * (user.name not in seen)
                seen.add(user.name)
            elif user.opcode != "extractvalue" and not _only_reads(user, name):
                return True
    return False


def _written(function: Function, captured: int) -> frozenset[int]:
    users, (thread, *parameters) = function.users(), function.parameters
    fields: dict[int, list[str]] = defaultdict(list)
    escapes = False
    for user in users.get(thread.name, ()):
        if user.opcode == "extractvalue":
            fields[int(user.suffix.lstrip(", "))].append(user.value.name)
        else:
            escapes = True
    written = {n for n, p in enumerate(parameters) if p.type == "ptr" and _may_write([p.name], users)}
    written |= {
        len(parameters) + n
        for n in range(captured)
        if escapes or _may_write(fields[len(REGISTERS) + n], users)
    }
    return frozenset(written)


def _unpinnable(calls: list[Instruction], instructions: list[Instruction]) -> str:
    for call in calls:
        scope, tie = _need(call)
        floats = any(value.type in FLOATS for value in call.operands) or call.type in FLOATS
        if scope == Scope.UNKNOWN and not (call.assembly or call.callee.startswith(("nvvm.", "llvm."))):
            return "links other code"
        if scope == Scope.UNKNOWN and (floats or _FLOAT_IN_PTX.search(call.assembly or "")):
            return tie
    if all(any(kind.fullmatch(call.callee) for call in calls) for kind in (_HALF_PRODUCT, _HALF_SUM)):
        return "has products and sums of 16-bit floats"
    others = {each.opcode for each in instructions if each.opcode in ARITHMETIC and each.type not in FLOATS}
    if "fmul" in others and len(others) > 1:
        return "has products and sums of vectors or of 16-bit floats"
    return ""


def operations_in(instructions: Iterable[Instruction]) -> dict[str, int]:
    return dict(Counter(f"{each.callee or each.opcode} {each.type}" for each in instructions))


def facts_of(module: Module, symbol: str, captured: int) -> Facts:
    calls = list(_outside_calls(module))
    scope, tie = max(_needs(module), key=lambda need: (need[0], bool(need[1])))
    instructions = [each for function in module.defined for each in function.instructions()]
    return Facts(
        scope=scope,
        tie=tie,
        sees_z=any(
            _Z.search(call.assembly or call.callee) for call in calls if _need(call)[0] == Scope.UNKNOWN
        ),
        written=_written(module.functions[symbol], captured),
        loops=sum(len(list(flow.loops(function))) for function in module.defined) + len(module.defined) - 1,
        operations=operations_in(instructions),
        shared=sum(size_of(v.type) for v in module.variables.values() if v.space == SHARED_SPACE),
        unpinnable=_unpinnable(calls, instructions),
    )


def unknown(why: str, pointers: frozenset[int]) -> Facts:
    """Return the facts of a kernel that could not be read."""
    return Facts(Scope.UNKNOWN, why, True, pointers, 1, {}, 0, why)
