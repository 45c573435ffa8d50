"""LLVM IR as data. Every analysis walks this model, and every edit is made on it.

It is read only from what LLVM itself has printed, so each construct has one spelling, pointers are opaque
and every value has a name. Metadata, fast-math flags and attributes that are mere hints are left out.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from numgraph._llvm.syntax import (
    NAME,
    Unsupported,
    closing,
    is_expression,
    members,
    read_type,
    read_value,
    split,
    without_hints,
)
from numgraph._llvm.writer import Value

_BINARY = {"icmp", "fcmp", "and", "or", "xor", "shl", "lshr", "ashr", "add", "sub", "mul"}
_BINARY |= {"sdiv", "udiv", "srem", "urem", "fadd", "fsub", "fmul", "fdiv", "frem"}
CASTS = {"trunc", "zext", "sext", "fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp"}
CASTS |= {"ptrtoint", "inttoptr", "bitcast", "addrspacecast"}
#: The opcodes whose first field is a type, and no value.
_OF_A_TYPE = {"load", "getelementptr", "alloca"}
_FAST_MATH = {"fast", "nnan", "ninf", "nsz", "arcp", "contract", "afn", "reassoc"}
_FLAGS = {
    "nsw",
    "nuw",
    "nusw",
    "exact",
    "disjoint",
    "nneg",
    "samesign",
    "inbounds",
    "volatile",
    "atomic",
    "weak",
}
_INSTRUCTION = re.compile(rf"(?:(%{NAME}) = )?(?:tail |notail )?(\w+) ?(.*)")
_METADATA = re.compile(r"(?:, ![\w.]+ !\d+)+$")
_CALLEE = re.compile(rf'[@%]{NAME}|asm(?: \w+)* "[^"]*", "[^"]*"')
_FUNCTION = re.compile(
    r"(define|declare)(?: (private|internal|external|\w+_odr|weak|linkonce))?(?: dso_local)? (.*)"
)
_VARIABLE = re.compile(rf"(@{NAME}) = (.*?)(?:addrspace\((\d+)\) )?(global|constant) (.*)")


def bare(name: str) -> str:
    """Return a name without its sigil and its quotes."""
    return name[1:].strip('"')


@dataclass(eq=False, slots=True)
class Instruction:
    """`operands` holds every value that it uses. A phi's alternate with the labels that they come from."""

    name: str | None
    opcode: str
    #: Of the result.
    type: str
    operands: list[Value]
    #: The words after the opcode. The last of a comparison's or of an `atomicrmw`'s says which it is.
    flags: tuple[str, ...] = ()
    #: A call's function or assembly, or the type that a `getelementptr` or an `alloca` works on.
    target: str = ""
    #: What follows the operands: an alignment, an ordering, or positions in an aggregate.
    suffix: str = ""

    @property
    def value(self) -> Value:
        assert self.name is not None
        return Value(self.type, self.name)

    @property
    def callee(self) -> str:
        """The name of the function that it calls, or nothing."""
        return bare(self.target) if self.opcode == "call" and self.target[0] == "@" else ""

    @property
    def assembly(self) -> str | None:
        return self.target.split('"')[1] if self.opcode == "call" and self.target[:3] == "asm" else None

    def __str__(self) -> str:
        opcode, values = self.opcode, self.operands
        listed = ", ".join(map(str, values))
        if opcode in _BINARY:
            listed = f"{values[0]}, {values[1].name}"
        elif opcode in CASTS:
            listed += f" to {self.type}"
        elif opcode in _OF_A_TYPE:
            listed = ", ".join(filter(None, [self.target or self.type, listed]))
        elif opcode == "call":
            listed = f"{self.type} {self.target}({listed})"
        elif opcode == "phi":
            pairs = (f"[ {a.name}, {b.name} ]" for a, b in zip(values[::2], values[1::2]))
            listed = f"{self.type} {', '.join(pairs)}"
        elif opcode == "switch":
            cases = (f"{a}, {b}" for a, b in zip(values[2::2], values[3::2]))
            listed = f"{values[0]}, {values[1]} [ {' '.join(cases)} ]"
        elif opcode == "ret":
            listed = listed or "void"
        return (
            f"{self.name + ' = ' if self.name else ''}{' '.join([opcode, *self.flags, listed])}{self.suffix}"
        )


