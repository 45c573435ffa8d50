"""Python's own control flow and state around loops and branches: honoured, or refused at the user's line."""

import argparse
import contextlib
import importlib
import inspect
import itertools
import random
import re
import sysconfig
import types

import numpy as np
import pytest
from numerics import run
from small_kernels import WARP, add, scale
from tqdm import tqdm

import numgraph as ng
from numgraph._python import authors

SCHEDULE = [1.0] * 5 + [2.0] * 5
REFUSED, HONOURED = {}, {}


def refused(pattern):
    """Register a program that is refused with `pattern`, at its line that ends in `# here`."""
    return lambda program: REFUSED.setdefault(program.__name__, (program, pattern))[0]


def gives(value):
    return lambda program: HONOURED.setdefault(program.__name__, (program, value))[0]


@refused(r"left by continue.*g\.otherwise")
def continue_in_a_branch(g, u):
    for t in g.loop(10):
        with g.when(t % 2 == 0):  # here
            continue
        add[1, 4](u, 1.0)


@refused("left by continue, break")
def break_out_of_a_python_loop(g, u):
    for _ in range(10):
        add[1, 4](u, 1.0)
        with g.when(u[0] >= 3):  # here
            break


@refused("left by .*return")
def return_from_a_case(g, u):
    with g.switch(g.param("mode", 0)) as s:  # here
        with s.case(1):
            return
    add[1, 4](u, 1.0)


@refused(r"`total` is a NumPy array.*g\.bind\(total\)")
def clearing_a_numpy_flag(g, u):
    total = np.zeros(4)
    for t in g.loop(10):  # here
        total[0] = 0
        add[1, 4](total, 1.0)


@refused(r"`solver.total` is a NumPy array")
def clearing_a_numpy_attribute(g, u):
    solver = types.SimpleNamespace(total=np.zeros(4))
    for t in g.loop(10):  # here
        solver.total[:] = 0
        add[1, 4](solver.total, 1.0)


@refused("`total` is a NumPy array")
def passing_a_numpy_element_that_the_loop_writes(g, u):
    total = np.zeros(4)
    for t in g.loop(10):  # here
        add[1, 4](total, 1.0)
        add[1, 4](u, total[0])


@gives(30)
def numpy_rows_slices_and_constants(g, u):
    rows, rates = np.zeros((2, 4)), np.array([3.0])
    for t in g.loop(10):
        add[1, 4](rows[0], 1.0)
        add[1, 4](rows[1:][0], 1.0)
        add[1, 4](u, rates[0])


@gives(6)
def jumps_that_skip_nothing(g, u):
    def last_statement():
        with g.when(u[0] > 0):
            return add[1, 4](u, 1.0)

    for t in g.loop(10):
        with g.when(t % 2 == 0):
            for amount in (0.5, 0.5, 9.0):
                if amount > 1:
                    break
                add[1, 4](u, amount)
            continue
    last_statement()


@gives(2)
def branches_on_an_exit_stack(g, u):
    with contextlib.ExitStack() as stack:
        stack.enter_context(g.when(u[0] > 0))
        add[1, 4](u, 5.0)
        stack.close()
        stack.enter_context(g.when(u[0] == 0))
        add[1, 4](u, 1.0)
    add[1, 4](u, 1.0)


@refused(r"inside zip\(\).*table\[t\]")
def a_schedule_through_zip(g, u):
    for t, amount in zip(g.loop(10), SCHEDULE):  # here
        add[1, 4](u, amount)


@refused(r"inside islice\(\)")
def a_slice_of_the_loop(g, u):
    for t in itertools.islice(g.loop(10), 5):  # here
        add[1, 4](u, 1.0)


@refused("used up before its body")
def a_product_of_loops(g, u):
    for t, stage in itertools.product(g.loop(10), range(3)):  # here
        add[1, 4](u, 1.0)


@refused("used up before its body")
def a_list_of_the_loop(g, u):
    for t in list(g.loop(10)):  # here
        add[1, 4](u, 1.0)


@gives(45 + 45 + 10 + 10)
def wrappers_that_keep_no_count(g, u):
    for time in map(abs, g.loop(10)):
        add[1, 4](u, time)
    for t in itertools.chain(g.loop(9), [9]):
        add[1, 4](u, t)
    sizes = types.SimpleNamespace()
    sizes.n = g.param("n", 10)
    bar = tqdm(g.loop(sizes.n), mininterval=0, file=types.SimpleNamespace(write=len, flush=list))
    for t in bar:
        add[1, 4](u, 1.0)
    [add[1, 4](u, 1.0) for t in g.loop(10)]


@refused("draws from `amounts`")
def a_schedule_through_an_iterator(g, u):
    amounts = iter(SCHEDULE)
    for t in g.loop(10):  # here
        add[1, 4](u, next(amounts))


@refused("draws from `rng`")
def a_rare_event(g, u):
    rng = np.random.default_rng(0)
    for t in g.loop(10):  # here
        if rng.random() < 1e-9:
            add[1, 4](u, 1.0)


@refused(r"draws from `np\.random`")
def a_rare_event_from_numpys_own_state(g, u):
    for t in g.loop(10):  # here
        if np.random.rand() < 1e-12:
            add[1, 4](u, 1.0)


@refused("draws from `random`")
def a_rare_event_from_pythons_own_state(g, u):
    for t in g.loop(10):  # here
        if random.random() < 1e-12:
            add[1, 4](u, 1.0)


@gives(3 * 15)
def drawing_outside_the_loop(g, u):
    rng, amounts = np.random.default_rng(0), iter(SCHEDULE)
    for amount in amounts:
        with g.when(u[0] >= 0):
            u[1] = rng.random()
        for t in g.loop(3):
            add[1, 4](u, amount)


