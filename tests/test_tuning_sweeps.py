"""Tunings of model functions and of sweeps: every graph that one fits has been checked."""

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal
from sweep_models import shifted, shifting

import numgraph as ng
from numgraph._tune.workload import Workload


@cuda.jit
def count(total, n):
    if cuda.grid(1) < n:
        cuda.atomic.add(total, 0, 1)


def counting(n):
    g = ng.Graph()
    g.launch(count, ng.LaunchConfig(n // 32, 32), g.zeros(1, np.int64, name="total"), n)
    return g


def test_graphs_beyond_the_timed_points_are_checked(device, monkeypatch):
    monkeypatch.setattr("numgraph._tune.sweep_workload._MOST_POINTS", 1)
    monkeypatch.setattr("numgraph._tune.sweep_workload.SweepWorkload.domains", Workload.domains)
    monkeypatch.setattr("numgraph._tune.space._REGISTER_STEPS", ())
    points, space = {"n": [64, 128]}, {count: [ng.LaunchConfig(1, 64), ng.LaunchConfig(1, 128)]}
    tuning = ng.tune(counting, space, points=points, budget=200, device=device, progress=False)
    assert tuning.trials.status[1] == "wrong" and tuning.trials.status[2] in ("ok", "slow")
    assert_array_equal(ng.sweep(counting, points, "total", device=device, tuning=tuning).total, [[64], [128]])


def test_an_argument_may_have_the_name_of_a_setting(monkeypatch):
    monkeypatch.setattr("numgraph._tune.sweep_workload._STREAMS", ())
    monkeypatch.setattr(Workload, "domains", lambda *_: [])
    points = {"gain": [1.0, 2.0]}
    tuning = ng.tune(lambda batch=1: shifting(), {"batch": [7]}, points=points, device="cpu", progress=False)
    assert set(tuning.trials["batch.argument"]) == {None, 7} and set(tuning.trials["batch"]) == {None, 2}

    # What is only for sweeps does a single executable no harm.
    with shifting().instantiate("cpu", tuning=tuning) as sim:
        sim.run()
        assert_array_equal(sim.read("u"), shifted())


def test_trials_of_a_later_graph_with_a_capture_are_not_cached():
    def model(library=False):
        g = counting(64)
        if library:
            g.capture(lambda stream: None)
        return g

    for _ in range(2):
        tuning = ng.tune(model, {"library": [True]}, device="cpu", progress=False)
    assert not tuning.trials.cached[1]


def converging():
    with ng.Graph() as g:
        total, goal = g.zeros(1, np.int64, name="total"), g.param("goal", 6400)
        for t in g.loop(1000, until=lambda: total[0] >= goal):
            count[2, 32](total, 64)
        g.require(total[0] == goal, "the goal was missed")
    return g


@pytest.mark.parametrize("points", [None, {"goal": [6400]}])
def test_a_requirement_after_a_shortened_loop_does_not_hide_a_wrong_launch(monkeypatch, points):
    monkeypatch.setattr("numgraph._tune.evaluator._MOST_PASSES", 4)
    monkeypatch.setattr("numgraph._tune.sweep_workload.SweepWorkload.domains", Workload.domains)
    space = {count: [ng.LaunchConfig(1, 32)]}
    tuning = ng.tune(converging(), space, points=points, device="cpu", progress=False)
    assert list(tuning.trials.status) == ["ok", "wrong"]


def test_a_sweep_whose_points_all_fail_is_not_tuned():
    g = counting(64)
    g.require(g.param("gain", 1.0) > 0, "the gain is negative")
    with pytest.raises(ng.GraphError, match=r"every point failed.*the gain is negative"):
        ng.tune(g, points={"gain": [-1.0]}, device="cpu", progress=False)
