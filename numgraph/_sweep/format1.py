"""The digests by which a store of format 1 knows its sweep. They must go on coming out the same.

They depend on the version of Python, and miss much that `_python` sees. New stores do not use them.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph import format1, ops
from numgraph._graph.blueprint import walk
from numgraph._kernel.code import Code
from numgraph._python.authors import is_users, package_of
from numgraph._python.fingerprint import reached
from numgraph._sweep.family import Member
from numgraph._sweep.job import Job, Study
from numgraph._sweep.model import Model

MEANINGS = {
    "points": "the points",
    "outputs": "the outputs",
    "graph": "the graph or its kernels",
    "values": "first contents, constants or parameters",
    "post": "the post function",
    "device": "the kind of device",
    "specialize": "specialize=",
}

_DEPTH = 4
#: `reach_identity` looks at so many objects at most, and at tables of so many elements.
_MOST_OBJECTS, _MOST_ELEMENTS = 10**5, 2**24
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _code(code: CodeType) -> Any:
    constants = [_code(c) if isinstance(c, CodeType) else _value(c, _DEPTH) for c in code.co_consts]
    return code.co_code, code.co_names, constants


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c))]


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _used(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    used = [scope[name] for name in _names(function.__code__) if name in scope]
    used += [_contents(cell) for cell in function.__closure__ or ()]
    return [*used, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())]


def _value(value: Any, depth: int) -> Any:
    """Describe a value by its contents. A list or a dict may be a log, so only its type counts."""
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if depth and isinstance(value, tuple | frozenset):
        items = [_value(item, depth - 1) for item in value]
        return items if isinstance(value, tuple) else sorted(map(repr, items))
    if depth and isinstance(value, functools.partial):
        return _value((value.func, value.args, tuple(value.keywords.items())), depth)
    if depth and isinstance(value, MethodType):
        return _value(value.__func__, depth), _attributes(value.__self__, depth - 1)
    if depth and isinstance(value, FunctionType):
        return _code(value.__code__), [_value(item, depth - 1) for item in _used(value)]
    if depth and callable(value) and not hasattr(value, "__name__"):
        return _value(type(value).__call__, depth), _attributes(value, depth - 1)
    return getattr(value, "__name__", type(value).__name__)


def _attributes(owner: Any, depth: int) -> Any:
    return [(name, _value(value, depth)) for name, value in sorted(getattr(owner, "__dict__", {}).items())]


def function_identity(function: Any) -> str:
    return hashlib.sha256(repr(_value(function, _DEPTH)).encode()).hexdigest()


def _inside(value: Any, names: set[str]) -> Iterator[Any]:
    """Yield what `value` holds. Of attributes, only those that the code seen so far `names` count."""
    if isinstance(value, FunctionType):
        if not value.__code__.co_filename.startswith(_LIBRARIES):
            names.update(_names(value.__code__))
            yield repr(_code(value.__code__))
            yield from _used(value)
    elif isinstance(value, dict):
        yield from itertools.chain.from_iterable(value.items())
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(_value(item, _DEPTH)) for item in value)
    elif isinstance(value, slice | range):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif type(value).__module__.partition(".")[0] in ("pandas", "xarray") and hasattr(value, "to_numpy"):
        yield value.to_numpy() if value.size <= _MOST_ELEMENTS else None
    elif not (isinstance(value, ModuleType) and str(vars(value).get("__file__")).startswith(_LIBRARIES)):
        for name in ("__call__", "py_func", *sorted(names)):
            if (found := inspect.getattr_static(value, name, None)) is not None:
                yield found


def _walk(root: Any, names: set[str]) -> tuple[str, list[Any]]:
    digest, waiting, seen = hashlib.sha256(), [root], set()
    for value in waiting:
        plain = isinstance(value, int | float | complex | str | bytes | np.ndarray | np.generic | None)
        digest.update(repr(_value(value, 0) if plain else type(value).__name__).encode())
        if not plain and id(value) not in seen:
            seen.add(id(value))
            waiting += itertools.islice(_inside(value, names), _MOST_OBJECTS - len(waiting))
    return digest.hexdigest()[:32], waiting


def _reach(function: Any) -> tuple[str, list[Any]]:
    names: set[str] = set()
    # Code that is met late may name attributes of an object that was met early.
    _walk(function, names)
    return _walk(function, names)


def reach_identity(function: Any) -> str:
    """Identify also the contents of the lists, dicts, tables and objects that a function refers to."""
    return _reach(function)[0]


class _Member(Member):
    def _code(self, value: Any) -> Any:
        if isinstance(value, Code):
            return format1.code_digest(value)
        if isinstance(value, LaunchConfig):
            return _Text(format1.config_text(value))
        return function_identity(value) if callable(value) else repr(value)


class _Text(str):
    __repr__ = str.__str__


def _missed_in_post(post: Any) -> Iterator[str]:
    seen = {id(value): value for value in _reach(post)[1]}
    tables: tuple[str, ...] = ()
    for found in reached(post):
        value = found.value
        if package_of(value) in ("pandas", "xarray") and id(value) in seen:
            tables += (f"{found.path}.",)
        # An object's attributes show what its constructor did.
        covered = found.path.startswith(tables) or ".__init__" in found.path
        covered |= isinstance(value, type | tuple) or isinstance(found.owner, tuple)
        covered |= isinstance(value, FunctionType) and not is_users(value)
        if id(value) not in seen and not covered and not (found.firm and found.depth == 1):
            yield f"`{found.shown.replace('<0>', 'post')}`, which post uses,"


def _missed_in_graph(model: Model) -> Iterator[str]:
    for op in (item.op for item in walk(*model.body.items)):
        if isinstance(op, ops.Capture):
            yield "what the function given to g.capture calls"
        elif isinstance(op, ops.Launch) and op.code and any(piece.headers for piece in op.code.links):
            yield f"a header that {op.code} includes"


def digests(job: Job, study: Study, device: str) -> tuple[dict[str, str], list[str]]:
    """Return the digest of each part, and in words what they cannot see of this sweep."""
    hashes = {part: hashlib.sha256() for part in MEANINGS}

    def add(part: str, *items: Any) -> None:
        for item in items:
            if isinstance(item, np.ndarray) and not item.dtype.hasobject:
                add(part, item.dtype.str, item.shape)
                hashes[part].update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            else:
                hashes[part].update(repr(item.tolist() if isinstance(item, np.ndarray) else item).encode())

    points, blind = study.points, list(_missed_in_post(job.post)) if job.post else []
    add("points", points.dims, points.shape)
    for name, values in points.labelling(numbered=False).items():
        add("points", name, values)
    for name in points.arrays:
        add("points", name, points.values[name])
    for model in study.models(job):
        member = _Member(model)
        add("graph", member.structure)
        add("values", member.values)
        blind = blind or list(_missed_in_graph(model))
    add("outputs", sorted(job.outputs))
    add("post", job.post and function_identity(job.post))
    add("device", device.partition(":")[0])
    add("specialize", job.specialize)
    return {part: found.hexdigest()[:32] for part, found in hashes.items()}, blind
