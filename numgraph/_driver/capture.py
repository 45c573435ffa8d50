"""Stream capture, and the addresses in captured work that may have to move."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgraph._driver.calls import call, cu
from numgraph._driver.context import Context, Resource

_TYPES, _MEMORY = cu.CUgraphNodeType, cu.CUmemorytype
#: The keys of a launch's `extra` list, by which a library may pass all parameters in one buffer.
_BUFFER, _BUFFER_SIZE = 1, 2


class Unrepeatable(Exception):
    """What the work does that a body cannot, in words that follow "it"."""


class StreamCapture:
    """A stream whose work between `begin` and `end` becomes a graph, and does not run."""

    def __init__(self, context: Context) -> None:
        self._context = context
        with context:
            handle = call("cuStreamCreate", int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._stream, self.stream = Resource(context, handle, "cuStreamDestroy"), int(handle)
        #: The name of the error that spoilt the last capture.
        self.failure = ""

    def begin(self) -> None:
        with self._context:
            call("cuStreamBeginCapture", self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def is_idle(self) -> bool:
        """Whether the capture is sound, and holds no work yet."""
        with self._context:
            code, status, _, graph, *_ = cu.cuStreamGetCaptureInfo(self.stream)
            sound = not code and status == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
            return sound and not call("cuGraphGetNodes", graph, 0)[1]

    def end(self) -> Resource | None:
        """Return what has been captured, or `None` if something has spoilt the capture."""
        with self._context:
            code, graph = cu.cuStreamEndCapture(self.stream)
            self.failure = code.name if code else ""
            return None if code else Resource(self._context, graph, "cuGraphDestroy")


def _sizes(struct: Any) -> Iterator[int]:
    query, function = (
        (cu.cuFuncGetParamInfo, struct.func) if int(struct.func) else (cu.cuKernelGetParamInfo, struct.kern)
    )
    for n in itertools.count():
        code, _, size = query(function, n)
        if code:
            return
        yield size


def _words_at(address: int) -> Any:
    return ctypes.cast(int(address), ctypes.POINTER(ctypes.c_size_t))


def _without_running_index(operand: bytes) -> bytes:
    """CuPy's indexer is a size, a shape, and room for an index, which it leaves as it finds it."""
    words = np.frombuffer(operand, np.int64, len(operand) // 8).tolist()
    rank = len(words) // 2
    is_indexer = len(operand) == 16 * rank + 8 and math.prod(words[1 : rank + 1]) == words[0]
    return operand[: 8 * rank + 8].ljust(len(operand), b"\0") if is_indexer else operand


class _Node:
    """`data` has its operands: the parameters of a kernel, or the addresses of a copy or a fill."""

    def __init__(self, handle: Any) -> None:
        self.handle, self.type = handle, call("cuGraphNodeGetType", handle)
        self.form: tuple[Any, ...] = ()
        self.name, self.data = self.type.name, list[bytes]()
        if self.type == _TYPES.CU_GRAPH_NODE_TYPE_KERNEL:
            self._read_kernel(call("cuGraphKernelNodeGetParams", handle))
        elif self.type == _TYPES.CU_GRAPH_NODE_TYPE_MEMCPY:
            copy = call("cuGraphMemcpyNodeGetParams", handle)
            ends = int(copy.dstDevice), int(copy.srcDevice)
            kinds = (
                cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, n)
                for n in ends
            )
            on_host = _MEMORY.CU_MEMORYTYPE_HOST in (copy.dstMemoryType, copy.srcMemoryType)
            if on_host or any(code or kind == int(_MEMORY.CU_MEMORYTYPE_HOST) for code, kind in kinds):
                raise Unrepeatable("copies to or from the host")
            self.form = copy.WidthInBytes, copy.Height, copy.Depth
            self.data = [end.to_bytes(8, "little") for end in ends]
        elif self.type == _TYPES.CU_GRAPH_NODE_TYPE_MEMSET:
            fill = call("cuGraphMemsetNodeGetParams", handle)
            self.form, self.data = (
                (fill.value, fill.elementSize, fill.width),
                [int(fill.dst).to_bytes(8, "little")],
            )
        elif self.type != _TYPES.CU_GRAPH_NODE_TYPE_EMPTY:
            raise Unrepeatable(f"needs a node that CUDA bars from loops and branches ({self.name})")

    def _read_kernel(self, struct: Any) -> None:
        code, name = cu.cuFuncGetName(struct.func) if int(struct.func) else cu.cuKernelGetName(struct.kern)
        self.name = "kernel" if code else name.decode()
        self.form = tuple(getattr(struct, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ")
        if int(struct.kernelParams):
            places = _words_at(struct.kernelParams)
            self.data = [ctypes.string_at(places[n], size) for n, size in enumerate(_sizes(struct))]
        elif int(struct.extra):
            words = _words_at(struct.extra)
            extra = {
                words[n]: words[n + 1] for n in itertools.takewhile(lambda n: words[n], itertools.count(0, 2))
            }
            self.data = [ctypes.string_at(extra[_BUFFER], _words_at(extra[_BUFFER_SIZE])[0])]

    @property
    def is_cpp(self) -> bool:
        return self.name.startswith("_Z")

    @property
    def written(self) -> list[bytes]:
        """Its operands, without the bytes that are known to mean nothing."""
        return self.data if self.is_cpp else [*map(_without_running_index, self.data)]

    def write(self, handle: Any, data: Sequence[bytearray]) -> None:
        """Give a clone of this node other operands."""
        if self.type == _TYPES.CU_GRAPH_NODE_TYPE_MEMCPY:
            copy = call("cuGraphMemcpyNodeGetParams", handle)
            copy.dstDevice, copy.srcDevice = (int.from_bytes(end, "little") for end in data)
            call("cuGraphMemcpyNodeSetParams", handle, copy)
        elif self.type == _TYPES.CU_GRAPH_NODE_TYPE_MEMSET:
            fill = call("cuGraphMemsetNodeGetParams", handle)
            fill.dst = int.from_bytes(data[0], "little")
            call("cuGraphMemsetNodeSetParams", handle, fill)
        else:
            struct = call("cuGraphKernelNodeGetParams", handle)
            buffers = [ctypes.create_string_buffer(bytes(part)) for part in data]
            places, size = [ctypes.addressof(buffer) for buffer in buffers], ctypes.c_size_t(len(data[0]))
            if int(struct.kernelParams):
                struct.kernelParams = ctypes.addressof(table := (ctypes.c_size_t * len(places))(*places))
            else:
                table = (ctypes.c_size_t * 5)(_BUFFER, places[0], _BUFFER_SIZE, ctypes.addressof(size), 0)
                struct.extra = ctypes.addressof(table)
            call("cuGraphKernelNodeSetParams", handle, struct)


class _Word(NamedTuple):
    node: int
    operand: int
    offset: int


class Captured:
    """Two captures are equal if they do the same to whichever memory they name."""

    def __init__(self, graph: Resource, context: Context, calls: Sequence[Any], keep: object) -> None:
        """`calls` describes the work, if its library can. Its parameters' bytes are then ignored."""
        self.graph, self.context, self._calls, self._keep = graph, context, list(calls), keep
        count = call("cuGraphGetNodes", graph.handle, 0)[1]
        self._nodes = [_Node(handle) for handle in call("cuGraphGetNodes", graph.handle, count)[0]]
        self.names = [node.name for node in self._nodes]
        self._moving: dict[_Word, int] = {}
        self._masked = [[bytearray(part) for part in node.written] for node in self._nodes]

    def find_addresses(self, moves: Callable[[int], bool | None]) -> list[int]:
        """Return the addresses that `moves`. Those for which it gives `None` are no addresses."""
        for n, node in enumerate(self._nodes):
            for operand, part in enumerate(node.written):
                for k, word in enumerate(np.frombuffer(part, np.uint64, len(part) // 8).tolist()):
                    if (verdict := moves(word)) is not None:
                        self._masked[n][operand][8 * k : 8 * k + 8] = bytes([verdict] * 8)
                    if verdict:
                        self._moving[_Word(n, operand, 8 * k)] = word
        return list(self._moving.values())

    def _key(self) -> Any:
        # The structs of a C++ library have padding, so only its plain numbers can be compared.
        numbers = [
            [part for part in parts if not node.is_cpp or len(part) in (4, 8)]
            for node, parts in zip(self._nodes, self._masked)
        ]
        return [(node.name, node.form) for node in self._nodes], [*self._moving], self._calls or numbers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Captured) and self._key() == other._key()

    __hash__ = object.__hash__

    def at(self, addresses: Sequence[int]) -> Resource:
        """Return the work as a graph, with these in the place of what `find_addresses` has returned."""
        changed: dict[int, list[bytearray]] = {}
        for (word, old), new in zip(self._moving.items(), addresses):
            if new != old:
                data = changed.setdefault(
                    word.node, [bytearray(part) for part in self._nodes[word.node].data]
                )
                data[word.operand][word.offset : word.offset + 8] = new.to_bytes(8, "little")
        if not changed:
            return self.graph
        clone = Resource(self.context, call("cuGraphClone", self.graph.handle), "cuGraphDestroy", self)
        for n, data in changed.items():
            node = self._nodes[n]
            node.write(call("cuGraphNodeFindInClone", node.handle, clone.handle), data)
        return clone

    def run(self) -> None:
        with self.context:
            executable = Resource(
                self.context, call("cuGraphInstantiate", self.graph.handle, 0), "cuGraphExecDestroy"
            )
            call("cuGraphLaunch", executable.handle, cu.CU_STREAM_LEGACY)
            call("cuStreamSynchronize", cu.CU_STREAM_LEGACY)
