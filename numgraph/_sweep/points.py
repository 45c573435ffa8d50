"""The points of a sweep: their values as the model takes them, and their labels in the result."""

from __future__ import annotations

import copy
import math
import pickle
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._errors import warn
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import is_carried
from numgraph._graph.expr import Parameter
from numgraph._sweep.model import Model
from numgraph._sweep.tables import MAX_POINTS, as_numbers, label_names, read_points, unknown_axis
from numgraph._trace.foreign import host_copy
from numgraph._trace.make import converted


def _is_empty(value: Any) -> bool:
    missing = value is None or type(value).__name__ in ("NAType", "NaTType")
    masked = isinstance(value, np.ma.MaskedArray) and not value.ndim and np.ma.is_masked(value)
    return missing or masked or (isinstance(value, float | np.floating) and math.isnan(value))


def _labels(values: Any) -> np.ndarray:
    """Return the coordinate of an axis over a function's argument, which can take any object."""
    if all(isinstance(value, int | float | complex | np.number | np.bool_) for value in values):
        numbers = np.array(list(values))
        if not numbers.dtype.hasobject:
            return numbers
    return _texts(values)


def _texts(values: Any) -> np.ndarray:
    # An address would differ in the process that resumes a store.
    return np.array([re.sub(r" at 0x\w+", "", getattr(v, "__name__", None) or str(v)) for v in values], str)


def _told_apart(labels: np.ndarray, values: Any) -> np.ndarray:
    """Number the labels that stand for several values, as those of two lambdas or of 1 and "1" would."""
    plain = isinstance(values, np.ndarray) and values.dtype.kind != "O" and values.ndim == 1
    if plain or len(np.unique(labels)) == len(labels):
        return labels
    meanings: dict[Any, dict[Any, int]] = {}
    numbers = []
    for label, value in zip(labels.tolist(), values):
        known = meanings.setdefault(label, {})
        numbers.append(known.setdefault(_meaning(value, labels.dtype.kind == "U"), len(known) + 1))
    if max(numbers) == 1:
        return labels
    if labels.dtype.kind != "U":
        return _told_apart(_texts(values), values)
    several = [len(meanings[label]) > 1 for label in labels.tolist()]
    return np.array([f"{label} #{n}" if twin else label for label, n, twin in zip(labels, numbers, several)])


def _meaning(value: Any, typed: bool) -> Any:
    """Return what is equal for equal values. Only with `typed` do 1, 1.0 and True differ."""
    if isinstance(value, int | float | complex | str | np.generic):
        number = value.item() if isinstance(value, np.generic) else value
        return (type(number), repr(number)) if typed or number != number else number
    try:
        return pickle.dumps(value)
    except Exception:
        return id(value)


def _index_labels(index: Any) -> np.ndarray:
    labels = np.arange(len(index)) if isinstance(index, range) else np.asarray(index)
    return labels if labels.dtype.kind in "biufmM" else np.array([str(label) for label in index], str)


def _refuse_lost_contents(name: str, model: Model, rows: np.ndarray) -> None:
    """Refuse an axis over an array that would not keep the first contents in `rows`."""
    array = model.named[name]
    if is_carried(array, model.body):
        raise ValueError(
            f"the graph sets {name!r} anew in every run, so an axis cannot give its first value. Start a "
            f"carried number from a parameter, and sweep that: ng.variable(g.param(...), name={name!r})."
        )
    if array.layout == "A":
        offsets = sum(np.ix_(*(np.arange(n) * stride for n, stride in zip(array.shape, array.strides))))
        _, first, shared = np.unique(np.ravel(offsets), return_index=True, return_inverse=True)
        if rows.reshape(len(rows), array.size)[:, first[shared]].tobytes() != rows.tobytes():
            raise ValueError(
                f"the elements of {name!r} share their memory, as those of a broadcast view do, so an axis "
                "cannot give each its own value. Give the graph a copy of the array."
            )


