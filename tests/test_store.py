"""A store holds what memory would, survives the death of its process, and knows its own sweep."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import stored_sweep
import xarray
from hypothesis import given
from hypothesis import strategies as st
from sweep_models import FIRST, files, shifted, shifting

import numgraph as ng
from numgraph._sweep import store
from numgraph._sweep.chunks import Chunks

pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("error", "ignore:Grid size", "ignore::ResourceWarning")
TESTS = Path(__file__).parent


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.zarr"


@given(st.lists(st.integers(1, 6), max_size=4), st.integers(0, 80))
def test_chunks_are_boxes_and_ranges_at_once(shape, most):
    chunks, numbers = (
        Chunks.of_at_most(most, tuple(shape)),
        np.arange(np.prod(shape, dtype=int)).reshape(shape),
    )
    spans = [chunks.span(n) for n in range(len(chunks.edges) - 1)]
    assert [point for span in spans for point in span] == list(range(numbers.size))
    for span in spans:
        assert len(span) <= max(most, 1)
        assert numbers[chunks.box(span)].ravel().tolist() == list(span)
        assert all(side.start % length == 0 for side, length in zip(chunks.box(span), chunks.chunk))


POINTS = {
    "grid": {"gain": [0.5, 2.0], "offset": np.arange(23.0), "steps": [1, 2]},
    "table": pd.DataFrame({"gain": [2.0, 0.5, 2.0], "steps": [1, 2, 3]}, index=["c", "a", "b"]),
    "dates": pd.DataFrame({"gain": [2.0, 0.5]}, index=pd.date_range("2020-01-01", periods=2)),
    "contents": {"u": [FIRST, -FIRST]},
    "one": {},
    "none": {"gain": []},
}


@pytest.mark.parametrize("form", POINTS)
def test_a_store_holds_what_memory_would(device, path, form):
    result = ng.sweep(shifting(), POINTS[form], ["u", "previous"], device=device, store=path)
    in_memory = ng.sweep(shifting(), POINTS[form], ["u", "previous"], device=device)
    xarray.testing.assert_equal(result, in_memory)
    xarray.testing.assert_equal(xarray.open_zarr(path), in_memory)
    assert xarray.open_zarr(path).attrs["strategy"] == in_memory.attrs["strategy"]


def test_a_finished_store_is_only_read_and_can_be_saved_as_netcdf(path, tmp_path):
    ng.sweep(shifting(), {"gain": [1.0, 2.0]}, "u", device="cpu", store=path)
    before = files(path)
    result = ng.sweep(shifting(), {"gain": [1.0, 2.0]}, "u", device="cpu", store=str(path))
    assert (result.attrs["compiles"], files(path)) == (0, before)
    result.to_netcdf(tmp_path / "result.nc")
    with xarray.open_dataset(tmp_path / "result.nc") as saved:
        np.testing.assert_array_equal(saved.u, [shifted(1.0), shifted(2.0)])


@pytest.mark.parametrize(
    ("how", "code"), [("SIGINT", -signal.SIGINT), ("SIGKILL", -signal.SIGKILL), ("full", 1)]
)
def test_a_sweep_that_died_computes_only_the_rest(path, how, code):
    command = [sys.executable, TESTS / "stored_sweep.py", path, "cpu", how]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    died = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert died.returncode == code, died.stderr
    assert how != "full" or "File too large" in died.stderr

    expected = np.array([shifted(1.0, offset) for offset in stored_sweep.OFFSETS])
    broken = xarray.open_zarr(path).isel(gain=0).load()
    np.testing.assert_array_equal(broken.status, [0] * 9 + [-1] * 15)
    np.testing.assert_array_equal(broken.u[:9], expected[:9])
    assert all(broken[name][9:].isnull().all() for name in ("u", "whole", "odd"))

    stored_sweep.seen.clear()
    with pytest.warns(RuntimeWarning, match="that post refers to"):
        result = stored_sweep.run(path, "cpu").isel(gain=0)
    np.testing.assert_array_equal(stored_sweep.seen, expected[9:, 0])
    np.testing.assert_array_equal(result.u, expected, strict=True)
    np.testing.assert_array_equal(result.whole, expected[:, 0].astype(int), strict=True)
    np.testing.assert_array_equal(result.odd, expected[:, 0] % 2 == 1, strict=True)
    assert (result.status == 0).all()


def test_a_store_that_could_not_be_made_leaves_nothing(path, monkeypatch):
    def full(path):
        raise OSError("No space left on device")

    monkeypatch.setattr(store, "_consolidate", full)
    with pytest.raises(OSError, match="No space"):
        ng.sweep(shifting(), {"gain": [1.0]}, "u", device="cpu", store=path)
    assert not list(path.parent.iterdir())


def keep(factor):
    return lambda point: {"u": factor * point["u"]}


def last_differs(first):
    return lambda n: shifting(first=first if n else FIRST)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": {"n": [0, 1], "gain": [1.0, 3.0]}}, "the points"),
        ({"model": last_differs(-FIRST)}, "first contents"),
        ({"model": lambda n: shifting(steps=6)}, "parameters"),
        ({"outputs": ["u", "previous"]}, "the outputs"),
        ({"post": keep(3)}, "the post function"),
        ({"specialize": False}, "specialize"),
    ],
)
def test_another_sweeps_store_is_refused_untouched(path, change, message):
    call = {"model": last_differs(FIRST), "points": {"n": [0, 1], "gain": [1.0, 2.0]}, "outputs": ["u"]}
    call |= {"post": keep(2), "device": "cpu", "store": path}
    np.testing.assert_array_equal(ng.sweep(**call).u[1, 1], 2 * shifted(2.0))
    before = files(path)
    with pytest.raises(ValueError, match=f"holds another sweep, which differs in: [^;]*{message}[^;]*$"):
        ng.sweep(**call | change)
    assert files(path) == before


@pytest.mark.parametrize(
    ("holder", "read"),
    [
        (lambda x: {"scale": x}, lambda held: held["scale"]),
        (lambda x: [[x]], lambda held: held[0][0]),
        (lambda x: types.SimpleNamespace(scale=x, unused=object()), lambda held: held.scale),
        (lambda x: pd.Series([x]), lambda held: held.sum()),
        (lambda x: slice(x), lambda held: held.stop),
    ],
)
def test_a_change_inside_what_post_refers_to_draws_a_warning(path, holder, read):
    def run(scale):
        held = holder(scale)
        return ng.sweep(echo(), {"x": 1.0}, "out", device="cpu", store=path, post=lambda p: {"y": read(held)})

    assert run(2).y == run(2).y == 2
    with pytest.warns(RuntimeWarning, match="that post refers to has changed"):
        run(3)


def test_an_edited_kernel_is_another_sweep(path):
    from numba import cuda

    def model(value):
        @cuda.jit
        def write(out):
            out[0] = value

        with ng.Graph() as g:
            write[1, 1](g.zeros(1, np.int64, name="out"))
        return g

    assert ng.sweep(model(1), {}, "out", device="cpu", store=path).out[0] == 1
    assert ng.sweep(model(1), {}, "out", device="cpu", store=path).attrs["compiles"] == 0
    with pytest.raises(ValueError, match="kernels"):
        ng.sweep(model(2), {}, "out", device="cpu", store=path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("study.zarr", "a file", "not a store"),
        ("study.zarr/thesis.tex", "precious", "not a store"),
        ("study.zarr/zarr.json", '{"zarr_format": 3, "attributes": {}}', "not a store"),
        ("study.zarr/zarr.json", json.dumps({"attributes": {"numgraph_format": 3}}), "format 3.*Upgrade"),
    ],
)
def test_what_is_no_store_of_this_format_is_refused_untouched(tmp_path, path, name, text, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=message):
        ng.sweep(shifting(), {"gain": [1.0]}, "u", device="cpu", store=path)
    assert files(tmp_path) == before


def test_a_second_writer_is_refused(path):
    errors = []

    def post(point):
        if path.exists() and not errors:
            with pytest.raises(ValueError, match="another sweep is writing") as caught:
                run()
            errors.append(caught.value)
        return point

    def run():
        return ng.sweep(
            shifting(), {"gain": [1.0, 2.0]}, "u", device="cpu", strategy="update", post=post, store=path
        )

    assert (run().status == 0).all() and errors


def echo(size=1):
    """A model with no kernel, whose fingerprint therefore holds for every version of Numba."""
    g = ng.Graph()
    g.fill(g.zeros(size, np.float64, name="out"), g.param("x", 0.0) * 2)
    g.fill(g.zeros(1, np.int32, name="count"), g.param("n", np.int32(7)))
    return g


def test_the_later_of_two_sweeps_that_begin_one_store_is_refused(path):
    theirs = {}

    def post(point):
        if not theirs:
            ng.sweep(echo(), {"x": [5.0]}, "out", device="cpu", store=path)
            theirs.update(files(path.parent))
        return point

    with pytest.raises(ValueError, match="another sweep .* since this sweep began"):
        ng.sweep(echo(), {"x": [1.0, 2.0]}, "out", device="cpu", post=post, store=path)
    assert files(path.parent) == theirs


def test_a_reopened_store_warns_of_its_failed_points(path):
    def post(point):
        return {"inverse": 1 / int(point["out"][0])}

    for message in ("1 of 3 points failed, .*ZeroDivisionError", "1 of 3 points failed in an earlier run"):
        with pytest.warns(RuntimeWarning, match=message):
            result = ng.sweep(echo(), {"x": [1, 0, 2]}, "out", device="cpu", post=post, store=path)
        np.testing.assert_array_equal(result.inverse, [0.5, np.nan, 0.25])


def test_points_that_fail_before_post_names_a_variable(path):
    path.mkdir()

    def post(point):
        return {"inverse": 1 / int(point["out"][0]), "big": point["out"][0] > 2, "count": point["count"]}

    call = {"device": "cpu", "strategy": "update", "post": post}
    with pytest.warns(RuntimeWarning, match="2 of 4 points failed"):
        results = [
            ng.sweep(echo(), {"x": [0, 1, 0, 2]}, ["out", "count"], store=s, **call) for s in (path, None)
        ]
    np.testing.assert_array_equal(results[0].inverse, [np.nan, 0.5, np.nan, 0.25])
    xarray.testing.assert_equal(*results)


def test_a_wider_type_from_post_is_not_cut_down(path):
    def post(point):
        return {"y": max(0, point["out"][0])}

    with pytest.raises(TypeError, match="float64 for 'y', but the store holds the int64"):
        ng.sweep(echo(), {"x": [-1, 0.25]}, "out", device="cpu", strategy="update", post=post, store=path)
    np.testing.assert_array_equal(xarray.open_zarr(path).y, [0, np.nan])


def test_host_memory_is_bounded_and_the_result_lazy(path):
    graph = echo(2**13)
    with ng.Sweep(graph, "out", device="cpu", strategy="update", store=path, progress=False) as run:
        ng.sweep(graph, {"x": [1.0]}, "out", device="cpu", strategy="update", store=path.with_name("warm"))
        tracemalloc.start()
        try:
            result = run({"x": np.arange(512.0)})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < result.out.nbytes / 2
    np.testing.assert_array_equal(result.out[:, -1], 2 * np.arange(512.0))


def test_format_1_still_opens_and_resumes(path):
    """The store was interrupted after two of its three points. If this fails, the format has changed."""
    shutil.copytree(TESTS / "data" / "format-1.zarr", path)
    np.testing.assert_array_equal(xarray.open_zarr(path)["count"][:, 0], [7, 7, np.nan])
    kept = files(path / "out")
    with pytest.warns(RuntimeWarning, match="last bits may differ.*unrecorded"):
        result = ng.sweep(echo(), {"x": [1.0, 2.0, 3.0]}, ["out", "count"], device="cpu", store=path)
    np.testing.assert_array_equal(result.out[:, 0], [2, 4, 6])
    np.testing.assert_array_equal(result["count"][:, 0], np.int32([7, 7, 7]), strict=True)
    assert all(files(path / "out")[p] == kept[p] for p in kept if p.name != "zarr.json")


def test_mistakes(path, monkeypatch):
    with pytest.raises(TypeError, match="store must be a path"):
        ng.Sweep(echo(), "out", device="cpu", store={})
    with pytest.raises(ValueError, match="named '../up'"):
        ng.sweep(echo(), {}, "out", device="cpu", store=path, post=lambda point: {"../up": 1})
    assert not list(path.parent.iterdir())
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match="'store' extra"):
        ng.Sweep(echo(), "out", device="cpu", store=path)
