"""Reads the points of a sweep, in whatever form the user has them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from numgraph import _checks as check
from numgraph._errors import warn
from numgraph._python.authors import package_of
from numgraph._trace.foreign import as_array, host_copy

if TYPE_CHECKING:
    import pandas
    import xarray


class ArrowTable(Protocol):
    def __arrow_c_stream__(self) -> object: ...


#: What `read_points` takes. An axis that is an argument of a model function may hold anything.
PointsLike: TypeAlias = (
    "Mapping[str, Any] | Sequence[Mapping[str, Any]] | np.ndarray | pandas.DataFrame | xarray.Dataset"
    " | ArrowTable"
)

MAX_POINTS = 10**9
_FORMS = "a dict of sequences, a DataFrame, a structured array or a list of dicts"
_SEPARATORS = {";": "';'", "\t": "'\\t'", ",": "','", "|": "'|'", " ": "r'\\s+'"}

#: The values of each axis, and the labels of a table's rows or else `None`.
Axes = tuple[dict[str, Any], Any]


def _has_unit(value: Any) -> bool:
    """Whether it is a quantity of pint, astropy or unyt. An xarray's `units` are only a remark."""
    return (
        package_of(value) != "xarray"
        and (hasattr(type(value), "unit") or hasattr(value, "units"))
        and (hasattr(value, "to") or hasattr(value, "rescale"))
    )


def _is_table(value: Any) -> bool:
    """Whether it has columns. To iterate over one would give their names, or bare rows."""
    return hasattr(value, "columns") or hasattr(value, "column_names") or hasattr(value, "data_vars")


class _OneTable(list[Any]):
    """A table that was given as the values of an axis."""


def as_numbers(name: str, values: Any) -> Any:
    """Return the values of an axis over a parameter or an array, which take no tables and no units."""
    if isinstance(values, _OneTable):
        return np.asarray(values[0])
    if isinstance(values, np.ndarray) and values.dtype.kind != "O":
        return values
    quantities = [value for value in values if type(value) not in (int, float) and _has_unit(value)]
    if not quantities:
        return values
    units = dict.fromkeys(str(getattr(value, "units", None) or value.unit) for value in quantities)
    advice = "Convert them to the unit that the model uses, and pass the bare numbers."
    if len(units) > 1 or len(quantities) < len(values):
        raise TypeError(f"the values of {name!r} have different units, such as {quantities[-1]}. {advice}")
    warn(f"the values of {name!r} have units of {next(iter(units))}, which a kernel does not know. {advice}")
    return [value.magnitude if hasattr(value, "magnitude") else np.asarray(value)[()] for value in values]


def _entries(value: Any, name: str) -> Any:
    """Read one entry of a dict of points as a sequence. A single value is a sequence of one."""
    if _is_table(value):
        return _OneTable([value])
    if isinstance(value, set | frozenset | Mapping):
        raise TypeError(f"axis {name!r} must be a sequence, whose order is known, not {check.shown(value)}")
    endless = isinstance(value, itertools.count | itertools.cycle)
    if endless or (isinstance(value, range) and value[MAX_POINTS:]):
        raise ValueError(f"axis {name!r} has too many values; a sweep has at most {MAX_POINTS:,} points")
    if isinstance(value, range):
        # It becomes an array once the sweep is known to be small enough.
        return value
    if package_of(value) == "xarray" and _has_unit(value.data):
        value = value.data
    if type(value) is not np.ndarray and _has_unit(value):
        # Each value keeps its unit, for a model function to use or a parameter to refuse.
        return list(value) if np.ndim(value) else [value]
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.atleast_1d(value).tolist()
    if isinstance(value, np.ndarray):
        native = None if value.dtype.isnative else value.dtype.newbyteorder("=")
        return np.atleast_1d(np.asarray(value, native))
    if hasattr(value, "to_pylist"):
        return value.to_pylist() if value.null_count else value.to_numpy(zero_copy_only=False)
    if hasattr(value, "to_numpy") or as_array(value) is not None:
        value = _column(value) if hasattr(value, "to_numpy") else host_copy(value, f"axis {name!r}")
        return value if isinstance(value, list) or value.ndim else value.reshape(1)
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str | bytes) else [value]


def _column(series: Any) -> Any:
    # pint's own kind of column would drop its unit on the way to NumPy.
    return list(series) if hasattr(getattr(series, "dtype", None), "units") else series.to_numpy()


def _separator_in(name: str) -> str:
    found = next((text for mark, text in _SEPARATORS.items() if mark in name.strip()), None)
    return f" If it stands for several columns, read the file with sep={found}." if found else ""


def _refuse_twins(names: list[Any]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"column {name!r} appears twice")


