"""The description of a graph is plain data, which does not lead back to the graph that built it."""

import gc
import pickle
import weakref

import numpy as np
from small_kernels import WARP, add

import numgraph as ng
from numgraph._graph.identity import Identity, add_graph
from numgraph._sweep.reuse import detach


def build(data):
    child, g = ng.Graph(), ng.Graph()
    child.fill(child.zeros(32, name="inner"), child.param("y", 2.0))
    u, x, spare = g.bind(data, name="u"), g.param("x", 1.0), g.allocate(32, np.float64)
    for t in g.loop(3, until=lambda: u[0] > x):
        with g.when(u[t] < 5):
            g.launch(add, WARP, u, x * t)
        g.fill(spare, u[1])
    g.free(spare)
    g.embed(child)
    return g, child


def identity_of(model):
    identity = Identity()
    add_graph(identity, model.body, {"x": b"", "y": b""}, model.named, ())
    return identity.to_json()


def test_a_blueprint_keeps_no_graph_alive():
    graphs = build(np.zeros(32))
    blueprint, references = graphs[0]._blueprint(), [weakref.ref(g._builder) for g in graphs]
    del graphs
    gc.collect()
    assert blueprint.size and [reference() for reference in references] == [None, None]


def test_a_model_for_a_sweep_lets_go_of_the_callers_array_and_pickles_as_it_is():
    data = np.arange(32.0)
    model, reference = detach(build(data)[0]), weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None
    assert identity_of(pickle.loads(pickle.dumps(model))) == identity_of(model)
