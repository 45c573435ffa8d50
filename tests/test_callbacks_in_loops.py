"""Host code in loops and branches, and `require`."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, add
from two_ways import check

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


@pytest.mark.parametrize("every", [1, 7, 250])
def test_calls_come_in_order_with_copies_from_their_place(device, plain_numba, every):
    def program(way):
        u, out, clock = way.array(), way.array(), ng.variable(0.0)
        way.show("first", u)
        for t in ng.loop(1001):
            way.blend(out, u, clock)
            u, out, clock = out, u, clock + 0.01
            ng.cond(t % every == 0, lambda: way.show(t, clock, u, None))
            ng.cond((t + 1) % 500 == 0, lambda: way.show(out[2:5], t > 600))
        way.show("last", u)

    assert len(check(program, device)) == 4 + len(range(0, 1001, every))


@pytest.mark.parametrize(
    "call",
    [
        lambda logs, t: ng.callback(list.append, logs.even, t),
        lambda logs, t: ng.callback(lambda t: logs.even.append(t), t),
        lambda logs, t: ng.cond(t > 2, lambda: ng.callback(lambda t, log: log.append(t), t, log=logs.odd)),
    ],
    ids=["an argument", "a closure", "a keyword in a branch"],
)
def test_a_callback_cannot_follow_objects_that_trade_places(call):
    logs = SimpleNamespace(even=[], odd=[])
    with pytest.warns(RuntimeWarning, match=r"can reach `logs\.(even|odd)`, which trades places"), ng.Graph():
        for t in ng.loop(10):
            call(logs, t)
            logs.even, logs.odd = logs.odd, logs.even


def a_number(seen):
    for k in range(3):
        ng.callback(lambda: seen.append(k))


def a_number_in_a_loop(seen):
    for t in ng.loop(10):
        for k in range(3):
            ng.callback(lambda: seen.append(k))


def an_attribute(seen):
    settings = SimpleNamespace(k="before")
    ng.callback(lambda: seen.append(settings.k))
    settings.k = "after"


def one_of_several_lists(seen):
    for k in ([], []):
        ng.callback(lambda: k.append(1))


@pytest.mark.parametrize("program", [a_number, a_number_in_a_loop, an_attribute, one_of_several_lists])
def test_a_variable_that_is_set_again_before_its_callback_runs_draws_one_warning(program):
    with pytest.warns(RuntimeWarning, match=r"k`, which is set again") as caught, ng.Graph():
        program([])
    assert len(caught) == 1


def test_a_callback_may_use_what_each_pass_makes_alike(device, plain_numba):
    def program(way):
        u, out = way.array(), way.array()
        for t in ng.loop(3):
            way.blend(out, u, 0.5)
            u, out, options = out, u, {"scale": 2.0}
            ng.callback(lambda t: way._note(options["scale"] * t, u.shape[0]), t)

    assert len(check(program, device)) == 3


@pytest.mark.parametrize("text", [lambda t: f"u{t}.npy", print])
def test_a_callback_cannot_print_an_expression_from_its_closure(device, text):
    with ng.Graph() as g:
        for t in ng.loop(3):
            ng.callback(lambda: text(t))
    with g.instantiate(device) as sim, pytest.raises(ng.GraphError, match="Pass it as an argument"):
        sim.run()


@pytest.mark.gpu
def test_a_callback_that_would_fetch_a_device_array_by_itself_draws_a_warning():
    u, frames = cuda.to_device(FIRST), []
    with pytest.warns(RuntimeWarning, match="`u`, which is on the GPU"), ng.Graph():
        for t in ng.loop(3):
            add[1, 4](u, 1.0)
            ng.callback(lambda: frames.append(u.copy_to_host()))


def test_a_callback_that_reaches_a_numpy_array_that_the_graph_writes_draws_a_warning(device):
    u, table, seen = np.zeros(4), FIRST.copy(), []
    with pytest.warns(RuntimeWarning, match="`u`, which gets what") as caught, ng.Graph() as g:
        for _ in ng.loop(3):
            ng.callback(lambda: u[0])
            ng.callback(lambda now: seen.append(now[0] + table[0]), u)
            add[1, 4](u, g.bind(table)[1])
    with g.instantiate(device, optimize=False) as sim:
        sim.run()
    assert (len(caught), seen) == (1, [1, 3, 5])


class Controller:
    def __init__(self):
        self.dt, self.calls = 1.0, 0

    def adapt(self):
        self.dt, self.calls = self.dt / 2, self.calls + 1

    def step(self, u):
        add[1, 4](u, self.dt)


def steers_by_an_attribute(u):
    controller = Controller()
    for _ in ng.loop(3):
        add[1, 4](u, controller.dt)
        ng.callback(controller.adapt)


def steers_a_method(u):
    controller = Controller()
    for t in ng.loop(3):
        controller.step(u)
        ng.cond(t > 0, lambda: ng.callback(controller.adapt))


def steers_by_an_item(u):
    settings = {"dt": 1.0}
    for _ in ng.loop(3):
        add[1, 4](u, settings["dt"])
        ng.callback(lambda: settings.update(dt=0.5))


def steers_by_a_variable(u):
    dt = ng.variable(1.0)

    def adapt():
        nonlocal dt
        dt = 0.5

    for _ in ng.loop(3):
        add[1, 4](u, dt)
        ng.callback(adapt)


def steers_by_a_numpy_array(u):
    dt = np.ones(1)
    bound = ng.current_graph().bind(dt)
    for _ in ng.loop(3):
        add[1, 4](u, bound[0])
        ng.callback(lambda: dt.fill(0.5))


@pytest.mark.parametrize(
    "program",
    [
        steers_by_an_attribute,
        steers_a_method,
        steers_by_an_item,
        steers_by_a_variable,
        steers_by_a_numpy_array,
    ],
)
def test_a_callback_that_changes_what_the_graph_reads_draws_a_warning(device, program):
    with ng.Graph() as g:
        program(g.zeros(4, name="u"))
    with g.instantiate(device, optimize=False) as sim:
        with pytest.warns(RuntimeWarning, match="dt.*` has changed during the run"):
            sim.run()
        assert sim.read("u").tolist() == [3] * 4


def test_a_callback_may_change_numbers_of_its_own(device):
    fixed, other, calls = Controller(), Controller(), 0
    with ng.Graph() as g:
        u = g.zeros(4)
        for _ in ng.loop(3):

            def count():
                nonlocal calls
                calls += fixed.dt

            add[1, 4](u, fixed.dt)
            ng.callback(count)
            ng.callback(lambda: other.adapt())
    with g.instantiate(device, optimize=False) as sim:
        sim.run()
    assert (calls, other.dt) == (3, 1 / 8)


def test_objects_may_trade_places_beside_a_callback_that_gets_their_arrays(device, plain_numba):
    def program(way):
        old, new = SimpleNamespace(u=way.array()), SimpleNamespace(u=way.array())
        for t in ng.loop(6):
            way.blend(new.u, old.u, 0.5)
            old, new = new, old
            way.show(t, old.u)

    assert len(check(program, device)) == 6


def test_keywords_are_copied_too(device, plain_numba):
    def program(way):
        u = way.array()
        for t in ng.loop(3):
            way.shift(u, t)
            ng.callback(lambda n, *, fn, name: way.seen.append((n, fn.tolist(), name)), t, name=t * 2, fn=u)

    check(program, device)


def counting(fn, steps=100, size=4):
    with ng.Graph() as g:
        a = g.zeros(size, name="a")
        for t in ng.loop(steps):
            add[1, 4](a, 1.0)
            ng.callback(fn, t, a)
    return g


def test_the_device_waits_for_a_host_that_falls_behind(device):
    seen = []

    def slow(t, a):
        time.sleep(0.002)
        seen.append((t, a[0], a.nbytes))

    with counting(slow, size=2**20).instantiate(device) as sim:
        sim.run()
    assert seen == [(t, t + 1, 2**23) for t in range(100)]


def test_calls_are_served_after_start_and_have_ended_when_the_wait_returns(device):
    seen = []
    with counting(lambda t, a: seen.append(a[0]), 3000).instantiate(device) as sim:
        sim.start()
        sim.start()
        sim.synchronize()
        assert seen == list(range(1, 6001))


def test_a_callback_that_raises_stops_the_run(device):
    seen = []

    def fussy(t, a):
        seen.append(t)
        return 1 / (5 - t)

    with counting(fussy, 10**12).instantiate(device) as sim:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                sim.run()
            assert not sim.paused
    assert seen == [*range(6)] * 2


def test_a_callback_in_a_loop_cannot_use_its_executable(device):
    sim = counting(lambda t, a: sim.read("a")).instantiate(device)
    with pytest.raises(ng.DeviceError, match="a callback cannot use"):
        sim.run()


def test_a_sweep_calls_back_point_by_point(device):
    with ng.Graph() as g:
        a, x, seen = g.zeros(4, name="a"), g.param("x", 1.0), []
        for _ in ng.loop(2):
            add[1, 4](a, x)
            ng.callback(seen.append, a[0])
    assert ng.sweep(g, {"x": [1, 10, 100]}, "a", device=device).attrs["strategy"] == "update"
    assert seen == [1, 2, 10, 20, 100, 200]


@pytest.mark.parametrize("line", [lambda t: f"{t}", lambda t: f"{t * 0.1:.2f}", lambda t: "%d" % t, print])  # noqa: UP031
def test_formatting_an_expression_while_building_points_to_callbacks(line):
    with pytest.raises((ng.GraphError, TypeError), match=r"ng\.callback"), ng.Graph():
        for t in ng.loop(10):
            line(t)


def guarded(calls):
    with ng.Graph() as g:
        a, limit = g.array(FIRST, name="a"), g.param("limit", 10.0)
        for _ in ng.loop(5):
            for _ in ng.loop(1000):
                add[1, 4](a, 1.0)
                ng.require(a[0] < limit, "too {hot} %s")
            add[1, 4](a, 0.5)
        add[1, 4](a, 1e6)
        if calls is not None:
            ng.callback(calls.append, a[0])
    return g


def test_a_failed_requirement_ends_the_run_there(device):
    calls = []
    with guarded(calls).instantiate(device) as sim:
        with pytest.raises(ng.DeviceError, match=r"(?s)too \{hot\} %s.*test_callbacks_in_loops"):
            sim.run()
        assert (sim.read("a")[0], calls) == (10, [])
        sim.run(limit=1e9)
        assert calls == [10 + 5002.5 + 1e6]


@pytest.mark.parametrize("strategy", ["resident", "batch", "update"])
def test_in_a_sweep_it_is_a_fault_of_that_point(device, strategy):
    with pytest.warns(RuntimeWarning, match="2 of 4 points failed.*too {hot}"):
        result = ng.sweep(
            guarded(None), {"limit": [1e9, 5, 2500, 1e8]}, "a", device=device, strategy=strategy
        )
    assert result.status.values.tolist() == [0, 2, 2, 0]
    np.testing.assert_array_equal(result.a[:, 0], [1005003.5, np.nan, np.nan, 1005003.5])
