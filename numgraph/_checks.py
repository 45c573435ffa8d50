"""Checks of the plain arguments that many public calls share."""

from __future__ import annotations

import difflib
import operator
import os
import reprlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np


def shown(value: object) -> str:
    """Describe a value that was refused, briefly."""
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def integer(value: object, what: str, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        hint = "; it is fixed when the graph is built, so to vary it, sweep a function that builds the graph"
        raise TypeError(f"{what} must be an integer, not {shown(value)}{hint * hasattr(value, 'weak')}")
    if least is not None and value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return operator.index(value)


def integers(value: object, what: str, least: int) -> tuple[int, ...]:
    """Read an integer, or a sequence of them, as a tuple."""
    if isinstance(value, tuple | list):
        return tuple(integer(item, f"each entry of {what}", least) for item in value)
    return (integer(value, what, least),)


def flag(value: object, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, not {shown(value)}")
    return bool(value)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {shown(value)}")
    if not value:
        raise ValueError(f"{what} must not be empty")
    return value


def path(value: object, what: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be a path, not {shown(value)}")
    return Path(os.fsdecode(value)).expanduser()


def choice(value: object, what: str, options: Collection[str]) -> str:
    if text(value, what) not in options:
        raise ValueError(f"{what} must be one of {listed(options)}, not {value!r}")
    return str(value)


def function(value: object, what: str) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{what} must be a function, not {shown(value)}")
    return value


def element_type(value: Any, what: str = "dtype") -> np.dtype:
    """Read a dtype that a device can hold."""
    if value is None:
        raise TypeError(f"{what} must be a NumPy dtype, not None")
    numba_scalar = type(value).__module__.startswith(("numba.", "numba_cuda_mlir.")) and hasattr(
        value, "name"
    )
    try:
        dtype = np.dtype(value.name if numba_scalar else value)
    except (TypeError, ValueError):
        raise TypeError(f"{what} must be a NumPy dtype, not {shown(value)}") from None
    if dtype.hasobject or not dtype.isnative or dtype.itemsize == 0 or dtype.subdtype or dtype.char in "gG":
        raise TypeError(f"{what} is {dtype}, which a device cannot hold; convert it to a native numeric type")
    return dtype


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def unknown(kind: str, name: str, known: Collection[str]) -> str:
    """Word the error for a name that does not exist, with the nearest that does."""
    near = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"there is no {kind} named {name!r}; there are: {listed(known)}.{hint}"
