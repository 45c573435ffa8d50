"""Running an executable, its parameters, and access to its arrays."""

import numpy as np
import pytest
from numba import cuda
from scripts import run_script
from small_kernels import FIRST, WARP, add, adding, result, scale

import numgraph as ng
from numgraph._kernel import linker


def test_each_run_goes_on_from_the_last_and_parameters_stay_set(device):
    with adding()[0].instantiate(device) as sim:
        sim.run()
        sim.run(x=10)
        sim.run()
        assert sim.read("a").tolist() == [22, 23, 24, 25]
        assert sim.params == {"x": 10.0}


def test_an_update_reaches_only_runs_that_start_later(device):
    with adding()[0].instantiate(device) as sim:
        for x in (1, 10, 100):
            sim.update(x=x)
            sim.start()
        sim.synchronize()
        assert sim.read("a").tolist() == (FIRST + 111).tolist()


def test_executables_of_one_graph_are_independent(device):
    g = adding()[0]
    with g.instantiate(device) as one, g.instantiate(device) as other:
        one.run(x=5)
        other.run()
        assert (one.read("a")[0], other.read("a")[0]) == (6, 2)


def test_a_parameter_update_neither_compiles_nor_instantiates(device, monkeypatch):
    with adding()[0].instantiate(device) as sim:
        runner = sim._state.machine.runner
        monkeypatch.delattr(linker, "link")
        sim.run(x=0.5)
        assert sim._state.machine.runner is runner
        assert sim.read("a")[0] == 1.5


@pytest.mark.parametrize(
    ("params", "error", "words"),
    [
        ({"alpha": 1}, TypeError, "no parameter named 'alpha'"),
        ({"n": 1.5}, ValueError, "parameter 'n' is 1.5"),
        ({"n": 2**63}, ValueError, "parameter 'n'"),
        ({"n": 2**200}, ValueError, "parameter 'n'"),
        ({"n": np.nan}, ValueError, "parameter 'n'"),
        ({"small": 1e39}, ValueError, "parameter 'small'"),
        ({"n": None}, TypeError, "parameter 'n'"),
        ({"n": "3"}, TypeError, "parameter 'n'"),
        ({"n": [3]}, TypeError, "parameter 'n'"),
        ({"small": 1j}, TypeError, "parameter 'small'"),
    ],
)
def test_a_refused_value_names_the_parameter_and_changes_nothing(device, params, error, words):
    g = adding()[0]
    g.param("n", 3), g.param("small", np.float32(1))
    with g.instantiate(device) as sim:
        with pytest.raises(error, match=words):
            sim.run(x=7.0, **params)
        assert sim.params == {"x": 1, "n": 3, "small": 1}
        assert sim.read("a").tolist() == FIRST.tolist()


def test_floats_round_to_the_type_of_the_parameter(device):
    g = ng.Graph()
    g.param("small", np.float32(1))
    with g.instantiate(device) as sim:
        sim.run(small=0.1)
        assert sim.params["small"].tobytes() == np.float32(0.1).tobytes()


def test_read_gives_a_copy_and_write_takes_one(device):
    g, a, _ = adding()
    with g.instantiate(device) as sim:
        data = np.zeros(4)
        sim.write(a, data)
        data[:] = 9
        sim.read(a)[:] = 9
        sim.run()
        assert sim.read(a).tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("index", [np.s_[1:3], np.s_[:, ::2], np.s_[::-1, 1], np.s_[:0], np.s_[1, 2, ...]])
@pytest.mark.parametrize("order", "CF")
def test_views_are_read_and_written_without_touching_the_rest(device, index, order):
    g, expected = ng.Graph(), np.arange(20, dtype=np.int16).reshape(4, 5).copy(order)
    a = g.array(expected)
    with g.instantiate(device) as sim:
        np.testing.assert_array_equal(sim.read(a[index]), expected[index], strict=True)
        expected[index] *= -1
        sim.write(a[index], expected[index])
        np.testing.assert_array_equal(sim.read(a), expected, strict=True)


def test_data_that_does_not_fit_is_refused(device):
    g = ng.Graph()
    g.array(np.arange(4), name="counts")
    with g.instantiate(device) as sim:
        with pytest.raises(ValueError, match=r"shape \(3,\)"):
            sim.write("counts", [1, 2, 3])
        with pytest.raises(ValueError, match=r"0\.5"):
            sim.write("counts", [1, 2, 3, 0.5])
        with pytest.raises(ValueError, match="Did you mean 'counts'"):
            sim.read("count")
        with pytest.raises(ValueError, match="another graph"):
            sim.read(ng.Graph().zeros(4))
        assert sim.read("counts").tolist() == [0, 1, 2, 3]


