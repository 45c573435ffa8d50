"""A program together with the addresses and values that its operands stand for."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._plan.steps import CELL_BYTES, BatchSize, Cell, Operand, Predicate, Program


class Placement:
    def __init__(self, program: Program, bases: dict[Storage, int], keep: object, points: int) -> None:
        self.program = program
        #: Where each storage begins. A runner adds those that allocation nodes make.
        self.bases = bases
        #: Keeps the memory alive for as long as a runner holds this placement.
        self.keep = keep
        self.cells = np.zeros((len(program.cells), CELL_BYTES), np.uint8)
        self.points = np.array([points], np.int64)

    def address(self, array: ArrayRef) -> int:
        return array.address + (0 if array.storage.foreign else self.bases[array.storage])


class KernelArguments:
    """An entry's operands as CUDA takes them: an array of pointers, one to each value.

    An operand that can change points straight into `cells` or `points`, so an update writes it once,
    however many nodes use it.
    """

    def __init__(
        self,
        operands: Sequence[Operand],
        placement: Placement,
        predicates: Mapping[Predicate, int],
        cells: np.ndarray,
        points: np.ndarray,
    ) -> None:
        fixed = bytearray()
        places: list[tuple[bool, int]] = []
        cell_base = cells.ctypes.data
        for operand in operands:
            if isinstance(operand, Cell):
                places.append((False, cell_base + operand.position * CELL_BYTES + operand.offset))
            elif isinstance(operand, BatchSize):
                places.append((False, points.ctypes.data))
            else:
                if not isinstance(operand, bytes):
                    operand = (
                        predicates[operand] if isinstance(operand, Predicate) else placement.address(operand)
                    ).to_bytes(8, "little")
                places.append((True, len(fixed)))
                fixed += operand + bytes(-len(operand) % 8)
        self._fixed = ctypes.create_string_buffer(bytes(fixed))
        base = ctypes.addressof(self._fixed)
        self._pointers = (ctypes.c_void_p * len(places))(*(place + base * own for own, place in places))
        self._operands, self._cells, self._points = operands, cells, points
        self.address = ctypes.addressof(self._pointers) if places else 0

    def values(self) -> bytes:
        """Return all that a launch would pass now."""
        cells = [
            self._cells[operand.position].tobytes() for operand in self._operands if isinstance(operand, Cell)
        ]
        return b"".join(
            [
                self._fixed.raw,
                *cells,
                repr([getattr(operand, "offset", None) for operand in self._operands]).encode(),
            ]
        )
