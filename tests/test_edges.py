"""Edges that memory implies, the user's edits of them, and destroyed nodes."""

import contextlib
import itertools
import sys
import threading

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, WARP, add, adding, result, scale, twice

import numgraph as ng
from numgraph._plan.planner import plan
from numgraph._plan.steps import Settings


def independent(count):
    g = ng.Graph()
    return g, *(g.fill(g.zeros(4), n) for n in range(count))


def planned_edges(g):
    return [step.after for step in plan(g._blueprint().body, Settings()).block.steps]


def test_readers_overlap_and_a_writer_waits_for_them_all():
    g = ng.Graph()
    a, b, c = (g.zeros(4) for _ in range(3))
    write, one, other = g.fill(a, 0), g.launch(twice, WARP, b, a), g.launch(twice, WARP, c, a)
    again = g.launch(add, WARP, a, 1.0)
    assert g.edges == {(write, one), (write, other), (one, again), (other, again)}
    assert planned_edges(g) == [(), (0,), (0,), (1, 2)]


def test_edges_follow_byte_ranges():
    g, data = ng.Graph(), np.zeros(8)
    for a in (g.zeros(8), data):
        left, right, middle = g.fill(a[:4], 0), g.fill(a[4:], 0), g.fill(a[3:5], 0)
        assert (set(right.pred), set(middle.pred), set(g.fill(a[:0], 0).pred)) == (
            set(),
            {left, right},
            set(),
        )


@cuda.jit(device=True)
def store(a, x):
    a[0] = x


def through_a_helper(a, b):
    store(a, b[0])


def atomically(a, b):
    cuda.atomic.add(a, 0, b[0])


def through_a_view(a, b):
    a[1:][0] = b[1:][0]


def through_either(a, b):
    (a if cuda.grid(1) else b)[0] = 1


@pytest.mark.parametrize(
    ("kernel", "written"),
    [(through_a_helper, "a"), (atomically, "a"), (through_a_view, "a"), (through_either, "ab")],
)
def test_only_access_that_is_proved_read_only_lets_a_reader_overlap(kernel, written):
    g = ng.Graph()
    arrays = {"a": g.zeros(4), "b": g.zeros(4)}
    node = g.launch(kernel, WARP, *arrays.values())
    assert "".join(name for name, a in arrays.items() if node in g.copy(g.zeros(4), a).pred) == written


def test_an_element_orders_its_user_after_its_writer():
    g = ng.Graph()
    a = g.zeros(4)
    write, use = g.fill(a, 1), g.fill(g.zeros(4), a[0])
    assert g.nodes == (write, use)
    assert g.edges == {(write, use)}


def test_a_callback_is_a_full_barrier():
    g, one, other = independent(2)
    barrier, last = g.callback(print), g.fill(g.zeros(4), 0)
    assert g.edges == {(one, barrier), (other, barrier), (barrier, last)}


def test_pred_and_succ_are_mutable_sets_of_the_same_objects():
    g, a, b, c = independent(3)
    c.pred.add(a)
    b.succ |= {c}
    assert c.pred == {a, b} and a.succ == {c} and next(iter(a.succ)) is c is g.nodes[2]
    assert planned_edges(g) == [(), (), (0, 1)]
    c.pred -= {a}
    assert g.edges == {(b, c)}
    c.pred = [a]
    assert g.edges == {(a, c)}
    with pytest.raises(KeyError):
        c.pred.remove(b)
    a.succ.clear()
    assert not g.edges


def test_the_users_edits_persist_and_inferred_edges_are_worked_out_anew():
    g = ng.Graph()
    a, b, c = (g.zeros(4) for _ in range(3))
    first, second = g.fill(a, 0), g.fill(b, 0)
    copy, extra = g.copy(c, a), g.fill(g.zeros(4), 0, after=[first])
    copy.update(src=b)
    assert g.edges == {(second, copy), (first, extra)}
    copy.pred.remove(second)
    copy.update(dst=a)
    assert g.edges == {(first, copy), (first, extra)}


def followed(edges):
    """Return all that each step follows, however indirectly."""
    found = []
    for after in edges:
        found.append(set(after).union(*(found[n] for n in after)))
    return found


