"""Reads the values that a user gives to parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._graph.expr import Parameter, Symbolic, is_scalar
from numgraph._trace.make import converted


def defaults(params: Mapping[str, Parameter]) -> dict[str, np.ndarray]:
    return {name: np.array([param.default]) for name, param in params.items()}


def read_values(params: Mapping[str, Parameter], given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    values = {}
    for name, value in given.items():
        if name not in params:
            raise TypeError(check.unknown("parameter", name, params))
        if isinstance(value, Symbolic) or not is_scalar(value):
            raise TypeError(f"parameter {name!r} must be a number, not {check.shown(value)}")
        values[name] = converted(value, params[name].dtype, f"parameter {name!r}").reshape(1).copy()
    return values
