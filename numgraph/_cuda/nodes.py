"""Every kind of CUDA graph node but kernels and conditionals.

A node has `fixed`, which an executable cannot change in place, and `operands`, which it can.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from numgraph._cuda.device import CudaDevice
from numgraph._driver import interop
from numgraph._driver.calls import call, cu
from numgraph._driver.capture import StreamCapture
from numgraph._driver.context import Resource
from numgraph._errors import DeviceError
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage
from numgraph._plan.steps import Host, Memcpy, Memset, Plain, Predicate, Step, stride_of
from numgraph._run.channel import Channel
from numgraph._run.placement import Placement
from numgraph._run.view import View

_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Shared:
    """What the nodes of one executable have in common."""

    def __init__(self, device: CudaDevice, batched: bool, channel: Channel) -> None:
        self.device, self.batched, self.channel = device, batched, channel
        self.functions: list[Any] = []
        self.captured: dict[Any, Resource] = {}
        #: Memory that stands in for allocation nodes of a kind that this driver lacks.
        self.set_aside: dict[Storage, Any] = {}


class Node:
    """An empty node, and the base of the others."""

    node: Any
    fixed: Any = None

    def __init__(self, step: Any, shared: Shared) -> None:
        self.step, self.shared, self.device = step, shared, shared.device

    def pack(self, placement: Placement, predicates: Mapping[Predicate, int]) -> None:
        self.placement = placement

    def operands(self) -> Any:
        return None

    def add(self, graph: Any, deps: list[Any]) -> Any:
        return call("cuGraphAddEmptyNode", graph, deps, len(deps))

    def set(self, executable: Any) -> None:
        raise DeviceError("this node cannot be updated in place")

    def addresses(self, *arrays: ArrayRef) -> list[Any]:
        return [(self.placement.address(array), array.form) for array in arrays]


def _copy_struct(dst: int, src: int, nbytes: int) -> Any:
    struct = cu.CUDA_MEMCPY3D()
    struct.srcMemoryType = struct.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    struct.dstDevice, struct.srcDevice = dst, src
    struct.WidthInBytes, struct.Height, struct.Depth = nbytes, 1, 1
    return struct


class MemcpyNode(Node):
    def operands(self) -> Any:
        return (
            self.placement.address(self.step.dst),
            self.placement.address(self.step.src),
            self.step.dst.nbytes,
        )

    def add(self, graph: Any, deps: list[Any]) -> Any:
        return call(
            "cuGraphAddMemcpyNode",
            graph,
            deps,
            len(deps),
            _copy_struct(*self.operands()),
            self.device.context,
        )

    def set(self, executable: Any) -> None:
        call(
            "cuGraphExecMemcpyNodeSetParams",
            executable,
            self.node,
            _copy_struct(*self.operands()),
            self.device.context,
        )


class MemsetNode(Node):
    def operands(self) -> Any:
        return self.placement.address(self.step.dst), self.step.pattern, self.step.dst.nbytes

    def _struct(self) -> Any:
        address, pattern, nbytes = self.operands()
        struct = cu.CUDA_MEMSET_NODE_PARAMS()
        struct.dst, struct.value, struct.elementSize = (
            address,
            int.from_bytes(pattern, "little"),
            len(pattern),
        )
        struct.width, struct.height = nbytes // len(pattern), 1
        return struct

    def add(self, graph: Any, deps: list[Any]) -> Any:
        return call("cuGraphAddMemsetNode", graph, deps, len(deps), self._struct(), self.device.context)

    def set(self, executable: Any) -> None:
        call("cuGraphExecMemsetNodeSetParams", executable, self.node, self._struct(), self.device.context)


class HostNode(Node):
    def operands(self) -> Any:
        op = self.step.op
        # The function that CUDA calls keeps its step, which decides the order and the form of the arguments.
        forms = [
            id(each.value)
            if isinstance(each, ops.Constant)
            else (isinstance(each, ArrayRef), getattr(each, "weak", None))
            for each in op.operands
        ]
        return id(op.fn), forms, self.addresses(*self.step.arrays)

    def add(self, graph: Any, deps: list[Any]) -> Any:
        step, channel = self.step, self.shared.channel
        buffers = [self.device.staging(array.nbytes) for array in self.step.arrays]
        for buffer, array in zip(buffers, self.step.arrays):
            if array.size:
                struct = _copy_struct(buffer.ctypes.data, self.placement.address(array), array.nbytes)
                deps = [call("cuGraphAddMemcpyNode", graph, deps, len(deps), struct, self.device.context)]
        function = _HOST_FUNCTION(lambda _: channel.invoke(step, buffers))
        self.shared.functions.append(function)
        struct = cu.CUDA_HOST_NODE_PARAMS()
        # ctypes.cast would tie the function into a cycle, and so keep its buffers until the next collection.
        struct.fn = cu.CUhostFn(ctypes.c_void_p.from_buffer(function).value)
        return call("cuGraphAddHostNode", graph, deps, len(deps), struct)


class EventNode(Node):
    def __init__(self, step: Plain, shared: Shared) -> None:
        super().__init__(step, shared)
        assert isinstance(step.op, ops.Record | ops.Wait)
        self.event = interop.event_handle(step.op.event)
        self.fixed = "EventRecordNode" if isinstance(step.op, ops.Record) else "EventWaitNode"

    def operands(self) -> Any:
        return int(self.event)

    def add(self, graph: Any, deps: list[Any]) -> Any:
        return call("cuGraphAdd" + self.fixed, graph, deps, len(deps), self.event)

    def set(self, executable: Any) -> None:
        call(f"cuGraphExec{self.fixed}SetEvent", executable, self.node, self.event)


class AllocateNode(Node):
    def __init__(self, step: Plain, shared: Shared) -> None:
        super().__init__(step, shared)
        assert isinstance(step.op, ops.Allocate)
        self.op, self.storage = step.op, step.op.array.storage
        self.fixed = self.storage

    def _struct(self) -> Any:
        op, locations = self.op, cu.CUmemLocationType
        home = self.device.ordinal if op.device is None else op.device
        count = call("cuDeviceGetCount")
        for ordinal in (home, *op.peer_access):
            if ordinal >= count:
                raise ValueError(
                    f"{op.array} is allocated for cuda:{ordinal}, but this machine has {count} GPUs"
                )
        struct = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
        struct.bytesize = stride_of(self.storage)
        kind = "MANAGED" if op.memory_type == "managed" else "PINNED"
        struct.poolProps.allocType = getattr(cu.CUmemAllocationType, "CU_MEM_ALLOCATION_TYPE_" + kind, 0)
        on_host = op.memory_type == "host"
        struct.poolProps.location.type = (
            locations.CU_MEM_LOCATION_TYPE_HOST if on_host else locations.CU_MEM_LOCATION_TYPE_DEVICE
        )
        struct.poolProps.location.id = 0 if on_host else home
        accessors = []
        for ordinal in sorted({self.device.ordinal or 0, *op.peer_access} - (set() if on_host else {home})):
            accessor = cu.CUmemAccessDesc()
            accessor.location.type, accessor.location.id = locations.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
            accessor.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            accessors.append(accessor)
        if accessors:
            struct.accessDescs, struct.accessDescCount = accessors, len(accessors)
        return struct

    def add(self, graph: Any, deps: list[Any]) -> Any:
        struct = self._struct()
        try:
            node = call("cuGraphAddMemAllocNode", graph, deps, len(deps), struct)
        except DeviceError:
            if self.op.memory_type == "device":
                raise
            # Not every driver has nodes for host and managed memory.
            memory = self.shared.set_aside.setdefault(
                self.storage, self.device.allocate(self.storage.nbytes, self.op.memory_type)
            )
            self.placement.bases[self.storage] = memory.address
            return super().add(graph, deps)
        self.placement.bases[self.storage] = int(struct.dptr)
        return node


class FreeNode(Node):
    def operands(self) -> Any:
        return self.step.op.array.storage

    def add(self, graph: Any, deps: list[Any]) -> Any:
        if self.operands() in self.shared.set_aside:
            return super().add(graph, deps)
        return call("cuGraphAddMemFreeNode", graph, deps, len(deps), self.placement.bases[self.operands()])


class CaptureNode(Node):
    def operands(self) -> Any:
        return id(self.step.op.fn), tuple(self.addresses(*self.step.op.operands))

    def _capture(self) -> Resource:
        device, op = self.device, self.step.op
        capture = StreamCapture(device)
        views = [
            View(a, self.placement.address(a), device.ordinal, self.placement.keep, lambda: None)
            for a in op.operands
        ]
        offered = interop.CaptureStream(capture.stream)
        with interop.private_cupy_memory(offered) as pool:
            capture.begin()
            try:
                returned = op.fn(offered, *views)
            finally:
                idle, captured = capture.is_idle(), capture.end()
        name = getattr(op.fn, "__name__", op.fn)
        if captured is None:
            raise DeviceError(
                f"the work of {name!r} could not be captured ({capture.failure}); "
                "it must not wait for the GPU"
            )
        if idle:
            raise DeviceError(
                f"{name!r} put no work on the stream that it was given, so its work would not repeat"
            )
        captured.keep = returned, pool, capture
        return captured

    def add(self, graph: Any, deps: list[Any]) -> Any:
        key = self.operands()
        if key not in self.shared.captured:
            self.shared.captured[key] = self._capture()
        return call("cuGraphAddChildGraphNode", graph, deps, len(deps), self.shared.captured[key].handle)


class LibraryNode(Node):
    def operands(self) -> Any:
        return id(self.step.op.work), tuple(map(self.placement.address, self.step.op.pointers))

    def add(self, graph: Any, deps: list[Any]) -> Any:
        key, work = self.operands(), self.step.op.work
        if work.context.ordinal != self.device.ordinal:
            raise DeviceError(
                f"CuPy's or PyTorch's work was recorded on {work.context.label}, and runs only there"
            )
        if key not in self.shared.captured:
            self.shared.captured[key] = work.at(key[1])
        return call("cuGraphAddChildGraphNode", graph, deps, len(deps), self.shared.captured[key].handle)


_BY_TYPE: dict[type, type[Node]] = {
    Memcpy: MemcpyNode,
    Memset: MemsetNode,
    Host: HostNode,
    ops.Record: EventNode,
    ops.Wait: EventNode,
    ops.Allocate: AllocateNode,
    ops.Free: FreeNode,
    ops.Capture: CaptureNode,
    ops.Library: LibraryNode,
}


def node_for(step: Step, shared: Shared) -> Node:
    if isinstance(step, Plain) and isinstance(step.op, ops.Allocate | ops.Free) and shared.batched:
        return Node(step, shared)
    return _BY_TYPE.get(type(step.op) if isinstance(step, Plain) else type(step), Node)(step, shared)
