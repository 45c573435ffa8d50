"""Helpers for the tests that compare numbers."""

import cmath
import math

import numpy as np
from numba import cuda

import numgraph as ng


def run(graph, device, **params):
    sim = graph.instantiate(device)
    sim.run(**params)
    return sim


def launched(device, kernel, config, *args):
    """Launch `kernel[config]` once, on NumPy arrays, which receive its results."""
    with ng.Graph() as g:
        kernel[config](*args)
    run(g, device).close()


def kernel_of_rows(arguments, sources, **options):
    """Make a kernel that sets `out[n, i]` to `sources[n]`, where an argument stands for its element `i`."""
    lines = [f"def rows(out, {', '.join(name + 's' for name in arguments)}):", "    i = cuda.grid(1)"]
    lines += [f"    {name} = {name}s[i]" for name in arguments]
    lines += [f"    out[{n}, i] = {source}" for n, source in enumerate(sources)]
    namespace = {"cuda": cuda, "math": math, "cmath": cmath, "np": np}
    exec("\n".join(lines), namespace)
    return cuda.jit(**options)(namespace["rows"])


def rows_of(device, sources, dtype, options=None, **arrays):
    """Evaluate each source in a kernel, for each element of the arrays."""
    size = len(next(iter(arrays.values())))
    out = np.zeros((len(sources), size), dtype)
    launched(device, kernel_of_rows(list(arrays), sources, **options or {}), (1, size), out, *arrays.values())
    return dict(zip(sources, out))


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual} != {expected}"
