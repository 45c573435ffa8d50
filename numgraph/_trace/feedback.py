"""Warns when a callback changes a number or an array that the graph has already taken from Python."""

from __future__ import annotations

import collections
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np

from numgraph._errors import warn
from numgraph._graph import ops
from numgraph._python.authors import is_users
from numgraph._python.reach import Found, is_a
from numgraph._trace import bytecode
from numgraph._trace.draft import Draft, Scope
from numgraph._trace.expressions import Expr
from numgraph._trace.late_binding import roots_of
from numgraph._trace.places import Place
from numgraph._trace.reachable import CallWalk, Reachable
from numgraph._trace.states import state


def note_inputs(body: Scope, now: Reachable) -> None:
    """Remember the numbers that a loop's callbacks can reach, and that the rest of its body reads."""
    calls = {node.line: (node, node.op) for node in body.descendants() if isinstance(node.op, ops.HostCall)}
    if not calls:
        return
    walks = {node: CallWalk(roots_of(op)) for node, op in calls.values()}
    skipped = {function.__code__ for walk in walks.values() for function in walk.functions}
    functions = [
        (found.owner, bytecode.reads_in(found.value.__code__, skipped))
        for found in now.found.values()
        if is_a(found.value, FunctionType) and is_users(found.value)
        if found.key == "__call__" or not found.value.__name__.startswith("__")
    ]
    # Each object has a `self` of its own.
    reads = {pair for _, pairs in functions for pair in pairs if pair[0] != "self"}
    reads |= bytecode.reads_in(now.block.frames[-1], skipped)
    names = collections.defaultdict[int, set[Any]](set)
    for found in now.found.values():
        names[id(found.value)].add(found.key or found.path)

    def is_read(found: Found) -> bool:
        if is_a(found.owner, FunctionType):
            return ("", found.key) in reads and found.key in names[id(found.value)]
        methods = (pairs for cls, pairs in functions if is_a(cls, type) and cls in type(found.owner).__mro__)
        return any(("self", found.key) in pairs for pairs in methods) or any(
            (name, found.key) in reads for name in names[id(found.owner)]
        )

    for node, walk in walks.items():
        held = (found for found in walk.found if is_a(found.value, numbers.Number, np.bool_, Expr))
        if inputs := [found for found in held if isinstance(found.key, str) and is_read(found)]:
            node.draft.inputs.setdefault(node, []).extend(inputs)


@contextmanager
def watching_inputs(draft: Draft) -> Iterator[None]:
    """Around a run: warn if a callback changes what the graph has taken from Python beforehand."""
    places = [(node.line, Place(found, {})) for node, inputs in draft.inputs.items() for found in inputs]
    before = [state(place.get()) for _, place in places]
    yield
    for (line, place), old in zip(places, before):
        if state(place.get()) != old:
            warn(
                f"`{place.found.shown}` has changed during the run, but the graph went on with what it held "
                "before, because a callback cannot hand anything back. Compute it in the loop, with "
                "ng.variable and values, or make several runs and pass it as a parameter.",
                line,
            )
            return
