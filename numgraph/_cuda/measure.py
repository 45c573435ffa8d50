"""Time between events, and what a kernel takes of the GPU."""

from __future__ import annotations

import re

from numgraph._compile.entry import build_entry
from numgraph._cuda.device import CudaDevice, Resource
from numgraph._cuda.driver import call
from numgraph._cuda.kernels import function_attribute
from numgraph._cuda.stream import CudaStream
from numgraph._cuda.tiling import layout_of
from numgraph._plan.steps import Call

_WARP = 32


class Events:
    """Two timed events. A stream records them, or the event nodes of a graph do."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        with device:
            self._events = [Resource(device, call("cuEventCreate", 0), "cuEventDestroy") for _ in range(2)]
        self.start, self.stop = (event.handle for event in self._events)

    def record(self, event: object, stream: CudaStream) -> None:
        with self.device:
            call("cuEventRecord", event, stream.handle)

    def seconds(self) -> float:
        """Return the time from `start` to `stop`, both of which must have been reached."""
        with self.device:
            return call("cuEventElapsedTime", self.start, self.stop) / 1e3


def resources(device: CudaDevice, step: Call) -> dict[str, float]:
    """Describe the kernel of a step that an executable holds, and has therefore loaded and configured."""
    code, config, found = step.form.code, step.config, {}
    with device:
        if code is None:
            function = call("cuKernelGetFunction", step.launch.given.kernel.handle)
        else:
            binary = build_entry(step.form, device.link_arch, layout_of(step))
            loaded = device.function(binary, code.options.carveout)
            function = loaded.handle
            found["spill_bytes"] = float(sum(map(int, re.findall(r"(\d+) bytes spill stores", binary.log))))
        blocks = call(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, config.threads, config.shared_memory
        )
        resident = blocks * -(-config.threads // _WARP) * _WARP
        return found | {
            "registers": function_attribute(function, "NUM_REGS"),
            "local_bytes": function_attribute(function, "LOCAL_SIZE_BYTES"),
            "shared_bytes": function_attribute(function, "SHARED_SIZE_BYTES") + config.shared_memory,
            "occupancy": resident / device.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        }
