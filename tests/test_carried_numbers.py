"""Numbers that loops and branches rebind have the values, the types and the bits that Python gives them."""

import dataclasses
import types

import numpy as np
import pytest
from cards import HOPPER
from numba import cuda
from small_kernels import FIRST, WARP, add
from two_ways import check, recorded

import numgraph as ng
from numgraph._optimize.pipeline import lower
from numgraph._plan.steps import Call, Control, Settings

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


def time_of_a_model(way, steps):
    u, out, time = way.array(), way.array(), ng.variable(0.0)
    for _ in ng.loop(steps):
        way.blend(out, u, time)
        u, out, time = out, u, time + 0.1
    way.show(time, u, out)


def the_old_value_stays(way, steps):
    u, time = way.array(), ng.variable(0.3)
    first = time
    for _ in ng.loop(steps):
        old = time
        time += 0.7
        way.shift(u, time - old)
        way.shift(u, first)
    way.show(first, time, u)


def numbers_that_trade_places(way, steps):
    a, b, c = ng.variable(0), ng.variable(1), ng.variable(2)
    for _ in ng.loop(steps):
        a, b, c = b, (a + b) % 1009, a
    way.show(a, b, c)


def two_names_for_one_start(way, steps):
    a = b = ng.variable(1.0)
    for _ in ng.loop(steps):
        a += 0.1
    way.show(a, b)


@dataclasses.dataclass(slots=True)
class Clock:
    step: object
    time: object

    def tick(self):
        self.step += 1
        self.time = self.step * 0.01


def attributes(way, steps):
    u, model = way.array(), types.SimpleNamespace(clock=Clock(ng.variable(5), ng.variable(0.0)))
    for _ in ng.loop(steps):
        model.clock.tick()
        way.shift(u, model.clock.time)
    way.show(model.clock.step, model.clock.time, u)


def items_and_closures(way, steps):
    table, row, total = {"e": ng.variable(1.0)}, [ng.variable(2)], ng.variable(0.0)

    def step(t):
        nonlocal total
        table["e"] = table["e"] * 0.999 + t
        row[0] += t
        total += table["e"]

    for t in ng.loop(steps):
        step(t)
    way.show(table["e"], row[0], total)


def an_adaptive_step(way, steps):
    u, time, dt = way.array(), ng.variable(np.float64(0)), ng.variable(np.float64(0.1))
    for _ in ng.loop(steps, until=lambda: time > 30):
        way.shift(u, dt)
        time += dt
        dt = 1 / u.copy_to_host().min()
    way.show(time, dt, u)


def nested_loops(way, steps):
    u, time, count = way.array(), ng.variable(0.0), ng.variable(0)
    for outer in ng.loop(3):
        for _ in ng.loop(steps + outer):
            time += 0.01
            way.shift(u, time)
        count += 1
        way.show(outer, count, time)
    way.show(time, count, u)


def branches(way, steps):
    state = types.SimpleNamespace(up=ng.variable(0), down=ng.variable(0.5))

    def rise():
        state.up += 2

    def fall():
        state.down -= state.up

    for t in ng.loop(steps):
        ng.cond(t % 3 == 0, rise, fall)
        ng.cond(state.up > 5, fall)
    way.show(state.up, state.down)


def single_precision(way, steps):
    time = ng.variable(np.float32(0))
    for _ in ng.loop(steps):
        time += 0.1
    way.show(time)


def the_last_index(way, steps):
    last = ng.variable(-1)
    for t in ng.loop(2, 2 + 3 * steps, 3):
        last = t
    way.show(last)


def one_loop_after_another(way, steps):
    u, time = way.array(), ng.variable(0.0)
    for _ in ng.loop(steps):
        time += 0.1
    between, time = time, time * 2
    for _ in ng.loop(steps):
        way.shift(u, time - between)
        time += 0.3
    way.show(between, time, u)


def an_element_of_the_pass_before(way, steps):
    u = way.array()
    last = u[0]
    for _ in ng.loop(steps):
        way.shift(u, last % 3)
        last = u[1]
    way.show(last, u)


PROGRAMS = [
    an_element_of_the_pass_before,
    time_of_a_model,
    the_old_value_stays,
    numbers_that_trade_places,
    two_names_for_one_start,
    attributes,
    items_and_closures,
    an_adaptive_step,
    nested_loops,
    branches,
    single_precision,
    the_last_index,
    one_loop_after_another,
]


