"""Points that end at different times, and sweeps that are interrupted."""

import warnings

import numpy as np
import pytest
from small_kernels import add
from sweep_models import FOR_EVER, counting, ctrl_c_when

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")
each_strategy = pytest.mark.parametrize("strategy", ["resident", "batch", "update"])


@each_strategy
@pytest.mark.parametrize("stored", [False, True])
def test_met_shows_which_points_ran_out_of_passes(device, strategy, stored, tmp_path):
    if stored:
        pytest.importorskip("zarr")
    goals, store = (
        np.array([1, 255, 256, 257, 768, 999, 1000, 1001, 5000]),
        tmp_path / "s" if stored else None,
    )
    options = {"device": device, "strategy": strategy, "store": store}
    result = ng.sweep(counting(1000), {"goal": goals}, ["a", "made", "met"], **options)
    np.testing.assert_array_equal(result.met, goals <= 1000)
    np.testing.assert_array_equal(result.made, np.minimum(goals, 1000))
    np.testing.assert_array_equal(result.a[:, 3], np.minimum(goals, 1000) + 0.5)


def test_a_store_changes_neither_a_huge_step_nor_a_count_that_overflows(device, tmp_path):
    pytest.importorskip("zarr")
    with ng.Graph() as g:
        a, made, unit = g.zeros(4, name="a"), g.zeros((), np.int8, name="made"), 4 * 10**16
        for _ in ng.loop(0, g.param("n", 1) * unit, unit, count=made):
            add[1, 4](a, 1.0)
    with pytest.warns(RuntimeWarning, match="1 of 3 points failed"):
        result = ng.sweep(g, {"n": [6, 20, 200]}, "a", device=device, strategy="batch", store=tmp_path / "s")
    np.testing.assert_array_equal(result.a[:, 0], [6, 20, np.nan])


def test_post_may_ask_for_its_point(device):
    def post(outputs, point):
        return {"left": point["goal"] - outputs["a"][0], "first": point["a"][0]}

    result = ng.sweep(
        counting(), {"goal": [5, 9], "a": [np.zeros(4), np.ones(4)]}, "a", post=post, device=device
    )
    np.testing.assert_array_equal(result.left, np.full((2, 2), -0.5))
    np.testing.assert_array_equal(result["first"], [[0, 1], [0, 1]])
    optional = ng.sweep(counting(), {"goal": [5]}, "a", post=lambda outputs, n=3: {"n": n}, device=device)
    assert optional.n.values.tolist() == [3]


def test_ctrl_c_keeps_the_finished_points_in_memory(device):
    seen, goals = [], [3, 4, FOR_EVER]

    def post(outputs):
        seen.append(1)
        return outputs

    with ctrl_c_when(lambda: len(seen) == 2) as caught:
        ng.sweep(counting(), {"goal": goals}, "a", device=device, strategy="update", post=post)
    np.testing.assert_array_equal(caught.value.result.a[:, 0], [3.5, 4.5, np.nan])
    assert caught.value.result.status.values.tolist() == [0, 0, -1]


@each_strategy
def test_an_open_sweep_serves_again_after_ctrl_c(device, strategy):
    with ng.Sweep(counting(), "a", device=device, strategy=strategy) as run:
        run({"goal": [1, 2]})
        with ctrl_c_when(lambda: True):
            run({"goal": FOR_EVER + np.arange(40)})
        assert run({"goal": [7, 3000]}).a[:, 0].values.tolist() == [7.5, 3000.5]


class Noted:
    """A `post` that writes down its points."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, outputs, point):
        with open(self.path, "a") as file:
            print(int(point["goal"]), file=file)
        return outputs


@pytest.mark.parametrize("strategy", ["resident", "batch"])
def test_points_that_end_early_reach_the_store_before_the_slowest(device, strategy, tmp_path):
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("zarr")
    warnings.filterwarnings("ignore", ".*file that post refers to has changed")
    (log := tmp_path / "log").touch()
    goals, options = [3, 700, 5, FOR_EVER], {"device": device, "strategy": strategy, "post": Noted(log)}
    with ctrl_c_when(lambda: len(log.read_text().split()) == 3):
        ng.sweep(counting(), {"goal": goals}, "a", store=tmp_path / "s", **options)
    with xarray.open_zarr(tmp_path / "s", consolidated=False) as stored:
        np.testing.assert_array_equal(stored.a[:, 0], [3.5, 700.5, 5.5, np.nan])
    with ctrl_c_when(lambda: True):
        ng.sweep(counting(), {"goal": goals}, "a", store=tmp_path / "s", **options)
    assert sorted(map(int, log.read_text().split())) == [3, 5, 700]
