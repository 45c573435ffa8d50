"""Checks a launch: its kernel, its configuration and each argument."""

from __future__ import annotations

import ctypes
import enum
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._config import LaunchConfig, fixed
from numgraph._errors import CompileError, refusal
from numgraph._frontends.numba import extensions, typesystem
from numgraph._graph.arrays import ArrayRef, StorageKind
from numgraph._graph.expr import Term, as_expr, constant, is_scalar
from numgraph._graph.ops import Argument, Given, Launch, Role
from numgraph._kernel.code import Code, argument_names, build_code
from numgraph._kernel.kernel import Kernel, code_of
from numgraph._trace.arrays import Array
from numgraph._trace.expressions import Expr
from numgraph._trace.foreign import as_array, require_array

#: No address of a device is below this, and few counts are above it.
_LOWEST_ADDRESS = 2**32

_ONLY_AS_ARGUMENT = (
    "so a kernel cannot take it from a global or a closure. Pass it as an argument, in a launch inside "
    "`with g:` or through g.launch."
)
typesystem.explain_untyped(Array, f"has memory only while a graph runs, {_ONLY_AS_ARGUMENT}")
typesystem.explain_untyped(Expr, f"has a value only while a graph runs, {_ONLY_AS_ARGUMENT}")


def make_launch(kernel: Any, config: Any, args: Any) -> Launch:
    try:
        return _make_launch(kernel, config, args, records=True)
    except CompileError as error:
        # An array of records with no dimensions stands for its one record, unless the kernel indexes it.
        if any(type(arg) in (np.ndarray, Array, ArrayRef) and _is_record(arg) for arg in args):
            with suppress(CompileError):
                return _make_launch(kernel, config, args, records=False)
        raise error


def _make_launch(kernel: Any, config: Any, args: Any, records: bool) -> Launch:
    if not isinstance(config, LaunchConfig):
        raise TypeError(f"config must be an ng.LaunchConfig(grid, block), not {check.shown(config)}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {check.shown(args)}")
    given = Given(kernel, tuple(args), id(kernel))
    if type(kernel).__name__ == "Kernel" and type(kernel).__module__.startswith("cuda.core"):
        return Launch(None, config, tuple(_core_arguments(kernel, args)), given)

    source = None if isinstance(kernel, Kernel) else typesystem.source_of(kernel)
    name = source.func.__name__ if source else kernel.name
    names = argument_names(source, len(args)) if source else code_of(kernel).argument_names
    if len(names) != len(args):
        raise TypeError(
            f"kernel {name!r} takes {len(names)} arguments ({', '.join(names)}), but {len(args)} were given"
        )
    labels = [f"argument {n} ({argument!r}) of kernel {name!r}" for n, argument in enumerate(names, 1)]
    values = [_normalized(value, label) for value, label in zip(args, labels)]
    if source is None:
        code, signature = code_of(kernel), kernel.signature
    else:
        signature = _signature(source, tuple(_type_of(value, records) for value in values))
    leaves = [leaf for triple in zip(labels, signature, values) for leaf in _leaves(*triple)]
    if source is not None:
        # Numba compiles a `forall` before it has a launch.
        dimensions = config.grid, config.block, config.shared_memory
        launch = None if config.automatic else extensions.Launch(kernel, dimensions, given.args)
        code = build_code(source, signature, launch)
    if code.fixed_launch:
        config = fixed(config)
    _check_bounds(code, config)
    arguments = tuple(_with_access(code, leaves))
    for value, label in zip(args, labels):
        if typesystem.unwrap_hint(value)[1] and any(a.written for a in arguments if a.label == label):
            raise refusal(f"{label} is wrapped in cuda.In, but the kernel may write it; pass g.array(data)")
    return Launch(code, config, arguments, given)


