"""The tuner beside an exhaustive search of block shapes, and beside the cost model's own tiles."""

import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from timing import medians_in_turn

import numgraph as ng
from kernels import cavity, gray_scott, wave

pytestmark = pytest.mark.gpu

#: A block that runs down a column reads no two neighbouring addresses.
POOR, SENSIBLE = (1, 64), (32, 8)
SHAPES = [(2**x, 2**y) for x in range(3, 11) for y in range(8) if 6 <= x + y <= 10]
STEPS = 300
#: Seconds. The default is 30, of which four would take most of the benchmarks' time.
BUDGETS = {"poor": 10, "sensible": 5}


def reaction(block, n=1024):
    g = ng.Graph()
    first_u, first_v = gray_scott.first_state(n)
    u, v = g.array(first_u, name="result"), g.array(first_v)
    u_next, v_next = g.zeros(u.shape, u.dtype), g.zeros(v.shape, v.dtype)
    config, rates = ng.LaunchConfig.cover((n, n), block), np.float32([0.035, 0.06])
    for t in g.loop(STEPS):
        g.launch(gray_scott.react, config, u, v, u_next, v_next, *rates)
        u, u_next, v, v_next = u_next, u, v_next, v
    return g


def membrane(block, n=768):
    g = ng.Graph()
    source, dt = g.array(np.eye(n)), 0.5 / n
    old, now, new = g.zeros((n, n)), g.zeros((n, n), name="result"), g.zeros((n, n))
    for t in g.loop(STEPS):
        g.launch(wave.leapfrog, ng.LaunchConfig.cover((n, n), block), old, now, new, source, 0.25, dt, t * dt)
        old, now, new = now, new, old
    return g


def flow(block, n=384):
    g = ng.Graph()
    f = g.array(np.multiply.outer(cavity.WEIGHT, np.ones((n, n))), name="result")
    out = g.zeros(f.shape)
    for t in g.loop(STEPS):
        g.launch(cavity.stream_and_collide, ng.LaunchConfig.cover((n, n), block), f, out, 1.2)
        f, out = out, f
    return g


def medians(makers, copies, rounds):
    """Time several executables of each kind, since two that are alike can differ by some percent."""
    keys = [(name, n) for n in range(copies) for name in makers]
    with ThreadPoolExecutor() as pool:
        sims = dict(zip(keys, pool.map(lambda key: makers[key[0]]("cuda"), keys)))
    for sim in sims.values():
        sim.run()
    times = medians_in_turn({key: sim.run for key, sim in sims.items()}, rounds)
    expected = sims[keys[0]].read("result")
    for sim in sims.values():
        assert_array_equal(sim.read("result"), expected)
    return {name: statistics.median(times[name, n] for n in range(copies)) for name in makers}


def exhaustive(model):
    """Return the fastest shape. The leaders are timed again, since the least of many is in part luck."""
    makers = {shape: model(shape).instantiate for shape in SHAPES}
    times = medians(makers, 1, 3)
    times = medians({shape: makers[shape] for shape in sorted(times, key=times.get)[:5]}, 3, 5)
    return min(times, key=times.get)


@pytest.mark.parametrize("model", [reaction, membrane])
def test_tiles(model, note):
    graph = model(SENSIBLE)
    tuning = ng.tune(graph, budget=BUDGETS["poor"], device="cuda", progress=False)
    times = medians(
        {"own": graph.instantiate, "tuned": functools.partial(graph.instantiate, tuning=tuning)}, 5, 5
    )
    note(
        f"Tuning {model.__name__}: {1e6 * times['own'] / STEPS:.2f} µs a step untuned, and a gain of "
        f"{times['own'] / times['tuned']:.2f}x (reported {tuning.speedup:.2f}x); "
        f"{tuning.trials.tile.count()} trials with other tiles; {tuning.settings}"
    )


def test_blocks(note):
    model, tunings, spent, makers = flow, {}, {}, {}
    for start, block in {"poor": POOR, "sensible": SENSIBLE}.items():
        graph, began = model(block), time.perf_counter()
        tunings[start] = ng.tune(graph, budget=BUDGETS[start], device="cuda", progress=False)
        spent[start] = time.perf_counter() - began
        makers[start] = graph.instantiate
        makers["tuned", start] = functools.partial(graph.instantiate, tuning=tunings[start])
    best = exhaustive(model)
    makers["best"] = model(best).instantiate
    times = medians(makers, 5, 5)

    step = 1e6 * times["best"] / STEPS
    note(f"Tuning {model.__name__}: the best of {len(SHAPES)} blocks is {best}, at {step:.2f} µs a step")
    for start, tuning in tunings.items():
        tuned = times["tuned", start]
        note(
            f"    from a {start} block: {times[start] / tuned:.2f}x (reported {tuning.speedup:.2f}x), "
            f"{tuned / times['best']:.3f} of the best's time; {len(tuning.trials)} trials in "
            f"{spent[start]:.1f} s; {tuning.settings}"
        )
