"""Every strategy gives each point what the model alone gives."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import xoroshiro128p_uniform_float32
from sweep_models import FIRST, SIZE, shift, shifted, shifting

import numgraph as ng
from numgraph._devices import open_device
from numgraph._errors import OutOfMemoryError
from numgraph._sweep import engine

each_entry = pytest.mark.parametrize(
    ("strategy", "specialize"),
    [("update", True), ("update", False), ("batch", True), ("batch", False), ("resident", True)],
)
each_strategy = pytest.mark.parametrize("strategy", ["update", "batch", "resident"])


@each_entry
def test_every_combination_in_order(device, strategy, specialize):
    gains, offsets = [0.5, 2.0, 0.25], np.linspace(-1, 1, 7)
    points = {"gain": gains, "offset": offsets}
    result = ng.sweep(shifting(), points, ["u"], device=device, strategy=strategy, specialize=specialize)
    assert result.u.dims == ("gain", "offset", "u_dim_0")
    np.testing.assert_array_equal(result.u, [[shifted(a, b) for b in offsets] for a in gains])
    np.testing.assert_array_equal(result.offset, offsets)
    assert result.attrs["strategy"] == strategy
    assert (result.status == 0).all()


@each_strategy
def test_points_with_different_step_counts(device, strategy):
    counts = [0, 1, 2, 3, 99, 100, 101, 203, -4]
    result = ng.sweep(
        shifting(), {"steps": counts, "gain": 1.0}, ["u", "previous"], device=device, strategy=strategy
    )
    np.testing.assert_array_equal(result.u[:, 0], [shifted(1.0, steps=n) for n in counts])
    earlier = [shifted(1.0, steps=n - 1) if n > 0 else np.zeros(SIZE) for n in counts]
    np.testing.assert_array_equal(result.previous[:, 0], earlier)


@each_strategy
def test_points_stop_and_branch_on_their_own(device, strategy):
    with ng.Graph() as g:
        limit = g.param("limit", 0.0)
        u, out = g.array(FIRST, name="u"), g.zeros(SIZE, np.float64)
        passes, log = g.zeros(1, np.int64, name="passes"), g.zeros(40, np.float64, name="log")
        for t in g.loop(40, until=lambda: u[0] > limit, count=passes):
            with g.when(u[0] % 3 == 0):
                for inner in g.loop(t % 4):
                    log[t] = log[t] + u[1] + inner
            with g.otherwise():
                log[t] = -limit
            shift[1, SIZE](u, out, 1.0, 2.0)
            u, out = out, u

    def expected(limit):
        u, log = FIRST, np.zeros(40)
        for t in range(40):
            log[t] = sum(u[1] + inner for inner in range(t % 4)) if u[0] % 3 == 0 else -limit
            u = shifted(1.0, 2.0, 1, u)
            if u[0] > limit:
                break
        return u, t + 1, log

    limits = [0.0, 4.0, 7.0, 30.0, 61.0, 1e9]
    result = ng.sweep(g, {"limit": limits}, ["u", "passes", "log"], device=device, strategy=strategy)
    for n, limit in enumerate(limits):
        for name, value in zip(("u", "passes", "log"), expected(limit)):
            np.testing.assert_array_equal(result[name][n], value)


@cuda.jit
def indices(out, tag):
    x, y, z = cuda.grid(3)
    out[z, y, x] = tag + 10 * cuda.blockIdx.z + 1000 * cuda.gridDim.z + 10_000 * cuda.gridsize(3)[2]


@each_entry
def test_a_kernel_sees_the_z_of_its_own_launch(device, strategy, specialize):
    with ng.Graph() as g:
        indices[(1, 2, 3), (4, 1, 2)](g.zeros((6, 2, 4), np.int64, name="out"), g.param("tag", 0))
    result = ng.sweep(g, {"tag": range(5)}, ["out"], device=device, strategy=strategy, specialize=specialize)
    expected = np.arange(5)[:, None] + 10 * (np.arange(6) // 2) + 63_000
    np.testing.assert_array_equal(result.out, np.broadcast_to(expected[..., None, None], (5, 6, 2, 4)))


@cuda.jit
def draw(states, out, scale):
    out[cuda.threadIdx.x] = scale * xoroshiro128p_uniform_float32(states, cuda.threadIdx.x)


@each_strategy
def test_random_states_start_anew_and_follow_a_swept_seed(device, strategy):
    with ng.Graph() as g:
        states = g.random_states(8, g.param("seed", 1))
        draw[1, 8](states, g.zeros(8, np.float64, name="out"), g.param("scale", 1.0))
    with g.instantiate(device) as sim:
        alone = [(sim.run(seed=seed), sim.read("out"))[1] for seed in (1, 2, 3)]
    seeds = ng.sweep(g, {"seed": [1, 2, 3], "scale": [1.0, 2.0]}, ["out"], device=device, strategy=strategy)
    np.testing.assert_array_equal(seeds.out, [[row, 2 * row] for row in alone])
    scales = ng.sweep(g, {"scale": [1.0] * 40}, ["out"], device=device, strategy=strategy)
    np.testing.assert_array_equal(scales.out, [alone[0]] * 40)


@each_strategy
def test_bound_arrays_are_read_once_and_never_changed(device, strategy):
    memory = np.arange(2.0 * SIZE)
    with ng.Graph() as g:
        g.bind(memory, name="all")
        shift[1, SIZE](memory[:SIZE], memory[SIZE:], 2.0, g.param("offset", 0.0))
    with ng.Sweep(g, ["all"], device=device, strategy=strategy) as run:
        memory[0] = -1
        result = run({"offset": [1.0, 2.0]})
    np.testing.assert_array_equal(result["all"], [[*FIRST, *shifted(2.0, b, 1)] for b in (1.0, 2.0)])
    np.testing.assert_array_equal(memory[1:], np.arange(1.0, 2 * SIZE))


@each_strategy
def test_an_axis_over_first_contents(device, strategy):
    starts = [FIRST, FIRST[::-1], np.ones(SIZE, np.int32)]
    result = ng.sweep(shifting(), {"u": starts, "gain": [1.0, 2.0]}, ["u"], device=device, strategy=strategy)
    assert result.u.dims == ("u_initial", "gain", "u_dim_0")
    np.testing.assert_array_equal(result.u, [[shifted(a, first=u) for a in (1.0, 2.0)] for u in starts])


@each_strategy
def test_allocations_and_reductions(device, strategy):
    with ng.Graph() as g:
        work = g.allocate(SIZE, np.float64)
        shift[1, SIZE](g.array(FIRST), work, g.param("gain", 1.0), 0.0)
        g.reduce("sum", work, g.zeros(1, np.float64, name="total"))
        g.free(work)
    result = ng.sweep(g, {"gain": np.arange(40.0)}, ["total"], device=device, strategy=strategy)
    np.testing.assert_array_equal(result.total[:, 0], np.arange(40.0) * FIRST.sum())


def test_auto_says_why_it_did_not_batch(device):
    seen = []
    with ng.Graph() as g:
        u = g.zeros(2, np.float64, name="u")
        g.fill(u, g.param("x", 0.0))
        g.callback(lambda a: seen.append(a[0]), u)
    result = ng.sweep(g, {"x": [3.0, 1.0, 2.0]}, ["u"], device=device)
    assert (result.attrs["strategy"], seen) == ("update", [3.0, 1.0, 2.0])
    assert "callback" in result.attrs["strategy_reason"]
    with pytest.raises(ng.GraphError, match="'batch' cannot serve this graph: the callback"):
        ng.sweep(g, {"x": [1.0]}, ["u"], device=device, strategy="batch")
    fastest = ng.sweep(shifting(), {"gain": [1.0]}, ["u"], device=device).attrs["strategy"]
    assert fastest == ("resident" if device == "cuda" else "batch")


@pytest.mark.gpu
def test_linked_code_that_reads_z_is_not_batched():
    source = cuda.CUSource('extern "C" __device__ int depth() { return gridDim.z; }')
    depth = cuda.declare_device("depth", "int32()", link=source, abi="c")

    @cuda.jit
    def measure(out, tag):
        out[0] = depth() + tag

    with ng.Graph() as g:
        measure[1, 1](g.zeros(1, np.int64, name="out"), g.param("tag", 0))
    result = ng.sweep(g, {"tag": range(9)}, ["out"])
    assert result.attrs["strategy"] == "update"
    np.testing.assert_array_equal(result.out[:, 0], np.arange(1, 10))


@pytest.mark.gpu
def test_device_arrays_from_closures():
    table, log = cuda.to_device(FIRST), cuda.to_device(np.zeros(1))

    @cuda.jit
    def reads(out, n):
        out[0] = table[n]

    @cuda.jit
    def writes(out, n):
        log[0] = n

    graphs = [ng.Graph(), ng.Graph()]
    for g, kernel in zip(graphs, (reads, writes)):
        g.launch(kernel, ng.LaunchConfig(1, 1), g.zeros(1, np.float64, name="out"), g.param("n", 0))
    np.testing.assert_array_equal(ng.sweep(graphs[0], {"n": [3, 5]}, ["out"]).out[:, 0], [3, 5])
    with pytest.raises(ng.GraphError, match="closure of kernel 'writes' may be written"):
        ng.sweep(graphs[1], {"n": [3, 5]}, ["out"])


def test_points_that_do_not_fit_go_in_chunks(device, monkeypatch):
    monkeypatch.setattr(type(open_device(device)), "free_bytes", lambda self: 20_000)
    offsets = np.arange(100.0)
    with ng.Sweep(shifting(), ["u"], device=device, strategy="batch") as run:
        result = run({"offset": offsets})
        (used,) = run._coordinator.solver._engines.values()
    assert len(used.lanes) * used.capacity < 40
    np.testing.assert_array_equal(result.u, [shifted(offset=b) for b in offsets])


def test_running_out_of_memory_shrinks_the_chunk(device, monkeypatch):
    real = engine.Lane

    def cramped(recipe, program, device, capacity, shared):
        if capacity > 3:
            device.allocate(2**50)
        return real(recipe, program, device, capacity, shared)

    with pytest.raises(OutOfMemoryError):
        open_device(device).allocate(2**50)
    monkeypatch.setattr(engine, "Lane", cramped)
    result = ng.sweep(shifting(), {"offset": np.arange(100.0)}, ["u"], device=device)
    np.testing.assert_array_equal(result.u, [shifted(offset=b) for b in range(100)])


@each_strategy
def test_an_open_sweep_makes_nothing_anew(device, strategy, monkeypatch):
    with ng.Sweep(shifting(), ["u"], device=device, strategy=strategy) as run:
        assert run({"offset": 2.0}).attrs["compiles"] == 1
        for name in ("allocate", "staging", "build"):
            monkeypatch.setattr(type(open_device(device)), name, None)
        for offsets in ([1.0], np.arange(700.0), [5.0, 6.0, 7.0]):
            result = run({"offset": offsets})
            np.testing.assert_array_equal(result.u, [shifted(offset=b) for b in offsets])
            assert result.attrs["compiles"] == 0
    with pytest.raises(ng.Error, match="closed"):
        run({"offset": 2.0})


def test_scipy_fits_a_parameter(device):
    from scipy.optimize import minimize_scalar

    measured = shifted(gain=0.8)
    with ng.Sweep(shifting(), ["u"], device=device) as run:
        best = minimize_scalar(
            lambda gain: np.sum((run({"gain": gain}).u.values - measured) ** 2), bounds=(0, 1)
        )
    assert best.x == pytest.approx(0.8, abs=1e-4)


@each_strategy
def test_a_failed_point_spares_the_rest(device, strategy):
    with ng.Graph() as g:
        table = g.array([1.0, np.inf, 3.0, 4.0])
        g.zeros(1, np.float64, name="out")[0] = table[g.param("row", 0)]

    def post(point):
        return {"inverse": 1 / int(point["out"][0] - 3) if np.isfinite(point["out"][0]) else 0}

    points = {"row": [0, 1, 2, 9, 3]}
    with pytest.warns(RuntimeWarning, match="1 of 5 points failed.*point 3: index 9 is out of range"):
        result = ng.sweep(g, points, ["out"], device=device, strategy=strategy)
    np.testing.assert_array_equal(result.status, [0, 1, 0, 2, 0])
    np.testing.assert_array_equal(result.out[:, 0], [1, np.inf, 3, np.nan, 4])
    with pytest.warns(RuntimeWarning, match="2 of 5 points failed"):
        result = ng.sweep(g, points, ["out"], device=device, strategy=strategy, post=post)
    np.testing.assert_array_equal(result.status, [0, 1, 3, 2, 0])
    np.testing.assert_array_equal(result.inverse, [-0.5, 0, np.nan, np.nan, 1])
    assert result.status.flag_meanings.split()[1:] == ["ok", "not_finite", "fault", "post_failed"]


@each_strategy
def test_an_index_out_of_range_in_a_kernel_marks_its_point(strategy):
    @cuda.jit
    def poke(out, n):
        out[n] = 1

    with ng.Graph() as g:
        poke[1, 1](g.zeros(2, np.float64, name="out"), g.param("n", 0))
    with pytest.warns(RuntimeWarning, match="kernel 'poke'"):
        result = ng.sweep(g, {"n": [0, 2, 1]}, ["out"], device="cpu", strategy=strategy)
    np.testing.assert_array_equal(result.out, [[1, 0], [np.nan, np.nan], [0, 1]])


def test_a_result_too_large_for_memory_is_refused_at_once():
    g = ng.Graph()
    g.fill(g.zeros(2**24, np.float64, name="u"), g.param("x", 0.0))
    with pytest.raises(ng.Error, match="store="):
        ng.sweep(g, {"x": np.arange(10.0**6)}, ["u"], device="cpu")


def test_the_dataset_describes_itself_and_can_be_saved(device, tmp_path):
    import xarray
    from matplotlib.figure import Figure

    result = ng.sweep(shifting(), {"gain": [0.5, 1.0, 2.0]}, "u", device=device)
    assert result.attrs["device"].startswith(device)
    assert (result.attrs["param_offset"], result.attrs["param_steps"]) == (1.0, 5)
    assert f"numgraph {ng.__version__}" in result.attrs["versions"]
    assert result.attrs["seconds"] > 0
    result.to_netcdf(tmp_path / "result.nc")
    with xarray.open_dataset(tmp_path / "result.nc") as saved:
        xarray.testing.assert_equal(saved, result)
    assert result.u.plot(ax=Figure().subplots()).get_array().shape == (3, SIZE)


@pytest.mark.parametrize("progress", [True, False])
def test_progress(progress, capsys):
    ng.sweep(shifting(), {"gain": [0.5, 1.0, 2.0]}, ["u"], device="cpu", progress=progress)
    assert ("3/3" in capsys.readouterr().err) == progress
