"""Small models for the tests of sweeps, each beside the NumPy that it must equal."""

import numpy as np
from numba import cuda

import numgraph as ng

SIZE = 16
FIRST = np.arange(SIZE, dtype=np.float64)


@cuda.jit
def shift(u, out, gain, offset):
    i = cuda.grid(1)
    if i < u.size:
        out[i] = u[(i + 1) % u.size] * gain + offset


def shifting(steps=5, first=FIRST):
    """With gains that are powers of two, fused and unfused arithmetic agree."""
    with ng.Graph() as g:
        gain, offset, count = g.param("gain", 0.5), g.param("offset", 1.0), g.param("steps", steps)
        u, out = g.array(first, name="u"), g.zeros(SIZE, np.float64, name="previous")
        for t in g.loop(count):
            shift[1, SIZE](u, out, gain, offset)
            u, out = out, u
    return g


def shifted(gain=0.5, offset=1.0, steps=5, first=FIRST):
    u = first
    for t in range(steps):
        u = np.roll(u, -1) * gain + offset
    return u
