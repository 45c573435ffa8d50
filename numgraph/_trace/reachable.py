"""Snapshots of all Python state that the body of a loop or a branch can reach, however it gets there.

`frames` sees the variables around a body, and what it finds is refused. This looks through every function
that the body may call. What it finds may be a harmless count or timer, so by itself it draws a warning.
"""

from __future__ import annotations

import gc
import itertools
import random
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from numgraph._python.authors import is_jitted, is_users, package_of
from numgraph._python.names import Names, merged, names_among, names_in
from numgraph._python.reach import GENERATORS, PLAIN, Found, Walk, attributes_of, is_a
from numgraph._trace import bytecode
from numgraph._trace.expressions import Expr
from numgraph._trace.frames import is_array, variables_in
from numgraph._trace.places import Place
from numgraph._trace.states import MOST_ITEMS, is_iterator, is_long, is_value, state

_ARRAY_LIBRARIES = ("cupy", "cupyx", "torch")
#: The objects of these packages hold the user's data, and no counts or timers of their own.
_DATA_LIBRARIES = ("collections", "queue", "pint", "astropy", "unyt", "scipy", "xarray")


class _Walk(Walk):
    def is_leaf(self, value: Any) -> bool:
        # Compiled code changes no Python state.
        return is_array(value) or is_jitted(value) or (not is_long(value) and super().is_leaf(value))

    def items_of(self, container: Any) -> list[tuple[Any, Any]]:
        """A mesh can be a list of a million tuples. `state` sees if one is replaced, so the ends suffice."""
        if not is_long(container):
            return super().items_of(container)
        if is_a(container, set):
            return []
        pairs = container.items() if is_a(container, dict) else list(enumerate(container))
        ends = [
            *itertools.islice(pairs, MOST_ITEMS // 4),
            *itertools.islice(reversed(pairs), MOST_ITEMS // 4),
        ]
        return [(key, item) for key, item in ends if type(item) not in PLAIN]

    def enter_library_object(self, found: Found) -> None:
        """A library's object may keep counts of its own, as a progress bar does. Only the user's matter."""
        value, package = found.value, package_of(found.value)
        if is_a(value, BuiltinFunctionType) or type(value).__name__ == "method-wrapper":
            if not is_a(value.__self__, ModuleType):
                self.follow(found, ".__self__", value.__self__)
        elif is_iterator(value) and not is_a(value, GeneratorType):
            for n, part in enumerate(gc.get_referents(value)):
                if is_a(part, FunctionType, MethodType, GeneratorType):
                    self.follow(found, f".<part {n}>", part)
        elif package not in ("numba", "numba_cuda_mlir", "numgraph", "cuda", "logging"):
            is_data = package in _DATA_LIBRARIES and "Registry" not in type(value).__name__
            for name, item in attributes_of(value).items():
                kind = item.__func__ if is_a(item, MethodType) else item
                kind = kind if is_a(kind, FunctionType) else type(kind)
                if (is_data and "cache" not in name) or name in self.changed or is_users(kind):
                    self.follow(found, f".{name}", item, key=name)


class CallWalk(_Walk):
    """It leaves out constructors, which name every attribute of objects that have long been made."""

    def is_leaf(self, value: Any) -> bool:
        constructs = is_a(value, FunctionType) and value.__name__ in ("__new__", "__init__", "__post_init__")
        return constructs or super().is_leaf(value)


def _roots(frames: list[FrameType], names: Names) -> dict[str, tuple[FrameType, str, Any]]:
    roots: dict[str, tuple[FrameType, str, Any]] = {}
    for frame in reversed(frames):
        for name, value in variables_in(frame).items():
            if name in names.variables:
                roots[f"{frame.f_code.co_name}.{name}" if name in roots else name] = frame, name, value
    return roots


def walk_from(frames: list[FrameType], names: Names, extra: dict[str, Any] | None = None) -> Walk:
    """Walk from the variables of `frames` that are among `names`."""
    return _Walk({path: root[2] for path, root in _roots(frames, names).items()} | (extra or {}), names)


class Block:
    """The `for` or `with` block that the last of some frames is entering. The others are generators'.

    With `function`, the block is a call of that, as this `arm` of a branch.
    """

    def __init__(
        self, frames: list[FrameType], until: Any = None, function: Any = None, arm: int = 0
    ) -> None:
        own, self.rebinds = bytecode.names_in_body(frames[-1])
        self.names = merged([own, *(names_in(frame.f_code) for frame in frames[:-1])])
        self.frames, self._extra = frames, {} if until is None else {"<until>": until}
        if function is not None:
            self.names, self.rebinds, self._extra = names_among(()), frozenset(), {f"<arm {arm}>": function}

    def walk(self) -> Walk:
        return walk_from(self.frames, self.names, self._extra)


class Sight(NamedTuple):
    """What a loop keeps of its first look, for the times that an outer loop builds it again."""

    #: The ids of all that the body can reach.
    ids: frozenset[int]
    #: Whether it can call a library that works on the GPU by itself.
    has_array_library: bool
    #: If it can: the arrays on the GPU that it can reach, and the other objects of such libraries.
    library_objects: tuple[Any, ...] = ()


class Reachable:
    """The state that a block can reach at one moment."""

    def __init__(self, block: Block) -> None:
        self.block, walk = block, block.walk()
        self.found = {found.path: found for found in walk.found}
        #: Whether there was too much to look at.
        self.cut = walk.cut
        self._states = {
            path: state(found.value, not path.endswith(f".{found.key}") or found.key in walk.named)
            for path, found in self.found.items()
        }
        ids = frozenset(id(found.value) for found in walk.found)
        if "random" in walk.named or not ids.isdisjoint(map(id, (random, np.random, *GENERATORS.values()))):
            self.found |= {name: Found(name, generator) for name, generator in GENERATORS.items()}
            self._states |= {name: state(generator) for name, generator in GENERATORS.items()}
        self.sight = Sight(ids, _has_array_library(walk, block.names))
        if self.sight.has_array_library:
            values = (found.value for found in walk.found)
            objects = (v for v in values if is_array(v) or package_of(type(v)) in _ARRAY_LIBRARIES)
            self.sight = self.sight._replace(library_objects=tuple(objects))

    def expressions(self) -> dict[str, Expr]:
        return {path: found.value for path, found in self.found.items() if is_a(found.value, Expr)}

    def place(self, path: str) -> Place:
        roots = _roots(self.block.frames, self.block.names)
        return Place(self.found[path], {name: root[:2] for name, root in roots.items()})

    def changes_since(self, earlier: Reachable) -> Iterator[tuple[str, str]]:
        """Yield the path and the spelling of all that has changed, come or gone."""
        for path, found in (earlier.found | self.found).items():
            both = path in earlier.found and path in self.found
            if not both or earlier._states[path] != self._states[path]:
                yield path, found.shown

    def traded_since(self, earlier: Reachable) -> dict[int, str]:
        """Return the names of the objects that took another's place, by id. Arrays and numbers may do so."""
        known = {id(found.value) for found in earlier.found.values()}
        return {
            id(found.value): found.shown
            for path, found in reversed(self.found.items())
            if path in earlier.found
            and found.value is not earlier.found[path].value
            and id(found.value) in known
            and not (is_value(found.value) or is_a(found.value, Expr) or is_array(found.value))
        }


def _library_of(value: Any) -> str:
    return str(vars(value).get("__name__")) if is_a(value, ModuleType) else package_of(value)


def _has_array_library(walk: Walk, names: Names) -> bool:
    if sys.modules.keys().isdisjoint(_ARRAY_LIBRARIES):
        return False
    imports = names.imports.union(*(names_in(function.__code__).imports for function in walk.functions))
    modules = {*(_library_of(found.value) for found in walk.found), *imports}
    return any(name.partition(".")[0] in _ARRAY_LIBRARIES for name in modules)