@pytest.mark.parametrize("steps", [0, 1, 1001])
@pytest.mark.parametrize("program", PROGRAMS)
def test_it_is_as_in_python(device, plain_numba, program, steps):
    check(lambda way: program(way, steps), device)


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_is_so_without_the_optimiser(program):
    check(lambda way: program(way, 7), "cpu", optimize=False)


def test_an_integer_start_may_become_a_float(device, plain_numba):
    def program(way):
        time = ng.variable(0)
        for _ in ng.loop(10):
            time += 0.1
        way.show(time)

    assert check(program, device) == [[("float", "0.9999999999999999")]]


def clocked(steps=10):
    with ng.Graph() as g:
        a, time, dt = g.array(FIRST, name="a"), ng.variable(0.0, name="time"), g.param("dt", 0.1)
        for _ in ng.loop(steps):
            add[1, 32](a, time)
            time += dt
        time = time + 100
    return g


def test_a_variable_starts_anew_in_every_run_and_its_name_gives_its_last_value(device):
    with clocked().instantiate(device) as sim:
        for dt in (0.1, 0.25):
            sim.run(dt=dt)
            assert sim.read("time") == np.cumsum([dt] * 10)[-1] + 100


@pytest.mark.parametrize("strategy", ["resident", "batch", "update"])
def test_a_sweep_gives_each_point_its_own(device, strategy):
    dts = np.linspace(0.1, 0.9, 5)
    result = ng.sweep(clocked(300), {"dt": dts}, ["time", "a"], device=device, strategy=strategy)
    times = np.cumsum(np.tile(dts, (300, 1)), axis=0)
    np.testing.assert_array_equal(result.time, times[-1] + 100)
    np.testing.assert_array_equal(result.a[:, 0], np.cumsum([np.ones(5), *times[:-1]], axis=0)[-1])


def test_a_plain_number_that_changes_is_refused_and_the_error_names_the_cure():
    with pytest.raises(ng.GraphError, match=r"ng\.variable"), ng.Graph() as g:
        a, time = g.array(FIRST), 0.0
        for _ in ng.loop(10):
            g.launch(add, WARP, a, time)
            time += 0.1


def test_a_change_of_type_that_would_change_the_result_is_refused():
    def program(way):
        u, x = way.array(np.ones(8, np.float32)), ng.variable(0.1)
        for _ in ng.loop(10):
            way.show(x * 3)
            x = u[0]

    with pytest.raises(ng.GraphError, match=r"`x` is Python's float at first and float32 later"):
        recorded(program, "cpu")


def another_object_in_a_branch(way):
    trial, state = {"e": ng.variable(5.0)}, {"e": ng.variable(1.0)}

    def accept():
        nonlocal state
        state = trial

    ng.cond(trial["e"] < state["e"], accept)


def another_object_in_a_loop_that_may_not_run(way):
    a, b = [ng.variable(1)], [ng.variable(10)]
    for _ in ng.loop(way.unknown(0)):
        a = b
    way.show(a[0], b[0])


def an_array_of_objects(way):
    state = np.empty(1, object)
    state[0] = ng.variable(1.0)
    for _ in ng.loop(10):
        state = state * 0.5 + 1


def a_rounding_in_a_loop_that_may_not_run(way):
    x = ng.variable(0.1)
    for _ in ng.loop(way.unknown(0)):
        x = x + np.float32(1)


def a_rounding_in_a_branch(way):
    s = types.SimpleNamespace(x=ng.variable(0.0), y=ng.variable(np.float32(1)))
    for t in ng.loop(4):
        ng.cond(t > 0, lambda: setattr(s, "y", s.x))
        s.x += 0.1


def a_large_integer_that_may_become_a_float(way):
    s = types.SimpleNamespace(x=ng.variable(2**60 + 1))
    ng.cond(way.unknown(0) > 0, lambda: setattr(s, "x", s.x / 2))


