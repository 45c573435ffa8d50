"""Callbacks, events and joins."""

import threading

import numpy as np
import pytest
from small_kernels import FIRST, WARP, add, adding, new_event, result

import numgraph as ng


def test_a_callback_gets_copies_at_its_place_in_the_program(device):
    g, a, _ = adding()
    seen = []
    g.callback(lambda *arrays: seen.append(arrays), a, a[::-2], a[:0])
    g.callback(lambda copy: copy.fill(0), a)
    g.launch(add, WARP, a, 10.0)
    with g.instantiate(device) as sim:
        sim.run()
        sim.run()
        assert sim.read(a).tolist() == (FIRST + 22).tolist()
    assert [[x.tolist() for x in arrays] for arrays in seen] == [
        [[2, 3, 4, 5], [5, 3], []],
        [[13, 14, 15, 16], [16, 14], []],
    ]


def test_callbacks_run_in_program_order(device):
    g, seen = ng.Graph(), []
    for n in range(10):
        g.callback(lambda n=n: seen.append(n))
    with g.instantiate(device) as sim:
        sim.run()
    assert seen == list(range(10))


def test_a_callbacks_exception_is_raised_once_at_the_next_wait(device):
    g, a, _ = adding()
    g.callback(lambda a: {3.0: None}[a[0]], a)
    with g.instantiate(device) as sim:
        sim.start()
        with pytest.raises(KeyError):
            sim.synchronize()
        sim.run()
        assert sim.read(a)[0] == 3


def test_a_callback_that_uses_its_executable_is_an_error_and_no_deadlock(device):
    g, a, _ = adding()
    g.callback(lambda: sim.read(a))
    with g.instantiate(device) as sim, pytest.raises(ng.DeviceError, match="a callback cannot use"):
        sim.run()


def test_start_returns_while_a_callback_waits_for_the_caller(device):
    g, go, seen = ng.Graph(), threading.Event(), []
    g.callback(lambda: seen.append(go.wait(20)))
    with g.instantiate(device) as sim:
        sim.start()
        go.set()
        sim.synchronize()
    assert seen == [True]


def test_a_callback_on_a_row_out_of_range_is_skipped(device):
    g, seen = ng.Graph(), []
    g.callback(lambda row: seen.append(row.tolist()), g.array(np.eye(2))[g.param("i", 1)])
    with g.instantiate(device) as sim:
        sim.run()
        with pytest.raises(IndexError, match="index 2"):
            sim.run(i=2)
    assert seen == [[0, 1]]


def test_an_event_orders_two_executables(device):
    event, seen, go = new_event(device), [], threading.Event()
    first, second = ng.Graph(), ng.Graph()
    first.callback(lambda: go.wait(20) and seen.append("first"))
    first.record(event)
    second.wait(event)
    second.callback(lambda: seen.append("second"))
    with first.instantiate(device) as producer, second.instantiate(device) as consumer:
        producer.start()
        consumer.start()
        go.set()
        consumer.synchronize()
    assert seen == ["first", "second"]


def test_a_join_gathers_nodes_and_changes_no_result(device):
    g, _, one = adding()
    other = g.fill(g.zeros(4), 1)
    join = g.join(one, other)
    last = g.fill(g.zeros(4), 2, after=join)
    assert (set(join.pred), set(last.pred)) == ({one, other}, {join})
    assert result(g, device) == [2, 3, 4, 5]


def test_the_cpu_refuses_a_capture_by_name():
    g = ng.Graph()
    g.capture(print)
    with pytest.raises(ng.GraphError, match=r"g\.capture"):
        g.instantiate("cpu")
