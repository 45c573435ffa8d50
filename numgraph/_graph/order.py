"""Edges from the byte ranges that nodes read and write."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from numgraph._graph.arrays import ArrayRef, StorageKind

T = TypeVar("T", bound=Hashable)
_CROWD = 32


class Access(NamedTuple):
    space: Any
    low: int
    high: int
    written: bool


def accesses(arrays: Iterable[tuple[ArrayRef, bool]], lifetime: bool = False) -> set[Access]:
    """List what is touched. `lifetime` marks an allocation or a free, which every use must respect."""
    found = set()
    for array, written in arrays:
        storage = array.storage
        found.add(Access(storage.space, *array.span, written))
        if storage.kind == StorageKind.ALLOCATED:
            found.add(Access((storage, "lifetime"), 0, 1, lifetime))
    return found


#: The last writer of a stretch, its readers since, and such a triple from before that write if it is kept.
_Users = tuple[list[T], list[T], Any]


class _Ranges(Generic[T]):
    """For each stretch of one address space: who wrote it last, and who has read it since."""

    def __init__(self) -> None:
        self.starts = [-(2**63)]
        self.users: list[_Users[T]] = [([], [], None)]

    def _cut(self, address: int) -> int:
        position = bisect_right(self.starts, address) - 1
        if self.starts[position] != address:
            writer, readers, earlier = self.users[position]
            position += 1
            self.starts.insert(position, address)
            self.users.insert(position, (writer, list(readers), earlier))
        return position

    def _widened(self, low: int, high: int) -> tuple[int, int]:
        """Return the ends of the stretches at `low` and `high`, where those have many readers."""
        first, last = bisect_right(self.starts, low) - 1, bisect_right(self.starts, high - 1) - 1
        return (
            self.starts[first] if len(self.users[first][1]) > _CROWD else low,
            self.starts[last + 1] if len(self.users[last][1]) > _CROWD else high,
        )

    def touch(self, who: T, low: int, high: int, written: bool, sparing: bool) -> list[T]:
        if sparing and written:
            low, high = self._widened(low, high)
        first, last = self._cut(low), self._cut(high)
        written |= sparing and last - first > _CROWD
        before: list[T] = []
        for writer, readers, _ in self.users[first:last]:
            # Readers already follow the writer, so a new writer needs only them.
            before += (readers or writer) if written else writer
            if not written:
                readers.append(who)
        if written:
            self.starts[first:last], self.users[first:last] = [low], [([who], [], None)]
        return before

    def trace(self, who: T, low: int, high: int, written: bool, is_loose: Callable[[T], bool]) -> list[T]:
        """Like `touch`, but trust no reader, and no loose writer, to follow the users before it."""
        before: list[T] = []
        for n in range(self._cut(low), self._cut(high)):
            users = earlier = self.users[n]
            while earlier is not None:
                writer, readers, earlier = earlier
                before += writer + readers * written
                if not any(map(is_loose, writer)):
                    break
            if written:
                self.users[n] = [who], [], users
            else:
                users[1].append(who)
        return before


class Tracker(Generic[T]):
    """Given nodes in program order, says which earlier ones each must follow."""

    def __init__(self, removals: bool = False) -> None:
        """With `removals`, it can make up for edges that are left out."""
        self._spaces: dict[Any, _Ranges[T]] = {}
        self._past: dict[Any, _Ranges[T]] | None = defaultdict(_Ranges) if removals else None
        #: The nodes that do not follow all that they should, and so cannot stand for it.
        self._loose: set[T] = set()
        self._barrier: list[T] = []
        self._since_barrier: dict[T, None] = {}

    def add(
        self,
        who: T,
        touched: Collection[Access],
        barrier: bool = False,
        sparing: bool = False,
        ignored: Collection[T] = (),
    ) -> dict[T, None]:
        """Many nodes that each follow many others need an edge for every pair.

        With `sparing`, one of them is taken to write all that memory, and the rest follow it alone.
        """
        before: dict[T, None] = {}
        if barrier:
            before = self._since_barrier or dict.fromkeys(self._barrier)
            self._spaces, self._barrier, self._since_barrier = {}, [who], {}
        else:
            # Writes go first: a read of the same bytes must not hide the last writer from them.
            for space, low, high, written in sorted(touched, key=lambda access: not access.written):
                if low < high:
                    if space not in self._spaces:
                        self._spaces[space] = _Ranges()
                    before |= dict.fromkeys(self._spaces[space].touch(who, low, high, written, sparing))
            before.pop(who, None)
            before = before or dict.fromkeys(self._barrier)
            self._since_barrier[who] = None
        before.pop(who, None)
        if self._past is not None:
            before = {each: None for each in before if each not in ignored}
            before |= self._implied(self._past, who, [*touched, Access(None, 0, 1, barrier)], ignored)
        return before

    def _implied(
        self, past: dict[Any, _Ranges[T]], who: T, touched: Iterable[Access], ignored: Collection[T]
    ) -> dict[T, None]:
        """Return the edges for which a removed one may have stood. A barrier writes the space `None`."""

        def is_loose(node: T) -> bool:
            return node in ignored or node in self._loose

        found: list[T] = []
        for space, low, high, written in sorted(touched, key=lambda access: access.written):
            found += past[space].trace(who, low, high, written, is_loose)
        if any(each in ignored for each in found):
            self._loose.add(who)
        kept = {each: None for each in found if each != who and each not in ignored}
        return kept if any(map(is_loose, found)) else {}


def in_order(nodes: Sequence[T], preds: dict[T, dict[T, None]]) -> list[T] | None:
    """Sort so that edges point forward, keeping program order where they allow. `None` means a cycle."""
    position = {node: n for n, node in enumerate(nodes)}
    waiting = [len(preds[node]) for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for n, node in enumerate(nodes):
        for pred in preds[node]:
            followers[position[pred]].append(n)
    ready, order = [n for n, count in enumerate(waiting) if count == 0], []
    while ready:
        order.append(heapq.heappop(ready))
        for n in followers[order[-1]]:
            waiting[n] -= 1
            if waiting[n] == 0:
                heapq.heappush(ready, n)
    return [nodes[n] for n in order] if len(order) == len(nodes) else None


def closing_cycles(firm: dict[T, dict[T, None]], wanted: dict[T, dict[T, None]]) -> defaultdict[T, set[T]]:
    """Add the `wanted` predecessors to the `firm` ones in turn. Return those that would close a cycle."""
    closing = defaultdict[T, set[T]](set)
    for node, preds in wanted.items():
        for pred in [each for each in preds if each not in firm[node]]:
            waiting, earlier = [pred], {pred}
            while waiting and node not in earlier:
                waiting += (found := firm[waiting.pop()].keys() - earlier)
                earlier |= found
            if node in earlier:
                closing[node].add(pred)
            else:
                firm[node][pred] = None
    return closing
