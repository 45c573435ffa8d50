"""Tables as people keep them give the clean table's result, or a message that says what to do."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow
import pytest
import xarray

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
COLUMNS = {"alpha": [0.5, 0.25, 0.125], "steps": [10, 2**53 + 1, 30]}
TABLE = pd.DataFrame(COLUMNS)


def model(setting=0.0):
    g = ng.Graph()
    g.fill(g.zeros(1, name="a"), g.param("alpha", 1.0))
    g.fill(g.zeros(1, np.int64, name="n"), g.param("steps", 7))
    g.fill(g.zeros(2, name="s")[1:], setting)
    return g


def sweep(points, what=None, **options):
    return ng.sweep(what or model(), points, ["a", "n", "s"], device="cpu", **options)


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize(
    "make",
    [
        TABLE.to_xarray,
        lambda: pyarrow.table(COLUMNS),
        lambda: pyarrow.record_batch(COLUMNS),
        lambda: pyarrow.table(COLUMNS).to_reader(),
        lambda: pytest.importorskip("polars").DataFrame(COLUMNS),
    ],
    ids=["Dataset", "Arrow table", "Arrow batch", "Arrow stream", "polars"],
)
def test_other_libraries_tables(make):
    xarray.testing.assert_equal(sweep(make()), sweep(TABLE))
    assert sweep(make()).n.values.ravel().tolist() == COLUMNS["steps"]


def test_a_dataset_is_a_grid_if_its_variables_share_no_dimension():
    grid = xarray.Dataset({"alpha": ("i", [0.5, 0.25]), "steps": ("j", [1, 2, 3])})
    assert sweep(grid).status.shape == (2, 3)
    assert sweep(TABLE.to_xarray().assign(steps=4)).n.values.ravel().tolist() == [4, 4, 4]
    assert sweep({"alpha": pyarrow.chunked_array([[0.5], [2.0]])}).a.values.ravel().tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (read("case;alpha\nlow;1\nhigh;2", index_col=0), "no columns.*sep=';'"),
        (read("case\talpha\nlow\t1\nhigh\t2", index_col=0), r"no columns.*sep='\\t'"),
        (read(TABLE.to_csv(sep=";", index=False)), "'s'. If it stands for several columns.*sep=';'"),
        (read(TABLE.to_csv()), "'Unnamed: 0'.*index_col=0"),
        (read("alpha,\n1,\n"), "'Unnamed: 1'.*ends each line"),
        (read("alpha, steps\n1,2"), r"Strip the names"),
        (read("1,2", header=None), "Name the columns"),
        (read("alpha;steps\n0,5;2", sep=";"), "decimal=','"),
        (TABLE.assign(notes=[None, "redo", None]), r"unknown column.*set_index\('notes'\)"),
        (list(csv.DictReader(io.StringIO(TABLE.to_csv(index=False)))), "'0.5' is text. Convert it"),
        (np.ones((4, 2)), r"pd.DataFrame\(X, columns="),
        ({"steps": np.array([1, 2**63 + 5], np.uint64)}, r"entry 1 .*g.param\('steps', np.uint64\(0\)\)"),
        (pyarrow.table({"steps": [1, None]}), "column 'steps', row 1 is empty"),
        (xarray.Dataset(coords={"alpha": [1.0]}), "only coordinates"),
        (xarray.Dataset({"alpha": ("i", [1.0]), "steps": ("i", [1]), "s": ("j", [1.0])}), "neither a table"),
    ],
)
def test_what_to_do(points, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(points)


def test_a_seed_with_its_highest_bit_set_fits_an_unsigned_parameter():
    g, seeds = ng.Graph(), [3, 2**63 + 5]
    g.fill(g.zeros(1, np.uint64, name="u"), g.param("seed", np.uint64(0)))
    assert ng.sweep(g, {"seed": seeds}, "u", device="cpu").u.values.ravel().tolist() == seeds


def test_rows_with_no_columns_draw_a_warning():
    with pytest.warns(RuntimeWarning, match="3 rows and no columns"):
        assert sweep(TABLE[[]]).n.values.ravel().tolist() == [7, 7, 7]


def test_quantities():
    units = pytest.importorskip("pint").UnitRegistry()
    lengths = [1.0 * units.mm, 2.0 * units.km]
    for points in ({"alpha": lengths}, [{"alpha": x} for x in lengths], {"alpha": [1.0, lengths[1]]}):
        with pytest.raises(TypeError, match="different units"):
            sweep(points)
    for values in (np.array([1.0, 2.0]) * units.mm, xarray.DataArray(np.array([1.0, 2.0]) * units.mm)):
        with pytest.warns(RuntimeWarning, match="units of millimeter"):
            assert sweep({"alpha": values}).a.values.ravel().tolist() == [1, 2]
    result = sweep({"length": lengths}, lambda length: model(length.to("m").magnitude))
    assert result.s.values[:, 1].tolist() == [0.001, 2000]


def test_a_frame_is_one_value_of_an_argument_but_rows_of_first_contents():
    result = sweep({"table": TABLE}, lambda table: model(table["alpha"].sum()))
    assert result.s.values.tolist() == [[0, 0.875]]
    assert sweep({"s": pd.DataFrame([[1.0, 0], [2, 0], [3, 0]])}).s.values[:, 0].tolist() == [1, 2, 3]


def test_different_values_never_share_a_label():
    def one():
        return 1

    functions = [lambda: 1, lambda: 2, one, one]
    result = sweep({"f": functions}, lambda f: model(f()))
    assert result.f.values.tolist() == ["<lambda> #1", "<lambda> #2", "one", "one"]
    assert result.s.sel(f="<lambda> #2")[1] == 2
    for values in ([1, "1"], [2**53, 2**53 + 1, 0.5], [np.zeros(2000), np.eye(1, 2000, 1000)[0]]):
        assert len(set(sweep({"x": values}, lambda x: model()).x.values.tolist())) == len(values)


def test_the_levels_of_an_index_are_coordinates(tmp_path):
    pytest.importorskip("zarr")
    table = TABLE.assign(site=list("xxy"), run=[1, 2, 1], a=0).set_index(["site", "run", "a"])
    for store in (None, tmp_path / "store"):
        result = sweep(table, store=store)
        assert (result.site.values.tolist(), result.run.values.tolist()) == (list("xxy"), [1, 2, 1])
        assert result.a.values.ravel().tolist() == COLUMNS["alpha"]


def test_with_no_points_the_outputs_are_there_or_a_warning_says_why_not():
    assert sweep({"setting": [], "alpha": [1.0]}, model).s.shape == (0, 1, 2)
    with pytest.warns(RuntimeWarning, match="lacks 'a', 'n', 's'. Give values to 'x'"):
        sweep({"x": []}, lambda x: model())


@pytest.mark.parametrize(
    "points",
    [
        TABLE.set_index("alpha").to_xarray(),
        xarray.Dataset({"steps": ("i", [1, 2])}, {"alpha": ("i", [0.5, 0.25])}),
    ],
)
def test_a_coordinate_with_a_parameters_name_draws_a_warning(points):
    with pytest.warns(RuntimeWarning, match="coordinate 'alpha' only labels the rows"):
        sweep(points)
    assert sweep(points.to_dataframe().reset_index()[["alpha"]]).a.values.ravel()[1] == 0.25
