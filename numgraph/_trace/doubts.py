"""Warnings about Python that a graph may not follow. A program that draws one can still be right."""

from __future__ import annotations

import collections
import datetime
import functools
import gc
import inspect
import itertools
import numbers
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any

from numgraph._errors import Line, refusal, warn
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.expr import BOOL, COMPARISONS, Parameter, Term
from numgraph._graph.rotation import Rotation
from numgraph._python.authors import is_users_frame
from numgraph._python.names import names_in
from numgraph._python.reach import is_a
from numgraph._trace import bytecode, frames
from numgraph._trace.expressions import Expr
from numgraph._trace.reachable import Reachable, walk_from

_CLOCKS = re.compile(r"(time|perf_counter|monotonic|process_time|clock_gettime)(_ns)?|now|utcnow|today")


def _variable(path: str) -> str:
    return re.split(r"[.\[:]", path)[0]


def call_until(until: Callable[[], Any]) -> tuple[Any, bool]:
    """Return what `until` returns, and whether the user's code read the clock for it."""
    calls = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _CLOCKS.fullmatch(function.__name__) and is_users_frame(frame):
            calls.append(function.__self__)

    # A profiler that is running has the one place for this.
    if sys.getprofile() is not None:
        return until(), False
    sys.setprofile(note)
    try:
        result = until()
    finally:
        sys.setprofile(None)
    return result, any(owner is time or owner is datetime.datetime for owner in calls)


def check_until(until: Callable[[], Any], result: Term, clock: bool, line: Line) -> None:
    """A condition that Python has decided is the same in every pass."""
    code = getattr(until, "__code__", None)
    if code is not None and not (code.co_names or code.co_freevars or code.co_varnames):
        return
    if clock:
        message = (
            "until reads the clock, but Python calls it only while the graph is built. To limit the time, "
            "let a threading.Timer call sim.stop."
        )
        if result.op == "const":
            raise refusal(message, line)
        warn(message, line)
    elif result.op == "const":
        warn(
            f"until returned {result}, which Python has decided now for every pass of every run. To test on "
            "the device, compare an element, as in err[0] < tol. For a flag, use a parameter.",
            line,
        )


def check_condition(value: Term, loop: Line | None = None) -> None:
    """In a graph that writes NumPy arrays, refuse a condition that NumPy has already decided."""
    if _decided_by_numpy(value, against_parameters=loop is not None):
        raise refusal(
            "NumPy has computed this condition now, before the nodes that write NumPy arrays have run. "
            "To test an element of one, index it through the graph: g.bind(array)[0]. If the condition "
            "is meant to be fixed, write bool(condition).",
            loop,
        )


def _decided_by_numpy(value: Term, against_parameters: bool) -> bool:
    """Whether a NumPy scalar, such as `array[0] < limit` gives, is the condition or one of its terms."""
    if value.op == "const":
        return not value.weak
    if value.op in ("bitwise_and", "bitwise_or") and value.dtype == BOOL:
        return any(_decided_by_numpy(arg, against_parameters) for arg in value.args)
    # With a NumPy scalar on its left and a parameter on its right, a comparison arrives as a ufunc.
    return (
        against_parameters
        and value.op in COMPARISONS
        and value.on_host
        and value.data is None
        and value.args[0].op == "const"
    )


def stateful_holder(*iterators: Any) -> str | None:
    """Name the `zip`, `islice` or the like that holds an iterator. Python offers no other way to see one."""
    holders = [holder for holder in gc.get_referrers(*iterators) if holder is not iterators]
    groups = [holder for holder in holders if type(holder) is tuple and len(holder) > 1]
    for cls in map(type, holders + (gc.get_referrers(*groups) if groups else [])):
        if cls in (zip, map) or (cls.__module__ == "itertools" and cls is not itertools.chain):
            return cls.__name__
    return None


def check_generators(driver: FrameType, line: Line) -> None:
    """Look for a `zip` or the like around the generators, a progress bar's too, between here and `driver`."""
    between, frame = set(), sys._getframe(1)
    while frame is not driver and frame.f_back is not None:
        between |= {frame} if frame.f_code.co_flags & inspect.CO_GENERATOR else set()
        frame = frame.f_back
    if not between:
        return
    running = [
        g for g in gc.get_objects() if type(g) is GeneratorType and g.gi_running and g.gi_frame in between
    ]
    if running and (wrapper := stateful_holder(*running)):
        warn(
            f"the loop is inside {wrapper}(), which acts only in the few passes that Python runs. Write "
            "`for t in g.loop(start, stop, step):`, and take other values from an array: table[t].",
            line,
        )


