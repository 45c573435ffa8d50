"""Writes the kernel that runs a program in one block.

Each launch becomes a loop over its threads, which see the indices that they would have had, and a
barrier follows it. Loops and branches become the kernel's own.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection
from typing import Any

from numgraph._config import launch_threads
from numgraph._graph.arrays import ArrayRef
from numgraph._kernel import rewrite, toolkit
from numgraph._kernel.code import Code, Options
from numgraph._kernel.form import stored_type
from numgraph._kernel.instructions import write_thread
from numgraph._llvm.writer import Module, Value, i32, i64
from numgraph._plan.steps import (
    Block,
    Call,
    Conditional,
    Control,
    Entry,
    Gate,
    Memcpy,
    Memset,
    Points,
    Program,
    Word,
)
from numgraph._plan.traits import traits_of
from numgraph._resident.fit import GATES_AT, Fit

#: Up to so many threads for each real one are written out, so that their addresses are computed once.
MOST_UNROLLED = 8
_INTEGER = {"float": "i32", "double": "i64"}


class Writer:
    """`parameters` maps what the kernel is given (a storage, a cell, a constant) to its kind and word."""

    def __init__(
        self, program: Program, fit: Fit, threads: int, users: Collection[Code], on_gpu: bool
    ) -> None:
        self.program, self.fit, self.threads, self.users, self.on_gpu = program, fit, threads, users, on_gpu
        self.module = Module(toolkit.module_header())
        self.parameters: dict[Any, tuple[str, Word]] = {}
        self._functions: dict[Any, str] = {}
        steps = list(program.block.walk())
        gates = [step.gate for step in steps if isinstance(step, Conditional)]
        self._gates = {gate: GATES_AT + 4 * n for n, gate in enumerate(gates)}
        for step in steps:
            if isinstance(step, Entry):
                words = list(zip(step.form.words, step.words))
            else:
                words = [("ptr", array) for array in vars(step).values() if isinstance(array, ArrayRef)]
            for position, (kind, word) in enumerate(words):
                if (key := self._key(step, position, kind, word)) is not None:
                    self.parameters.setdefault(key, (kind, word))

    def _key(self, step: Any, position: int, kind: str, word: Word) -> Any:
        """Name the parameter that holds a word, or return `None` if the word is compiled in."""
        if isinstance(word, ArrayRef):
            return None if word.storage in self.fit.offsets else word.storage
        if isinstance(word, Gate | Points):
            return None
        if not isinstance(word, bytes):
            return kind, word
        # The shapes of numgraph's own copies and fills. The user's scalars stay opaque, as in a plain launch.
        plain = isinstance(step, Call) and not step.specialize and kind == "i8"
        if plain and not any(instruction.op == "math" for instruction in step.form.instructions):
            return None
        return id(step.form), position, word

    def _value(self, step: Any, position: int, kind: str, word: Word) -> Value:
        key = self._key(step, position, kind, word)
        if isinstance(word, ArrayRef):
            base = self.shared if key is None else self.given[key]
            return self.f.offset(base, self.fit.offsets.get(word.storage, 0) + word.address)
        if key is not None:
            return self.given[key]
        return Value(
            stored_type(kind),
            str(int.from_bytes(word, "little", signed=True) if isinstance(word, bytes) else 0),
        )

    def code(self, launch_bounds: tuple[int, ...]) -> Code:
        types = tuple(stored_type(kind) for kind, _ in self.parameters.values())
        shared = f'@"{rewrite.PREFIX}_state"'
        self.module.parts.append(f"{shared} = external addrspace(3) global [0 x i8], align 128")
        f = self.f = self.module.function(
            rewrite.PREFIX, "i32", [rewrite.thread_type(0), *types], "linkonce_odr", "alwaysinline"
        )
        self.given = dict(zip(self.parameters, f.args[1:]))
        self.rank, self.shared = f.field(f.args[0], 0, "i32"), Value("i8*", '%"state"')
        f.do(f"{self.shared.name} = addrspacecast [0 x i8] addrspace(3)* {shared} to i8*")
        with f.when(f.op("icmp eq", self.rank, 0)):
            f.store(i32(0), self.shared)
        self._barrier()
        self._block(self.program.block)
        f.ret(i32(0))

        codes = dict.fromkeys(
            s.form.code for s in self.program.block.walk() if isinstance(s, Call) and s.form.code
        )
        text = str(self.module)
        symbol = "ng_" + hashlib.sha256(text.encode()).hexdigest()[:24]
        modules = dict.fromkeys(module for code in codes for module in code.modules)
        # Numba adds to one source of float16 shims, so the longest of each name has all of them.
        pieces = sorted((piece for code in codes for piece in code.links), key=lambda piece: len(piece.data))
        return Code(
            name="resident_" + "_".join(dict.fromkeys(code.name for code in codes if code in self.users)),
            argument_names=(),
            signature=(),
            options=Options(
                fastmath=any(code.options.fastmath for code in codes), launch_bounds=launch_bounds
            ),
            modules=(text.replace(rewrite.PREFIX, symbol), *modules),
            symbol=symbol,
            parameters=types,
            written=frozenset(),
            captured=(),
            exceptions={},
            cooperative=False,
            static_shared=0,
            links=tuple({piece.name: piece for piece in pieces}.values()),
        )

    def _barrier(self) -> None:
        self.f.call("void", "llvm.nvvm.barrier0")

    def _block(self, block: Block) -> None:
        for step in block.steps:
            if isinstance(step, Conditional):
                self._conditional(step)
            elif isinstance(step, Call | Control | Memcpy | Memset):
                {Call: self._launch, Control: self._control}.get(type(step), self._transfer)(step)  # type: ignore[operator]
                self._barrier()

    def _is_open(self, gate: Gate) -> Value:
        opened = self.f.op("icmp ne", self.f.load("i32", self.f.offset(self.shared, self._gates[gate])), 0)
        # Every thread must have looked before the next control step sets the gate again.
        self._barrier()
        return opened

    def _conditional(self, step: Conditional) -> None:
        f = self.f
        if step.repeats:
            with f.forever() as end:
                f.break_unless(self._is_open(step.gate), end)
                self._block(step.body)
        else:
            with f.when(self._is_open(step.gate)):
                self._block(step.body)

    def _call(self, step: Entry, thread: Value, fragile: bool = False) -> Value:
        if step.form not in self._functions:
            self._functions[step.form] = f"ng_step{len(self._functions)}"
            write_thread(self.module, self._functions[step.form], step.form)
        words = [self._value(step, n, *pair) for n, pair in enumerate(zip(step.form.words, step.words))]
        if fragile:
            words = [self._disguised(word) for word in words]
        return self.f.call("i32", self._functions[step.form], thread, i64(0), *words)

    def _control(self, step: Control) -> None:
        f = self.f
        with f.when(f.op("icmp eq", self.rank, 0)):
            opened = self._call(step, Value(rewrite.thread_type(0), "zeroinitializer"))
            for bit, gate in enumerate(word for word in step.words if isinstance(word, Gate)):
                f.store(f.op("and", f.op("lshr", opened, bit), 1), f.offset(self.shared, self._gates[gate]))

    def _transfer(self, step: Memcpy | Memset) -> None:
        f, unit = self.f, len(step.pattern) if isinstance(step, Memset) else step.dst.itemsize
        type_, dst = f"i{8 * unit}", self._value(step, 0, "ptr", step.dst)
        with f.count(i64(step.dst.nbytes // unit), f.convert("zext", self.rank, "i64"), self.threads) as n:
            at = f.op("mul", n, unit)
            if isinstance(step, Memset):
                value = Value(type_, str(int.from_bytes(step.pattern, "little", signed=True)))
            else:
                value = f.load(type_, f.offset(self._value(step, 0, "ptr", step.src), at))
            f.store(value, f.offset(dst, at))

    def _launch(self, step: Call) -> None:
        f, total = self.f, launch_threads(step.config)
        fragile = traits_of(step, self.fit.holds).fragile
        if total > MOST_UNROLLED * self.threads:
            with f.count(i32(total), self.rank, self.threads) as number:
                self._thread(step, number, fragile)
            return
        for first in range(0, total, self.threads):
            number = f.op("add nuw nsw", self.rank, first)
            with f.when(f.op("icmp ult", number, total)):
                self._thread(step, number, fragile)

    def _thread(self, step: Call, number: Value, fragile: bool) -> None:
        f, config = self.f, step.config
        if self.on_gpu:
            # Keeps one thread's loads and products from being shared with the next one's.
            f.do('call void asm sideeffect "", "~{memory}"()')
        if fragile:
            number = self._disguised(number)
        sizes = (*config.block, *config.grid)
        indices = [
            f.op("urem", f.op("udiv", number, math.prod(sizes[:n])), size) if size > 1 else i32(0)
            for n, size in enumerate(sizes)
        ]
        registers = [*indices[:3], *map(i32, config.block), *indices[3:], *map(i32, config.grid)]
        self._call(step, f.struct(registers), fragile)

    def _disguised(self, word: Value) -> Value:
        """Return the same value, in a form that no compiler can tell from one that always changes."""
        f = self.f
        zero = f.let("i32", f"load volatile i32, {f.convert('bitcast', self.shared, 'i32*')}")
        if word.type == "i8*":
            return f.offset(word, f.convert("zext", zero, "i64"))
        type_ = _INTEGER.get(word.type, word.type)
        mask = f.convert("zext" if type_ == "i64" else "trunc", zero, type_)
        return f.convert("bitcast", f.op("or", f.convert("bitcast", word, type_), mask), word.type)
