"""Atomics, warp operations, barriers and memory spaces. The CPU and the GPU meet the same expected values."""

import functools
import operator

import numba
import numpy as np
import pytest
from numba import cuda
from numerics import launched, rows_of
from small_kernels import FIRST

import numgraph as ng

FULL = 0xFFFFFFFF
LANE = np.arange(64) % 32
WARP = np.arange(64) - LANE


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float32, np.float64])
def test_arithmetic_atomics(device, dtype):
    @cuda.jit
    def kernel(totals, tickets, x, one):
        i = cuda.grid(1)
        cuda.atomic.add(totals, (0, 0), x[i])
        cuda.atomic.sub(totals, (0, 1), x[i])
        cuda.atomic.max(totals, (0, 2), x[i])
        cuda.atomic.min(totals, (0, 3), x[i])
        cuda.atomic.nanmax(totals, (1, 0), x[i])
        cuda.atomic.nanmin(totals, (1, 1), x[i])
        tickets[i] = cuda.atomic.add(totals, (1, -2), one)

    x = (np.arange(96) * 37 % 101 + (3 if np.dtype(dtype).kind == "u" else -40)).astype(dtype)
    totals, tickets = np.array([[0, 9000, 50, 50], [50, 50, 0, 0]], dtype), np.zeros(96, dtype)
    launched(device, kernel, (3, 32), totals, tickets, x, dtype(1))
    assert totals.tolist() == [[x.sum(), 9000 - x.sum(), x.max(), x.min()], [x.max(), x.min(), 96, 0]]
    assert sorted(tickets) == list(range(96))


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_bitwise_and_exchanging_atomics(device, dtype):
    @cuda.jit
    def kernel(cells, first, seen, x, zero):
        i = cuda.grid(1)
        cuda.atomic.and_(cells, 0, x[i])
        cuda.atomic.or_(cells, 1, x[i])
        cuda.atomic.xor(cells, 2, x[i])
        seen[0, i] = cuda.atomic.exch(cells, 3, x[i])
        seen[1, i] = cuda.atomic.cas(cells, 4, zero, x[i])
        seen[2, i] = cuda.atomic.compare_and_swap(first, zero, x[i])

    x = (np.arange(64) ** 2 * 4 + 1).astype(dtype)
    cells, first, seen = np.array([255, 0, 0, 0, 0], dtype), np.zeros(1, dtype), np.zeros((3, 64), dtype)
    launched(device, kernel, (2, 32), cells, first, seen, x, dtype(0))
    folded = [functools.reduce(op, x) for op in (operator.and_, operator.or_, operator.xor)]
    assert list(cells[:3]) == folded
    assert sorted([*seen[0], cells[3]]) == [0, *x]
    for row, winner in ((seen[1], cells[4]), (seen[2], first[0])):
        assert row.tolist() == np.where(x == winner, 0, winner).tolist()
        assert winner in x


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_atomic_inc_and_dec_wrap(device, dtype):
    @cuda.jit
    def kernel(cells, limit):
        cuda.atomic.inc(cells, 0, limit)
        cuda.atomic.dec(cells, 1, limit)

    cells = np.zeros(2, dtype)
    launched(device, kernel, (1, 47), cells, dtype(9))
    assert cells.tolist() == [7, 3]


