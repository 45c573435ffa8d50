"""`sim.view` lends an executable's memory to other libraries."""

import gc

import numpy as np
import pytest
from numba import cuda

import numgraph as ng

FIRST = np.arange(12.0).reshape(3, 4)


@cuda.jit
def double(u):
    u[cuda.blockIdx.x, cuda.threadIdx.x] *= 2


def doubling(device):
    with ng.Graph() as g:
        u = g.array(FIRST, name="u")
        double[3, 4](u)
    return g.instantiate(device), u


def on_gpu(library, convert):
    return pytest.param(("cuda", library, convert), marks=pytest.mark.gpu, id=f"{library}.{convert}")


@pytest.fixture(
    params=[
        pytest.param(("cpu", "numpy", "asarray"), id="numpy.asarray"),
        pytest.param(("cpu", "numpy", "from_dlpack"), id="numpy.from_dlpack"),
        on_gpu("cupy", "asarray"),
        on_gpu("cupy", "from_dlpack"),
        on_gpu("torch", "from_dlpack"),
    ]
)
def consumer(request):
    device, library, convert = request.param
    return device, getattr(pytest.importorskip(library), convert)


def test_a_view_shares_memory_both_ways(consumer):
    device, convert = consumer
    sim, u = doubling(device)
    whole, part = convert(sim.view("u")), convert(sim.view(u[1:, ::2].T))
    sim.run()
    assert whole.tolist() == (2 * FIRST).tolist()
    assert part.tolist() == (2 * FIRST)[1:, ::2].T.tolist()
    if convert is np.from_dlpack and not convert(np.zeros(1)).flags.writeable:
        pytest.skip("this NumPy makes every array from DLPack read-only")
    part[0, 0] = -1
    sim.run()
    assert sim.read(u)[1, 0] == -2


def test_a_view_waits_for_a_run_that_was_started(consumer):
    device, convert = consumer
    sim, u = doubling(device)
    view = sim.view(u)
    for _ in range(20):
        sim.start()
    assert convert(view).tolist() == (2**20 * FIRST).tolist()


def test_a_view_outlives_its_executable(consumer):
    device, convert = consumer
    sim, u = doubling(device)
    kept = convert(sim.view(u))
    sim.close()
    del sim, u
    gc.collect()
    doubling(device)[0].run()
    assert kept.tolist() == FIRST.tolist()


def test_a_view_offers_only_the_interface_of_its_device(device):
    view = doubling(device)[0].view("u")
    assert hasattr(view, "__cuda_array_interface__") == (device == "cuda")
    assert hasattr(view, "__array_interface__") == (device == "cpu")
    assert view.__dlpack_device__() == ((1, 0) if device == "cpu" else (2, 0))
    with pytest.raises(BufferError, match=r"sim\.read"):
        view.__dlpack__(copy=True)


@pytest.mark.gpu
def test_a_plain_numba_launch_takes_a_view():
    sim, u = doubling("cuda")
    double[3, 4](sim.view(u))
    sim.run()
    np.testing.assert_array_equal(sim.read(u), 4 * FIRST)
