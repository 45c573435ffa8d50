"""A run pauses when it is asked to, and goes on to the bits of an unbroken one."""

import signal
import subprocess
import threading

import numpy as np
import pytest
from numba import cuda
from random_time_loops import random_time_loop
from scripts import run_script, start_script
from small_kernels import FIRST, add
from two_ways import check_with_stops

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")
FOR_EVER = 10**14


@pytest.fixture(autouse=True)
def _short_kernels(monkeypatch):
    """One kernel could otherwise hold the whole of these short loops, and leave no place to pause."""
    monkeypatch.setattr("numgraph._optimize.chunks.MOST_PASSES", 16)


def rotating(way):
    u, out, spare, clock = way.array(), way.array(), way.array(), ng.variable(0.0)
    way.stop()
    for t in ng.loop(way.unknown(3001)):
        way.blend(out, u, clock)
        u, out, spare, clock = out, spare, u, clock + 0.001 * t
    way.show(clock, u, out, spare)


def stopped_by_its_callbacks(way):
    u, out = way.array(), way.array()
    for t in ng.loop(5, 9000, 3):
        way.blend(out, u, t)
        u, out = out, u
        ng.cond(t % 700 == 5, way.stop)
        ng.cond(t % 100 == 0, lambda: way.show(t, u))
    way.show(u, out)


def elements_and_values_from_before(way):
    u = way.array()
    first, doubled = u[3], u.copy_to_host() * 2
    way.stop()
    for _ in ng.loop(way.unknown(2000)):
        way.shift(u, first / 8)
    way.show(first, doubled, u)


def two_loops_with_work_between(way):
    u = way.array()
    for n in range(2):
        way.stop()
        for t in ng.loop(way.unknown(1500)):
            for _ in ng.loop(3):
                way.shift(u, t * 0.1)
        way.shift(u, 1e3)
        way.show(n, u)


def an_end_by_until(way):
    u, made, met = way.array(), way.array([0]), way.array([0])
    way.stop()
    for _ in ng.loop(FOR_EVER, until=lambda: u[0] > 777, count=made, met=met):
        way.shift(u, 0.3)
    way.show(u, made, met)


def a_loop_in_a_branch(way):
    u = way.array()

    def long():
        for t in ng.loop(way.unknown(2500)):
            way.shift(u, t)
        way.shift(u, 0.5)

    way.stop()
    ng.cond(u[0] < 2, long, lambda: way.shift(u, -1e9))
    way.show(u)


def a_value_between_two_loops(way):
    u = way.array()
    for _ in range(2):
        old = u.copy_to_host()
        way.stop()
        for t in ng.loop(way.unknown(1500)):
            way.shift(u, 0.1)
    way.show(u.copy_to_host() - old)


def work_after_a_branch_that_pauses_often(way):
    u, runs = way.array(), way.array()

    def long():
        u[0] = runs[0]
        for t in ng.loop(2500):
            way.shift(u, 1.0)
            ng.cond(t % 500 == 0, way.stop)

    ng.cond(u[0] < 2, long)
    way.shift(runs, 1.0)
    way.show(u, runs)


def two_loops_that_share_a_count(way):
    u, v, made, log = way.array(), way.array(), way.array([0]), way.array([0, 0])
    way.stop()
    for n, (array, steps) in enumerate([(u, 2000), (v, 3)]):
        for _ in ng.loop(way.unknown(steps), count=made):
            way.shift(array, 1.0)
        log[n] = made[0]
    way.show(log, u, v)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "program",
    [
        a_value_between_two_loops,
        work_after_a_branch_that_pauses_often,
        two_loops_that_share_a_count,
        rotating,
        stopped_by_its_callbacks,
        elements_and_values_from_before,
        two_loops_with_work_between,
        an_end_by_until,
        a_loop_in_a_branch,
    ],
)
def test_a_paused_run_ends_as_the_plain_program_does(device, plain_numba, program, optimize):
    assert check_with_stops(program, device, optimize=optimize) > 0


@cuda.jit
def conduct(u, out):
    j, i = cuda.grid(2)
    if 0 < i < u.shape[0] - 1 and 0 < j < u.shape[1] - 1:
        out[i, j] = u[i, j] + np.float32(1e-3) * (
            u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j]
        )


def test_a_tiled_loop_pauses_between_two_steps(device):
    def model(first):
        with ng.Graph() as g:
            u, out = g.array(start, name="u"), g.array(start)
            g.callback(first)
            for _ in g.loop(g.param("steps", 20_001)):
                conduct[(2, 2), (32, 32)](u, out)
                u, out = out, u
        return g.instantiate(device)

    start = np.random.default_rng(0).random((64, 64), np.float32)
    sim, unbroken = model(lambda: sim.stop()), model(bool)
    sim.run()
    assert sim.paused
    assert device == "cpu" or sim.explain().how.tolist() == ["tiled"]
    sim.resume()
    unbroken.run()
    np.testing.assert_array_equal(sim.read("u"), unbroken.read("u"))


