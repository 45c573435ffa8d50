"""Updates of nodes, in a graph and in one executable, and taking over a graph's edits."""

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, WARP, add, adding, new_event, result, scale

import numgraph as ng


@pytest.fixture(params=["graph", "executable", "takeover"])
def run_updated(request, device):
    """Update a node in each of the three ways, run, and return the array "a"."""

    def run(g, node, **changes):
        if request.param == "graph":
            node.update(**changes)
        with g.instantiate(device) as sim:
            if request.param == "executable":
                sim[node].update(**changes)
            elif request.param == "takeover":
                node.update(**changes)
                sim.update(g)
            sim.run()
            return sim.read("a").tolist()

    return run


def test_each_operand_of_a_kernel_changes_alone(run_updated):
    g, _, node = adding(3.0)
    assert run_updated(g, node, kernel=scale) == [3, 6, 9, 12]
    g, _, node = adding(3.0)
    assert run_updated(g, node, config=ng.LaunchConfig(2, 1, priority=-1)) == [4, 5, 3, 4]
    g, a, node = adding(3.0)
    assert run_updated(g, node, args=(a[2:], 10.0)) == [1, 2, 13, 14]


def test_a_fill_changes(run_updated):
    for value in (0.0, 0.1, "parameter"):
        g = ng.Graph()
        a, x = g.array(FIRST, name="a"), g.param("x", 7.0)
        expected = 7 if value == "parameter" else value
        found = run_updated(g, g.fill(a[:1], 0), dst=a[2:], value=x if value == "parameter" else value)
        assert found == [1, 2, expected, expected]


def test_a_copy_changes(run_updated):
    for source, expected in [(np.s_[2:], [3, 4, 3, 4]), (np.s_[:1:-1], [4, 3, 3, 4])]:
        g = ng.Graph()
        a = g.array(FIRST, name="a")
        assert run_updated(g, g.copy(a[:2], g.zeros(2)), src=a[source]) == expected


def test_a_swap_and_a_reduction_change(run_updated):
    g = ng.Graph()
    a = g.array(FIRST, name="a")
    assert run_updated(g, g.swap(a[:2], g.zeros(2)), b=a[2:]) == [3, 4, 1, 2]
    g = ng.Graph()
    assert run_updated(g, g.reduce("sum", g.array(FIRST), g.zeros(1, name="a")), op="max") == [4]


def test_a_child_changes(run_updated):
    g, adds, scales = ng.Graph(), ng.Graph(), ng.Graph()
    a = g.array(FIRST, name="a")
    adds.launch(add, WARP, a, 1.0)
    scales.launch(scale, WARP, a, scales.param("factor", 2.0))
    assert run_updated(g, g.embed(adds), child=scales) == [2, 4, 6, 8]


def test_a_callback_changes(run_updated):
    g, a, _ = adding()
    seen = []
    run_updated(g, g.callback(pytest.fail, a), fn=lambda part: seen.append(part.tolist()), arrays=(a[2:],))
    assert seen == [[4, 5]]


def test_the_arguments_of_a_callback_change_places(run_updated):
    g, a, _ = adding()
    seen, label = [], "label"
    node = g.callback(lambda *given: seen.extend(map(type, given)), label, a)
    run_updated(g, node, arrays=(a, label))
    assert seen == [np.ndarray, str]


def test_an_event_changes(run_updated, device):
    g, old, new = adding()[0], new_event(device), new_event(device)
    if device == "cuda":
        old.record()
        old.synchronize()
    run_updated(g, g.record(old), event=new)
    assert (new.is_set() and not old.is_set()) if device == "cpu" else old.elapsed_time(new) > 0


def test_a_node_inside_a_rotating_loop_changes_in_every_pass(run_updated):
    g = ng.Graph()
    u, v = g.array(FIRST, name="a"), g.zeros(4)
    for _ in g.loop(201):
        g.copy(v, u)
        node = g.launch(add, WARP, v, 1.0)
        u, v = v, u
    assert run_updated(g, node, args=(v, 2.0)) == (FIRST + 402).tolist()


def test_an_edit_of_the_graph_misses_earlier_executables_and_the_reverse(device):
    g, a, node = adding()
    with g.instantiate(device) as earlier, g.instantiate(device) as edited:
        edited[node].update(args=(a, 100.0))
        assert result(g, device) == [2, 3, 4, 5]
        node.update(kernel=scale)
        g.fill(a, 0)
        earlier.run()
        assert earlier.read(a).tolist() == [2, 3, 4, 5]


def test_a_refused_update_changes_nothing(device):
    g, a, node = adding()
    with g.instantiate(device) as sim:
        for target in (node, sim[node]):
            with pytest.raises(TypeError, match="takes 2 arguments"):
                target.update(kernel=scale, args=(a,))
            with pytest.raises(TypeError, match="no value= to update"):
                target.update(kernel=scale, value=1)
            with pytest.raises(TypeError, match="positional"):
                target.update(scale)
        with pytest.raises(ng.GraphError, match="another graph"):
            sim[node].update(args=(ng.Graph().zeros(4), 1.0))
        sim.run()
        assert sim.read(a).tolist() == result(g, device) == [2, 3, 4, 5]