@refused(r"g\.when")
def the_index_in_a_set(g, u):
    for t in g.loop(10):
        if t in {3, 5}:  # here
            add[1, 4](u, 1.0)


@refused("an array of the graph's")
def the_index_as_a_key(g, u):
    for t in g.loop(10):
        add[1, 4](u, {3: 1.0}.get(t, 0.0))  # here


@refused("`kernel` is set inside a branch")
def a_kernel_chosen_in_a_branch(g, u):
    kernel = add
    with g.when(u[0] > 3):  # here
        kernel = scale
    kernel[1, 4](u, 2.0)


@refused("`config` is set inside a branch")
def a_launch_configuration_chosen_in_a_branch(g, u):
    config = WARP
    with g.when(u[0] > 3):  # here
        config = ng.LaunchConfig(1, 1)
    g.launch(add, config, u, 2.0)


@refused("`kernel` is set in the body of a loop that may run no pass")
def a_kernel_chosen_in_a_loop_that_may_not_run(g, u):
    kernel = add
    for t in g.loop(g.param("n", 0)):  # here
        kernel = scale
    kernel[1, 4](u, 2.0)


@refused("`previous` is set in the body of a loop that may run no pass")
def a_lagging_array_of_a_loop_that_may_not_run(g, u):
    previous, out = u, g.zeros(4)
    for t in g.loop(g.param("n", 0)):  # here
        previous = u
        u, out = out, u
    add[1, 4](previous, 1.0)


@refused("`dt` is set inside a branch")
def a_python_loops_variable_set_in_a_branch(g, u):
    for dt in (0.1, 0.2):
        for _ in range(3):
            add[1, 4](u, dt)
            with g.when(u[0] > 3):  # here
                dt = dt / 2


@gives(5)
def names_that_each_arm_uses_for_itself(g, u):
    with g.when(u[0] > 3):
        kernel = scale
        for amount in (7.0, 8.0):
            kernel[1, 4](u, amount)
    with g.otherwise():
        kernel = add
        for amount in (2.0, 3.0):
            kernel[1, 4](u, amount)


@refused("`amount` is set inside a branch")
def a_branch_in_a_context_manager(g, u):
    @contextlib.contextmanager
    def if_large():
        with g.when(u[0] > 3):  # here
            yield

    amount = 1.0
    with if_large():
        amount = 2.0
    add[1, 4](u, amount)


@refused(r"`steps\.n` changes")
def a_generators_counter_that_shares_a_name(g, u):
    def steps():
        n = 0
        for t in g.loop(10):  # here
            n = n + 1
            yield n % 5 == 0

    n = 1.0
    for due in steps():
        if due:
            add[1, 4](u, n)


class Clock:
    ticks = 0

    def tick(self):
        self.ticks += 1


@refused(r"`Clock\.ticks` changes")
def an_attribute_of_a_class(g, u):
    for t in g.loop(10):  # here
        Clock.ticks += 1


@refused(r"`settings\.clock\[0\]` changes")
def an_attribute_of_a_module(g, u):
    settings = types.ModuleType("settings")
    settings.clock = [0]
    for t in g.loop(10):  # here
        settings.clock[0] += 1


@refused(r"`options\.ticks` changes")
def an_attribute_of_parsed_options(g, u):
    options = argparse.Namespace(ticks=0)
    for t in g.loop(10):  # here
        Clock.tick(options)


@refused(r"`parser\.ticks` changes")
def an_attribute_of_a_librarys_object(g, u):
    parser = argparse.ArgumentParser()
    parser.ticks = 0
    for t in g.loop(10):  # here
        parser.ticks += 1


@refused(r"`tick\.ticks` changes")
def the_object_behind_a_method(g, u):
    tick = Clock().tick
    for t in g.loop(10):  # here
        tick()


@refused("an array of the embedded graph, which shares its memory")
def a_child_whose_array_does_not_rotate(g, u):
    out, child = g.zeros(4), ng.Graph()
    child.launch(add, WARP, u, 1.0)
    for t in g.loop(4):  # here
        g.embed(child)
        u, out = out, u


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    program, pattern = REFUSED[name]
    lines, first = inspect.getsourcelines(program)
    (line,) = (n for n, text in enumerate(lines, first) if text.rstrip().endswith("# here"))
    with pytest.raises(ng.GraphError) as caught, ng.Graph() as g:
        program(g, g.zeros(4))
    assert re.search(pattern, str(caught.value))
    assert str(caught.value).endswith(f"at {__file__}:{line}")


@pytest.mark.parametrize("name", HONOURED)
def test_honoured(device, name):
    program, expected = HONOURED[name]
    with ng.Graph() as g:
        program(g, g.zeros(4, name="u"))
    assert run(g, device).read("u")[0] == expected


def test_a_solver_from_an_installed_package_is_watched(tmp_path, monkeypatch):
    (tmp_path / "installed_solver.py").write_text("from numba import cuda\n" + inspect.getsource(Clock))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(authors, "INSTALLED", (sysconfig.get_path("purelib"), str(tmp_path)))
    solver = importlib.import_module("installed_solver").Clock()
    with pytest.raises(ng.GraphError, match=r"`solver\.ticks` changes"):
        for t in ng.Graph().loop(10):
            solver.tick()


def test_an_array_is_not_compared_with_a_number():
    g = ng.Graph()
    flag = g.array([1])
    for compare in (lambda: flag == 1, lambda: flag != 0, lambda: g.param("mode", 1) == flag):
        with pytest.raises(TypeError, match=r"compare an element: array\[0\]"):
            compare()
    assert flag in [g.zeros(1), None, flag]