def endless():
    with ng.Graph() as g:
        a = g.zeros(4, name="a")
        for _ in ng.loop(g.param("steps", FOR_EVER)):
            add[1, 4](a, 1.0)
            add[1, 4](a[1:], 1.0)
        add[1, 4](a, 0.25)
    return g


def test_another_thread_stops_at_the_end_of_a_pass_and_nothing_later_runs(device):
    with endless().instantiate(device) as sim:
        passes = 0
        for go in (sim.run, sim.resume, sim.resume):
            done = threading.Event()

            def keep_stopping():
                while not done.wait(0.02):
                    sim.stop()

            (thread := threading.Thread(target=keep_stopping)).start()
            go()
            done.set()
            thread.join()
            a = sim.read("a")
            assert sim.paused and a[0] > passes and a[0] % 1 == 0 and a[1] == 2 * a[0]
            passes = a[0]
        sim.run(steps=3)
        assert (sim.paused, sim.read("a")[0]) == (False, passes + 3.25)


def test_only_a_paused_run_resumes_and_an_idle_stop_does_nothing(device):
    with endless().instantiate(device) as sim:
        sim.stop()
        sim.run(steps=5000)
        assert (sim.paused, sim.read("a")[0]) == (False, 5000.25)
        with pytest.raises(ng.GraphError, match="no paused run"):
            sim.resume()
        sim.update(steps=FOR_EVER)
        sim.start()
        sim.stop()
        sim.synchronize()
        assert sim.paused
        sim.reset()
        assert not sim.paused


def test_memory_of_allocation_nodes_outlasts_a_pause(device):
    with ng.Graph() as g:
        work, out = g.allocate(4, np.float64), g.zeros(4)
        work[...] = FIRST
        g.callback(lambda: sim.stop())
        for _ in g.loop(g.param("steps", 5000)):
            add[1, 4](work, 1.0)
        out[...] = work
        g.free(work)
    sim = g.instantiate(device)
    sim.run()
    assert (sim.paused, sim.read(out).any()) == (True, False)
    sim.resume()
    assert sim.read(out).tolist() == (FIRST + 5000).tolist()


def test_nothing_overtakes_a_paused_loop_that_may_end_the_run(device):
    with ng.Graph() as g:
        a, other, seen = g.zeros(4), g.zeros(4), []
        g.callback(lambda: sim.stop())
        for t in g.loop(g.param("steps", 5000)):
            add[1, 4](a, 1.0)
            g.require(t < 3000, "too far")
        add[1, 4](other, 1.0)
        ng.cond(other[1] >= 0, lambda: ng.callback(seen.append, "done"))
    sim = g.instantiate(device)
    sim.run()
    with pytest.raises(ng.DeviceError, match="too far"):
        sim.resume()
    assert (sim.read(a)[0], sim.read(other)[0], seen) == (3001, 0, [])


def test_what_was_read_before_a_pause_outlasts_writes_and_updates(device):
    with ng.Graph() as g:
        table, u, v = g.array(FIRST), g.zeros(4), g.zeros(4)
        a, b, held = table[0], table[3], table.copy_to_host()
        g.callback(lambda: sim.stop())
        for _ in g.loop(g.param("steps", 5000)):
            node = add[1, 4](u, a)
            add[1, 4](v, b)
        v[...] = v + held
    sim = g.instantiate(device)
    sim.run()
    sim.write(table, 7.0)
    sim[node].update(args=(u, 1.0))
    sim.resume()
    assert (sim.read(u)[0], sim.read(v).tolist()) == (5000, (20_000 + FIRST).tolist())


