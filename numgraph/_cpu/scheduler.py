"""Decides which waiting threads may go on, once none can run."""

from __future__ import annotations

import functools
from typing import Any

import numba
from numba import types

from numgraph._cpu.context import (
    AT_ACTIVE,
    AT_BLOCK,
    AT_GRID,
    AT_WARP,
    BALLOT,
    DONE,
    FIELDS,
    MASK,
    MEMBERS,
    PICKED,
    READY,
    SAME,
    SOURCE,
    STATE,
    VALUE,
)

#: Returned when threads wait for others that will never come.
DEADLOCK = -1
#: Without a signature, Numba would compile a function anew for each literal state.
_RELEASES = types.int64(types.int64[:, ::1], types.int64)


@numba.njit(_RELEASES)
def _release_warp(lanes: Any, state: int) -> int:
    """Release each group of lanes that has all its living members waiting in `state`."""
    released = 0
    for first in range(len(lanes)):
        if lanes[first, STATE] != state:
            continue
        mask, members, ballot, complete = lanes[first, MASK], 0, 0, True
        for lane in range(len(lanes)):
            if lanes[lane, STATE] == state and lanes[lane, MASK] == mask:
                members |= 1 << lane
                ballot |= (lanes[lane, VALUE] != 0) << lane
            elif state == AT_WARP and mask >> lane & 1 and lanes[lane, STATE] != DONE:
                complete = False
        for lane in range(len(lanes) if complete else 0):
            if members >> lane & 1:
                source, same = lanes[lane, SOURCE], 0
                for other in range(len(lanes) if source < 0 else 0):
                    same |= (lanes[other, VALUE] == lanes[lane, VALUE]) << other
                lanes[lane, PICKED] = lanes[source if source >= 0 and members >> source & 1 else lane, VALUE]
                lanes[lane, BALLOT], lanes[lane, SAME], lanes[lane, MEMBERS] = ballot, same & members, members
                lanes[lane, STATE] = READY
                released += 1
    return released


@numba.njit(_RELEASES)
def _release_all(threads: Any, state: int) -> int:
    """Release a barrier if every living thread is at it."""
    waiting = votes = 0
    for n in range(len(threads)):
        if threads[n, STATE] == state:
            waiting += 1
            votes += threads[n, VALUE] != 0
        elif threads[n, STATE] != DONE:
            return 0
    for n in range(len(threads)):
        if threads[n, STATE] == state:
            threads[n, STATE], threads[n, BALLOT], threads[n, MEMBERS] = READY, votes, waiting
    return waiting


def _release(address: Any, count: int, block_size: int) -> int:
    threads, released = numba.carray(address, (count, FIELDS)), 0
    for first in range(0, count, block_size):
        block = threads[first : first + block_size]
        freed = _release_all(block, AT_BLOCK)
        for warp in range(0, 0 if freed else block_size, 32):
            lanes = block[warp : warp + 32]
            # Lanes that ask which are active wait longest, so that others can catch up with them.
            freed += _release_warp(lanes, AT_WARP) or _release_warp(lanes, AT_ACTIVE)
        released += freed
    released = released or _release_all(threads, AT_GRID)
    for n in range(0 if released else count):
        if threads[n, STATE] != DONE:
            return DEADLOCK
    return released


@functools.cache
def release_function() -> Any:
    """Compile `release(contexts, count, block_size)`, which returns how many threads it made ready."""
    return numba.cfunc(types.int64(types.CPointer(types.int64), types.int64, types.int64))(_release)
