"""What a sweep costs beyond its kernels: for one point, and for a million."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from numba import cuda
from timing import median_seconds

import numgraph as ng
from kernels import gray_scott

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
SIZE, STEPS = 32, 10


@pytest.mark.parametrize("steps", [2, 1000])
def test_one_point(race, note, steps):
    """With 2 steps the kernels take next to nothing, so what remains is the call."""
    graph = gray_scott.build(64, steps)
    with ng.Sweep(graph, ["v"], device=DEVICE) as kept_open, graph.instantiate(DEVICE) as sim:
        sim.run(feed=0.03, kill=0.061)
        alone = sim.read("v")
        contenders = {
            "ng.Sweep, kept open": lambda: kept_open({"feed": 0.03, "kill": 0.061}),
            "sim.run": sim.run,
        }
        result = race(f"One point, 64², {steps} steps", contenders)["ng.Sweep, kept open"]
        call, run = (median_seconds(function, 100) for function in contenders.values())
    note(f"    the call ({result.attrs['strategy']}) takes {(call - run) * 1e6:.0f} µs more than sim.run")
    np.testing.assert_array_equal(result.v[0, 0], alone)


@cuda.jit
def grow(u, rate):
    i = cuda.grid(1)
    if i < u.size:
        u[i] += rate


def growing():
    with ng.Graph() as g:
        u, rate = g.array(np.arange(SIZE, dtype=np.float32), name="u"), g.param("rate", np.float32(0))
        for t in g.loop(STEPS):
            grow[1, SIZE](u, rate)
    return g


@contextmanager
def resident_memory():
    """Sample how far the process's resident memory rises, which unlike tracemalloc slows nothing."""
    process, stop = psutil.Process(), threading.Event()
    start, rises = process.memory_info().rss, [0]

    def watch():
        while not stop.wait(0.005):
            rises.append(process.memory_info().rss - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield rises
    finally:
        stop.set()
        watcher.join()
        rises.append(process.memory_info().rss - start)


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "store"])
def test_many_points(note, tmp_path, stored):
    if stored:
        pytest.importorskip("zarr")
    graph = growing()

    def run(rates):
        store = tmp_path / f"{len(rates)}.zarr" if stored else None
        return ng.sweep(graph, {"rate": rates}, ["u"], device=DEVICE, store=store, progress=False)

    run(np.zeros(2))
    note(f"ng.sweep, {SIZE} float32 and {STEPS} steps a point, {'into a store' if stored else 'in memory'}")
    for count in (10**4, 10**5, 10**6):
        # Small whole numbers, whose sums are exact in float32.
        rates = np.arange(count, dtype=np.float32)
        with resident_memory() as rises:
            began = time.perf_counter()
            result = run(rates)
            seconds = time.perf_counter() - began
        note(
            f"    {count:>9,} points ({result.attrs['strategy']}){seconds * 1e3:>9.1f} ms"
            f"{seconds / count * 1e6:>8.2f} µs a point; result {result.u.nbytes / 2**20:.0f} MiB, "
            f"peak host memory +{max(rises) / 2**20:.0f} MiB"
        )
        assert not result.status.values.any()
        np.testing.assert_array_equal(result.u.values[:, [0, -1]], STEPS * rates[:, None] + [0, SIZE - 1])
        del result


@pytest.mark.parametrize(("n", "points"), [(16, 1), (64, 1024), (256, 100), (1024, 1)])
def test_one_call_against_an_open_sweep(race, n, points):
    graph, feeds = gray_scott.build(n, 2000), {"feed": np.linspace(0.02, 0.06, points)}
    with ng.Sweep(graph, ["v"], progress=False) as opened:
        contenders = {
            "open ng.Sweep": lambda: opened(feeds),
            "ng.sweep": lambda: ng.sweep(graph, feeds, ["v"], progress=False),
        }
        np.testing.assert_array_equal(*(contender().v for contender in contenders.values()))
        race(f"Gray-Scott, {n}², a sweep of {points:,}", contenders)
