"""What the "resident" strategy serves, what it leaves to "batch", and that its bits are the same."""

import numpy as np
import pytest
from numba import cuda, float32

import numgraph as ng
from kernels import gray_scott, ising

FIRST = np.random.default_rng(0).random(777, np.float32)


def assert_same_as_update(graph, points, outputs, device):
    resident, update = (
        ng.sweep(graph, points, outputs, device=device, strategy=s) for s in ("resident", "update")
    )
    assert resident.attrs["strategy"] == "resident"
    for name in outputs:
        assert np.ptp(update[name].values) > 0
        assert resident[name].values.tobytes() == update[name].values.tobytes()


def test_random_states_atomics_and_nested_loops(device):
    assert_same_as_update(ising.model(16, 5), {"temperature": [1.5, 2.3, 3.0]}, ["totals", "spins"], device)


@cuda.jit
def scale(u, factor):
    i = cuda.grid(1)
    if i < u.size:
        u[i] = u[i] * factor + 1


def test_snapshots_too_large_for_shared_memory_stay_in_device_memory(device):
    with ng.Graph() as g:
        u, factor = g.array(FIRST), g.param("factor", np.float32(1))
        frames, peaks = g.zeros((100, 777), np.float32, name="frames"), g.zeros(100, np.float32, name="peaks")
        for t in g.loop(100):
            scale[4, 256](u, factor)
            g.copy(frames[t], u)
            g.reduce("max", u, peaks[t, ...])
            u[::2] = 0.5
    assert frames.nbytes > 227 * 1024
    assert_same_as_update(g, {"factor": [0.5, 0.9, 1.01]}, ["frames", "peaks"], device)


@cuda.jit
def with_barrier(u, factor):
    kept = u[0]
    cuda.syncthreads()
    u[cuda.threadIdx.x] = kept * factor


@cuda.jit
def with_shared_memory(u, factor):
    own = cuda.shared.array(32, float32)
    own[cuda.threadIdx.x] = factor
    u[cuda.threadIdx.x] = 2 * own[cuda.threadIdx.x]


@cuda.jit
def with_shuffle(u, factor):
    u[cuda.threadIdx.x] = cuda.shfl_sync(0xFFFFFFFF, u[cuda.threadIdx.x] * factor, 0)


@cuda.jit
def with_hints(u, factor):
    cuda.stcs(u, cuda.threadIdx.x, cuda.ldca(u, cuda.threadIdx.x) * factor)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (with_hints, "cache hints"),
        (with_barrier, "barriers"),
        (with_shared_memory, "shared memory"),
        (with_shuffle, "warp operations"),
    ],
)
def test_a_kernel_that_needs_real_threads_falls_to_batch(device, kernel, reason):
    with ng.Graph() as g:
        kernel[1, 32](g.array(np.full(32, 2, np.float32), name="u"), g.param("factor", np.float32(1)))
    with pytest.raises(ng.GraphError, match=f"'resident' cannot serve.*{kernel.__name__}.*{reason}"):
        ng.sweep(g, {"factor": [3, 4]}, ["u"], device=device, strategy="resident")
    result = ng.sweep(g, {"factor": [3, 4]}, ["u"], device=device)
    np.testing.assert_array_equal(result.u, np.repeat([[6], [8]], 32, axis=1))
    assert result.attrs["strategy"] == "batch"
    assert (reason if device == "cuda" else "CPU") in result.attrs["strategy_reason"]


def polling(look):
    """Every thread arrives, and waits for all the others. `look` reads the count of arrivals."""
    look = cuda.jit(device=True)(look)

    @cuda.jit
    def meet(count, level, seen, rounds):
        for n in range(1, rounds + 1):
            cuda.atomic.add(count, 0, 1)
            cuda.atomic.add(level, 0, 1)
            while look(count, level) < n * seen.size:
                pass
            seen[cuda.grid(1)] += n

    with ng.Graph() as g:
        meet[8, 256](g.zeros(1, np.int32), g.zeros(1), g.zeros(2048, np.int64, "seen"), g.param("rounds", 1))
    return g


LOOKS = {
    "add": lambda count, level: cuda.atomic.add(count, 0, 0),
    "swap": lambda count, level: cuda.atomic.cas(count, 0, -1, -1),
    "float add": lambda count, level: cuda.atomic.add(level, 0, 0),
    "float max": lambda count, level: cuda.atomic.max(level, 0, 0),
}


@pytest.mark.parametrize("look", LOOKS)
def test_threads_that_poll_an_atomic_are_not_made_to_take_turns(device, look):
    with pytest.raises(ng.GraphError, match="'resident' cannot serve.*meet.*result of an atomic"):
        ng.sweep(polling(LOOKS[look]), {"rounds": [0]}, ["seen"], device=device, strategy="resident")


@pytest.mark.gpu
def test_threads_that_poll_an_atomic_meet_in_a_batch():
    result = ng.sweep(polling(LOOKS["add"]), {"rounds": [1, 2, 3]}, ["seen"], device="cuda")
    np.testing.assert_array_equal(result.seen, np.repeat([[1], [3], [6]], 2048, axis=1))
    assert "result of an atomic" in result.attrs["strategy_reason"]


@cuda.jit
def collect(u, peak, count, room):
    for i in range(cuda.grid(1), u.size, cuda.gridsize(1)):
        cuda.atomic.max(peak, 0, u[i])
        if cuda.atomic.add(count, 0, 1) >= room:
            continue
        cuda.atomic.add(count, 1, 1)


def test_atomics_in_a_loop_that_ends_by_itself_are_served(device):
    with ng.Graph() as g:
        peak, count = g.zeros(1, np.float32, "peak"), g.zeros(2, np.int32, "count")
        collect[2, 64](g.array(FIRST), peak, count, g.param("room", 0))
    result = ng.sweep(g, {"room": [5, 1000]}, ["peak", "count"], device=device, strategy="resident")
    np.testing.assert_array_equal(result.peak, [[FIRST.max()]] * 2)
    np.testing.assert_array_equal(result["count"], [[777, 5], [777, 777]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "points", "strategy"),
    [(32, 1, "resident"), (100, 1, "update"), (100, 2, "batch"), (100, 500, "resident")],
)
def test_auto_weighs_the_number_of_points(size, points, strategy):
    result = ng.sweep(gray_scott.build(size, 3), {"feed": np.full(points, 0.03)}, ["v"], device="cuda")
    assert result.attrs["strategy"] == strategy


def test_too_much_state_is_refused(device):
    with pytest.raises(ng.GraphError, match="state takes 262,144 bytes"):
        ng.sweep(gray_scott.build(128, 2), {"feed": [0.03]}, ["v"], device=device, strategy="resident")
