"""What one pass of a loop cannot stand for is refused, at the user's line, with the way out."""

import dataclasses
import inspect
import itertools
import re
import threading

import numpy as np
import pytest
from numba import cuda
from numerics import run

import numgraph as ng

calls = 0


@cuda.jit
def advance(u, out, time):
    out[0] = u[0] + time


@dataclasses.dataclass
class Clock:
    step: int = 0


@dataclasses.dataclass(slots=True)
class SlottedClock:
    step: int = 0


CASES = {}


def refused(pattern):
    """Register a program that is refused with `pattern`, at its line that ends in `# here`."""

    def register(program):
        CASES[program.__name__] = program, pattern
        return program

    return register


@refused(r"argument 3 \('time'\) of kernel 'advance' changes .*\(0.0, then 0.01\).*t \* dt")
def time_as_an_argument(g, u, out):
    time = 0.0
    for t in g.loop(10):
        advance[1, 1](u, out, time)  # here
        time += 0.01


@refused(r"`time` changes.*t \* dt")
def time_that_no_node_uses(g, u, out):
    time = 0.0
    for t in g.loop(10):  # here
        time += 0.01


@refused("`time` changes")
def time_that_is_an_expression(g, u, out):
    time, dt = 0.0, g.param("dt", 0.1)
    for t in g.loop(10):  # here
        time = time + dt


@refused("`clock.step` changes")
def an_attribute(g, u, out):
    clock = Clock()
    for t in g.loop(10):  # here
        if clock.step % 100 == 99:
            u[0] = 0
        clock.step += 1


@refused("`clock.step` changes")
def a_slot(g, u, out):
    clock = SlottedClock()
    for t in g.loop(10):  # here
        clock.step += 1


@refused(r"`state\['n'\]\[0\]` changes")
def an_item(g, u, out):
    state = {"n": [0]}
    for t in g.loop(10):  # here
        state["n"][0] += 1


@refused("`calls` changes")
def a_global(g, u, out):
    global calls
    for t in g.loop(10):  # here
        calls += 1


class Log:
    def write(self, t):
        pass


@refused("changes from one pass .*bound method Log.write")
def a_method_of_objects_that_trade_places(g, u, out):
    even, odd = Log(), Log()
    for t in g.loop(10):
        g.callback(even.write, t)  # here
        even, odd = odd, even


@refused("changes from one pass .*<lambda>")
def a_keyword_default_that_alternates(g, u, out):
    even, odd = Log(), Log()
    for t in g.loop(10):
        g.callback(lambda t, *, log=even: log.write(t), t)  # here
        even, odd = odd, even


@refused("`n` changes")
def a_counter_from_enumerate(g, u, out):
    for n, t in enumerate(g.loop(10)):  # here
        u[0] = t


@refused("`even` changes")
def a_flag_that_alternates(g, u, out):
    even = True
    for t in g.loop(10):  # here
        even = not even


@refused("`phase` changes")
def a_string_that_changes(g, u, out):
    phase = ""
    for t in g.loop(10):  # here
        phase += "x"
        if len(phase) == 5:
            u[0] = 0


@refused("`clock` changes")
def an_element_of_a_numpy_array(g, u, out):
    clock = np.zeros(1)
    for t in g.loop(10):  # here
        clock[0] += 1


@refused(r"`seen\[\d\]` comes or goes")
def a_list_that_grows(g, u, out):
    seen = []
    for t in g.loop(10):  # here
        seen.append(u[0])


@refused("`seen` changes")
def a_long_list_that_grows(g, u, out):
    seen = [0.0] * 5000
    for t in g.loop(10):  # here
        seen.append(1.0)


@refused("'time'.* changes")
def a_random_number_from_the_host(g, u, out):
    rng = np.random.default_rng(0)
    for t in g.loop(10):
        advance[1, 1](u, out, rng.random())  # here


@refused("the value of a fill changes .*0, then 1")
def a_hidden_counter(g, u, out):
    counter = itertools.count()
    for t in g.loop(10):
        u[0] = next(counter)  # here


@refused("the launch configuration of kernel 'advance' changes")
def a_growing_grid(g, u, out):
    counter = itertools.count(1)
    for t in g.loop(10):
        advance[next(counter), 1](u, out, 0.0)  # here


@refused(r"other work in one pass.*g\.when")
def work_in_the_first_pass_only(g, u, out):
    once = iter([True])
    for t in g.loop(10):
        if next(once, False):
            u[0] = 1  # here


@refused("changes from one pass")
def an_array_that_is_dropped(g, u, out):
    for t in g.loop(10):
        advance[1, 1](u, out, 0.0)  # here
        u = out


@refused("differ in shape")
def unlike_arrays(g, u, out):
    out = g.zeros(9)
    for t in g.loop(10):  # here
        u, out = out, u


@refused("8 at most")
def a_rotation_of_nine(g, u, out):
    ring = [g.zeros(4) for _ in range(9)]
    for t in g.loop(10):  # here
        ring.append(ring.pop(0))


