"""Reads the points of a sweep, in whatever form the user has them."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._errors import warn
from numgraph._graph.arrays import Array
from numgraph._graph.expr import Param
from numgraph._graph.foreign import as_array, host_copy
from numgraph._graph.make import converted
from numgraph._sweep.model import Model

MAX_POINTS = 10**9
_FORMS = "a dict of sequences, a DataFrame, a structured array or a list of dicts"


def _entries(value: Any, name: str) -> Any:
    """Read one entry of a dict of points as a sequence. A single value is a sequence of one."""
    if isinstance(value, set | frozenset | Mapping):
        raise TypeError(f"axis {name!r} must be a sequence, whose order is known, not {check.shown(value)}")
    if isinstance(value, range) and len(value) > MAX_POINTS:
        raise ValueError(
            f"axis {name!r} has {len(value):,} values; a sweep has at most {MAX_POINTS:,} points"
        )
    if isinstance(value, range):
        return np.arange(value.start, value.stop, value.step)
    if isinstance(value, np.ma.MaskedArray):
        return value.tolist()
    if isinstance(value, np.ndarray):
        return np.atleast_1d(
            np.asarray(value, value.dtype.newbyteorder("=") if not value.dtype.isnative else None)
        )
    if hasattr(value, "to_numpy") or as_array(value) is not None:
        value = value.to_numpy() if hasattr(value, "to_numpy") else host_copy(value, f"axis {name!r}")
        return value if value.ndim else value.reshape(1)
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str | bytes) else [value]


def _is_empty(value: Any) -> bool:
    missing = value is None or type(value).__name__ in ("NAType", "NaTType") or value is np.ma.masked
    return missing or (isinstance(value, float | np.floating) and math.isnan(value))


def _labels(values: Any) -> np.ndarray:
    """Return the coordinate of an axis over a function's argument, which can take any object."""
    if all(isinstance(value, int | float | complex | np.number | np.bool_) for value in values):
        numbers = np.array(list(values))
        if not numbers.dtype.hasobject:
            return numbers
    # An address would differ in the process that resumes a store.
    return np.array([re.sub(r" at 0x\w+", "", getattr(v, "__name__", None) or str(v)) for v in values], str)


