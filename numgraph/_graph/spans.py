"""Finds, among many arrays, those that lie near a given one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from numgraph._graph.arrays import ArrayRef

T = TypeVar("T")


class SpanIndex(Generic[T]):
    """Arrays of about one size share a grid whose cells are at least as large as they are."""

    def __init__(self) -> None:
        self._spaces: dict[Any, dict[int, dict[int, list[tuple[int, int, T]]]]] = {}

    def add(self, array: ArrayRef, item: T) -> None:
        low, high = array.span
        shift = (high - low).bit_length()
        grid = self._spaces.setdefault(array.storage.space, {}).setdefault(shift, {})
        grid.setdefault(low >> shift, []).append((low, high, item))

    def near(self, array: ArrayRef) -> Iterator[T]:
        """Yield the item of each array whose span meets that of `array`."""
        low, high = array.span
        for shift, grid in self._spaces.get(array.storage.space, {}).items():
            cells = range((low >> shift) - 1, (high >> shift) + 1)
            for cell in cells if len(cells) < len(grid) else grid:
                yield from (item for a, b, item in grid.get(cell, ()) if a < high and low < b)
