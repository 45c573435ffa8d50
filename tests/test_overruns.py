"""A kernel that writes a little too far is as harmless as under Numba, and `checks=True` reports it."""

import numpy as np
import pytest
from numba import cuda

import numgraph as ng
from numgraph._kernel.entry import link_entry
from numgraph._plan.planner import plan
from numgraph._plan.steps import Call, Settings

STRATEGIES = ("update", "batch", "resident")


@cuda.jit
def unguarded(y, a):
    y[cuda.grid(1)] += a


@cuda.jit(device=True)
def element(u, i):
    return u[i]


def pick(out, u, i):
    cuda.syncthreads()
    out[0] = element(u, i)


def overrunning():
    with ng.Graph() as g:
        y, other, work = g.zeros(100, "f4", name="y"), g.zeros(100, "f4", name="other"), g.allocate(100, "f4")
        g.fill(work, 5)
        for array, amount in ((work, 1.0), (y, g.param("a", 1.0)), (other, 10.0)):
            unguarded[1, 128](array, amount)
        g.copy(g.zeros(100, "f4", name="kept"), work)
    return g


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_point_and_no_array_is_touched_by_its_neighbour(strategy):
    amounts = np.arange(1.0, 300)
    result = ng.sweep(overrunning(), {"a": amounts}, ["y", "other", "kept"], device="cuda", strategy=strategy)
    assert (result.y == amounts[:, None]).all() and (result.other == 10).all() and (result.kept == 6).all()


@pytest.mark.gpu
def test_numpy_arrays_are_not_touched_by_their_neighbours():
    arrays = [np.zeros(100, "f4") for _ in range(3)]
    with ng.Graph() as g:
        for amount, array in enumerate(arrays):
            unguarded[1, 128](array, amount + 1.0)
    g.instantiate("cuda").run()
    assert [set(array) for array in arrays] == [{1}, {2}, {3}]


@pytest.mark.parametrize("specialize", [True, False])
@pytest.mark.parametrize("options", [{}, {"debug": True, "opt": False}], ids=["plain", "debug"])
def test_checks_name_the_kernel_and_the_index(device, options, specialize):
    with ng.Graph() as g:
        cuda.jit(**options)(pick)[1, 1](g.zeros(1, name="out"), g.array([1.0, 2.0]), g.param("i", 1))
    with g.instantiate(device, checks=True, specialize=specialize) as sim:
        for index in (2, -3, 2**40):
            with pytest.raises(
                IndexError, match=f"index {index} is out of range for size 2 in kernel 'pick'"
            ):
                sim.run(i=index)
        sim.run(i=-1)
        assert sim.read("out")[0] == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_checks_mark_the_points_of_a_sweep(device, strategy):
    @cuda.jit
    def copy(out, u, i):
        out[0] = element(u, i)

    with ng.Graph() as g:
        copy[1, 1](g.zeros(1, name="out"), g.array([1.0, 2.0]), g.param("i", 1))
    with pytest.warns(RuntimeWarning, match="1 of 3 points failed.*index 7 is out of range for size 2"):
        result = ng.sweep(g, {"i": [0, 7, 1]}, "out", device=device, strategy=strategy, checks=True)
    assert result.status.values.tolist() == [0, 2, 0]
    np.testing.assert_array_equal(result.out[:, 0], [1, np.nan, 2])


@pytest.mark.parametrize("options", [{}, {"lto": False}, {"debug": True, "opt": False}])
def test_only_a_checked_entry_can_report_to_the_gpus_status_record(options):
    with ng.Graph() as g:
        cuda.jit(**options)(pick)[1, 1](g.zeros(1), g.zeros(2), g.param("i", 1))

    def reports(checked):
        steps = plan(g._blueprint().body, Settings(checked=checked)).block.walk()
        form = next(step.stub for step in steps if isinstance(step, Call))
        assert link_entry(form, "sm_90", "cubin").data
        return b"atom" in link_entry(form, "sm_90", "ptx").data

    assert (reports(True), reports(False)) == (True, "debug" in options)
