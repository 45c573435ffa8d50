"""What decides a Python function's results, in terms that hold for another process and another Python."""

from __future__ import annotations

import copyreg
import enum
import functools
import gc
import hashlib
import importlib
import importlib.util
import io
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from numgraph._python.authors import (
    declared_results,
    declared_signatures,
    is_installed,
    is_jitted,
    is_users,
    package_of,
)
from numgraph._python.reach import GENERATORS, PLAIN, Found, Walk, attributes_of, is_a, is_flat
from numgraph._python.source import bytecode_digest, digest, source_digest

PYTHON = "{}.{}".format(*sys.version_info)
#: A larger file is known by its size and its date.
_MOST_FILE_BYTES = 2**26
#: Each name in the code is looked for in so many of the folders that the code names.
_MOST_FOLDERS = 16
_USUAL = ("int64", "float64", "complex128")
_WITHOUT_CONTENTS = (type(threading.Lock()), type(threading.RLock()), threading.Event, threading.local)


class Fingerprint(NamedTuple):
    """It is saved in stores and tunings, so the way in which each field is computed must not change."""

    #: Of the numbers, strings, tuples and arrays that the code uses.
    values: str
    #: Of the code. `source` is empty if some has none, and `python` is empty if some is not Python.
    source: str = "none"
    bytecode: str = ""
    python: str = PYTHON
    #: Of lists, dicts, objects, counters and files. These may be logs as well as settings.
    state: str = ""
    #: What the code uses and nothing above covers.
    unseen: tuple[str, ...] = ()

    def same_code(self, other: Fingerprint) -> bool | None:
        """Return `None` if there is no telling."""
        comparable = self.python and self.python == other.python
        if (self.source and self.source == other.source) or (comparable and self.bytecode == other.bytecode):
            return True
        return False if comparable or (self.source and other.source) else None

    def then(self, other: Fingerprint) -> Fingerprint:
        """Return the fingerprint of this, followed by `other`."""
        return Fingerprint(
            digest(self.values, other.values),
            self.source and other.source and _joined(self.source, other.source),
            _joined(self.bytecode, other.bytecode),
            self.python and other.python,
            _joined(self.state, other.state),
            tuple(dict.fromkeys(self.unseen + other.unseen)),
        )


def _joined(first: str, second: str) -> str:
    return first if first == second and first in ("", "none") else digest(first, second)


def dtype_description(dtype: np.dtype) -> Any:
    """Unlike `dtype.descr`, this takes fields in any order."""
    if dtype.fields is None:
        return dtype.base.str, dtype.shape
    fields = [(name, dtype_description(field[0]), field[1]) for name, field in dtype.fields.items()]
    return fields, dtype.itemsize


def array_digest(array: Any) -> Any:
    if array.dtype.names:
        # The bytes between the fields are arbitrary.
        return dtype_description(array.dtype), [array_digest(array[name]) for name in array.dtype.names]
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype.str, array.shape, hashlib.sha256(contents.data).hexdigest()


