"""Reads numba-cuda-mlir's rewritten IR into the model, with the operations that the normal form has."""

from __future__ import annotations

import re
from collections.abc import Mapping

from numgraph._frontends.mlir import marks
from numgraph._kernel.normal import CHECK, DIVMOD
from numgraph._llvm import flow
from numgraph._llvm.model import Builder, Function, Instruction, Module, bare
from numgraph._llvm.passes import Unit
from numgraph._llvm.writer import Value, i32

#: The intrinsic for each line of PTX that stands for one.
_INTRINSICS = {
    "bar.sync 0;": "nvvm.barrier0",
    "mov.u32 $0, %laneid;": "nvvm.read.ptx.sreg.laneid",
    "mov.u32 $0, WARP_SZ;": "nvvm.read.ptx.sreg.warpsize",
}
#: In the order of the modes of NVVM's general shuffle and vote, each shuffle with its bound for a whole warp.
_SHUFFLES = {"idx": 31, "up": 0, "down": 31, "bfly": 31}
_VOTES = ("all", "any", "uni", "ballot")
_SHUFFLE = re.compile(rf"nvvm\.shfl\.sync\.({'|'.join(_SHUFFLES)})\.[if]32")
_VOTE = re.compile(rf"nvvm\.vote\.({'|'.join(_VOTES)})\.sync")
_DERIVE = ("ptrtoint", "inttoptr", "getelementptr", "bitcast", "add", "sub", "urem")
_MOST_TEMPORARY = 1024
_PAIR = "{ i32, i1 }"


class _Restatement(Builder):
    def divide(self, opcode: str, x: Value, y: Value) -> None:
        """LLVM leaves a division by 0, or of the least integer by -1, undefined, and a CPU stops at it.

        The results here are numba-cuda's. "floor" and "mod" stand for Python's operators.
        """
        zero, one, minus_one = (Value(x.type, number) for number in ("0", "1", "-1"))
        by_zero = self.let("icmp eq", "i1", y, zero)
        negates = Value("i1", "false") if opcode[0] == "u" else self.let("icmp eq", "i1", y, minus_one)
        special = self.let("or", "i1", by_zero, negates)
        safe = self.let("select", x.type, special, one, y)
        if opcode in ("floor", "mod"):
            both = self.call("{ i64, i64 }", DIVMOD, x, safe)
            result = self.let("extractvalue", x.type, both, suffix=f", {int(opcode == 'mod')}")
        else:
            result = self.let(opcode, x.type, x, safe)
        if opcode in ("floor", "sdiv", "udiv"):
            exception = self.let("select", x.type, by_zero, zero, self.let("sub", x.type, zero, x))
            self.let("select", x.type, special, exception, result)

    def power(self, x: Value, exponent: int) -> None:
        """Square and multiply, as libdevice does. Only its products of doubles can fuse with a sum."""

        def times(a: Value, b: Value) -> Value:
            return (
                self.let("fmul", x.type, a, b)
                if x.type == "double"
                else self.call(x.type, "__nv_fmul_rn", a, b)
            )

        one, result, square = Value(x.type, "1.0"), None, x
        for place in range(abs(exponent).bit_length()):
            square = times(square, square) if place else x
            if abs(exponent) >> place & 1:
                result = square if result is None else times(result, square)
        if exponent < 0 and result is not None:
            self.let("fdiv", x.type, one, result)
        else:
            self.let("bitcast", x.type, result or one)

    def __call__(self, old: Instruction) -> list[Instruction] | None:
        self.made, values = [], old.operands
        if old.callee == marks.CHECK:
            return [self.module.call(None, "void", CHECK, *values)]
        if old.assembly in _INTRINSICS:
            return [self.module.call(old.name, old.type, _INTRINSICS[old.assembly], *values)]
        if old.callee in (marks.QUOTIENT, marks.REMAINDER):
            self.divide("floor" if old.callee == marks.QUOTIENT else "mod", *values[:2])
        elif old.opcode in ("sdiv", "udiv", "srem", "urem") and old.type[0] == "i":
            if (flow.literal(values[1]) or 0) > 0:
                return None
            self.divide(old.opcode, *values)
        elif old.callee in ("__nv_powi", "__nv_powif") and (exponent := flow.literal(values[1])) is not None:
            self.power(values[0], exponent)
        elif (match := _SHUFFLE.fullmatch(old.callee)) and flow.literal(values[3]) == _SHUFFLES[match[1]]:
            mode, bits = i32(list(_SHUFFLES).index(match[1])), self.let("bitcast", "i32", values[1])
            both = self.call(_PAIR, "nvvm.shfl.sync.i32", values[0], mode, bits, *values[2:])
            self.let("bitcast", old.type, self.let("extractvalue", "i32", both, suffix=", 0"))
        elif match := _VOTE.fullmatch(old.callee):
            both = self.call(_PAIR, "nvvm.vote.sync", values[0], i32(_VOTES.index(match[1])), values[1])
            self.let("extractvalue", old.type, both, suffix=f", {int(old.type == 'i1')}")
        else:
            return None
        self.made[-1].name = old.name
        return self.made


