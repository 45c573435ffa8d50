"""An executable's program and memory, and the transfers around a run."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from numgraph._driver import reentry
from numgraph._errors import GraphError, warn
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind, bytes_at, host_buffer, host_view
from numgraph._graph.blueprint import Blueprint, arrays_in
from numgraph._graph.ops import Pausable
from numgraph._graph.random import STATE, leads_to
from numgraph._kernel.code import RegionCode
from numgraph._optimize.pipeline import lower
from numgraph._optimize.tasks import Surroundings, first_contents
from numgraph._plan import header
from numgraph._plan.host import value_of
from numgraph._plan.steps import Call, Settings
from numgraph._run.assumptions import Assumptions
from numgraph._run.device import Device
from numgraph._run.flight import Flight
from numgraph._run.machine import Machine, first_states
from numgraph._run.mirrors import Mirrors
from numgraph._run.pauses import Pauses, number_of, passes_parameter
from numgraph._run.rebinding import without_loans
from numgraph._run.values import defaults


class State:
    blueprint: Blueprint
    values: dict[str, np.ndarray]
    pauses: Pauses
    _loops: list[Pausable]

    def __init__(
        self,
        blueprint: Blueprint,
        device: Device,
        settings: Settings,
        device_launch: bool,
        progress: bool | None,
    ) -> None:
        self.device, self.settings, self.device_launch = device, settings, device_launch
        self.machine = Machine(device)
        self.flight = Flight(self.machine, progress)
        #: For each outermost loop that has paused, by its number: the passes that it has done.
        self.paused: dict[int, int] = {}
        #: Whether the parameters for those passes are set, so that a whole run must clear them.
        self._has_resumed = False
        #: What an earlier program needs until the run that uses it has ended.
        self._retired: list[Any] = []
        self._error: BaseException | None = None
        #: The random states that have been written since the last run.
        self._restored: set[Storage] = set()
        self.assumptions = Assumptions()
        self.load(blueprint, defaults(blueprint.params))

    @property
    def running(self) -> bool:
        return self.flight.running

    def load(
        self, blueprint: Blueprint, values: dict[str, np.ndarray], resuming: Collection[int] = ()
    ) -> None:
        """Switch to another description, keeping the arrays. A failure changes nothing.

        With `resuming`, the program is what remains when those loops have paused.
        """
        blueprint.check_complete()
        before = getattr(self, "pauses", None)
        pauses = (
            self.pauses
            if before and blueprint is self.blueprint
            else Pauses(without_loans(blueprint.body, self.machine.owned), self.device.limits, before)
        )
        body, loops = pauses.variant(resuming, may_pause=not self.device_launch)
        values = {passes_parameter(n).name: np.zeros(1, np.int64) for n in range(pauses.count)} | values
        used: dict[Any, tuple[ArrayRef, bool]] = {}
        for array, written in arrays_in(*blueprint.body.items):
            if array.storage.foreign:
                used[array.key] = array, written or used.get(array.key, (array, False))[1]
        on_device = [array for array, _ in used.values() if array.storage.kind == StorageKind.DEVICE]
        for array in on_device:
            if array.size:
                self.device.check_reach(array.address, str(array))
        mirrors = Mirrors(array for array, _ in used.values())
        edited = self.assumptions.edited(blueprint.body)
        around = Surroundings(self._contents, edited, lambda: self.device.free_bytes() // 2)
        program = lower(body, self.settings, self.device.limits, mirrors.rename, surroundings=around)
        if self.running and (
            self._must_end()
            or self._loops
            or self.machine.program.sites
            or program.ring
            or len(self._retired) > 64
        ):
            self._finish()
        ends_pause = bool(self.paused) and not self._keeps_pause(pauses)
        if ends_pause and blueprint.graph_serials[0] == self.blueprint.graph_serials[0]:
            warn(
                "this change alters what the paused run has left to do, so that run is forgotten. To keep "
                "it, call sim.resume() before the change."
            )
        earlier = (self.blueprint, self.machine.runner, self.machine.placement) if self.running else None
        try:
            self.machine.load(program, values, self.device_launch)
        finally:
            # Even if the program is refused, the first contents of its new arrays wait behind the run.
            self._retired += [(earlier, list(self.machine.owned.values()))] if earlier else []
        if ends_pause:
            self.paused = {}
        self.blueprint, self.values, self._mirrors = blueprint, values, mirrors
        self.pauses, self._resuming, self._loops = pauses, set(resuming), loops
        self._owners = [array.storage.owner for array in on_device]
        self.writes_bound = next((array for array, written in used.values() if written), None)
        placed = self.machine.placement.bases
        self._copied_back: list[ArrayRef] = [
            array
            for array, written in used.values()
            if written
            and array.storage.kind == StorageKind.HOST
            and array.size
            and mirrors.rename(array).storage in placed
        ]

    def _keeps_pause(self, pauses: Pauses) -> bool:
        """Whether the present pause means the same in another form of the graph."""
        return pauses is self.pauses or (
            pauses.outline == self.pauses.outline
            and pauses.held_back(self.paused) == self.pauses.held_back(self.paused)
        )

    def _contents(self, array: ArrayRef) -> bytes | None:
        """Return the bytes of a table, if the optimiser may rely on them."""
        storage, memory = array.storage, self.machine.owned.get(array.storage)
        if not self.assumptions.trusts(array, memory):
            return None
        if memory is None and not storage.foreign:
            return first_contents(array)
        return self.read(
            ArrayRef(storage, array.address, (array.nbytes,), (1,), np.dtype(np.uint8))
        ).tobytes()

    def check_tables(self, waits: bool) -> None:
        """Lower again if a compiled-in table may have changed. Only a caller who `waits` can read a GPU's."""
        stale = False
        for array, data in self.machine.program.assumed:
            storage, memory = array.storage, self.machine.owned.get(array.storage)
            if storage.foreign or self.assumptions.written:
                unseen = storage.kind == StorageKind.DEVICE and not waits
                if unseen or self._contents(array) != data:
                    self.assumptions.distrust(array, memory)
            stale |= not self.assumptions.trusts(array, memory)
        if stale:
            self.load(self.blueprint, self.values, self._resuming)
        self.assumptions.written = False

    def raw_handle(self, what: str | int) -> Any:
        """Return the raw "exec" or "graph" handle, or those of the node with this serial."""
        self.use_program()
        self.machine.runner.handle(what)
        if what == "exec" and self.machine.channel.ring is not None:
            raise GraphError(
                "nobody would serve the callbacks in this graph's loops and branches if it were launched "
                "by its handle; use sim.start(stream)"
            )
        self.assumptions.unwatched = True
        program = self.machine.program
        regions = (isinstance(s, Call) and isinstance(s.stub.code, RegionCode) for s in program.block.walk())
        if (isinstance(what, int) and any(regions) and self.assumptions.keep_alone(what)) or program.assumed:
            self.load(self.blueprint, self.values)
        return self.machine.runner.handle(what)

    def set(self, changes: dict[str, np.ndarray], reseed: bool = True) -> None:
        values, machine = self.values | changes, self.machine
        seeded = [
            s for s in machine.owned if s.seeding is not None and changes.keys() & s.seeding[0].params.keys()
        ]
        states = {storage: first_states(storage, values)[0] for storage in seeded if reseed}
        states = {storage: first for storage, first in states.items() if not self._keeps(storage, first)}
        machine.set(values, changes)
        self.values = values
        for storage, contents in states.items():
            machine.stream.upload(machine.owned[storage].address, contents)
            self._restored.discard(storage)

    def _keeps(self, storage: Storage, first: np.ndarray) -> bool:
        """Whether random states were just written, and belong to the seed whose states begin as `first`."""
        if storage not in self._restored or not first.size:
            return False
        if np.array_equal(first, first_states(storage, self.values)[0]):
            return True
        if leads_to(first.view(STATE)[0], self.read(storage.whole)[0]):
            return True
        warn(
            f"the random states that were just written to {storage.whole} do not come from this seed, so "
            "they are replaced. To keep them, set the seed before sim.write."
        )
        return False

    def use_program(self, resuming: Collection[int] = ()) -> None:
        if self._resuming != set(resuming):
            self.load(self.blueprint, self.values, resuming)

    def _must_end(self) -> bool:
        """Whether the run in flight must end before another can be queued behind it."""
        flight = self.flight
        return bool(self._copied_back or self.machine.channel.ring or flight.stopping or flight.abandoned)

    def prepare(self, resume: bool, waits: bool) -> None:
        """Get ready for a whole run, or for the rest of a paused one. A stop counts from here on."""
        if self.running and self._must_end():
            self._finish()
        self.flight.stopping = False
        done = self.paused if resume else {}
        self.use_program(done)
        self.check_tables(waits)
        if done or self._has_resumed:
            numbers = range(self.pauses.count)
            self.set({passes_parameter(n).name: np.array([done.get(n, 0)]) for n in numbers})
            self._has_resumed = bool(done)

    def _passes_before(self, number: int) -> int:
        return int(self.values[passes_parameter(number).name][0])

    def _progress(self) -> tuple[int, int | None]:
        before = sum(self._passes_before(number_of(op)) for op in self._loops)
        words = {header.progress_word(op.record) for op in self._loops}
        lengths = [op.length(lambda bound: value_of(bound, self.values)) for op in self._loops]
        total = None if None in lengths else before + sum(filter(None, lengths))
        return before + sum(int(self.machine.channel.words[word]) for word in words), total

    def start(self, on: Any, waits: bool) -> None:
        machine = self.machine
        machine.stream.follow(self._owners)
        for mirror in self._mirrors.all:
            if mirror.storage in machine.placement.bases:
                data = bytes_at(mirror.low, mirror.high - mirror.low).copy()
                machine.stream.upload(machine.placement.bases[mirror.storage] + mirror.offset, data)
        self.flight.launch(on, self._progress if self._loops else None, waits)
        self.paused = {}
        machine.stream.lead()
        self._restored.clear()

    def _finish(self) -> None:
        """Wait, copy NumPy arrays back, and keep any error for the user's next wait."""
        if not self.running:
            self.machine.stream.synchronize()
            return
        interrupt, self._retired = self.flight.wait(), []
        for array in self._copied_back:
            contents = self._download(array, self.machine.placement.address(self._mirrors.rename(array)))
            host_view(array, array.address)[...] = contents
        error = self.machine.take_error()
        self._error = self._error or error
        if self.machine.channel.request:
            self._note_pause(sound=error is None and not self.flight.abandoned)
        if interrupt is not None:
            # Where numgraph happened to be waiting is of no use, and would fill a notebook's screen.
            raise interrupt.with_traceback(None)

    def _note_pause(self, sound: bool) -> None:
        self.machine.channel.reset()
        if self._loops:
            records = self.read(self.pauses.records).tolist()
            self.machine.stream.zero(self.locate(self.pauses.records)[0], self.pauses.records.nbytes)
            self.paused = {
                n: self._passes_before(n) + done for n, done in enumerate(records) if done > 0 and sound
            }

    def close(self, abandon: bool) -> None:
        """Wait for the run in flight, unless the user has stopped it or has had enough."""
        if self.running and (abandon or self.flight.stopping or self.flight.abandoned):
            self.machine.abandon()
            if not self.machine.ends_soon():
                return
        try:
            self.wait()
        except KeyboardInterrupt:
            self.machine.ends_soon()
            raise

    def wait(self) -> None:
        reentry.refuse_inside()
        self._finish()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def locate(self, array: ArrayRef) -> tuple[int, Any]:
        """Return an array's address on the device, and what keeps it alive."""
        storage = array.storage
        if storage.kind == StorageKind.DEVICE:
            if array.size:
                self.device.check_reach(array.address, str(array))
            self.machine.stream.follow([storage.owner])
            return array.address, storage.owner
        memory = self.machine.memory_of(storage, self.values)
        return memory.address + array.address, memory

    def _download(self, array: ArrayRef, address: int) -> np.ndarray:
        """Fetch every byte that `array` spans, and lay the array over them."""
        data, contents = host_buffer(array)
        self.machine.stream.download(data, address + array.span[0] - array.address)
        self.machine.stream.synchronize()
        return contents

    def read(self, array: ArrayRef) -> np.ndarray:
        if array.storage.kind == StorageKind.HOST:
            return host_view(array, array.address).copy()
        contents = self._download(array, self.locate(array)[0])
        return contents if array.layout != "A" else contents.copy()

    def write(self, array: ArrayRef, data: np.ndarray) -> None:
        if array.storage.kind == StorageKind.HOST:
            host_view(array, array.address)[...] = data
            return
        self.assumptions.written = True
        if array.storage.seeding is not None:
            self._restored.add(array.storage)
        address, (low, high) = self.locate(array)[0], array.span
        order: Any = array.layout
        contents = (
            self._download(array, address) if order == "A" else np.empty(array.shape, array.dtype, order)
        )
        contents[...] = data
        span = bytes_at(contents.ctypes.data + low - array.address, high - low, contents)
        self.machine.stream.upload(address + low - array.address, span)
        self.machine.stream.synchronize()

    def reset(self) -> None:
        if self.writes_bound is not None:
            raise GraphError(
                f"the graph writes the caller's {self.writes_bound}, whose first contents it does not have. "
                "Restore it with sim.write, or let the graph own it: g.array(data)."
            )
        self.wait()
        self.assumptions.written, self.paused = True, {}
        self._restored.clear()
        current: dict[int, Storage] = {}
        for storage, memory in list(self.machine.owned.items()):
            # After an update from another graph, that graph's first contents count.
            if memory.address not in current or storage.graph_serial in self.blueprint.graph_serials:
                current[memory.address] = storage
        for storage in current.values():
            self.machine.initialize(storage, self.machine.owned[storage], self.values)
        self.machine.stream.synchronize()
