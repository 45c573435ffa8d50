"""Finds the builder that a statement is meant for, where the statement names no graph."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from numgraph._errors import Line
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.expr import Term


class Target(Protocol):
    """What arrays, and Numba's calls on them, ask of a builder."""

    def read(self, view: ArrayRef) -> Term: ...
    def assign(self, dst: ArrayRef, value: Any) -> None: ...
    def copy_to_device(self, dst: ArrayRef, src: Any, now: Callable[[], Any] | None = None) -> None: ...
    def uses(self, array: ArrayRef, written_only: bool = False) -> bool: ...


class _Recording(threading.local):
    def __init__(self) -> None:
        #: One for each `with g:` that is open, the innermost last.
        self.builders: list[Target] = []
        #: How many loops and branches are open.
        self.bodies = 0
        #: The body in which other libraries' work is being intercepted, and the last in which it was.
        self.intercepting: Line | None = None
        self.intercepted: Line | None = None


recording = _Recording()
#: Every live builder by its serial, which is all that an array knows of its graph.
builders: weakref.WeakValueDictionary[int | None, Target] = weakref.WeakValueDictionary()
