"""A result names the arithmetic of its points, and says so when they have more than one."""

import json
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import xarray
from numba import cuda
from sweep_models import files, shifted, shifting

import numgraph as ng
from numgraph._sweep import format1, solver
from numgraph._sweep.store import Store

pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("error", "ignore:Grid size", "ignore::ResourceWarning")
OFFSETS = np.arange(4.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.zarr"


def sweep(path, arithmetic):
    with mock.patch.object(solver, "arithmetic_of", lambda *_: arithmetic):
        return ng.sweep(shifting(), {"offset": OFFSETS}, "u", device="cpu", store=path)


def interrupt(path, arithmetic, chunks):
    """Stop the sweep in the place of writing a chunk, once it has written so many."""
    write, left = Store._write, iter(range(chunks))

    def limited(store, rows):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(store, rows)

    with mock.patch.object(Store, "_write", limited), suppress(KeyboardInterrupt):
        sweep(path, arithmetic)


def edit_attributes(path, drop, **changes):
    root = json.loads((path / "zarr.json").read_text())
    root["attributes"] = {k: v for k, v in root["attributes"].items() if k not in drop} | changes
    (path / "zarr.json").write_text(json.dumps(root))


@pytest.mark.parametrize(("specialize", "start"), [(True, "pinned"), (False, "Numba's own")])
def test_a_result_names_its_arithmetic(device, path, specialize, start):
    call = {"points": {"offset": OFFSETS}, "outputs": "u", "device": device, "specialize": specialize}
    text = ng.sweep(shifting(), **call).attrs["arithmetic"]
    assert text.startswith(start) and ("the CPU" in text) == (device == "cpu")
    for _ in range(2):
        assert ng.sweep(shifting(), **call, store=path).attrs["arithmetic"] == text
    assert xarray.open_zarr(path).attrs["arithmetic"] == text


def test_a_store_resumes_under_another_arithmetic_and_then_says_that_it_is_mixed(path):
    interrupt(path, "A", 2)
    with pytest.warns(RuntimeWarning, match="last bits may differ.*study.zarr.*A; B") as caught:
        result = sweep(path, "B")
    assert (len(caught), caught[0].filename, result.attrs["arithmetic"]) == (1, __file__, "A; B")
    np.testing.assert_array_equal(result.u, [shifted(offset=b) for b in OFFSETS])
    before = files(path)
    with pytest.warns(RuntimeWarning, match=r"last bits may differ.*: A; B\."):
        assert sweep(path, "C").attrs["arithmetic"] == "A; B"
    assert files(path) == before


def test_a_warning_that_is_an_error_adds_nothing(path):
    interrupt(path, "A", 2)
    before = files(path)
    with pytest.raises(RuntimeWarning, match="last bits"):
        sweep(path, "B")
    assert files(path) == before
    assert sweep(path, "A").attrs["arithmetic"] == "A"


@pytest.mark.parametrize("recorded", [True, False])
def test_a_finished_store_opens_silently_anywhere(path, recorded):
    sweep(path, "A")
    edit_attributes(path, [] if recorded else ["arithmetic"])
    before, text = files(path), sweep(path, "B").attrs["arithmetic"]
    assert text == "A" if recorded else "unrecorded" in text
    assert files(path) == before


def test_a_store_without_results_has_no_arithmetic_to_differ_from(path):
    interrupt(path, "A", 0)
    assert sweep(path, "B").attrs["arithmetic"] == "B"


def test_the_record_is_on_disk_before_the_points_count_as_finished(path):
    interrupt(path, "A", 2)
    edit_attributes(path, ["arithmetic"])
    record = Store._record

    def dying(store, texts):
        record(store, texts)
        raise KeyboardInterrupt

    with pytest.warns(RuntimeWarning, match="B; the unrecorded"), mock.patch.object(Store, "_record", dying):
        interrupt(path, "B", 1)
    left = xarray.open_zarr(path)
    assert left.attrs["arithmetic"].startswith("B; the unrecorded")
    assert left.status.values.tolist() == [0, 0, -1, -1]


def chaotic(shift=1.0):
    """A quadratic map, which turns any change of rounding into another result."""

    @cuda.jit
    def iterate(x, a):
        x[0] = shift - a * x[0] * x[0]

    with ng.Graph() as g:
        x, a = g.array(np.array([0.3]), name="x"), g.param("a", 1.9)
        for t in g.loop(200):
            iterate[1, 1](x, a)
    return g


@pytest.mark.parametrize("strategy", ["auto", "resident"])
@pytest.mark.parametrize("written_pinned", [False, True])
def test_a_store_of_format_1_is_proved_by_either_arithmetic(path, monkeypatch, written_pinned, strategy):
    finish = solver.finish

    def apart(batch, post, arithmetic):
        """Make sure that the arithmetics disagree, whatever this machine's compiler fuses."""
        batch.outputs["x"][...] += arithmetic.startswith("pinned")
        return finish(batch, post, arithmetic)

    monkeypatch.setattr(solver, "finish", apart)
    call = {"points": {"a": [1.8, 1.9, 1.99]}, "outputs": "x", "device": "cpu", "store": path}
    expected = ng.sweep(chaotic(), **call, specialize=written_pinned).x.values
    edit_attributes(path, ["arithmetic", "numgraph_identity"], numgraph_format=1)
    monkeypatch.setattr(format1, "digests", lambda *_: ({"graph": "another"}, []))
    before = files(path)
    np.testing.assert_array_equal(ng.sweep(chaotic(), **call, strategy=strategy).x, expected)
    with pytest.raises(ValueError, match="holds another sweep.*computed again"):
        ng.sweep(chaotic(0.9999999), **call, strategy=strategy)
    assert files(path) == before