def _result_type(opcode: str, values: list[Value], suffix: str) -> str:
    if opcode == "extractvalue":
        type_ = values[0].type
        for position in split(suffix)[1:]:
            type_ = members(type_)[0 if type_[0] == "[" else int(position)]
        return type_
    if opcode in ("select", "atomicrmw"):
        return values[1].type
    if opcode == "cmpxchg":
        return f"{{ {values[1].type}, i1 }}"
    if opcode in ("insertvalue", "fneg", "freeze", "insertelement"):
        return values[0].type
    if opcode == "extractelement":
        return values[0].type[1:-1].split(" x ")[1]
    if opcode in ("store", "br", "ret", "switch", "unreachable"):
        return "void"
    raise Unsupported(f"the instruction {opcode}")


def _read_values(text: str) -> tuple[list[Value], str]:
    values = []
    while text and not re.match(r"align |\d", text):
        value, text = read_value(text)
        values.append(value)
        if not re.match(r",? (?:\[ +)?(?:i\d+|label) |, (?!align |\d)", text):
            return values, text
        text = re.sub(r"^(?:,| +\[(?= ))? +", "", text)
    return values, text and ", " + text


@functools.lru_cache(maxsize=16384)
def _read_instruction(line: str) -> Instruction:
    match = _INSTRUCTION.match(_METADATA.sub("", line))
    assert match is not None
    name, opcode, rest = match.groups()
    flags = []
    while (word := rest.partition(" ")[0]) in _FLAGS or word in _FAST_MATH:
        flags += [word] * (word in _FLAGS)
        rest = rest[len(word) + 1 :]
    if opcode in ("icmp", "fcmp", "atomicrmw"):
        word, _, rest = rest.partition(" ")
        flags.append(word)
    found = Instruction(name, opcode, "void", [], tuple(flags))
    if opcode in _BINARY:
        first, rest = read_value(rest)
        found.operands, found.type = (
            [first, Value(first.type, rest[2:].removeprefix(first.type + " "))],
            "i1" if "cmp" in opcode else first.type,
        )
    elif opcode in CASTS:
        first, rest = read_value(rest)
        found.operands, found.type = [first], rest.removeprefix(" to ")
    elif opcode in _OF_A_TYPE:
        type_, rest = read_type(rest)
        found.operands, found.suffix = _read_values(rest[2:])
        found.target = "" if opcode == "load" else type_
        found.type = type_ if opcode == "load" else "ptr" if opcode == "alloca" else found.operands[0].type
    elif opcode == "call":
        found.type, rest = read_type(without_hints(rest))
        if (callee := _CALLEE.match(rest)) is None:
            raise Unsupported(f"the call {rest}")
        found.target = callee[0]
        for argument in split(rest[callee.end() + 1 : closing(rest, callee.end()) - 1]):
            value, left = read_value(argument)
            if left:
                raise Unsupported(f"the argument {argument}")
            found.operands.append(value)
    elif opcode == "phi":
        found.type, rest = read_type(rest)
        for value_name, label in (split(pair[1:-1]) for pair in split(rest)):
            found.operands += [Value(found.type, value_name), Value("label", label)]
    elif opcode == "fence":
        found.suffix = rest
    elif (opcode, rest) != ("ret", "void"):
        found.operands, found.suffix = _read_values(rest)
        found.type = _result_type(opcode, found.operands, found.suffix)
        found.suffix = "" if opcode == "switch" else found.suffix
    return found


