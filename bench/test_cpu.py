"""The CPU device beside Numba's simulator. The simulator runs in a process of its own, on less work."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from numba import cuda, float32


@cuda.jit
def stencil(u, out):
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]


@cuda.jit
def reduction(u, out):
    partial = cuda.shared.array(128, float32)
    rank = cuda.threadIdx.x
    partial[rank] = u[cuda.blockIdx.x, rank]
    half = 64
    while half:
        cuda.syncthreads()
        if rank < half:
            partial[rank] += partial[rank + half]
        half //= 2
    if rank == 0:
        out[cuda.blockIdx.x, 0] = partial[0]


def load(name, rows):
    """Return the launch, its input, and the output that it must give."""
    u = np.arange(rows * 128, dtype=np.float32).reshape(rows, 128) % 7
    expected = np.zeros_like(u)
    if name == "stencil":
        expected[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return stencil[(4, rows // 4), (32, 4)], u, expected
    expected[:, 0] = u.sum(axis=1)
    return reduction[rows, 128], u, expected


@pytest.mark.parametrize("name", ["stencil", "reduction"])
def test_against_the_simulator(note, name):
    from timing import median_seconds

    import numgraph as ng

    launch, u, expected = load(name, 2048)
    with ng.Graph() as g:
        launch(g.array(u), g.zeros(u.shape, u.dtype, name="out"))
    with g.instantiate("cpu") as sim:
        ours = u.size / median_seconds(sim.run, 9)
        np.testing.assert_array_equal(sim.read("out"), expected)
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    theirs = float(
        subprocess.run(
            [sys.executable, __file__, name], env=environment, capture_output=True, check=True
        ).stdout
    )
    note(f"CPU device, {name}, {ours:,.0f} threads/s; simulator {theirs:,.0f}; {ours / theirs:,.0f}x")


if __name__ == "__main__":
    launch, u, expected = load(sys.argv[1], 4 if sys.argv[1] == "stencil" else 1)
    out, began = np.zeros_like(u), time.perf_counter()
    launch(u, out)
    print(u.size / (time.perf_counter() - began))
    np.testing.assert_array_equal(out, expected)
