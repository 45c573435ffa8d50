"""What Numba would freeze into a function if it compiled it now."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARIES = ("numba", "numpy", "math", "cmath", "operator", "builtins")


class _Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[str, ...]:
    nested = [name for const in code.co_consts if isinstance(const, CodeType) for name in _names(const)]
    return tuple(dict.fromkeys((*code.co_names, *nested)))


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def fingerprint(value: Any, names: tuple[str, ...] = (), path: tuple[int, ...] = ()) -> Hashable:
    """Return a key that changes when `value`, or a global, closure or callee that it reads, changes.

    `names` are the attributes that the calling code may take from a module or a class.
    """
    if value is None or isinstance(value, int | float | complex | str | bytes | enum.Enum):
        cls: Any = type(value)
        return cls, repr(value), repr(getattr(value, "value", None))
    if isinstance(value, ModuleType) and _is_library(value.__name__):
        return value.__name__
    if id(value) in path:
        return path.index(id(value))
    path = (*path, id(value))
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        return _function(value, path)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.strides, hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, tuple | list):
        return type(value), tuple(fingerprint(item, names, path) for item in value)
    if isinstance(value, ModuleType | type):
        members = vars(value)
        return _Same(value), tuple(fingerprint(members[n], names, path) for n in names if n in members)
    if hasattr(value, "py_func") and hasattr(value, "targetoptions"):
        options = tuple(sorted(value.targetoptions.items()))
        declared = None if value._can_compile else tuple(value.overloads)
        return fingerprint(value.py_func, (), path), fingerprint(options), declared
    return _Same(value)


def _function(func: FunctionType, path: tuple[int, ...]) -> Hashable:
    names = _names(func.__code__)
    values = [func.__globals__[name] for name in names if name in func.__globals__]
    for cell in func.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    values.append(func.__defaults__)
    return func.__code__, func.__code__.co_filename, tuple(fingerprint(v, names, path) for v in values)