def _stays_near(pointer: str, users: Mapping[str, list[Instruction]]) -> bool:
    """Whether nothing derived from a pointer is kept, so that all its uses are of its latest value."""
    names = [pointer]
    for name in names:
        for user in users.get(name, ()):
            if user.opcode in _DERIVE:
                names += [user.value.name] * (user.value.name not in names)
            elif not (user.opcode == "load" or (user.opcode == "store" and user.operands[0].name != name)):
                return False
    return True


def _use_the_stack(function: Function) -> None:
    """The temporaries of `a.sum()` or `x in (1, 2)` come from `malloc`, and are never freed."""
    users = function.users()
    for call in (each for each in function.instructions() if each.callee == "malloc"):
        size = flow.literal(call.operands[0])
        if size is not None and size <= _MOST_TEMPORARY and _stays_near(call.value.name, users):
            call.opcode, call.operands, call.target = "alloca", [], f"[{size} x i8]"
            call.suffix = ", align 16"


def _return_statuses(module: Module, function: Function, changed: set[str]) -> None:
    """Make a function stop when a callee does. If it is among `changed`, its result goes to a pointer."""
    result, blocks, last = Value("ptr", "%ng.result"), dict[str, list[Instruction]](), {}
    ours = bare(function.name) in changed
    for label, block in function.blocks.items():
        blocks[part := label] = []
        for old in block:
            if old.opcode == "ret" and ours:
                blocks[part] += [
                    Instruction(None, "store", "void", [value, result]) for value in old.operands
                ]
                blocks[part].append(Instruction(None, "ret", "void", [i32(0)]))
            elif old.callee in changed:
                place, status, stops, stop, go_on = (module.fresh("ng.status") for _ in range(5))
                pointer, returned = Value("ptr", place), Value("i32", status)
                ways = [Value("i1", stops), Value("label", stop), Value("label", go_on)]
                blocks[part] += [
                    Instruction(place, "alloca", "ptr", [], target=old.type if old.name else "i8"),
                    Instruction(status, "call", "i32", [*old.operands, pointer], target=old.target),
                    Instruction(stops, "icmp", "i1", [returned, i32(0)], ("ne",)),
                    Instruction(None, "br", "void", ways),
                ]
                blocks[stop] = [Instruction(None, "ret", "void", [returned])]
                blocks[part := go_on] = [Instruction(old.name, "load", old.type, [pointer])] * bool(old.name)
            else:
                blocks[part].append(old)
        last[label] = part
    function.replace_blocks(blocks, last)
    if ours:
        function.returns, function.parameters = "i32", [*function.parameters, result]


def read(text: str, symbol: str) -> Module:
    module = Unit(text).model()
    module.rewrite(_Restatement(module, "ng.mlir"))
    for function in module.defined:
        _use_the_stack(function)
    # A failed check returns a status. Where all is inlined, that is the kernel's own.
    if flow.recurses(module):
        changed = {bare(function.name) for function in module.defined} - {symbol}
        for function in module.defined:
            _return_statuses(module, function, changed)
    return module