class Points:
    """The values of each axis, and which of them each point takes. Points are numbered in C order."""

    def __init__(self, given: Any) -> None:
        #: Row labels of a table; `None` for a grid, which has every combination.
        self.labels: Any = None
        if isinstance(given, Mapping):
            self.axes = {check.text(name, "an axis's name"): _entries(v, name) for name, v in given.items()}
        elif hasattr(given, "columns") and hasattr(given, "iloc"):
            if not given.columns.is_unique:
                raise ValueError(f"column {given.columns[given.columns.duplicated()][0]!r} appears twice")
            self.axes = {
                check.text(name, "a column's name"): given[name].to_numpy() for name in given.columns
            }
            self.labels = given.index
        elif isinstance(given, np.ndarray) and given.dtype.names and given.ndim <= 1:
            self.axes = {name: _entries(np.atleast_1d(given)[name], name) for name in given.dtype.names}
            self.labels = range(given.size)
        elif isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
            names = dict.fromkeys(check.text(name, "an axis's name") for row in given for name in row)
            self.axes = {name: [row.get(name) for row in given] for name in names}
            self.labels = range(len(given))
        else:
            raise TypeError(f"points must be {_FORMS}, not {check.shown(given)}")
        #: The values as the device takes them, and as the result shows them. `resolve` fills these in.
        self.values: dict[str, Any] = {}
        self.shown: dict[str, np.ndarray] = {}
        self.arrays: list[str] = []
        #: Of a part: its first point, and the positions that `positions` returns.
        self._part: tuple[int, dict[str, np.ndarray]] | None = None
        if self.size > MAX_POINTS:
            raise ValueError(f"these axes make {self.size:,} points; a sweep has at most {MAX_POINTS:,}")
        if "status" in self.axes or ("point" in self.axes and self.labels is not None):
            raise ValueError(
                "an axis cannot be named 'status', nor a column 'point': the dataset needs these names"
            )
        for name, values in self.axes.items():
            self._refuse_empty_cells(name, values)

    def _cell(self, name: str, position: int) -> str:
        if self.labels is None:
            return f"axis {name!r}, entry {position}"
        label = self.labels[position]
        return f"column {name!r}, row {position}" + (
            f" (labelled {label})" if str(label) != str(position) else ""
        )

    def _refuse_empty_cells(self, name: str, values: Any) -> None:
        empty: Any
        if isinstance(values, np.ndarray) and values.dtype.kind != "O":
            empty = np.flatnonzero(values != values) if values.ndim == 1 and self.labels is not None else []
        else:
            empty = [n for n, value in enumerate(values) if self.labels is not None and _is_empty(value)]
        if len(empty):
            raise ValueError(f"{self._cell(name, empty[0])} is empty")

    def resolve(self, model: Model | None, arguments: Collection[str]) -> None:
        """Check every axis against the model, and convert its values. No points may mean no model."""
        for name, values in self.axes.items():
            if name in arguments or model is None:
                self.values[name], self.shown[name] = values, _labels(values)
            elif name in model.params:
                self._resolve_parameter(model.params[name], values)
            elif name in model.named:
                self.values[name] = self._first_contents(name, model.named[name], values)
                self.arrays.append(name)
            else:
                known = [*arguments, *model.params, *model.named]
                raise ValueError(check.unknown("parameter, array or argument of the model", name, known))
        self.refuse_twin_dims(self.dims)
        for name in getattr(self.labels, "names", ()):
            if name not in self.axes and name in (*arguments, *(model.params if model else ())):
                message = (
                    f"the index {name!r} only labels the rows, so {name!r} is not swept. "
                    "To sweep it, pass points.reset_index(); otherwise rename the index."
                )
                warn(message)

    @staticmethod
    def refuse_twin_dims(dims: tuple[str, ...]) -> None:
        for dim in dims:
            if dims.count(dim) > 1:
                raise ValueError(f"the result would have two dimensions named {dim!r}; rename that axis")

    def _resolve_parameter(self, param: Param, values: Any) -> None:
        name = param.name
        try:
            plain = values.tolist() if isinstance(values, np.ndarray) and values.dtype.kind == "O" else values
            given = np.asarray(plain) if len(values) else np.empty(0, param.dtype)
            exact = converted(given, param.dtype, name)
            # NumPy reads a list as floats if it mixes small integers with huge ones, or with floats.
            rounded = given is not plain and param.dtype.kind in "iu" and given.dtype.kind == "f"
            if given.ndim != 1 or rounded or (given != given).any():
                raise ValueError(name)
        except (TypeError, ValueError, OverflowError):
            self._refuse_words(name, values)
            given = exact = np.array(
                [self._one(param, value, n) for n, value in enumerate(values)], param.dtype
            )
        self.values[name], self.shown[name] = (
            exact.copy(),
            (exact if param.dtype.kind in "biu" else given).copy(),
        )
        if given.dtype != exact.dtype and (lost := len(np.unique(given)) - len(np.unique(exact))):
            message = (
                f"{lost} distinct values of {name!r} round to the same {param.dtype} as another one does"
            )
            warn(message)

    def warn_if_rounded_to(self, earlier: Points) -> None:
        """Warn of a step so small that it changes nothing, as an optimiser takes to find a slope."""
        for name in self.shown.keys() & earlier.shown.keys():
            given, exact = self.shown[name], self.values[name]
            rounded = (
                isinstance(exact, np.ndarray) and exact.dtype.kind in "fc" and exact.dtype != given.dtype
            )
            same = rounded and np.array_equal(exact, earlier.values[name])
            if same and not np.array_equal(given, earlier.shown[name]):
                message = (
                    f"{name!r} differs from the call before, but rounds to the same {exact.dtype}. "
                    "An optimiser will see no slope: give it wider steps."
                )
                warn(message)

    def _refuse_words(self, name: str, values: Any) -> None:
        """One word makes a reader take a whole column as text. Name that cell, not the first."""
        for position, value in enumerate(values):
            if isinstance(value, str):
                try:
                    float(value)
                except ValueError:
                    cell = self._cell(name, position)
                    raise TypeError(f"{cell} must be a number, not the text {str(value)!r}") from None

    def _one(self, param: Param, value: Any, position: int) -> Any:
        cell = self._cell(param.name, position)
        if _is_empty(value):
            raise ValueError(f"{cell} is empty")
        result = converted(value, param.dtype, cell)
        if result.ndim:
            raise ValueError(f"{cell} must be one number, not {check.shown(value)}")
        return result[()]

    def _first_contents(self, name: str, array: Array, values: Any) -> np.ndarray:
        if (
            self.labels is None
            and array.ndim
            and len(values) == len(array)
            and np.ndim(values[0]) == array.ndim - 1
        ):
            values = [values]
        rows = np.empty((len(values), *array.shape), array.dtype)
        for n, value in enumerate(values):
            cell = self._cell(name, n)
            contents = converted(host_copy(value, cell), array.dtype, cell)
            if contents.shape != array.shape:
                raise ValueError(f"{cell} has shape {contents.shape}, but array {name!r} has {array.shape}")
            rows[n] = contents
        return rows

    def _dim(self, name: str) -> str:
        return f"{name}_initial" if name in self.arrays else name

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(map(self._dim, self.axes)) if self.labels is None else ("point",)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.labels is not None:
            return (len(self.labels),)
        return tuple(len(self.values.get(name, given)) for name, given in self.axes.items())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def positions(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """For each axis: which of its values each of `points` takes."""
        if self._part is not None:
            return {name: positions[points - self._part[0]] for name, positions in self._part[1].items()}
        if self.labels is not None or not self.axes:
            return dict.fromkeys(self.axes, points)
        return dict(zip(self.axes, np.unravel_index(points, self.shape)))

    def part(self, span: range) -> Points:
        """Return a copy that knows only the points of `span`, under the same numbers."""
        part = copy.copy(self)
        positions: dict[str, np.ndarray] = {}
        part.labels, part.values, part.shown, part._part = None, {}, {}, (span.start, positions)
        for name, taken in self.positions(np.arange(span.start, span.stop)).items():
            used, positions[name] = np.unique(taken, return_inverse=True)
            values = self.values[name]
            part.values[name] = values[used] if isinstance(values, np.ndarray) else [values[n] for n in used]
            if name in self.shown:
                part.shown[name] = self.shown[name][used]
        part.axes = part.values
        return part

    def coords(self) -> dict[str, tuple[str, np.ndarray]]:
        if self.labels is None:
            values = {
                self._dim(name): self.shown.get(name, np.arange(n)) for name, n in zip(self.axes, self.shape)
            }
            return {dim: (dim, axis) for dim, axis in values.items()}
        labels = np.arange(len(self.labels)) if isinstance(self.labels, range) else np.asarray(self.labels)
        if labels.dtype.kind not in "biufmM":
            labels = np.array([str(label) for label in self.labels], str)
        return {name: ("point", values) for name, values in ({"point": labels} | self.shown).items()}