def test_reset_restores_arrays_and_keeps_parameters(device):
    g = adding()[0]
    g.launch(add, WARP, g.zeros(4, name="z"), 1.0)
    with g.instantiate(device) as sim:
        sim.run(x=3)
        sim.reset()
        assert (sim.read("a").tolist(), sim.read("z").tolist()) == (FIRST.tolist(), [0] * 4)
        sim.run()
        assert sim.read("a")[0] == 4


def test_a_numpy_array_is_copied_in_and_back_around_each_run(device):
    g, data = ng.Graph(), FIRST.copy()
    g.launch(scale, WARP, data, 2.0)
    with g.instantiate(device) as sim:
        sim.run()
        data[0] = 100
        sim.start()
        sim.start()
        sim.synchronize()
        assert data.tolist() == [400, 16, 24, 32]
        with pytest.raises(ng.GraphError, match="writes the caller's"):
            sim.reset()


def test_a_closed_executable_says_so_and_closes_again(device):
    g, _, node = adding()
    with g.instantiate(device) as sim:
        own = sim[node]
    sim.close()
    assert "closed" in repr(sim)
    for use in (
        sim.run,
        sim.start,
        sim.synchronize,
        sim.reset,
        sim.update,
        own.update,
        lambda: sim.read("a"),
    ):
        with pytest.raises(ng.GraphError, match="closed"):
            use()


def test_an_empty_graph_runs(device):
    g = ng.Graph()
    g.array(FIRST, name="a")
    assert result(g, device) == FIRST.tolist()


def test_an_array_too_large_for_the_device_is_an_error(device):
    g = ng.Graph()
    g.fill(g.zeros(2**55 if device == "cpu" else 2**42, np.uint8), 1)
    with pytest.raises(ng.DeviceError, match="out of memory"):
        g.instantiate(device)


@pytest.mark.parametrize(
    ("name", "error"), [("gpu", ValueError), ("cuda:", ValueError), ("cuda:99", ng.DeviceError)]
)
def test_a_device_that_does_not_exist_is_refused(name, error):
    with pytest.raises(error, match=r"device|CUDA driver|GPU"):
        ng.Graph().instantiate(name)


def test_with_no_gpu_the_default_is_the_cpu_with_one_warning():
    source = """
        import sys, warnings
        import numgraph as ng
        assert not {"graphviz", "matplotlib", "zarr", "dask"} & set(sys.modules)
        warnings.simplefilter("always", RuntimeWarning)
        print(ng.Graph().instantiate().device, ng.Graph().instantiate().device)
    """
    done = run_script(source, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["cpu", "cpu"], done.stderr
    assert done.stderr.count("runs on the CPU") == 1


def test_a_view_on_the_cpu_shares_memory_and_outlives_close():
    with adding()[0].instantiate("cpu") as sim:
        through_dlpack, through_interface = np.from_dlpack(sim.view("a")), np.asarray(sim.view("a"))
        through_interface[0] = 10
        sim.run()
    assert through_dlpack.tolist() == [11, 3, 4, 5]


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["numba", "cupy", "torch"])
def test_a_view_on_the_gpu_shares_memory_and_outlives_close(library):
    wrap = cuda.as_cuda_array if library == "numba" else pytest.importorskip(library).from_dlpack
    with adding()[0].instantiate("cuda") as sim:
        shared = wrap(sim.view("a"))
        sim.run()
    assert [float(shared[n]) for n in range(4)] == [2, 3, 4, 5]


def test_the_cpu_has_no_raw_handles_and_no_device_launch():
    g = adding()[0]
    with pytest.raises(ng.GraphError, match="device_launch"):
        g.instantiate("cpu", device_launch=True)
    with g.instantiate("cpu") as sim, pytest.raises(ng.DeviceError, match="no CUDA handles"):
        _ = sim.handle


def test_runs_are_named_in_a_profiler(device, monkeypatch):
    nvtx = pytest.importorskip("nvtx")
    annotate, names = nvtx.annotate, []
    monkeypatch.setattr(nvtx, "annotate", lambda name, **more: names.append(name) or annotate(name, **more))
    result(adding()[0], device)
    assert names == ["numgraph instantiate", "numgraph run"]
