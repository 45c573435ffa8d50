"""Host code that runs every thread of an entry: `i64 launch(i8** words, i64* sizes)`.

Threads that never wait for one another are a plain loop. Otherwise each is an LLVM coroutine,
and a block (with grid-wide barriers, the whole grid) resumes its threads in rounds.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from numgraph._cpu import mailbox as box
from numgraph._cpu.intrinsics import SUSPEND
from numgraph._cpu.retarget import Retargeted, retarget
from numgraph._errors import CompileError
from numgraph._kernel.form import Form, stored_type
from numgraph._kernel.instructions import write_thread
from numgraph._kernel.rewrite import thread_type
from numgraph._llvm import hostir
from numgraph._llvm.writer import NULL, Module, Value, i32, i64

#: The positions in `sizes`.
GRID, BLOCK, SHARED, POINTS = 0, 3, 6, 7


class Native(NamedTuple):
    address: int
    engine: Any


def jit(module: Any, name: str) -> Native:
    hostir.optimize(module)
    engine = llvm.create_mcjit_compiler(module, hostir.machine())
    engine.finalize_object()
    return Native(engine.get_function_address(name), engine)


class _Launcher:
    def __init__(self, module: Module, form: Form, kernel: Retargeted) -> None:
        f = self.f = module.function("ng_launch", "i64", ["i8*", "i8*"])
        self.form, self.kernel = form, kernel
        pointers, sizes = f.args
        self.words = [
            f.load(stored_type(kind), f.load("i8*", f.offset(pointers, 8 * n)))
            for n, kind in enumerate(form.words)
        ]
        given = [f.load("i32", f.offset(sizes, 8 * n)) for n in range(POINTS + 1)]
        self.grid = [*map(i32, form.grid)] if form.grid else given[GRID : GRID + 3]
        self.block = [*map(i32, form.block)] if form.block else given[BLOCK : BLOCK + 3]
        self.dynamic = given[SHARED]
        self.points = f.load("i64", f.load("i8*", f.offset(sizes, 8 * POINTS))) if form.batched else i64(1)

    def _volume(self, sizes: Sequence[Value]) -> Value:
        return functools.reduce(
            lambda a, b: self.f.op("mul", a, b), (self.f.convert("zext", n, "i64") for n in sizes)
        )

    @contextmanager
    def _each(self, sizes: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
        """Loop over a 3-D range, x fastest. Yield the index, and its place in that order."""
        f = self.f
        with ExitStack() as loops:
            z, y, x = (loops.enter_context(f.count(size)) for size in reversed(sizes))
            yield [x, y, z], f.op("add", f.op("mul", f.op("add", f.op("mul", z, sizes[1]), y), sizes[0]), x)

    def _arguments(
        self, block: list[Value], thread: list[Value], rank: Value, shared: Value, mailbox: Value
    ) -> list[Value]:
        host = self.f.struct([shared, mailbox, self.dynamic, self.f.op("and", rank, 31)])
        return [host, self.f.struct([*thread, *self.block, *block, *self.grid])]

    def _shared_size(self) -> Value:
        size = self.f.op("add", self.f.convert("zext", self.dynamic, "i64"), self.kernel.shared + 128)
        return self.f.op("and", size, -128)

    def control(self) -> None:
        f, opened = self.f, self.f.variable("i32", i32(0))
        nobody = Value(box.HOST, "zeroinitializer"), Value(thread_type(0), "zeroinitializer")
        with f.count(self.points) as point:
            f.store(
                f.op("or", f.load("i32", opened), f.call("i32", "ng_thread", *nobody, point, *self.words)),
                opened,
            )
        for n, gate in enumerate(self.words[1 : 1 + self.form.gates]):
            f.store(
                f.op("and", f.op("lshr", f.load("i32", opened), n), 1), f.convert("inttoptr", gate, "i8*")
            )
        f.ret(i64(0))

    def plain(self) -> None:
        f = self.f
        shared = f.let("i8*", f"alloca i8, {self._shared_size()}, align 128")
        mailbox = f.convert("bitcast", f.variable(f"[{box.FIELDS} x i64]"), "i8*")
        with (
            f.count(self.points) as point,
            self._each(self.grid) as (block, _),
            self._each(self.block) as (thread, rank),
        ):
            f.call(
                "i32", "ng_thread", *self._arguments(block, thread, rank, shared, mailbox), point, *self.words
            )
        f.ret(i64(0))

    def waiting(self) -> None:
        from numgraph._cpu.scheduler import DEADLOCK, release_function

        f, whole_grid = self.f, self.kernel.waits == "grid"
        blocks, threads, size = (
            self._volume(self.grid) if whole_grid else i64(1),
            self._volume(self.block),
            self._shared_size(),
        )
        count = f.op("mul", blocks, threads)
        mailboxes, shared = (
            f.call("i8*", "calloc", count, i64(8 * box.FIELDS)),
            f.call("i8*", "calloc", blocks, size),
        )
        stuck = f.variable("i64", i64(0))

        def mailbox(n: Value) -> Value:
            return f.offset(mailboxes, f.op("mul", n, 8 * box.FIELDS))

        def finish() -> None:
            with f.forever() as end:
                callee = f"inttoptr (i64 {release_function().address} to i8*)"
                released = f.let("i64", f"call i64 {callee}({mailboxes}, {count}, {threads})")
                with f.when(f.op("icmp eq", released, DEADLOCK)):
                    f.store(i64(1), stuck)
                f.break_unless(f.op("icmp sgt", released, 0), end)
                with f.count(count) as n, f.when(f.op("icmp eq", f.load("i64", mailbox(n)), box.READY)):
                    f.call("void", "llvm.coro.resume", f.load("i8*", box.field(f, mailbox(n), box.FRAME)))

        with f.count(self.points) as point:
            with self._each(self.grid) as (block, place):
                slot = f.convert("zext", place, "i64") if whole_grid else i64(0)
                with self._each(self.block) as (thread, rank):
                    own = mailbox(f.op("add", f.op("mul", slot, threads), f.convert("zext", rank, "i64")))
                    arguments = self._arguments(
                        block, thread, rank, f.offset(shared, f.op("mul", slot, size)), own
                    )
                    f.call("i8*", "ng_coroutine", *arguments, point, *self.words)
                if not whole_grid:
                    finish()
            if whole_grid:
                finish()
        with f.count(count) as n:
            f.call("void", "free", f.load("i8*", box.field(f, mailbox(n), box.FRAME)))
        f.call("void", "free", mailboxes)
        f.call("void", "free", shared)
        f.ret(f.load("i64", stuck))


def _coroutine(form: Form, modules: list[str]) -> Any:
    """Wrap a thread in a coroutine, whose frame the next block's thread of the same rank uses again."""
    module = Module()
    f = module.function(
        "ng_coroutine", "i8*", [box.HOST, thread_type(0), "i64", *map(stored_type, form.words)]
    )
    mailbox = f.field(f.args[0], 1, "i8*")
    identity, frame = (
        f.call("token", "llvm.coro.id", i32(0), NULL, NULL, NULL),
        box.field(f, mailbox, box.FRAME),
    )
    with f.when(f.op("icmp eq", f.load("i8*", frame), NULL)):
        size = f.op("and", f.op("add", f.call("i64", "llvm.coro.size.i64"), 127), -128)
        f.store(f.call("i8*", "aligned_alloc", i64(128), size), frame)
    handle = f.call("i8*", "llvm.coro.begin", identity, f.load("i8*", frame))
    # LLVM takes the handle for fresh memory, and drops all stores to the frame unless the handle is kept.
    f.store(handle, frame)
    f.call("i32", "ng_thread", *f.args)
    f.store(i64(box.DONE), mailbox)
    f.do("br label %ng.away")
    f.label("ng.away")
    f.call("void", "llvm.coro.end", handle, Value("i1", "false"), Value("token", "none"))
    f.ret(NULL)

    # A suspension must lie in the coroutine itself, so everything is inlined before they are joined up.
    whole = hostir.join([str(module), *modules], keep="ng_coroutine")
    hostir.run_passes(whole, "always_inliner", "global_dead_code_eliminate")
    text = str(whole)
    start = text.index("define ptr @ng_coroutine")
    end = text.index("\n}\n", start)
    body = re.sub(
        rf"call void @{re.escape(SUSPEND)}\(\).*\n\s*unreachable", "br label %ng.away", text[start:end]
    )
    text = text[:start] + body.replace(") {\n", ") presplitcoroutine noinline {\n", 1) + text[end:]
    if f"call void @{SUSPEND}" in text:
        raise CompileError(
            f"the CPU device cannot run {form.code}: it waits at a barrier in a recursive function"
        )
    return llvm.parse_assembly(text)


@functools.lru_cache(maxsize=512)
def build_launcher(form: Form) -> Native:
    thread = Module()
    write_thread(thread, "ng_thread", form)
    texts = [str(thread).replace('define internal i32 @"ng_thread"', 'define i32 @"ng_thread"')]
    kernel = retarget([*texts, *(form.code.modules if form.code else ())], form.code)
    module = Module()
    launcher = _Launcher(module, form, kernel)
    (launcher.control if form.code is None else launcher.waiting if kernel.waits else launcher.plain)()
    with hostir.lock:
        whole = hostir.join([str(module), *([] if kernel.waits else kernel.modules)], keep="ng_launch")
        if kernel.waits:
            whole.link_in(_coroutine(form, kernel.modules))
        return jit(whole, "ng_launch")