def test_nan_in_atomic_extremes(device):
    @cuda.jit
    def kernel(cells, x):
        cuda.atomic.nanmax(cells, 0, x[cuda.grid(1)])
        cuda.atomic.nanmin(cells, 1, x[cuda.grid(1)])

    cells = np.full(2, np.nan)
    launched(device, kernel, (1, 4), cells, np.array([np.nan, 2, -3, np.nan]))
    assert cells.tolist() == [2, -3]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_shuffles(device, dtype):
    x = (np.arange(64) - 20).astype(dtype) * dtype(3 if dtype == np.int32 else 2**40 + 1)
    sources = {
        f"cuda.shfl_sync({FULL}, x, 5)": 5,
        f"cuda.shfl_sync({FULL}, x, cuda.laneid + 1)": (LANE + 1) % 32,
        f"cuda.shfl_up_sync({FULL}, x, 3)": np.where(LANE >= 3, LANE - 3, LANE),
        f"cuda.shfl_down_sync({FULL}, x, 3)": np.where(LANE < 29, LANE + 3, LANE),
        f"cuda.shfl_xor_sync({FULL}, x, 9)": LANE ^ 9,
    }
    for source, row in rows_of(device, sources, dtype, x=x).items():
        np.testing.assert_array_equal(row, x[WARP + sources[source]], source)


def bits(flags):
    """Return, for each thread, a bit for each lane of its warp whose flag is set."""
    return (flags.reshape(2, 32) << np.arange(32)).sum(axis=1).repeat(32)


def test_votes_matches_and_counting_barriers(device):
    x = np.where(WARP == 0, LANE % 5, 7).astype(np.int32)
    same = np.array([bits(x == x[i])[i] for i in range(64)])
    expected = {
        f"cuda.all_sync({FULL}, x > 0)": WARP > 0,
        f"cuda.any_sync({FULL}, x == 3)": WARP == 0,
        f"cuda.eq_sync({FULL}, x == 3)": WARP > 0,
        f"cuda.eq_sync({FULL}, x < 9)": True,
        f"cuda.ballot_sync({FULL}, x > 2)": bits(x > 2),
        f"cuda.match_any_sync({FULL}, x)": same,
        f"cuda.match_any_sync({FULL}, np.int64(x) << 35)": same,
        f"cuda.match_any_sync({FULL}, x * 0.5)": same,
        f"cuda.match_all_sync({FULL}, x)[0]": np.where(WARP > 0, FULL, 0),
        f"cuda.match_all_sync({FULL}, x)[1]": WARP > 0,
        "cuda.syncthreads_count(np.int32(x > 2))": (x > 2).sum(),
        "cuda.syncthreads_count(x)": (x != 0).sum(),
        "cuda.syncthreads_and(np.int32(x > 0))": 0,
        "cuda.syncthreads_and(np.int32(x < 9))": 1,
        "cuda.syncthreads_or(np.int32(x == 3))": 1,
        "cuda.syncthreads_or(np.int32(x == 9))": 0,
        "cuda.activemask()": FULL,
        "cuda.lanemask_lt()": 2**LANE - 1,
        "cuda.laneid": LANE,
        "cuda.warpsize": 32,
    }
    for source, row in rows_of(device, expected, np.uint32, x=x).items():
        np.testing.assert_array_equal(row, expected[source], source)


def test_the_halves_of_a_warp_can_act_apart(device):
    @cuda.jit
    def kernel(out):
        i = cuda.threadIdx.x + 8 * cuda.threadIdx.y
        total = i
        if i % 32 < 16:
            for distance in (8, 4, 2, 1):
                total += cuda.shfl_xor_sync(0x0000FFFF, total, distance)
        else:
            total = cuda.shfl_sync(0xFFFF0000, total, 31)
        shared = cuda.shared.array(64, numba.int64)
        shared[i] = total
        cuda.syncwarp()
        out[i] = shared[i ^ 16]

    out = np.zeros(64, int)
    launched(device, kernel, (1, (8, 8)), out)
    np.testing.assert_array_equal(out, np.repeat([31, sum(range(16)), 63, sum(range(32, 48))], 16))


def test_a_warp_that_is_not_full(device):
    expected = {"cuda.activemask()": 2**20 - 1, f"cuda.ballot_sync({2**20 - 1}, x > 17)": 3 << 18}
    for source, row in rows_of(device, expected, np.uint32, x=np.arange(20)).items():
        np.testing.assert_array_equal(row, expected[source], source)


