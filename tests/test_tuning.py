"""`ng.tune`: what it chooses, what it refuses to choose, and what it leaves alone.

A candidate that should win does hundreds of times less work, so that no test depends on a close timing.
"""

import json
import time

import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import xoroshiro128p_uniform_float32
from numpy.testing import assert_array_equal

import numgraph as ng
from numgraph._tune.evaluator import Evaluator, clearly_faster

N = 128
FIRST = np.arange(1, N + 1, dtype=np.int64)
NARROW, WIDE = ng.LaunchConfig(4, 32), ng.LaunchConfig(1, 128)


@cuda.jit(device=True)
def dawdle(x, rounds):
    """Return 0, after work that no compiler can remove: -1 is no square modulo this prime."""
    x += 1
    for _ in range(rounds):
        x = (x * x + 1) % 1_000_003
    return 1 if x == 0 else 0


@cuda.jit
def triple(a, rounds):
    """Right for any block, and fast only with 64 threads."""
    i = cuda.grid(1)
    if i < a.size:
        a[i] = (3 * a[i] + dawdle(a[i], 0 if cuda.blockDim.x == 64 else rounds)) % 1009


@cuda.jit
def hasty(a, rounds):
    """Wrong with more than 32 threads, and fast there."""
    i = cuda.grid(1)
    if i < a.size and cuda.blockDim.x <= 32:
        a[i] = (3 * a[i] + dawdle(a[i], rounds)) % 1009


def tripled(passes):
    return FIRST * pow(3, passes, 1009) % 1009


def rounds_on(device):
    """A GPU that other processes share can keep a launch waiting for milliseconds."""
    return 60_000 if device == "cpu" else 2_000_000


def model(device, config=None, kernel=triple, passes=1):
    g = ng.Graph()
    a = g.array(FIRST, name="a")
    for t in g.loop(passes):
        g.launch(kernel, config or ng.LaunchConfig.cover(N, 32), a, rounds_on(device))
    return g


def outcome(graph, device, tuning):
    with graph.instantiate(device, tuning=tuning) as sim:
        sim.run()
        return sim.read("a")


@pytest.fixture(autouse=True)
def _only_launches(monkeypatch):
    """Keep the searches short. The other settings have tests of their own."""
    monkeypatch.setattr("numgraph._tune.space._UNROLLS", (25,))
    monkeypatch.setattr("numgraph._tune.space._REGISTER_STEPS", ())


def tune(*args, budget=200, **options):
    return ng.tune(*args, budget=budget, progress=False, **options)


def test_finds_the_fast_block_and_applies_it(device):
    tuning = tune(model(device), device=device)
    assert tuning.settings["triple.launch"] == (64, 1, 1)
    assert tuning.speedup > 2 and tuning.search == "exhaustive"
    trials = tuning.trials
    assert set(trials["triple.launch"]) == {None, (64, 1, 1), (128, 1, 1)}
    assert trials.chosen.sum() == 1 and trials.speedup[0] == 1
    # The length of a loop is no part of what a tuning is made for.
    assert_array_equal(outcome(model(device, passes=2), device, tuning), tripled(2))
    with model(device).instantiate(device, tuning=tuning) as sim:
        assert sim.profile().block[0] == (64, 1, 1)
        sim.update(model(device))
        assert sim.profile().block[0] == (64, 1, 1)


def test_forall_opens_the_block_shape_and_a_fixed_launch_does_not():
    def recorded(launch):
        with ng.Graph() as g:
            launch(g.array(FIRST, name="a"), 60_000)
        return g

    assert tune(recorded(lambda *args: triple.forall(N)(*args)), device="cpu").speedup > 3
    with pytest.warns(RuntimeWarning, match="nothing to tune.*'triple'.*forall.*space="):
        tuning = tune(recorded(triple[4, 32]), device="cpu")
    assert (tuning.speedup, tuning.settings, len(tuning.trials)) == (1, {}, 1)


def test_a_wrong_candidate_is_recorded_and_never_chosen(device):
    g = model(device, kernel=hasty)
    tuning = tune(g, device=device)
    wrong = tuning.trials.dropna(subset="hasty.launch")
    assert set(wrong.status) == {"wrong"} and not wrong.chosen.any()
    assert all("'a' differs in 128 of 128 elements" in reason for reason in wrong.reason)
    assert "hasty.launch" not in tuning.settings
    assert_array_equal(outcome(g, device, tuning), tripled(1))


