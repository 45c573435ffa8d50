"""What Numba would freeze into a function if it compiled it now.

This is a key for one process, and is computed for every launch that is recorded. So it follows only what
Numba can compile in, and keeps no paths, unlike the walk in `_python` that gives what a store keeps.
"""

from __future__ import annotations

import enum
import hashlib
import struct
from collections.abc import Hashable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numgraph._frontends import closures
from numgraph._python.authors import declared_results, declared_signatures
from numgraph._python.fingerprint import plain_text
from numgraph._python.names import environment, names_in

_LIBRARIES = ("numba", "numba_cuda_mlir", "numpy", "math", "cmath", "operator", "builtins")


class _Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _memory_of(value: Any) -> Hashable:
    """Describe what a device array offers now. The same object may later offer another shape or address."""
    with suppress(Exception):
        interface = value.__cuda_array_interface__
        return repr([interface.get(name) for name in ("data", "shape", "strides", "typestr", "descr")])
    return None


class _Key:
    def __init__(self) -> None:
        self._seen: dict[int, int] = {}
        self._codes: list[CodeType] = []
        #: Modules and classes. One function can pass them to another, so the names of all functions count.
        self._namespaces: list[Any] = []
        #: By their keys.
        self.expressions: dict[str, Any] = {}

    def of(self, value: Any) -> Hashable:
        cls: Any = type(value)
        if isinstance(value, enum.Enum):
            return cls, value.name, self.of(value.value)
        if isinstance(value, float | complex):
            # Equality would lose the sign of a zero, and a text that of a NaN.
            return cls, struct.pack("2d", value.real, value.imag)
        if value is None or isinstance(value, int | str | bytes):
            return cls, plain_text(value)
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return value.__name__
        if isinstance(value, tuple):
            return type(value), tuple(map(self.of, value))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return value.dtype, value.shape, value.strides, hashlib.blake2b(value.tobytes()).digest()
        with suppress(ValueError):
            if (described := closures.describe(value)) is not None:
                self.expressions[described[0]] = value
                return described
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, FunctionType) and not _is_library(value.__module__):
            # Numba finds the @overload of a plain function by its identity, and ignores its body.
            return _Same(value), self.function(value)
        if isinstance(value, list):
            return tuple(map(self.of, value))
        if hasattr(value, "py_func") and hasattr(value, "targetoptions"):
            options = tuple(sorted(value.targetoptions.items()))
            declared = declared_signatures(value), declared_results(value)
            return self.function(value.py_func), self.of(options), declared
        if isinstance(value, ModuleType | type):
            self._namespaces += getattr(value, "__mro__", [value])
            return _Same(value)
        return _Same(value), _memory_of(value)

    def function(self, func: FunctionType) -> Hashable:
        self._codes.append(func.__code__)
        values = tuple((name, self.of(value)) for name, value in environment(func).items())
        return func.__code__, func.__code__.co_filename, values

    def _members_named(self) -> list[tuple[int, str]]:
        """List what the functions name in each namespace, as an attribute or in a string for `getattr`."""
        named: set[str] = set()
        for names in map(names_in, self._codes if self._namespaces else ()):
            reflects = "getattr" in names.globals or "getattr" in names.attributes
            named.update(names.attributes, names.strings if reflects else ())
        namespaces = enumerate(map(vars, self._namespaces))
        return [(n, name) for n, members in namespaces for name in sorted(named) if name in members]

    def members(self) -> Hashable:
        found: dict[tuple[int, str], Hashable] = {}
        while named := [member for member in self._members_named() if member not in found]:
            found |= {(n, name): self.of(vars(self._namespaces[n])[name]) for n, name in named}
        return tuple(found.items())


def expressions_of(function: FunctionType) -> dict[str, Any]:
    """Return the expressions in the globals and closures of a function and its callees, by their keys."""
    key = _Key()
    key.function(function)
    key.members()
    return key.expressions


def fingerprint(value: Any) -> Hashable:
    """Return a key for a function or a dispatcher. It changes with any global, closure or callee."""
    key = _Key()
    return key.function(value) if isinstance(value, FunctionType) else key.of(value), key.members()