def _live_names(
    variables: frames.Variables, frame: FrameType, arrays: Collection[Any], called: bool
) -> Iterator[str]:
    """Yield the paths that hold one of the arrays with these keys, and that code may still use."""
    for path, held in variables.values.items():
        holds = held.array is not None and held.array.key in arrays
        # An object outlives the call, and any of its methods may read the attribute.
        if holds and ("." in path or bytecode.read_later(frame, _variable(path), after_call=called)):
            yield path


def _names_of_spares(variables: frames.Variables, frame: FrameType, spares: Collection[Any]) -> Iterator[str]:
    """Yield the other names, here and in the nearest callers, of the arrays that the first pass writes."""
    yield from (path for path in _live_names(variables, frame, spares, called=False) if "." in path)
    for caller in itertools.takewhile(is_users_frame, itertools.islice(frames.callers_of(frame), 3)):
        yield from _live_names(frames.Variables([caller], ()), caller, spares, called=True)


def check_aliases(
    variables: frames.Variables,
    moving: set[str],
    loop: tuple[Rotation, int | None, Collection[ArrayRef]],
    frame: FrameType,
    line: Line,
) -> None:
    """Warn of a second name for an array that trades places, if the loop may end in mid-rotation.

    The graph then moves the contents back to where the loop's own variables point, so that the next run
    goes on from them. Another name would have wanted them left where they were. `loop` holds the rotation,
    the number of passes if it is fixed, and the arrays that the first pass writes.
    """
    rotation, passes, written = loop
    if passes is not None and passes % rotation.period == 0:
        return
    attributes = names_in(frame.f_code).attributes
    stale = [
        path
        for path, held in variables.values.items()
        if held.array is not None
        and path not in moving
        and rotation.after(passes or 1, held.array) is not held.array
        and attributes.issuperset(re.findall(r"\.(\w+)", path))
        and bytecode.read_later(frame, _variable(path))
    ]
    # If the swapped variables end with the loop, the program finds its result by other names. One that reads
    # only its first array gets the newest contents there. One that keeps the spare may pick by the count.
    if not stale and moving and all(p.isidentifier() and not bytecode.read_later(frame, p) for p in moving):
        members = itertools.chain.from_iterable(rotation.cycles)
        spares = {member.key for member in members if any(overlap(member, array) for array in written)}
        stale = list(_names_of_spares(variables, frame, spares))
    if stale:
        count = "a number of passes that is not fixed" if passes is None else f"{passes} passes"
        warn(
            f"`{stale[0]}` is another name for an array that the loop swaps. After {count} it may not hold "
            "what it would in plain Python, since the graph leaves the newest contents in the array that "
            "had them at the start. Use the variables that the loop swaps, and do not pick or copy by the "
            "parity of the count.",
            line,
        )


def _matters(before: Reachable, after: Reachable, path: str, frame: FrameType) -> bool:
    name, old, new = _variable(path), before.found.get(path), after.found.get(path)
    if name in before.block.rebinds:
        if path != name or old is None:
            return False
        was_none = old.value is None and bytecode.read_later(frame, name)
        return was_none or bytecode.read_elsewhere(frame, name, before.block.names)
    if new is None or (old is not None and old.value is not None):
        return True
    # A kernel, an array or a property that is made on first use is the same whichever way the branch goes.
    made = inspect.getattr_static(type(new.owner), str(new.key), None)
    return is_a(new.value, numbers.Number, Expr) and not is_a(made, functools.cached_property)


def check_branch(before: Reachable, after: Reachable, frame: FrameType, is_own: Any, line: Line) -> None:
    """Warn of state that an arm has changed out of sight of `frames`. `is_own` tells the arm's own values."""
    for path, shown in after.changes_since(before):
        if _matters(before, after, path, frame) and not (
            path in after.found and is_own(after.found[path].value)
        ):
            warn(
                f"`{shown}` changes inside a branch, but Python changes it whether or not the device takes "
                "the branch. If later work depends on it, start it as ng.variable(...).",
                line,
            )
            return


def check_flags(params: Iterable[Parameter], used: Callable[[], set[str]], frame: FrameType) -> None:
    """Warn of `flag is True`, which Python answers without asking the parameter."""
    flags = {param.name for param in params if param.dtype == BOOL}
    if not flags:
        return
    walk = walk_from([frame], names_in(frame.f_code))
    names = flags | {
        found.key or found.path
        for found in walk.found
        if is_a(found.value, Expr) and found.value.dtype == BOOL
    }
    codes = [frame.f_code, *(function.__code__ for function in walk.functions)]
    tests = collections.ChainMap(*map(bytecode.identity_tests, codes))
    # A flag that no node uses has probably reached the test as an argument of another name.
    found = [name for name in tests if name in names] or (list(tests) if tests and flags - used() else [])
    if found:
        warn(
            f"`{found[0]} is True` and `is False` never hold for a parameter, whatever value it is given. "
            f"Write `with g.when({found[0]}):`.",
            tests[found[0]],
        )
