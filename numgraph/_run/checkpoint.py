"""An executable's state in one file: a zip archive of NumPy's `.npy` files, as `numpy.savez` writes.

Format 1 has these members:

- `numgraph.json`: the `format`, the `identity` of the graph, the `paused` loops with their passes, and under
  `arrays` the name of the member for each array, in the order in which the graph first uses them.
- `parameters/<n>.npy`, for the names in `parameters`.
- `arrays/<name>.npy`: the arrays that the graph owns, and those of the caller's that it writes.
- `run/<name>.npy`: the elements and allocations of a paused run.
"""

from __future__ import annotations

import glob
import json
import os
import re
import threading
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import psutil

from numgraph._errors import Error, warn
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, StorageKind, covering, overlap
from numgraph._graph.blueprint import Blueprint, map_operands, walk
from numgraph._graph.identity import Identity, add_graph, in_words
from numgraph._graph.rotation import contains
from numgraph._graph.spans import SpanIndex
from numgraph._plan.holds import without_copies
from numgraph._python.fingerprint import array_digest
from numgraph._python.source import digest
from numgraph._run.mirrors import Mirrors
from numgraph._run.state import State
from numgraph._trace.foreign import require_array
from numgraph._version import __version__

FORMAT, _HEADER = 1, "numgraph.json"
#: The file replaces these, or they have no effect on the state.
_FREE = ("contents", "parameter", "callback")


class _Inventory(NamedTuple):
    #: By the name of the member.
    saved: dict[str, ArrayRef]
    #: What the graph only reads and the file does not hold: its constants, and arrays of the caller's.
    constants: list[ArrayRef]
    inputs: list[ArrayRef]


def _uses(blueprint: Blueprint) -> Iterator[tuple[ArrayRef, bool]]:
    items = list(walk(*without_copies(blueprint.body, may_pause=True).items))
    # There is no telling which of its arrays a library writes, or which are its temporaries.
    opaque = any(isinstance(item.op, ops.Library) for item in items)
    for item in items:
        for array, written in item.op.arrays():
            whole = (
                require_array(array.storage.owner, "an array") if isinstance(item.op, ops.Library) else array
            )
            yield whole, written or (opaque and array.storage.writable)
    yield from ((array, False) for _, array in sorted(blueprint.named.items()))


def _outermost(arrays: dict[Any, ArrayRef]) -> list[ArrayRef]:
    """Leave out the views that lie within another."""
    index, kept = SpanIndex[ArrayRef](), set()
    for key, array in sorted(arrays.items(), key=lambda pair: -pair[1].nbytes):
        if not any(contains(other, array) for other in index.near(array)):
            index.add(array, array)
            kept.add(key)
    return [array for key, array in arrays.items() if key in kept]


def _inventory(blueprint: Blueprint) -> _Inventory:
    owned, bound = dict[Any, ArrayRef](), {True: dict[Any, ArrayRef](), False: dict[Any, ArrayRef]()}
    for array, written in _uses(blueprint):
        if array.storage.kind == StorageKind.OWNED:
            owned[array.storage] = array.storage.whole
        elif array.storage.foreign and array.size:
            bound[written][covering(array).key] = covering(array)
    # The rest of an array that is partly written, such as its boundary, is state too.
    index = SpanIndex[ArrayRef]()
    for array in bound[True].values():
        index.add(array, array)
    for key, array in list(bound[False].items()):
        if array.storage.writable and any(overlap(array, other) for other in index.near(array)):
            bound[True][key] = bound[False].pop(key)
    names = {array.key: name for name, array in sorted(blueprint.named.items())}
    saved: dict[str, ArrayRef] = {}
    for n, array in enumerate([*(a for a in owned.values() if a.storage.writable), *_outermost(bound[True])]):
        name = names.get(array.key, "")
        saved[f"arrays/{name if re.fullmatch(r'[A-Za-z_][A-Za-z0-9_]*', name) else n}"] = array
    inputs = [a for a in _outermost(bound[False]) if not any(overlap(a, other) for other in saved.values())]
    return _Inventory(saved, [array for array in owned.values() if not array.storage.writable], inputs)


def _identity(blueprint: Blueprint, constants: list[ArrayRef]) -> Identity:
    """Where the caller's arrays lie differs from process to process, so stand-ins are described."""
    rename, identity = Mirrors(blueprint.arrays(), described=True).rename, Identity()
    body = map_operands(blueprint.body, rename)
    named = {name: rename(array) for name, array in blueprint.named.items()}
    add_graph(identity, body, {}, named, blueprint.params)
    identity.add("constants", [array_digest(array.storage.initial) for array in constants])
    if disabled := [n for n, item in enumerate(walk(*body.items)) if not item.enabled]:
        identity.add("disabled", disabled)
    identity.parts = {key: part for key, part in identity.parts.items() if not key.startswith(_FREE)}
    return identity


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Lend a file that takes the place of `path` once it is whole on the disk."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.*.partial"):
        if (writer := stale.name.split(".")[-3]).isdecimal() and not psutil.pid_exists(int(writer)):
            stale.unlink(missing_ok=True)
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    # Some file systems cannot flush a folder.
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        os.fsync(folder)


