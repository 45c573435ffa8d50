"""Tiled loops give what NumPy gives, in every array, and a loop that is no stencil says why."""

import dataclasses
import json
import math

import numpy as np
import pytest
import random_stencils
from cards import HOPPER
from numba import cuda, float32
from numpy.testing import assert_array_equal
from random_stencils import any_tiles, kernel_from

import numgraph as ng
from kernels import cube, fdtd, gray_scott
from numgraph._config import TileShape
from numgraph._kernel.entry import build_entry
from numgraph._optimize.pipeline import lower
from numgraph._optimize.tiles import loops
from numgraph._optimize.tiles.cost import tiling_with
from numgraph._plan.limits import Limits
from numgraph._plan.steps import Call, Settings
from numgraph._sweep.reuse import detach

SHAPE, LAUNCH = (21, 34), ((5, 5), (8, 8))
TURING = Limits("sm_75", 40, 64 * 1024, 4 * 2**20, range(1), most_in_cluster=1)


def first(shape=SHAPE, seed=0):
    """Integers make a reference exact, in any order of the sums."""
    return np.random.default_rng(seed).integers(0, 1000, shape)


def kernel_of(*lines):
    head = [
        "def step(u, out, t):",
        "    i, j = cuda.grid(2)",
        "    n, m = u.shape",
        "    if i < n and j < m:",
    ]
    return kernel_from([*head, *("        " + line for line in lines)])


def swapping(kernel, steps=12):
    with ng.Graph() as g:
        u, out = g.array(first(), name="u"), g.array(first(seed=1), name="out")
        for t in g.loop(g.param("steps", steps)):
            kernel[LAUNCH](u, out, t)
            u, out = out, u
    return g


@pytest.mark.parametrize("seed", range(6))
def test_random_stencils_equal_their_launches(device, seed):
    assert random_stencils.check(seed, device)[0] == "tiled"


@pytest.mark.parametrize("seed", [19, 37, 116, 188], ids=["red-black", "swap", "staggered", "three"])
def test_random_stencils_that_stream_equal_their_launches(device, seed):
    assert "streams through" in random_stencils.check(seed, device)[1]


@cuda.jit
def churn(u, out, t):
    k, j, i = cuda.grid(3)
    if 0 < i < u.shape[0] - 1 and j < u.shape[1] and 0 < k < u.shape[2] - 1:
        out[i, j, k] = (u[i - 1, j - 1, k] + 2 * u[i + 1, j, k + 1] + 3 * u[i, j, k - 1] + t) % 1009


@pytest.mark.parametrize("depth", [1, 2])
def test_streamed_planes_equal_numpy_inside_and_at_the_edges(device, depth, monkeypatch):
    shape, tile = (40, 30, 33), TileShape((2, 3, 1), (7, 4, 1), depth, planes=22)
    monkeypatch.setattr(loops, "_choose", lambda load, _, limits: (tiling_with(load, tile, limits, 1), 0))
    u, out = first(shape), first(shape, 1)
    with ng.Graph() as g:
        a, b = g.array(u, name="u"), g.array(out, name="out")
        for t in g.loop(19):
            churn[(5, 4, 10), (8, 8, 4)](a, b, t)
            a, b = b, a
    for t in range(19):
        behind = np.roll(u, 1, 1)[:-2, :, 1:-1]
        out[1:-1, :, 1:-1] = (behind + 2 * u[2:, :, 2:] + 3 * u[1:-1, :, :-2] + t) % 1009
        u, out = out, u
    with g.instantiate(device) as sim:
        sim.run()
        assert "streams through 22 planes of 12 x 14 cells" in sim.explain().notes[0]
        assert_array_equal([sim.read("u"), sim.read("out")], [u, out])


@pytest.mark.parametrize("mode", ["wrap", "edge", "reflect"])
def test_edges_equal_numpy_after_any_number_of_steps(device, mode):
    spelling = random_stencils.EDGES[{"wrap": "periodic", "edge": "clamped", "reflect": "mirrored"}[mode]]
    up, right = spelling.format(i="i - 2", n="n"), spelling.format(i="j + 1", n="m")
    graph = swapping(kernel_of(f"out[i, j] = (u[{up}, j] + 3 * u[i, {right}] + t) % 1009"))
    with any_tiles(3), graph.instantiate(device) as sim:
        assert sim.explain().how[0] == "tiled", sim.explain().notes[0]
        for steps in [*range(16), 41]:
            u, out = first(), first(seed=1)
            for t in range(steps):
                padded = np.pad(u, 2, mode)
                u, out = (padded[:-4, 2:-2] + 3 * padded[2:-2, 3:-1] + t) % 1009, u
            sim.reset()
            sim.run(steps=steps)
            assert_array_equal([sim.read("u"), sim.read("out")], [u, out])