def test_a_removed_edge_leaves_the_order_of_every_other_pair():
    g = ng.Graph()
    a = g.zeros(4)
    first, left, right = g.fill(a, 0), g.launch(add, WARP, a, 1.0), g.launch(add, WARP, a, 2.0)
    last = g.copy(g.zeros(4), a)
    right.pred.remove(left)
    assert g.edges == {(first, left), (first, right), (left, last), (right, last)}
    assert planned_edges(g) == [(), (0,), (0,), (1, 2)]


def test_neighbours_that_are_assigned_or_cleared_are_exactly_so():
    g = ng.Graph()
    a = g.zeros(4)
    nodes = [g.launch(add, WARP, a, 1.0) for _ in range(5)]
    nodes[4].pred = [nodes[0]]
    assert set(nodes[4].pred) == {nodes[0]}
    nodes[1].succ.clear()
    assert not nodes[1].succ

    b = g.zeros(4)
    first, _, reading = g.fill(b, 0), g.fill(b, 1), g.fill(g.zeros(4), b[0])
    first.succ.clear()
    assert set(first.succ) == {reading}


def test_a_removed_edge_leaves_the_passes_of_a_loop_in_order():
    g = ng.Graph()
    a = g.zeros(4)
    for _ in g.loop(3):
        left, right = g.launch(add, WARP, a, 1.0), g.launch(add, WARP, a, 2.0)
    right.pred.remove(left)
    assert planned_edges(g) == [(), (), (0, 1), (0, 1), (2, 3), (2, 3)]


def test_a_removed_edge_leaves_that_of_a_neighbouring_statement():
    g = ng.Graph()
    a, b, value = g.zeros(4), g.zeros(4), g.param("value", 1.0)
    one, _ = g.fill(a[0, ...], value), g.fill(b[0, ...], value)
    g.launch(twice, WARP, a, b).pred.remove(one)
    assert planned_edges(g) == [(), (), (1,)]


def test_callbacks_in_a_loop_keep_their_order_without_their_edge():
    g = ng.Graph()
    for t in g.loop(1):
        one, other = g.callback(print, t), g.callback(print, t)
    other.pred.remove(one)
    before = followed(planned_edges(g))
    assert before[-1] == set(range(len(before) - 1))


@pytest.mark.parametrize("seed", range(10))
def test_only_pairs_whose_edge_was_removed_can_race(seed):
    random, g = np.random.default_rng(seed), ng.Graph()
    a, nodes, uses, removed = g.zeros(8), [], [], set()
    for _ in range(12):
        to, source = random.permutation(4)[:2] * 2
        if random.random() < 0.15:
            nodes.append(g.record(threading.Event()))
            uses.append((set(range(8)), set()))
        else:
            width = int(random.integers(1, 3))
            nodes.append(g.copy(a[to : to + width], a[source : source + width]))
            uses.append((set(range(to, to + width)), set(range(source, source + width))))
    for _ in range(6):
        edges = sorted((nodes.index(one), nodes.index(other)) for one, other in g.edges)
        m, n = edges[random.integers(len(edges))]
        nodes[n].pred.remove(nodes[m])
        removed.add((m, n))
    planned, shown = planned_edges(g), [[*map(nodes.index, node.pred)] for node in nodes]
    for edges in (planned, shown):
        before = followed(edges)
        for m, n in itertools.combinations(range(12), 2):
            meet = uses[m][0] & (uses[n][0] | uses[n][1]) or uses[m][1] & uses[n][0]
            assert m not in edges[n] if (m, n) in removed else m in before[n] or not meet


def test_a_reversed_edge_reverses_the_order(device):
    g, a, first = adding()
    second = g.launch(scale, WARP, a, 10.0)
    second.pred.remove(first)
    first.pred.add(second)
    assert result(g, device) == (FIRST * 10 + 1).tolist()


