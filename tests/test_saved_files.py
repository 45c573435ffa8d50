"""Stores and tunings of every released format open, resume and apply, whatever has changed around them."""

import dataclasses
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import saved_models as saved
from numba import cuda
from scripts import run_script

import numgraph as ng
from numgraph._graph import format1
from numgraph._sweep import recheck

pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Grid size", "ignore::ResourceWarning", "ignore:this tuning was measured on"
)
DATA = Path(__file__).parent / "data"
GRAPH = np.array([[saved.expected(1, a, n) for n in (2, 5)] for a in saved.GRAPH_POINTS["alpha"]])
MODEL = np.array([[saved.expected(h, a) for a in (0.125, 0.25)] for h in saved.MODEL_POINTS["height"]])


@pytest.fixture(params=["format-1", "format-2"])
def folder(request, tmp_path):
    return shutil.copytree(DATA / request.param, tmp_path / "saved")


@pytest.fixture
def first_format(tmp_path, monkeypatch):
    """Files of format 1, as they look once Numba's IR has changed."""
    monkeypatch.setattr(format1, "code_digest", lambda code: "another")
    return shutil.copytree(DATA / "format-1", tmp_path / "saved")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@cuda.jit
def diffuse(u, out, alpha):
    i = cuda.grid(1)
    if i < u.size:
        out[i] = u[i] + 2 * alpha * saved.laplacian(u, i)


def test_finished_stores_open_untouched(folder):
    before = contents(folder)
    graph, model = saved.sweep_graph(folder / "graph.zarr"), saved.sweep_model(folder / "model.zarr")
    np.testing.assert_array_equal(graph.u, GRAPH)
    np.testing.assert_array_equal(model.total, MODEL @ saved.WEIGHTS)
    np.testing.assert_array_equal(model.high, MODEL > 4, strict=True)
    assert saved.sweep_nodes(folder / "nodes.zarr").a.values.tolist() == [[8, 2, 10, 11]] * 2
    assert graph.attrs["compiles"] == model.attrs["compiles"] == 0
    assert contents(folder) == before


def test_half_finished_stores_resume(folder):
    # Format 1 has no record of its arithmetic, and that of format 2 names a version of CUDA.
    warnings.filterwarnings("ignore", "the last bits may differ")
    chunks = {p: data for p, data in contents(folder).items() if p.name.startswith("c.")}
    np.testing.assert_array_equal(saved.sweep_graph(folder / "half-graph.zarr").u, GRAPH)
    np.testing.assert_array_equal(saved.sweep_model(folder / "half-model.zarr").total, MODEL @ saved.WEIGHTS)
    assert chunks.items() <= contents(folder).items()


@pytest.mark.parametrize("name", ["graph", "half-graph"])
def test_an_edited_kernel_is_refused(folder, name):
    before = contents(folder)
    with pytest.raises(ValueError, match="holds another sweep.*kernels"):
        saved.sweep_graph(folder / f"{name}.zarr", model=saved.model(step=diffuse))
    assert contents(folder) == before


def test_another_post_is_refused(folder):
    with pytest.raises(ValueError, match="holds another sweep.*the post function"):
        saved.sweep_model(folder / "model.zarr", post=lambda p: saved.summarise({"u": p["u"] + 1}))


def test_a_tuning_applies_and_can_be_saved_again(folder, device):
    # Only the Python that wrote a tuning of version 1 can compare it.
    warnings.filterwarnings("ignore", "this tuning was made by another")
    ng.Tuning.load(folder / "tuning.json").save(folder / "again.json")
    tuning = ng.Tuning.load(folder / "again.json")
    assert tuning.settings == {"kick.launch": ng.LaunchConfig(1, 4)}
    with saved.model().instantiate(device, tuning=tuning) as sim:
        sim.run()
        np.testing.assert_array_equal(sim.read("u"), saved.expected())
    with pytest.raises(ng.GraphError, match="made for another graph, which differs in: the nodes"):
        saved.every_node().instantiate(device, tuning=tuning)


def test_a_new_tuning_keeps_its_launch_and_names_an_edited_kernel():
    tuning = ng.Tuning.load(DATA / "format-2" / "tuning.json")
    table = saved.model().instantiate("cpu", tuning=tuning).profile()
    assert "(4, 1, 1)" in table.to_string()
    with pytest.raises(ng.GraphError, match=r"differs in: the kernels \('diffuse'\)\."):
        saved.model(step=diffuse).instantiate("cpu", tuning=tuning)


