"""numgraph's own kernels. They use no barrier or shared memory, so every strategy can run them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from numgraph._config import LaunchConfig
from numgraph._graph.ops import Launch
from numgraph._trace.arguments import make_own_launch


def fill(dst: Any, value: Any) -> None:
    i = cuda.grid(1)
    if i < dst.size:
        dst.flat[i] = value


def copy(dst: Any, src: Any) -> None:
    i = cuda.grid(1)
    if i < dst.size:
        dst.flat[i] = src.flat[i]


def swap(a: Any, b: Any) -> None:
    i = cuda.grid(1)
    if i < a.size:
        kept = a.flat[i]
        a.flat[i] = b.flat[i]
        b.flat[i] = kept


@functools.cache
def reduction(op: str, dtype: np.dtype) -> Callable[..., None]:
    """Make the kernel that folds `src[outer, n, inner]` into `dst[outer, m, inner]`, working in `dtype`."""
    cast = dtype.type
    combine = cuda.jit(device=True)(
        {
            "sum": lambda a, b: a + b,
            "min": lambda a, b: b if b < a or b != b else a,
            "max": lambda a, b: b if b > a or b != b else a,
        }[op]
    )

    def reduce(dst: Any, src: Any) -> None:
        i = cuda.grid(1)
        if i < dst.size:
            _, m, inner = dst.shape
            n = src.shape[1]
            outer, j, k = i // (m * inner), i // inner % m, i % inner
            total = cast(src[outer, j, k])
            for row in range(1, n // m):
                total = cast(combine(total, cast(src[outer, row * m + j, k])))
            if j < n % m:
                total = cast(combine(total, cast(src[outer, n // m * m + j, k])))
            dst[outer, j, k] = total

    return reduce


def launch(kernel: Callable[..., None], *args: Any) -> Launch:
    """Launch a thread for each element of the first argument. One compile serves all strides."""
    threads = args[0].size
    return make_own_launch(kernel, LaunchConfig.cover(threads, min(256, -(-threads // 32) * 32)), args)
