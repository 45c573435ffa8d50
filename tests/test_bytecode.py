"""The tracer refuses loops and branches on a Python whose bytecode it would misread."""

import platform

import pytest

import numgraph as ng
from numgraph._python import names
from numgraph._trace import bytecode, selftest


def forget():
    for module in (names, bytecode, selftest):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()


@pytest.fixture
def rename(monkeypatch):
    """Make it seem that this Python has given some instructions other names."""
    listed = bytecode.dis.get_instructions

    def patch(prefix):
        def renamed(code, **options):
            for instruction in listed(code, **options):
                changed = instruction.opname.startswith(prefix)
                yield instruction._replace(opname="NEW") if changed else instruction

        monkeypatch.setattr(bytecode.dis, "get_instructions", renamed)
        forget()

    yield patch
    monkeypatch.undo()
    forget()


@pytest.mark.parametrize(
    "prefix",
    ["GET_ITER", "FOR_ITER", "STORE_FAST", "LOAD_FAST", "SWAP", "STORE_SUBSCR", "POP_", "WITH_EXCEPT"],
)
def test_an_unknown_instruction_refuses_loops_and_branches_and_nothing_else(rename, prefix):
    rename(prefix)
    g = ng.Graph()
    u, flag = g.zeros(1), g.param("flag", 1)
    for begin in (g.loop, g.when, g.switch):
        with pytest.raises(ng.GraphError, match="does not understand the bytecode") as caught:
            begin(flag)
        assert platform.python_version() in str(caught.value) and __file__ in str(caught.value)
    assert g.nodes == ()
    g.fill(u, 2)
    with g.instantiate("cpu") as sim:
        sim.run()
        assert sim.read(u)[0] == 2


def test_this_python_is_understood_and_is_asked_only_once(monkeypatch):
    forget()
    g = ng.Graph()
    for t in g.loop(2):
        pass
    monkeypatch.setattr(selftest, "_SAMPLES", {"anything": lambda: False})
    with g.when(True):
        pass