def _file_digest(name: str | PurePath) -> Any:
    """Describe the file that a string or a path names, if there is one."""
    with suppress(OSError, ValueError):
        if os.path.isfile(name):
            if (status := os.stat(name)).st_size > _MOST_FILE_BYTES:
                return status.st_size, status.st_mtime_ns
            with open(name, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _is_compilers(value: Any) -> bool:
    """Whether it is one of Numba's types, intrinsics or declarations."""
    return package_of(type(value)) in ("numba", "numba_cuda_mlir", "llvmlite") and not hasattr(
        type(value), "__cuda_array_interface__"
    )


def _public_name(value: Any) -> str:
    """Name a library's function by the outermost module that offers it, which seldom changes."""
    parts = str(getattr(value, "__module__", None)).split(".")
    modules = (".".join(parts[: n + 1]) for n in range(len(parts)))
    offering = (
        m for m in modules if getattr(sys.modules.get(m), "__dict__", {}).get(value.__name__) is value
    )
    return f"{next(offering, parts[0]).lstrip('_')}.{value.__name__}"


def plain_text(value: Any) -> str:
    """Spell a number or a string as Python does, whatever a subclass would print."""
    base: Any = next(cls for cls in type(value).__mro__ if cls in PLAIN)
    return str(base.__repr__(value))


def _item_description(item: Any) -> str:
    if not is_a(item, np.generic):
        return repr(item)
    # The types that Python's own numbers have need no mention.
    return repr(item.item()) + ("" if item.dtype.name in _USUAL else item.dtype.name)


def _description(value: Any) -> Any:
    """Describe a value, apart from what the walk finds inside it."""
    if type(value) in PLAIN:
        return repr(value)
    if is_a(value, PurePath):
        # How its folder is spelled depends on where the program was started.
        return value.name if value.suffix else "a path"
    if is_flat(value):
        items = list(map(_item_description, value))
        return digest(sorted(items) if is_a(value, set, frozenset) else items)
    if is_a(value, np.ndarray, np.generic) and not value.dtype.hasobject:
        return array_digest(value)
    if is_a(value, np.dtype):
        return dtype_description(value)
    if is_a(value, FunctionType, type):
        fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ())
        return ("own", *fields) if is_users(value) else _public_name(value)
    if is_a(value, ModuleType):
        return "own" if is_users(value) else value.__name__
    if is_a(value, BuiltinFunctionType, np.ufunc):
        in_module = is_a(getattr(value, "__self__", None), ModuleType)
        return _public_name(value) if in_module else value.__name__
    if is_a(value, enum.Enum):
        return value._name_
    if is_a(value, int, float, complex, str, bytes) and is_users(type(value)):
        return "own", plain_text(value)
    if is_jitted(value):
        options, declared = value.targetoptions, (*declared_signatures(value), *declared_results(value))
        # With debug=True, a division by zero raises.
        return (
            bool(options.get("fastmath")),
            list(map(str, declared)),
            *["debug"] * bool(options.get("debug")),
        )
    if _is_compilers(value):
        known = attributes_of(value)
        return [str(known[name]) for name in ("name", "_name", "sig", "width", "constant") if name in known]
    return "own" if is_users(type(value)) else type(value).__name__


def _is_hidden_argument(value: Any) -> bool:
    """Whether it is a device array or a parameter. A graph knows those of its kernels as arguments."""
    return hasattr(type(value), "__cuda_array_interface__") or package_of(type(value)) == "numgraph"


class _Walk(Walk):
    def __init__(self, roots: dict[str, Any], in_kernel: bool) -> None:
        self.unseen: list[str] = []
        self._in_kernel = in_kernel
        super().__init__(roots)

    def is_leaf(self, value: Any) -> bool:
        if is_a(value, np.ndarray) and (value.dtype.hasobject or is_a(value, np.ma.MaskedArray)):
            return False
        hidden = self._in_kernel and _is_hidden_argument(value)
        return hidden or super().is_leaf(value) or is_a(value, np.dtype, PurePath)

    def module(self, name: str) -> ModuleType | None:
        # The function has not run yet, and the result must be the same once it has.
        with suppress(Exception):
            spec = None if name in sys.modules else importlib.util.find_spec(name.partition(".")[0])
            if spec is not None and spec.has_location and not is_installed(str(spec.origin)):
                importlib.import_module(name)
        return super().module(name)

    def offer(self, parent: Found, attributes: dict[str, Any], firm: bool) -> None:
        # What a `cached_property` has stored follows from the rest.
        for base in type(parent.value).__mro__:
            for name, member in vars(base).items() if attributes else ():
                if is_a(member, functools.cached_property):
                    attributes.pop(name, None)
        super().offer(parent, attributes, firm)

    def enter_library_object(self, found: Found) -> None:
        value = found.value
        # NumPy's own generator is seeded anew in each process, and every distribution of SciPy's holds it.
        if _is_compilers(value) or is_a(value, *_WITHOUT_CONTENTS) or value is GENERATORS["np.random"]:
            return
        try:
            parts = _contents(value)
        except Exception:
            self.unseen.append(f"`{found.shown}`, a {type(value).__name__}")
            return
        for n, part in enumerate(parts):
            self.follow(found, f".<part {n}>", part, firm=False)