def test_unnamed_arrays_are_checked_unless_outputs_leaves_them_out():
    g = ng.Graph()
    g.array(FIRST, name="untouched")
    g.launch(hasty, NARROW, g.array(FIRST), 60_000)
    assert "argument 1 ('a') of kernel 'hasty'" in tune(g, {hasty: [WIDE]}, device="cpu").trials.reason[1]
    assert tune(g, {hasty: [WIDE]}, outputs=["untouched"], device="cpu").settings == {"hasty.launch": WIDE}


def test_the_space_adds_launches_for_a_node_and_records_those_that_fail(device):
    g = ng.Graph()
    node = g.launch(triple, NARROW, g.array(FIRST, name="a"), rounds_on(device), name="step")
    good, greedy = ng.LaunchConfig(2, 64), ng.LaunchConfig(2, 64, shared_memory=10**6)
    tuning = tune(g, {node: [greedy, ng.LaunchConfig(1, 64), good]}, device=device)
    assert tuning.settings == {"step.launch": good}
    assert list(tuning.trials.status) == ["ok", "cannot run", "wrong", "ok"]
    assert "shared memory" in tuning.trials.reason[1]


def by_arguments(p=0, q=0):
    """Fast only where both arguments change at once, which a search of one at a time would miss."""
    if p == 7:
        raise KeyError("no such variant")
    g = ng.Graph()
    g.launch(triple, NARROW, g.array(FIRST, name="a"), 0 if (p, q) == (1, 2) else 60_000)
    return g


def test_arguments_are_searched_in_combination():
    tuning = tune(by_arguments, {"p": [0, 1, 7], "q": np.arange(3)}, device="cpu")
    assert tuning.arguments == {"p": 1, "q": 2} and len(tuning.trials) == 9
    assert "no such variant" in tuning.trials.query("p == 7").reason.iloc[0]
    assert_array_equal(outcome(by_arguments(**tuning.arguments), "cpu", tuning), tripled(1))


@cuda.jit
def rough(x, rounds, error):
    i = cuda.grid(1)
    x[i] += dawdle(i, rounds) + error


def test_a_tolerance_admits_small_differences():
    def build(exact=True):
        g = ng.Graph()
        g.launch(rough, NARROW, g.array(np.ones(N), name="x"), 60_000 * exact, 0.0 if exact else 1e-6)
        return g

    space = {"exact": [False]}
    assert tune(build, space, rtol=1e-7, device="cpu").arguments == {"exact": True}
    assert tune(build, space, rtol=1e-5, device="cpu").arguments == {"exact": False}
    assert tune(build, space, atol=1e-5, device="cpu").arguments == {"exact": False}


def test_a_graph_that_does_not_repeat_itself_needs_a_tolerance():
    g = ng.Graph()
    # On the CPU an allocation still holds what the last run left in it.
    leftover = g.allocate(N, np.float64)
    g.launch(rough, NARROW, leftover, 0, 1.0)
    g.copy(g.zeros(N, name="x"), leftover)
    with pytest.raises(ng.GraphError, match="does not repeat its own results: 'x' differs.*rtol= or atol="):
        tune(g, {rough: [WIDE]}, device="cpu")
    assert tune(g, {rough: [WIDE]}, atol=1e6, device="cpu").trials.status[1] in ("ok", "slow")


@cuda.jit
def draw(states, x):
    i = cuda.grid(1)
    if i < x.size:
        x[i] += xoroshiro128p_uniform_float32(states, i)


def test_each_trial_starts_afresh_and_nothing_outside_changes(device):
    mine, calls = np.zeros(N, np.float32), []
    bound = mine if device == "cpu" else cuda.to_device(mine)
    g = ng.Graph()
    g.launch(draw, NARROW, g.random_states(N, 1), bound)
    g.callback(calls.append, bound)
    trials = tune(g, {draw: [WIDE]}, device=device).trials
    assert len(trials) == 2 and set(trials.status) <= {"ok", "slow"}
    assert not calls and not np.asarray(bound if device == "cpu" else bound.copy_to_host()).any()


@pytest.mark.parametrize("bound", ["constant", "parameter", "nested"])
def test_long_loops_are_shortened(bound):
    g = ng.Graph()
    a = g.array(FIRST, name="a")
    for k in g.loop(g.param("n", 10**12) if bound == "parameter" else 10**12):
        for t in g.loop(k, -(10**9), -1) if bound == "nested" else [0]:
            g.launch(triple, NARROW, a, 10_000)
    tuning = tune(g, {triple: [ng.LaunchConfig(2, 64)]}, device="cpu")
    assert tuning.speedup > 3 and any("shortened" in note for note in tuning.notes)


