"""Tells the user's own code from a library's."""

from __future__ import annotations

import functools
import re
import sys
import sysconfig
from collections.abc import Mapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_COMPILERS = ("numba", "numba_cuda", "numba_cuda_mlir", "llvmlite", "numgraph")


def is_installed(file: str) -> bool:
    return file.startswith(INSTALLED) or bool(re.search(r"/(site|dist)-packages/", file))


def package_of(value: Any) -> str:
    """Name the top-level package that defines a function, a class or an object."""
    owner = value if issubclass(type(value), FunctionType | type) else type(value)
    return str(owner.__module__).partition(".")[0]


def is_jitted(value: Any) -> bool:
    """Whether `value` is a function that Numba compiles, for the GPU or for the CPU."""
    return package_of(type(value)) in _COMPILERS and "py_func" in getattr(value, "__dict__", ())


def declared_signatures(jitted: Any) -> tuple[Any, ...]:
    """Return the signatures that its decorator was given. With none, it compiles for any types."""
    return () if jitted._can_compile else tuple(jitted.overloads)  # noqa: SLF001


def declared_results(jitted: Any) -> tuple[Any, ...]:
    """Return the type of the result for each of those signatures."""
    return tuple(jitted.overloads[each].signature.return_type for each in declared_signatures(jitted))


def _has_kernels(members: Mapping[str, Any]) -> bool:
    return any(
        (type(value) is ModuleType and value.__name__ in ("numba.cuda", "numba_cuda_mlir.cuda", "numgraph"))
        or (is_jitted(value) and type(value).__module__.startswith(("numba.cuda", "numba_cuda_mlir")))
        for value in list(members.values())
    )


@functools.lru_cache(maxsize=1024)
def is_users_module(name: str) -> bool:
    """Whether a module is part of a simulation: it is not installed, or it has to do with kernels."""
    package = name.partition(".")[0]
    if package in _COMPILERS:
        return False
    members, top = (getattr(sys.modules.get(key), "__dict__", {}) for key in (name, package))
    file = members.get("__file__") or top.get("__file__")
    if name == "__main__" or not file:
        return name == "__main__" or package.lstrip("_") not in _STANDARD
    return not is_installed(file) or _has_kernels(members)


_STANDARD = {name.lstrip("_") for name in sys.stdlib_module_names} | {"cython_runtime"}


def is_users(value: FunctionType | ModuleType | type) -> bool:
    if isinstance(value, FunctionType):
        # A decorator copies `__module__` to its wrapper, but cannot copy the globals.
        return is_users_module(str(value.__globals__.get("__name__", "__main__")))
    if not isinstance(value, type):
        return is_users_module(str(vars(value).get("__name__")))
    # A class from `exec` or `make_dataclass` names one of these modules, which do not have it.
    if value.__module__ in ("builtins", "types") and not hasattr(
        sys.modules[value.__module__], value.__name__
    ):
        return any("__weakref__" in vars(base) or "__slots__" in vars(base) for base in value.__mro__)
    return is_users_module(str(value.__module__))


def is_users_frame(frame: FrameType) -> bool:
    return is_users_module(str(frame.f_globals.get("__name__", "__main__")))
