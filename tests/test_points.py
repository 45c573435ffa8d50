"""Points in every form that users have them, and the mistakes that are refused before any work."""

import io

import numpy as np
import pandas as pd
import pytest
from sweep_models import FIRST, shifted, shifting

import numgraph as ng
from numgraph._sweep.solver import Solver

ROWS = [(2.0, 3), (0.5, 1), (2.0, 3), (1.0, 0)]
FRAME = pd.DataFrame(ROWS, columns=["gain", "steps"])


@pytest.fixture(scope="module")
def run():
    with ng.Sweep(shifting(), ["u"], device="cpu") as opened:
        yield opened


@pytest.mark.parametrize(
    "steps",
    [
        [3, 1],
        (3, 1),
        range(3, 0, -2),
        np.array([3, 1], np.uint8),
        np.array([3.0, 1.0]),
        pd.Series([3, 1], [7, 5]),
    ],
    ids=lambda steps: type(steps).__name__,
)
@pytest.mark.parametrize("gain", [2, np.float32(2), np.array(2.0)], ids=repr)
def test_sequences_and_single_values(run, steps, gain):
    result = run({"steps": steps, "gain": gain})
    assert result.u.dims == ("steps", "gain", "u_dim_0")
    np.testing.assert_array_equal(result.steps, [3, 1])
    np.testing.assert_array_equal(result.u, [[shifted(2.0, steps=n)] for n in (3, 1)])


