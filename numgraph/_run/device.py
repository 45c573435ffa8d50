"""What a device must offer, and the choice of one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from numgraph import _checks as check
from numgraph._errors import DeviceError, warn
from numgraph._plan.steps import Call, Program

if TYPE_CHECKING:
    from numgraph._run.placement import Placement

_MOST_STATIC_SHARED = 48 * 1024


class Memory(Protocol):
    """An allocation, freed when the last reference goes."""

    address: int
    nbytes: int


class Stream(Protocol):
    """Work that is done in order. Host arrays are contiguous bytes, untouched until `synchronize`."""

    def upload(self, address: int, data: np.ndarray) -> None: ...
    def download(self, data: np.ndarray, address: int) -> None: ...
    def zero(self, address: int, nbytes: int) -> None: ...
    def follow(self, arrays: Iterable[Any]) -> None:
        """Wait for the default stream, and for the streams that these device arrays name."""

    def lead(self) -> None:
        """Make later work on the default stream wait for what is on this one now."""

    def synchronize(self) -> None: ...
    def abandon(self, must_end: bool) -> None:
        """Make it safe for the process to exit."""


class Runner(Protocol):
    """A program that is ready to run."""

    def launch(self, stream: Any, on: Any = None) -> None:
        """Run in the order of `stream`, and also of another library's stream `on`."""

    def refresh(self, cells: Iterable[int], resized: bool) -> None:
        """Take up the new values of these cells of the placement, and its new number of points."""

    def patch(self, placement: Placement) -> bool:
        """Become another program in place, if only operands differ."""

    def handle(self, what: str | int) -> Any:
        """Return the raw "exec" or "graph" handle, or those of the node with this serial."""


class Device(Protocol):
    #: As `instantiate` takes it.
    label: str

    @property
    def name(self) -> str: ...
    @property
    def processors(self) -> int: ...

    #: The GPU's number, or `None` for the CPU.
    ordinal: int | None
    priorities: range
    most_shared: int
    #: Bytes of the fastest cache that all threads of a launch share.
    cache_bytes: int

    def allocate(self, nbytes: int) -> Memory: ...
    def staging(self, nbytes: int) -> np.ndarray:
        """Return host bytes that streams can reach without waiting."""

    def free_bytes(self) -> int: ...
    def total_bytes(self) -> int: ...
    def stream(self) -> Stream: ...
    def check_reach(self, address: int, what: str) -> None:
        """Refuse the caller's device memory if this device cannot use it."""

    def build(self, placement: Placement, errors: list[BaseException], device_launch: bool) -> Runner:
        """Compile and instantiate. The exceptions of callbacks will be appended to `errors`."""


_warned = False


def open_device(name: Any) -> Device:
    from numgraph._cpu.device import CPU
    from numgraph._cuda.device import open_cuda

    if name is None:
        try:
            return open_cuda(None)
        except NoDeviceError as error:
            global _warned
            if not _warned:
                _warned = True
                message = f"{error}, so numgraph runs on the CPU. Pass device='cpu' to choose that."
                warn(message)
            return CPU
    if check.text(name, "device") == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if match is None:
        raise ValueError(f"device must be 'cuda', 'cuda:<number>' or 'cpu', not {name!r}")
    return open_cuda(None if match[1] is None else int(match[1]))


class NoDeviceError(DeviceError):
    """There is no driver, or no GPU at all."""


def check_launches(program: Program, device: Device) -> None:
    """Refuse what the driver would clamp silently, or report without a name."""
    for step in program.block.walk():
        if not isinstance(step, Call):
            continue
        config, code, problem = step.config, step.launch.code, None
        static = code.static_shared if code else 0
        if (config.priority or 0) not in device.priorities:
            problem = (
                f"priority {config.priority} is outside the range of {device.label}: "
                f"{device.priorities[0]} (most urgent) to {device.priorities[-1]}"
            )
        elif static > _MOST_STATIC_SHARED:
            problem = f"{static} bytes of static shared memory exceed 48 KiB; use dynamic shared memory"
        elif static + config.shared_memory > device.most_shared:
            total = static + config.shared_memory
            problem = f"{total} bytes of shared memory exceed the {device.most_shared} of {device.label}"
        if problem:
            raise launch_error(step, problem)


def launch_error(step: Call, problem: str) -> ValueError:
    return ValueError(f"cannot launch kernel {step.launch.name!r}: {problem}\n  at {step.line}")
