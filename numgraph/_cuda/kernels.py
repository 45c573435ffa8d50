"""Kernel nodes: their functions, their launch attributes, and their kept parameter structs."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numgraph._compile.entry import build_entry
from numgraph._compile.form import Form
from numgraph._config import LaunchConfig
from numgraph._cuda.device import CudaDevice, Resource
from numgraph._cuda.driver import call, cu
from numgraph._plan.steps import Call, Entry, Gate, Step
from numgraph._run.device import launch_error
from numgraph._run.placement import Parameters, Placement

_PORTABLE_CLUSTER = 8
_ONE_THREAD, _ONE_BLOCK = LaunchConfig(1, 1), LaunchConfig(1, 512)


def _is_foreign(step: Step) -> bool:
    return isinstance(step, Call) and step.launch.code is None


def load_functions(device: CudaDevice, steps: Iterable[Step]) -> dict[int, Resource]:
    """Compile and load the entries of `steps`, by the identity of their forms."""
    forms = {id(step.form): step.form for step in steps if isinstance(step, Entry) and not _is_foreign(step)}

    def build(form: Form) -> Any:
        return build_entry(form, device.link_arch)

    if len(forms) > 2:
        with ThreadPoolExecutor(min(len(forms), os.cpu_count() or 1)) as pool:
            binaries = list(pool.map(build, forms.values()))
    else:
        binaries = list(map(build, forms.values()))
    return {
        key: device.function(binary, form.code.options.carveout if form.code else None)
        for (key, form), binary in zip(forms.items(), binaries)
    }


def function_attribute(function: Any, name: str, value: int | None = None) -> int:
    attribute = getattr(cu.CUfunction_attribute, "CU_FUNC_ATTRIBUTE_" + name)
    if value is None:
        return call("cuFuncGetAttribute", attribute, function)
    call("cuFuncSetAttribute", function, attribute, value)
    return value


class KernelNode:
    node: Any
    parameters: Parameters

    def __init__(
        self, step: Entry, device: CudaDevice, functions: Mapping[int, Resource], checked: set[Any]
    ) -> None:
        self.step = step
        self.loaded = functions.get(id(step.form))
        if isinstance(step, Call) and self.loaded is None:
            self.function = call("cuKernelGetFunction", step.launch.given.kernel.handle)
        else:
            assert self.loaded is not None
            self.function = self.loaded.handle
        self.config = (
            step.config if isinstance(step, Call) else _ONE_BLOCK if step.form.batched else _ONE_THREAD
        )
        code, config = step.form.code, self.config
        self.cooperative = config.cooperative or bool(code and code.cooperative)
        #: What an executable cannot change in place.
        self.fixed = config.priority or 0, config.cluster, config.cluster_policy, self.cooperative
        if isinstance(step, Call) and (key := (int(self.function), config)) not in checked:
            checked.add(key)
            self._allow(step, device)

    def _allow(self, step: Call, device: CudaDevice) -> None:
        """Set the function attributes that the launch needs, and refuse a launch that cannot work."""
        function, config, code = self.function, self.config, step.form.code
        if config.threads > (most := function_attribute(function, "MAX_THREADS_PER_BLOCK")):
            raise launch_error(step, f"it can run at most {most} threads in a block, not {config.threads}")
        if config.shared_memory > function_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            function_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", config.shared_memory)
        if code is not None and code.options.carveout is not None:
            function_attribute(function, "PREFERRED_SHARED_MEMORY_CARVEOUT", code.options.carveout)
        if (config.cluster or config.cluster_policy) and device.capability < (9, 0):
            raise launch_error(
                step, f"clusters need compute capability 9.0, and {device.name} has {device.capability}"
            )
        if config.cluster and math.prod(config.cluster) > _PORTABLE_CLUSTER:
            function_attribute(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if self.cooperative:
            each = call(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, config.threads, config.shared_memory
            )
            if (blocks := math.prod(config.grid)) > each * device.processors:
                problem = f"a cooperative launch needs its {blocks} blocks at once, and only {each * device.processors} fit"
                raise launch_error(step, problem)

    def pack(self, placement: Placement, gates: Mapping[Gate, int]) -> None:
        self.parameters = Parameters(self.step.words, placement, gates, placement.cells, placement.points)
        struct = self.struct = cu.CUDA_KERNEL_NODE_PARAMS()
        struct.func, struct.sharedMemBytes = self.function, self.config.shared_memory
        struct.gridDimX, struct.gridDimY, struct.gridDimZ = self.config.grid
        struct.blockDimX, struct.blockDimY, struct.blockDimZ = self.config.block
        struct.kernelParams = self.parameters.address
        self.resize(int(placement.points[0]))

    def resize(self, points: int) -> None:
        if isinstance(self.step, Call) and self.step.form.batched:
            self.struct.gridDimZ = self.config.grid[2] * points

    def operands(self) -> Any:
        return int(self.function), self.config, self.parameters.values()

    def add(self, graph: Any, deps: list[Any]) -> Any:
        node = call("cuGraphAddKernelNode", graph, deps, len(deps), self.struct)
        config = self.config

        def set_attribute(name: str, value: Any) -> None:
            call(
                "cuGraphKernelNodeSetAttribute",
                node,
                getattr(cu.CUkernelNodeAttrID, "CU_LAUNCH_ATTRIBUTE_" + name),
                value,
            )

        if config.priority:
            (value := cu.CUkernelNodeAttrValue()).priority = config.priority
            set_attribute("PRIORITY", value)
        if config.cluster:
            value = cu.CUkernelNodeAttrValue()
            value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = config.cluster
            set_attribute("CLUSTER_DIMENSION", value)
        if config.cluster_policy:
            policy = getattr(
                cu.CUclusterSchedulingPolicy, "CU_CLUSTER_SCHEDULING_POLICY_" + config.cluster_policy.upper()
            )
            (value := cu.CUkernelNodeAttrValue()).clusterSchedulingPolicyPreference = policy
            set_attribute("CLUSTER_SCHEDULING_POLICY_PREFERENCE", value)
        if self.cooperative:
            (value := cu.CUkernelNodeAttrValue()).cooperative = 1
            set_attribute("COOPERATIVE", value)
        return node

    def set(self, executable: Any) -> None:
        call("cuGraphExecKernelNodeSetParams", executable, self.node, self.struct)
