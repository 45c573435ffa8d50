"""Whether a program can run in one block, and which of its arrays then live in shared memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from numgraph._config import launch_threads
from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._graph.ops import Launch
from numgraph._kernel.code import Code
from numgraph._plan.steps import Call, Conditional, Program, stride_of
from numgraph._plan.traits import needs_real_threads

#: Bounds the time to compile, and the kernel's parameters.
_MOST_STEPS, _MOST_WORDS = 200, 3000
#: A launch is taken to touch only a part of an array that has more bytes than this for each of its threads.
_BYTES_PER_THREAD = 128
#: Shared memory begins with a word that is always zero, and then has one for each gate.
GATES_AT = 16


class Unfit(Exception):
    """The reason why a program cannot be resident."""


class Fit(NamedTuple):
    offsets: dict[Storage, int]
    nbytes: int
    #: The threads of the largest launch of a user's kernel.
    threads: int

    def holds(self, array: ArrayRef) -> bool:
        return array.storage in self.offsets


def check_unplanned(
    launches: Iterable[Launch], codes: Collection[Code], pinned: Collection[Storage], room: int
) -> None:
    """Raise `Unfit` for what shows in the description. `pinned` is the memory that the host uses."""
    for code in codes:
        if problem := needs_real_threads(code):
            raise Unfit(f"{code} {problem}")
    if len({code.options.fastmath for code in codes}) > 1:
        raise Unfit("some of its kernels use fastmath and others do not")
    _state(launches, pinned, room)


def _state(launches: Iterable[Launch], pinned: Collection[Storage], room: int) -> set[Storage]:
    """Return the memory that must be in shared memory, or raise `Unfit` if `room` bytes cannot hold it."""
    state = {
        array.storage
        for launch in launches
        for array, _ in launch.arrays()
        if not array.picks and array.storage.nbytes <= _BYTES_PER_THREAD * launch_threads(launch.config)
    }
    state = {storage for storage in state if storage.kind != "owned" and storage not in pinned}
    if sum(map(stride_of, state)) > room:
        needed = sum(storage.nbytes for storage in state)
        raise Unfit(f"a point's state takes {needed:,} bytes, and a block has room for {room:,}")
    return state


def fit(program: Program, users: Collection[Code], pinned: Collection[Storage], room: int) -> Fit:
    """Place the arrays in `room` bytes. `pinned` are those that the host reads or writes."""
    steps = list(program.block.walk())
    calls = [step for step in steps if isinstance(step, Call)]
    if len(steps) > _MOST_STEPS or sum(len(step.words) for step in calls) > _MOST_WORDS:
        raise Unfit(f"it has {len(steps)} steps, which is too long for one kernel")
    launches = [step for step in calls if step.form.code in users]
    candidates = [s for s in program.storages if s.kind != "owned" and s not in (*pinned, program.status)]
    size = GATES_AT + 16 * -(-sum(isinstance(step, Conditional) for step in steps) // 4)
    state = _state((step.launch for step in launches), pinned, room - size)
    offsets = {}
    for storage in sorted(candidates, key=lambda storage: (storage not in state, storage.nbytes)):
        # Large snapshots stay in device memory, which leaves room for more points on each multiprocessor.
        if storage in state or (storage.nbytes <= room // 16 and size + stride_of(storage) <= room):
            offsets[storage], size = size, size + stride_of(storage)
    return Fit(offsets, size, max((launch_threads(step.config) for step in launches or calls), default=1))
