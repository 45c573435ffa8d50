"""Each pass does its work where it can prove it safe, says so, and leaves every result as it was."""

import operator

import numpy as np
import pytest
import random_programs
from cards import HOPPER
from numba import cuda, float32

import numgraph as ng
from kernels import langevin, lattice
from numgraph._cpu.device import CpuDevice
from numgraph._graph.arrays import bytes_at
from numgraph._kernel.entry import link_entry
from numgraph._optimize import cost
from numgraph._optimize.pipeline import lower
from numgraph._plan.limits import Rates
from numgraph._plan.steps import Call, Settings

N = 200


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_equal_python_in_memory_that_is_not_clean(device, seed, monkeypatch):
    """A GPU's new memory holds anything, while the CPU's zeros would pass for a valid index or status."""
    allocate = CpuDevice.allocate

    def dirty(self, nbytes):
        memory = allocate(self, nbytes)
        bytes_at(memory.address, nbytes)[:] = 0x5B
        return memory

    monkeypatch.setattr(CpuDevice, "allocate", dirty)
    random_programs.check_eagerly(seed, device)


def optimized(graph, device, *names):
    """Run with and without the optimiser. Return its explanation, and the arrays, on which both agree."""
    found = []
    for optimize in (False, True):
        with graph.instantiate(device, optimize=optimize) as sim:
            sim.run()
            found.append([sim.read(name) for name in names])
            table = sim.explain()
    for plain, rewritten in zip(*found):
        assert plain.tobytes() == rewritten.tobytes()
    return table, *found[1]


def compiled(index):
    """Make a kernel that adds `b[index]` to `a[i]`, where a thread has `i`, `n`, a `table` and `width`."""
    lines = ["def add(a, b, table, width):", "    i, n = cuda.grid(1), a.size"]
    lines += ["    if i >= n:", "        return", f"    a[i] += b[{index}]"]
    exec("\n".join(lines), names := {"cuda": cuda, "itself": cuda.jit(device=True)(lambda i: i)})
    return cuda.jit(names["add"])


@cuda.jit
def count_up(b):
    for i in range(cuda.grid(1), b.size, cuda.gridsize(1)):
        b[i] += i


@cuda.jit
def square(b):
    i = cuda.grid(1)
    if i < b.size:
        b[i] = b[i] * b[i] % 1000 + i


OWN = ["i", "i % n", "min(i, n - 1)", "max(i, 0)", "i - n", "i if i < n else 0", "itself(i)"]
OWN += ["i // width * width + i % width", "i + table[1]"]
NEIGHBOURS = ["(i + 1) % n", "i - 1", "min(i + 1, n - 1)", "i + table[2] * (i > 0)"]
OTHERS = ["i if i != 77 else 3", "b[i] % n"]


@pytest.mark.parametrize("index", OWN + NEIGHBOURS + OTHERS)
def test_kernels_fuse_exactly_when_each_thread_keeps_to_its_own(index):
    kernel = compiled(index)
    with ng.Graph() as g:
        a, b, table = g.zeros(N, np.int64, "a"), g.array(np.arange(N)), g.array([5, 0, -1])
        for t in g.loop(5):
            square[2, 128](b)
            kernel[7, 32](a, b, table, 13)
    table, found = optimized(g, "cpu", "a")
    expected, b, table_ = np.zeros(N, np.int64), np.arange(N), [5, 0, -1]
    for t in range(5):
        b = b * b % 1000 + np.arange(N)
        names = {"n": N, "b": b, "table": table_, "width": 13, "itself": int}
        expected += [b[eval(index, names | {"i": i})] for i in range(N)]
    np.testing.assert_array_equal(found, expected)
    how = "fused" if index in OWN else "tiled" if index in NEIGHBOURS else "alone"
    assert list(table.how) == [how] * 2
    assert (how == "alone") == ("not fused with 'square' (at " + __file__ in table.notes[1])


def test_a_grid_stride_loop_runs_inside_its_kernel(device):
    with ng.Graph() as g:
        b = g.zeros(N, np.int64, "b")
        for t in g.loop(50):
            count_up[2, 32](b)
    table, b = optimized(g, device, "b")
    assert "runs inside the kernel" in table.notes[0]
    np.testing.assert_array_equal(b, 50 * np.arange(N))


@cuda.jit
def scale(dst, src, k):
    j, i = cuda.grid(2)
    if i < dst.shape[0] and j < dst.shape[1]:
        dst[i, j] += k * src[i, j]


