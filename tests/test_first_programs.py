"""The diffusion example and Gray-Scott, against plain Numba on a GPU and against NumPy everywhere."""

import numpy as np
import pytest
from numba import cuda

import numgraph as ng
from kernels import gray_scott

FEEDS, KILLS = np.float32([0.03, 0.05]), np.float32([0.055, 0.06, 0.065])


def fused(a, b, c):
    """float64 holds the product of two float32s exactly."""
    return (np.float64(a) * b + c).astype(np.float32)


def gray_scott_in_numpy(size, steps, feed, kill):
    """It fuses the products that Numba fuses for a Hopper card."""

    def laplacian(a):
        return (np.roll(a, 1, 0) + np.roll(a, -1, 0)) + (np.roll(a, 1, 1) + np.roll(a, -1, 1)) - 4 * a

    u, v = gray_scott.first_state(size)
    for t in range(steps):
        reaction = u * v * v
        du = fused(feed, 1 - u, fused(gray_scott.DIFFUSION_U, laplacian(u), -reaction))
        u, v = u + du, v + fused(-(feed + kill), v, fused(gray_scott.DIFFUSION_V, laplacian(v), reaction))
    return v


def gray_scott_in_numba(size, steps, feed, kill):
    u, v = gray_scott.first_state(size)
    state = [cuda.to_device(array) for array in (u, v, 0 * u, 0 * v)]
    return gray_scott.numba_loop(state, steps, feed, kill)[1].copy_to_host()


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 1001])
@pytest.mark.parametrize("size", [40, pytest.param(64, marks=pytest.mark.gpu)])
def test_gray_scott_bit_for_bit(device, size, steps):
    reference = gray_scott_in_numba if device == "cuda" else gray_scott_in_numpy
    expected = [[reference(size, steps, feed, kill) for kill in KILLS] for feed in FEEDS]
    graph = gray_scott.build(size, steps)
    for strategy in ("update", "batch", "resident", "auto"):
        result = ng.sweep(graph, {"feed": FEEDS, "kill": KILLS}, ["v"], device=device, strategy=strategy)
        np.testing.assert_array_equal(result.v, expected)
    for specialize in (True, False) if device == "cuda" else (True,):
        with graph.instantiate(device, specialize=specialize) as sim:
            sim.run(feed=FEEDS[1], kill=KILLS[2])
            np.testing.assert_array_equal(sim.read("v"), expected[1][2])


def test_the_demo_draws_its_map(device, tmp_path):
    from matplotlib.image import imread

    result = ng.sweep(gray_scott.build(40, 200), {"feed": FEEDS, "kill": KILLS}, ["v"], device=device)
    gray_scott.draw(result, tmp_path / "map.png")
    assert imread(tmp_path / "map.png")[..., :3].std() > 0.1
