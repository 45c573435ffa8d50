"""Python threads that share an executable, or record graphs side by side."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_kernels import add, adding

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


def on_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize("interrupted", ["run", "read"])
def test_threads_that_undo_each_others_work_are_told(interrupted):
    sim = adding()[0].instantiate("cpu")
    steps = {"reset": sim.reset, "run": sim.run, "read": lambda: sim.read("a")}
    with pytest.warns(RuntimeWarning, match="another thread has used this executable"):
        for name, step in steps.items():
            if name == interrupted:
                on_another_thread(sim.run)
            step()


def test_threads_may_take_turns_hand_over_watch_and_steer():
    sim, lock = adding()[0].instantiate("cpu"), threading.Lock()

    def trial(x):
        with lock:
            sim.reset()
            sim.run(x=x)
            return sim.read("a")[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trial, range(20))) == list(range(1, 21))
    sim.write("a", 0.0)
    on_another_thread(lambda: sim.run(x=1))
    assert sim.read("a")[0] == 1
    sim.run()
    on_another_thread(lambda: (sim.read("a"), sim.update(x=10)))
    sim.run()
    assert sim.read("a")[0] == 12


def test_two_threads_record_and_run_different_graphs(device):
    both_recording = threading.Barrier(2, timeout=60)

    def simulate(x):
        with ng.Graph() as g:
            a = g.zeros(4)
            both_recording.wait()
            for _ in g.loop(300):
                add[1, 32](a, x)
            both_recording.wait()
            assert ng.current_graph() is g
        with g.instantiate(device) as sim:
            for _ in range(10):
                sim.run()
            return sim.read(a)[0]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(simulate, [1.0, 2.0])) == [3000, 6000]
    assert ng.current_graph() is None