@cuda.jit(device=True)
def block_sum(value):
    partial = cuda.shared.array(128, numba.int64)
    i, width = cuda.threadIdx.x, cuda.blockDim.x // 2
    partial[i] = value
    cuda.syncthreads()
    while width:
        if i < width:
            partial[i] += partial[i + width]
        cuda.syncthreads()
        width //= 2
    total = partial[0]
    cuda.syncthreads()
    return total


def test_barriers_in_a_device_function_that_is_called_twice(device):
    @cuda.jit
    def kernel(out, x):
        value = x[cuda.grid(1)]
        out[cuda.grid(1)] = block_sum(value) * 1000 + block_sum(value % 2)

    x, out = np.arange(384) ** 2 % 17, np.zeros(384, int)
    launched(device, kernel, (3, 128), out, x)
    blocks = x.reshape(3, 128)
    np.testing.assert_array_equal(out, (blocks.sum(1) * 1000 + (blocks % 2).sum(1)).repeat(128))


def test_threads_that_have_returned_do_not_hold_up_a_barrier(device):
    @cuda.jit
    def kernel(out):
        shared, i = cuda.shared.array(64, numba.int64), cuda.threadIdx.x
        if i >= out.size:
            return
        shared[i] = i
        cuda.syncthreads()
        out[i] = shared[out.size - 1 - i]

    out = np.zeros(64, int)
    launched(device, kernel, (1, 128), out)
    np.testing.assert_array_equal(out, np.arange(64)[::-1])


def test_grid_sync(device):
    @cuda.jit
    def kernel(rows):
        grid, i = cuda.cg.this_grid(), cuda.grid(1)
        own = cuda.shared.array(32, numba.int64)
        own[cuda.threadIdx.x] = i
        for row in range(1, rows.shape[0]):
            cuda.syncthreads()
            rows[row, i] = 2 * rows[row - 1, rows.shape[1] - 1 - i] + own[cuda.threadIdx.x]
            grid.sync()

    rows = np.ones((5, 128), int)
    expected = rows.copy()
    for row in range(1, 5):
        expected[row] = 2 * expected[row - 1, ::-1] + np.arange(128)
    launched(device, kernel, (4, 32), rows)
    np.testing.assert_array_equal(rows, expected)


