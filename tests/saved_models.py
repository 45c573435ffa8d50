"""The sweeps and the tuning behind tests/data/format-*: `saved_models.py FOLDER` writes them.

The committed files are never written again, so nothing here may change what the models compute. All
numbers are sums of a few powers of two, so that every way of rounding gives the same bits.
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from numba import cuda

import numgraph as ng

SIZE, STEPS, KICK = 16, 5, 0.25
WEIGHTS = np.arange(SIZE) % 3
GRAPH_POINTS = {"alpha": [0.125, 0.25, 0.5], "steps": [2, 5]}
MODEL_POINTS = {"height": [1.0, 2.0, 4.0], "alpha": [0.125, 0.25]}


@cuda.jit(device=True)
def laplacian(u, i):
    return u[(i - 1) % u.size] - 2 * u[i] + u[(i + 1) % u.size]


@cuda.jit
def diffuse(u, out, alpha):
    i = cuda.grid(1)
    if i < u.size:
        out[i] = u[i] + alpha * laplacian(u, i)


@cuda.jit
def kick(u):
    for i in range(cuda.grid(1), u.size, cuda.gridsize(1)):
        u[i] += KICK * i


def first(height):
    return height * (np.arange(SIZE) % 4 == 0)


def model(height=1.0, step=diffuse):
    with ng.Graph() as g:
        alpha, steps = g.param("alpha", 0.25), g.param("steps", STEPS)
        u, out = g.array(first(height), name="u"), g.zeros(SIZE)
        for t in g.loop(steps):
            g.launch(step, ng.LaunchConfig.cover(SIZE), u, out, alpha)
            u, out = out, u
            with g.when(t % 2 == 0):
                kick[64, 256](u)
    return g


def expected(height=1.0, alpha=0.25, steps=STEPS):
    u = first(height)
    for t in range(steps):
        u = u + alpha * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        u = u + KICK * np.arange(SIZE) * (t % 2 == 0)
    return u


def weighted(u):
    return (WEIGHTS * u).sum()


def summarise(point):
    return {"total": weighted(point["u"]), "high": point["u"] > 4}


def sweep_graph(store, **changes):
    call = {"model": model(), "points": GRAPH_POINTS, "outputs": ["u"], "device": "cpu"}
    return ng.sweep(**call | changes, strategy="update", store=store)


def sweep_model(store, **changes):
    call = {"model": model, "points": MODEL_POINTS, "outputs": ["u"], "device": "cpu", "post": summarise}
    return ng.sweep(**call | changes, strategy="update", store=store)


def every_node():
    """A graph with each kind of node that a store can hold, and no kernel, so no compiler decides it."""
    child = ng.Graph()
    with ng.Graph() as g:
        x, seed = g.param("x", np.float32(1)), g.param("seed", 3)
        a, b, total = g.zeros(4, name="a"), g.array(np.ones(4)), g.zeros(1, name="total")
        rows, passes = g.bind(np.arange(12.0).reshape(3, 4)), g.zeros(1, np.int64)
        g.random_states(2, seed + 1, name="states")
        work = g.allocate(4, float)
        filled = g.fill(work, x**2 + 1)
        g.fill(a, 0.5, after=filled)
        for t in g.loop(0, 3, until=lambda: a[0] > 100, count=passes):
            g.copy(b, rows[t])
            a, b = b, a
            with g.switch(t) as s:
                with s.case(1):
                    g.swap(a, b)
                with s.default():
                    a[1] = work[0] * passes[0] + 2
        g.free(work)
        child.reduce("sum", a, total, axis=0)
        g.join(g.embed(child))
    return g


def sweep_nodes(store):
    return ng.sweep(every_node(), {"x": [1.0, 2.0]}, ["a", "total"], device="cpu", store=store)


def write(folder):
    from unittest import mock

    from numgraph._sweep.store import Store

    write_chunk = Store._write

    def interrupted(store, rows):
        if rows.span.start >= 3:
            raise KeyboardInterrupt
        write_chunk(store, rows)

    for name, sweep in (("graph", sweep_graph), ("model", sweep_model)):
        sweep(folder / f"{name}.zarr")
        with mock.patch.object(Store, "_write", interrupted), suppress(KeyboardInterrupt):
            sweep(folder / f"half-{name}.zarr")
    sweep_nodes(folder / "nodes.zarr")
    space = {kick: [ng.LaunchConfig(1, 4)]}
    ng.tune(model(), space, budget=20, device="cpu", progress=False).save(folder / "tuning.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
