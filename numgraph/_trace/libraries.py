"""Turns the GPU work that CuPy and PyTorch do in a body into nodes.

While a body is traced, their current stream captures. Before each of numgraph's own nodes, what it has
gathered becomes one node. Each allocation gets the memory that the same call got in the first pass, so that
all passes name the same addresses, apart from those of the arrays that trade places.
"""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numgraph._driver.capture import Captured, StreamCapture, Unrepeatable
from numgraph._driver.context import Context, Resource, open_context
from numgraph._errors import GraphError, Line, refusal, user_line
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind
from numgraph._graph.blueprint import Body, walk
from numgraph._graph.rotation import Move, Rotation
from numgraph._trace import interception
from numgraph._trace.current import recording
from numgraph._trace.frames import array_or_none

_BYTE = np.dtype(np.uint8)
_ANYWHERE = Storage(StorageKind.SCRATCH, 0)
WAY_OUT = (
    "To decide on the GPU, use numgraph's own values, as in g.bind(u).max(); to read on the host, "
    "ng.callback. Other calls can stand between runs."
)


def unrepeatable(what: str, line: Line) -> GraphError:
    return refusal(
        f"this work of CuPy's or PyTorch's cannot be part of a loop or a branch: it {what}. {WAY_OUT}", line
    )


class _Temporary(NamedTuple):
    low: int
    high: int
    memory: Any
    #: The serials of the scopes around it, each the one that stays in the graph.
    scopes: tuple[int, ...]


def _temporaries(scope: Any) -> dict[Any, _Temporary]:
    """All within one outermost loop or branch share these."""
    *_, outermost, _ = scope.chain()
    return outermost.first.shared.setdefault("temporaries", {})


def _is_temporary(address: int, scope: Any) -> bool:
    return any(each.low <= address < each.high for each in _temporaries(scope).values())


class _Lease:
    """A stream that one loop has to itself. PyTorch keeps memory for each stream, so they are used again."""

    _spare: ClassVar[dict[tuple[Context, int | None], list[StreamCapture]]] = {}

    def __init__(self, context: Context) -> None:
        spare = self._spare.setdefault((context, context.incarnation()), [])
        try:
            self.capture = spare.pop()
        except IndexError:
            self.capture = StreamCapture(context)
        weakref.finalize(self, spare.append, self.capture)


class _Capture:
    """It lasts for one pass of an outermost loop, or one arm of an outermost branch."""

    def __init__(self, scope: Any, objects: Iterable[Any]) -> None:
        self._scope, self._builder, self._context = scope, scope.owner.draft, open_context(None)
        self.keep: dict[Any, Any] = scope.owner.library_keep
        if "stream" not in self.keep:
            self.keep["stream"] = _Lease(self._context)
        self.gathered: StreamCapture = self.keep["stream"].capture
        self.stream, self.ordinal = self.gathered.stream, self._context.ordinal
        self.calls: list[Any] = []
        self._objects = list(objects)
        arrays = (array for each in self._objects if (array := array_or_none(each)) is not None)
        self._arrays = sorted(
            (a for a in arrays if a.storage.kind == StorageKind.DEVICE), key=lambda a: -a.nbytes
        )
        self._counts = collections.Counter[Any]()
        self._busy = False

    def temporary(self, nbytes: int, new: Callable[[], tuple[int, Any]]) -> Any:
        scope, stack, frame = self._builder.scope, [], sys._getframe(1)
        while frame.f_back is not None:
            # Tracing calls the body from the same place in every pass, apart from its own frames.
            if not frame.f_globals.get("__name__", "").startswith("numgraph."):
                stack.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        call_site = tuple(stack), nbytes
        self._counts[scope.serial, call_site] += 1
        key, known = (
            (scope.first.serial, call_site, self._counts[scope.serial, call_site]),
            _temporaries(scope),
        )
        if key not in known:
            address, memory = new()
            known[key] = _Temporary(
                address, address + nbytes, memory, tuple(s.first.serial for s in scope.chain())
            )
        return known[key].memory

    def _pointer(self, address: int) -> ArrayRef | None:
        array = next((array for array in self._arrays if array.span[0] <= address < array.span[1]), None)
        return None if array is None else ArrayRef(array.storage, address, (1,), (1,), _BYTE)

    def _node(self, graph: Resource, calls: list[Any]) -> ops.Library:
        scope = self._scope
        work = Captured(graph, self._context, calls, (self.keep, self._objects, _temporaries(scope)))
        addresses = work.find_addresses(
            lambda word: (
                False if _is_temporary(word, scope) else None if self._pointer(word) is None else True
            )
        )
        return ops.Library(
            work, tuple(pointer for a in addresses if (pointer := self._pointer(a)) is not None)
        )

    def flush(self, builder: Any, line: Line) -> None:
        if self._busy or self.gathered.is_idle():
            return
        captured, calls, self.calls = self.gathered.end(), self.calls, []
        self.gathered.begin()
        with self._context:
            if captured is None:
                raise unrepeatable("reads from the GPU, or waits for it", line)
            if builder is not self._builder:
                raise unrepeatable("comes between the nodes of another graph", line)
            try:
                op = self._node(captured, calls)
            except Unrepeatable as why:
                raise unrepeatable(str(why), line) from None
        self._busy = True
        try:
            builder.add(op)
        finally:
            self._busy = False


def flush(builder: Any) -> None:
    """Add a node for the work that has been captured since the last one."""
    if recording.capture is not None:
        recording.capture.flush(builder, user_line())


@contextmanager
def capturing(scope: Any, objects: Iterable[Any]) -> Iterator[None]:
    """`objects` are the arrays, and the libraries' other objects, that the body can reach."""
    if recording.capture is not None or interception.in_use() == (None, None):
        yield
        return
    capture = recording.capture = _Capture(scope, objects)
    recording.captured_at = scope.owner.line
    try:
        with interception.diverted(capture):
            capture.gathered.begin()
            try:
                yield
            finally:
                capture.gathered.end()
    finally:
        recording.capture = None


def work_in(body: Body) -> list[Captured]:
    return [item.op.work for item in walk(*body.items) if isinstance(item.op, ops.Library)]


def run_now(body: Body) -> None:
    for work in work_in(body):
        work.run()


def forget(scope: Any) -> None:
    """A pass is not kept, so what it has allocated belongs to whoever holds it."""
    known = _temporaries(scope)
    for key in [key for key, each in known.items() if scope.serial in each.scopes]:
        del known[key]


def without_temporaries(op: ops.Op, scope: Any) -> ops.Op:
    """Hide where the temporaries of an op lie."""

    def rename(array: ArrayRef) -> ArrayRef:
        temporary = array.storage.kind == StorageKind.DEVICE and _is_temporary(array.address, scope)
        return array.replace(storage=_ANYWHERE, address=0) if temporary else array

    return op.map(rename) if _temporaries(scope) else op


def check_rotation(rotation: Rotation, moves: Iterable[Move]) -> None:
    """Refuse arrays that trade places where only their addresses show it, since their extent is not known."""
    members = {member.key for cycle in rotation.cycles for member in cycle}
    for move in moves:
        if "of a library" in move.place and move.old.key in members and move.old.key != move.new.key:
            raise refusal(
                "CuPy or PyTorch works on arrays that trade places, but no variable near the loop shows "
                "that. Keep them in its variables, or in attributes of those.",
                move.line,
            )
