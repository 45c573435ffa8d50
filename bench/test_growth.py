"""Four times the graph should take about four times as long to build and instantiate. It needs no GPU."""

import time

import numpy as np
import pytest
from numba import cuda
from timing import shown

import numgraph as ng


@cuda.jit
def add(out, u, x):
    out[0] = u[0] + x


def pairs_that_swap(g, n):
    pairs = [(g.zeros(1), g.zeros(1)) for _ in range(n)]
    for t in g.loop(101):
        for k, (u, out) in enumerate(pairs):
            add[1, 1](out, u, 1.0)
            pairs[k] = out, u
    return pairs[-1][0], 101


def rows_and_a_column(g, n):
    frames, other = g.zeros((n, 2)), g.zeros((n, 2))
    for k in range(n):
        add[1, 1](frames[k], other[k], 1.0)
        add[1, 1](other[k], frames[:, 0], 1.0)
    return other[-1], 2


def elements_as_arguments(g, n):
    frames = g.array(np.ones((n + 1, 2)))
    for k in range(n):
        add[1, 1](frames[k + 1], frames[k], frames[k, 1])
    return frames[n], n + 1


def loops_and_snapshots(g, n):
    u, out, kept = g.zeros(1), g.zeros(1), []
    for _ in range(n):
        for t in g.loop(4):
            add[1, 1](out, u, 1.0)
            u, out = out, u
        kept.append(g.zeros(1))
        g.copy(kept[-1], u)
    return kept[-1], 4 * n


def seconds(build, n):
    began = time.process_time()
    with ng.Graph() as g:
        result, expected = build(g, n)
    with g.instantiate("cpu") as sim:
        took = time.process_time() - began
        sim.run()
        assert sim.read(result)[0] == expected
    return took


@pytest.mark.parametrize(
    ("build", "n"),
    [
        (pairs_that_swap, 100),
        (rows_and_a_column, 500),
        (elements_as_arguments, 500),
        (loops_and_snapshots, 150),
    ],
)
def test_four_times_the_graph(note, build, n):
    seconds(build, 3)
    small, large = (min(seconds(build, size) for _ in range(2)) for size in (n, 4 * n))
    name = build.__name__.replace("_", " ")
    note(f"{name}: {shown(small)} for {n}, {shown(large)} for {4 * n}, {large / small:.1f} times as long")


def multiplying_children():
    g = ng.Graph()
    g.join()
    while True:
        g, child = ng.Graph(), g
        for _ in range(10):
            g.embed(child)


def rotations_that_never_line_up():
    g = ng.Graph()
    rings = [[g.zeros(1) for _ in range(n)] for n in (8, 7, 5)]
    for t in g.loop(1000):
        for ring in rings:
            g.fill(ring[0], 1)
            ring.append(ring.pop(0))


def too_many_points():
    g = ng.Graph()
    g.fill(g.zeros(1, name="u"), g.param("a", 0) + g.param("b", 0))
    ng.sweep(g, {"a": range(10**9), "b": range(2)}, "u", device="cpu")


@pytest.mark.parametrize("attempt", [multiplying_children, rotations_that_never_line_up, too_many_points])
def test_a_refusal_of_size(note, attempt):
    began = time.perf_counter()
    with pytest.raises((ng.GraphError, ValueError), match=r"at most|after 60 passes"):
        attempt()
    note(f"{attempt.__name__.replace('_', ' ')}: refused after {shown(time.perf_counter() - began)}")
