"""Arithmetic on whole arrays gives what NumPy gives."""

import copy

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, add
from two_ways import check, described

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")
RANDOM = np.random.default_rng(3)
#: Sums of these are exact, whatever their order.
ARRAYS = {
    "a": RANDOM.integers(-40, 40, (6, 50)) / 4,
    "b": (RANDOM.integers(1, 40, 50) / 8).astype(np.float32),
    "n": RANDOM.integers(-9, 9, (6, 1)).astype(np.int16),
    "z": RANDOM.integers(-9, 9, 50) + 1j * RANDOM.integers(-9, 9, 50),
    "big": RANDOM.integers(0, 99, (3, 700, 41)).astype(np.float32),
}
EXACT = [
    "a + b",
    "b * 2 - 1.5",
    "b / n.astype(np.float32).clip(1, None)",
    "n // 4 + n % 3",
    "-abs(a) ** 2",
    "np.sqrt(b)",
    "np.where(a > 0, a, b)",
    "np.equal(a, b) | (a < n)",
    "np.maximum(a.T, b[:, None])",
    "a[::-2, 3:] - a[::2, :-3]",
    "z * z.conj() + z.real",
    "a * np.arange(50)",
    "a[0, 0] * b",
    "np.abs(a - b).max()",
    "(a * b).sum()",
    "a.sum(axis=0)",
    "np.min(a + n, axis=1)",
    "(a - a.max(axis=1, keepdims=True)).min(axis=0)",
    "n.sum()",
    "(a > 0).sum()",
    "(a > 9).any()",
    "np.all(a > -9, axis=1)",
    "z.sum()",
    "big.max(axis=(0, 2))",
    "big.sum(axis=1)",
    "big.astype(float).sum()",
    "a[:0].sum()",
    "(a + 1)[2, 3]",
    "(a.T + 1).ravel()[::7]",
]
CLOSE = ["np.cos(a).mean(axis=1)", "np.mean(n)", "np.linalg.norm(a - b)", "np.linalg.norm(z)", "big.mean()"]


def evaluated(source, device):
    g, seen = ng.Graph(), []
    arrays = {name: g.array(data) for name, data in ARRAYS.items()}
    g.callback(seen.append, eval(source, {"np": np} | arrays))
    with g.instantiate(device) as sim:
        sim.run()
    return seen[0], eval(source, {"np": np} | ARRAYS)


@pytest.mark.parametrize("source", EXACT)
def test_a_value_has_numpys_type_and_bits(device, source):
    ours, theirs = evaluated(source, device)
    assert described(ours) == described(theirs)


@pytest.mark.parametrize("source", CLOSE)
def test_a_value_that_rounds_is_close_to_numpys(device, source):
    ours, theirs = evaluated(source, device)
    np.testing.assert_allclose(ours, theirs, rtol=8 * np.finfo(theirs.dtype).eps, atol=1e-15, strict=True)


def test_a_value_holds_what_the_arrays_held_where_it_was_written(device, plain_numba):
    def program(way):
        u, out = way.array(), way.array()
        for t in ng.loop(5):
            before = u.copy_to_host()
            doubled = before * 2
            way.blend(out, u, t)
            way.shift(u, 1.0)
            way.show(doubled, (u.copy_to_host() - before).sum(), before[3])
            u, out = out, u

    check(program, device)


def test_a_residual_ends_a_loop(device, plain_numba):
    def program(way):
        u, out, change, made = way.array(), way.array(), ng.variable(np.float64(1)), ng.variable(0)
        for _ in ng.loop(10**6, until=lambda: change < 1e-9):
            way.blend(out, u, 1.0)
            change = np.abs(out.copy_to_host() - u.copy_to_host()).max()
            u, out, made = out, u, made + 1
        way.show(made, change, u)

    assert check(program, device)[0][0] == ("int", "32")


def test_an_assignment_may_overlap_its_operands(device):
    g, expected = ng.Graph(), np.arange(5000.0)
    a = g.array(expected)
    for target in (a, expected):
        target[1:] = target[:-1] * 2 + target[1:]
        target[...] = target[::-1] - target.min()
        target[::2] += target[1::2]
    with g.instantiate(device) as sim:
        sim.run()
        np.testing.assert_array_equal(sim.read(a), expected)


def test_a_nan_wins_and_equality_keeps_its_meaning(device):
    g, seen = ng.Graph(), []
    a = g.array(np.r_[np.ones(3000), np.nan, np.ones(99)])
    g.callback(lambda *values: seen.extend(values), a.max(), np.abs(a).min())
    g.instantiate(device).run()
    assert np.isnan(seen).tolist() == [True, True]
    assert (a == a, a != g.zeros(3)) == (True, True)