@cuda.jit
def relax(u, colour):
    i, j = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1 and (i + j) % 2 == colour:
        u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) % 1009


def test_red_and_black_with_a_wall_a_source_and_snapshots(device):
    with ng.Graph() as g:
        u, frames = g.array(first(), name="u"), g.zeros((3, *SHAPE), np.int64, "frames")
        for t in g.loop(33):
            relax[LAUNCH](u, 0)
            relax[LAUNCH](u, 1)
            u[0] = u[1]
            u[9, 9] = 7 * t
            with g.when(t % 12 == 5):
                frames[t // 12] = u
    u, frames, colours = first(), [], np.add(*np.indices(SHAPE))[1:-1, 1:-1] % 2
    for t in range(33):
        for colour in (0, 1):
            around = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) % 1009
            u[1:-1, 1:-1] = np.where(colours == colour, around, u[1:-1, 1:-1])
        u[0], u[9, 9] = u[1], 7 * t
        frames += [u.copy()] * (t % 12 == 5)
    with any_tiles(1), g.instantiate(device) as sim:
        sim.run()
        assert set(sim.explain().how) == {"tiled"}, sim.explain().notes[0]
        assert_array_equal([sim.read("u"), *sim.read("frames")], [u, *frames])


SPELLINGS = {
    "a power": ["out[i, j] = u[i, j - 1] ** 2 % 1009"],
    "a short loop": ["out[i, j] = 0", "for k in range(-1, 2):", "    out[i, j] += u[(i + k) % n, j] % 100"],
    "a row": ["row = u[i]", "out[i, j] = row[j - 1] + 1"],
    "a test of the state": ["if u[i, j] % 2:", "    out[i, j] = u[i - 1, j] + 1"],
    "walls by elif": [
        "if i == 0: out[0, j] = u[1, j]",
        "elif i == n - 1: out[n - 1, j] = 0",
        "else: out[i, j] = (u[i - 1, j] + u[i + 1, j]) % 1009",
    ],
    "a saturating difference": ["out[i, j] = u[i, j - 1 if j else 0] + 1"],
    "a quotient": ["out[i, j] = 1 + 9999 // (u[i - 1, j] % 50 + 1)"],
}
OBSTACLES = {
    "not at a fixed distance": ["out[i, j] = u[u[i, j] % n, j]"],
    "fixed distance from the cell that it writes": ["out[i, j] = u[i, (j + 15) % m]"],
    "too far across the edges": ["out[i, j] = u[(i + 6) % n, (j + 6) % m]"],
    "atomically": ["cuda.atomic.add(out, (i, j), u[i - 1, j] % 10)"],
    "cannot be unrolled": ["out[i, j] = 1", "while out[i, j] < u[i - 1, j] % 50:", "    out[i, j] *= 2"],
}


def in_python(kernel, steps):
    u, out = first(), first(seed=1)
    for t in range(steps):
        for cell in np.ndindex(SHAPE):

            class Thread:
                grid = staticmethod(lambda rank, cell=cell: cell)

                class atomic:
                    add = staticmethod(np.add.at)

            type(kernel.py_func)(kernel.py_func.__code__, {"cuda": Thread})(u, out, t)
        u, out = out, u
    return u, out


@pytest.mark.parametrize("case", [*SPELLINGS, *OBSTACLES])
def test_a_loop_is_tiled_exactly_if_its_accesses_are_bounded(device, case):
    kernel = kernel_of(*(SPELLINGS | OBSTACLES)[case])
    with any_tiles(0), swapping(kernel).instantiate(device) as sim:
        sim.run()
        assert_array_equal([sim.read("u"), sim.read("out")], in_python(kernel, 12))
        _, how, notes = sim.explain().iloc[0]
    assert (how == "tiled") == (case in SPELLINGS)
    assert case in SPELLINGS or case in notes