def test_fills_and_copies_join_kernels_of_other_block_shapes(device):
    first = np.arange(40 * 50.0).reshape(40, 50)
    with ng.Graph() as g:
        a, b, c = g.array(first), g.zeros((40, 50)), g.zeros((40, 50), name="c")
        g.fill(b, 1.0)
        scale[(2, 5), (32, 8)](b, a, 2.0)
        scale[(4, 3), (16, 16)](a, b, 3.0)
        g.copy(c, a)
    table, c = optimized(g, device, "c")
    np.testing.assert_array_equal(c, first + 3 * (1 + 2 * first))
    assert table.notes[0].endswith("these nodes: fill, scale, copy.")
    assert len(lower(g._blueprint().body, Settings(), HOPPER).block.steps) == 1


@cuda.jit
def smooth(u, out):
    x, y = cuda.grid(2)
    if x < u.shape[0] and y < u.shape[1]:
        out[x, y] = u[x - 1, y] + u[x, y - 1] + float32(cuda.threadIdx.x + 100 * cuda.blockIdx.y)


def test_threads_turn_to_follow_memory_and_still_see_their_own_launch(device):
    first = np.random.default_rng(0).integers(0, 99, (500, 300)).astype(np.float32)
    for order, turned in (("C", True), ("F", False)):
        with ng.Graph() as g:
            u = g.array(np.array(first, order=order))
            smooth[(32, 19), (16, 16)](u, g.array(np.array(first, order=order), name="out"))
        table, out = optimized(g, device, "out")
        x, y = np.indices(first.shape)
        np.testing.assert_array_equal(
            out, np.roll(first, 1, 0) + np.roll(first, 1, 1) + x % 16 + y // 16 * 100
        )
        assert ("thread order is changed" in table.notes[0]) == turned


def test_a_fault_in_a_turned_launch_names_the_users_thread(device):
    with ng.Graph() as g:
        smooth[(32, 19), (16, 16)](g.zeros((500, 300), np.float32), g.zeros((500, 299), np.float32)[:, :])
    with g.instantiate(device, checks=True) as sim:
        assert "thread order" in sim.explain().notes[0]
        with pytest.raises(
            IndexError, match=r"size 299 in kernel 'smooth', thread \(\d+, 11, 0\) of block \(\d+, 18"
        ):
            sim.run()


def test_a_transposed_array_is_seen_as_declared(device):
    with ng.Graph() as g:
        cavity, frames = lattice.Cavity(128, g.array), g.zeros((20, 130**2), name="frames")
        g.bind(cavity.f, name="f")
        for t in g.loop(20):
            cavity.step()
            g.copy(frames[t], cavity.f[:, 5])
    table, f, frames = optimized(g, device, "f", "frames")
    assert "transposed while the loop runs: argument 4 ('f')" in table.notes[0]
    assert list(table.how[:4]) == ["fused", "fused", "fused", "alone"]
    assert np.ptp(frames[-1]) > 0
    np.testing.assert_array_equal(frames[-1], f[:, 5])


@cuda.jit
def shift(out, source, offsets, times):
    i = cuda.grid(1)
    if i < out.size:
        out[i] += times * source[(i + offsets[0]) % source.size]


def shifting(table):
    with ng.Graph() as g:
        out, source = g.zeros(N, np.int64, "out"), g.array(np.arange(N))
        table = g.array(table) if isinstance(table, list) else table
        for t in g.loop(200):
            node = shift[2, 128](out, source, table, 1)
    return g, table, node


def by_write(sim, table):
    sim.write(table, [7])


def by_view(sim, table):
    view = sim.view(table)
    sim.run()
    sim.write("out", 0)
    (np.from_dlpack(view) if sim.device == "cpu" else cuda.as_cuda_array(view))[0] = 7


def by_the_caller(sim, table):
    table[0] = 7


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize(
    ("make", "change"),
    [(list, by_write), (list, by_view), (np.array, by_the_caller), (cuda.to_device, by_the_caller)],
)
def test_a_table_that_is_compiled_in_may_still_change(device, make, change, starts):
    if make is cuda.to_device and device == "cpu":
        pytest.skip("the CPU device takes no GPU array")
    g, table, _ = shifting(make([3]))
    with g.instantiate(device) as sim:
        sim.run()
        assert "constants: argument 4 ('times'), argument 3 ('offsets')" in sim.explain().notes[0]
        np.testing.assert_array_equal(sim.read("out"), 200 * np.roll(np.arange(N), -3))
        sim.write("out", 0)
        change(sim, table)
        sim.start() if starts else sim.run()
        np.testing.assert_array_equal(sim.read("out"), 200 * np.roll(np.arange(N), -7))
        assert "'offsets'" not in sim.explain().notes[0]


