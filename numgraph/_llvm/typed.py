"""Prints a model in the dialect of LLVM 7, which is all that NVVM reads for GPUs before sm_100.

Every pointer becomes an `i8*` that is cast where it is used, and what LLVM has gained since is spelled out.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from numgraph._llvm.model import Builder, Function, Instruction, Module
from numgraph._llvm.syntax import Unsupported, members
from numgraph._llvm.writer import Value

_NEWER_FLAGS = {"nusw", "disjoint", "nneg", "samesign"}
_WRAPPING = ("add", "sub", "mul", "shl")
_ATTRIBUTES = ("alwaysinline", "noinline")
_KNOWN = re.compile(r"mem(set|cpy|move)|ctpop|ctlz|cttz|bswap|bitreverse|fma|trap|[su](add|sub|mul)\.with")
_HINTS = ("lifetime", "assume", "experimental", "stacksave", "stackrestore")
_CHOICES = {"smax": "sgt", "smin": "slt", "umax": "ugt", "umin": "ult"}
_IN_LIBDEVICE = {"minnum": "fmin", "maxnum": "fmax"}
_IN_LIBDEVICE |= {name: name for name in ("fabs", "copysign", "sqrt", "floor", "ceil", "trunc", "rint")}
#: How NVVM names, at the end of an intrinsic, the type that its pointer points to.
_POINTEES = {"f32": "float", "f64": "double"}
#: How inline PTX names a float's type, and its kind of register.
_IN_PTX = {"float": ("f32", "f"), "double": ("f64", "d")}
_WORDS = re.compile(r'@?"[^"]*"|[%@][-\w.$]+|\bptr\b( addrspace\(\d+\))?|\bpoison\b')


def _pointer_to(type_: str, like: str) -> str:
    return f"{type_}{like.removeprefix('ptr')}*"


class _Downgrade(Builder):
    def select(self, condition: Value, a: Value, b: Value | int) -> Value:
        return self.let("select", a.type, condition, a, Value(a.type, str(b)) if isinstance(b, int) else b)

    def cast(self, pointer: Value, pointee: str) -> Value:
        return self.let("bitcast", _pointer_to(pointee, pointer.type), pointer)

    def __call__(self, old: Instruction) -> list[Instruction]:
        """Return what stands for `old`. Its name stays with the result."""
        self.made, opcode, values = [], old.opcode, old.operands
        old.flags = tuple(
            flag
            for flag in old.flags
            if flag not in _NEWER_FLAGS and (flag not in ("nsw", "nuw") or opcode in _WRAPPING)
        )
        if opcode == "load":
            values[0] = self.cast(values[0], old.type)
        elif opcode == "store":
            values[1] = self.cast(values[1], values[0].type)
        elif opcode in ("atomicrmw", "cmpxchg"):
            if values[1].type[0] != "i" or (opcode == "atomicrmw" and "_" in old.flags[-1]):
                raise Unsupported(f"an atomic {old.flags[-1]} of {values[1].type}")
            values[0], old.suffix = self.cast(values[0], values[1].type), old.suffix.partition(",")[0]
        elif opcode in ("getelementptr", "alloca"):
            return self._address(old)
        elif opcode == "freeze":
            old.opcode, old.operands = "select", [Value("i1", "true"), values[0], values[0]]
        elif opcode == "fneg":
            old.opcode, old.operands = "fsub", [Value(old.type, "-0.0"), values[0]]
        elif old.callee.startswith("llvm."):
            return self._intrinsic(old)
        elif pointee := re.fullmatch(r"nvvm\..*\.p\d(\w+)", old.callee):
            values[0] = self.cast(values[0], _POINTEES.get(pointee[1], pointee[1]))
            self.module.functions[old.callee].parameters = list(values)
        return [*self.made, old]

    def _address(self, old: Instruction) -> list[Instruction]:
        element, name, type_ = old.target, old.name, old.type
        if old.opcode == "getelementptr":
            old.operands[0] = self.cast(old.operands[0], element)
            for index in old.operands[2:]:
                element = members(element)[0 if element[0] == "[" else int(index.name)]
        old.name, old.type = self.module.fresh("ng.typed"), _pointer_to(element, type_)
        return [*self.made, old, Instruction(name, "bitcast", type_, [old.value])]

    def _intrinsic(self, old: Instruction) -> list[Instruction]:
        name, values = old.callee.removeprefix("llvm."), old.operands
        stem = name.partition(".")[0]
        if stem in _HINTS:
            return []
        if _KNOWN.match(name) and stem != "fmuladd":
            # The names of the memory intrinsics spell out their pointers.
            return [self.module.call(old.name, old.type, re.sub(r"\.p\d", r"\g<0>i8", old.callee), *values)]
        if stem in _IN_LIBDEVICE and old.type in ("float", "double"):
            callee = "__nv_" + _IN_LIBDEVICE[stem] + "f" * (old.type == "float")
            return [self.module.call(old.name, old.type, callee, *values)]
        if stem in ("fptosi", "fptoui") and old.type in ("i32", "i64"):
            # The hardware's conversion saturates.
            integer = "u" * (stem == "fptoui") + ("int" if old.type == "i32" else "ll")
            return [self.module.call(old.name, old.type, f"__nv_{values[0].type}2{integer}_rz", *values)]
        if stem in ("fptosi", "fptoui") and old.type == "i16" and values[0].type in _IN_PTX:
            # libdevice has no function for this width.
            source, register = _IN_PTX[values[0].type]
            old.target = f'asm "cvt.rzi.{stem[4]}16.{source} $0, $1;", "=h,{register}"'
            old.suffix = " nounwind readnone"
            return [old]
        self._spell_out(name, old.type, *values)
        self.made[-1].name = old.name
        return self.made

    def _spell_out(self, name: str, type_: str, a: Value, b: Value | None = None, *more: Value) -> Value:
        stem = name.partition(".")[0]
        if b is None or a.type[0] != "i":
            raise Unsupported(f"llvm.{name}")
        if stem in _CHOICES:
            return self.select(self.op(f"icmp {_CHOICES[stem]}", a, b), a, b)
        if stem == "abs":
            return self.select(self.op("icmp slt", a, 0), self.op("sub", Value(type_, "0"), a), a)
        if stem in ("scmp", "ucmp"):
            above, below = (
                self.let("zext", type_, self.op(f"icmp {stem[0]}{way}", a, b)) for way in ("gt", "lt")
            )
            return self.op("sub", above, below)
        if name.startswith("usub.sat"):
            return self.select(self.op("icmp ugt", a, b), self.op("sub", a, b), 0)
        if name.startswith(("sadd.sat", "ssub.sat")):
            # A result that has wrapped lies on the wrong side of `a`.
            result, top = self.op(stem[1:], a, b), 2 ** (int(type_[1:]) - 1) - 1
            falls = self.op("icmp slt" if stem == "sadd" else "icmp sgt", b, 0)
            wrapped = self.op("xor", falls, self.op("icmp slt", result, a))
            return self.select(wrapped, self.select(falls, Value(type_, str(-top - 1)), top), result)
        if name.startswith("uadd.sat"):
            total = self.op("add", a, b)
            return self.select(self.op("icmp uge", total, a), total, -1)
        if stem in ("fshl", "fshr") and type_ in ("i8", "i16", "i32", "i64"):
            # Two shifts stand for the one that would be by the whole width.
            count = self.op("and", more[0], int(type_[1:]) - 1)
            rest = self.op("xor", count, int(type_[1:]) - 1)
            if stem == "fshl":
                return self.op("or", self.op("shl", a, count), self.op("lshr", self.op("lshr", b, 1), rest))
            return self.op("or", self.op("shl", self.op("shl", a, 1), rest), self.op("lshr", b, count))
        raise Unsupported(f"llvm.{name}")


def _variables_as_bytes(module: Module, function: Function) -> Iterator[Instruction]:
    names = {}
    used = {operand.name for instruction in function.instructions() for operand in instruction.operands}
    for variable in module.variables.values():
        if variable.name in used:
            pointer = f"ptr addrspace({variable.space})"
            names[variable.name] = module.fresh("ng.typed")
            whole = Value(_pointer_to(variable.type, pointer), variable.name)
            yield Instruction(names[variable.name], "bitcast", pointer, [whole])
    function.substitute(names)


def _older(word: re.Match[str]) -> str:
    if word[0] == "poison":
        return "undef"
    return f"i8{word[1] or ''}*" if word[0][0] == "p" else re.sub(r'^(@"?)nvvm\.', r"\1llvm.nvvm.", word[0])


def print_typed(module: Module, annotate: Callable[[Module], None] = lambda module: None) -> str:
    """It uses `module` up. `annotate` may add metadata, once the instructions are final."""
    module.expand_constants("ng.typed")
    for function in module.defined:
        function.prepend(list(_variables_as_bytes(module, function)))
    module.rewrite(_Downgrade(module, "ng.typed"))
    called = {each.callee for function in module.defined for each in function.instructions()}
    module.functions = {name: f for name, f in module.functions.items() if f.blocks or name in called}
    for function in module.functions.values():
        function.attributes = " ".join(word for word in _ATTRIBUTES if word in function.attributes.split())
    annotate(module)
    return _WORDS.sub(_older, str(module))
