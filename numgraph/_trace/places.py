"""The variables, attributes and items that a body can reach, as places that can be read and set."""

from __future__ import annotations

import collections
import ctypes
import inspect
import sys
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from numgraph._python.names import environment, names_in
from numgraph._python.reach import Found, attributes_of, is_a, locals_of
from numgraph._trace.frames import private_at_top_level


def _is_local(frame: FrameType, name: str) -> bool:
    code = frame.f_code
    if code.co_flags & inspect.CO_OPTIMIZED:
        return name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return name in (private_at_top_level(frame) or frame.f_locals)


def _set_variable(frame: FrameType, name: str, value: Any) -> None:
    if not _is_local(frame, name):
        frame.f_globals[name] = value
        return
    frame.f_locals[name] = value
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # That dict is only a copy, which would also keep the frame's arrays alive.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        locals_of(frame)


class Unsettable(Exception):
    pass


class Place:
    """`roots` gives the frame and the name of each variable at which the walk began."""

    def __init__(self, found: Found, roots: dict[str, tuple[FrameType, str]]) -> None:
        self.found, self._roots = found, roots
        self._variable = roots.get(found.path) if found.parent is None else None

    @property
    def name(self) -> Any:
        """The last part of the way to it."""
        return self.found.key if self._variable is None else self._variable[1]

    @property
    def holder(self) -> Found | None:
        """The object that changes when it is set, unless it is a variable."""
        found = self.found.parent
        while found is not None and is_a(found.value, tuple):
            found = found.parent
        return None if found is None or is_a(found.value, FunctionType) else found

    def _owner(self) -> Any:
        # A tuple is replaced whenever one of its items is.
        parent = self.found.parent
        return Place(parent, self._roots).get() if parent and is_a(parent.value, tuple) else self.found.owner

    def _cell(self) -> Any:
        owner, found = self.found.owner, self.found
        names = owner.__code__.co_freevars
        return owner.__closure__[names.index(found.key)] if found.key in names else None

    def _is_variable_of_a_function(self) -> bool:
        return is_a(self.found.owner, FunctionType) and self.found.path.endswith(f":{self.found.key}")

    def get(self, anew: bool = False) -> Any:
        """Return what it holds now, or `None` if it is gone. With `anew`, start from the variable."""
        if self._variable is not None:
            frame, name = self._variable
            return (locals_of(frame) if _is_local(frame, name) else frame.f_globals).get(name)
        owner, key, parent = self._owner(), self.found.key, self.found.parent
        if anew and parent is not None and type(new := Place(parent, self._roots).get(anew)) is type(owner):
            owner = new
        if key is None:
            return self.found.value
        if self._is_variable_of_a_function():
            return environment(owner).get(key)
        if self.found.path.endswith(f".{key}"):
            return (vars(owner) if is_a(owner, type) else attributes_of(owner)).get(key)
        if is_a(owner, dict):
            return dict.get(owner, key)
        return owner[key] if is_a(owner, list, tuple, collections.deque) and key < len(owner) else None

    def is_among(self, others: Iterable[Place]) -> bool:
        """Whether another path leads to this very place. Only setting it can tell."""
        held, mark = self.get(), object()
        try:
            self.set(mark)
        except Unsettable:
            return False
        try:
            return any(other.get() is mark for other in others)
        finally:
            self.set(held)

    def set(self, value: Any) -> None:
        """It runs no code of the user's. Raise `Unsettable` if there is no way."""
        if self._variable is not None:
            _set_variable(*self._variable, value)
            return
        owner, key, parent = self._owner(), self.found.key, self.found.parent
        if key is None or parent is None:
            raise Unsettable
        if self._is_variable_of_a_function():
            if (cell := self._cell()) is not None:
                cell.cell_contents = value
            elif key in names_in(owner.__code__).globals:
                owner.__globals__[key] = value
        elif self.found.path.endswith(f".{key}"):
            setter: Any = setattr if is_a(owner, type, ModuleType) else object.__setattr__
            try:
                setter(owner, key, value)
            except TypeError:
                vars(owner)[key] = value
        elif is_a(owner, tuple):
            Place(parent, self._roots).set(
                tuple.__new__(type(owner), (*owner[:key], value, *owner[key + 1 :]))
            )
        elif is_a(owner, dict, list, collections.deque):
            owner[key] = value
        if self.get() is not value:
            raise Unsettable
