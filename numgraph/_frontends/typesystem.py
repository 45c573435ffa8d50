"""Converts between numgraph's argument types and Numba's, and says which parameters stand for each.

numba-cuda and numba-cuda-mlir each have their own copy of Numba's types.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numgraph import _checks as check
from numgraph._kernel.types import (
    ArgumentType,
    ArrayType,
    EnumType,
    Part,
    PointerType,
    RecordType,
    ScalarType,
    Slot,
    TupleType,
)

Signature = tuple[Any, ...]


class TypeSystem:
    """It is given the modules of these names from one copy."""

    def __init__(self, types: Any, numpy_support: Any, sigutils: Any, typeof: Any) -> None:
        self.types, self._numpy, self._sigutils, self._typeof = types, numpy_support, sigutils, typeof
        self.canonical = functools.lru_cache(maxsize=1024)(lambda dtype: self.dtype(self.scalar(dtype)))
        self.signature_of = functools.lru_cache(maxsize=1024)(lambda given: tuple(map(self.to_numba, given)))

    def read_signature(self, signature: Any) -> Signature:
        try:
            argtypes, returned = self._sigutils.normalize_signature(
                tuple(signature) if isinstance(signature, list) else signature
            )
        except Exception as error:
            raise TypeError(
                "signature must be a Numba signature, such as 'void(float32[::1], float64)', "
                f"not {check.shown(signature)}: {error}"
            ) from None
        if returned not in (None, self.types.void):
            raise TypeError(f"a kernel returns nothing, but this signature returns {returned}")
        return tuple(argtypes)

    def scalar(self, dtype: np.dtype) -> Any:
        return self.types.float16 if dtype == np.float16 else self._numpy.from_dtype(dtype)

    def dtype(self, type_: Any) -> np.dtype:
        """What NumPy has no type for becomes one that no argument has."""
        try:
            return np.dtype(np.float16) if type_ == self.types.float16 else self._numpy.as_dtype(type_)
        except Exception:
            return np.dtype(np.void)

    def to_numba(self, type_: ArgumentType) -> Any:
        match type_:
            case ArrayType(dtype, ndim, layout, readonly):
                return self.types.Array(self.scalar(dtype), ndim, layout, readonly=readonly)
            case TupleType(members, cls):
                return self.types.BaseTuple.from_types(list(map(self.to_numba, members)), cls)
            case EnumType(cls):
                return self._typeof.typeof(next(iter(cls)), self._typeof.Purpose.argument)
        assert isinstance(type_, ScalarType | RecordType)
        return self.scalar(type_.dtype)

    def from_numba(self, type_: Any) -> ArgumentType:
        types = self.types
        match type_:
            case types.Array():
                return ArrayType(self.dtype(type_.dtype), type_.ndim, type_.layout, not type_.mutable)
            case types.BaseTuple():
                return TupleType(tuple(map(self.from_numba, type_)))
            case types.EnumMember():
                return self.from_numba(type_.dtype)
            case types.CPointer() | types.RawPointer():
                return PointerType()
        return (RecordType if isinstance(type_, types.Record) else ScalarType)(self.dtype(type_))

    def leaves(self, type_: Any) -> Iterator[Any]:
        """Yield the types of the arguments, with the members of a tuple one by one."""
        if isinstance(type_, self.types.BaseTuple | tuple):
            yield from (leaf for member in type_ for leaf in self.leaves(member))
        else:
            yield from self.leaves(type_.dtype) if isinstance(type_, self.types.EnumMember) else (type_,)

    def field_names(self, type_: Any) -> Iterator[tuple[str, ...]]:
        """Yield the names of the fields of each named tuple among the arguments."""
        if isinstance(type_, self.types.BaseNamedTuple):
            yield tuple(type_.fields)
        for member in type_ if isinstance(type_, self.types.BaseTuple | tuple) else ():
            yield from self.field_names(member)

    def _parts(self, leaf: Any) -> list[tuple[Part, int]]:
        if isinstance(leaf, self.types.Array):
            # The first two are its memory's owner and its Python object.
            head = [(part, 0) for part in (Part.NULL, Part.NULL, Part.SIZE, Part.ITEMSIZE, Part.ADDRESS)]
            return head + [(part, axis) for part in (Part.EXTENT, Part.STRIDE) for axis in range(leaf.ndim)]
        if isinstance(leaf, self.types.Record):
            return [(Part.ADDRESS, 0)]
        return [(Part.VALUE, n) for n in range(self.count_values(leaf))]

    def count_values(self, scalar: Any) -> int:
        """Count the parameters that hold a scalar."""
        return 2 if isinstance(scalar, self.types.Complex) else 1

    def slots_of(
        self,
        signature: Signature,
        parameters: Sequence[str],
        captured: Sequence[int],
        closure: Sequence[tuple[str, str, str]],
    ) -> tuple[Slot, ...]:
        """Say what each parameter holds, and then each hidden one.

        `captured` counts the arrays at each captured address. `closure` has the LLVM type, the key and the
        part of each number from a closure.
        """
        leaves = list(self.leaves(signature))
        parts = [(part, n, index) for n, leaf in enumerate(leaves) for part, index in self._parts(leaf)]
        keys, first = list(dict.fromkeys(key for _, key, _ in closure)), len(leaves) + sum(captured)
        return (
            *(Slot(type_, *part) for type_, part in zip(parameters, parts, strict=True)),
            *(Slot("i8*", Part.ADDRESS, len(leaves) + sum(captured[:n])) for n in range(len(captured))),
            *(Slot(type_, Part.VALUE, first + keys.index(key), int(part)) for type_, key, part in closure),
        )
