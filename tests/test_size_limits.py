"""What is too large is refused early, and within bounds on memory and time."""

import contextlib
import itertools

import numpy as np
import pytest
from scripts import printed_by
from small_kernels import FIRST, adding

import numgraph as ng


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr("numgraph._trace.builder.MAX_NODES", 50)
    g = ng.Graph()
    with pytest.raises(ng.GraphError, match="at most .* nodes"):
        for _ in range(51):
            g.join()
    assert len(g.nodes) == 50


PAST_THE_LIMITS = """
import resource
import numpy as np
import numgraph as ng

def nested(g, depth):
    with g.when(True):
        nested(g, depth - 1) if depth else g.join()

def doubled():
    g = ng.Graph()
    g.join()
    for _ in range(40):
        g, child = ng.Graph(), g
        g.embed(child), g.embed(child)
    g.instantiate("cpu")

def deep():
    x = ng.Graph().param("x", 1.0)
    for _ in range(10**6):
        x = x * x + 1

g = ng.Graph()
g.fill(g.zeros(1, float, name="u"), g.param("a", 0) + g.param("b", 0))
ng.sweep(g, {"a": [1]}, ["u"], device="cpu")
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for attempt in (
    lambda: nested(ng.Graph(), 500),
    doubled,
    deep,
    lambda: ng.sweep(g, {"a": range(10**5), "b": range(10**5)}, ["u"], device="cpu"),
    lambda: ng.sweep(g, {"a": range(10**12)}, ["u"], device="cpu"),
):
    try:
        attempt()
    except (ng.GraphError, ValueError) as error:
        print(str(error).splitlines()[0])
"""


def test_limits_are_refused_within_a_cap_on_memory_and_time():
    nesting, children, expression, *points = printed_by(PAST_THE_LIMITS).splitlines()
    assert "more than 16 deep" in nesting
    assert "more than 16 deep" in children
    assert "more than 100 deep" in expression
    assert [f"{10**9:,}" in line for line in points] == [True, True]


def test_a_loop_of_any_length_is_a_small_graph():
    g = ng.Graph()
    total = g.zeros(1, np.int64)
    for t in g.loop(2**62, until=lambda: t == 10):
        total[0] += t
    with g.instantiate("cpu") as sim:
        sim.run()
        assert (len(g.nodes), sim.read(total)[0]) == (2, 55)


def test_an_allocation_that_can_never_fit_is_refused_at_instantiation(device):
    g = ng.Graph()
    g.fill(g.allocate(2**45, np.uint8), 0)
    with pytest.raises(MemoryError, match="no room"):
        g.instantiate(device)


@pytest.mark.parametrize("axis", [range(10**9), itertools.count()], ids=["long", "endless"])
def test_too_many_points_are_refused_before_they_are_listed(axis, monkeypatch):
    monkeypatch.setattr(np, "arange", None)
    with contextlib.closing(ng.Sweep(adding()[0], "a", device="cpu")) as sweep:
        with pytest.raises(ValueError, match="at most 1,000,000,000"):
            sweep({"x": axis, "a": [FIRST, FIRST]})