def test_an_old_tuning_that_cannot_be_compared_leaves_out_what_could_change_a_result(first_format):
    with pytest.warns(RuntimeWarning, match="could not be compared.*except 'kick.launch'"):
        sim = saved.model().instantiate("cpu", tuning=ng.Tuning.load(first_format / "tuning.json"))
    assert "(4, 1, 1)" not in sim.profile().to_string()


def test_an_old_store_that_cannot_be_compared_is_computed_again_and_then_known(first_format, monkeypatch):
    path = first_format / "half-graph.zarr"
    with pytest.warns(RuntimeWarning, match="last bits may differ.*pinned.*unrecorded"):
        np.testing.assert_array_equal(saved.sweep_graph(path).u, GRAPH)
    monkeypatch.setattr(recheck, "_same", None)
    with pytest.warns(RuntimeWarning, match="last bits may differ"):
        assert saved.sweep_graph(path).attrs["numgraph_format"] == 1
    with pytest.raises(ValueError, match=r"differs in: the kernels \('diffuse'\)\."):
        saved.sweep_graph(path, model=saved.model(step=diffuse))


def test_an_old_store_that_is_too_slow_to_check_in_full_says_so(first_format, monkeypatch):
    monkeypatch.setattr(recheck, "_SECONDS", -1.0)
    with pytest.warns(RuntimeWarning, match="1 of its 6 finished points were computed again and agree"):
        np.testing.assert_array_equal(saved.sweep_graph(first_format / "graph.zarr").u, GRAPH)


def test_new_files_do_not_depend_on_the_compiled_code(tmp_path, monkeypatch):
    from numgraph._frontends.numba.source import NumbaSource

    build = NumbaSource.compile
    monkeypatch.setattr(
        NumbaSource, "compile", lambda *args: dataclasses.replace(build(*args), symbol="other")
    )
    path = shutil.copytree(DATA / "format-2" / "model.zarr", tmp_path / "store")
    np.testing.assert_array_equal(saved.sweep_model(path).total, MODEL @ saved.WEIGHTS)


def test_new_files_survive_another_python_folder_and_layout_of_the_source(tmp_path):
    path = shutil.copytree(DATA / "format-2" / "model.zarr", tmp_path / "store")
    root = json.loads((path / "zarr.json").read_text())
    parts = json.loads(root["attributes"]["numgraph_identity"])
    for part in filter(lambda part: isinstance(part, dict), parts.values()):
        part.update(python="2.7", bytecode="another")
    root["attributes"]["numgraph_identity"] = json.dumps(parts)
    (path / "zarr.json").write_text(json.dumps(root))
    source = Path(saved.__file__).read_text().replace("def kick(u):", 'def kick(u: "array"):\n    "Kick."\n')
    (tmp_path / "moved.py").write_text("# A comment.\n" + source.replace("WEIGHTS * u", "(WEIGHTS) *\n u"))
    script = f"""
        import sys, warnings
        sys.path.insert(0, {str(tmp_path)!r})
        import moved
        warnings.simplefilter("error", RuntimeWarning)
        print(moved.sweep_model({str(path)!r}).attrs["compiles"])
    """
    done = run_script(script)
    assert done.stdout == "0\n", done.stderr


def small(alpha=0.25, size=4, grid=1, first=1.0, constant=1.0, extra=False):
    with ng.Graph() as g:
        u, out = g.array(np.full(size, first), name="u"), g.zeros(size, name="out")
        saved.diffuse[grid, 4](u, out, g.param("alpha", alpha) * g.param("x", 1.0) * constant)
        if extra:
            g.fill(u, 0)
    return g


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"alpha": 0.5}, "the parameters ('alpha')"),
        ({"grid": 2}, "the launch configurations"),
        ({"first": 2.0}, "the first contents of arrays"),
        ({"constant": 2.0}, "the constants"),
        ({"size": 3}, "the shapes or types of arrays; the first contents of arrays"),
        ({"extra": True}, "the nodes, or the arrays and expressions that they are given"),
    ],
)
def test_a_refusal_names_what_differs_and_nothing_else(tmp_path, change, cause):
    ng.sweep(small(), {"x": [1.0]}, "out", device="cpu", store=tmp_path / "store")
    with pytest.raises(ValueError) as caught:
        ng.sweep(small(**change), {"x": [1.0]}, "out", device="cpu", store=tmp_path / "store")
    assert f"which differs in: {cause}. Give" in str(caught.value)