@pytest.mark.parametrize("size", [40, 30_000])
def test_a_sum_has_the_same_bits_by_every_route(device, size):
    g = ng.Graph()
    x, k = g.array(RANDOM.normal(size=size).astype(np.float32), name="x"), g.param("k", np.float32(1))
    total, made = g.zeros((), np.float32, name="total"), g.zeros((), int, name="made")
    for _ in g.loop(50, until=lambda: np.abs(x).max() < 0.1, count=made):
        x[...] = x * k
    total[...] = np.sin(x).sum()
    ks, results = np.float32([0.5, 0.7, 0.9]), []
    for k in ks:
        with g.instantiate(device, optimize=k < 0.8) as sim:
            sim.run(k=k)
            results.append((sim.read("total"), sim.read("made")))
    for strategy in ["batch", "update", *["resident"] * (size < 100)]:
        swept = ng.sweep(g, {"k": ks}, ["total", "made"], device=device, strategy=strategy)
        assert list(zip(swept.total.values, swept.made.values)) == results
    assert len({int(made) for _, made in results}) == 3


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        np.sort,
        np.median,
        bool,
        float,
        np.add.accumulate,
        lambda v: v.tolist(),
        lambda v: v @ v,
        lambda v: np.array_equal(v, v),
    ],
)
def test_any_other_use_is_refused(use):
    g = ng.Graph()
    with pytest.raises(TypeError):
        use(g.array(FIRST) + 1)


def test_a_value_cannot_be_changed_or_given_to_a_kernel_that_writes_it():
    with ng.Graph() as g:
        value = g.array(FIRST) + 1
        with pytest.raises(ng.GraphError, match="cannot be changed in place"):
            value += 1
        with pytest.raises((ng.GraphError, TypeError), match="[Vv]alue"):
            add[1, 4](value, 1.0)


def test_a_value_cannot_be_carried_to_the_next_pass():
    with pytest.raises(ng.GraphError, match="used outside the loop pass"), ng.Graph() as g:
        a = g.array(FIRST)
        old = a.copy_to_host()
        for _ in ng.loop(9):
            add[1, 4](a, (a - old).max())
            old = a.copy_to_host()


def test_values_from_before_and_after_a_destroy_stay_apart(device):
    g = ng.Graph()
    a, b, out = g.array(np.ones(3)), g.array(np.full(3, 10.0)), g.zeros(3)
    node = g.fill(out, 5.0)
    earlier = a.copy_to_host()
    node.destroy()
    out[...] = earlier + b
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read(out).tolist() == [11, 11, 11]


def test_elements_from_before_and_after_a_destroy_stay_apart(device):
    g = ng.Graph()
    numbers, rows = g.array(np.arange(2)), g.array(np.array([[1, 1], [2, 2]]))
    node = g.fill(rows, 5)
    i = numbers[0]
    node.destroy()
    rows[i] = rows[numbers[1]]
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read(rows).tolist() == [[2, 2], [2, 2]]


def test_a_deep_copy_keeps_numbers_and_values_as_they_were(device):
    with ng.Graph() as g:
        u, out, state = g.array([1.0, 2.0]), g.zeros(2), {"time": ng.variable(0.0)}
        for _ in ng.loop(3):
            old, before = copy.deepcopy((state, u.copy_to_host()))
            state["time"] += 1
            u += 10
            out[...] = before + old["time"]
    with g.instantiate(device, optimize=False) as sim:
        sim.run()
        assert sim.read(out).tolist() == [23, 24]


@pytest.mark.gpu
def test_a_deep_copy_of_a_bound_device_array_warns_that_it_shares_memory():
    bound = ng.Graph().bind(cuda.to_device(np.ones(2)))
    with pytest.warns(RuntimeWarning, match="shares its memory on the GPU"):
        assert copy.deepcopy(bound) is bound


@pytest.mark.parametrize("make", [ng.Graph.array, ng.Graph.bind])
def test_a_deep_copy_of_an_array_is_refused_once_a_node_writes_it(device, make):
    with ng.Graph() as g:
        fields = {"u": make(g, np.array([1.0, 2.0]))}
        first = copy.deepcopy(fields)
        fields["u"] += 10
        with pytest.raises(ng.GraphError, match="would be copied now"):
            copy.deepcopy(fields)
        fields["u"] *= first["u"]
    with g.instantiate(device, optimize=False) as sim:
        sim.run()
        assert sim.read(fields["u"]).tolist() == [11, 24]


@pytest.mark.parametrize("optimize", [False, True])
def test_a_value_is_kept_from_an_updated_node_that_meets_its_array_in_a_later_pass(device, optimize):
    with ng.Graph() as g:
        rows, total = g.array(np.arange(12.0).reshape(3, 4)), g.zeros((2, 4), name="total")
        u, out, other = rows[0], rows[1], g.zeros(8)
        for _ in g.loop(2):
            doubled, element = u * 2, u[0]
            node = add[1, 8](other, 100.0)
            total[0] += doubled
            total[1] += element
            out[...] = u + 1
            u, out = out, u
    with g.instantiate(device, optimize=optimize) as early:
        early[node].update(args=(rows.reshape(12)[4:], 100.0))
        node.update(args=(rows.reshape(12)[4:], 100.0))
        with g.instantiate(device, optimize=optimize) as late:
            for sim in (early, late):
                sim.run()
                assert sim.read("total").tolist() == [[2, 6, 10, 14], [1] * 4]
