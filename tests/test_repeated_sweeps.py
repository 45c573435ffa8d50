"""A call of `ng.sweep` may take over the executables of the last one, and must not show it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal
from scripts import printed_by

import numgraph as ng
from numgraph._sweep.engine import Engine
from numgraph._sweep.reuse import detach


@cuda.jit
def grow(u, step, offset):
    i = cuda.grid(1)
    if i < u.size:
        u[i] += step * i + offset


def growth(size=40):
    with ng.Graph() as g:
        u, step, offset = g.array(np.ones(size, np.int64), name="u"), g.param("step", 1), g.param("offset", 0)
        for t in g.loop(5):
            grow[-(-size // 64), 64](u, step, offset)
    return g


def check(g, device, axis, values, **options):
    result = ng.sweep(g, {axis: values}, ["u"], device=device, **options).u.values
    cells, values = np.arange(result.shape[1]), np.array(values)[:, None]
    assert_array_equal(result, 1 + 5 * (values * cells if axis == "step" else cells + values))


def engines():
    gc.collect()
    return [each for each in gc.get_objects() if type(each) is Engine]


@pytest.mark.parametrize("strategy", ["resident", "batch", "update"])
def test_each_call_starts_from_the_first_state(device, strategy):
    g = growth()
    for axis, values in [("step", [2, 3]), ("step", [7, 4]), ("offset", [7, 4]), ("step", [5, 6, 9])]:
        check(g, device, axis, values, strategy=strategy)


def test_threads_do_not_share_executables(device):
    g = growth()
    check(g, device, "step", [0, 0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(g, device, "step", [n, -n]), range(40)))


def test_one_small_engine_is_kept_for_as_long_as_its_graph(device, monkeypatch):
    first, second = growth(), growth()
    check(first, device, "step", [1])
    before = len(engines())
    check(second, device, "step", [1])
    kept = {id(engine) for engine in engines()}
    check(second, device, "step", [2])
    assert {id(engine) for engine in engines()} == kept
    assert len(kept) == before
    del second
    assert len(engines()) == before - 1
    monkeypatch.setattr("numgraph._sweep.solver._MOST_SPARE_BYTES", 2**17)
    large = growth(2**14)
    check(large, device, "step", [1], strategy="update")
    assert len(engines()) == before - 1


CLOSING = """
import gc
from numba import cuda
import numgraph as ng
g = ng.Graph()
g.fill(g.zeros(4, name="u"), g.param("a", 1.0))
print(ng.sweep(g, {"a": [2.0]}, ["u"], device="cuda").u.values.sum())
cuda.current_context()
cuda.close()
del g
gc.collect()
"""


@pytest.mark.gpu
@pytest.mark.child
def test_a_script_may_close_cuda_before_its_graph_goes():
    assert printed_by(CLOSING) == "8.0\n"


REOPENING = """
from numba import cuda
import numgraph as ng
@cuda.jit
def add(u, a):
    u[cuda.grid(1)] += a
with ng.Graph() as g:
    add[1, 4](g.zeros(4, name="u"), g.param("a", 1.0))
for _ in range(3):
    with g.instantiate("cuda") as sim:
        sim.run()
        print(sim.read("u").sum(), ng.sweep(g, {"a": [2.0]}, ["u"], device="cuda").u.values.sum())
    cuda.close()
"""


@pytest.mark.gpu
@pytest.mark.child
def test_nothing_is_reused_from_before_cuda_was_closed():
    assert printed_by(REOPENING) == "4.0 8.0\n" * 3


def test_nothing_is_kept_of_a_graph_with_a_capture():
    g = growth()
    assert detach(g) is detach(g)
    g.capture(print)
    assert detach(g) is not detach(g)


@pytest.mark.gpu
def test_each_sweep_captures_what_the_function_does_now():
    cupy = pytest.importorskip("cupy")

    def work(stream, u):
        cupy.asarray(u)[...] *= factor

    g = ng.Graph()
    g.capture(work, g.array([1.0], name="u"))
    for factor in (2.0, 3.0):
        assert ng.sweep(g, {}, "u", device="cuda").u.item() == factor
