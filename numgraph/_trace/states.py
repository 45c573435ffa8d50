"""For one Python value: something that compares equal for as long as the value has not changed."""

from __future__ import annotations

import datetime
import enum
import gc
import io
import itertools
import numbers
import operator
import warnings
from pathlib import PurePath
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph.expr import as_expr
from numgraph._python.authors import package_of
from numgraph._python.reach import PLAIN, SEQUENCES, is_a, is_flat
from numgraph._trace.expressions import Expr
from numgraph._trace.frames import array_or_none, contents_of, is_array, is_object_array, state_of
from numgraph._trace.values import Value, key_of

#: Of a container with more items, only some are looked into.
MOST_ITEMS = 256
_MOST_CELLS = 2**16
_VALUES = (numbers.Number, np.generic, slice, LaunchConfig, PurePath, datetime.date, datetime.timedelta)
#: Where the iterators that are written in C and cannot be pickled say how far they have come.
_POSITIONS = {"reader": "line_num", "flatiter": "index", "nditer": "iterindex"}


def is_iterator(value: Any) -> bool:
    """Whether it is one of Python's own or NumPy's, such as an `itertools.count` or a `zip`."""
    return hasattr(type(value), "__next__") and type(value).__module__ in (
        "builtins",
        "itertools",
        "_io",
        "_csv",
        "numpy",
    )


def is_value(value: Any) -> bool:
    """Whether it cannot change, and its `repr` says all about it."""
    return type(value) in PLAIN or is_a(value, *_VALUES)


def is_long(value: Any) -> bool:
    return is_a(value, dict, set, *SEQUENCES) and len(value) > MOST_ITEMS


class _Items:
    """The items of a long container. The same objects, or equal plain ones, count as unchanged."""

    def __init__(self, container: Any) -> None:
        self._items = [*container, *container.values()] if is_a(container, dict) else list(container)

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Items) or len(self._items) != len(other._items):
            return False
        pairs = itertools.compress(
            zip(self._items, other._items), map(operator.is_not, self._items, other._items)
        )
        return all(type(a) is type(b) and state(a) == state(b) for a, b in pairs)


def _position(iterator: Any) -> Any:
    """Return how far an iterator has come. Raise if it does not tell."""
    if is_a(iterator, itertools.count):
        return repr(iterator)
    if is_a(iterator, GeneratorType):
        inner = [state(part) for part in gc.get_referents(iterator) if is_iterator(part)]
        return None if iterator.gi_running else (iterator.gi_frame and iterator.gi_frame.f_lasti, inner)
    if is_a(iterator, io.IOBase):
        # Output is no state of the program.
        return None if iterator.closed or iterator.writable() else iterator.tell()
    if type(iterator).__name__ in _POSITIONS:
        return getattr(iterator, _POSITIONS[type(iterator).__name__])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _numbers_in(iterator.__reduce__()[1:])


def _numbers_in(parts: Any) -> Any:
    if is_a(parts, tuple):
        return [_numbers_in(part) for part in parts[:8]]
    if is_iterator(parts):
        return state(parts)
    return len(parts) if is_a(parts, list) else parts if type(parts) in PLAIN else None


def state(value: Any, named: bool = True) -> Any:
    """Leave out what a walk finds inside `value`. It is `named` if some code spells out the way to it."""
    if is_a(value, Expr):
        return as_expr(value).key
    if is_a(value, Value):
        return key_of(value)
    if is_value(value):
        return repr(value)
    if is_object_array(value):
        return _Items(value.flat[:_MOST_CELLS])
    if is_array(value):
        array = array_or_none(value)
        # A NumPy array that each pass makes afresh, with the same contents, is only a constant.
        contents = None if array is None else contents_of(array)
        return array.key if array is not None and contents is None else contents
    if is_long(value):
        return _Items(value)
    if is_flat(value):
        return len(value), hash(frozenset(value) if is_a(value, set, frozenset) else tuple(value))
    if package_of(value) == "pandas" and hasattr(type(value), "iloc"):
        cells = value.to_numpy() if value.size <= _MOST_CELLS else np.empty(0)
        return value.shape, repr(cells.tolist()) if cells.dtype.hasobject else cells.tobytes()
    if (drawn := state_of(value)) is not None:
        return drawn
    if is_iterator(value):
        try:
            return _position(value)
        except (OSError, TypeError, ValueError):
            # It may have moved, so it equals nothing.
            return object() if named else None
    if is_a(value, FunctionType):
        return value.__code__
    return value._name_ if is_a(value, enum.Enum) else None