def read_instruction(line: str) -> Instruction:
    """Most lines come back unchanged from a pass, so each is read once, and edits get a copy."""
    kept = _read_instruction(line)
    return Instruction(
        kept.name, kept.opcode, kept.type, list(kept.operands), kept.flags, kept.target, kept.suffix
    )


@dataclass(eq=False)
class Function:
    """A declaration has no blocks. Of a definition's, the first is its entry."""

    name: str
    returns: str
    parameters: list[Value]
    linkage: str = ""
    attributes: str = ""
    blocks: dict[str, list[Instruction]] = field(default_factory=dict)

    def instructions(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.blocks.values())

    def definitions(self) -> dict[str, Instruction]:
        return {instruction.name: instruction for instruction in self.instructions() if instruction.name}

    def users(self) -> dict[str, list[Instruction]]:
        found = defaultdict(list)
        for instruction in self.instructions():
            for operand in instruction.operands:
                found[operand.name].append(instruction)
        return found

    def rewrite(self, change: Callable[[Instruction], Iterable[Instruction] | None]) -> None:
        """Replace each instruction by what `change` returns for it, unless that is `None`."""
        for label, block in self.blocks.items():
            changed = ((old, change(old)) for old in block)
            self.blocks[label] = [each for old, new in changed for each in ([old] if new is None else new)]

    def substitute(self, names: Mapping[str, str]) -> None:
        """Use other values in the place of these."""
        for instruction in self.instructions():
            instruction.operands = [Value(v.type, names.get(v.name, v.name)) for v in instruction.operands]

    def replace_blocks(self, blocks: dict[str, list[Instruction]], last: Mapping[str, str]) -> None:
        """Take blocks that were split from its own. `last` names the part in which each old one now ends."""
        self.blocks = blocks
        for phi in (each for each in self.instructions() if each.opcode == "phi"):
            phi.operands[1::2] = [Value("label", last[label.name]) for label in phi.operands[1::2]]

    def prepend(self, instructions: Iterable[Instruction]) -> None:
        next(iter(self.blocks.values()))[:0] = instructions

    def __str__(self) -> str:
        parameters = ", ".join(str(p) if self.blocks else p.type for p in self.parameters)
        head = f"{self.returns} {self.name}({parameters}) {self.attributes}"
        if not self.blocks:
            return f"declare {head}"
        body = ("\n  ".join([label[1:] + ":", *map(str, block)]) for label, block in self.blocks.items())
        return "\n".join([f"define {self.linkage} {head} {{", *body, "}"])


@dataclass(eq=False)
class Variable:
    name: str
    linkage: str
    space: int
    constant: bool
    type: str
    #: The first value, if it has one, and the alignment.
    rest: str

    @property
    def alignment(self) -> int:
        return int(self.rest.rpartition("align ")[2]) if "align " in self.rest else 1

    def __str__(self) -> str:
        kind = "constant" if self.constant else "global"
        return f"{self.name} = {self.linkage}addrspace({self.space}) {kind} {self.type} {self.rest}"


