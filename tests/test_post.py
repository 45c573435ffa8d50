"""What `post` returns, and what a point holds when it has no result."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sweep_models import FIRST, shifting

import numgraph as ng


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("strategy", ["update", "batch"])
@pytest.mark.parametrize("offsets", [[0.0, 9.0], [9.0, 0.0]])
def test_nothing_for_some_points_is_refused(device, tmp_path, offsets, strategy, stored):
    if stored:
        pytest.importorskip("zarr")

    def post(point):
        return {"y": 1.0} if point["u"][0] > 9 else {}

    options = {"strategy": strategy, "device": device, "store": tmp_path / "s" if stored else None}
    with pytest.raises(ValueError, match="post returned"):
        ng.sweep(shifting(), {"offset": offsets}, "u", post=post, **options)


def test_nothing_for_any_point_is_fine():
    result = ng.sweep(shifting(), {"offset": [0.0, 9.0]}, "u", device="cpu", post=lambda point: {})
    assert list(result) == ["status"] and not result.status.any()


def test_masked_values_are_blank():
    def post(point):
        large = np.ma.masked_less(point["u"], 8)
        return {"large": large, "whole": large.astype(np.int32), "mean": large[:8].mean(), "two": [large] * 2}

    result = ng.sweep(shifting(steps=0), {}, "u", device="cpu", post=post)
    assert_array_equal(result.large, np.where(FIRST < 8, np.nan, FIRST))
    assert_array_equal(result.whole, np.where(FIRST < 8, -(2**31), FIRST))
    assert_array_equal(result.two, [result.large] * 2)
    assert np.isnan(result["mean"]) and result.status == 1


def test_the_fields_of_records_are_marked_and_blanked(device):
    g = ng.Graph()
    g.array(np.array([([1, np.inf], 1)], [("x", "f8", 2), ("n", "i8")]), name="a")
    table = g.zeros(2)
    g.fill(table, table[g.param("i", 0)])
    with pytest.warns(RuntimeWarning, match="1 of 2 points failed"):
        result = ng.sweep(g, {"i": [0, 5]}, "a", device=device)
    assert_array_equal(result.status, [1, 2])
    assert_array_equal(result.a.values["x"][:, 0], [[1, np.inf], [np.nan, np.nan]])
    assert_array_equal(result.a.values["n"][:, 0], [1, -(2**63)])


@pytest.mark.parametrize("use", [lambda run: run({}), lambda run: run.close()], ids=["call", "close"])
def test_post_cannot_use_its_own_sweep(use):
    errors = []

    def post(point):
        try:
            use(run)
        except ValueError as error:
            errors.append(error)
        return point

    run = ng.Sweep(shifting(), "u", device="cpu", post=post)
    thread = threading.Thread(target=run, args=[{}], daemon=True)
    thread.start()
    thread.join(60)
    assert "its own post" in str(errors)
    run.close()
