"""Sweeps on a real Dask cluster of processes on this machine."""

import importlib
import os
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import xarray
from numba import cuda
from sweep_models import FIRST, FOR_EVER, counting, ctrl_c_when, shifted, shifting

import numgraph as ng
from numgraph._sweep import dask
from numgraph._sweep.dask import gpu_ranks

distributed = pytest.importorskip("distributed")


@contextmanager
def local_client(workers):
    with distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as local:
        with distributed.Client(local, set_as_default=False) as client:
            yield client


@pytest.fixture(scope="module")
def shared_client():
    with local_client(2) as client:
        yield client


@pytest.fixture
def client(shared_client):
    """A killed worker's replacement must join before a test sets its workers up with `client.run`."""
    shared_client.wait_for_workers(2, timeout=120)
    return shared_client


def test_each_worker_compiles_once_and_lets_go(client):
    offsets = np.arange(50.0)
    with ng.Sweep(shifting(), "u", device="cpu", client=client) as run:
        results = [run({"gain": [0.5, 2.0], "offset": offsets}) for _ in range(3)]
    for result in results:
        np.testing.assert_array_equal(result.u, [[shifted(a, b) for b in offsets] for a in (0.5, 2.0)])
    assert sum(result.attrs["compiles"] for result in results) == 2
    assert (results[0].attrs["device"], results[0].attrs["strategy"]) == ("cpu", "batch")

    def kept():
        from numgraph._sweep import dask

        return dask._device_thread.submit(len, dask._solvers).result()

    assert set(client.run(kept).values()) == {0}


def test_a_model_function_a_table_and_a_store(client, tmp_path):
    pytest.importorskip("zarr")

    def model(factor):
        @cuda.jit
        def scale(u, x):
            u[cuda.threadIdx.x] *= x * factor

        with ng.Graph() as g:
            scale[1, 16](g.zeros(16, np.float64, name="u"), g.param("x", 0.0))
        return g

    table = pd.DataFrame({"factor": [2, 3] * 10, "x": np.arange(20.0), "u": [FIRST + n for n in range(20)]})
    result = ng.sweep(model, table, "u", device="cpu", client=client, store=tmp_path / "store")
    np.testing.assert_array_equal(result.u, [row.u * row.x * row.factor for row in table.itertuples()])
    xarray.testing.assert_equal(result, ng.sweep(model, table, "u", device="cpu"))


def test_failures_come_back(client):
    call = {
        "points": {"offset": [1.0, 0.0, 2.0], "gain": 0.0},
        "outputs": "u",
        "device": "cpu",
        "client": client,
    }
    with pytest.warns(RuntimeWarning, match="1 of 3 points failed.*point 1: post raised ZeroDivisionError"):
        result = ng.sweep(shifting(), post=lambda point: {"y": 1 / int(point["u"][0])}, **call)
    np.testing.assert_array_equal(result.y[:, 0], [1, np.nan, 0.5])
    with pytest.raises(TypeError, match="post must return a dict"):
        ng.sweep(shifting(), post=lambda point: 1, **call)


@pytest.mark.parametrize("stored", [False, True])
def test_workers_of_two_arithmetics_draw_one_warning(client, tmp_path, stored):
    pytest.importorskip("zarr")

    def name_arithmetic(own):
        from numgraph._run.device import arithmetic_of
        from numgraph._sweep import solver

        text = f"{os.getpid()}'s arithmetic"
        solver.arithmetic_of = (lambda *_: text) if own else arithmetic_of
        return text

    call = {"device": "cpu", "client": client, "store": tmp_path / "store" if stored else None}
    texts = "; ".join(sorted(client.run(name_arithmetic, True).values()))
    try:
        with pytest.warns(RuntimeWarning, match=f"last bits may differ.*{texts}") as caught:
            result = ng.sweep(shifting(), {"offset": np.arange(64.0)}, "u", **call)
    finally:
        client.run(name_arithmetic, False)
    assert result.attrs["arithmetic"] == texts
    assert sum("last bits" in str(warning.message) for warning in caught) == 1


