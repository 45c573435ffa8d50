"""Gray-Scott in float32, 4,000 steps: numgraph beside plain Numba, replay, JAX and CUDA C++."""

import numpy as np
import peers
import pytest

import numgraph as ng
from kernels import gray_scott

pytestmark = pytest.mark.gpu
STEPS = 4000


def assert_same_patterns(ours, theirs):
    """Another compiler rounds otherwise, and the chaotic points amplify that. Most must agree closely."""
    errors = np.abs(ours - theirs).max(axis=(-2, -1))
    assert np.mean(errors < 1e-2) > 0.75


@pytest.mark.parametrize(("size", "side"), [(64, 32), (128, 16)])
def test_sweep(race, size, side):
    axes = {"feed": np.linspace(0.018, 0.058, side), "kill": np.linspace(0.052, 0.066, side)}
    feeds, kills = (values.ravel() for values in np.meshgrid(*axes.values(), indexing="ij"))
    graph, middle = gray_scott.build(size, STEPS), side * side // 2 + side // 2
    one = peers.OnePoint(size, STEPS, feeds[middle], kills[middle], to_host=True)
    with ng.Sweep(graph, ["v"], device="cuda", progress=False) as kept_open:
        results = race(
            f"Sweep, {size}², {side**2} points, results on the host",
            {
                "ng.sweep": lambda: ng.sweep(graph, axes, ["v"], progress=False),
                "ng.Sweep, kept open": lambda: kept_open(axes),
                'ng.sweep, "batch"': lambda: ng.sweep(graph, axes, ["v"], strategy="batch", progress=False),
                "Numba loop": one.loop,
                "replay": one.replay,
                "JAX": peers.jax_sweep(size, STEPS, feeds, kills),
                "hand-written": peers.hand_written(size, STEPS, feeds, kills),
            },
            scale={"Numba loop": side**2, "replay": side**2},
        )
    ours = results["ng.sweep"].v.values.reshape(-1, size, size)
    for name in ("ng.Sweep, kept open", 'ng.sweep, "batch"'):
        np.testing.assert_array_equal(results[name].v, results["ng.sweep"].v)
    np.testing.assert_array_equal(ours[middle], results["Numba loop"])
    np.testing.assert_array_equal(ours[middle], results["replay"])
    assert_same_patterns(ours, results["JAX"])
    assert_same_patterns(ours, results["hand-written"])


def test_sweep_by_updates(race):
    axes = {"feed": np.linspace(0.018, 0.058, 16), "kill": np.linspace(0.052, 0.066, 16)}
    one = peers.OnePoint(64, STEPS, axes["feed"][8], axes["kill"][8], to_host=True)
    graph = gray_scott.build(64, STEPS)
    contenders = {
        "numgraph": lambda: ng.sweep(graph, axes, ["v"], strategy="update", progress=False),
        "replay": one.replay,
    }
    results = race('Sweep, 64², 256 points, "update" alone', contenders, scale={"replay": 256})
    np.testing.assert_array_equal(results["numgraph"].v[8, 8], results["replay"])


@pytest.mark.parametrize("size", [128, 4096])
def test_one_run(race, size):
    one = peers.OnePoint(size, STEPS, 0.035, 0.06, to_host=False)
    by_hand = peers.hand_written(size, STEPS, [0.035], [0.06], to_host=False)
    with gray_scott.build(size, STEPS).instantiate("cuda") as sim:
        sim.run()
        one.replay()
        ours = sim.read("v")
        np.testing.assert_array_equal(ours, one.last[1].copy_to_host())
        assert np.mean(np.abs(ours - by_hand().get()[0]) < 1e-2) > 0.9
        contenders = {
            "numgraph": sim.run,
            "Numba loop": one.loop,
            "replay": one.replay,
            "hand-written": by_hand,
        }
        if size == 4096:
            contenders["JAX"] = peers.jax_sweep(size, STEPS, [0.035], [0.06], to_host=False)
            contenders["copying the same bytes"] = peers.copying(2 * ours.nbytes, STEPS)
            assert np.mean(np.abs(ours - np.asarray(contenders["JAX"]())[0]) < 1e-2) > 0.9
        race(f"One run, {size}², results on the device", contenders)
