"""Large graphs stay small in their plans, and right. Their times are in bench/."""

import numpy as np
import pytest
from numba import cuda
from numerics import run

import numgraph as ng
from numgraph._plan.planner import plan
from numgraph._plan.steps import Settings


@cuda.jit
def mix(out, source):
    total = 0
    for value in source:
        total = (total * 31 + value) % 1009
    out[0] = total + 1


def rows_and_columns(launch, frames, other, order):
    for k, kind in order:
        launch(*((frames[k], other[k]) if kind else (other[k], frames[:, 0])))


ORDERS = {
    "in turns": lambda n: [(k, kind) for k in range(n) for kind in (1, 0)],
    "in phases": lambda n: [(k, kind) for kind in (0, 1, 0, 1) for k in range(n)],
    "at random": lambda n: np.random.default_rng(0).integers(0, (n, 2), (4 * n, 2)).tolist(),
}


@pytest.mark.parametrize("order", ORDERS)
def test_many_writers_and_readers_of_one_array(device, order):
    n, g = 200, ng.Graph()
    plain = [np.arange(2 * n).reshape(n, 2) for _ in range(2)]
    arrays = [g.array(data) for data in plain]
    rows_and_columns(lambda *args: g.launch(mix, ng.LaunchConfig(1, 1), *args), *arrays, ORDERS[order](n))
    rows_and_columns(mix.py_func, *plain, ORDERS[order](n))
    sim = run(g, device)
    np.testing.assert_array_equal([sim.read(array) for array in arrays], plain)
    steps = plan(g._blueprint().body, Settings()).block.steps
    assert sum(len(step.after) for step in steps) < 20 * len(steps)


def test_children_that_multiply_are_refused_without_being_written_out():
    g = ng.Graph()
    g.join()
    with pytest.raises(ng.GraphError, match="at most 500,000 nodes"):
        for _ in range(15):
            g, child = ng.Graph(), g
            for _ in range(10):
                g.embed(child)
    assert len(g.nodes) < 10


def test_a_removed_edge_takes_no_other_with_it():
    g = ng.Graph()
    x, total = g.zeros(40, np.int64), g.zeros(1, np.int64)
    for k in range(40):
        g.fill(x[k : k + 1], k)
    first, second = (g.launch(mix, ng.LaunchConfig(1, 1), total, x) for _ in range(2))
    second.pred.remove(first)
    assert len(plan(g._blueprint().body, Settings()).block.steps[-1].after) == 40