def test_a_bad_index_from_before_a_pause_is_reported_by_the_work_after_it(device):
    with ng.Graph() as g:
        u, last = g.zeros(4), g.array(FIRST)[12 // g.param("k", 2)]
        g.callback(lambda: sim.stop())
        for _ in g.loop(g.param("steps", 5000)):
            add[1, 4](u, 1.0)
        add[1, 4](u, last)
    sim = g.instantiate(device, optimize=False)
    for k, message in [(2, "index 6 is out of range for size 4"), (0, "out of range")]:
        sim.run(k=k)
        with pytest.raises(IndexError, match=message):
            sim.resume()
    sim.run(k=-6)
    sim.update(k=2)
    sim.resume()
    assert sim.read(u)[0] == 15_000 + FIRST[-2]


@pytest.mark.parametrize("waited", [True, False])
def test_an_edit_that_changes_what_waits_for_the_loop_forgets_the_pause(device, waited):
    with ng.Graph() as g:
        u, other = g.zeros(4), g.zeros(4)
        first, second = (u, other) if waited else (other, u)
        g.callback(lambda: sim.stop())
        for _ in g.loop(g.param("steps", 5000)):
            add[1, 4](u, 1.0)
        node = add[1, 4](first, 0.5)
    sim = g.instantiate(device, optimize=False)
    sim.run()
    sim[node].update(args=(first, 0.25))
    assert sim.paused
    with pytest.warns(RuntimeWarning, match="forgotten"):
        sim[node].update(args=(second, 0.25))
    assert not sim.paused


def test_a_name_shows_its_number_in_the_first_of_two_loops(device):
    with ng.Graph() as g:
        u, time = g.zeros(4), ng.variable(0.0, name="time")
        g.callback(lambda: sim.stop())
        for steps in (g.param("steps", 5000), 3):
            for _ in g.loop(steps):
                add[1, 4](u, 1.0)
                time += 1.0
            time += 0.25
    sim = g.instantiate(device, optimize=False)
    sim.run()
    passes = sim.read(u)[0]
    assert sim.read("time") == passes > 0
    sim.write("time", 0.0)
    sim.resume()
    assert sim.read("time") == 5003.5 - passes


@pytest.mark.parametrize("arm", [0, 1])
def test_a_child_in_two_arms_goes_on_with_the_element_of_the_arm_that_was_taken(device, arm):
    with ng.Graph() as child:
        u = child.zeros(4, name="u")
        gain = child.array(FIRST)[1]
        for _ in child.loop(child.param("steps", 5000)):
            add[1, 4](u, gain)
    with ng.Graph() as g:
        g.callback(lambda: sim.stop())
        with g.when(g.param("arm", arm) == 0):
            g.embed(child)
        with g.otherwise():
            g.embed(child)
    sim = g.instantiate(device, optimize=False)
    sim.run()
    sim.resume()
    assert sim.read("u")[0] == 10_000


def test_a_bar_counts_the_passes(device, capsys):
    with endless().instantiate(device, progress=True) as sim:
        sim.run(steps=12345)
    assert "12345/12345" in capsys.readouterr().err
    with endless().instantiate(device) as sim:
        sim.run(steps=5)
    assert not capsys.readouterr().err


ENDLESS = """
import signal, threading, time
from test_stopping import *

signal.signal(signal.SIGINT, signal.default_int_handler)
def when_running(sim):
    while not sim._state.running:
        time.sleep(0.01)
    print("running", flush=True)

def watched(g):
    sim = g.instantiate({device!r})
    threading.Thread(target=when_running, args=[sim], daemon=True).start()
    return sim
"""


def signalled(device, source, number, again=False):
    """Return what a script prints after it has had a signal during its run."""
    with start_script(ENDLESS.format(device=device) + source) as process:
        try:
            assert process.stdout.readline() == "running\n", process.stderr.read()
            process.send_signal(number)
            if again:
                assert "Ctrl-C again" in process.stderr.readline()
                process.send_signal(number)
            out, errors = process.communicate(timeout=60)
        except (subprocess.TimeoutExpired, AssertionError):
            process.kill()
            raise
    assert process.returncode == 0, errors
    return out.split()


@pytest.mark.child
def test_ctrl_c_pauses_and_raises_and_a_with_block_does_not_wait(device):
    source = """
sim = watched(endless())
try:
    sim.run()
except KeyboardInterrupt:
    a = sim.read("a")
    print(sim.paused, a[1] == 2 * a[0])
try:
    with sim:
        sim.start()
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print("left")
"""
    assert signalled(device, source, signal.SIGINT) == ["True", "True", "left"]


@pytest.mark.child
def test_a_second_ctrl_c_abandons_an_inner_loop(device):
    source = """
with ng.Graph() as g:
    a, inner = g.zeros(4), g.param("inner", FOR_EVER)
    for _ in ng.loop(10):
        for _ in ng.loop(inner):
            add[1, 4](a, 1.0)
sim = watched(g)
try:
    sim.run()
except KeyboardInterrupt:
    sim.reset()
    print(sim.paused)
sim.run(inner=7)
print(sim.read(a)[0])
"""
    assert signalled(device, source, signal.SIGINT, again=True) == ["False", "70.0"]


@pytest.mark.child
def test_a_signal_handler_may_stop_the_run(device):
    source = """
sim = watched(endless())
signal.signal(signal.SIGTERM, lambda *_: sim.stop())
sim.run()
print(sim.paused)
"""
    assert signalled(device, source, signal.SIGTERM) == ["True"]


@pytest.mark.child
def test_python_ends_although_a_run_would_not(device):
    done = run_script(f"from test_stopping import *\nsim = endless().instantiate({device!r})\nsim.start()")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("seed", range(8))
def test_a_random_time_loop_that_is_stopped_equals_plain_python(device, plain_numba, seed):
    check_with_stops(random_time_loop(seed), device, optimize=seed % 4 > 0)
