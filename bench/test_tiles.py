"""Single runs whose loops are tiled in time, beside JAX and `optimize=False`."""

import numpy as np
import peers
import pytest

from kernels import fdtd, gray_scott

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("n", "steps"), [(4096, 400), (3001, 400), (1024, 2000), (1000, 2000), (128, 4000)])
def test_gray_scott(race_tiles, n, steps):
    jax = peers.jax_sweep(n, steps, [0.035], [0.06], to_host=False)
    ours = race_tiles(f"Gray-Scott, {n}², {steps:,} steps", gray_scott.build(n, steps), "v", {"JAX": jax})
    assert np.mean(np.abs(ours - np.asarray(jax())[0]) < 1e-2) > 0.9


@pytest.mark.parametrize(("n", "steps"), [(4096, 400), (512, 2000)])
def test_fdtd(race_tiles, n, steps):
    jax = peers.jax_fdtd(n, steps)
    ours = race_tiles(f"FDTD, {n}², {steps:,} steps", fdtd.model(n, steps), "ez", {"JAX": jax})
    np.testing.assert_allclose(ours, jax(), atol=1e-3)
