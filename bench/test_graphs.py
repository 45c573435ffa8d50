"""The costs of the graph API itself: building, updating, overlap, reductions and the compile cache."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import create_xoroshiro128p_states
from timing import median_seconds, shown

import numgraph as ng
from kernels import gray_scott

pytestmark = pytest.mark.gpu
ONE_WARP = ng.LaunchConfig(1, 32)


@cuda.jit
def add(a, x):
    a[cuda.threadIdx.x] += x


@cuda.jit
def iterate(out, table, rounds):
    x = table[cuda.threadIdx.x]
    for _ in range(rounds):
        x = 3.7 * x * (1 - x)
    out[cuda.threadIdx.x] = x


def test_a_long_loop_costs_no_more_to_build(race):
    def build(steps):
        with gray_scott.build(128, steps).instantiate("cuda") as sim:
            return sim.params["feed"]

    results = race(
        "Build and instantiate a loop",
        {"10^3 steps": lambda: build(10**3), "10^7 steps": lambda: build(10**7)},
    )
    assert set(results.values()) == {np.float32(0.035)}


def test_building_grows_linearly(note):
    for count in (10, 10**3, 10**4, 10**5):
        began, g = time.perf_counter(), ng.Graph()
        arrays = [g.zeros(32, np.float64) for _ in range(10)]
        for n in range(count):
            g.launch(add, ONE_WARP, arrays[n % 10], 1.0)
        built = time.perf_counter()
        assert len(g.edges) == count - 10
        each = shown((built - began) / count), shown((time.perf_counter() - built) / count)
        if count > 10:
            note(f"{count:,} nodes: {each[0]} a node to add, {each[1]} a node to infer the edges")


def test_a_parameter_update(race, note):
    core = pytest.importorskip("cuda.core")
    from cuda.core.graph import GraphDefinition

    count, g = 1000, ng.Graph()
    a, x = g.zeros(32, np.float64), g.param("x", 0.0)
    for _ in range(count):
        g.launch(add, ONE_WARP, a, x)

    device = core.Device()
    device.set_current()
    source = 'extern "C" __global__ void add(double* a, double x) { a[threadIdx.x] += x; }'
    kernel = (
        core.Program(source, "c++", core.ProgramOptions(arch=f"sm_{device.arch}"))
        .compile("cubin")
        .get_kernel("add")
    )
    theirs, config = cuda.to_device(np.zeros(32)), core.LaunchConfig(grid=1, block=32)
    address, nodes = theirs.__cuda_array_interface__["data"][0], [GraphDefinition()]
    for _ in range(count):
        nodes.append(nodes[-1].launch(config, kernel, address, 0.0))
    executable, values = nodes[0].instantiate(), iter(range(1, 10**6))

    def with_core():
        value = float(next(values))
        for node in nodes[1:]:
            executable[node].update(config=config, kernel=kernel, args=(address, value))
        return value

    with g.instantiate("cuda") as sim:
        race(
            "Update one parameter that 1,000 nodes use",
            {"numgraph": lambda: sim.update(x=next(values)), "cuda.core": with_core},
        )
        sim.run()
        assert sim.read(a)[0] == count * sim.params["x"]
    value = with_core()
    executable.launch(device.default_stream)
    device.sync()
    assert theirs[0] == count * value


def test_independent_kernels_overlap(race):
    def build(chained):
        g, last = ng.Graph(), None
        table = g.array(np.linspace(0.1, 0.9, 32))
        for n in range(8):
            node = g.launch(
                iterate, ONE_WARP, g.zeros(32, np.float64, name=f"out{n}"), table, 50_000, after=last
            )
            last = node if chained else None
        return g.instantiate("cuda")

    with build(False) as inferred, build(True) as chained:
        race(
            "Eight kernels that only read one table", {"inferred edges": inferred.run, "a chain": chained.run}
        )
        np.testing.assert_array_equal(inferred.read("out7"), chained.read("out0"))


@pytest.mark.parametrize(("op", "dtype"), [("sum", "float32"), ("sum", "float64"), ("max", "float32")])
def test_reduce(race, op, dtype):
    cupy = pytest.importorskip("cupy")
    data, repeats, g = cupy.random.default_rng(0).random(10**7, dtype), 100, ng.Graph()
    out = g.zeros(1, dtype)
    for t in g.loop(repeats):
        g.reduce(op, data, out)

    def with_cupy():
        return [getattr(data, op)() for _ in range(repeats)][-1].get()

    with g.instantiate("cuda") as sim:
        results = race(f"100 times the {op} of 10^7 {dtype}", {"numgraph": sim.run, "CuPy": with_cupy})
        np.testing.assert_allclose(sim.read(out)[0], results["CuPy"], rtol=1e-5)


def test_random_states(note):
    def ours():
        g = ng.Graph()
        g.random_states(10**6, seed=7, name="states")
        with g.instantiate("cuda") as sim:
            return sim.read("states")

    np.testing.assert_array_equal(ours()[:5000], create_xoroshiro128p_states(5000, seed=7).copy_to_host())
    note(f"10^6 random states, made, uploaded and read back: {shown(median_seconds(ours, 3))}")


FIRST_RESULT = """
import time
from kernels import gray_scott
began = time.perf_counter()
graph = gray_scott.build(64, 4000)
built = time.perf_counter()
gray_scott.cuda.current_context()
opened = time.perf_counter()
with graph.instantiate("cuda") as sim:
    print(built - began, time.perf_counter() - opened)
    sim.run()
    print(sim.read("v").sum())
"""


def test_the_compile_cache(note, tmp_path):
    sums = set()
    for state in ("cold", "warm"):
        environment = os.environ | {"NUMGRAPH_CACHE": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", FIRST_RESULT], env=environment, capture_output=True, check=True
        )
        building, instantiating, total = map(float, done.stdout.split())
        note(
            f"A new process, {state} cache: {shown(building)} to build, {shown(instantiating)} to instantiate"
        )
        sums.add(total)
    assert len(sums) == 1