def _read_frame(frame: Any) -> Axes:
    names = list(frame.columns)
    _refuse_twins(names)
    if not names and len(frame):
        index = " ".join(str(name) for name in frame.index.names if name is not None)
        problem = f"the table has {len(frame)} rows and no columns, so every point is the same."
        if frame.index.nlevels == 1 and (hint := _separator_in(index)):
            raise ValueError(f"{problem} Its index is named {index!r}.{hint}")
        warn(f"{problem} To sweep what is in its index, pass points.reset_index().")
    if names and not any(isinstance(name, str) for name in names):
        raise TypeError(
            f"a column's name must be a string, not {check.shown(names[0])}. Name the columns after the "
            "parameters, or read the file with its header."
        )
    return {check.text(name, "a column's name"): _column(frame[name]) for name in names}, frame.index


def _read_arrow(given: Any) -> Axes:
    """Read any table that offers Arrow's stream interface, as those of polars and DuckDB do."""
    import pyarrow

    # With an empty cell, a column of integers would otherwise be rounded to floats.
    return _read_frame(pyarrow.table(given).to_pandas(integer_object_nulls=True))


def _read_dataset(dataset: Any) -> Axes:
    """A Dataset's variables along one dimension are the columns of a table. With none, it is a grid."""
    dims = [variable.dims for variable in dataset.values()]
    if not dims and dataset.coords:
        raise ValueError("the Dataset has only coordinates. To sweep those, pass dict(points.coords).")
    firsts = {own[0] for own in dims if own}
    if len(firsts) == len(list(filter(None, dims))):
        return {check.text(name, "an axis's name"): _entries(v, name) for name, v in dataset.items()}, None
    if len(firsts) > 1:
        raise ValueError(
            f"the Dataset's variables share some of the dimensions {check.listed(sorted(map(str, firsts)))}, "
            "so it is neither a table nor a grid. Pass points.to_dataframe() for a point at each position."
        )
    (dim,) = firsts
    index = dataset.get_index(dim)
    columns = {name: v if v.dims else v.expand_dims({dim: len(index)}) for name, v in dataset.items()}
    return {check.text(name, "a column's name"): _entries(v, name) for name, v in columns.items()}, index


def read_points(given: Any) -> Axes:
    if hasattr(given, "data_vars"):
        return _read_dataset(given)
    if isinstance(given, Mapping):
        return {check.text(name, "an axis's name"): _entries(v, name) for name, v in given.items()}, None
    if hasattr(given, "columns") and hasattr(given, "iloc"):
        return _read_frame(given)
    if hasattr(given, "__arrow_c_stream__") and (_is_table(given) or not hasattr(given, "dtype")):
        return _read_arrow(given)
    if isinstance(given, np.ndarray) and given.dtype.names and given.ndim <= 1:
        rows = np.atleast_1d(given)
        return {name: _entries(rows[name], name) for name in given.dtype.names}, range(given.size)
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        names = dict.fromkeys(check.text(name, "an axis's name") for row in given for name in row)
        return {name: [row.get(name) for row in given] for name in names}, range(len(given))
    matrix = isinstance(given, np.ndarray | list | tuple)
    hint = ". A bare matrix does not say which column is which; pass pd.DataFrame(X, columns=[...])" * matrix
    raise TypeError(f"points must be {_FORMS}, not {check.shown(given)}{hint}")


def label_names(given: Any, index: Any) -> dict[Any, tuple[str, str]]:
    """Return the names that are no axes, each with what it is and with the call that makes it one."""
    if hasattr(given, "data_vars"):
        return dict.fromkeys(given.coords, ("coordinate", "points.to_dataframe().reset_index()"))
    return dict.fromkeys(getattr(index, "names", ()), ("index", "points.reset_index()"))


def unknown_axis(name: str, values: Any, known: Collection[str], in_table: bool) -> str:
    """Word the error for an axis that names nothing in the model."""
    kind = "parameter, array or argument of the model"
    if not in_table:
        return check.unknown(kind, name, known)
    if name.strip("\ufeff \t") in known:
        return f"{check.unknown(kind, name, known)} Strip the names: points.rename(columns=str.strip)."
    head = "the table has an unknown column:"
    plain = f"{head} there is no {kind} named {name!r}; there are: {check.listed(known)}."
    if re.fullmatch(r"Unnamed: \d+", name):
        if all(value != value for value in values):
            return f"{plain} It is empty, as after a separator that ends each line: use dropna(axis=1)."
        return f"{plain} It looks like an index that to_csv wrote: read the file with index_col=0."
    if any(part in known for part in re.split(r"[;\t,| ]+", name)) and _separator_in(name):
        return plain + _separator_in(name)
    return (
        f"{head} {check.unknown(kind, name, known)} If it holds labels or notes, keep it with "
        f"points.set_index({name!r}), or leave it out with points.drop(columns={name!r})."
    )
