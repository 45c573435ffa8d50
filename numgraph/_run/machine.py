"""A program on a device, with its memory and its stream. Executables and sweeps are built on this."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Collection, Mapping, MutableMapping

import numpy as np

from numgraph._errors import OutOfMemoryError
from numgraph._graph import ops
from numgraph._graph.arrays import Storage, StorageKind
from numgraph._graph.random import seeded_states
from numgraph._kernel.faults import STATUS
from numgraph._plan import host
from numgraph._plan.steps import Host, Plain, Program, stride_of
from numgraph._run.device import Device, Memory, Runner, check_launches
from numgraph._run.faults import exception_for
from numgraph._run.placement import Placement

#: The value of each parameter, as an array: of one element, or of one for each point of a batch.
Values = Mapping[str, np.ndarray]

_machines: weakref.WeakSet[Machine] = weakref.WeakSet()


@atexit.register
def _abandon_all() -> None:
    for machine in list(_machines):
        # A Python callback must not start once the interpreter has gone.
        steps = machine.program.block.walk() if hasattr(machine, "placement") else ()
        machine.stream.abandon(any(isinstance(step, Host) for step in steps))


def first_states(storage: Storage, values: Values) -> np.ndarray:
    """Return the bytes of a storage of random states, a row for each seed."""
    assert storage.seeding is not None
    seed, first = storage.seeding
    seeds, faults = host.evaluate(seed, values)
    if np.any(faults):
        raise ValueError(f"the seed {seed} overflows or divides by zero")
    return seeded_states(seeds, storage.layout[0][0], first).view(np.uint8)


class Machine:
    runner: Runner
    placement: Placement

    def __init__(
        self, device: Device, capacity: int = 1, owned: MutableMapping[Storage, Memory] | None = None
    ) -> None:
        self.device, self.capacity = device, capacity
        self.stream = device.stream()
        #: The memory of the graph's own arrays. It lasts from one program to the next.
        self.owned = weakref.WeakKeyDictionary() if owned is None else owned
        #: The exceptions of callbacks, until they are raised.
        self.errors: list[BaseException] = []
        self._scratch: Memory | None = None
        self._users: dict[str, list[int]] = {}
        _machines.add(self)

    @property
    def program(self) -> Program:
        return self.placement.program

    def memory_of(self, storage: Storage, values: Values) -> Memory:
        """Return the memory of an owned storage, giving it its first contents if it is new."""
        if storage not in self.owned:
            memory = self.device.allocate(storage.nbytes)
            self.initialize(storage, memory, values)
            self.owned[storage] = memory
        return self.owned[storage]

    def initialize(self, storage: Storage, memory: Memory, values: Values) -> None:
        contents = storage.initial if storage.seeding is None else first_states(storage, values)[0]
        if contents is None:
            self.stream.zero(memory.address, storage.nbytes)
        else:
            self.stream.upload(memory.address, contents)

    def load(self, program: Program, values: Values, device_launch: bool = False) -> None:
        """Make `program` the one that runs: in place if only operands differ. A failure changes nothing."""
        check_launches(program, self.device)
        owned = {s: self.memory_of(s, values) for s in program.storages if s.kind == StorageKind.OWNED}
        # Allocation nodes serve one point on a GPU. Elsewhere their memory is set aside beforehand.
        by_nodes = self.device.limits.allocation_nodes and not program.settings.batched
        if by_nodes:
            self._check_allocations(program)
        offsets, size = {}, 0
        for storage in program.storages:
            if storage.kind == StorageKind.SCRATCH or (
                storage.kind == StorageKind.ALLOCATED and not by_nodes
            ):
                size += -size % 256 if storage.nbytes > 2048 else 0
                offsets[storage], size = size, size + stride_of(storage) * self.capacity
        scratch = (
            self._scratch if self._scratch and self._scratch.nbytes == size else self.device.allocate(size)
        )
        bases = {storage: memory.address for storage, memory in owned.items()}
        bases |= {storage: scratch.address + offset for storage, offset in offsets.items()}
        placement = Placement(program, bases, (scratch, *owned.values()), self.capacity)
        for position, expr in enumerate(program.cells):
            host.write_cells(placement.cells[position : position + 1], expr, values)
        if not (hasattr(self, "runner") and self.runner.patch(placement)):
            self.runner = self.device.build(placement, self.errors, device_launch)
        self.placement, self._scratch, self._users = placement, scratch, {}
        for position, expr in enumerate(program.cells):
            for name in expr.params:
                self._users.setdefault(name, []).append(position)
        self.clear_status()

    def _check_allocations(self, program: Program) -> None:
        """CUDA looks for the memory of an allocation node only when the graph runs."""
        live: dict[Storage, int] = {}
        most = 0
        for op in (step.op for step in program.block.steps if isinstance(step, Plain)):
            if (
                isinstance(op, ops.Allocate)
                and op.memory_type == "device"
                and op.device in (None, self.device.ordinal)
            ):
                live[op.array.storage] = op.array.nbytes
                most = max(most, sum(live.values()))
            elif isinstance(op, ops.Free):
                live.pop(op.array.storage, None)
        if most and most > self.device.total_bytes():
            raise OutOfMemoryError(
                f"{self.device.label} is out of memory: there is no room for the {most:,} bytes of g.allocate"
            )

    def set(self, values: Values, changed: Collection[str], points: int | None = None) -> None:
        """Take up new values of the `changed` parameters, touching only the nodes that use them."""
        placement, stale = self.placement, []
        for position in {position for name in changed for position in self._users.get(name, ())}:
            cell = placement.cells[position : position + 1]
            before = cell.tobytes()
            host.write_cells(cell, placement.program.cells[position], values)
            if cell.tobytes() != before:
                stale.append(position)
        resized = points is not None and points != placement.points[0]
        if points is not None:
            placement.points[0] = points
        if stale or resized:
            self.runner.refresh(stale, resized)

    def clear_status(self) -> None:
        if self.program.sites:
            self.stream.zero(self.placement.bases[self.program.status], STATUS.itemsize * self.capacity)

    def take_error(self) -> BaseException | None:
        """After a wait: return the first thing that went wrong since the last call, and forget it."""
        errors = list(self.errors)
        self.errors.clear()
        if self.program.sites:
            status = np.zeros(1, STATUS)
            self.stream.download(status.view(np.uint8), self.placement.bases[self.program.status])
            self.stream.synchronize()
            if status[0]["code"]:
                self.clear_status()
                errors.insert(0, exception_for(status[0], self.program.sites))
        for later in errors[1:]:
            errors[0].add_note(f"The run also met: {later!r}")
        return errors[0] if errors else None
