"""What keeping a point's state on the chip gains, and whether "auto" picks well."""

import functools

import numpy as np
import pytest
from numba import cuda, float32
from timing import medians_in_turn, shown

import numgraph as ng
from kernels import gray_scott, ising

pytestmark = pytest.mark.gpu


@cuda.jit
def string(old, now, new, courant2):
    i = cuda.grid(1)
    if 0 < i < now.size - 1:
        curvature = now[i - 1] - float32(2) * now[i] + now[i + 1]
        new[i] = float32(2) * now[i] - old[i] + courant2 * curvature


def plucked_string(cells, steps):
    first = np.exp(-(np.linspace(-9, 21, cells, dtype=np.float32) ** 2))
    with ng.Graph() as g:
        courant2 = g.param("courant2", np.float32(0.5))
        old, now, new = g.array(first), g.array(first, name="u"), g.array(first)
        for t in g.loop(steps):
            string[-(-cells // 256), 256](old, now, new, courant2)
            old, now, new = now, new, old
    return g


LOADS = {
    "Gray-Scott, 64², 4,000 steps": lambda: (gray_scott.build(64, 4000), "feed", (0.02, 0.06), "v"),
    "Gray-Scott, 50², 4,001 steps": lambda: (gray_scott.build(50, 4001), "feed", (0.02, 0.06), "v"),
    "Ising, 64², 500 passes": lambda: (ising.model(64, 50), "temperature", (1.5, 3.0), "totals"),
    "1-D wave, 1,000 cells, 4,001 steps": lambda: (plucked_string(1000, 4001), "courant2", (0.1, 0.9), "u"),
}


@pytest.mark.parametrize("load", LOADS)
def test_resident_against_plain_launches(race, load):
    graph, axis, ends, output = LOADS[load]()
    points = {axis: np.linspace(*ends, 1024)}
    with (
        ng.Sweep(graph, [output], strategy="resident", progress=False) as resident,
        ng.Sweep(graph, [output], strategy="batch", optimize=False, progress=False) as batch,
    ):
        contenders = {"resident": lambda: resident(points), "plain launches": lambda: batch(points)}
        results = race(f"{load}, 1,024 points", contenders)
    np.testing.assert_array_equal(results["resident"][output], results["plain launches"][output])


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        (16, [1, 1000, 10**5]),
        (64, [1, 32, 1000, 10**4]),
        (100, [1, 32, 100, 1000]),
        (256, [1, 100]),
        (1024, [1, 10]),
    ],
)
def test_auto_against_each_strategy(note, size, counts):
    """Each figure is a whole call of `ng.sweep`, once its kernels are compiled."""
    graph = gray_scott.build(size, 2000)
    for count in counts:
        points, runs, results = {"feed": np.linspace(0.02, 0.06, count)}, {}, {}
        # With more points than its eight streams, "update" is far behind, and slow to measure.
        for strategy in ("auto", "resident", "batch", *["update"] * (count <= 32)):
            run = functools.partial(ng.sweep, graph, points, ["v"], strategy=strategy, progress=False)
            try:
                results[strategy] = run()
            except ng.GraphError:
                continue
            runs[strategy] = run
            np.testing.assert_array_equal(results[strategy].v, results["auto"].v)
        times = medians_in_turn(runs, 3 if count * size**2 > 5 * 10**6 else 9)
        best = min(seconds for strategy, seconds in times.items() if strategy != "auto")
        listed = ", ".join(f"{strategy} {shown(seconds)}" for strategy, seconds in times.items())
        note(
            f"Auto, {size}², {count} points: chose {results['auto'].strategy}, "
            f"{times['auto'] / best:.2f}x the best ({listed})"
        )


@cuda.jit
def stores_first(u, v, u_next, v_next, feed, kill):
    j, i = cuda.grid(2)
    if i < u.shape[0] and j < u.shape[1]:
        a, b = u[i, j], v[i, j]
        reaction = a * b * b
        around = gray_scott.laplacian(u, i, j)
        u_next[i, j] = a + (gray_scott.DIFFUSION_U * around - reaction + feed * (float32(1) - a))
        around = gray_scott.laplacian(v, i, j)
        v_next[i, j] = b + (gray_scott.DIFFUSION_V * around + reaction - (feed + kill) * b)


def test_the_order_of_statements_costs_nothing(race, monkeypatch):
    points, usual = {"feed": np.linspace(0.02, 0.06, 1024)}, gray_scott.build(64, 4000)
    monkeypatch.setattr(gray_scott, "react", stores_first)
    with (
        ng.Sweep(usual, ["v"], progress=False) as gallery,
        ng.Sweep(gray_scott.build(64, 4000), ["v"], progress=False) as reordered,
    ):
        contenders = {"the gallery's": lambda: gallery(points), "storing u first": lambda: reordered(points)}
        results = race("Gray-Scott, 64², 4,000 steps, 1,024 points, by the kernel", contenders)
    np.testing.assert_array_equal(*(result.v for result in results.values()))
