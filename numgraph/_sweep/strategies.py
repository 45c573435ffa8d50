"""Which strategies can serve a model, and how many points each should take at a time."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from numgraph._compile.code import Code
from numgraph._compile.entry import link_entry
from numgraph._compile.kernel import plain_form
from numgraph._config import MAX_GRID
from numgraph._errors import GraphError
from numgraph._graph import ops
from numgraph._graph.blueprint import walk
from numgraph._plan.steps import Call, Program, stride_of
from numgraph._run.device import Device
from numgraph._sweep.recipe import Recipe

STRATEGIES = ("auto", "batch", "update")

#: A batch stacks its points along z, which only Numba's own code can be kept from seeing.
_SEES_Z = r"%n?(ctaid|clusterid)(?!\.[xy])"
#: While one lane's results travel, the other computes, and each fills the gaps between the other's launches.
_BATCH_LANES, _UPDATE_LANES = 2, 16
#: The share of the cache that the state of all lanes may take, and the threads that keep a GPU busy.
_CACHE_SHARE, _BUSY_THREADS = 0.5, 2**19
_MOST_STAGED = 2**28
_MOST_CPU_POINTS = 256


class Choice(NamedTuple):
    strategy: str
    #: Why no faster strategy was taken; empty if there is none.
    reason: str


def _sees_z(code: Code, device: Device) -> str | None:
    if code.mentions(rf'asm[^"\n]*"[^"]*{_SEES_Z}'):
        return "reads its block index in inline PTX"
    linked = [piece for piece in code.links if not piece.builtin]
    if not linked or device.ordinal is None:
        return None
    if any(piece.kind not in ("cu", "ltoir", "ptx") for piece in linked):
        return "links machine code, which may read blockIdx.z"
    ptx = link_entry(plain_form(code), device.link_arch, "ptx").data  # type: ignore[attr-defined]
    return "links code, and reads blockIdx.z or gridDim.z" if re.search(_SEES_Z.encode(), ptx) else None


def _against_batch(recipe: Recipe, device: Device) -> str | None:
    seen: set[Code] = set()
    for item in walk(*recipe.model.body.items):
        op = item.op
        if isinstance(op, ops.Barrier | ops.Capture):
            return f"the {op.kind} node at {item.line} acts for one point at a time"
        if isinstance(op, ops.Allocate) and (op.device is not None or op.peer_access):
            return f"the allocation at {item.line} names its devices"
        if not isinstance(op, ops.Launch):
            continue
        if op.code is None:
            return f"the cuda.core kernel at {item.line} has no generated entry"
        if op.code.cooperative or op.config.cooperative:
            return f"{op.code} is launched cooperatively"
        if op.code not in seen and (problem := _sees_z(op.code, device)):
            return f"{op.code} {problem}"
        seen.add(op.code)
    return None


def choose(wanted: str, recipe: Recipe, device: Device) -> Choice:
    if wanted == "update":
        return Choice(wanted, "it was asked for")
    problem = _against_batch(recipe, device)
    if problem is None:
        return Choice("batch", "")
    if wanted == "batch":
        raise GraphError(f"strategy 'batch' cannot serve this graph: {problem}. Use 'update' or 'auto'.")
    return Choice("update", f"'batch' cannot serve it: {problem}")


def lanes_and_capacity(
    recipe: Recipe, program: Program, device: Device, points: int | None
) -> tuple[int, int]:
    """Return how many executables to run side by side, and the points that each takes at once.

    `points` is the size of the sweep, or `None` if it will be called with many sizes.
    """
    on_gpu, batched = device.ordinal is not None, program.settings.batched
    lanes = (_BATCH_LANES if batched else _UPDATE_LANES) if on_gpu else device.processors
    each = sum(stride_of(storage) for storage in program.storages if storage.kind != "owned")
    shared = sum(storage.nbytes for storage in program.storages if storage.kind == "owned")
    room = max(1, int(0.8 * device.free_bytes() - shared) // each)
    lanes = min(lanes, room, points or lanes)
    configs = [step.config for step in program.block.walk() if isinstance(step, Call)]
    threads = max((math.prod(config.grid) * config.threads for config in configs), default=1)
    if not batched:
        # Events and callbacks see the points in order; and a large launch leaves no room for more lanes.
        ordered = any(isinstance(item.op, ops.Barrier) for item in walk(*recipe.model.body.items))
        return 1 if ordered else min(lanes, 2) if on_gpu and threads >= _BUSY_THREADS else lanes, 1

    # A batch whose state stays in the cache from one launch to the next is the fastest.
    state = sum(map(stride_of, recipe.working.values())) or 1
    if on_gpu:
        capacity = max(int(_CACHE_SHARE * device.cache_bytes / lanes) // state, _BUSY_THREADS // threads)
    else:
        capacity = min(device.cache_bytes // state, _MOST_CPU_POINTS)
    staged = sum(array.nbytes for array in (recipe.results, *recipe.inputs.values()))
    depth = max((config.grid[2] for config in configs), default=1)
    capacity = max(1, min(capacity, room // lanes, _MOST_STAGED // staged, MAX_GRID[2] // depth))
    return lanes, capacity if points is None else even_share(points, lanes, capacity)


def even_share(points: int, lanes: int, capacity: int) -> int:
    """Return a chunk size, at most `capacity`, that gives every lane the same amount of work."""
    rounds = -(-points // (lanes * capacity))
    return max(1, -(-points // max(rounds * lanes, 1)))
