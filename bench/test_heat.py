"""A well-written stencil, beside numgraph's own graph of Numba's unchanged code and a plain Numba loop."""

import numpy as np
import peers
import pytest
from numba import cuda, float32

import numgraph as ng

pytestmark = pytest.mark.gpu


@cuda.jit
def heat(u, out):
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
        out[i, j] = u[i, j] + float32(0.2) * (around - float32(4) * u[i, j])


def simulate(u, out, passes, stream=0):
    for t in passes:
        heat[(len(u) // 32, len(u) // 8), (32, 8), stream](u, out)
        u, out = out, u
    return u


@pytest.mark.parametrize(("size", "steps"), [(128, 4000), (4096, 1000)])
def test_heat(race, size, steps):
    first = np.random.default_rng(0).random((size, size), np.float32)
    with ng.Graph() as g:
        simulate(g.array(first, name="u"), g.array(first), g.loop(steps))
    u, out = cuda.to_device(first), cuda.to_device(first)

    def numba_loop():
        simulate(u, out, range(steps))
        cuda.synchronize()

    with g.instantiate("cuda") as sim, g.instantiate("cuda", specialize=False) as plain:
        numba_loop()
        for executable in (sim, plain):
            executable.run()
            np.testing.assert_array_equal(executable.read("u"), u.copy_to_host())
        _, replay = peers.captured(lambda stream: simulate(u, out, range(steps), stream))
        contenders = {
            "numgraph": sim.run,
            "specialize=False": plain.run,
            "Numba loop": numba_loop,
            "replay": replay,
        }
        race(f"Heat stencil, {size}², {steps:,} steps", contenders)