@refused("shares its memory")
def an_alias_that_does_not_rotate(g, u, out):
    first = u
    for t in g.loop(10):  # here
        advance[1, 1](first, out, 0.0)
        u, out = out, u


@refused(r"frames\[t\]")
def rows_from_an_iterator(g, u, out):
    rows = iter([g.zeros(4) for _ in range(100)])
    for t in g.loop(10):
        g.copy(next(rows), u)  # here


@refused("make it before the loop")
def a_new_array_in_each_pass(g, u, out):
    for t in g.loop(10):
        g.zeros(4)  # here


@refused(r"`(u|out)` is set inside a branch.*g\.swap")
def rebinding_in_a_branch(g, u, out):
    for t in g.loop(10):
        with g.when(t % 2 == 0):  # here
            u, out = out, u


@refused("left early.*until=")
def leaving_by_break(g, u, out):
    for t in g.loop(10):  # here
        u[0] = t
        break


@refused("left early.*until=")
def leaving_by_return(g, u, out):
    for t in g.loop(10):  # here
        return


@refused(r"g\.when")
def a_python_condition(g, u, out):
    for t in g.loop(10):
        if u[0] < 1e-6:  # here
            break


@refused("the loop index .* is used outside")
def the_index_after_its_loop(g, u, out):
    for t in g.loop(10):
        pass
    u[0] = t  # here


@refused("`scale` is set in the body of a loop that may run no pass")
def a_number_set_by_a_loop_that_may_not_run(g, u, out):
    scale = 1.0
    for t in g.loop(g.param("n", 0)):  # here
        scale = 2.0
    u[0] = scale


@refused("the result of until changes")
def a_changing_tolerance(g, u, out):
    counter = itertools.count()
    for t in g.loop(10, until=lambda: u[0] < next(counter)):  # here
        pass


@refused("given no body")
def a_loop_that_is_never_iterated(g, u, out):
    g.loop(10)  # here


@refused(r"sim\.read")
def a_host_read(g, u, out):
    for t in g.loop(10):
        np.asarray(u.copy_to_host())  # here


@pytest.mark.parametrize("name", CASES)
def test_refusal(name):
    program, pattern = CASES[name]
    lines, first = inspect.getsourcelines(program)
    (line,) = (n for n, text in enumerate(lines, first) if text.rstrip().endswith("# here"))
    with pytest.raises(ng.GraphError) as caught:
        with ng.Graph() as g:
            program(g, g.zeros(4, name="u"), g.zeros(4, name="out"))
        g.instantiate("cpu")
    assert re.search(pattern, str(caught.value))
    assert str(caught.value).endswith(f"at {__file__}:{line}")


@pytest.mark.parametrize("kind", ["record", "wait", "allocate", "free"])
def test_nodes_that_cuda_bars_from_a_body(kind):
    g = ng.Graph()
    args = {"allocate": (4, float), "free": (g.allocate(4, float),)}
    args = args.get(kind, (threading.Event(),))
    with pytest.raises(ng.GraphError, match=f"{kind} node cannot be inside"):
        for t in g.loop(3):
            getattr(g, kind)(*args)
    with pytest.raises(ng.GraphError, match=f"{kind} node cannot be inside"), g.when(g.param("on", True)):
        getattr(g, kind)(*args)


@pytest.mark.parametrize(
    ("bounds", "options", "error", "pattern"),
    [
        ((1e3,), {}, TypeError, "stop must be an integer"),
        ((True,), {}, TypeError, "stop must be an integer"),
        ((None,), {}, TypeError, "stop must be a number"),
        ((0, 5, 0), {}, ValueError, "must not be zero"),
        ((2**63,), {}, ValueError, "does not fit"),
        ((5,), {"until": True}, TypeError, "until"),
        ((5,), {"count": np.zeros(2)}, ValueError, "one element"),
    ],
)
def test_bad_arguments(bounds, options, error, pattern):
    g = ng.Graph()
    with pytest.raises(error, match=pattern):
        g.loop(*bounds, **options)
    assert g.nodes == ()


@pytest.mark.parametrize("program", [time_as_an_argument, an_attribute, a_python_condition, a_host_read])
def test_a_refused_loop_leaves_the_graph_as_it_was(program, device):
    with ng.Graph() as g:
        u, out = g.zeros(4), g.zeros(4)
        with pytest.raises(ng.GraphError):
            program(g, u, out)
        assert g.nodes == ()
        u[1] = 7
    assert run(g, device).read(u).tolist() == [0, 7, 0, 0]


def test_a_loop_at_the_top_of_a_script():
    source = "with ng.Graph() as g:\n    time = 0.0\n    for t in g.loop(5):\n        time += 0.5\n"
    with pytest.raises(ng.GraphError, match=r"(?s)`time` changes.*script\.py:3"):
        exec(compile(source, "script.py", "exec"), {"ng": ng})
