"""The values in a kernel's globals and closures that become hidden arguments, and are not compiled in."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from numgraph._python.patching import Patches

_describers: dict[type, Callable[[Any], tuple[str, np.dtype]]] = {}
#: For each compiler, what makes it ask numgraph for the type of a class.
_compilers: list[Callable[[type], object]] = []


def take(cls: type, describer: Callable[[Any], tuple[str, np.dtype]]) -> None:
    """Compile a `cls` as a hidden argument. `describer` gives its key and type, or raises `ValueError`."""
    _describers[cls] = describer
    for register in _compilers:
        register(cls)


def describe(value: Any) -> tuple[str, np.dtype] | None:
    """Return the key and the type of an expression. Raise `ValueError` if a kernel cannot take it so."""
    return next((each(value) for cls, each in _describers.items() if issubclass(type(value), cls)), None)


def key_of(value: Any) -> Hashable:
    """Return what is equal for expressions that share a hidden argument, or the `id` of another value."""
    with suppress(ValueError):
        return describe(value) or id(value)
    return id(value)


def teach(typeof_impl: Any, from_dtype: Callable[[np.dtype], Any], compiling: Patches) -> None:
    """Tell a compiler the types of these values. They have one only while numgraph is `compiling`."""

    def type_of(value: Any, context: Any) -> Any:
        described = describe(value) if compiling.active else None
        if described is None:
            raise ValueError(
                f"{value!r} has a value only while a graph runs, so plain Numba cannot take it. "
                "Launch the kernel inside `with g:`, or through g.launch."
            )
        return from_dtype(described[1])

    _compilers.append(lambda cls: typeof_impl.register(cls, type_of))
    for cls in _describers:
        _compilers[-1](cls)


def keep_unknown(patches: Patches, ir_utils: Any) -> None:
    """Numba would otherwise decide `if flag:` once and for all."""

    @patches.replace(ir_utils, "find_const")
    def find_const(original: Callable[..., Any], *args: Any) -> Any:
        value = original(*args)
        ir_utils.require(not issubclass(type(value), tuple(_describers)))
        return value
