"""Snapshots of the user's Python variables, to see what a loop's or a branch's body changes."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import inspect
import numbers
import sys
import sysconfig
from types import CodeType, FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from numgraph._graph.arrays import Array
from numgraph._graph.expr import Expr
from numgraph._graph.foreign import as_array, checksum

_DEPTH = 3
_CONTAINERS = (dict, list, tuple, collections.deque)
_MOST_ITEMS = 1000
_MOST_BYTES = 2**22
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Held(NamedTuple):
    """What one variable, attribute or item held."""

    value: Any
    #: Equal if the number, or the contents of a NumPy array, are unchanged.
    contents: Any
    array: Array | None = None


Snapshot = dict[str, Held]


def frames_from(frame: FrameType) -> list[FrameType]:
    """Return `frame`, and, if it is a generator's, the frames that drive it."""
    frames = [frame]
    while frames[-1].f_code.co_flags & inspect.CO_GENERATOR and frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    return frames


@functools.lru_cache(maxsize=256)
def loop_variables(code: CodeType) -> frozenset[str]:
    """Return the names that are targets of `for` statements."""
    names, after_for = set(), False
    for instruction in dis.get_instructions(code):
        if after_for and instruction.opname.startswith("STORE_"):
            target = instruction.argval
            names.add(target[0] if isinstance(target, tuple) else target)
        elif not instruction.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            after_for = instruction.opname == "FOR_ITER"
    return frozenset(names)


def left_on_purpose(frame: FrameType) -> bool:
    """Whether `frame` is dropping a loop's iterator by `break` or `return`, and not by an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def snapshot(frames: list[FrameType]) -> Snapshot:
    found: Snapshot = {}
    for frame in frames:
        variables = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        top_level = frame.f_locals is frame.f_globals
        # A notebook keeps its history in names that begin with an underscore.
        variables |= {
            name: value
            for name, value in frame.f_locals.items()
            if not (top_level and (name.startswith("_") or name in ("In", "Out"))) and name.isidentifier()
        }
        for name, value in variables.items():
            _visit(found, name, value, _DEPTH, solver=name == "self")
    return found


@functools.lru_cache(maxsize=1024)
def _is_users(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in ("numgraph", "numba", "builtins"):
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return cls is SimpleNamespace or not (
        file.startswith(_INSTALLED) or cls.__module__ in sys.stdlib_module_names
    )


def _visit(found: Snapshot, path: str, value: Any, depth: int, solver: bool = False) -> None:
    if isinstance(value, Expr):
        found[path] = Held(value, value.key)
    elif isinstance(value, numbers.Number | np.number | np.bool_ | np.datetime64 | enum.Enum | str | bytes):
        found[path] = Held(value, repr(value))
    elif isinstance(value, ModuleType | type) or inspect.isroutine(value):
        pass
    elif (array := _array_or_none(value)) is not None:
        small = array.storage.kind == "host" and array.nbytes <= _MOST_BYTES
        found[path] = Held(value, checksum(array.storage.owner) if small else None, array)
    elif isinstance(value, set) or (isinstance(value, _CONTAINERS) and len(value) > _MOST_ITEMS):
        found[path] = Held(f"{len(value)} items", len(value))
    elif depth:
        for suffix, member in _members(value, solver):
            _visit(found, path + suffix, member, depth - 1)


def _array_or_none(value: Any) -> Array | None:
    # Asking the class keeps an object with __getattr__, such as a lazy proxy, from running code.
    if isinstance(value, Array | np.ndarray) or hasattr(type(value), "__cuda_array_interface__"):
        try:
            return as_array(value)
        except (TypeError, RuntimeError):
            return None
    return None


def _members(value: Any, solver: bool) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"[{n}]", item) for n, item in enumerate(value)]
    cls: Any = type(value)
    if not (solver or _is_users(cls)):
        return []
    slots = [
        name for base in cls.__mro__ for name, slot in vars(base).items() if inspect.ismemberdescriptor(slot)
    ]
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return [(f".{name}", item) for name, item in attributes.items() if not name.startswith("__")]


def changes(before: Snapshot, after: Snapshot) -> list[tuple[str, Held, Held]]:
    """List what both snapshots have, and that differs between them."""
    return [
        (path, before[path], new)
        for path, new in after.items()
        if path in before and (before[path].contents != new.contents or _key(before[path]) != _key(new))
    ]


def _key(held: Held) -> Any:
    return None if held.array is None else held.array.key
