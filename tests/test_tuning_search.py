"""The search on a simulated GPU, whose true times are known and whose clock is only a number."""

import itertools
import math
import sys
import types

import numpy as np
import pytest
from numba import cuda

import numgraph as ng
from numgraph._api import tune as tune_module
from numgraph._devices import open_device
from numgraph._settings.configuration import Setting, Tunable
from numgraph._tune import evaluator, race, search, tuner
from numgraph._tune.space import GpuTraits, Space, domains_of
from numgraph._tune.sweep_workload import SweepWorkload
from numgraph._tune.workload import Workload

STEPS = 300
SHAPES = [(2**x, 2**y, 1) for x in range(10) for y in range(10) if 6 <= x + y <= 10]


@cuda.jit
def step(a):
    a[0] = 1


@cuda.jit
def other(a):
    a[0] = 2


def model(block, kernels=(step,)):
    g = ng.Graph()
    a = g.zeros(1, name="a")
    for t in g.loop(STEPS):
        for kernel in kernels:
            g.launch(kernel, ng.LaunchConfig.cover((384, 384), block), a)
    return g


def plateau(block, registers=None, best=(128, 1, 1)):
    """Microseconds a step: one shape is 7% ahead of the many that are good enough."""
    narrow = max(1, min(16, best[0]) / block[0])
    return 5 * (1 if block == best else 1.07) * narrow * (1.02 if registers else 1)


class Simulated:
    """Its speed drifts by 12%, as a GPU's does when it idles between trials."""

    def __init__(self, monkeypatch, tmp_path):
        self.now, self.prepared, self.setup = 0.0, 0, 0.03
        clock = types.SimpleNamespace(perf_counter=lambda: self.now)
        for module in evaluator, race, search, tuner, tune_module:
            monkeypatch.setattr(module, "time", clock)
        gpu = GpuTraits(0, lambda code: 56)
        monkeypatch.setattr(Workload, "domains", lambda s, c, p: domains_of(s.model(c).body, s.space, gpu))
        monkeypatch.setattr(Workload, "costs", lambda s, c: [])
        monkeypatch.setattr(Workload, "prepare", self.prepare)
        monkeypatch.setattr(search, "_WIDTH", 16)
        monkeypatch.setenv("NUMGRAPH_CACHE", str(tmp_path))

    def tune(self, block, speed=plateau, seed=0, budget=30, kernels=(step,)):
        self.block, self.speed, self.random = (*block, 1), speed, np.random.default_rng(seed)
        self.phase, began = self.random.uniform(0, 7), self.now
        tuning = ng.tune(model(block, kernels), budget=budget, device="cpu", progress=False)
        assert self.now - began <= budget + 4 * self.setup
        return tuning

    def seconds(self, settings, passes=STEPS):
        each = self.speed(settings.get("step.launch", self.block), settings.get("step.registers"))
        unroll = settings.get("unroll", 100)
        return 1e-6 * (10 + passes * each + (4 * (passes // unroll) if passes >= 2 * unroll else 0))

    def prepare(self, candidate, passes):
        self.now += self.setup
        self.prepared += 1
        true = self.seconds(
            {tunable.name: value for tunable, value in candidate.items()}, min(passes or STEPS, STEPS)
        )

        def time():
            drift = 1 + 0.06 * math.sin(9 * self.now + self.phase)
            seconds = true * drift * (1 + 0.005 * self.random.standard_normal())
            self.now += seconds + 0.001
            return seconds

        return types.SimpleNamespace(time=time, outputs=dict)

    def loss(self, tuning):
        rows = itertools.product(SHAPES, (None, 32, 40, 48), (25, 100, 400))
        best = min(self.seconds(dict(zip(("step.launch", "step.registers", "unroll"), row))) for row in rows)
        return self.seconds(tuning.settings) / best


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    return Simulated(monkeypatch, tmp_path)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("start", [(1, 64), (32, 8)])
def test_a_drifting_clock_does_not_hide_the_best(gpu, start, seed):
    assert gpu.loss(gpu.tune(start, seed=seed)) < 1.015


def test_a_gain_that_another_executable_might_not_repeat_is_not_taken(gpu):
    tuning = gpu.tune((32, 8), lambda block, registers: 5 if block == (64, 4, 1) else 5.07)
    assert (tuning.settings, tuning.speedup) == ({}, 1)


def test_a_kernel_whose_rows_run_along_y_gets_a_narrow_block(gpu):
    tuning = gpu.tune((16, 16), lambda block, registers: 5 * block[0] ** 0.5)
    assert tuning.settings["step.launch"][0] == 1


def test_where_the_budget_allows_every_combination_is_tried(gpu):
    def speed(block, registers):
        """The best pair is of two values that each lose by themselves."""
        return 3 if (block, registers) == ((32, 32, 1), 32) else 8 if block == (32, 32, 1) or registers else 5

    tuning = gpu.tune((32, 8), speed, budget=60)
    assert tuning.search == "exhaustive" and gpu.loss(tuning) < 1.015
    columns = tuning.trials[["step.launch", "step.registers", "unroll"]].astype(str)
    assert len(columns.drop_duplicates()) == math.prod(columns.nunique(dropna=False))


@pytest.mark.parametrize("budget", [4, 10, 30])
def test_a_second_call_measures_nothing_and_a_larger_budget_goes_on(gpu, budget):
    first = gpu.tune((1, 64), budget=budget)
    gpu.prepared = 0
    again = gpu.tune((1, 64), budget=budget)
    assert (gpu.prepared, again.settings, again.search) == (0, first.settings, first.search)
    larger = gpu.tune((1, 64), budget=200).trials
    assert larger.cached.sum() == len(first.trials) <= len(larger)


@pytest.mark.parametrize("seed", range(4))
def test_a_setting_that_gains_nothing_is_not_kept(gpu, seed):
    """Such as one of a kernel that the timed passes never reach, and that was therefore never checked."""
    tuning = gpu.tune((1, 64), seed=seed, kernels=(step, other))
    assert tuning.settings.keys() <= {"step.launch", "unroll"} and tuning.search == "node by node"


def test_sweeps_that_take_turns_each_keep_the_points_in_their_own_type():
    def typed(dtype=np.float64):
        g = ng.Graph()
        g.fill(g.zeros(2, dtype, name="u")[:1], g.param("x", dtype(0)))
        return g

    points = {"u": [[0, 0.1], [0, 0.2]], "x": [0.3]}
    workload = SweepWorkload(typed, Space({"dtype": [np.float32]}), None, open_device("cpu"), points)
    runs = {
        dtype: workload.prepare({Tunable(Setting.ARGUMENT, "dtype"): dtype}, None)
        for dtype in (np.float64, np.float32)
    }
    for dtype, run in runs.items():
        run.time()
        np.testing.assert_array_equal(run.outputs()["'u'"], dtype([[0.3, 0.1], [0.3, 0.2]]))


def test_without_matplotlib_a_plot_names_the_extra_of_the_clone(gpu, monkeypatch):
    """The name `numgraph` on PyPI is an unrelated package."""
    tuning = gpu.tune((32, 8), budget=1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[plot\]'"):
        tuning.plot()
