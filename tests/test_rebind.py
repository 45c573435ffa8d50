"""A bound array that the program replaces is noticed, and `rebind` follows it."""

import gc
import types
import weakref

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, WARP, add, twice

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


@pytest.fixture
def upload(device):
    return np.array if device == "cpu" else cuda.to_device


def values(array):
    return (array if isinstance(array, np.ndarray) else array.copy_to_host()).tolist()


class Solver:
    def __init__(self, u):
        self.u, self.fields = u, types.SimpleNamespace(named={"v": [u]})

    def step(self):
        add[1, 4](self.u, 1.0)
        add[1, 4](self.u[2:], 10.0)


def recorded(step):
    with ng.Graph() as g:
        for t in g.loop(3):
            step()
    return g


def test_a_replaced_attribute_draws_one_warning_and_rebind_follows_it(device, upload):
    solver = Solver(upload(FIRST))
    with recorded(solver.step).instantiate(device) as sim:
        sim.run()
        old, solver.u = solver.u, upload(-FIRST)
        with pytest.warns(RuntimeWarning, match=r"\.u` has been replaced.*sim\.rebind"):
            sim.run()
        sim.run()
        sim.rebind(old, solver.u)
        sim.run()
        assert (values(old), values(solver.u)) == ([10, 11, 102, 103], [2, 1, 30, 29])
        solver.u = upload(FIRST)
        with pytest.warns(RuntimeWarning, match="has been replaced"):
            sim.start()


@pytest.mark.parametrize(
    "replace",
    [
        lambda s, new: s.fields.named["v"].__setitem__(0, new),
        lambda s, new: s.fields.named.update(v=[new]),
        lambda s, new: setattr(s, "fields", types.SimpleNamespace(named={"v": [new]})),
    ],
)
def test_whatever_holds_it_may_be_replaced_too(replace):
    solver = Solver(FIRST.copy())
    g = recorded(lambda: add[1, 4](solver.fields.named["v"][0], 1.0))
    replace(solver, FIRST.copy())
    with pytest.warns(RuntimeWarning, match=r"fields\.named\['v'\]\[0\]` has been replaced"):
        g.instantiate("cpu").run()


def test_a_new_view_of_the_same_memory_and_a_rebind_in_advance_draw_none(device, upload):
    solver = Solver(upload(FIRST))
    with recorded(solver.step).instantiate(device) as sim:
        solver.u = solver.u[:]
        sim.run()
        for _ in range(3):
            sim.rebind(solver.u, new := upload(FIRST))
            solver.u = new
            sim.run()
    assert values(solver.u) == [4, 5, 36, 37]


def test_names_handles_and_later_updates_follow(device, upload):
    g, old = ng.Graph(), upload(FIRST)
    u = g.bind(old, name="u")
    node = g.launch(add, WARP, u, 1.0)
    with g.instantiate(device) as sim, g.instantiate(device) as other:
        sim.rebind("u", between := upload(FIRST))
        sim.rebind(u, new := upload(10 * FIRST))
        gone = weakref.ref(between)
        del between
        sim[node].update(config=ng.LaunchConfig(1, 4))
        sim.run()
        sim.update(g)
        sim.run()
        other.run()
        assert sim.read("u").tolist() == sim.read(u).tolist() == values(new) == [12, 22, 32, 42]
        assert values(old) == [2, 3, 4, 5]
        gc.collect()
        assert gone() is None


@pytest.mark.parametrize("rows", [slice(1, 2), slice(1, 3)], ids=["within", "across its end"])
def test_a_part_of_a_new_array_can_be_replaced_in_turn(rows):
    g, (first, second, third) = ng.Graph(), np.zeros((3, 3, 4))
    handles = [g.bind(row) for row in first]
    for handle, amount in zip(handles, (1.0, 10.0, 100.0)):
        g.launch(add, WARP, handle, amount)
    with g.instantiate("cpu") as sim:
        sim.rebind(first[:2], second[:2])
        for old, new in [(second, third), (third, second), (second, third)]:
            sim.rebind(old[rows], new[rows])
        sim.run()
        assert [sim.read(handle)[0] for handle in handles] == [1, 10, 100]
        sim.update(g)
        sim.run()
    assert [each[:, 0].tolist() for each in (first, second, third)] == [[0, 0, 200], [2, 0, 0], [0, 20, 0]]


