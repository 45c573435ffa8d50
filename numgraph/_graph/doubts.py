"""Warnings about Python that a graph may not follow. A program that draws one can still be right."""

from __future__ import annotations

import collections
import gc
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, GeneratorType
from typing import Any

from numgraph._errors import Line, refusal, warn
from numgraph._graph import bytecode, frames
from numgraph._graph.arrays import Array
from numgraph._graph.expr import BOOL, Expr, Param
from numgraph._graph.reachable import Reachable, reads_the_clock, walk_from
from numgraph._graph.rotation import Rotation
from numgraph._python.authors import is_users_frame
from numgraph._python.names import names_in
from numgraph._python.reach import is_a


def _variable(path: str) -> str:
    return re.split(r"[.\[:]", path)[0]


def check_until(until: Callable[[], Any], result: Expr, line: Line) -> None:
    """A condition that Python has decided is the same in every pass."""
    code = getattr(until, "__code__", None)
    if code is not None and not (code.co_names or code.co_freevars or code.co_varnames):
        return
    if reads_the_clock(until):
        message = (
            "until reads the clock, but Python calls it only while the graph is built. To limit the time, "
            "run a shorter loop again and again: each run goes on from the last."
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


def _held_by_callers(frame: FrameType, members: Iterable[Array]) -> Iterator[list[str]]:
    """Yield, for each of the nearest callers, the variables that hold `members` and that it reads later."""
    keys, caller = {member.key for member in members}, frame.f_back
    for _ in range(3):
        if caller is not None and is_users_frame(caller):
            held = {name: frames.array_or_none(value) for name, value in frames.variables_in(caller).items()}
            names = {
                array.key: name for name, array in held.items() if array is not None and array.key in keys
            }
            yield [name for name in names.values() if bytecode.read_later(caller, name, after_call=True)]
            caller = caller.f_back


def check_aliases(
    variables: frames.Variables,
    moving: set[str],
    rotation: Rotation,
    passes: int | None,
    frame: FrameType,
    line: Line,
) -> None:
    """Warn of a second name for an array that trades places, if the loop may end in mid-rotation.

    The graph then moves the contents back to where the loop's own variables point, so that the next run
    goes on from them. Another name would have wanted them left where they were.
    """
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
    if not stale:
        # A caller that reads one array expects the result there. One that reads two picks by the count.
        callers = _held_by_callers(frame, itertools.chain.from_iterable(rotation.cycles))
        stale = next((names for names in callers if len(names) > len(rotation.cycles)), [])
    if stale:
        count = "a number of passes that is not fixed" if passes is None else f"{passes} passes"
        warn(
            f"`{stale[0]}` is another name for an array that the loop swaps. After {count} it may not hold "
            "what it would in plain Python, since the graph leaves the newest contents in the array that "
            "had them at the start. Use the variables that the loop swaps, and do not pick or copy by the "
            "parity of the count.",
            line,
        )


def check_branch(before: Reachable, after: Reachable, frame: FrameType, is_own: Any, line: Line) -> None:
    """Warn of state that an arm has changed out of sight of `frames`. `is_own` tells the arm's own values."""
    for path, shown in after.changes_since(before):
        name, value = _variable(path), after.values.get(path)
        if name in before.body.rebinds:
            was_none = path == name and before.values.get(path, 0) is None
            matters = (
                path == name
                and path in before.values
                and (
                    (was_none and bytecode.read_later(frame, name))
                    or bytecode.read_elsewhere(frame, name, before.body.names)
                )
            )
        else:
            # A kernel or an array that is made on first use is the same whichever way the branch goes.
            fresh = before.values.get(path) is None and path in after.values and not path.endswith("random")
            matters = not fresh or is_a(value, int, float, complex, Expr) or hasattr(value, "is_integer")
        if matters and not is_own(value):
            warn(
                f"`{shown}` changes inside a branch, but Python changes it whether or not the device takes "
                "the branch. If later work depends on it, keep it in a one-element array.",
                line,
            )
            return


def check_flags(params: Iterable[Param], used: Callable[[], set[str]], frame: FrameType) -> None:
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
