"""`sim.profile()`."""

import numpy as np
import pytest
from numba import cuda, float32
from numpy.testing import assert_array_equal

import numgraph as ng

WARP = ng.LaunchConfig(1, 32)


@cuda.jit
def spin(out, a, rounds):
    x = a[cuda.grid(1)]
    for _ in range(rounds):
        x = (x * x + 1) % 1_000_003
    out[cuda.grid(1)] = x


@cuda.jit
def halve_wide(x):
    x[cuda.grid(1)] = 0.1 * x[cuda.grid(1)]


@cuda.jit
def halve_narrow(x):
    x[cuda.grid(1)] = float32(0.1) * x[cuda.grid(1)]


def test_times_each_node_and_leaves_the_state(device):
    mine, calls = np.arange(32), []
    g = ng.Graph()
    a, b, rounds = g.array(np.arange(32), name="a"), g.zeros(32, np.int64), g.param("rounds", 1)
    frames = g.zeros((5, 32), np.int64, name="frames")
    for t in g.loop(5):
        g.launch(spin, WARP, b, a, rounds, name="heavy")
        g.copy(frames[t], b)
        a, b = b, a
    g.launch(spin, WARP, mine, mine, 1)
    g.callback(calls.append, a)
    with g.instantiate(device) as sim, g.instantiate(device) as twin:
        sim.run()
        before = [sim.read("a"), sim.read("frames"), mine.copy()]
        sim.update(rounds=10**5 if device == "cpu" else 10**6)
        table = sim.profile()
        for now, then in zip([sim.read("a"), sim.read("frames"), mine], before):
            assert_array_equal(now, then)
        assert len(calls) == 1
        sim.run(rounds=1)
        twin.run()
        twin.run()
        assert_array_equal(sim.read("frames"), twin.read("frames"))
    assert list(table.node) == ["heavy", "copy", "spin", "callback"]
    assert_array_equal(table.runs, [5, 5, 1, np.nan])
    assert table.seconds.idxmax() == 0 and table.share.sum() == pytest.approx(1)
    assert table.block[0] == (32, 1, 1) and "test_profile.py" in table.line[0]
    assert table.note[3] == "not timed"


def test_follows_branches_from_the_present_state(device):
    g = ng.Graph()
    flags, x = g.zeros(2, np.int64, name="flags"), g.zeros(32, np.float32)
    work = g.allocate(2, np.int64)
    g.copy(work, flags)
    with g.when(work[g.param("which", 1)] > 0):
        g.launch(halve_narrow, WARP, x, name="taken")
    with g.otherwise():
        g.launch(halve_narrow, WARP, x, name="other")
    last = g.fill(x, 0, name="last")
    with g.instantiate(device) as sim:
        assert sim.profile().set_index("node").note["taken"] == "not reached"
        sim.write("flags", [0, 1])
        sim[last].enabled = False
        table = sim.profile().set_index("node")
    assert table.seconds["taken"] > 0 and np.isnan(table.seconds["other"])
    assert table.note["last"] == "disabled"


def test_notes_float64_arithmetic_on_float32_arrays(device):
    g = ng.Graph()
    for kernel, dtype in (halve_wide, np.float32), (halve_narrow, np.float32), (halve_wide, np.float64):
        g.launch(kernel, WARP, g.zeros(32, dtype))
    with g.instantiate(device) as sim:
        assert ["float64 arithmetic" in note for note in sim.profile().note] == [True, False, False]


def test_an_empty_graph_and_a_closed_executable():
    with ng.Graph().instantiate("cpu") as sim:
        assert sim.profile().empty
    with pytest.raises(ng.GraphError, match="closed"):
        sim.profile()


@pytest.mark.gpu
def test_registers_spills_and_occupancy():
    def hungry(x):
        i = cuda.grid(1)
        kept = cuda.local.array(24, np.float64)
        for k in range(24):
            kept[k] = x[k, i]
        for _ in range(int(x[0, 0]) + 2):
            for k in range(24):
                kept[k] = kept[k] * kept[(k + 7) % 24] + 1
        for k in range(24):
            x[k, i] = kept[k]

    g = ng.Graph()
    config = ng.LaunchConfig(1, 256)
    g.launch(cuda.jit(hungry), config, g.zeros((24, 256)))
    g.launch(cuda.jit(max_registers=24)(hungry), config, g.zeros((24, 256)))
    g.launch(halve_narrow, ng.LaunchConfig(1, 256, shared_memory=40_000), g.zeros(256, np.float32))
    with g.instantiate("cuda") as sim:
        free, limited, shared = (row for _, row in sim.profile().iterrows())
    assert free.registers > 48 and free.spill_bytes == 0 and free.occupancy < 1
    assert limited.registers <= 24 and limited.spill_bytes > 0 and limited.occupancy == 1
    assert shared.shared_bytes == 40_000 and 0 < shared.occupancy < 1
