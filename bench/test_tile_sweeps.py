"""Open sweeps whose points stay on the chip, beside JAX and `optimize=False`."""

import numpy as np
import peers
import pytest

import numgraph as ng
from kernels import gray_scott

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("n", "points"), [(64, 1024), (100, 400), (128, 256), (256, 64), (512, 16)])
def test_sweep(race, n, points):
    feeds, graph = np.linspace(0.018, 0.058, points), gray_scott.build(n, 4000)
    with (
        ng.Sweep(graph, ["v"], progress=False) as ours,
        ng.Sweep(graph, ["v"], progress=False, optimize=False) as plain,
    ):
        contenders = {
            "numgraph": lambda: ours({"feed": feeds}),
            "JAX": peers.jax_sweep(n, 4000, feeds, np.full(points, 0.06)),
            "optimize=False": lambda: plain({"feed": feeds}),
        }
        strategy = contenders["numgraph"]().strategy
        results = race(f"Gray-Scott, {n}², {points:,} points, 4,000 steps ({strategy})", contenders)
    np.testing.assert_array_equal(results["numgraph"].v, results["optimize=False"].v)
    assert np.mean(np.abs(results["numgraph"].v.values - results["JAX"]).max(axis=(1, 2)) < 1e-2) > 0.6
