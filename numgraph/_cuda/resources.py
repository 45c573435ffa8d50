"""What a kernel takes of the GPU: registers, memory and occupancy."""

from __future__ import annotations

import re

from numgraph._cuda.device import CudaDevice
from numgraph._cuda.kernels import function_attribute
from numgraph._driver.calls import call
from numgraph._kernel.entry import build_entry
from numgraph._plan.steps import Call

_WARP = 32


def resources(device: CudaDevice, step: Call) -> dict[str, float]:
    """Describe the kernel of a step that an executable holds, and has therefore loaded and configured."""
    code, config, found = step.stub.code, step.config, {}
    with device:
        if code is None:
            function = call("cuKernelGetFunction", step.launch.given.kernel.handle)
        else:
            binary = build_entry(step.stub, device.limits.arch)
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
            "occupancy": resident / device.limits.rates.threads,
        }