@cuda.jit
def choosy(u, out, wall):
    i, j = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        above = u[i, j] if wall[i - 1, j] else u[i - 1, j]
        out[i, j] = 0.25 * (above + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def test_a_note_names_the_line_of_a_load_that_llvm_has_moved():
    with ng.Graph() as g:
        u, out, wall = g.zeros((256, 256)), g.zeros((256, 256)), g.zeros((256, 256), bool)
        for t in g.loop(1000):
            choosy[(16, 16), (16, 16)](u, out, wall)
            u, out = out, u
    notes = lower(g._blueprint().body, Settings(), HOPPER).explain()[0].notes
    assert f":{choosy.py_func.__code__.co_firstlineno + 4}, and not at a fixed distance" in notes


def test_an_overrun_at_the_edge_is_still_reported():
    with any_tiles(0), swapping(kernel_of("out[i, j] = u[i - 1, j] + u[i, j + 1]")).instantiate("cpu") as sim:
        with pytest.raises(IndexError, match="step"):
            sim.run()


def test_a_fault_in_a_source_is_still_reported(device):
    with ng.Graph() as g:
        u = g.array(first())
        for t in g.loop(20):
            relax[LAUNCH](u, t % 2)
            u[9, 9] = 100 // (t - 11)
    with any_tiles(0), g.instantiate(device) as sim, pytest.raises(ZeroDivisionError, match="of a fill"):
        assert sim.explain().how[0] == "tiled", sim.explain().notes[0]
        sim.run()


def test_a_coefficient_that_is_written_between_runs_is_read(device):
    with fdtd.model(24, 16).instantiate(device) as sim:
        assert set(sim.explain().how) == {"tiled"}, sim.explain().notes[0]
        sim.write("response", np.zeros((24, 24), np.float32))
        sim.run()
        assert_array_equal(sim.read("ez"), fdtd.first_state(24)[0])


@cuda.jit
def burgers(u, out):
    i = cuda.grid(1)
    if i < u.size:
        out[i] = u[i] - float32(0.1) * (u[i] ** 2 - u[i - 1] ** 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_statements_about_single_cells_are_tiled(device, dtype):
    def simulate(u, out, pulse, step, passes):
        for t in passes:
            step(u, out)
            u, out = out, u
            u[0] = u[1]
            u[-1] = 2 * u[-2] - u[-3] / 3
            u[40] += pulse[t]
        return u

    def shift(u, out):
        out[1:-1] = u[:-2]

    data = np.random.default_rng(0).random((3, 90))
    data = *data[:2].astype(dtype), data[2]
    with ng.Graph() as g:
        kernel = kernel_from(["def step(u, out):", " i = cuda.grid(1)", " if 0 < i < 89: out[i] = u[i - 1]"])
        g.bind(simulate(*map(g.array, data), kernel[3, 32], g.loop(30)), name="u")
    with any_tiles(2), g.instantiate(device) as sim:
        sim.run()
        assert sim.explain().how[0] == "tiled", sim.explain().notes[0]
        assert_array_equal(sim.read("u"), simulate(*map(np.copy, data), shift, range(30)))


@cuda.jit
def inflow(u, out, wall):
    i, j = cuda.grid(2)
    if 0 < i < u.shape[0] and j < u.shape[1]:
        out[i, j] = u[i - 1, j] + wall[i, j]
        if i == 1 and j > 1:
            out[0, j] = wall[1, j - 1] + wall[0, j - 2]


def test_a_wall_may_read_more_neighbours_than_the_bulk(device):
    u, wall = first(), first(seed=1)
    with ng.Graph() as g:
        a, b, c = g.array(u, name="u"), g.array(u), g.array(wall)
        for t in g.loop(12):
            inflow[LAUNCH](a, b, c)
            a, b = b, a
    for t in range(12):
        u[1:], u[0, 2:] = u[:-1] + wall[1:], wall[1, 1:-1] + wall[0, :-2]
    with any_tiles(0), g.instantiate(device) as sim:
        sim.run()
        assert sim.explain().how[0] == "tiled"
        assert_array_equal(sim.read("u"), u)


def test_a_flat_array_with_no_read_of_the_centre_is_a_lattice(device):
    lines = ["def step(u, out):", " k = cuda.grid(1)", " if 0 < k // 34 < 20 and 0 < k % 34 < 33:"]
    kernel = kernel_from([*lines, "  out[k] = (u[k - 1] + u[k + 1] + u[k - 34] + u[k + 34]) % 1009"])
    u = first()
    with ng.Graph() as g:
        a, b = g.array(u.ravel(), name="u"), g.array(u.ravel())
        for t in g.loop(12):
            kernel[6, 128](a, b)
            a, b = b, a
    for t in range(12):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) % 1009
    with any_tiles(0), g.instantiate(device) as sim:
        sim.run()
        assert sim.explain().how[0] == "tiled", sim.explain().notes[0]
        assert_array_equal(sim.read("u"), u.ravel())


@pytest.mark.parametrize("branch_first", [False, True])
def test_a_look_at_the_second_buffer_before_a_pass_sees_the_last_one(device, branch_first):
    kernel = kernel_of("out[i, j] = (u[i - 1, j] + u[i, j]) % 1009")
    with ng.Graph() as g:
        u, out, seen = g.array(first()), g.array(first()), g.zeros(4, np.int64, "seen")

        def look(t, value=None):
            with g.when((t % 10 == 0) & (t > 0)):
                seen[t // 10] = out[5, 5] if value is None else value

        for t in g.loop(35):
            early = look(t) if branch_first else out[5, 5]
            kernel[LAUNCH](u, out, t)
            kernel[LAUNCH](out, u, t)
            if not branch_first:
                look(t, early)
    states = [first()]
    for _ in range(60):
        states.append((np.roll(states[-1], 1, 0) + states[-1]) % 1009)
    with any_tiles(0), g.instantiate(device) as sim:
        sim.run()
        assert sim.explain().how[0] == "tiled", sim.explain().notes[0]
        assert list(sim.read("seen")) == [0, *(state[5, 5] for state in states[19::20])]


def line(n, steps):
    with ng.Graph() as g:
        u, out = g.array(np.hanning(n).astype(np.float32), name="u"), g.zeros(n, np.float32)
        for t in g.loop(steps):
            burgers[-(-n // 128), 128](u, out)
            u, out = out, u
    return g


@pytest.mark.parametrize("strategy", ["auto", "resident", "batch"])
def test_a_sweep_that_outgrows_a_block_keeps_its_bits(device, strategy):
    graph, points = gray_scott.build(192, 24), {"feed": [0.02, 0.03, 0.05]}
    result = ng.sweep(graph, points, ["v"], device=device, strategy=strategy, progress=False)
    plain = ng.sweep(graph, points, ["v"], device=device, optimize=False, progress=False)
    assert_array_equal(result.v, plain.v)
    assert "tiled" in result.attrs["explanation"]
    assert strategy != "resident" or "One cluster" in result.attrs["explanation"]


def tiled_launch(graph, limits, **settings):
    program = lower(detach(graph).body, Settings(**settings), limits)
    return next(s for s in program.block.walk() if isinstance(s, Call) and s.launch.name.startswith("tiled"))


@pytest.mark.parametrize("limits", [HOPPER, TURING], ids=["Hopper", "Turing"])
@pytest.mark.parametrize("model", [line, gray_scott.build, fdtd.model, cube.model])
def test_tiles_fit_their_card(model, limits):
    call = tiled_launch(model({line: 10**6, cube.model: 48}.get(model, 256), 200), limits, points=(1, 1))
    config = call.launch.config
    assert config.shared_memory <= limits.most_shared
    assert math.prod(config.cluster or (1,)) <= limits.most_in_cluster
    assert build_entry(call.stub, limits.arch).registers * math.prod(config.block) <= 2**16


def test_a_card_without_clusters_sweeps_in_tiles():
    graph, many = gray_scott.build(256, 1000), {"points": (64, 64)}
    assert tiled_launch(graph, HOPPER, **many).launch.config.cluster
    assert not tiled_launch(
        graph, dataclasses.replace(HOPPER, most_in_cluster=1), **many
    ).launch.config.cluster


def test_the_tuner_tries_tiles_and_a_saved_one_applies(device, tmp_path):
    graph, path = line(3000, 64), tmp_path / "tuning.json"
    tuning = ng.tune(graph, budget=6, device=device, progress=False)
    trials = tuning.trials
    assert trials.tile.dropna().map(len).max() == 6
    assert set(trials.status) <= {"ok", "slow"}

    tuning.save(path)
    saved = json.loads(path.read_text())
    with graph.instantiate(device, optimize=False) as sim:
        sim.run()
        expected = sim.read("u")
    # The first tile is longer than the ring, and still needs its halo.
    for value, words in (
        ([[4, 1, 1], [800, 1, 1], 2, 1, False, 0], "3200 cells with a halo of 4"),
        ([[3, 1, 1], [50, 1, 1], 2, 1, False, 0], "150 cells with a halo of 4"),
        ([], "compiled"),
    ):
        saved["trials"][saved["chosen"]]["settings"] = [
            {"setting": "tile", "name": "tile", "nodes": [], "value": value}
        ]
        path.write_text(json.dumps(saved))
        with graph.instantiate(device, tuning=ng.Tuning.load(path)) as sim:
            sim.run()
            assert_array_equal(sim.read("u"), expected)
            assert words in sim.explain().notes[0]
            assert (sim.explain().how[0] == "tiled") == bool(value)
