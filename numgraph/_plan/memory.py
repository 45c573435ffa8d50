"""Plans fills, copies and swaps: as memset and memcpy where those serve, else as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, array_of, overlap
from numgraph._graph.expr import Term, constant
from numgraph._plan import builtins
from numgraph._plan.emitter import Emitter
from numgraph._plan.folding import Axis
from numgraph._plan.steps import Memcpy, Memset
from numgraph._trace.make import broadcast


def joined(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Make one axis of neighbours that every array steps through evenly."""
    kept: list[Axis] = []
    for size, strides in (axis for axis in axes if axis[0] != 1):
        if kept and kept[-1][1] == tuple(stride * size for stride in strides):
            size *= kept.pop()[0]
        kept.append((size, strides))
    return tuple(kept)


def fewest_axes(arrays: Sequence[ArrayRef]) -> tuple[Axis, ...]:
    """Return axes that pair the same elements of arrays of one shape, the first one's slowest first."""
    axes = zip(arrays[0].shape, zip(*(array.strides for array in arrays)))
    return joined(sorted(axes, key=lambda axis: -abs(axis[1][0])))


def _merged(arrays: Sequence[ArrayRef]) -> list[ArrayRef]:
    """Give arrays of one shape the fewest axes, but at least one."""
    shape, strides = zip(*fewest_axes(arrays) or [(1, tuple(array.itemsize for array in arrays))])
    return [array.replace(shape=shape, strides=own) for array, own in zip(arrays, zip(*strides))]


def alignment(*arrays: ArrayRef) -> int:
    """Return the largest unit, up to 8 bytes, at a multiple of which every element begins."""
    steps = [
        s
        for array in arrays
        for n, s in (*zip(array.shape, array.strides), *(p[1:] for p in array.picks))
        if n > 1
    ]
    return math.gcd(8, *steps, *(array.address for array in arrays))


def _as_words(*arrays: ArrayRef) -> list[ArrayRef]:
    """View arrays of any dtype as unsigned integers, the widest that their alignment allows."""
    unit = math.gcd(alignment(*arrays), arrays[0].itemsize)
    dtype = np.dtype(f"u{unit}")
    return _merged(
        [
            a.replace(shape=(*a.shape, a.itemsize // unit), strides=(*a.strides, unit), dtype=dtype)
            for a in arrays
        ]
    )


def _native(out: Emitter, *arrays: ArrayRef) -> bool:
    """Whether a memset or memcpy node serves: one stretch of bytes, for one point, with no mask."""
    plain = all(array.strides == (array.itemsize,) and not array.picks for array in arrays)
    return plain and out.guard is None and not out.settings.batched


def fill(out: Emitter, dst: ArrayRef, value: Term | bytes) -> None:
    if not dst.size:
        return
    aligned = alignment(dst) >= dst.dtype.alignment
    if isinstance(value, Term) and not aligned:
        element = out.scratch((), dst.dtype, "element")
        out.assign(element, value)
        copy(out, dst, element)
    elif isinstance(value, Term) and dst.size == 1 and out.item.enabled:
        out.assign(dst, value)
    elif isinstance(value, Term):
        out.call(builtins.launch(builtins.fill, *_merged([dst]), value), specialize=False)
    else:
        _fill_bytes(out, dst, value)


def _fill_bytes(out: Emitter, dst: ArrayRef, element: bytes) -> None:
    (words,) = _as_words(dst)
    unit = words.itemsize
    if element != element[:unit] * (len(element) // unit):
        data = np.frombuffer(element, np.dtype((np.void, len(element)))).reshape(())
        copy(out, dst, array_of(data, writable=False).replace(dtype=dst.dtype))
    elif _native(out, words) and element[:unit] == element[: min(unit, 4)] * max(unit // 4, 1):
        out.add_op(Memset(words, element[: min(unit, 4)]), ops.Copy(words, words))
    else:
        value = constant(np.frombuffer(element[:unit], words.dtype)[0])
        out.call(builtins.launch(builtins.fill, words, value), specialize=False)


def copy(out: Emitter, dst: ArrayRef, src: ArrayRef) -> None:
    if not dst.size:
        return
    if overlap(dst, src):
        kept = out.scratch(src.shape, src.dtype, "overlap")
        with out.if_in_range(dst, src):
            copy(out, kept, src)
            copy(out, dst, kept)
        return
    to, source = _as_words(dst, broadcast(src, dst.shape))
    if _native(out, to, source):
        out.add_op(Memcpy(to, source), ops.Copy(to, source))
    else:
        out.call(builtins.launch(builtins.copy, to, source), specialize=False)


def swap(out: Emitter, a: ArrayRef, b: ArrayRef) -> None:
    if a.size:
        out.call(builtins.launch(builtins.swap, *_as_words(a, b)), specialize=False)


def contiguous(out: Emitter, array: ArrayRef, purpose: object, padded: bool = False) -> ArrayRef:
    """Return a C-contiguous copy of `array` in working memory."""
    kept = out.scratch(array.shape, array.dtype, purpose, padded)
    copy(out, kept, array)
    return kept


def launch(out: Emitter, op: ops.Launch) -> None:
    """Launch a kernel. It works on a copy of any NumPy array that does not begin at an aligned address."""
    arguments, copies = list(op.arguments), []
    for n, argument in enumerate(arguments):
        array = argument.value
        if isinstance(array, ArrayRef) and array.size and array.address % array.dtype.alignment:
            flip = array.layout == "F"
            kept = contiguous(out, array.T, n, True).T if flip else contiguous(out, array, n, True)
            arguments[n] = argument._replace(value=kept)
            copies.append((array, kept, argument.written))
    specialize = out.settings.specialize and not (op.code and op.code.unpinnable)
    out.call(op.replace(arguments=tuple(arguments)) if copies else op, specialize)
    for array, kept, written in copies:
        if written:
            copy(out, array, kept)
