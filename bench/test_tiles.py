"""Stencils whose loops are tiled in time, beside JAX, a replayed stream capture and `optimize=False`."""

import numpy as np
import peers
import pytest
from numba import cuda, float32

import numgraph as ng
from kernels import cube, fdtd, gray_scott, wave

pytestmark = pytest.mark.gpu


def race_tiles(race, title, graph, name, others=None):
    """Return the result of one run, which the optimiser does not change."""
    with graph.instantiate("cuda") as sim, graph.instantiate("cuda", optimize=False) as plain:
        sim.run()
        plain.run()
        np.testing.assert_array_equal(result := sim.read(name), plain.read(name))
        race(
            f"{title} ({sim.explain().how[0]})",
            {"numgraph": sim.run, **(others or {}), "optimize=False": plain.run},
        )
    return result


@pytest.mark.parametrize(("n", "steps"), [(4096, 400), (3001, 400), (1024, 2000), (1000, 2000), (128, 4000)])
def test_gray_scott(race, n, steps):
    jax = peers.jax_sweep(n, steps, [0.035], [0.06], to_host=False)
    ours = race_tiles(
        race, f"Gray-Scott, {n}², {steps:,} steps", gray_scott.build(n, steps), "v", {"JAX": jax}
    )
    assert np.mean(np.abs(ours - np.asarray(jax())[0]) < 1e-2) > 0.9


@cuda.jit
def insulated(u, v, u_next, v_next, feed, kill):
    """Gray-Scott with edges that let nothing through, and with x down the columns."""
    x, y = cuda.grid(2)
    n, m = u.shape
    if x >= n or y >= m:
        return
    up, down, left, right = max(x - 1, 0), min(x + 1, n - 1), y - 1 if y else 0, y + 1 if y < m - 1 else y
    growth = u[x, y] * v[x, y] ** 2
    spread = u[up, y] + u[down, y] + u[x, left] + u[x, right] - float32(4) * u[x, y]
    u_next[x, y] = u[x, y] + float32(0.16) * spread - growth + feed * (float32(1) - u[x, y])
    spread = v[up, y] + v[down, y] + v[x, left] + v[x, right] - float32(4) * v[x, y]
    v_next[x, y] = v[x, y] + float32(0.08) * spread + growth - (feed + kill) * v[x, y]


@cuda.jit
def wrap_rows(u, v):
    j = cuda.grid(1)
    if j < u.shape[1]:
        u[0, j], u[-1, j], v[0, j], v[-1, j] = u[-2, j], u[1, j], v[-2, j], v[1, j]


@cuda.jit
def inside(u, v, u_next, v_next, feed, kill):
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and j < u.shape[1]:
        a, b = u[i, j], v[i, j]
        du = float32(0.16) * gray_scott.laplacian(u, i, j) - a * b * b + feed * (float32(1) - a)
        dv = float32(0.08) * gray_scott.laplacian(v, i, j) + a * b * b - (feed + kill) * b
        u_next[i, j], v_next[i, j] = a + du, b + dv


def clamped(*arguments):
    insulated[(-(-len(arguments[0]) // 16),) * 2, (16, 16)](*arguments)


def with_ghost_rows(u, v, *arguments):
    wrap_rows[-(-len(u) // 128), 128](u, v)
    inside[gray_scott.blocks_for(len(u)), gray_scott.BLOCK](u, v, *arguments)


@pytest.mark.parametrize("step", [clamped, with_ghost_rows])
@pytest.mark.parametrize(("n", "steps"), [(4096, 400), (1000, 2000)])
def test_gray_scott_in_other_styles(race, step, n, steps):
    with ng.Graph() as g:
        u, v, u_next, v_next = (g.array(first) for first in gray_scott.first_state(n) * 2)
        g.bind(v, name="v")
        for t in g.loop(steps):
            step(u, v, u_next, v_next, np.float32(0.035), np.float32(0.06))
            u, v, u_next, v_next = u_next, v_next, u, v
    race_tiles(race, f"Gray-Scott, {step.__name__}, {n}², {steps:,} steps", g, "v")


@pytest.mark.parametrize(("n", "steps"), [(4096, 400), (512, 2000)])
def test_fdtd(race, n, steps):
    jax = peers.jax_fdtd(n, steps)
    ours = race_tiles(race, f"FDTD, {n}², {steps:,} steps", fdtd.model(n, steps), "ez", {"JAX": jax})
    np.testing.assert_allclose(ours, jax(), atol=1e-3)


@cuda.jit
def heat(u, out):
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = u[i, j] + 0.2 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j])


def race_replay(race, title, first, simulate, steps):
    """`simulate(arrays, passes, stream)` returns the array to compare."""
    with ng.Graph() as g:
        g.bind(simulate([*map(g.array, first)], g.loop(steps), 0), name="result")
    state = [*map(cuda.to_device, first)]
    simulate([*map(cuda.to_device, first)], range(1), 0)
    last, replay = peers.captured(lambda stream: simulate(state, range(steps), stream))
    replay()
    expected = last.copy_to_host()
    ours = race_tiles(race, f"{title}, {steps:,} steps", g, "result", {"replay": replay})
    np.testing.assert_array_equal(ours, expected)


def test_heat_in_float64(race):
    def simulate(arrays, passes, stream):
        u, out = arrays
        for t in passes:
            heat[(128, 512), (32, 8), stream](u, out)
            u, out = out, u
        return u

    race_replay(
        race, "Heat, float64, 4096²", [np.random.default_rng(0).random((4096, 4096))] * 2, simulate, 400
    )


def test_wave(race):
    source, _, dt, launch = wave.setup(2048)

    def simulate(arrays, passes, stream):
        source, old, now, new = arrays
        for t in passes:
            wave.leapfrog[*launch, stream](old, now, new, source, (2048 * dt) ** 2, dt, t * dt)
            old, now, new = now, new, old
        return now

    race_replay(race, "Wave, float64, 2048²", [source, *np.zeros((3, *source.shape))], simulate, 1024)


@pytest.mark.parametrize(("n", "steps"), [(384, 100), (48, 2000)])
def test_cube(race, n, steps):
    def simulate(arrays, passes, stream):
        return cube.simulate(*arrays, passes, stream)

    race_replay(race, f"Heat, {n}³", [cube.first_state(n)] * 2, simulate, steps)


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
