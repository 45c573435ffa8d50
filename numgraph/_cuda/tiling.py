"""Lays out the blocks of a large launch to suit the memory. The kernel sees the launch that the user wrote.

A real block that does the work of several has the loads of several cells in flight at once. And a launch
that starts where the one before it ended finds that part of the arrays still in the cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from numgraph._config import Dim3, launch_threads
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._kernel.entry import DIRECT, Layout
from numgraph._plan.steps import Call, Entry
from numgraph._plan.traits import needs_real_threads, traits_of

#: The threads of one point from which its arrays may exceed the cache.
_LEAST_REVERSED = 2**20
#: From so many threads, a quarter of the blocks still give every multiprocessor several rounds.
_LEAST_TILED = 2**22


def _tile(step: Call) -> Dim3:
    code = step.form.code
    assert code is not None
    if code.options.max_registers or code.options.launch_bounds:
        return DIRECT.tile
    # The entry promises the compiler that no array that is written overlaps another.
    arrays = [word for word in step.words if isinstance(word, ArrayRef)]
    for array, written in step.launch.arrays():
        if written and sum(overlap(array, other) for other in arrays) > 1:
            return DIRECT.tile
    x, y = (2 - blocks % 2 for blocks in step.config.grid[:2])
    return x, y, 1


def layout_of(step: Entry) -> Layout:
    code = step.form.code
    if not isinstance(step, Call) or code is None or step.form.grid is None or step.form.checked:
        return DIRECT
    config = step.config
    threads = launch_threads(config)
    if threads < _LEAST_REVERSED or config.cluster or config.cooperative:
        return DIRECT
    if step.launch.barrier or needs_real_threads(code):
        return DIRECT
    traits = traits_of(step, lambda array: 2 * array.size > threads)
    # In a loop, a thread could wait for an earlier block.
    if traits.loops:
        return DIRECT
    return Layout(DIRECT.tile if traits.fragile or threads < _LEAST_TILED else _tile(step), reversible=True)


def layouts_of(entries: Sequence[Entry]) -> dict[Entry, Layout]:
    # The passes of an unrolled loop share their words.
    twins = {(id(step.form), id(step.words)): step for step in entries}
    found = {key: layout_of(step) for key, step in twins.items()}
    return {step: found[id(step.form), id(step.words)] for step in entries}
