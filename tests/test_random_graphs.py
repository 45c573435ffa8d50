"""Random graphs compute what the same statements compute one after another in NumPy."""

import heapq
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import ARRAYS, InGraph, InNumpy, edited, first_contents, program

from numgraph._plan.steps import Conditional
from numgraph._run import state

SEEDS = st.integers(0, 2**32)


def check_run(sim, expected, statements, p):
    expected.param = p
    expected.run(statements)
    sim.run(p=p)
    np.testing.assert_array_equal([sim.read(f"a{n}") for n in range(ARRAYS)], expected.arrays)


def check_program(seed, device):
    statements, built, expected = program(seed), InGraph(), InNumpy(first_contents(), 0)
    built.run(statements)
    with built.g.instantiate(device, specialize=False) as sim:
        for p in (3, 0, 8):
            check_run(sim, expected, statements, p)


def check_edits(seed, device):
    rng = random.Random(seed)
    statements, built, expected = program(seed), InGraph(), InNumpy(first_contents(), 0)
    nodes = built.run(statements)
    with built.g.instantiate(device, specialize=False) as sim:
        own = list(statements)
        for n, node in enumerate(nodes):
            edit = rng.choice(["keep", "update", "disable"])
            if edit == "disable":
                sim[node].enabled, own[n] = False, None
            elif edit == "update" and node.kind not in ("loop", "branch"):
                own[n] = edited(statements[n], rng.random())
                sim[node].update(**built.operands(own[n]))
        check_run(sim, expected, filter(None, own), 2)

    for n, node in enumerate(nodes):
        edit = rng.choice(["keep", "update", "destroy"])
        if edit == "destroy":
            node.destroy()
            statements[n] = None
        elif edit == "update" and node.kind not in ("loop", "branch"):
            statements[n] = edited(statements[n], rng.random())
            node.update(**built.operands(statements[n]))
    with built.g.instantiate(device, specialize=False) as sim:
        check_run(sim, InNumpy(first_contents(), 0), filter(None, statements), 2)


@settings(max_examples=20)
@given(seed=SEEDS)
def test_a_random_graph_equals_numpy(device, seed):
    check_program(seed, device)


@settings(max_examples=8)
@given(seed=SEEDS)
def test_a_random_graph_equals_numpy_after_edits(device, seed):
    check_edits(seed, device)


def latest_first(block):
    """Put the steps in the order, among those that their edges allow, that is least like the program's."""
    waiting = [set(step.after) for step in block.steps]
    ready, order = [-n for n, before in enumerate(waiting) if not before], []
    heapq.heapify(ready)
    while ready:
        done = -heapq.heappop(ready)
        order.append(block.steps[done])
        for n, before in enumerate(waiting):
            if done in before:
                before.remove(done)
                if not before:
                    heapq.heappush(ready, -n)
    assert len(order) == len(block.steps)
    block.steps[:] = order
    for step in order:
        if isinstance(step, Conditional):
            latest_first(step.body)


@settings(max_examples=20)
@given(seed=SEEDS)
def test_any_order_that_the_edges_allow_gives_the_same(seed):
    """The CPU runs steps one by one, so this finds a missing edge that a GPU would show only now and then."""
    plan = state.lower

    def reordered(*args, **keywords):
        planned = plan(*args, **keywords)
        latest_first(planned.block)
        return planned

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state, "lower", reordered)
        check_program(seed, "cpu")
