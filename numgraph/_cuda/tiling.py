"""Lets each real block of a very large launch do the work of several.

A thread then has the loads of several cells in flight at once, which is what a kernel that is bound
by memory needs. The kernel sees the indices of the launch that the user wrote.
"""

from __future__ import annotations

from numgraph._compile.entry import UNTILED
from numgraph._config import Dim3, launch_threads
from numgraph._graph.arrays import Array, overlap
from numgraph._plan.steps import Call, Entry
from numgraph._plan.traits import needs_real_threads, traits_of

_BLOCKS = 2
#: Enough that every multiprocessor still gets several rounds of blocks.
_LEAST_THREADS = 2**22


def tile_of(step: Entry) -> Dim3:
    """Return how many of the launch's blocks each real one stands for, along x, y and z."""
    code = step.form.code
    if not isinstance(step, Call) or code is None or step.form.grid is None:
        return UNTILED
    config = step.config
    threads = launch_threads(config)
    axis = next((n for n in (1, 0) if config.grid[n] % _BLOCKS == 0), None)
    if threads < _LEAST_THREADS or axis is None or config.cluster or config.cooperative:
        return UNTILED
    if (
        step.launch.barrier
        or code.options.max_registers
        or code.options.launch_bounds
        or needs_real_threads(code)
    ):
        return UNTILED
    # The entry promises the compiler that no array that is written overlaps another.
    arrays = [word for word in step.words if isinstance(word, Array)]
    for array, written in step.launch.arrays():
        if written and sum(overlap(array, other) for other in arrays) > 1:
            return UNTILED
    if any(traits_of(step, lambda array: 2 * array.size > threads)):
        return UNTILED
    return (1, _BLOCKS, 1) if axis else (_BLOCKS, 1, 1)
