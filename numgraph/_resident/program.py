"""Turns a program for one point into a batch of one launch, with a block for each point."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from numgraph._config import MAX_THREADS, LaunchConfig, launch_threads
from numgraph._errors import Line
from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._graph.blueprint import Body
from numgraph._graph.ops import Given, Launch
from numgraph._kernel.code import Code
from numgraph._kernel.form import Form
from numgraph._plan.arithmetic import Arithmetic
from numgraph._plan.planner import plan
from numgraph._plan.steps import CELL_BYTES, Block, Call, Cell, Program, Settings, Word, stride_of
from numgraph._plan.traits import traits_of
from numgraph._resident.fit import Fit, Unfit, fit
from numgraph._resident.kernel import MOST_UNROLLED, Writer
from numgraph._run.device import Device

#: A pass of the kernel's own loop costs two barriers and a few instructions, so it needs little unrolling.
_UNROLL = 4
#: The host runs a block's threads in turn, and needs only enough of them to show a missing barrier.
_CPU_THREADS = 3
_MOST_PARAMETERS = 480
_MOST_LAUNCHED = 2**30


class Candidate(NamedTuple):
    """A program that can be resident."""

    single: Program
    fit: Fit
    users: Collection[Code]

    @property
    def loops(self) -> bool:
        """Whether a thread of a user's kernel may have much to do."""
        launches = (s for s in self.single.block.walk() if isinstance(s, Call) and s.form.code in self.users)
        return any(traits_of(step, self.fit.holds).loops for step in launches)


def candidate(
    body: Body, users: Collection[Code], pinned: Collection[Storage], device: Device, checked: bool
) -> Candidate:
    """Plan a `body` whose launches have passed `check_unplanned` for one block, or raise `Unfit`."""
    single = plan(body, Settings(checked=checked, unroll=_UNROLL))
    if any(
        launch_threads(step.config) > _MOST_LAUNCHED for step in single.block.walk() if isinstance(step, Call)
    ):
        raise Unfit("a launch has too many threads for one block")
    return Candidate(single, fit(single, users, pinned, device.limits.most_shared), users)


def block_size(threads: int) -> int:
    """Share a launch's threads evenly among real ones.

    Half-sized blocks let a multiprocessor run another point while one waits at its barrier.
    """
    half = MAX_THREADS // 2
    rounds = -(-threads // (half if threads <= MOST_UNROLLED * half else MAX_THREADS))
    return 32 * -(-threads // (32 * rounds))


def resident_program(chosen: Candidate, swept: frozenset[str], device: Device) -> Program:
    single, on_gpu = chosen.single, device.ordinal is not None
    threads = block_size(chosen.fit.threads) if on_gpu else _CPU_THREADS
    writer = Writer(single, chosen.fit, threads, chosen.users, on_gpu)
    if len(writer.parameters) > _MOST_PARAMETERS:
        raise Unfit(f"it has {len(writer.parameters)} operands, which is too many for one kernel")
    # Left alone, the compiler spends on addresses the registers that a second block would need.
    paired = 2 * threads <= MAX_THREADS and 2 * chosen.fit.nbytes <= device.limits.most_shared
    code = writer.code((threads, 2) if paired else ())
    config = LaunchConfig(1, threads, shared_memory=chosen.fit.nbytes)

    block, entry = Block(), Arithmetic()
    storages = [s for s in single.storages if s not in chosen.fit.offsets]
    program = Program(
        block, Settings(swept=swept), single.cells, {}, single.status, single.sites, storages, set()
    )
    kinds, words = ["i4"], list[Word]([(1).to_bytes(4, "little")])

    def word(kind: str, value: Word) -> int:
        kinds.append(kind)
        words.append(value)
        return entry.emit("word", kind, data=len(words) - 1)

    def own_copy(storage: Storage, offset: int = 0) -> int:
        pointer = word("ptr", ArrayRef(storage, offset, (), (), np.dtype(np.uint8)))
        if storage.kind == "owned":
            return pointer
        distance = entry.op("mul", entry.emit("point", "i8"), entry.literal("i8", stride_of(storage)))
        return entry.emit("offset", "ptr", pointer, distance)

    def argument(kind: str, value: Word) -> int:
        if isinstance(value, ArrayRef):
            return own_copy(value.storage)
        if not isinstance(value, Cell) or swept.isdisjoint(single.cells[value.position].params):
            return word(kind, value)
        expr = single.cells[value.position]
        _, column = program.columns.setdefault(expr.key, (expr, Storage("scratch", CELL_BYTES)))
        return entry.emit("load", kind, own_copy(column, value.offset), data=int(kind[1]))

    entry.emit("call", "i4", *(argument(kind, value) for kind, value in writer.parameters.values()))
    storages += [column for _, column in program.columns.values()]
    step = Call(Launch(code, config, (), Given()), None, True, Line("<resident sweep>", 0))
    step.form = Form(
        code,
        tuple(entry.instructions),
        tuple(kinds),
        config.grid,
        config.block,
        batched=True,
        checked=single.settings.checked,
    )
    step.words = tuple(words)
    block.add(step)
    return program