def test_mistakes_change_nothing():
    g, u, out = ng.Graph(), FIRST.copy(), np.zeros(4)
    g.launch(twice, WARP, out, u)
    own, frozen = g.zeros(4), np.zeros(4)
    frozen.flags.writeable = False
    sim = g.instantiate("cpu")
    for old, new, message in [
        (u, np.zeros(5), "shape, dtype and strides"),
        (u, np.zeros(4, np.float32), "shape, dtype and strides"),
        (u, np.zeros(8)[::2], "shape, dtype and strides"),
        (u, np.zeros(33, np.uint8)[1:].view(float), "not aligned"),
        (u, own, "the graph's own"),
        (np.zeros(4), np.zeros(4), "is not bound"),
        (u[:2], np.zeros(2), "rebind the whole array"),
        (u, out, "which is bound too"),
        (out, frozen, "read-only"),
    ]:
        with pytest.raises(ValueError, match=message):
            sim.rebind(old, new)
    sim.run()
    assert out.tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("kind", [Solver, lambda u: types.SimpleNamespace(u=u)])
def test_a_solver_that_holds_its_executable_is_still_freed(kind):
    solver = kind(FIRST.copy())
    solver.sim = recorded(lambda held=solver: add[1, 4](held.u, 1.0)).instantiate("cpu")
    gone = weakref.ref(solver.sim)
    del solver
    gc.collect()
    assert gone() is None


def test_a_scripts_own_variable_is_watched():
    script = "with ng.Graph() as g: add[1, 4](u, 1.0)\nsim = g.instantiate('cpu')\nu = u.copy()\nsim.run()"
    with pytest.warns(RuntimeWarning, match="`u` has been replaced"):
        exec(script, {"ng": ng, "add": add, "u": FIRST.copy()})


def test_a_solver_may_build_a_graph_for_each_of_its_arrays():
    solver, sims, arrays = Solver(None), [], [FIRST.copy(), FIRST.copy()]
    for solver.u in arrays:
        sims.append(recorded(solver.step).instantiate("cpu"))
    for sim in sims:
        sim.run()
    assert list(map(values, arrays)) == [[4, 5, 36, 37]] * 2


def lent(sim, name):
    view = sim.view(name)
    return np.asarray(view) if sim.device == "cpu" else cuda.as_cuda_array(view)


def test_a_view_of_the_executables_own_array_is_that_array(device, upload):
    source = upload(FIRST)
    with ng.Graph() as g:
        own, out = g.zeros(4, name="own"), g.zeros(4, name="out")
        g.fill(own, 5.0)
        twice[1, 4](out, source)
    with g.instantiate(device) as sim:
        sim.rebind(source, lent(sim, "own"))
        sim.run()
        assert sim.read("out").tolist() == [10] * 4


def test_a_view_of_a_buffer_that_a_loop_swaps_serves_only_outside_that_loop(device, upload):
    before, inside = upload(FIRST), upload(FIRST)
    with ng.Graph() as g:
        u, out, kept = g.zeros(4, name="u"), g.zeros(4), g.zeros(4)
        twice[1, 4](u, before)
        for _ in g.loop(3):
            twice[1, 4](out, u)
            g.copy(kept, inside)
            u, out = out, u
    with g.instantiate(device) as sim:
        sim.run()
        with pytest.raises(ng.GraphError, match="trades places"):
            sim.rebind(inside, lent(sim, "u"))
        sim.rebind(before, lent(sim, "u"))
        sim.run()
        assert sim.read("u").tolist() == (FIRST * 2**8).tolist()