def _stored(dtype: np.dtype) -> np.dtype:
    """The `.npy` format cannot describe fields that overlap or are out of order."""
    try:
        dtype.descr  # noqa: B018
    except ValueError:
        return np.dtype((np.void, dtype.itemsize))
    return dtype


def _checksums(state: State, arrays: list[ArrayRef]) -> list[str]:
    return [digest(array_digest(state.read(array))) for array in arrays]


def save(state: State, path: Path, untuned: Blueprint) -> None:
    """`untuned` is the state's graph with the launches that the user wrote."""
    inventory, params = _inventory(state.blueprint), list(state.blueprint.params)
    kept = state.pauses.kept.items() if state.paused else ()
    arrays = inventory.saved | {f"run/{name}": a for name, a in kept if a.storage in state.machine.owned}
    header = {
        "format": FORMAT,
        "numgraph": __version__,
        "device": state.device.name,
        "identity": _identity(untuned, inventory.constants).to_json(),
        "paused": sorted(state.paused.items()),
        "parameters": params,
        "arrays": list(arrays),
        "inputs": _checksums(state, inventory.inputs),
    }
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, data.view(_stored(data.dtype)), allow_pickle=False)

        archive.writestr(_HEADER, json.dumps(header, indent=1))
        for n, name in enumerate(params):
            add(f"parameters/{n}", state.values[name].reshape(()))
        for name, array in arrays.items():
            add(name, state.read(array))


class Checkpoint(NamedTuple):
    """A file that has been read whole, and fits the executable."""

    paused: dict[int, int]
    values: dict[str, np.ndarray]
    contents: list[tuple[ArrayRef, np.ndarray]]


class _Refused(ValueError):
    pass


def _check_graph(
    state: State, path: Path, header: dict[str, Any], inventory: _Inventory, untuned: Blueprint
) -> None:
    if header["format"] != FORMAT:
        raise _Refused(f"the checkpoint {path} has format {header['format']!r}; upgrade numgraph to read it")
    saved = Identity.from_json(header["identity"])
    differing, unknown, _ = _identity(untuned, inventory.constants).compare(saved)
    what = (
        in_words(differing) if set(header["parameters"]) == set(state.blueprint.params) else "the parameters"
    )
    if what:
        raise _Refused(f"the checkpoint {path} is of another graph, which differs in: {what}")
    if unknown:
        warn(
            f"the checkpoint {path} is from another Python, so this could not be compared: "
            f"{in_words(unknown)}"
        )
    for array, before, now in zip(inventory.inputs, header["inputs"], _checksums(state, inventory.inputs)):
        if before != now:
            warn(
                f"the graph only reads your {array}, so the checkpoint {path} does not hold it. It had other "
                "contents when that was saved."
            )


def _read(state: State, path: Path, archive: zipfile.ZipFile, untuned: Blueprint) -> Checkpoint:
    def member(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with archive.open(f"{name}.npy") as file:
            data = np.lib.format.read_array(file, allow_pickle=False)
            # The checksum of a member is tested at its end.
            rest = file.read(1)
        if (
            rest
            or data.shape != shape
            or (data.dtype != dtype and not (dtype.names and data.itemsize == dtype.itemsize))
        ):
            raise ValueError(f"{name} is {data.dtype} {data.shape}, and not {dtype} {shape}")
        return data.view(dtype)

    header, inventory = json.loads(archive.read(_HEADER)), _inventory(state.blueprint)
    _check_graph(state, path, header, inventory, untuned)
    names, own = header["arrays"], list(inventory.saved.values())
    paused = {int(number): int(passes) for number, passes in header["paused"]}
    if len(names) < len(own) or not all(
        0 <= n < state.pauses.count and 0 < done < 2**63 for n, done in paused.items()
    ):
        raise ValueError("its header does not fit its graph")
    arrays = own + [state.pauses.kept[name.removeprefix("run/")] for name in names[len(own) :]]
    values = {
        name: member(f"parameters/{n}", (), state.blueprint.params[name].dtype).reshape(1)
        for n, name in enumerate(header["parameters"])
    }
    return Checkpoint(paused, values, [(a, member(name, a.shape, a.dtype)) for name, a in zip(names, arrays)])


def read(state: State, path: Path, untuned: Blueprint) -> Checkpoint:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(state, path, archive, untuned)
        except _Refused as refused:
            raise ValueError(*refused.args) from None
        except (Warning, Error):
            raise
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is no checkpoint of numgraph's: {error}") from error


def restore(state: State, checkpoint: Checkpoint) -> None:
    for array, _ in checkpoint.contents:
        if not array.storage.foreign:
            state.locate(array)
    state.set(checkpoint.values, reseed=False)
    for array, data in checkpoint.contents:
        state.write(array, data)
    state.paused = checkpoint.paused
