"""A large launch, whose real blocks do the work of several or count down, equals the plain one."""

import numpy as np
import pytest
from numba import cuda

import numgraph as ng
from kernels import gray_scott
from numgraph._cuda.tiling import layout_of
from numgraph._kernel.entry import DIRECT, Layout, link_entry
from numgraph._plan.planner import plan
from numgraph._plan.steps import Call, Settings
from numgraph._plan.traits import traits_of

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
    assert layout_of(first_launch(labelling(False))) == Layout((2, 1, 1), reversible=True)
    assert layout_of(first_launch(labelling(True))) == Layout(reversible=True)
    assert layout_of(first_launch(gray_scott.build(512, 1))) == DIRECT
    step = first_launch(gray_scott.build(2048, 1))
    assert link_entry(step.form, "sm_90", "ptx", layout_of(step)).data.count(b"st.global") == 2 * 4


@cuda.jit
def take_turns(turn):
    if cuda.threadIdx.x == 0:
        while cuda.atomic.add(turn, 0, 0) != cuda.blockIdx.x:
            pass
        cuda.atomic.add(turn, 0, 1)


def test_a_dropped_bounds_check_is_no_loop():
    g = ng.Graph()
    g.fill(g.zeros(SIZE)[::2], 0.1)
    assert not traits_of(first_launch(g), lambda array: True).loops


def test_blocks_that_wait_for_earlier_ones_keep_their_order():
    with ng.Graph() as g:
        take_turns[SIZE // 256, 256](g.zeros(1, np.int32))
    assert layout_of(first_launch(g)) == DIRECT


@pytest.mark.parametrize("in_place", [False, True])
def test_the_kernel_sees_its_own_launch(device, in_place):
    with labelling(in_place).instantiate(device) as sim:
        sim.run()
        np.testing.assert_array_equal(sim.read("out"), 3 * (np.arange(SIZE + 5) // 256) + SIZE // 256 + 4)


@cuda.jit
def locate(out, offset):
    x, y, z = cuda.grid(3)
    out[z, y, x] += offset + cuda.blockIdx.x + 100 * cuda.blockIdx.y + 10_000 * cuda.blockIdx.z


@pytest.mark.parametrize("strategy", ["update", "batch"])
@pytest.mark.parametrize("grid", [(6, 23, 31), (5, 26, 33), (7, 21, 29), (18, 30, 31)])
def test_blocks_keep_their_indices_in_either_direction(device, strategy, grid):
    with ng.Graph() as g:
        out, offset = (
            g.zeros((grid[2], 8 * grid[1], 32 * grid[0]), np.int32, name="out"),
            g.param("offset", 0),
        )
        for t in g.loop(3):
            locate[grid, (32, 8)](out, offset)
    assert layout_of(first_launch(g)).reversible
    result = ng.sweep(g, {"offset": range(4)}, ["out"], device=device, strategy=strategy)
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(
        result.out, [3 * (n + x // 32 + 100 * (y // 8) + 10_000 * z) for n in range(4)]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1100, 2048, 2110])
def test_gray_scott_keeps_its_bits(size):
    state = [cuda.to_device(array) for array in gray_scott.first_state(size) * 2]
    expected = gray_scott.numba_loop(state, 31, 0.03, 0.06)[1].copy_to_host()
    for strategy in ("update", "batch"):
        result = ng.sweep(gray_scott.build(size, 31), {"feed": [0.05, 0.03]}, ["v"], strategy=strategy)
        np.testing.assert_array_equal(result.v[1], expected)