class Points:
    """The values of each axis, and which of them each point takes. Points are numbered in C order."""

    def __init__(self, given: Any) -> None:
        #: `labels` are those of a table's rows; `None` for a grid, which has every combination.
        self.axes, self.labels = read_points(given)
        self._only_labels = label_names(given, self.labels)
        #: The values as the device takes them, and as the result shows them. `resolve` fills these in.
        self.values: dict[str, Any] = {}
        self.shown: dict[str, np.ndarray] = {}
        self.arrays: list[str] = []
        #: For each axis whose labels had to be numbered: the labels without their numbers.
        self._unnumbered: dict[str, np.ndarray] = {}
        #: Of a part: its first point, and the positions that `positions` returns.
        self.subset: tuple[int, dict[str, np.ndarray]] | None = None
        if self.size > MAX_POINTS:
            raise ValueError(f"these axes make {self.size:,} points; a sweep has at most {MAX_POINTS:,}")
        if "status" in self.axes or ("point" in self.axes and self.labels is not None):
            raise ValueError(
                "an axis cannot be named 'status', nor a column 'point': the dataset needs these names"
            )

    def check_cells(self, arguments: Collection[str]) -> None:
        """Refuse what the model function should not even be called with."""
        for name in arguments if self.labels is not None else ():
            self._refuse_empty_cells(name, self.axes[name])

    def _cell(self, name: str, position: int) -> str:
        if self.labels is None:
            return f"axis {name!r}, entry {position}"
        row, label = f"column {name!r}, row {position}", str(self.labels[position])
        return row if label == str(position) else f"{row} (labelled {self.labels[position]})"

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
        # A shallow copy may be resolved against another model, which takes the values in other types.
        self.values, self.shown, self.arrays, self._unnumbered = {}, {}, [], {}
        known = [*arguments, *(model.params if model else ()), *(model.named if model else ())]
        for name in self.axes:
            if model is not None and name not in known:
                raise ValueError(unknown_axis(name, self.axes[name], known, self.labels is not None))
        for name, values in self.axes.items():
            if isinstance(values, range):
                values = self.axes[name] = np.arange(values.start, values.stop, values.step)
            if name in arguments or model is None:
                labels = _labels(values)
                self.values[name], self.shown[name] = values, _told_apart(labels, values)
                if self.shown[name] is not labels:
                    self._unnumbered[name] = labels
                continue
            self._refuse_empty_cells(name, values)
            values = as_numbers(name, values)
            if name in model.params:
                self._resolve_parameter(model.params[name], values)
            else:
                self.values[name] = self._first_contents(name, model.named[name], values)
                _refuse_lost_contents(name, model, self.values[name])
                self.arrays.append(name)
        self.refuse_twin_dims(self.dims)
        for name, (kind, remedy) in self._only_labels.items():
            if name not in self.axes and name in (*arguments, *(model.params if model else ())):
                warn(
                    f"the {kind} {name!r} only labels the rows, so {name!r} is not swept. "
                    f"To sweep it, pass {remedy}; otherwise rename the {kind}."
                )

    @staticmethod
    def refuse_twin_dims(dims: tuple[str, ...]) -> None:
        for dim in dims:
            if dims.count(dim) > 1:
                raise ValueError(f"the result would have two dimensions named {dim!r}; rename that axis")

    def _resolve_parameter(self, param: Parameter, values: Any) -> None:
        name = param.name
        try:
            plain = values.tolist() if isinstance(values, np.ndarray) and values.dtype.kind == "O" else values
            given = np.asarray(plain) if len(values) else np.empty(0, param.dtype)
            exact = converted(given, param.dtype, name)
            # NumPy reads a list as floats if it mixes small integers with huge ones, or with floats.
            rounded = given is not plain and param.dtype.kind in "iu" and given.dtype.kind == "f"
            if given.ndim != 1 or rounded or (given != given).any():
                raise ValueError(name)
        except (TypeError, ValueError, OverflowError, np.ma.MaskError):
            self._refuse_words(name, values)
            given = exact = np.array([self._one(param, v, n) for n, v in enumerate(values)], param.dtype)
        self.values[name] = exact.copy()
        self.shown[name] = (exact if param.dtype.kind in "biu" else given).copy()
        rounds = given.dtype != exact.dtype and param.dtype.kind in "fc"
        if rounds and (lost := len(np.unique(given)) - len(np.unique(exact))):
            warn(f"{lost} distinct values of {name!r} round to the same {param.dtype} as another one does")

    def warn_if_rounded_to(self, earlier: Points) -> None:
        """Warn of a step so small that it changes nothing, as an optimiser takes to find a slope."""
        for name in self.shown.keys() & earlier.shown.keys():
            given, exact = self.shown[name], self.values[name]
            floats = isinstance(exact, np.ndarray) and exact.dtype.kind in "fc"
            same = floats and exact.dtype != given.dtype and np.array_equal(exact, earlier.values[name])
            if same and not np.array_equal(given, earlier.shown[name]):
                warn(
                    f"{name!r} differs from the call before, but rounds to the same {exact.dtype}. "
                    "An optimiser will see no slope: give it wider steps."
                )

    def _refuse_words(self, name: str, values: Any) -> None:
        """One word makes a reader take a whole column as text. Name that cell, not the first."""
        for position, value in enumerate(values):
            if isinstance(value, str):
                try:
                    float(value)
                except ValueError:
                    cell = self._cell(name, position)
                    hint = " If the comma is a decimal mark, read the file with decimal=','." * bool(
                        re.fullmatch(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*", value)
                    )
                    raise TypeError(f"{cell} must be a number, not the text {str(value)!r}.{hint}") from None
        for position, value in enumerate(values):
            if isinstance(value, str):
                raise TypeError(
                    f"{self._cell(name, position)} must be a number, but {str(value)!r} is text. Convert it: "
                    "with float(), with pd.to_numeric, or by reading the file with pd.read_csv."
                )

    def _one(self, param: Parameter, value: Any, position: int) -> Any:
        cell = self._cell(param.name, position)
        if _is_empty(value):
            raise ValueError(f"{cell} is empty")
        if param.dtype == np.int64 and isinstance(value, int | np.integer) and 2**63 <= value < 2**64:
            raise ValueError(
                f"{cell} is {value}, which {param.dtype} cannot hold. For a seed of 64 bits, declare the "
                f"parameter unsigned: g.param({param.name!r}, np.uint64(0))."
            )
        result = converted(value, param.dtype, cell)
        if result.ndim:
            raise ValueError(f"{cell} must be one number, not {check.shown(value)}")
        return result[()]

    def _first_contents(self, name: str, array: ArrayRef, values: Any) -> np.ndarray:
        may_be_one = self.labels is None and array.ndim and len(values) == len(array)
        if may_be_one and np.ndim(values[0]) == array.ndim - 1:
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
        return tuple(map(len, (self.axes | self.values).values()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def positions(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """For each axis: which of its values each of `points` takes."""
        if self.subset is not None:
            return {name: positions[points - self.subset[0]] for name, positions in self.subset[1].items()}
        if self.labels is not None or not self.axes:
            return dict.fromkeys(self.axes, points)
        return dict(zip(self.axes, np.unravel_index(points, self.shape)))

    def part(self, span: range) -> Points:
        """Return a copy that knows only the points of `span`, under the same numbers."""
        part = copy.copy(self)
        positions: dict[str, np.ndarray] = {}
        part.labels, part.values, part.shown, part.subset = None, {}, {}, (span.start, positions)
        for name, taken in self.positions(np.arange(span.start, span.stop)).items():
            used, positions[name] = np.unique(taken, return_inverse=True)
            values = self.values[name]
            part.values[name] = values[used] if isinstance(values, np.ndarray) else [values[n] for n in used]
            if name in self.shown:
                part.shown[name] = self.shown[name][used]
        part.axes = part.values
        return part

    def labelling(self, numbered: bool = True) -> dict[str, np.ndarray]:
        """Return the coordinates that tell one set of points from another."""
        shown = self.shown if numbered else self.shown | self._unnumbered
        if self.labels is not None:
            return {"point": _index_labels(self.labels)} | shown
        return {self._dim(name): shown.get(name, np.arange(n)) for name, n in zip(self.axes, self.shape)}

    def is_numbered(self, name: str) -> bool:
        return name in self._unnumbered

    def coords(self, taken: Collection[str] = ()) -> dict[str, tuple[str, np.ndarray]]:
        """The levels of a table's index are coordinates too, unless the name is `taken` by a result."""
        coords = self.labelling()
        names = getattr(self.labels, "names", ())
        for level, name in enumerate(names if len(names) > 1 else ()):
            if isinstance(name, str) and name.isidentifier() and name not in (*coords, *taken, "status"):
                coords[name] = _index_labels(self.labels.get_level_values(level))
        return {name: (name if self.labels is None else "point", values) for name, values in coords.items()}