def _rebuilt(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


def _normalized(value: Any, label: str) -> Any:
    """Turn arrays into `ArrayRef`s, through tuples, and refuse what no kernel can take."""
    if type(value) in (int, float):
        return as_expr(value, label)
    value = typesystem.unwrap_hint(value)[0]
    if isinstance(value, tuple):
        return _rebuilt(value, [_normalized(item, label) for item in value])
    if isinstance(value, enum.Enum):
        return value
    try:
        if (array := as_array(value)) is not None:
            typesystem.scalar_type(array.dtype)
            return array
    except Exception as error:
        raise TypeError(f"{label}: {error}") from None
    if is_scalar(value):
        return as_expr(value, label)
    raise TypeError(f"{label} must be an array, a number, an expression or a tuple, not {check.shown(value)}")


def _is_record(array: ArrayRef | np.ndarray) -> bool:
    return array.ndim == 0 and array.dtype.names is not None


def _type_of(value: Any, records: bool = True) -> Any:
    if isinstance(value, tuple):
        return typesystem.tuple_type([_type_of(item) for item in value], type(value))
    if isinstance(value, ArrayRef) and not (records and _is_record(value)):
        return typesystem.array_type(value.dtype, value.ndim, value.layout, not value.storage.writable)
    return typesystem.type_of(value) if isinstance(value, enum.Enum) else typesystem.scalar_type(value.dtype)


def _signature(source: typesystem.Source, given: typesystem.Signature) -> typesystem.Signature:
    if len(source.declared) <= 1:
        return source.declared[0] if source.declared else given
    best = typesystem.best_match(source.declared, given)
    if best is None:
        raise TypeError(
            f"kernel {source.func.__name__!r} is declared for {list(source.declared)}, not for {given}"
        )
    return best


def _leaves(label: str, expected: Any, value: Any) -> Iterator[Argument]:
    role = typesystem.role_of(expected)
    if role == "tuple" and isinstance(value, tuple) and len(value) == len(expected):
        for member, item in zip(expected, value):
            yield from _leaves(label, member, item)
    elif role == "enum" and isinstance(value, enum.Enum) and isinstance(value.value, tuple):
        yield from _leaves(label, expected.dtype, _normalized(value.value, label))
    elif role in ("array", "record") and isinstance(value, ArrayRef) and _fits(value, expected, role):
        _check_alignment(label, value)
        yield Argument(label, Role.ARRAY if role == "array" else Role.RECORD, value)
    elif role == "pointer" and isinstance(value, Term) and value.dtype.kind in "iu":
        yield Argument(label, Role.POINTER, _converted(value, np.dtype(np.uint64)))
    elif role in ("scalar", "enum") and (scalar := _scalar(value, typesystem.dtype_of(expected))) is not None:
        yield Argument(label, Role.SCALAR, scalar)
    else:
        raise TypeError(f"{label} must be {expected}, but it is {_type_of(value)}")


def _fits(array: ArrayRef, expected: Any, role: str) -> bool:
    if role == "record":
        return _is_record(array) and _type_of(array) == expected
    # Numba takes an array of any type for the declared one. Here only the sign may differ.
    alike = typesystem.scalar_type(array.dtype) == expected.dtype or (
        array.dtype.kind in "iu" and str(expected.dtype).removeprefix("u") == f"int{8 * array.itemsize}"
    )
    same = alike and array.ndim == expected.ndim
    return bool(
        same
        and (expected.layout in ("A", array.layout) or (expected.layout == "F" and array.T.layout == "C"))
    )


def _check_alignment(label: str, array: ArrayRef) -> None:
    """NumPy memory is copied anyway, so there only the distances between elements matter."""
    steps = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    start = 0 if array.storage.kind == StorageKind.HOST else array.address
    if array.size and math.gcd(start, *steps, *(p.stride for p in array.picks)) % array.dtype.alignment:
        raise ValueError(
            f"{label} is not aligned for {array.dtype}; pass a copy, or if it is a field of a record, make "
            "the record's dtype with align=True"
        )


def _scalar(value: Any, dtype: np.dtype) -> Term | None:
    """Convert as Numba's launch does: ints wrap and floats round, but a float never becomes an int."""
    if isinstance(value, enum.Enum):
        value = as_expr(value.value)
    if not isinstance(value, Term):
        return None
    if value.dtype == dtype:
        return value
    rank = {"b": 0, "i": 0, "u": 0, "f": 1, "c": 2}
    if value.dtype.kind not in rank or rank[value.dtype.kind] > rank.get(dtype.kind, -1):
        return None
    return _converted(value, dtype)


def _converted(value: Term, dtype: np.dtype) -> Term:
    with np.errstate(all="ignore"):
        return constant(value.data.astype(dtype)) if value.op == "const" else value.astype(dtype)


def _check_bounds(code: Code, config: LaunchConfig) -> None:
    bounds = code.options.launch_bounds
    if bounds and config.threads > bounds[0]:
        raise ValueError(
            f"kernel {code.name!r} has launch_bounds of {bounds[0]} threads, "
            f"but the block has {config.threads}"
        )


def _with_access(code: Code, leaves: list[Argument]) -> Iterator[Argument]:
    """Mark what the kernel may write, and add the arrays that it took from globals and closures."""
    position = 0
    for leaf in leaves:
        # Numba flattens an array to meminfo, parent, size, itemsize, data, shape and strides.
        written = position + (4 if leaf.role == Role.ARRAY else 0) in code.written
        if written and isinstance(leaf.value, ArrayRef) and not leaf.value.storage.writable:
            raise ValueError(f"{leaf.label} is read-only, but the kernel may write it")
        yield leaf._replace(written=written)
        is_complex = leaf.role == Role.SCALAR and leaf.value.dtype.kind == "c"
        position += 5 + 2 * leaf.value.ndim if leaf.role == Role.ARRAY else 1 + is_complex
    assert position == len(code.parameters), "the arguments do not match Numba's prototype"
    label = f"a device array in a global or closure of kernel {code.name!r}"
    for position, group in enumerate(code.captured, len(code.parameters)):
        for n, array in enumerate(group):
            role = Role.ALIAS if n else Role.CAPTURED
            yield Argument(label, role, require_array(array, label), position in code.written)


def _core_arguments(kernel: Any, args: Any) -> Iterator[Argument]:
    sizes = [info.size for info in kernel.arguments_info]
    if len(sizes) != len(args):
        raise TypeError(f"the cuda.core kernel takes {len(sizes)} arguments, but {len(args)} were given")
    for n, (value, expected) in enumerate(zip(args, sizes), 1):
        argument = _core_argument(f"argument {n} of a cuda.core kernel", value)
        value = argument.value
        size = (
            8
            if isinstance(value, ArrayRef)
            else value.dtype.itemsize
            if isinstance(value, Term)
            else len(value)
        )
        if size != expected:
            raise TypeError(
                f"{argument.label} takes {expected} bytes, but {check.shown(args[n - 1])} has {size}; "
                "pass a NumPy scalar of the kernel's type"
            )
        yield argument


def _core_argument(label: str, value: Any) -> Argument:
    if isinstance(value, ctypes.c_void_p) or type(value).__name__ == "Buffer":
        address = (value.value or 0) if isinstance(value, ctypes.c_void_p) else int(value.handle)
        return Argument(label, Role.POINTER, constant(np.uint64(address)), True)
    if isinstance(value, np.void | ctypes.Structure | ctypes._SimpleCData):
        # A struct can hide a pointer.
        role = Role.BYTES if isinstance(value, ctypes._SimpleCData) else Role.POINTER
        return Argument(label, role, value.tobytes() if isinstance(value, np.void) else bytes(value), True)
    value = _normalized(value, label)
    if isinstance(value, ArrayRef) and not value.picks:
        return Argument(label, Role.RECORD, value, value.storage.writable)
    if not isinstance(value, Term | ArrayRef):
        raise TypeError(f"{label} must be an array, a number or a struct, not {check.shown(value)}")
    if isinstance(value, ArrayRef) or not value.on_host:
        raise refusal(f"{label} cannot depend on a loop index or an element; pass it in an array")
    first = value.data if value.op == "const" else getattr(value, "default", 0)
    is_address = value.dtype.kind in "iu" and first >= _LOWEST_ADDRESS
    return Argument(label, Role.POINTER if is_address else Role.SCALAR, value, is_address)