@cuda.jit
def late(a, t):
    i = cuda.grid(1)
    fast = cuda.blockDim.x == 128
    a[i] += dawdle(i, 0 if fast else 20_000) + (2 if fast and t >= 6 else 1)


def test_the_winner_is_checked_again_on_longer_loops(monkeypatch):
    monkeypatch.setattr(Evaluator, "calibrate", lambda self, budget: setattr(self, "passes", 4))
    monkeypatch.setattr("numgraph._tune.race._FINAL_SECONDS", 100)
    g = ng.Graph()
    a = g.array(FIRST, name="a")
    for t in g.loop(8):
        g.launch(late, NARROW, a, t)
    tuning = tune(g, {late: [WIDE]}, device="cpu")
    assert tuning.settings == {} and "when checked again" in tuning.trials.reason[1]


def test_a_gain_within_the_noise_does_not_count():
    untuned = [1.0, 1.1, 0.9, 1.05, 0.95]
    assert clearly_faster([0.8 * s for s in untuned], untuned)
    assert not clearly_faster([0.95 * s for s in untuned], untuned)
    assert not clearly_faster([0.999] * 5, [1.0] * 5)


def test_the_budget_ends_the_search():
    def slow_to_build(p=0):
        time.sleep(0.05)
        return by_arguments()

    tuning = tune(slow_to_build, {"p": range(10_000)}, budget=1, device="cpu")
    assert tuning.search == "out of time" and len(tuning.trials) <= 21


def test_ctrl_c_returns_the_best_so_far():
    def build(p=0):
        if p == 2:
            raise KeyboardInterrupt
        return by_arguments(p, 2)

    tuning = tune(build, {"p": [1, 2, 3]}, device="cpu")
    assert (tuning.search, tuning.arguments, len(tuning.trials)) == ("interrupted", {"p": 1}, 2)


def test_trials_are_cached_until_the_kernel_changes(monkeypatch):
    def build(factor):
        @cuda.jit
        def scale(a):
            a[cuda.grid(1)] *= factor

        g = ng.Graph()
        g.launch(scale, NARROW, g.array(FIRST, name="a"))
        return g, {scale: [WIDE]}

    first = tune(*build(2), device="cpu")
    assert not first.trials.cached.any()
    assert not tune(*build(3), device="cpu").trials.cached.any()
    monkeypatch.delattr("numgraph._tune.workload.Workload.prepare")
    again = tune(*build(2), device="cpu")
    assert again.trials.cached.all() and again.speedup == first.speedup
    assert_array_equal(again.trials.seconds, first.trials.seconds)


def test_shows_progress(capsys):
    ng.tune(model("cpu"), device="cpu", budget=200, progress=True)
    assert "3 trials, best" in capsys.readouterr().err


@pytest.fixture
def mixed():
    """A tuning with a winner, a wrong candidate and one that cannot run."""
    space = [ng.LaunchConfig(2, 64), ng.LaunchConfig(1, 64), ng.LaunchConfig(4, 32, priority=-99)]
    return tune(model("cpu", NARROW), {triple: space}, device="cpu")


def test_save_and_load(mixed, tmp_path):
    mixed.save(tmp_path / "t.json")
    loaded = ng.Tuning.load(str(tmp_path / "t.json"))
    assert loaded.trials.equals(mixed.trials) and repr(loaded) == repr(mixed)
    assert loaded.settings == {"triple.launch": ng.LaunchConfig(2, 64)}
    assert_array_equal(outcome(model("cpu", NARROW), "cpu", loaded), tripled(1))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:100], "cannot read a tuning"),
        (lambda text: "[1]", "not written by Tuning.save"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3"),
        (lambda text: text.replace('"trials"', '"tries"'), "lacks 'trials'"),
        (lambda text: text.replace('"launch"', '"lunch"'), "lunch"),
    ],
)
def test_a_damaged_file_is_refused(mixed, tmp_path, edit, message):
    mixed.save(path := tmp_path / "t.json")
    path.write_text(edit(path.read_text()))
    with pytest.raises(ValueError, match=message):
        ng.Tuning.load(path)