def test_an_edited_node_is_compiled_once_more_and_no_more(device):
    g, table, node = shifting([0])
    out, source = node.operands["args"][:2]
    with g.instantiate(device) as sim:
        stubs = set()
        for times in (2, 3, 4):
            sim[node].update(args=(out, source, table, times))
            stubs |= {step.stub for step in sim._state.machine.program.block.walk() if isinstance(step, Call)}
            sim.run()
        sim[node].enabled = False
        sim.run()
        np.testing.assert_array_equal(sim.read("out"), 200 * 9 * np.arange(N))
    assert len(stubs) == 1


def test_a_sweep_over_a_table_compiles_once(device):
    g, table, _ = shifting([0])
    g.bind(table, name="offsets")
    result = ng.sweep(g, {"offsets": [[1], [2], [3]]}, ["out"], device=device, strategy="batch")
    np.testing.assert_array_equal(result.out, [200 * np.roll(np.arange(N), -n) for n in (1, 2, 3)])
    assert result.attrs["compiles"] == 1


def test_a_second_sweep_sees_an_edit_of_the_graph(device):
    g, _, node = shifting([0])
    for times in (1, 1, 2):
        if times == 2:
            node.update(args=(*node.operands["args"][:3], 2))
        result = ng.sweep(g, {"out": [np.zeros(N, int)]}, ["out"], device=device)
        np.testing.assert_array_equal(result.out[0], 200 * times * np.arange(N))