def test_results_in_flight_are_bounded(client, monkeypatch):
    futures, held, submit = [], [], dask.DaskSolver._submit

    def counting(self, *args):
        futures.append(submit(self, *args))
        held.append(sum(not future._cleared for future in futures[1:]))
        return futures[-1]

    monkeypatch.setattr(dask.DaskSolver, "_submit", counting)
    ng.sweep(shifting(), {"offset": np.arange(64.0)}, "u", device="cpu", client=client)
    assert len(futures) > 16 and max(held) == 4


def test_mistakes(client, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="pickling failed"):
        ng.Sweep(shifting(), "u", client=client, post=lambda point: {"y": lock.locked()})
    with pytest.raises(TypeError, match="distributed.Client"):
        ng.Sweep(shifting(), "u", client="a scheduler")
    with pytest.raises(ValueError, match="device must be"):
        ng.Sweep(shifting(), "u", client=client, device="gpu")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match="'dask' extra"):
        ng.Sweep(shifting(), "u", client=client)


def test_a_worker_killed_in_mid_sweep_costs_no_bits(client, tmp_path):
    mark, offsets = tmp_path / "killed", np.arange(64.0)

    def post(point):
        if point["u"][0] == 5 + 5 * 30 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return point

    result = ng.sweep(
        shifting(), {"gain": 1.0, "offset": offsets}, "u", device="cpu", client=client, post=post
    )
    assert mark.exists()
    np.testing.assert_array_equal(result.u[0], [shifted(1.0, b) for b in offsets])
    assert (result.status == 0).all()


@pytest.mark.gpu
def test_a_gpu_worker():
    offsets = np.arange(500.0)
    with local_client(1) as client:
        result = ng.sweep(shifting(), {"offset": offsets}, "u", device="cuda", client=client)
    np.testing.assert_array_equal(result.u, [shifted(offset=b) for b in offsets])
    assert result.attrs["device"].startswith("cuda")
    assert result.attrs["compiles"] == 1


MODULE = """
from numba import cuda
import numgraph as ng
STEPS = 1
@cuda.jit
def kernel(u):
    u[0] += {}
def model(k):
    with ng.Graph() as g:
        u = g.zeros(1, name="u")
        for t in g.loop(STEPS):
            kernel[1, 1](u)
    return g
def post(point):
    return dict(y=point["u"] * {})
"""


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_workers_that_have_an_older_module_are_refused(client, tmp_path, monkeypatch):
    def load(*numbers):
        (tmp_path / "edited_model.py").write_text(MODULE.format(*numbers))
        return importlib.reload(importlib.import_module("edited_model"))

    def sweep(module, **options):
        call = {"device": "cpu", "client": client, "post": module.post}
        return ng.sweep(module.model, {"k": [1, 2]}, "u", **call | options).y.values.ravel().tolist()

    monkeypatch.syspath_prepend(tmp_path)
    module = load(2, 3)
    client.run(lambda: (sys.path.append(str(tmp_path)), __import__("edited_model"))[0])
    assert sweep(module) == [6, 6]
    module.STEPS = 5
    with pytest.raises(ValueError, match=r"a worker builds another graph.*the constants.*client\.restart"):
        sweep(module)
    with pytest.raises(ValueError, match="the code of the model function on a worker differs"):
        sweep(load(20, 3))
    with pytest.raises(ValueError, match="the code of post on a worker differs"):
        sweep(load(2, 300))


def test_ctrl_c_cancels_the_tasks(client):
    with ng.Sweep(counting(), "a", device="cpu", client=client) as run:
        run({"goal": np.arange(1.0, 40)})
        with ctrl_c_when(lambda: any(client.processing().values())):
            run({"goal": FOR_EVER + np.arange(40)})
        assert run({"goal": [7, 9]}).a[:, 0].values.tolist() == [7.5, 9.5]


def test_dask_workers_that_see_the_same_gpus_are_numbered():
    sights = {"b": ("node", None), "a": ("node", None), "c": ("other", None), "d": ("node", "1,0")}
    assert gpu_ranks(sights) == {"a": 0, "b": 1, "c": 0, "d": 0}