def test_another_graph_is_refused_and_another_device_warns(mixed, tmp_path):
    for other in model("cpu", WIDE), model("cpu", NARROW, hasty):
        with pytest.raises(ng.GraphError, match="made for another graph"):
            other.instantiate("cpu", tuning=mixed)
        with pytest.raises(ng.GraphError, match="made for another graph"):
            ng.Sweep(other, ["a"], device="cpu", tuning=mixed)
    mixed.save(path := tmp_path / "t.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"device_name": "NVIDIA T4"}))
    with pytest.warns(RuntimeWarning, match="measured on NVIDIA T4"):
        model("cpu", NARROW).instantiate("cpu", tuning=ng.Tuning.load(path))
    with pytest.raises(TypeError, match="Tuning.load"):
        model("cpu", NARROW).instantiate("cpu", tuning=path)


def test_t4(mixed, tmp_path):
    mixed.to_t4(tmp_path / "t4.json")
    saved = json.loads((tmp_path / "t4.json").read_text(), parse_constant=pytest.fail)
    results = saved["results"]
    assert saved["schema_version"] == "1.0.0"
    assert [r["invalidity"] for r in results] == ["correct", "correct", "correctness", "runtime"]
    assert [r["correctness"] for r in results] == [1, 1, 0, 0]
    assert all(r["configuration"].keys() == {"triple.launch"} for r in results)
    assert np.median(results[1]["times"]["runtimes"]) == pytest.approx(1e3 * mixed.trials.seconds[1])


def test_plot(mixed):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert mixed.plot(axes) is axes
    widths = [bar.get_width() for bar in axes.patches]
    assert widths[:2] == pytest.approx([mixed.trials.speedup[1], 1])
    assert [text.get_text().strip() for text in axes.texts] == ["chosen", "", "cannot run", "wrong"]


def swept(device, step=1):
    g = ng.Graph()
    a = g.array(FIRST * step, name="a")
    g.fill(a[:1], g.param("head", 1))
    g.launch(triple, NARROW, a, rounds_on(device) // 2)
    return g


@pytest.mark.parametrize("from_function", [False, True])
def test_tunes_a_sweep(device, from_function, monkeypatch):
    monkeypatch.setattr("numgraph._tune.sweep_workload._STREAMS", (1,))
    source = (lambda step=1: swept(device, step)) if from_function else swept(device)
    points = {"head": [5, 6], "step": [1, 2]} if from_function else {"head": [5, 6]}
    tuning = tune(source, {triple: [ng.LaunchConfig(2, 64)]}, points=points, device=device)
    assert tuning.settings["triple.launch"].block == (64, 1, 1)
    assert {"strategy", "batch", "streams"} <= set(tuning.trials.columns)
    assert "wrong" not in set(tuning.trials.status)
    result = ng.sweep(source, points, ["a"], device=device, tuning=tuning).a.values
    assert_array_equal(result[..., 0].reshape(2, -1)[:, 0], [15, 18])
    assert_array_equal(result.reshape(-1, N)[-1, 1:], tripled(1)[1:] * (1 + from_function) % 1009)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": 3}, TypeError, "model must be"),
        ({"space": [NARROW]}, TypeError, "space must be a dict"),
        ({"space": {3: [NARROW]}}, TypeError, "a key of space"),
        ({"space": {triple: NARROW}}, TypeError, "list of candidates"),
        ({"space": {triple: [(4, 32)]}}, TypeError, "LaunchConfig"),
        ({"space": {triple: []}}, ValueError, "is empty"),
        ({"space": {hasty: [NARROW]}}, ValueError, "'hasty', which is no launch"),
        ({"space": {"tile": [1]}}, ValueError, "pass the function"),
        ({"model": by_arguments, "space": {"r": [1]}}, ValueError, "no argument of the model named 'r'"),
        ({"model": by_arguments, "space": {"p": [1]}, "points": {"p": [0]}}, ValueError, "both"),
        ({"model": lambda: swept("cpu"), "points": {"head": []}}, ValueError, "points is empty"),
        ({"outputs": ["b"]}, ValueError, "no array named 'b'"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": None}, TypeError, "atol"),
        ({"budget": 0}, ValueError, "budget"),
        ({"budget": float("nan")}, ValueError, "budget"),
    ],
)
def test_misuse(options, error, message):
    with pytest.raises(error, match=message):
        ng.tune(**{"model": model("cpu"), "device": "cpu"} | options)


@pytest.mark.parametrize("method", ["save", "load", "to_t4", "plot"])
def test_misuse_of_a_tuning(mixed, method):
    if method == "plot":
        pytest.importorskip("matplotlib")
    with pytest.raises(TypeError, match="must be"):
        getattr(mixed, method)(3)
