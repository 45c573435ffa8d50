"""`g.reduce` against NumPy."""

import math

import numpy as np
import pytest
from numerics import assert_same_bits, run

import numgraph as ng

OPS = ["sum", "min", "max"]


def reduced(device, op, data, dtype=None, axis=None, view=lambda array: array):
    g = ng.Graph()
    out = g.array(np.ones(np.shape(view(data).sum(axis)), dtype or data.dtype))
    g.reduce(op, view(g.array(data)), out, axis)
    return run(g, device).read(out)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("size", [1, 64, 65, 100_003])
def test_every_element_counts_once(device, op, size):
    data = np.random.default_rng(size).integers(-(2**40), 2**40, size)
    assert reduced(device, op, data) == getattr(data, op)()


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 1), (0, 2), None])
def test_axes(device, axis):
    data = np.random.default_rng(0).integers(-99, 99, (3, 70, 5))
    np.testing.assert_array_equal(reduced(device, "sum", data, axis=axis), data.sum(axis))


@pytest.mark.parametrize("view", [lambda a: a.T, lambda a: a[::-2, 1:-1], lambda a: a[:, 3]])
def test_strides_do_not_change_the_bits(device, view):
    data = np.random.default_rng(0).standard_normal((20, 30))
    strided, dense = reduced(device, "sum", data, view=view), reduced(device, "sum", view(data).copy("C"))
    assert_same_bits(strided, dense)
    assert strided == pytest.approx(math.fsum(view(data).flat), abs=1e-12)


@pytest.mark.parametrize(
    ("op", "data", "dtype"),
    [
        ("sum", np.full(300, 100, np.int8), np.int64),
        ("sum", np.full(300, 200, np.uint8), np.int32),
        ("sum", np.arange(300) % 3 == 0, np.int64),
        ("sum", np.arange(300) * (1 - 2j), None),
        ("sum", np.ones(4096, np.float16), None),
        ("sum", np.full(300, 2**24 + 1, np.int32), np.float64),
        ("max", np.arange(300) == 299, None),
        ("min", np.arange(300) != 7, None),
        ("max", np.array([1, 2**64 - 1, 2**63], np.uint64), None),
        ("max", np.full(300, -np.inf, np.float32), None),
        ("min", np.arange(300, 600, dtype=np.float16), None),
    ],
)
def test_dtypes(device, op, data, dtype):
    assert reduced(device, op, data, dtype) == getattr(data, op)()


@pytest.mark.parametrize("op", OPS)
def test_nan_spreads_from_any_place(device, op):
    g = ng.Graph()
    data, out = g.zeros(200), g.zeros(1)
    data[g.param("place", 0)] = np.nan
    g.reduce(op, data, out)
    sim = g.instantiate(device)
    for place in (0, 1, 63, 64, 198, 199):
        sim.reset()
        sim.run(place=place)
        assert np.isnan(sim.read(out)[0])


def test_a_long_float32_sum_stays_accurate(device):
    assert reduced(device, "sum", np.full(10**6, 0.1, np.float32)) == pytest.approx(1e5, rel=3e-6)


def test_the_sum_of_nothing_is_zero(device):
    assert reduced(device, "sum", np.zeros(0)) == 0


def test_a_row_for_each_pass_and_a_result_inside_the_source(device):
    data = np.arange(12).reshape(4, 3)
    g = ng.Graph()
    rows = g.array(data)
    for t in g.loop(4):
        g.reduce("sum", rows[t], rows[t, :1])
    np.testing.assert_array_equal(run(g, device).read(rows)[:, 0], data.sum(1))


@pytest.mark.gpu
def test_the_gpu_gives_the_bits_of_the_cpu():
    data = np.random.default_rng(0).standard_normal(100_003).astype(np.float32)
    assert_same_bits(reduced("cuda", "sum", data), reduced("cpu", "sum", data))


def test_refusals():
    g = ng.Graph()
    src, one = g.zeros((3, 4)), g.zeros(1)
    for args, error, pattern in [
        (("mean", src, one), ValueError, "'sum'"),
        (("sum", src, g.zeros(2)), ValueError, "one element"),
        (("sum", src, g.zeros(3), 0), ValueError, r"shape \(4,\)"),
        (("sum", src, one, 2), ValueError, "axis 2"),
        (("sum", src, g.zeros(1, int)), TypeError, "cannot hold"),
        (("min", src[:0], one), ValueError, "no elements"),
        (("max", g.zeros(3, complex), one), TypeError, "complex128"),
    ]:
        with pytest.raises(error, match=pattern):
            g.reduce(*args)
    assert g.nodes == ()
