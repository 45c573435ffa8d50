"""Numba's less usual launches: forall, its runtime, enums and starred arguments."""

import enum

import numpy as np
import pytest
from numba import cuda
from numba.cuda import config
from small_kernels import first_element

import numgraph as ng


def test_forall_keeps_to_launch_bounds(device):
    @cuda.jit(launch_bounds=128)
    def kernel(u):
        u[0] = cuda.blockDim.x

    assert first_element(kernel.forall(1000), device) == 128


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 24])
def test_forall_takes_numbas_block(width):
    @cuda.jit
    def kernel(u):
        kept = cuda.local.array(width, np.float64)
        for n in range(width):
            kept[n] = u[n + 1]
        for _ in range(int(u[1])):
            for n in range(width):
                kept[n] = kept[n] * kept[(n + 1) % width] + 1
        for n in range(width):
            u[n + 100] = kept[n]
        u[0] = cuda.blockDim.x

    plain = cuda.to_device(np.zeros(1000))
    kernel.forall(1000)(plain)
    assert first_element(kernel.forall(1000), "cuda") == plain[0]


def test_with_numbas_runtime_a_kernel_that_allocates_nothing_runs_anywhere(device, monkeypatch):
    @cuda.jit
    def kernel(u):
        part = u[:2]
        part[0] = 7

    monkeypatch.setattr(config, "CUDA_ENABLE_NRT", True, raising=False)
    assert first_element(kernel[1, 1], device) == 7
    assert ng.compile(kernel, "void(float64[::1])", arch="sm_90").cubin


def test_with_numbas_runtime_a_kernel_allocates_on_a_gpu(device, monkeypatch):
    @cuda.jit
    def kernel(u):
        u[0] = np.full(5, 3.0).sum()

    monkeypatch.setattr(config, "CUDA_ENABLE_NRT", True, raising=False)
    if device == "cuda":
        assert first_element(kernel[1, 1], device) == 15
    else:
        assert b"malloc" in ng.compile(kernel, "void(float64[::1])", arch="sm_90").cubin
        with pytest.raises(ng.CompileError, match="to allocate arrays"):
            first_element(kernel[1, 1])


class Fluid(enum.Enum):
    WATER = (998.0, 1.0)
    AIR = (1.25, 0.018)


def test_an_enum_of_tuples_and_starred_arguments(device):
    @cuda.jit
    def kernel(u, fluid, *terms):
        u[0] = fluid.value[0] + terms[1]

    assert first_element(lambda u: kernel[1, 1](u, Fluid.AIR, (1.0, 2.0)), device) == 3.25
    with pytest.raises(TypeError, match=r"takes \*terms as one tuple"):
        first_element(lambda u: kernel[1, 1](u, Fluid.AIR, 1.0, 2.0))
    with pytest.raises(TypeError, match="by position only"):
        first_element(lambda u: kernel[1, 1](u, fluid=Fluid.AIR))
