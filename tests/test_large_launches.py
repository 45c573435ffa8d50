"""A large launch, whose real blocks do the work of several or count down, equals the plain one."""

import dataclasses

import numpy as np
import pytest
from cards import HOPPER
from numba import cuda

import numgraph as ng
from kernels import gray_scott
from numgraph._cpu.device import CPU
from numgraph._kernel.entry import link_entry
from numgraph._optimize.pipeline import lower
from numgraph._plan.steps import Call, Settings

SIZE = 2**22


@cuda.jit
def label(out, source):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = source[i] + 3 * cuda.blockIdx.x + cuda.gridDim.x


def labelling(source):
    with ng.Graph() as g:
        whole = g.zeros(SIZE + 6, np.int32)
        out = g.bind(whole[:-1], name="out")
        sources = {"apart": g.zeros(out.shape, out.dtype), "same": out, "overlapping": whole}
        label[SIZE // 256 + 4, 256](out, sources[source])
    return g


def notes(graph, **options):
    with graph.instantiate("cpu", **options) as sim:
        table = sim.explain()
    assert list(table.columns) == ["node", "how", "notes"]
    assert set(table.how) == {"alone"}
    return table.notes[0]


def test_only_large_launches_on_arrays_that_stay_apart_are_tiled():
    assert notes(labelling("apart")).endswith("cache. Each block does the work of 2.")
    assert notes(labelling("same")).endswith("cache. Each block does the work of 2.")
    assert notes(labelling("overlapping")).endswith("still in the cache.")
    assert notes(gray_scott.build(512, 1)) == "Its shapes and launch dimensions are compiled in."
    assert "optimize is False" in notes(labelling("apart"), optimize=False)
    assert "as Numba compiles it" in notes(labelling("apart"), specialize=False)
    limits = dataclasses.replace(CPU.limits, always_checked=False)
    program = lower(gray_scott.build(2048, 1)._blueprint().body, Settings(), limits)
    step = next(step for step in program.block.walk() if isinstance(step, Call))
    assert [written for _, written in step.launch.arrays()] == [False, False, True, True]
    assert link_entry(step.stub, "sm_90", "ptx").data.count(b"st.global") == 2 * 4


@cuda.jit
def take_turns(turn):
    if cuda.threadIdx.x == 0:
        while cuda.atomic.add(turn, 0, 0) != cuda.blockIdx.x:
            pass
        cuda.atomic.add(turn, 0, 1)


def test_blocks_that_wait_for_earlier_ones_keep_their_order():
    with ng.Graph() as g:
        take_turns[SIZE // 256, 256](g.zeros(1, np.int32))
    assert "keep their order, because the kernel ends a loop on the result of an atomic" in notes(g)


@pytest.mark.parametrize("source", ["apart", "same", "overlapping"])
def test_the_kernel_sees_its_own_launch(device, source):
    with labelling(source).instantiate(device) as sim:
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
    result = ng.sweep(g, {"offset": range(4)}, ["out"], device=device, strategy=strategy)
    assert "backwards" in result.attrs["explanation"]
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


@cuda.jit
def add_row(total, row, weight):
    i = cuda.grid(1)
    if i < total.size:
        total[i] += weight * row[i]


def test_indices_elements_and_faults_reach_a_large_launch(device):
    rows = np.arange(15.0).reshape(3, 5)
    with ng.Graph() as g:
        total, other, table = g.zeros(5, name="total"), g.zeros(5), g.array(rows)
        for t in g.loop(g.param("steps", 3)):
            add_row[SIZE // 256, 256](other, table[t], table[0, 1] + t)
            add_row[SIZE // 256, 256](other, total, 1.0)
            total, other = other, total
    a, b = np.zeros((2, 5))
    for t in range(3):
        a, b = b + (1 + t) * rows[t] + a, a
    with g.instantiate(device) as sim:
        sim.run()
        np.testing.assert_array_equal(sim.read("total"), a)
        with pytest.raises(IndexError, match="index 3 is out of range for size 3.*add_row"):
            sim.run(steps=4)


@cuda.jit
def queue_up(order, count):
    if cuda.threadIdx.x == 0:
        order[cuda.atomic.add(count, 0, 1)] = cuda.blockIdx.x


def test_every_other_launch_counts_down():
    """The CPU runs real blocks in their order, so there it shows."""
    with ng.Graph() as g:
        order, count = g.zeros(2 * 4096, np.int64, name="order"), g.zeros(1, np.int64)
        for t in g.loop(2):
            queue_up[4096, 256](order, count)
    with g.instantiate("cpu") as sim:
        sim.run()
        assert sim.read("order").tolist() == [*range(4096), *range(4096)[::-1]]


def test_a_resident_sweep_explains_itself():
    result = ng.sweep(gray_scott.build(8, 2), {"feed": [0.03]}, ["v"], device="cpu", strategy="resident")
    assert result.attrs["explanation"].startswith("react: fused. ")
    assert "in shared memory" in result.attrs["explanation"]


def test_a_writer_waits_for_every_view_that_a_large_launch_has_captured():
    class Field:
        def __init__(self, size):
            self.interface = {"version": 3, "typestr": "<i4", "shape": (size,), "data": (2**40, False)}

        @property
        def __cuda_array_interface__(self):
            return self.interface

    head, whole = Field(4), Field(SIZE)

    @cuda.jit
    def gather(out):
        i = cuda.grid(1)
        out[i] = head[i % 4] + whole[i]

    with ng.Graph() as g:
        gather[SIZE // 256, 256](g.zeros(SIZE, np.int32))
        g.fill(g.bind(whole)[4:], 0)
    steps = lower(g._blueprint().body, Settings(), HOPPER).block.steps
    assert [step.after for step in steps] == [(), (0,)]