def _contents(value: Any) -> Iterable[Any]:
    """Return what an object of a library's class consists of. Raise if it does not tell."""
    if is_a(value, BuiltinFunctionType):
        return () if is_a(value.__self__, ModuleType, type) else (value.__self__,)
    if is_a(value, np.ufunc):
        # This is the only way to the function that `np.frompyfunc` was given.
        return [held for held in gc.get_referents(value) if is_a(held, FunctionType, MethodType)]
    if is_a(value, np.ma.MaskedArray):
        return (np.ma.getmaskarray(value),)
    if is_a(value, np.ndarray):
        return value.shape, value.ravel().tolist()
    if is_a(value, io.IOBase) and not is_a(value, io.BytesIO, io.StringIO):
        return (value.name,) if value.readable() else ()
    if is_a(value, GeneratorType):
        raise TypeError(value)
    # Tables keep caches of their own, which come and go.
    if package_of(value) == "pandas" and hasattr(value, "to_numpy"):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return [part.to_numpy() for part in (*columns, *getattr(value, "axes", ()))]
    if package_of(value) == "xarray" and hasattr(value, "to_dict"):
        return (value.to_dict(data="array"),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return (reduced,)
    return *reduced[1:3], *(list(items or ()) for items in reduced[3:5])


class Snapshot:
    """The code and the values that some functions use at one moment.

    Reading source files takes longer than the rest, so it waits until the fingerprint is asked for.
    """

    def __init__(
        self, *functions: Any, in_kernel: bool = False, key_of: Callable[[Any], Hashable] = id
    ) -> None:
        """Numba compiles all that a kernel uses into it, so there every value is firm.

        `key_of` is equal for the values that reach a kernel through one hidden argument.
        """
        walk = _Walk({f"<{n}>": function for n, function in enumerate(functions)}, in_kernel)
        users = set(map(id, walk.functions))
        self._values: dict[bool, list[Any]] = {True: [], False: []}
        self._codes: dict[bool, list[CodeType]] = {True: [], False: []}
        holders: dict[Hashable, str] = {}
        for found in sorted(walk.found, key=lambda found: found.path):
            firm, first = found.firm or in_kernel, walk.repeats.get(found.path)
            if in_kernel and _is_hidden_argument(found.value):
                # A launch lists each argument once, which does not say which variables share it.
                first = holders.get(key := key_of(found.value))
                holders.setdefault(key, found.path)
            self._values[firm].append((found.path, first or _description(found.value)))
            if id(found.value) in users and not first:
                self._codes[firm].append(found.value.__code__)
        self._unseen = (*walk.unseen, *["more objects than numgraph looks at"] * walk.cut)
        if not in_kernel:
            self._values[False] += _surroundings(walk)
            # The sorting above has lost the order of each dict's keys.
            self._values[False] += [found.path for found in walk.found if is_a(found.owner, dict)]

    @property
    def key(self) -> Any:
        """Equal, within one process, for as long as nothing has changed."""
        return self._values, self._codes

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        sources = list(map(source_digest, self._codes[True]))
        loose = [source_digest(code) or bytecode_digest(code) for code in self._codes[False]]
        return Fingerprint(
            digest(self._values[True]),
            digest(sources) if all(sources) else "",
            digest(list(map(bytecode_digest, self._codes[True]))),
            state=digest(self._values[False], loose),
            unseen=self._unseen,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint}


def _surroundings(walk: Walk) -> list[Any]:
    """Describe the files and the environment variables that the code names."""
    paths = [found for found in walk.found if is_a(found.value, PurePath)]
    described = [(found.path, _file_digest(found.value) or os.path.realpath(found.value)) for found in paths]
    names = sorted(walk.strings | {found.value for found in walk.found if type(found.value) is str})
    folders = [name for name in (*(found.value for found in paths), *names) if os.path.isdir(name)]
    for folder in ("", *folders[:_MOST_FOLDERS]):
        inside = [name.lstrip("/") for name in names] if folder else names
        described += [(name, held) for name in inside if (held := _file_digest(os.path.join(folder, name)))]
    if walk.named & {"environ", "getenv"} or any(found.key == "getenv" for found in walk.found):
        described += [(name, os.environ[name]) for name in names if name in os.environ]
    return described


def fingerprint(function: Any) -> Fingerprint:
    return Snapshot(function).fingerprint


def reached(function: Any) -> list[Found]:
    """List what the fingerprint of `function` covers."""
    return _Walk({"<0>": function}, in_kernel=False).found
