"""Tells one Python function from another, in terms that hold from one process to the next."""

from __future__ import annotations

import functools
import hashlib
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_DEPTH = 4


def _code(code: CodeType) -> Any:
    constants = [_code(c) if isinstance(c, CodeType) else _value(c, _DEPTH) for c in code.co_consts]
    return code.co_code, code.co_names, constants


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c))]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _value(value: Any, depth: int) -> Any:
    """Describe a value by its contents. A list or a dict may be a log, so only its type counts."""
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if depth and isinstance(value, tuple | frozenset):
        items = [_value(item, depth - 1) for item in value]
        return items if isinstance(value, tuple) else sorted(map(repr, items))
    if depth and isinstance(value, functools.partial):
        return _value((value.func, value.args, tuple(value.keywords.items())), depth)
    if depth and isinstance(value, MethodType):
        return _value(value.__func__, depth), _attributes(value.__self__, depth - 1)
    if depth and isinstance(value, FunctionType):
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        used += [_contents(cell) for cell in value.__closure__ or ()]
        used += [value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
        return _code(value.__code__), [_value(item, depth - 1) for item in used]
    if depth and callable(value) and not hasattr(value, "__name__"):
        return _value(type(value).__call__, depth), _attributes(value, depth - 1)
    return getattr(value, "__name__", type(value).__name__)


def _attributes(owner: Any, depth: int) -> Any:
    return [(name, _value(value, depth)) for name, value in sorted(getattr(owner, "__dict__", {}).items())]


def function_identity(function: Any) -> str:
    return hashlib.sha256(repr(_value(function, _DEPTH)).encode()).hexdigest()
