"""Numba's dispatchers and types, in numgraph's terms."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numba.cuda import types, typing
from numba.cuda.args import ArgHint, In
from numba.cuda.core import config, sigutils
from numba.cuda.cudadrv.devicearray import DeviceNDArrayBase
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.np import numpy_support
from numba.cuda.typing.typeof import Purpose, typeof, typeof_impl

from numgraph import _checks as check
from numgraph._frontends.numba.frontend import contexts

Signature = tuple[Any, ...]

_DEFAULTS: dict[str, Any] = {
    "debug": False,
    "fastmath": False,
    "launch_bounds": None,
    "lineinfo": False,
    "lto": None,
    "max_registers": None,
    "opt": True,
    "shared_memory_carveout": None,
}


class Source(NamedTuple):
    """A Python kernel with its decorator's settings. `declared` is empty if it takes any types."""

    func: Callable[..., Any]
    options: dict[str, Any]
    link: tuple[Any, ...]
    declared: tuple[Signature, ...]


def is_dispatcher(value: Any) -> bool:
    # Unlike isinstance, this runs no code of a lazy proxy.
    return issubclass(type(value), CUDADispatcher)


def source_of(kernel: Any, overrides: dict[str, Any] | None = None) -> Source:
    """Read a `@cuda.jit` kernel, or a plain function, with `overrides` on top of its options."""
    for name in overrides or ():
        if name not in _DEFAULTS:
            raise TypeError(check.unknown("compile option", name, _DEFAULTS))
    if config.ENABLE_CUDASIM:
        raise TypeError("NUMBA_ENABLE_CUDASIM is set; unset it, and use device='cpu' to run with no GPU")
    if isinstance(kernel, Source):
        return kernel
    if inspect.isfunction(kernel):
        return Source(kernel, _DEFAULTS | (overrides or {}), (), ())
    if not is_dispatcher(kernel):
        raise TypeError(f"the kernel must be a @cuda.jit function, not {check.shown(kernel)}")
    given = kernel.targetoptions
    if given.get("device"):
        raise TypeError(f"{kernel.__name__!r} is a device function; only a kernel can be launched")
    if given.get("extensions"):
        raise TypeError(f"kernel {kernel.__name__!r} has extensions=, whose host code a graph cannot repeat")
    options = {name: given.get(name, default) for name, default in _DEFAULTS.items()}
    options |= {name: bool(options[name]) for name in ("debug", "lineinfo", "opt")}
    declared = () if kernel._can_compile else tuple(kernel.overloads)
    return Source(kernel.py_func, options | (overrides or {}), tuple(given.get("link") or ()), declared)


def read_signature(signature: Any) -> Signature:
    try:
        argtypes, returned = sigutils.normalize_signature(
            tuple(signature) if isinstance(signature, list) else signature
        )
    except Exception as error:
        raise TypeError(
            "signature must be a Numba signature, such as 'void(float32[::1], float64)', "
            f"not {check.shown(signature)}: {error}"
        ) from None
    if returned not in (None, types.void):
        raise TypeError(f"a kernel returns nothing, but this signature returns {returned}")
    return tuple(argtypes)


def best_match(declared: Sequence[Signature], given: Signature) -> Signature | None:
    """Choose among declared signatures by Numba's rules."""
    cases = [typing.signature(types.void, *argtypes) for argtypes in declared]
    best = contexts()[0].resolve_overload("kernel", cases, given, {})
    return None if best is None else tuple(best.args)


def explain_untyped(cls: type, message: str) -> None:
    """Let Numba say `message` where it finds a `cls`, for which it has no type."""

    def refuse(value: Any, context: Any) -> NoReturn:
        raise ValueError(f"{value} {message}")

    typeof_impl.register(cls, refuse)


def type_of(value: Any) -> Any:
    return typeof(value, Purpose.argument)


@functools.lru_cache(maxsize=1024)
def scalar_type(dtype: np.dtype) -> Any:
    return types.float16 if dtype == np.float16 else numpy_support.from_dtype(dtype)


@functools.lru_cache(maxsize=1024)
def array_type(dtype: np.dtype, ndim: int, layout: str, readonly: bool) -> Any:
    return types.Array(scalar_type(dtype), ndim, layout, readonly=readonly)


def tuple_type(members: Sequence[Any], cls: type) -> Any:
    return types.BaseTuple.from_types(members, cls)


@functools.lru_cache(maxsize=1024)
def role_of(numba_type: Any) -> str:
    """Say how a kernel takes this type: "array", "record", "tuple", "enum", "pointer" or "scalar"."""
    roles = {"array": types.Array, "record": types.Record, "tuple": types.BaseTuple, "enum": types.EnumMember}
    roles["pointer"] = types.CPointer | types.RawPointer
    return next((role for role, cls in roles.items() if isinstance(numba_type, cls)), "scalar")


@functools.lru_cache(maxsize=1024)
def dtype_of(numba_type: Any) -> np.dtype:
    return np.dtype(np.float16) if numba_type == types.float16 else numpy_support.as_dtype(numba_type)


def device_strides(array: Any, interface: dict[str, Any]) -> Any:
    """Return a device array's strides. Numba's interface calls a broadcast array contiguous."""
    if isinstance(array, DeviceNDArrayBase) and any(
        n > 1 and not s for n, s in zip(array.shape, array.strides)
    ):
        return array.strides
    return interface.get("strides")


def unwrap_hint(value: Any) -> tuple[Any, bool]:
    """Open `cuda.In`, `cuda.Out` or `cuda.InOut`. Return the value, and whether it was `In`."""
    return (value.value, isinstance(value, In)) if isinstance(value, ArgHint) else (value, False)
