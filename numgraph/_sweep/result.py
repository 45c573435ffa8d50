"""Gathers outcomes in memory, and describes the dataset that they make."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from numgraph._errors import OutOfMemoryError
from numgraph._sweep.outcome import STATUS_ATTRS, Outcome, Status, blank
from numgraph._sweep.points import Points

if TYPE_CHECKING:
    import xarray

#: The shape and dtype of one point's value of each variable.
Schema = dict[str, tuple[tuple[int, ...], np.dtype]]


def dims_of(name: str, ndim: int, points: Points) -> tuple[str, ...]:
    """Name a variable's dimensions, and refuse a name that the dataset needs for something else."""
    if name == "status" or name in points.dims or name in points.shown:
        raise ValueError(
            f"a result cannot be named {name!r}: the dataset has a coordinate or a status of that name"
        )
    return (*points.dims, *(f"{name}_dim_{n}" for n in range(ndim)))


def check_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape[1:] != shape:
        raise ValueError(
            f"post returned shape {values.shape[1:]} for {name!r}, but {shape} for an earlier point"
        )


class Rows:
    """The results of a range of points."""

    def __init__(self, span: range, schema: Schema) -> None:
        self.span = span
        self.variables: dict[str, np.ndarray] = {}
        self._declare(schema)
        self.status = np.full(len(span), Status.PENDING, np.int8)
        self.missing = len(span)

    def _declare(self, schema: Schema) -> None:
        nbytes = len(self.span) * (
            1 + sum(math.prod(shape) * dtype.itemsize for shape, dtype in schema.values())
        )
        if nbytes > 2**27 and nbytes > (room := psutil.virtual_memory().available):
            raise OutOfMemoryError(
                f"the result would take {nbytes / 2**30:,.1f} GiB, and {room / 2**30:,.1f} GiB of memory are free. "
                "Write it to disk with store=, or keep less of each point with post=."
            )
        self.variables |= {
            name: np.empty((len(self.span), *shape), dtype) for name, (shape, dtype) in schema.items()
        }

    def put(self, outcome: Outcome) -> None:
        rows: Any = outcome.points - self.span.start
        if rows[-1] - rows[0] == len(rows) - 1:
            rows = slice(rows[0], rows[-1] + 1)
        if not self.variables:
            self._declare({name: (v.shape[1:], v.dtype) for name, v in outcome.variables.items()})
        if outcome.variables and outcome.variables.keys() != self.variables.keys():
            raise ValueError(
                f"post returned {list(outcome.variables)}, but {list(self.variables)} for an earlier point"
            )
        for name, values in outcome.variables.items():
            check_shape(name, values, self.variables[name].shape[1:])
            if values.dtype != self.variables[name].dtype:
                with np.errstate(all="ignore"):
                    self.variables[name] = self.variables[name].astype(
                        np.result_type(values, self.variables[name]), copy=False
                    )
            self.variables[name][rows] = values
        self.status[rows] = outcome.status
        self.missing -= len(outcome.points)

    def complete(self) -> Outcome:
        """Return all the rows, blank where a point failed."""
        failed = np.flatnonzero(self.status >= Status.FAULT)
        for values in self.variables.values():
            values[failed] = blank(values.dtype)
        return Outcome(np.arange(self.span.start, self.span.stop), self.variables, self.status, None)


def dataset(rows: Rows, points: Points, attrs: Mapping[str, Any]) -> xarray.Dataset:
    import xarray

    variables: dict[str, Any] = {
        name: (dims_of(name, values.ndim - 1, points), values.reshape((*points.shape, *values.shape[1:])))
        for name, values in rows.complete().variables.items()
    }
    variables["status"] = points.dims, rows.status.reshape(points.shape), STATUS_ATTRS
    return xarray.Dataset(variables, points.coords(), attrs)
