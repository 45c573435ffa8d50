"""Kernels, arrays, streams and events of other libraries, and raw handles."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from cuda import core
from cuda.bindings import driver as cu
from numba import cuda
from small_kernels import FIRST, WARP, add, adding

import numgraph as ng
from numgraph._kernel.toolkit import device_runtime

pytestmark = pytest.mark.gpu

SOURCE = """
extern "C" __global__ void axpy(double* a, double x, int n) {
    if (threadIdx.x < n) a[threadIdx.x] += x;
}
"""


@pytest.fixture
def gpu():
    cuda.current_context()
    device = core.Device()
    device.set_current()
    return device


@pytest.fixture
def axpy(gpu):
    program = core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"sm_{gpu.arch}"))
    return program.compile("cubin").get_kernel("axpy")


def test_a_cuda_core_kernel_is_a_node_in_loops_and_takes_updates(axpy):
    g = ng.Graph()
    a, x = g.array(FIRST, name="a"), g.param("x", 1.0)
    for _ in g.loop(301):
        node = g.launch(axpy, WARP, a, x, np.int32(4))
    with g.instantiate("cuda") as sim:
        sim.run(x=2)
        assert sim.read(a).tolist() == (FIRST + 602).tolist()
        sim[node].update(args=(a[2:], -2.0, np.int32(2)))
        sim.run()
        assert sim.read(a).tolist() == [603, 604, 3, 4]


def test_the_arguments_of_a_cuda_core_kernel_are_checked(axpy):
    g = ng.Graph()
    with pytest.raises(TypeError, match="takes 3 arguments, but 1"):
        g.launch(axpy, WARP, g.zeros(4))
    with pytest.raises(TypeError, match=r"argument 3.*takes 4 bytes"):
        g.launch(axpy, WARP, g.zeros(4), 1.0, 4)
    assert not g.nodes


def test_a_kernel_given_a_raw_pointer_is_a_full_barrier(axpy):
    g, a = ng.Graph(), cuda.to_device(FIRST)
    fill = g.fill(a, 5)
    node = g.launch(axpy, WARP, ctypes.c_void_p(a.__cuda_array_interface__["data"][0]), 1.0, np.int32(4))
    assert node.pred == {fill}
    with g.instantiate("cuda") as sim:
        sim.run()
    assert a.copy_to_host().tolist() == [6] * 4


@pytest.fixture(params=["numba", "cupy", "torch", "cuda.core"])
def library(request, gpu):
    """Give a new stream, event and array of one library, and the ways to wait and to record."""
    if request.param == "numba":
        stream, event = cuda.stream(), cuda.event()
        parts = stream.synchronize, event.synchronize, lambda: event.record(stream), cuda.to_device(FIRST)
    elif request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        stream, event = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event()
        parts = stream.synchronize, event.synchronize, lambda: event.record(stream), cupy.asarray(FIRST)
    elif request.param == "torch":
        torch = pytest.importorskip("torch")
        stream, event = torch.cuda.Stream(), torch.cuda.Event()
        parts = (
            stream.synchronize,
            event.synchronize,
            lambda: event.record(stream),
            torch.tensor(FIRST).cuda(),
        )
    else:
        stream, event = gpu.create_stream(), gpu.create_event()
        parts = stream.sync, event.sync, lambda: stream.record(event), cuda.to_device(FIRST)
    names = "wait_for_stream", "wait_for_event", "record", "array"
    return SimpleNamespace(stream=stream, event=event, **dict(zip(names, parts)))


def long_count(array):
    """Return a graph that adds 2,000 in many launches, and then notes what it sees."""
    g, seen = ng.Graph(), []
    for _ in g.loop(2000):
        g.launch(add, WARP, array, 1.0)
    g.callback(lambda a: seen.append(a[0]), array)
    return g, seen


def test_a_run_on_a_librarys_stream_changes_its_array_in_place(library):
    g, seen = long_count(library.array)
    with g.instantiate("cuda") as sim:
        sim.start(library.stream)
        library.wait_for_stream()
        assert seen == [2001]
    assert float(library.array[3]) == 2004


def test_a_librarys_event_is_recorded_by_a_node(library):
    g, seen = long_count(library.array)
    g.record(library.event)
    with g.instantiate("cuda") as sim:
        sim.start()
        library.wait_for_event()
        assert seen == [2001]


def test_a_node_waits_for_a_librarys_event(library):
    (first, seen), second = long_count(library.array), ng.Graph()
    second.wait(library.event)
    second.callback(lambda: seen.append("after"))
    with first.instantiate("cuda") as producer, second.instantiate("cuda") as consumer:
        producer.start(library.stream)
        library.record()
        consumer.run()
        assert seen == [2001, "after"]


def test_a_run_is_ordered_with_the_default_stream_both_ways():
    a = cuda.to_device(FIRST)
    g = ng.Graph()
    g.copy(g.zeros(4, name="seen"), a)
    for _ in g.loop(2000):
        g.launch(add, WARP, a, 1.0)
    with g.instantiate("cuda") as sim:
        for _ in range(20):
            add[1, 32](a, 1.0)
        sim.start()
        assert a.copy_to_host()[0] == 2021
        assert sim.read("seen")[0] == 21


def test_a_captured_fft_repeats_with_each_run():
    cupy = pytest.importorskip("cupy")

    def transform(stream, view):
        data = cupy.asarray(view)
        data[...] = cupy.fft.fft(data)

    g, first = ng.Graph(), np.arange(16, dtype=np.complex128)
    g.capture(transform, g.array(first, name="a"))
    with g.instantiate("cuda") as sim:
        sim.run()
        sim.run()
        np.testing.assert_allclose(sim.read("a"), np.fft.fft(np.fft.fft(first)), atol=1e-9)


def test_raw_handles_serve_the_driver(gpu):
    g, _, node = adding()
    stream = gpu.create_stream()
    with g.instantiate("cuda") as sim:
        _, nodes, count = cu.cuGraphGetNodes(sim.graph_handle, 1)
        assert (count, int(nodes[0])) == (1, int(sim[node].handles[0]))
        sim.synchronize()
        assert not cu.cuGraphLaunch(sim.handle, stream.handle)[0]
        stream.sync()
        assert sim.read("a").tolist() == [2, 3, 4, 5]


LAUNCHER = """
#include <cuda_runtime.h>
extern "C" __device__ int launch_afterwards(unsigned long long graph) {
    return cudaGraphLaunch((cudaGraphExec_t)graph, cudaStreamGraphTailLaunch);
}
"""
launch_afterwards = cuda.declare_device("launch_afterwards", "int32(uint64)", abi="c")


def launch_from_device(status, handle):
    status[0] = launch_afterwards(handle)


def test_a_kernel_launches_an_executable_from_the_device():
    kernel = ng.compile(launch_from_device, "void(int64[::1], uint64)", link=[LAUNCHER, device_runtime()])
    with adding()[0].instantiate("cuda", device_launch=True) as inner:
        inner.update(x=5)
        inner.synchronize()
        g = ng.Graph()
        g.launch(kernel, ng.LaunchConfig(1, 1), g.array([-1], name="status"), np.uint64(int(inner.handle)))
        with g.instantiate("cuda") as outer:
            outer.run()
            assert outer.read("status")[0] == 0
        assert inner.read("a").tolist() == [6, 7, 8, 9]


def test_device_launch_refuses_what_cuda_bars():
    g = adding()[0]
    g.callback(print)
    with pytest.raises(ng.GraphError, match="device_launch"):
        g.instantiate("cuda", device_launch=True)
