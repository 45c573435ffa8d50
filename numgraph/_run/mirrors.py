"""Stand-ins for the caller's arrays. Those that overlap share one, so that they still overlap."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from numgraph._graph.arrays import ArrayRef, Storage

_ALIGNMENT = 16


class Mirror(NamedTuple):
    """The caller's bytes from `low` to `high`, held in `storage` from `offset` on."""

    space: str
    low: int
    high: int
    storage: Storage

    @property
    def offset(self) -> int:
        return self.low % _ALIGNMENT


class Mirrors:
    def __init__(self, arrays: Iterable[ArrayRef], spaces: tuple[str, ...], kind: str) -> None:
        self._spaces = spaces
        self._empty = Storage(kind, 0)
        merged: list[tuple[str, int, int]] = []
        for space, low, high in sorted(
            {(a.storage.kind, *a.span) for a in arrays if a.storage.kind in spaces and a.size}
        ):
            if merged and merged[-1][0] == space and low < merged[-1][2]:
                _, low, earlier = merged.pop()
                high = max(high, earlier)
            merged.append((space, low, high))
        self.all = [
            Mirror(space, low, high, Storage(kind, high - low + low % _ALIGNMENT, padded=True))
            for space, low, high in merged
        ]
        self._starts = [mirror[:2] for mirror in self.all]

    def rename(self, array: ArrayRef) -> ArrayRef:
        """Return the stand-in for `array`, or `array` itself if it needs none."""
        if array.storage.kind not in self._spaces:
            return array
        if not array.size:
            return array.replace(storage=self._empty, address=0)
        mirror = self.all[bisect_right(self._starts, (array.storage.kind, array.span[0])) - 1]
        return array.replace(storage=mirror.storage, address=array.address - mirror.low + mirror.offset)