def test_static_and_dynamic_shared_memory_lie_apart(device):
    @cuda.jit
    def kernel(out):
        small, tile = cuda.shared.array(3, numba.int8), cuda.shared.array((4, 8), numba.float64)
        floats, words = cuda.shared.array(0, numba.float32), cuda.shared.array(0, numba.int32)
        counter, i = cuda.shared.array(1, numba.int32), cuda.threadIdx.x
        if i < 3:
            small[i] = i + 1
            counter[0] = 0
        tile[i // 8, i % 8], floats[i] = i + 0.5, 1.0
        words[32:][i] = i + cuda.blockIdx.x
        cuda.syncthreads()
        cuda.atomic.add(counter, 0, 2)
        cuda.threadfence_block()
        cuda.syncthreads()
        row = out[cuda.blockIdx.x, i]
        row[0], row[1], row[2] = small[i % 3], tile[i % 4, i // 4], words[31 - i]
        row[3], row[4], row[5] = words[63 - i], floats.size, counter[0]

    out = np.zeros((2, 32, 6))
    launched(device, kernel, (2, 32, 0, 256), out)
    expected = [
        [[i % 3 + 1, i % 4 * 8 + i // 4 + 0.5, 0x3F800000, 31 - i + block, 64, 64] for i in range(32)]
        for block in range(2)
    ]
    np.testing.assert_array_equal(out, expected)


WEIGHTS = np.arange(6.0).reshape(2, 3)
PAIRS = np.array([(1, 0.5), (2, 0.25)], np.dtype([("n", "i4"), ("w", "f8")], align=True))


def test_local_and_constant_arrays(device):
    @cuda.jit
    def kernel(out):
        weights, pairs, i = cuda.const.array_like(WEIGHTS), cuda.const.array_like(PAIRS), cuda.grid(1)
        own = cuda.local.array((2, 3), numba.float64)
        for n in range(6):
            own[n // 3, n % 3] = weights[n // 3, n % 3] * i
        cuda.syncthreads()
        out[i] = own[i % 2, i % 3] + WEIGHTS[1, i % 3] + pairs[i % 2].n * pairs[i % 2].w

    out, i = np.zeros(16), np.arange(16)
    launched(device, kernel, (2, 8), out)
    np.testing.assert_array_equal(out, WEIGHTS[i % 2, i % 3] * i + WEIGHTS[1, i % 3] + 0.5)


def test_the_indices_of_a_launch_in_three_dimensions(device):
    @cuda.jit
    def kernel(out):
        x, y, z = cuda.grid(3)
        thread, block = cuda.threadIdx, cuda.blockIdx
        values = thread.x, thread.y, thread.z, block.x, block.y, block.z, cuda.laneid
        for n in range(7):
            out[n, x, y, z] += values[n]
        out[7, x, y, z] = cuda.gridsize(3)[2] * 100 + cuda.blockDim.y * 10 + cuda.gridDim.y

    out = np.zeros((8, 10, 12, 6), int)
    launched(device, kernel, ((2, 3, 2), (5, 4, 3)), out)
    x, y, z = np.indices(out.shape[1:])
    lane = (x % 5 + y % 4 * 5 + z % 3 * 20) % 32
    np.testing.assert_array_equal(out, [x % 5, y % 4, z % 3, x // 5, y // 4, z // 3, lane, 0 * x + 643])


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_bit_operations(device, dtype):
    width = 8 * np.dtype(dtype).itemsize
    x = [0, 1, 12, 2 ** (width - 1), 2**width - 1]
    expected = {
        "cuda.popc(x)": [n.bit_count() for n in x],
        "cuda.clz(x)": [width - n.bit_length() for n in x],
        "cuda.ffs(x)": [(n & -n).bit_length() for n in x],
        "cuda.brev(x)": [int(f"{n:0{width}b}"[::-1], 2) for n in x],
        "cuda.selp(i > 1, x, xs[1])": [1, 1, *x[2:]],
    }
    rows = rows_of(device, expected, dtype, x=np.array(x, dtype))
    assert {source: row.tolist() for source, row in rows.items()} == expected


def test_reshape_in_a_kernel(device):
    rows = rows_of(device, ["xs.reshape(2, 3)[i % 2, i // 2]"], int, x=np.arange(6))
    assert [row.tolist() for row in rows.values()] == [[0, 3, 1, 4, 2, 5]]


def test_cache_hints_fences_and_vector_types(device):
    @cuda.jit
    def kernel(out, x, counts):
        i = cuda.grid(1)
        vector = cuda.float32x3(cuda.ldca(x, i), cuda.ldcg(x, i), cuda.ldcv(x, i))
        cuda.nanosleep(1)
        cuda.stcs(out, i, vector.x + vector.y * vector.z)
        cuda.threadfence()
        cuda.stwt(counts, i, cuda.ldcs(counts, i) + 1)
        cuda.threadfence_system()

    out, x, counts = np.zeros(4, np.float32), np.arange(4, dtype=np.float32), np.arange(4)
    launched(device, kernel, (1, 4), out, x, counts)
    assert (out.tolist(), counts.tolist()) == ([0, 2, 6, 12], [1, 2, 3, 4])


def test_float16_after_a_barrier(device):
    @cuda.jit
    def double(y, x):
        cuda.syncthreads()
        for _ in range(3):
            y[cuda.threadIdx.x] += x[cuda.threadIdx.x]
            cuda.syncthreads()

    with ng.Graph() as g:
        double[1, 4](g.zeros(4, np.float16, name="y"), g.array(FIRST.astype(np.float16)))
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read("y").tolist() == [3, 6, 9, 12]
