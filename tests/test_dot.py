"""DOT text and the notebook's picture."""

import re
import shutil
import sys
from xml.etree import ElementTree

import pytest
from small_kernels import add

import numgraph as ng

HOSTILE = '"]; n9 [label="<b>&amp;\\'


def example(name="heat"):
    g = ng.Graph()
    u = g.zeros(4, name=name)
    g.fill(u, 0, name=name)
    for t in g.loop(g.param("steps", 10)):
        with g.when(t % 2 == 0):
            g.launch(add, ng.LaunchConfig(4, 1, priority=-2, cluster=2), u, u[0])
        with g.otherwise():
            g.fill(u, 1)
    return g


def test_the_text_shows_names_settings_and_boxes():
    dot = example().to_dot()
    for words in (
        "add",
        "heat",
        "steps",
        "priority -2",
        "cluster (2, 1, 1)",
        "otherwise",
        "subgraph cluster_",
    ):
        assert words in dot
    assert dot.count("{") == dot.count("}")
    assert dot == example().to_dot()


def test_the_text_has_the_graphs_nodes_and_edges():
    g = example()
    dot = g.to_dot()
    assert len(re.findall(r"^n\d+ \[", dot, re.M)) == len(g.nodes)
    assert len(re.findall(r"^n\d+ -> n\d+;", dot, re.M)) == len(g.edges) == 1


def test_quotes_and_markup_stay_inside_their_strings():
    def structure(name):
        return re.sub(r'"(?:[^"\\]|\\.)*"', '""', example(name).to_dot())

    assert structure(HOSTILE) == structure("line\nbreak") == structure("heat")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot program")
def test_a_notebook_gets_a_picture_with_names_as_text():
    pytest.importorskip("graphviz")
    svg = ElementTree.fromstring(example(HOSTILE)._repr_mimebundle_()["image/svg+xml"])
    assert HOSTILE in [text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_without_graphviz_a_notebook_gets_escaped_text(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphviz", None)
    html = example(HOSTILE)._repr_mimebundle_()["text/html"]
    assert "digraph" in html and "<b>" not in html