TABLES = {
    "frame": FRAME,
    "floats": FRAME.astype(float),
    "objects": FRAME.astype(object),
    "nullable": FRAME.convert_dtypes(),
    "categories": FRAME.astype("category"),
    "structured": np.array(ROWS, [("gain", "f4"), ("steps", ">i2")]),
    "dicts": [{"gain": gain, "steps": steps} for gain, steps in ROWS],
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_keeps_its_row_order_and_its_repeats(run, form):
    result = run(TABLES[form])
    assert result.u.dims == ("point", "u_dim_0")
    np.testing.assert_array_equal(result.steps, [3, 1, 3, 0])
    np.testing.assert_array_equal(result.u, [shifted(gain, steps=n) for gain, n in ROWS])


@pytest.mark.parametrize(
    ("index", "labels"),
    [
        ([9, 2, 2, 5], [9, 2, 2, 5]),
        (list("dcba"), list("dcba")),
        (pd.MultiIndex.from_product([["a", "b"], [1, 2]]), ["('a', 1)", "('a', 2)", "('b', 1)", "('b', 2)"]),
    ],
)
def test_a_frame_with_any_index(run, index, labels):
    result = run(FRAME.set_axis(index))
    assert result.point.values.tolist() == labels
    np.testing.assert_array_equal(result.u, [shifted(gain, steps=n) for gain, n in ROWS])


@pytest.mark.parametrize(
    ("points", "shape"), [({"gain": [], "steps": [1, 2]}, (0, 2, 16)), (FRAME[:0], (0, 16)), ([], (0, 16))]
)
def test_no_points(run, points, shape):
    assert run(points).u.shape == shape


def test_no_axes_are_one_point(run):
    np.testing.assert_array_equal(run({}).u, shifted())


def test_first_contents_in_a_table_and_alone(run):
    result = run([{"u": FIRST[::-1], "gain": 2.0}, {"u": list(FIRST), "gain": 1.0}])
    np.testing.assert_array_equal(result.u, [shifted(2.0, first=FIRST[::-1]), shifted(1.0)])
    np.testing.assert_array_equal(run({"u": -FIRST}).u, [shifted(first=-FIRST)])


def test_large_integers_are_exact(device):
    g = ng.Graph()
    g.fill(g.zeros(1, np.int64, name="out"), g.param("n", 0))
    numbers = [2**62 + 1, 3.0, -(2**63)]
    assert ng.sweep(g, {"n": numbers}, "out", device=device).out.values[:, 0].tolist() == numbers


def csv(text):
    return pd.read_csv(io.StringIO(text))


@pytest.mark.parametrize(
    ("points", "error", "message"),
    [
        ({"gian": [1.0]}, ValueError, "'gian'.*Did you mean 'gain'"),
        (csv("gain,steps\n1,2\n,3"), ValueError, "column 'gain', row 1 is empty"),
        (csv("gain,steps\n1,2\n1,").convert_dtypes(), ValueError, "column 'steps', row 1 is empty"),
        (
            csv("gain,steps\n1,2\n1,2.5").set_axis(["a", "b"]),
            ValueError,
            r"'steps', row 1 \(labelled b\) is 2.5",
        ),
        (csv("gain\n1\n2\nhigh"), TypeError, "column 'gain', row 2.*'high'"),
        ([{"gain": 1, "steps": 2}, {"gain": 2}], ValueError, "column 'steps', row 1 is empty"),
        ({"gain": [1.0, None]}, ValueError, "axis 'gain', entry 1 is empty"),
        ({"gain": np.ma.array([1.0, 2.0], mask=[0, 1])}, ValueError, "entry 1 is empty"),
        ({"steps": [1, 2**63]}, ValueError, "entry 1.*int64 cannot hold"),
        ({"gain": [1j]}, TypeError, "entry 0 must fit float64"),
        ({"gain": [[1.0, 2.0]]}, ValueError, "entry 0 must be one number"),
        ({"gain": {1.0, 2.0}}, TypeError, "whose order is known"),
        ({"u": [FIRST, FIRST[:3]]}, ValueError, r"entry 1 has shape \(3,\)"),
        ({"gain": range(10**5), "offset": range(10**5)}, ValueError, "at most"),
        ({"status": [1]}, ValueError, "'status'"),
        (pd.DataFrame([[1, 2]], columns=["gain", "gain"]), ValueError, "'gain' appears twice"),
        (np.ones((3, 2)), TypeError, "points must be"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, points, error, message, monkeypatch):
    monkeypatch.setattr(Solver, "solve", None)
    with pytest.raises(error, match=message):
        run(points)


def test_an_index_that_is_named_like_a_parameter_draws_a_warning(run):
    with pytest.warns(RuntimeWarning, match="index 'gain' only labels.*reset_index"):
        result = run(FRAME.set_index("gain"))
    np.testing.assert_array_equal(result.u, [shifted(steps=n) for _, n in ROWS])


@pytest.mark.parametrize("name", ["u_dim_0", "u_initial"])
def test_an_axis_that_would_share_its_dimension_is_refused(name):
    g = shifting()
    g.param(name, 0)
    with pytest.raises(ValueError, match=f"two dimensions named '{name}'"):
        ng.sweep(g, {name: range(16), "u": [FIRST]}, "u", device="cpu")


@pytest.mark.parametrize("points", [{"gain": [0.5, 2.0], "steps": [3]}, FRAME])
def test_the_dataset_is_what_xarrays_public_constructor_makes(run, points, monkeypatch):
    import xarray

    quick = run(points)
    monkeypatch.setattr("numgraph._sweep.result._assembled", None)
    public = run(points)
    xarray.testing.assert_identical(quick.assign_attrs(public.attrs), public)
    assert quick.xindexes.keys() == public.xindexes.keys()


def test_a_parameter_that_no_node_uses_draws_a_warning():
    g = ng.Graph()
    g.param("idle", 0.0)
    g.random_states(1, g.param("seed", 0), name="states")
    with pytest.warns(RuntimeWarning) as caught:
        ng.sweep(g, {"idle": [1, 2], "seed": [1, 2]}, "states", device="cpu")
    assert [str(warning.message).split(",")[0] for warning in caught] == ["no node uses the parameter 'idle'"]


def test_every_sweep_warns_of_an_idle_parameter_until_a_node_uses_it(recwarn):
    g = ng.Graph()
    x, out = g.param("x", 0.0), g.zeros(1, name="out")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="no node uses the parameter 'x'"):
            ng.sweep(g, {"x": [1, 2]}, "out", device="cpu")
    g.fill(out, x)
    assert ng.sweep(g, {"x": [1, 2]}, "out", device="cpu").out.values.tolist() == [[1], [2]]
    assert not recwarn


def test_an_optimisers_step_that_rounds_away_draws_a_warning():
    g = ng.Graph()
    g.fill(g.zeros(1, np.float32, name="out"), g.param("x", np.float32(0)))
    with ng.Sweep(g, "out", device="cpu") as run, pytest.warns(RuntimeWarning, match="no slope") as caught:
        for x in (0.5, 0.5, 0.5 + 1e-8, 0.6):
            assert run({"x": x}).out == np.float32(x)
    assert len(caught) == 1


def test_values_that_round_together_draw_a_warning():
    g = ng.Graph()
    g.fill(g.zeros(1, np.float32, name="out"), g.param("x", np.float32(0)))
    values = [1.0, 1 + 1e-12, 0.1]
    with pytest.warns(RuntimeWarning, match="'x' round to the same float32"):
        result = ng.sweep(g, {"x": values}, "out", device="cpu")
    assert result.x.values.tolist() == values
    np.testing.assert_array_equal(result.out[:, 0], np.float32(values))


@pytest.mark.parametrize("field", [("c16",), ("f8", 2000)], ids=str)
def test_records_that_print_alike_each_get_their_own_graph(field):
    records, built = np.ones(3, [("x", *field)]), []
    numbers = records["x"].reshape(3, -1)
    numbers[1, numbers.shape[1] // 2] += 1e-10

    def model(record):
        g = ng.Graph()
        built.append(g.array(np.ravel(record["x"]), name="out"))
        return g

    np.testing.assert_array_equal(ng.sweep(model, {"record": records}, "out", device="cpu").out, numbers)
    assert len(built) == 2


def test_a_carried_number_is_swept_through_a_parameter_and_not_by_its_name():
    with ng.Graph() as g:
        time = ng.variable(g.param("start", 0.0), name="time")
        time += 10
        g.zeros(1, name="end")[0] = time
    with pytest.raises(ValueError, match="sets 'time' anew in every run"):
        ng.sweep(g, {"time": [1.0, 2.0]}, "end", device="cpu")
    assert ng.sweep(g, {"start": [1.0, 2.0]}, "time", device="cpu").time.values.tolist() == [11, 12]


@pytest.mark.parametrize(
    "view", [np.broadcast_to(np.ones(2), (2, 2)), np.lib.stride_tricks.sliding_window_view(np.ones(3), 2)]
)
def test_an_axis_cannot_fill_elements_that_share_their_memory(view):
    g, contents = ng.Graph(), [[[1.0, 2.0], [3.0, 4.0]]]
    g.bind(view, name="shared"), g.bind(np.ones((4, 4))[::2, ::-2], name="apart")
    with pytest.raises(ValueError, match="elements of 'shared' share their memory"):
        ng.sweep(g, {"shared": contents}, "shared", device="cpu")
    assert ng.sweep(g, {"apart": contents}, "apart", device="cpu").apart.values.tolist() == contents
    assert (ng.sweep(g, {"shared": [5 * view]}, "shared", device="cpu").shared == 5).all()


def test_a_masked_number_is_an_axis_of_one_value_or_an_empty_cell():
    g = ng.Graph()
    g.fill(g.zeros(1, np.int64, name="u"), g.param("n", 1))
    assert ng.sweep(g, {"n": np.ma.array(3)}, "u", device="cpu").u.item() == 3
    for values in (np.ma.array(3, mask=True), [np.ma.array(3, mask=True)]):
        with pytest.raises(ValueError, match="entry 0 is empty"):
            ng.sweep(g, {"n": values}, "u", device="cpu")