@pytest.mark.parametrize(
    ("program", "pattern"),
    [
        (another_object_in_a_branch, "`state` is given another object"),
        (another_object_in_a_loop_that_may_not_run, "`a` is given another object"),
        (an_array_of_objects, r"`state\.flat\[0\]` changes"),
        (a_rounding_in_a_loop_that_may_not_run, "keeps it in one type"),
        (a_rounding_in_a_branch, "keeps it in one type"),
        (a_large_integer_that_may_become_a_float, "keeps it in one type"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(program, pattern):
    with pytest.raises(ng.GraphError, match=pattern):
        recorded(program, "cpu")


NAMED = {
    "x = y * 2": 6,
    "x = 5": 5,
    "x, y = y, x": 3,
    "x = y * 2\nfor t in ng.loop(3): x += 1": 9,
    "y = x\nfor t in ng.loop(3): y += 10": 1,
    "for t in ng.loop(3): x += 1\ny = x\nfor t in ng.loop(3): y *= 2": 4,
    "def grow(x):\n for t in ng.loop(3): x += 1\ngrow(x)": 4,
    "s = {'x': x}\ndel x\nfor t in ng.loop(3): s = {'x': s['x'] + 1}\ns = {'x': s['x'] * 10}": 40,
}


@pytest.mark.parametrize("source", NAMED)
def test_a_name_follows_the_python_variable_of_that_name(source):
    with ng.Graph() as g:
        exec(f"x, y = ng.variable(1, 'x'), ng.variable(3)\n{source}", {"ng": ng, "__name__": "program"})
    with g.instantiate("cpu") as sim:
        sim.run()
        assert sim.read("x") == NAMED[source]


@pytest.mark.parametrize(("name", "in_a_helper"), [("time", False), ("time", True), ("clock", False)])
def test_a_name_follows_a_state_that_each_step_replaces(name, in_a_helper):
    def step(state):
        return types.SimpleNamespace(time=state.time + 1)

    def advance(state):
        for _ in ng.loop(3):
            state = step(state)
        return state

    with ng.Graph() as g:
        first = state = types.SimpleNamespace(time=ng.variable(0.0, name))
        if in_a_helper:
            state = advance(first)
        else:
            for _ in ng.loop(3):
                state = step(state)
        state = step(state)
    with g.instantiate("cpu", optimize=False) as sim:
        sim.run()
        assert sim.read(name) == 4


def test_a_variable_that_is_the_target_of_its_loop_keeps_the_last_index(device):
    with ng.Graph() as g:
        step, k, out = ng.variable(-1, name="step"), ng.variable(-1), g.zeros(1, np.int64)
        for step in ng.loop(g.param("steps", 10), until=lambda: step == 6):
            for k in ng.loop(step):
                pass
        out[0] = k
    with g.instantiate(device, optimize=False) as sim:
        for steps, last in [(10, (6, 5)), (3, (2, 1)), (0, (-1, -1))]:
            sim.run(steps=steps)
            assert (sim.read("step"), sim.read(out)[0]) == last


def test_a_name_follows_its_variable_into_later_blocks(device):
    with ng.Graph() as g:
        time = ng.variable(1.0, name="time")
    with g:
        for _ in ng.loop(10):
            time += 1
    with g:
        time *= 2
    with g:
        other = time + 1
        for _ in ng.loop(10):
            other += 1
    with g.instantiate(device, optimize=False) as sim:
        sim.run()
        assert sim.read("time") == 22


def test_a_name_follows_a_variable_that_an_earlier_block_gave_an_unrelated_number(device):
    with ng.Graph() as g:
        x, y = ng.variable(1, name="x"), ng.variable(3)
        x = y * 2
    with g:
        for _ in ng.loop(4):
            x += 1
    with g:
        x *= 3
    with g.instantiate(device, optimize=False) as sim:
        sim.run()
        assert sim.read("x") == 30


def test_writing_a_variable_before_a_new_run_draws_a_warning(device):
    with ng.Graph() as g:
        time = ng.variable(g.param("start", 0.0), name="time")
        g.bind(g.zeros(2)[:1], name="part")
        for _ in ng.loop(3):
            time += 1
    with g.instantiate(device, optimize=False) as sim:
        sim.write("part", 1.0)
        with pytest.warns(RuntimeWarning, match="'time' is an ng.variable"):
            sim.write("time", 5.0)
        sim.run(start=10.0)
        assert sim.read("time") == 13


def test_a_number_that_a_branch_makes_has_no_value_outside_it():
    with pytest.raises(ng.GraphError, match="outside"), ng.Graph() as g:
        a = g.array(FIRST)
        with g.when(a[0] > 0):
            x = a[1] + 1
        g.launch(add, WARP, a, x)


def test_outside_a_graph_the_calls_are_pythons_own():
    seen = []
    assert ng.loop(2, 9, 3) == range(2, 9, 3)
    assert ng.variable(1.5, name="x") == 1.5
    for t in ng.loop(100, until=lambda: len(seen) == 3):
        ng.cond(t % 2 == 0, lambda t=t: ng.callback(seen.append, t))
    assert seen == [0, 2, 4]
    with pytest.raises(ng.DeviceError, match="too hot"):
        ng.require(t < 4, "too hot")


@cuda.jit
def smooth(out, u, time):
    i = cuda.grid(1)
    if 0 < i < u.size - 1:
        out[i] = (u[i - 1] + u[i + 1]) / 2 + time


@cuda.jit
def gather(out, u, time):
    i = cuda.grid(1)
    out[i] = u[i * 7 % u.size] / 2 + time


@cuda.jit
def decay(out, u, time):
    out[cuda.grid(1)] = u[cuda.grid(1)] / 2 + time


@pytest.mark.parametrize("kernel", [smooth, gather, decay])
@pytest.mark.parametrize("in_an_array", [False, True])
def test_a_clock_costs_no_launch_in_each_pass(device, kernel, in_an_array):
    with ng.Graph() as g:
        u, out, time, cell = g.zeros(4096, name="u"), g.zeros(4096), ng.variable(0.0), g.zeros(1)
        for _ in ng.loop(4001):
            kernel[16, 256](out, u, cell[0] if in_an_array else time)
            u, out, time = out, u, time + 0.1
            if in_an_array:
                cell[0] += 0.1
    steps = list(lower(g._blueprint().body, Settings(), HOPPER).block.walk())
    with g.instantiate(device) as sim, g.instantiate(device, optimize=False) as plain:
        sim.run(), plain.run()
        np.testing.assert_array_equal(sim.read("u"), plain.read("u"))
    launches = [
        step.stub.code.name if isinstance(step, Call) else ""
        for step in steps
        if isinstance(step, Call | Control)
    ]
    assert sum(kernel.__name__ not in name for name in launches) < 15


def test_nodes_that_are_added_later_see_the_first_value_of_a_destroyed_loops_number(device):
    with ng.Graph() as g:
        out, x = g.zeros(1), ng.variable(1.0)
        for _ in (loop := g.loop(3)):
            x = x + 1
        loop.destroy()
        out[0] = x
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read(out).tolist() == [1]


def test_skipping_a_loop_that_sets_a_number_alike_in_every_pass_draws_a_warning(device):
    with ng.Graph() as g:
        out, p, x, y = g.zeros(2), g.param("p", 3.0), ng.variable(1.0), ng.variable(1.0)
        for _ in (fixed := g.loop(3)):
            x = p * 2
        for _ in g.loop(g.param("n", 0)):
            y = p * 2
        out[0], out[1] = x, y
    with g.instantiate(device, optimize=False) as sim:
        with pytest.warns(RuntimeWarning, match="`x` keeps the value"):
            sim[fixed].enabled = False
        sim.run()
        assert sim.read(out).tolist() == [6, 1]
    with pytest.warns(RuntimeWarning, match="`x` keeps the value"):
        fixed.destroy()


def test_a_loop_can_be_destroyed_between_the_arms_of_a_later_branch(device):
    with ng.Graph() as g:
        out, x, y = g.zeros(2), ng.variable(1.0), ng.variable(2.0)
        for _ in (loop := g.loop(3)):
            x = x + 1
        with g.when(g.param("flag", False)):
            y = y + 1
        loop.destroy()
        with g.otherwise():
            y = y + 5
        out[0], out[1] = x, y
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read(out).tolist() == [1, 7]


def test_a_number_that_is_called_variable_has_a_cell_of_its_own(device):
    with ng.Graph() as g:
        variable = ng.variable(0, name="variable")
        for _ in ng.loop(4):
            variable = variable + 0.5
        ng.variable(7.0, name="other")
    with g.instantiate(device) as sim:
        sim.run()
        assert (sim.read("variable"), sim.read("other")) == (2, 7)
