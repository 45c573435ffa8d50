"""Snapshots of all Python state that the body of a loop or a branch can reach, however it gets there.

`frames` sees the variables around a body, and what it finds is refused. This looks through every function
that the body may call. What it finds may be a harmless count or timer, so by itself it draws a warning.
"""

from __future__ import annotations

import datetime
import gc
import io
import itertools
import numbers
import random
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph import bytecode
from numgraph._graph.expr import Expr
from numgraph._graph.frames import array_or_none, contents_of, is_array, state_of, variables_in
from numgraph._python.authors import is_jitted, is_users, package_of
from numgraph._python.names import Names, merged, names_in
from numgraph._python.reach import PLAIN, Found, Walk, attributes_of, is_a, is_flat

_ARRAY_LIBRARIES = ("cupy", "cupyx", "torch")
_CLOCKS = re.compile(r"(time|perf_counter|monotonic|process_time|clock_gettime)(_ns)?|now|utcnow")
_VALUES = (numbers.Number, np.generic, slice, LaunchConfig, PurePath, datetime.date, datetime.timedelta)


def _is_iterator(value: Any) -> bool:
    """Whether it is one of Python's own, such as an `itertools.count` or a `zip`."""
    return hasattr(type(value), "__next__") and type(value).__module__ in ("builtins", "itertools", "_io")


def _position_of(iterator: Any) -> Any:
    """Return how far an iterator has come. If it does not tell, return what equals nothing."""
    if is_a(iterator, itertools.count):
        return repr(iterator)
    if is_a(iterator, GeneratorType):
        inner = [_position_of(part) for part in gc.get_referents(iterator) if _is_iterator(part)]
        return None if iterator.gi_running else (iterator.gi_frame and iterator.gi_frame.f_lasti, inner)
    try:
        if is_a(iterator, io.IOBase):
            # Output is no state of the program.
            return None if iterator.closed or iterator.writable() else iterator.tell()
        return _numbers_in(_reduced(iterator))
    except (OSError, TypeError):
        return object()


def _reduced(iterator: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return iterator.__reduce__()[1:]


def _numbers_in(parts: Any) -> Any:
    if is_a(parts, tuple):
        return [_numbers_in(part) for part in parts[:8]]
    if _is_iterator(parts):
        return _position_of(parts)
    return len(parts) if is_a(parts, list) else parts if type(parts) in PLAIN else None


def _state(value: Any) -> Any:
    """Return what differs if `value` has changed, apart from what the walk finds inside it."""
    if is_a(value, Expr):
        return value.key
    if type(value) in PLAIN or is_a(value, *_VALUES):
        return repr(value)
    if is_array(value):
        array = array_or_none(value)
        # A NumPy array that each pass makes afresh, with the same contents, is only a constant.
        contents = None if array is None else contents_of(array)
        return array.key if array is not None and contents is None else contents
    if is_flat(value):
        return len(value), hash(frozenset(value) if is_a(value, set) else tuple(value))
    if (drawn := state_of(value)) is not None:
        return drawn
    if _is_iterator(value):
        return _position_of(value)
    if is_a(value, FunctionType):
        return value.__code__
    return (
        getattr(value, "_name_", None)
        if is_users(type(value)) and hasattr(type(value), "__members__")
        else None
    )


class _Walk(Walk):
    def is_leaf(self, value: Any) -> bool:
        # Compiled code changes no Python state.
        return super().is_leaf(value) or is_array(value) or is_jitted(value)

    def enter_library_object(self, found: Found) -> None:
        """A library's object keeps counts of its own, as a progress bar does. Only the user's count here."""
        value = found.value
        if is_a(value, BuiltinFunctionType) or type(value).__name__ == "method-wrapper":
            if not is_a(value.__self__, ModuleType):
                self.follow(found, ".__self__", value.__self__)
        elif _is_iterator(value) and not is_a(value, GeneratorType):
            for n, part in enumerate(gc.get_referents(value)):
                if is_a(part, FunctionType, MethodType, GeneratorType):
                    self.follow(found, f".<part {n}>", part)
        elif package_of(value) not in ("numba", "numgraph", "cuda", "logging"):
            for name, item in attributes_of(value).items():
                kind = item.__func__ if is_a(item, MethodType) else item
                kind = kind if is_a(kind, FunctionType) else type(kind)
                if name in self.changed or is_users(kind):
                    self.follow(found, f".{name}", item, key=name)


def walk_from(frames: list[FrameType], names: Names, extra: dict[str, Any] | None = None) -> Walk:
    """Walk from the variables of `frames` that are among `names`."""
    roots: dict[str, Any] = {}
    for frame in reversed(frames):
        for name, value in variables_in(frame).items():
            if name in names.variables:
                roots[f"{frame.f_code.co_name}.{name}" if name in roots else name] = value
    return _Walk(roots | (extra or {}), names)


class Block:
    """The `for` or `with` block that the last of some frames is entering. The others are generators'."""

    def __init__(self, frames: list[FrameType], until: Any = None) -> None:
        own, self.rebinds = bytecode.names_in_body(frames[-1])
        self.names = merged([own, *(names_in(frame.f_code) for frame in frames[:-1])])
        self.frames, self._extra = frames, {} if until is None else {"<until>": until}

    def walk(self) -> Walk:
        return walk_from(self.frames, self.names, self._extra)


class Reachable:
    """The state that a block can reach at one moment."""

    def __init__(self, block: Block) -> None:
        self.body, self._walk = block, block.walk()
        self.values = {found.path: found.value for found in self._walk.found}
        self.ids = set(map(id, self.values.values()))
        self._states = {found.path: (found, _state(found.value)) for found in self._walk.found}
        modules = {id(random), id(np.random), id(random._inst), id(np.random.mtrand._rand)}
        if "random" in self._walk.named or modules & self.ids:
            for name, state in (("np.random", _state(np.random.mtrand._rand)), ("random", random.getstate())):
                self._states[name] = Found(name, None), state

    @property
    def has_array_library(self) -> bool:
        """Whether it can call a library that works on the GPU by itself."""
        if sys.modules.keys().isdisjoint(_ARRAY_LIBRARIES):
            return False
        imports = [names_in(function.__code__).imports for function in self._walk.functions]
        names = [*map(_library_of, self.values.values()), *self.body.names.imports.union(*imports)]
        return any(name.partition(".")[0] in _ARRAY_LIBRARIES for name in names)

    def changes_since(self, earlier: Reachable) -> Iterator[tuple[str, str]]:
        """Yield the path and the spelling of all that has changed, come or gone."""
        for path, (found, state) in (earlier._states | self._states).items():
            if path not in earlier._states or path not in self._states or earlier._states[path][1] != state:
                yield path, found.shown


def _library_of(value: Any) -> str:
    return (
        str(vars(value).get("__name__")).partition(".")[0] if is_a(value, ModuleType) else package_of(value)
    )


def reads_the_clock(function: Any) -> bool:
    walk = _Walk({"until": function})
    values = [found.value for found in walk.found]
    by_module = any(value is time or value is datetime or value is datetime.datetime for value in values)
    imported = [v.__name__ for v in values if is_a(v, BuiltinFunctionType) and v.__self__ is time]
    return any(map(_CLOCKS.fullmatch, [*imported, *(walk.named if by_module else ())]))