@cuda.jit
def drift(x, t):
    i = cuda.grid(1)
    if i < x.size:
        x[i] = (3 * x[i] + t + i) % 10007


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (0, 1), (0, 100), (7, 133), (-13, 40)])
def test_a_periodic_output_leaves_the_other_passes_in_the_kernel(device, start, stop):
    with ng.Graph() as g:
        x, totals = g.zeros(N, np.int64, "x"), g.zeros(8, np.int64, "totals")
        for t in g.loop(g.param("start", start), g.param("stop", stop)):
            drift[2, 128](x, t)
            with g.when((t + 1) % 25 == 0):
                g.reduce("sum", x, totals[t // 25, ...])
    table, x, totals = optimized(g, device, "x", "totals")
    expected, sums = np.zeros(N, np.int64), np.zeros(8, np.int64)
    for t in range(start, stop):
        expected = (3 * expected + t + np.arange(N)) % 10007
        if (t + 1) % 25 == 0:
            sums[t // 25] = expected.sum()
    assert (x.tolist(), totals.tolist()) == (expected.tolist(), sums.tolist())
    assert "up to 25 steps in a launch" in table.notes[0]


def test_the_state_of_a_loop_stays_in_registers_and_a_launch_stays_short():
    program = lower(langevin.model(10**6, 10**6)._blueprint().body, Settings(), HOPPER)
    step = next(step for step in program.block.walk() if isinstance(step, Call))
    ptx = link_entry(step.stub, "sm_90", "ptx").data.decode()
    loop = ptx[ptx.rindex("$L__BB", 0, ptx.index("fma.rn")) :].partition("bra ")[0]
    assert "fma.rn" in loop and ".global" not in loop
    assert 100 < int(program.explain()[0].notes.partition("up to ")[2].split()[0].replace(",", "")) < 20_000


@cuda.jit
def iterate(x):
    i = cuda.grid(1)
    if i < x.size:
        while x[i] > 1:
            x[i] = x[i] / (1 + x[i] / 3)


@pytest.mark.parametrize(("threads", "inside"), [(10**7, True), (10**9, False)])
def test_a_while_of_unknown_length_leaves_a_few_steps_in_a_launch(threads, inside):
    with ng.Graph() as g:
        x = g.zeros(threads)
        for t in g.loop(100):
            iterate[threads // 100, 100](x)
    notes = lower(g._blueprint().body, Settings(), HOPPER).explain()[0].notes
    assert ("up to 4 steps" if inside else "only a few passes") in notes


def test_slow_float64_makes_a_batch_the_better_choice():
    with ng.Graph() as g:
        scale[(2, 8), (32, 8)](g.zeros((64, 64)), g.zeros((64, 64)), 2.0)
    facts = (
        g._blueprint().body.items[0].op.code.facts._replace(operations={"fmul double": 8, "fadd double": 8})
    )
    assert operator.lt(*cost.resident_and_batch(4096, 8, [facts], Rates(), 1))
    assert operator.gt(*cost.resident_and_batch(4096, 8, [facts], Rates(float64_lanes=2), 1))


@cuda.jit
def add_entry(out, table, row, column, unused):
    i = cuda.grid(1)
    if i < out.size:
        out[i] += table[row, column]


def adding_entries(table, unused=lambda g, t: 0):
    with ng.Graph() as g:
        out, table = g.zeros(1024, np.int64, "out"), table(g)
        for t in g.loop(10):
            add_entry[8, 128](out, table, 0, 1, unused(g, t))
    return g


def test_a_table_in_fortran_order_is_read_as_it_lies(device):
    table, out = optimized(adding_entries(lambda g: np.array([[0, 1, 2], [10, 11, 12]]).T), device, "out")
    assert set(out) == {100}
    assert "'table'" in table.notes[0] and "runs inside the kernel" in table.notes[0]


def test_a_table_that_is_compiled_in_is_state_like_any_other(device):
    with adding_entries(lambda g: g.array([[0, 2]])).instantiate(device) as sim:
        sim.run()
        sim.update(adding_entries(lambda g: g.array([[0, 8]])))
        sim.run()
        assert set(sim.read("out")) == {40}


def test_an_argument_that_is_not_used_still_faults(device):
    with adding_entries(lambda g: g.array([[0, 2]]), lambda g, t: 10 // (t - 4)).instantiate(device) as sim:
        with pytest.raises(ZeroDivisionError, match="add_entry"):
            sim.run()
        assert set(sim.read("out")) == {18}


@cuda.jit
def scatter(a, hashes):
    i = cuda.grid(1)
    if i < len(a):
        for q in range(9):
            a[i, q] += q
        a[i, hashes[i] - hashes[i] // np.uint64(9) * np.uint64(9)] += 100


def test_copies_elements_and_hashed_columns_follow_a_transposed_array(device):
    hashes = np.random.default_rng(0).integers(2**61, 2**64, 100_000, np.uint64)
    with ng.Graph() as g:
        a, b = (g.zeros((hashes.size, 9), np.int64, name) for name in "ab")
        probe, keys = g.zeros(30, np.int64, "probe"), g.array(hashes)
        for t in g.loop(30):
            scatter[400, 256](a, keys)
            b[:] = a
            probe[t] = a[7, 1]
    table, a, b, probe = optimized(g, device, "a", "b", "probe")
    assert "transposed" in table.notes[0]
    np.testing.assert_array_equal(b, 30 * (np.arange(9) + 100 * (hashes[:, None] % 9 == np.arange(9))))
    np.testing.assert_array_equal(probe, np.arange(1, 31) * a[7, 1] // 30)


@cuda.jit
def add_rows(out, rows):
    i = cuda.grid(1)
    for q in range(rows.shape[1]):
        out[i] += rows[i, q]


def test_until_sees_what_a_periodic_branch_writes_to_a_transposed_array(device):
    with ng.Graph() as g:
        out, rows = g.zeros(2**14, np.int64, "out"), g.zeros((2**14, 16), np.int64)
        for t in g.loop(100, until=lambda: rows[0, 1] >= 3, count=g.zeros(1, np.int64, "passes")):
            add_rows[64, 256](out, rows)
            with g.when(t % 10 == 9):
                g.fill(rows, t // 10 + 1)
    table, out, passes = optimized(g, device, "out", "passes")
    assert "transposed" in table.notes[0] and "inside the kernel" in table.notes[0]
    assert (passes, set(out)) == (30, {16 * (10 + 20)})


def test_an_edge_that_points_backwards_is_kept(device):
    with ng.Graph() as g:
        a, b = g.zeros(N, np.int64, "a"), g.zeros(N, np.int64, "b")
        nodes = [square[2, 128](a), square[2, 128](a), count_up[2, 128](b), count_up[2, 128](b)]
    nodes[0].pred.add(nodes[3])
    np.testing.assert_array_equal(optimized(g, device, "a", "b")[2], 2 * np.arange(N))


def test_a_loop_whose_bound_faults_counts_no_passes(device):
    with ng.Graph() as g:
        count, b = g.array([77], name="count"), g.zeros(N, np.int64)
        for t in g.loop(10 // g.param("zero", 0), count=count):
            square[2, 128](b)
    with g.instantiate(device) as sim:
        with pytest.raises(ZeroDivisionError):
            sim.run()
        assert sim.read("count") == 0


@cuda.jit
def add_first(b, time):
    i = cuda.grid(1)
    if i < b.size:
        b[i] += time[0]


def test_a_scalar_statement_joins_a_kernel_that_does_not_read_it(device):
    with ng.Graph() as g:
        b, time, clock = (
            g.zeros(N, np.int64, "b"),
            g.zeros(2, np.int64, "time"),
            g.zeros(1, np.int64, "clock"),
        )
        for t in g.loop(9):
            add_first[2, 128](b, time)
            count_up[2, 128](b[::-1])
            time[0] += 2 + time[1] + t
            time[1] += 1
        for t in g.loop(20):
            count_up[2, 128](b)
            clock[0] += t
    table, b, time, clock = optimized(g, device, "b", "time", "clock")
    times = np.cumsum(2 + 2 * np.arange(9))
    assert (time.tolist(), clock) == ([times[-1], 9], 190)
    np.testing.assert_array_equal(b, times[:-1].sum() + 9 * np.arange(N)[::-1] + 20 * np.arange(N))
    assert list(table.how) == ["alone", "fused", "fused"]
    assert "nodes: count_up, fill" in table.notes[1] and "inside the kernel" in table.notes[2]


def test_a_statement_beside_a_kernel_does_not_fault_on_its_own_result(device):
    with ng.Graph() as g:
        square[2, 128](g.zeros(N, np.int64))
        quotient = g.array([20], name="quotient")
        quotient[0] = 10 // quotient[0]
    assert optimized(g, device, "quotient")[1] == 0


def test_the_explanation_names_the_line_that_stopped_a_pass():
    with ng.Graph() as g:
        b = g.zeros(N, np.int64)
        square[2, 128](b)
        add_first[2, 128](g.zeros(N, np.int64), b)
    line = add_first.py_func.__code__.co_firstlineno + 4
    assert f"('time') of kernel 'add_first' at {__file__}:{line}." in g.instantiate("cpu").explain().notes[1]


@cuda.jit
def average(u, out):
    i = cuda.grid(1)
    out[i] = (u[i - 1] + u[i]) / 2


def test_the_notes_name_the_node_that_keeps_a_loop_as_it_is():
    with ng.Graph() as g:
        u, out, means = g.zeros(1024), g.zeros(1024), g.zeros(100)
        for t in g.loop(100):
            average[4, 256](u, out)
            g.swap(u, out)
        for t in g.loop(100):
            average[4, 256](u, out)
            u, out = out, u
            with g.when(t * t % 7 == 0):
                means[t] = u.mean()
    swapping, branching = g.instantiate("cpu").explain().notes
    assert "is not tiled, because the swap node" in swapping
    assert "out of range" not in branching
    assert "stays outside the kernel, because the branch node" in branching


def test_a_statement_whose_terms_share_their_parts_is_tiled_at_once(device):
    def root(square):
        guess = square
        for _ in range(25):
            guess = (guess + square / guess) / 2
        return guess

    with ng.Graph() as g:
        u, out = g.array(np.arange(1.0, 1025), name="u"), g.zeros(1024)
        for t in g.loop(100):
            average[4, 256](u, out)
            out[0] = 3 * root(out[1]) + root(t + 1.0)
            u, out = out, u
    table, u = optimized(g, device, "u")
    expected = np.arange(1.0, 1025)
    for t in range(100):
        expected = (np.roll(expected, 1) + expected) / 2
        expected[0] = 3 * root(expected[1]) + root(t + 1.0)
    np.testing.assert_array_equal(u, expected)
    assert table.how[0] == "tiled"


def test_a_node_that_is_given_both_buffers_of_a_swap_is_not_fused(device):
    @cuda.jit
    def advance(u, out, total):
        i = cuda.grid(1)
        out[i] = u[i] + total[i] % 7

    @cuda.jit
    def mirror(both, total):
        i = cuda.grid(1)
        total[i] += both[0, total.size - 1 - i]

    with ng.Graph() as g:
        both, other = g.array(np.arange(128).reshape(2, 64)), g.zeros((2, 64), int)
        u, out, total = both[0], both[1], g.zeros(64, int, name="total")
        for _ in g.loop(4):
            advance[2, 32](u, out, total)
            node = mirror[2, 32](other, total)
            u, out = out, u
    node.update(args=(both, total))
    assert set(optimized(g, device, "total")[0].how) == {"alone"}
