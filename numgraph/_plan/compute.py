"""Plans values and reductions. A reduction is a chain of stages, of which the first also computes the value.

The order of a sum follows from the shape alone: at each stage, with `width` results for `length` elements,
result j is the sum of the elements j, j + width and so on.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.expr import Term, leaves, rewritten
from numgraph._plan import memory
from numgraph._plan.emitter import Emitter
from numgraph._plan.folding import Axis, Formula, Stage, code_for, source

#: How many elements one thread folds at each stage of a reduction.
FAN_IN = 64


def _formula(value: Term) -> tuple[Formula, list[Term]]:
    """Take out the largest parts that are the same for every element. They become arguments."""
    scalars: dict[bytes, tuple[Term, Term]] = {}

    def rule(term: Term, parent: Term | None) -> Term | None:
        if leaves(term, "source"):
            return None
        # An exponent decides how a power is computed.
        if term.op == "const" and parent is not None and "power" in parent.op and term is parent.args[1]:
            return term
        return scalars.setdefault(term.key, (term, source(-1 - len(scalars), term.dtype)))[1]

    term = rewritten(value, rule)
    return Formula(term, term.key), [scalar for scalar, _ in scalars.values()]


def _launch(out: Emitter, stage: Stage, arrays: Sequence[ArrayRef], scalars: Sequence[Term]) -> None:
    arguments = [ops.Argument("an array", ops.Role.RECORD, array, not n) for n, array in enumerate(arrays)]
    arguments += (ops.Argument(ops.FILLED, ops.Role.SCALAR, scalar) for scalar in scalars)
    config = LaunchConfig.cover(stage.threads, min(256, -(-stage.threads // 32) * 32))
    out.call(ops.Launch(code_for(stage), config, tuple(arguments), ops.Given()), specialize=True)


def _elementwise(out: Emitter, op: ops.Compute) -> None:
    arrays, (formula, scalars) = [op.dst, *op.sources], _formula(op.value)
    outer = memory.fewest_axes(arrays)
    _launch(out, Stage(formula, op.dst.dtype, tuple(map(memory.alignment, arrays)), outer), arrays, scalars)


def _fold(out: Emitter, op: ops.Compute, dst: ArrayRef) -> None:
    """Add a stage. `dst` has the axes that are kept, and then one for the results of each element."""
    shape, (formula, scalars) = op.sources[0].shape, _formula(op.value)
    kept = [n for n in range(len(shape)) if n not in op.axes]
    strides = dict(zip(kept, dst.strides))

    def axes(numbers: Iterable[int]) -> tuple[Axis, ...]:
        return memory.joined(
            (shape[n], (strides.get(n, 0), *(s.strides[n] for s in op.sources))) for n in numbers
        )

    last, arrays = max(op.axes, default=len(shape)), [dst, *op.sources]
    stage = Stage(
        formula,
        dst.dtype,
        tuple(map(memory.alignment, arrays)),
        axes(n for n in kept if n < last),
        op.fold,
        axes(op.axes),
        (dst.shape[-1], dst.strides[-1]),
        axes(n for n in kept if n > last),
    )
    _launch(out, stage, arrays, scalars)


def _reduction(out: Emitter, op: ops.Compute) -> None:
    shape, working = op.sources[0].shape, op.value.dtype
    kept = [size for n, size in enumerate(shape) if n not in op.axes]
    before = sum(n not in op.axes for n in range(max(op.axes, default=len(shape))))
    length = math.prod(shape[n] for n in op.axes)
    while length > FAN_IN:
        length = -(-length // FAN_IN)
        partial = out.scratch((*kept[:before], length, *kept[before:]), working, "partial")
        _fold(out, op, partial.derived(lambda shadow: np.moveaxis(shadow, before, -1)))
        op = op.replace(value=source(0, working), sources=(partial,), axes=(before,))
    result = op.dst.reshape(kept)
    shared = any(overlap(result, array) for array in op.sources)
    target = out.scratch(result.shape, result.dtype, "result") if shared else result
    _fold(out, op, target[..., None])
    if shared:
        memory.copy(out, result, target)


def compute(out: Emitter, op: ops.Compute) -> None:
    if not op.sources[0].size:
        memory.fill(out, op.dst, bytes(op.dst.itemsize))
    elif op.fold is None:
        _elementwise(out, op)
    else:
        with out.if_in_range(op.dst, *op.sources):
            _reduction(out, op)


def reduce(out: Emitter, op: ops.Reduce) -> None:
    src, dst = (a.replace(dtype=np.dtype(np.uint8)) if a.dtype.kind == "b" else a for a in (op.src, op.out))
    working = (
        np.result_type(src.dtype, dst.dtype) if dst.dtype.kind in "fc" else np.dtype(f"{src.dtype.kind}8")
    )
    value = Term("cast", (source(0, src.dtype),), np.dtype(np.float32) if working == np.float16 else working)
    compute(
        out, ops.Compute(dst, value, (src,), op.op, tuple(range(src.ndim)) if op.axis is None else op.axis)
    )
