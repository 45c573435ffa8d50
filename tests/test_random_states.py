"""`g.random_states` gives the states of Numba's `create_xoroshiro128p_states`."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda import random
from numerics import assert_same_bits, run

import numgraph as ng


def numbas_states(n, seed, first=0):
    states = np.empty(n, random.xoroshiro128p_dtype)
    random.init_xoroshiro128p_states_cpu(states, np.uint64(seed), np.uint64(first))
    return states


@cuda.jit
def draw(states, out, t):
    i = cuda.grid(1)
    out[t, i, 0] = random.xoroshiro128p_uniform_float64(states, i)
    out[t, i, 1] = random.xoroshiro128p_normal_float32(states, i)


def numbas_draws(seed, steps):
    states, kinds = numbas_states(4, seed), ("uniform_float64", "normal_float32")
    functions = [getattr(random, f"xoroshiro128p_{kind}") for kind in kinds]
    return np.array([[[f(states, i) for f in functions] for i in range(4)] for _ in range(steps)])


@pytest.mark.parametrize(
    ("n", "seed", "first"), [(0, 1, 0), (1, 0, 0), (2, 1, 0), (1000, 42, 0), (37, 2**64 - 1, 1001)]
)
def test_the_states_are_numbas(device, n, seed, first):
    g = ng.Graph()
    g.random_states(n, seed, first, name="states")
    assert_same_bits(g.instantiate(device).read("states"), numbas_states(n, seed, first))


def test_the_last_of_many_states(device):
    g = ng.Graph()
    states = g.random_states(200_000, 7)
    assert_same_bits(g.instantiate(device).read(states[-2:]), numbas_states(2, 7, 199_998))


def test_runs_go_on_and_setting_the_seed_starts_again(device):
    with ng.Graph() as g:
        states, out = g.random_states(4, g.param("seed", 1) + 10), g.zeros((3, 4, 2))
        g.param("other", 0.0)
        for t in g.loop(3):
            draw[1, 4](states, out, t)

    def assert_drew(expected):
        np.testing.assert_array_equal(sim.read(out)[..., 0], expected[..., 0])
        np.testing.assert_allclose(sim.read(out)[..., 1], expected[..., 1], atol=1e-5)

    sim = run(g, device)
    assert_drew(numbas_draws(11, 3))
    sim.run(other=1.0)
    assert_drew(numbas_draws(11, 6)[3:])
    for _ in range(2):
        sim.run(seed=5)
        assert_drew(numbas_draws(15, 3))
    sim.reset()
    sim.run()
    assert_drew(numbas_draws(15, 3))


def test_refusals():
    g = ng.Graph()
    for seed in (1.5, g.zeros(1, int)[0], None):
        with pytest.raises(TypeError, match="seed must be"):
            g.random_states(4, seed)
    with pytest.raises(ValueError, match="n must be"):
        g.random_states(-1, 0)


@cuda.jit
def wander(x, states):
    for _ in range(1000):
        x[cuda.grid(1)] += random.xoroshiro128p_uniform_float64(states, cuda.grid(1))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", [1, 7], ids=["the default seed", "another"])
def test_states_that_were_just_written_survive_their_own_seed(device, seed):
    with ng.Graph() as g:
        x, states = g.zeros(4, name="x"), g.random_states(4, g.param("seed", 1), name="states")
        for t in g.loop(300):
            wander[1, 4](x, states)
    with g.instantiate(device) as whole, g.instantiate(device) as restarted:
        whole.run(seed=seed)
        first, saved = whole.read(x), whole.read(states)
        whole.run()
        restarted.write(x, first), restarted.write(states, saved)
        restarted.run(**whole.params)
        np.testing.assert_array_equal(restarted.read(x), whole.read(x))

        restarted.write(x, 0.0)
        restarted.run(seed=seed)
        np.testing.assert_array_equal(restarted.read(x), first)
        restarted.write(states, saved)
        with pytest.warns(RuntimeWarning, match="do not come from this seed"):
            restarted.update(seed=99)
        whole.update(seed=99)
        np.testing.assert_array_equal(restarted.read(states), whole.read(states))