def test_state_parameters_and_views_survive_a_new_instantiation(device):
    g, a, node = adding()
    with g.instantiate(device) as sim:
        sim.run(x=10)
        view = (np.asarray if device == "cpu" else cuda.as_cuda_array)(sim.view(a))
        sim[node].update(config=ng.LaunchConfig(1, 32, priority=-1))
        sim.run()
        assert view[0] == 21


def test_an_update_orders_nodes_that_now_share_memory(device):
    g, a, _ = adding()
    for _ in g.loop(500):
        g.launch(add, WARP, a, 1.0)
    node = g.launch(scale, WARP, g.zeros(4), 2.0)
    with g.instantiate(device) as sim:
        sim[node].update(args=(a, 2.0))
        sim.run()
        assert sim.read(a).tolist() == (2 * (FIRST + 501)).tolist()


@pytest.mark.parametrize(
    "kind", ["kernel", "fill", "element", "copy", "swap", "reduce", "loop", "branch", "child", "callback"]
)
def test_a_node_is_disabled_and_enabled_again(device, kind):
    g, child, calls = ng.Graph(), ng.Graph(), []
    a, other, x = g.array(FIRST, name="a"), g.array(-FIRST), g.param("x", 9.0)
    child.fill(a, 0)
    if kind == "loop":
        for _ in (node := g.loop(300)):
            g.launch(add, WARP, a, x)
    elif kind == "branch":
        node = g.when(x > 0)
        with node:
            g.fill(a, 0)
    else:
        node = {
            "kernel": lambda: g.launch(add, WARP, a, x),
            "fill": lambda: g.fill(a, 0),
            "element": lambda: g.fill(a[:1], x),
            "copy": lambda: g.copy(a, other),
            "swap": lambda: g.swap(a, other),
            "reduce": lambda: g.reduce("sum", other, a[:1]),
            "child": lambda: g.embed(child),
            "callback": lambda: g.callback(lambda: calls.append(1)),
        }[kind]()
    with g.instantiate(device) as sim:
        for enabled in (False, True, False):
            sim.reset()
            calls.clear()
            sim[node].enabled = enabled
            sim.run(x=8)
            assert sim[node].enabled is enabled
            assert (sim.read(a)[0] != 1 or bool(calls)) == enabled


def test_a_disabled_node_reports_no_fault_and_takes_no_neighbour_with_it(device):
    g = ng.Graph()
    a, rows, x = g.array(FIRST, name="a"), g.zeros((2, 4)), g.param("x", 7.0)
    node = g.copy(rows[g.param("i", 9)], rows[0])
    g.fill(a[:1], x)
    with g.instantiate(device) as sim:
        sim[node].enabled = False
        sim.run()
        assert sim.read(a).tolist() == [7, 2, 3, 4]


def test_an_executable_knows_only_its_own_nodes(device):
    g, a, _ = adding()
    with g.instantiate(device) as sim:
        for node in (g.fill(a, 0), adding()[2]):
            with pytest.raises(ng.GraphError, match="no part of this executable"):
                sim[node]


def test_an_update_may_use_a_parameter_that_was_made_later(device):
    g, a, node = adding()
    with g.instantiate(device) as sim:
        sim[node].update(args=(a, g.param("later", 5.0)))
        sim.run()
        sim.run(later=10)
        assert sim.read(a).tolist() == (FIRST + 15).tolist()


def test_another_graph_takes_over_the_state(device):
    with adding(1.0)[0].instantiate(device) as sim:
        sim.run()
        other, a, node = adding(10.0)
        sim.update(other)
        sim.run()
        assert sim.read(a).tolist() == (FIRST + 11).tolist()
        sim[node].enabled = False
        sim.update(adding(50.0)[0], x=100)
        sim.run()
        assert (sim.read("a")[0], sim.params) == (12, {"x": 100})
        sim.reset()
        assert sim.read("a").tolist() == FIRST.tolist()


def test_a_graph_of_another_topology_or_type_is_refused_and_changes_nothing(device):
    longer, a, _ = adding(5.0)
    longer.fill(a, 0)
    wider = ng.Graph()
    wider.launch(add, WARP, wider.zeros(5, name="a"), 1.0)
    with adding()[0].instantiate(device) as sim:
        for other, words in [(longer, "topology"), (adding(5)[0], "parameter 'x'"), (wider, "take over")]:
            with pytest.raises(ng.GraphError, match=words):
                sim.update(other)
        sim.run()
        assert sim.read("a").tolist() == [2, 3, 4, 5]


@pytest.mark.gpu
def test_updates_of_operands_keep_the_cuda_executable():
    g, a, node = adding()
    fill, copy = g.fill(g.zeros(4), 0), g.copy(g.zeros(4), g.zeros(4))
    with g.instantiate("cuda") as sim:
        before = sim._state.machine.runner
        sim.update(x=2)
        sim[node].update(kernel=scale, args=(a, 3.0))
        sim[fill].update(dst=g.zeros(4))
        sim[copy].update(src=g.zeros(4))
        sim[copy].enabled = False
        sim.run()
        assert sim._state.machine.runner is before
        assert sim.read(a).tolist() == [3, 6, 9, 12]
