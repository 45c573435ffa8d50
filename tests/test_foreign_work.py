"""GPU work that no node would repeat is noticed."""

import sys
import types

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, WARP, add

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")
REFUSAL = r"CuPy or PyTorch works on the GPU in this body.*g\.capture"


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch")])
def library(request):
    module = pytest.importorskip(request.param)
    if request.param == "cupy":
        waits = [
            lambda: module.cuda.Device().synchronize(),
            lambda: module.cuda.get_current_stream().synchronize(),
        ]
        return types.SimpleNamespace(array=module.asarray, waits=waits, stream=module.cuda.Stream)
    return types.SimpleNamespace(
        array=lambda data: module.tensor(data, device="cuda"),
        waits=[module.cuda.synchronize, lambda: module.cuda.current_stream().synchronize()],
        stream=lambda: module.cuda.stream(module.cuda.Stream()),
    )


WORK = {
    "arithmetic": lambda u: u.__imul__(0.5),
    "no change of a value": lambda u: u.__imul__(1.0),
    "an assignment": lambda u: u.__setitem__(slice(1), 0.0),
    "a read": lambda u: float(u.max()),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("block", ["loop", "branch", "branch in a loop"])
def test_a_librarys_work_in_a_body_is_refused(library, work, block):
    def step():
        add[1, 4](u, 1.0)
        WORK[work](u)

    u = library.array(FIRST)
    with pytest.raises(ng.GraphError, match=REFUSAL), ng.Graph() as g:
        for t in g.loop(100) if "loop" in block else [0]:
            if block == "loop":
                step()
            else:
                with g.when(g.bind(u)[0] > t):
                    step()
    # The library still works, and on its own stream.
    u[:] = 3
    assert float((u + 1).sum()) == 16


def test_views_waits_and_work_in_the_first_pass_alone_are_fine(library):
    u, other, made = library.array(FIRST), library.array(FIRST), {}

    def step():
        if not made:
            made["spare"] = library.array(FIRST) * 2
        add[1, 4](u[1:], 1.0)
        add[1, 4](cuda.as_cuda_array(made["spare"]), 1.0)
        for wait in (*library.waits, cuda.synchronize):
            wait()

    with ng.Graph() as g:
        for t in g.loop(100):
            step()
        with g.when(g.bind(u)[0] > 0):
            g.array(other)
            step()
    g.instantiate("cuda").run()
    assert (u.tolist(), float(made["spare"][0])) == ([1, 103, 104, 105], 103)


def test_work_between_launches_or_on_another_stream_draws_a_warning(library):
    u = library.array(FIRST)
    with pytest.warns(RuntimeWarning, match="was changed later in the `with` block"), ng.Graph():
        add[1, 4](u, 1.0)
        u *= 0.5
    stream = library.stream()
    with pytest.warns(RuntimeWarning, match="was changed later in the `with` block"), ng.Graph() as g:
        for t in g.loop(10):
            add[1, 4](u, 1.0)
            with stream:
                u *= 0.5
        library.waits[0]()


@pytest.mark.gpu
def test_a_host_write_to_managed_memory_draws_a_warning():
    u = cuda.managed_array(4)
    u[:] = 0
    with pytest.warns(RuntimeWarning, match="was changed later in the `with` block"), ng.Graph():
        add[1, 4](u, 1.0)
        u[0] = 5


@pytest.mark.gpu
def test_numbas_own_launch_in_a_loop_outside_a_with_block_draws_a_warning():
    g, u = ng.Graph(), cuda.to_device(FIRST)
    with pytest.warns(RuntimeWarning, match="'add' is outside `with g:`"):
        for t in g.loop(10):
            add[1, 4](u, 1.0)
    add[1, 4](u, 1.0)


def test_a_launch_of_numba_cuda_mlir_is_noticed():
    mlir = pytest.importorskip("numba_cuda_mlir.cuda")
    kernel = mlir.jit(add.py_func)
    for launch in (kernel.forall(4), kernel[1, 4]):
        with pytest.raises(ng.GraphError, match="numba-cuda-mlir"), ng.Graph() as g:
            for t in g.loop(10):
                launch(FIRST, 1.0)
        with pytest.raises(RuntimeWarning, match="numba-cuda-mlir"), ng.Graph():
            launch(FIRST, 1.0)


def test_a_loop_that_was_left_stops_watching():
    original = type(add[1, 4]).__call__
    g = ng.Graph()
    steps = iter(g.loop(10))
    g.launch(add, WARP, np.zeros(4), next(steps))
    with pytest.raises(ng.GraphError, match="still open"):
        g.instantiate("cpu")
    assert type(add[1, 4]).__call__ is original
    assert sys.modules["numgraph._trace.current"].recording.bodies == 0
