"""A small writer of LLVM IR text, in the typed-pointer dialect that NVVM and llvmlite both read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def i32(number: int) -> Value:
    return Value("i32", str(number))


def i64(number: int) -> Value:
    return Value("i64", str(number))


NULL = Value("i8*", "null")


class Module:
    def __init__(self, header: str = "") -> None:
        self.header = header
        #: What it defines, by name.
        self.parts: dict[str, str | Function] = {}
        self.declarations: dict[str, str] = {}

    def include(self, other: Module) -> None:
        """Add what a finished module has, and this one lacks."""
        self.parts |= {name: str(part) for name, part in other.parts.items() if name not in self.parts}
        self.declarations |= other.declarations

    def function(
        self, name: str, returns: str, types: Iterable[str], linkage: str = "", attributes: str = ""
    ) -> Function:
        function = self.parts[name] = Function(self, name, returns, types, linkage, attributes)
        return function

    def helper(self, name: str, returns: str, types: Iterable[str]) -> Function:
        """Begin a function that is private to this module and always inlined."""
        return self.function(name, returns, types, "internal", "alwaysinline")

    def __str__(self) -> str:
        declared = [line for name, line in self.declarations.items() if name not in self.parts]
        return "\n".join(map(str, [self.header, *self.parts.values(), *declared])) + "\n"


class Function:
    def __init__(
        self, module: Module, name: str, returns: str, types: Iterable[str], linkage: str, attributes: str
    ) -> None:
        self.module = module
        self.name = name
        self.args = [Value(type_, f"%a{n}") for n, type_ in enumerate(types)]
        self.returns, self.linkage, self.attributes = returns, linkage, attributes
        #: A promise that what is written through one pointer among its arguments is touched through no other.
        self.noalias = False
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        args = (str(arg).replace("* ", "* noalias " if self.noalias else "* ") for arg in self.args)
        head = f'define {self.linkage} {self.returns} @"{self.name}"({", ".join(args)}) {self.attributes}'
        return "\n".join([head + " {", "entry:", *self._allocas, *self._lines, "}\n"])

    def add_argument(self, type_: str) -> Value:
        self.args.append(Value(type_, f"%a{len(self.args)}"))
        return self.args[-1]

    def fresh(self, stem: str = "v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def let(self, type_: str, instruction: str) -> Value:
        value = Value(type_, "%" + self.fresh())
        self.do(f"{value.name} = {instruction}")
        return value

    def label(self, name: str) -> None:
        self._lines.append(name + ":")

    def op(self, opcode: str, a: Value, b: Value | int) -> Value:
        type_ = "i1" if "cmp" in opcode else a.type
        return self.let(type_, f"{opcode} {a}, {b if isinstance(b, int) else b.name}")

    def convert(self, opcode: str, value: Value, type_: str) -> Value:
        return value if value.type == type_ else self.let(type_, f"{opcode} {value} to {type_}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def offset(self, pointer: Value, count: Value | int) -> Value:
        """Move an `i8*` by `count` bytes."""
        return self.let(
            "i8*", f"getelementptr i8, {pointer}, {i64(count) if isinstance(count, int) else count}"
        )

    def load(self, type_: str, pointer: Value) -> Value:
        return self.let(type_, f"load {type_}, {self.convert('bitcast', pointer, type_ + '*')}")

    def store(self, value: Value, pointer: Value) -> None:
        self.do(f"store {value}, {self.convert('bitcast', pointer, value.type + '*')}")

    def variable(self, type_: str, first: Value | None = None) -> Value:
        slot = Value(type_ + "*", "%" + self.fresh("slot"))
        self._allocas.append(f"  {slot.name} = alloca {type_}")
        if first is not None:
            self.store(first, slot)
        return slot

    def struct(self, fields: Sequence[Value]) -> Value:
        value = Value(struct_type(field.type for field in fields), "undef")
        for position, field in enumerate(fields):
            value = self.let(value.type, f"insertvalue {value}, {field}, {position}")
        return value

    def field(self, struct: Value, position: int, type_: str) -> Value:
        return self.let(type_, f"extractvalue {struct}, {position}")

    def call(self, returns: str, name: str, *args: Value) -> Value:
        types = ", ".join(arg.type for arg in args)
        self.module.declarations[name] = f'declare {returns} @"{name}"({types})'
        instruction = f'call {returns} @"{name}"({", ".join(map(str, args))})'
        if returns != "void":
            return self.let(returns, instruction)
        self.do(instruction)
        return Value("void", "")

    def ret(self, value: Value | None = None) -> None:
        self.do(f"ret {value or 'void'}")

    def ret_if(self, condition: Value, value: Value | None = None) -> None:
        leave, stay = self.fresh("leave"), self.fresh("stay")
        self.do(f"br {condition}, label %{leave}, label %{stay}")
        self.label(leave)
        self.ret(value)
        self.label(stay)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, end = self.fresh("then"), self.fresh("end")
        self.do(f"br {condition}, label %{then}, label %{end}")
        self.label(then)
        yield
        self.do(f"br label %{end}")
        self.label(end)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Repeat the block. It leaves through `break_unless`, with the label that is yielded."""
        head, end = self.fresh("loop"), self.fresh("done")
        self.do(f"br label %{head}")
        self.label(head)
        yield end
        self.do(f"br label %{head}")
        self.label(end)

    def break_unless(self, condition: Value, end: str) -> None:
        body = self.fresh("body")
        self.do(f"br {condition}, label %{body}, label %{end}")
        self.label(body)

    @contextmanager
    def count(self, stop: Value, start: Value | None = None, step: Value | int = 1) -> Iterator[Value]:
        """Repeat the block for each value in `range(start, stop, step)`."""
        counter = self.variable(stop.type, start or Value(stop.type, "0"))
        with self.forever() as end:
            index = self.load(stop.type, counter)
            self.break_unless(self.op("icmp slt", index, stop), end)
            yield index
            self.store(self.op("add nsw", index, step), counter)


def struct_type(types: Iterable[str]) -> str:
    return "{" + ", ".join(types) + "}"
