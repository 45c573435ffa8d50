"""A program together with the addresses and values that its words stand for."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._plan.steps import CELL_BYTES, Cell, Gate, Points, Program, Word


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
    """An entry's words as CUDA takes them: an array of pointers, one to each value.

    A word that can change points straight into `cells` or `points`, so an update writes it once,
    however many nodes use it.
    """

    def __init__(
        self,
        words: Sequence[Word],
        placement: Placement,
        gates: Mapping[Gate, int],
        cells: np.ndarray,
        points: np.ndarray,
    ) -> None:
        fixed = bytearray()
        places: list[tuple[bool, int]] = []
        cell_base = cells.ctypes.data
        for word in words:
            if isinstance(word, Cell):
                places.append((False, cell_base + word.position * CELL_BYTES + word.offset))
            elif isinstance(word, Points):
                places.append((False, points.ctypes.data))
            else:
                if not isinstance(word, bytes):
                    word = (gates[word] if isinstance(word, Gate) else placement.address(word)).to_bytes(
                        8, "little"
                    )
                places.append((True, len(fixed)))
                fixed += word + bytes(-len(word) % 8)
        self._fixed = ctypes.create_string_buffer(bytes(fixed))
        base = ctypes.addressof(self._fixed)
        self._pointers = (ctypes.c_void_p * len(places))(*(place + base * own for own, place in places))
        self._words, self._cells, self._points = words, cells, points
        self.address = ctypes.addressof(self._pointers) if places else 0

    def values(self) -> bytes:
        """Return all that a launch would pass now."""
        cells = [self._cells[word.position].tobytes() for word in self._words if isinstance(word, Cell)]
        return b"".join(
            [self._fixed.raw, *cells, repr([getattr(word, "offset", None) for word in self._words]).encode()]
        )
