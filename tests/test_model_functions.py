"""A function that builds a graph for each value of its arguments."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import xoroshiro128p_uniform_float32
from sweep_models import FIRST, SIZE, shift, shifted, shifting

import numgraph as ng
from numgraph._devices import open_device
from numgraph._sweep import solver

each_strategy = pytest.mark.parametrize("strategy", ["update", "batch"])


def scaled(scale, steps=3):
    """The arguments reach first contents, a kernel's argument, a fill, a default and a loop's bound."""
    with ng.Graph() as g:
        u, out = g.array(scale * FIRST, name="u"), g.zeros(SIZE, np.float64)
        gain = g.param("gain", 2.0**steps)
        u[0] = -scale
        for t in g.loop(steps):
            shift[1, SIZE](u, out, gain, float(scale))
            u, out = out, u
    return g


def expected(scale, steps=3, gain=None):
    return shifted(gain or 2.0**steps, scale, steps, np.r_[-scale, scale * FIRST[1:]])


@each_strategy
def test_graphs_that_differ_in_values_share_one_compile(device, strategy):
    scales, counts = [0, 1.5, -2.0], [4, 1, 3, 0]
    result = ng.sweep(scaled, {"scale": scales, "steps": counts}, "u", device=device, strategy=strategy)
    np.testing.assert_array_equal(result.u, [[expected(a, n) for n in counts] for a in scales])
    assert (result.attrs["compiles"], result.attrs["strategy"]) == (1, strategy)


@each_strategy
def test_arguments_beside_parameters_and_each_graph_built_once(device, strategy):
    built = []

    def model(scale):
        built.append(scale)
        return scaled(scale)

    rows = [(1.0, 2.0), (3.0, 0.5), (1.0, 4.0), (2.0, 2.0), (3.0, 1.0)]
    result = ng.sweep(
        model, [{"scale": a, "gain": b} for a, b in rows], "u", device=device, strategy=strategy
    )
    np.testing.assert_array_equal(result.u, [expected(a, gain=b) for a, b in rows])
    assert built == [1.0, 3.0, 2.0]


def test_a_closure_is_compiled_for_each_value(device):
    def model(power):
        @cuda.jit
        def lift(out, x):
            out[0] = x * power

        with ng.Graph() as g:
            lift[1, 1](g.zeros(1, np.int64, name="out"), g.param("x", 0))
        return g

    result = ng.sweep(model, {"x": [1, 2, 3], "power": [5, 7, 5]}, "out", device=device)
    np.testing.assert_array_equal(result.out[..., 0], np.outer([1, 2, 3], [5, 7, 5]))
    assert result.attrs["compiles"] == 2


def test_any_object_can_be_an_argument(device):
    result = ng.sweep(
        lambda shape: shifting(first=shape(FIRST)), {"shape": [np.flip, np.square]}, "u", device=device
    )
    np.testing.assert_array_equal(result.u.sel(shape="square"), shifted(first=FIRST**2))
    np.testing.assert_array_equal(result.u.sel(shape="flip"), shifted(first=FIRST[::-1]))


def test_an_axis_over_first_contents_overrides_the_functions(device):
    result = ng.sweep(scaled, {"scale": [1.0, 2.0], "u": [FIRST, -FIRST]}, "u", device=device)
    firsts = [[shifted(8.0, a, 3, np.r_[-a, u[1:]]) for u in (FIRST, -FIRST)] for a in (1.0, 2.0)]
    np.testing.assert_array_equal(result.u, firsts)


@cuda.jit
def draw(states, out):
    out[cuda.threadIdx.x] = xoroshiro128p_uniform_float32(states, cuda.threadIdx.x)


def test_seeds_indices_and_branches(device):
    def model(n):
        with ng.Graph() as g:
            out = g.zeros(4, np.float64, name="out")
            draw[1, 4](g.random_states(4, n), out)
            with g.when(out[1] > 0.3 * n):
                out[n] = out[0] ** 2 + n
        return g

    result = ng.sweep(model, {"n": range(4)}, "out", device=device)
    for n in range(4):
        with model(n).instantiate(device) as sim:
            sim.run()
            np.testing.assert_array_equal(result.out[n], sim.read("out"))


def test_each_graph_keeps_its_own_callback(device):
    logs = {1.0: [], 2.0: []}

    def model(x):
        g, log = ng.Graph(), logs[x]
        g.callback(lambda a: log.append(a[0]), g.array([x], name="u"))
        return g

    ng.sweep(model, {"x": list(logs)}, "u", device=device)
    assert logs == {1.0: [1.0], 2.0: [2.0]}


def test_more_graphs_than_are_held_at_once(device, monkeypatch):
    monkeypatch.setattr(solver, "_MOST_MEMBERS", 2)
    monkeypatch.setattr(solver, "MOST_POINTS_AT_ONCE", 5)
    result = ng.sweep(scaled, {"gain": [1.0, 2.0], "scale": np.arange(7.0)}, "u", device=device)
    np.testing.assert_array_equal(result.u, [[expected(a, gain=b) for a in range(7)] for b in (1.0, 2.0)])


def test_an_open_sweep_learns_what_varies(device, monkeypatch):
    with ng.Sweep(scaled, "u", device=device) as run:
        for scale in (1.0, 2.0):
            run({"scale": scale})
        for name in ("allocate", "staging", "build"):
            monkeypatch.setattr(type(open_device(device)), name, None)
        for scale in (3.0, 1.0):
            np.testing.assert_array_equal(run({"scale": scale}).u[0], expected(scale))


def test_outputs_of_different_shapes_need_post(device):
    def model(size):
        g = ng.Graph()
        g.fill(g.zeros(size, np.float64, name="u"), 2.0)
        return g

    with pytest.raises(ValueError, match=r"shape \(2,\) at the first point.*\(3,\) with size=3.*post="):
        ng.sweep(model, {"size": [2, 3]}, "u", device=device)
    result = ng.sweep(
        model, {"size": np.array([2, 3])}, "u", device=device, post=lambda p: {"sum": p["u"].sum()}
    )
    np.testing.assert_array_equal(result["sum"], [4, 6])


def test_a_function_with_no_swept_argument_and_one_with_no_points():
    np.testing.assert_array_equal(ng.sweep(shifting, {"gain": [2.0]}, "u", device="cpu").u, [shifted(2.0)])
    assert ng.sweep(scaled, {"scale": []}, "u", device="cpu").status.shape == (0,)
    assert ng.sweep(scaled, [], "u", device="cpu").status.shape == (0,)


@pytest.mark.parametrize(
    ("model", "points", "error", "message"),
    [
        (scaled, {"scael": [1.0]}, TypeError, "needs an axis.*'scale'"),
        (scaled, {"scale": [1.0], "stesp": [1]}, ValueError, "Did you mean 'steps'"),
        (lambda x: None, {"x": [1]}, TypeError, "must return an ng.Graph"),
        (
            lambda x: scaled(1.0) if x else shifting(),
            {"x": [0, 1], "offset": 1},
            ValueError,
            "missing with x=1",
        ),
    ],
)
def test_mistakes(model, points, error, message):
    with pytest.raises(error, match=message):
        ng.sweep(model, points, "u", device="cpu")