@dataclass(eq=False)
class Module:
    #: Both by their bare names.
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    #: Lines that are kept as they are: named types, and any metadata that an edit adds.
    lines: list[str] = field(default_factory=list)
    _names: Iterator[int] = field(default_factory=itertools.count)

    @property
    def defined(self) -> list[Function]:
        return [function for function in self.functions.values() if function.blocks]

    def fresh(self, stem: str) -> str:
        """Name a new value. Each edit has a stem of its own, so its names are free in what it reads."""
        return f"%{stem}.{next(self._names)}"

    def call(
        self, name: str | None, returns: str, callee: str, *args: Value, attributes: str = ""
    ) -> Instruction:
        """Return a call, and declare its function."""
        function = Function(f'@"{callee}"', returns, list(args), attributes=attributes)
        return Instruction(
            name, "call", returns, list(args), target=self.functions.setdefault(callee, function).name
        )

    def rewrite(self, change: Callable[[Instruction], Iterable[Instruction] | None]) -> None:
        for function in self.defined:
            function.rewrite(change)

    def prepend_parameter(self, names: Iterable[str], parameter: Value) -> None:
        """Give functions a hidden first argument, which every caller must have under the same name."""
        chosen = set(names)
        for name in chosen:
            self.functions[name].parameters.insert(0, parameter)
        for instruction in (each for function in self.defined for each in function.instructions()):
            if instruction.callee in chosen:
                instruction.operands.insert(0, parameter)

    def expand_constants(self, stem: str) -> None:
        """Turn each constant expression into instructions, so that a variable is always a plain operand."""
        for function in self.defined:
            made: dict[str, Instruction] = {}

            def plain(value: Value, made: dict[str, Instruction] = made) -> Value:
                if not is_expression(value):
                    return value
                if value.name not in made:
                    head, _, inside = value.name[:-1].partition("(")
                    instruction = read_instruction(f"{self.fresh(stem)} = {head}{inside}")
                    instruction.operands = list(map(plain, instruction.operands))
                    made[value.name] = instruction
                return made[value.name].value

            for instruction in function.instructions():
                instruction.operands = list(map(plain, instruction.operands))
            function.prepend(made.values())

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.lines, *self.variables.values(), *self.functions.values()])) + "\n"


class Builder:
    """Collects the instructions that an edit makes, and names their values after its stem."""

    def __init__(self, module: Module, stem: str) -> None:
        self.module, self.stem = module, stem
        self.made: list[Instruction] = []

    def let(self, opcode: str, type_: str, *operands: Value, target: str = "", suffix: str = "") -> Value:
        """The flags follow the opcode, as in "icmp ule"."""
        opcode, *flags = opcode.split()
        name = None if type_ == "void" else self.module.fresh(self.stem)
        self.made.append(Instruction(name, opcode, type_, list(operands), tuple(flags), target, suffix))
        return Value(type_, name or "")

    def op(self, opcode: str, a: Value, b: Value | int) -> Value:
        b = Value(a.type, str(b)) if isinstance(b, int) else b
        return self.let(opcode, "i1" if "cmp" in opcode else a.type, a, b)

    def call(self, returns: str, callee: str, *args: Value) -> Value:
        self.made.append(self.module.call(self.module.fresh(self.stem), returns, callee, *args))
        return self.made[-1].value


def _read_head(match: re.Match[str], attributes: Mapping[str, str]) -> Function:
    returns, rest = read_type(without_hints(match[3]))
    name = re.match(f"@{NAME}", rest)
    if name is None or "..." in rest:
        raise Unsupported(f"the function {rest}")
    end = closing(rest, name.end())
    parameters = [Value(*read_type(part)) for part in split(rest[name.end() + 1 : end - 1])]
    groups = " ".join(attributes[group] for group in re.findall(r"#\d+", rest[end:]))
    return Function(name[0], returns, parameters, match[2] or "", groups)


def read(text: str) -> Module:
    """Read a module that LLVM has printed, or that this model has."""
    module, lines = Module(), iter(text.splitlines())
    attributes = dict(re.findall(r"^attributes (#\d+) = \{ (.*) \}$", text, re.M))
    for line in lines:
        if head := _FUNCTION.match(line):
            function = _read_head(head, attributes)
            module.functions[bare(function.name)] = function
            while head[1] == "define" and (line := next(lines)) != "}":
                if label := re.match(rf"({NAME}):", line):
                    block = function.blocks["%" + label[1]] = []
                elif line:
                    while line.startswith("  switch") and not re.search(r"\](, !.*)?$", line):
                        line += " " + next(lines).strip()
                    block.append(read_instruction(line.strip()))
        elif match := _VARIABLE.match(line):
            linkage = re.sub(r"(local_unnamed_addr|dso_local) ", "", match[2])
            variable = Variable(
                match[1], linkage, int(match[3] or 0), match[4] == "constant", *read_type(match[5])
            )
            module.variables[bare(variable.name)] = variable
        elif line.startswith("%"):
            module.lines.append(line)
    return module