def test_a_backward_edge_leaves_what_a_removed_one_stood_for(device):
    @cuda.jit
    def put(a, n, value):
        a[n] = value

    g = ng.Graph()
    a, b = g.zeros(4), g.zeros(4, name="b")
    left, right = (g.launch(put, ng.LaunchConfig(1, 1), a, n, n + 1.0) for n in range(2))
    reader, last = g.copy(b, a), g.fill(g.zeros(4), 0)
    right.pred.remove(left)
    left.pred.add(last)
    assert set(reader.pred) == {left, right}
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read("b").tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_with_edges_both_ways_only_pairs_whose_edge_was_removed_can_race(seed):
    random, g = np.random.default_rng(seed), ng.Graph()
    a, uses, removed = g.zeros(5), [random.permutation(5)[:2] for _ in range(10)], set()
    nodes = [g.copy(a[to : to + 1], a[source : source + 1]) for to, source in uses]
    for _ in range(6):
        edges = sorted((nodes.index(one), nodes.index(other)) for one, other in g.edges)
        m, n = edges[random.integers(len(edges))]
        nodes[n].pred.remove(nodes[m])
        removed.add(frozenset((m, n)))
        m, n = sorted(random.permutation(10)[:2])
        with contextlib.suppress(ng.GraphError):
            nodes[m].pred.add(nodes[n])
    linked = np.array([[one in other.pred for other in nodes] for one in nodes])
    leads = np.linalg.matrix_power(linked | np.eye(10, dtype=bool), 10)
    for m, n in itertools.combinations(range(10), 2):
        meet = uses[m][0] in uses[n] or uses[n][0] in uses[m]
        assert not (leads[m, n] and leads[n, m])
        assert leads[m, n] or leads[n, m] or not meet or {m, n} in removed


def test_a_chain_can_be_reversed_edge_by_edge(device):
    g, a, first = adding()
    nodes = [
        first,
        g.launch(scale, WARP, a, 10.0),
        g.launch(add, WARP, a, 5.0),
        g.launch(scale, WARP, a, 2.0),
    ]
    for one, other in itertools.pairwise(nodes):
        other.pred.remove(one)
    for one, other in itertools.pairwise(nodes):
        one.pred.add(other)
    assert result(g, device) == ((FIRST * 2 + 5) * 10 + 1).tolist()


def test_refused_edges_leave_the_graph_as_it_was():
    g, a, b, c, free = independent(4)
    b.pred.add(a), c.pred.add(b)
    for _ in g.loop(3):
        inner = g.fill(c.operands["dst"], 0)
    before, stranger = g.edges, independent(1)[1]
    for other, words in [(a, "itself"), (c, "cycle"), (stranger, "another graph"), (inner, "border")]:
        with pytest.raises(ng.GraphError, match=words):
            a.pred |= [free, other]
        assert g.edges == before
    with pytest.raises(ng.GraphError, match="another graph"):
        g.join(stranger)
    assert g.edges == before


def test_an_update_that_would_make_a_cycle_is_refused():
    g, first, second = independent(2)
    first.pred.add(second)
    with pytest.raises(ng.GraphError, match="cycle"):
        second.update(dst=first.operands["dst"])
    assert g.edges == {(second, first)}


def test_destroying_a_node_keeps_its_neighbours_in_order(device):
    g, a, first = adding()
    middle, last = g.launch(add, WARP, a, 100.0), g.launch(scale, WARP, a, 2.0)
    follower = g.join(middle)
    middle.destroy()
    assert (g.nodes, g.edges) == ((first, last, follower), {(first, last)})
    assert result(g, device) == [4, 6, 8, 10]


def test_a_destroyed_node_raises_when_used_prints_and_can_be_destroyed_again():
    g, node, other = independent(2)
    held = node.pred
    node.destroy()
    node.destroy()
    assert "destroyed fill node" in repr(node)
    for use in (lambda: node.pred, lambda: len(held), node.update, lambda: other.pred.add(node)):
        with pytest.raises(ng.GraphError, match="destroyed"):
            use()
    with pytest.raises(ng.GraphError, match="destroyed"):
        g.join(node)


def test_destroying_a_loop_destroys_its_body(device):
    g, a, _ = adding()
    for _ in (loop := g.loop(5)):
        inner = g.launch(scale, WARP, a, 2.0)
    loop.destroy()
    assert "destroyed" in repr(inner)
    assert result(g, device) == [2, 3, 4, 5]


def calls_made_by(work, *args):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        work(*args)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("pattern", ["chain", "readers", "independent", "children"])
def test_the_work_of_building_grows_linearly(pattern):
    def build(count):
        g, child = ng.Graph(), ng.Graph()
        a = g.zeros(4)
        child.fill(a, 0)
        for _ in range(count):
            if pattern == "children":
                g.embed(child)
            else:
                g.copy(a if pattern == "chain" else g.zeros(4), a if pattern == "readers" else g.zeros(4))
        assert len(g.edges) == (count - 1 if pattern in ("chain", "children") else 0)
        planned_edges(g)

    assert calls_made_by(build, 400) < 4.4 * calls_made_by(build, 100)
