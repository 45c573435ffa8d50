"""A very large launch, in which each real block does the work of several, equals the plain one."""

import numpy as np
import pytest
from numba import cuda

import numgraph as ng
from kernels import gray_scott
from numgraph._compile.entry import UNTILED, link_entry
from numgraph._cuda.tiling import tile_of
from numgraph._plan.planner import plan
from numgraph._plan.steps import Call, Settings

SIZE = 2**22


@cuda.jit
def label(out, source):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = source[i] + 3 * cuda.blockIdx.x + cuda.gridDim.x


def labelling(in_place):
    with ng.Graph() as g:
        out = g.zeros(SIZE + 5, np.int32, name="out")
        label[SIZE // 256 + 4, 256](out, out if in_place else g.zeros(out.shape, out.dtype))
    return g


def first_launch(graph):
    return next(s for s in plan(graph._blueprint().body, Settings()).block.walk() if isinstance(s, Call))


def test_only_large_launches_on_separate_arrays_are_tiled():
    assert tile_of(first_launch(labelling(False))) == (2, 1, 1)
    assert tile_of(first_launch(labelling(True))) == UNTILED
    assert tile_of(first_launch(gray_scott.build(1024, 1))) == UNTILED
    step = first_launch(gray_scott.build(2048, 1))
    assert link_entry(step.form, "sm_90", "ptx", tile_of(step)).data.count(b"st.global") == 2 * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_the_kernel_sees_its_own_launch(device, in_place):
    with labelling(in_place).instantiate(device) as sim:
        sim.run()
        np.testing.assert_array_equal(sim.read("out"), 3 * (np.arange(SIZE + 5) // 256) + SIZE // 256 + 4)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2048, 2110])
def test_gray_scott_keeps_its_bits(size):
    state = [cuda.to_device(array) for array in gray_scott.first_state(size) * 2]
    expected = gray_scott.numba_loop(state, 31, 0.03, 0.06)[1].copy_to_host()
    for strategy in ("update", "batch"):
        result = ng.sweep(gray_scott.build(size, 31), {"feed": [0.05, 0.03]}, ["v"], strategy=strategy)
        np.testing.assert_array_equal(result.v[1], expected)
