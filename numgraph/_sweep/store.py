"""A Zarr store that a sweep fills chunk by chunk, and from which it resumes.

Zarr replaces each file atomically, and a chunk's `status` is written after its variables and after the record
of its arithmetic. So at whatever moment the process dies, a point that is not pending has all of these.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph import _checks as check
from numgraph._errors import warn
from numgraph._sweep import arithmetic, damage
from numgraph._sweep.arithmetic import ARITHMETIC
from numgraph._sweep.chunks import Chunks
from numgraph._sweep.extras import require
from numgraph._sweep.identity import ATTRIBUTE, FORMAT, SweepIdentity, Unverified
from numgraph._sweep.job import MOST_POINTS_AT_ONCE, Study
from numgraph._sweep.outcome import STATUS_ATTRS, Outcome, Status, any_result, blank
from numgraph._sweep.result import Rows, Schema, dims_of, other_names, point_bytes, schema_of

if TYPE_CHECKING:
    import xarray

#: A chunk that is not yet whole is written again and again, so even small results are cut into this many.
_LEAST_CHUNKS, _MOST_CHUNK_BYTES = 32, 2**23
#: The least seconds between those writes, and the share of the time that they may take.
_FLUSH_SECONDS, _FLUSH_SHARE = 1.0, 0.1
_BOOL, _BYTE = np.dtype(bool), np.dtype(np.int8)


def store_path(given: Any) -> Path:
    path = check.path(given, "store")
    if "://" in check.text(os.fspath(given), "store"):
        raise ValueError(f"store must be a path in the file system, not the URL {given!r}")
    require("zarr", "store", "store")
    return path.resolve()


def _check_name(name: str) -> None:
    if "/" in name or "\\" in name or name.startswith((".", "__")) or name == "zarr.json":
        raise ValueError(f"a store cannot hold an axis or a result named {name!r}; rename it")


def _check_schema(schema: Schema) -> None:
    for name, (_, dtype) in schema.items():
        _check_name(name)
        if dtype.kind not in "biufcmM":
            raise TypeError(f"a store holds numbers, but {name!r} is {dtype}; take it apart with post=")


def _add_coordinate(group: Any, name: str, dim: str, values: np.ndarray) -> None:
    dtype = str if values.dtype.kind == "U" else values.dtype
    # Zarr's own default for dates has no unit, which NumPy 2.5 deprecates.
    fill = blank(values.dtype) if values.dtype.kind in "mM" else None
    layout = {"shape": values.shape, "chunks": (max(1, min(len(values), 2**20)),), "dimension_names": [dim]}
    group.create_array(name, dtype=dtype, fill_value=fill, **layout)[:] = values


def _consolidate(path: Path) -> None:
    """Gather the metadata after a change of it. Without that, `xarray.open_zarr` warns."""
    import zarr

    with warnings.catch_warnings():
        # Zarr warns that this is an extension of version 3, and of files that a killed writer has left.
        warnings.simplefilter("ignore", UserWarning)
        zarr.consolidate_metadata(path)


class Store:
    """Nothing is written until there are results, and nothing at all to a store that is refused."""

    #: The Zarr group, once the store exists.
    _group: Any = None

    def __init__(self, path: Path, study: Study, sweep: SweepIdentity) -> None:
        self.path, self._points, self._schema = path, study.points, study.schema
        self._point_bytes = study.point_bytes
        self._sweep, self.unverified = sweep, Unverified("", [])
        self._arrays: dict[str, Any] = {}
        self._filling: dict[int, Rows] = {}
        #: The chunks that have some points only in memory, and those that an earlier sweep has begun.
        self._unwritten, self._begun = set[int](), set[int]()
        self._flush_at = time.perf_counter() + _FLUSH_SECONDS
        self._lock: int | None = None
        self._finished = False
        #: The numbers of the chunks that have lost a file, or part of one.
        self._damaged: list[int] = []
        #: Those of the points that have a result.
        self.arithmetics: set[str] = set()
        _check_schema(study.schema)
        for name in study.points.axes:
            _check_name(name)
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            self._check()
            self._open()
            self._damaged = self._find_damage()
            if any_result(self._read_status()):
                self.arithmetics = arithmetic.split(self._group.attrs.get(ARITHMETIC))
        else:
            damage.remove_drafts(path)
            path.parent.mkdir(parents=True, exist_ok=True)

    def _check(self) -> None:
        try:
            root = json.loads((self.path / "zarr.json").read_bytes())
            attrs = root["attributes"]
            attrs["numgraph_format"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self.path} exists and is not a store of numgraph's. Give store= a new path."
            ) from None
        self.unverified = self._sweep.check(self.path, attrs)
        self._finished = "finished" in attrs and bool(root.get("consolidated_metadata"))

    def _open(self) -> None:
        import zarr

        try:
            self._lock = damage.lock(self.path)
        except BlockingIOError:
            raise ValueError(f"another sweep is writing to the store {self.path}") from None
        try:
            self._group = zarr.open_group(self.path, mode="r+", use_consolidated=False)
            self._status = self._group["status"]
            self._chunks = Chunks(self._points.shape, self._status.chunks)
            self._read_variables()
            for name in self._points.labelling():
                self._group[name]
        except BaseException as error:
            self.close()
            if isinstance(error, KeyError | json.JSONDecodeError):
                raise ValueError(
                    f"the store {self.path} is damaged: the zarr.json of an array is lost or cut short "
                    f"({error}). Copy the store again, or give store= a new path."
                ) from None
            raise

    def _find_damage(self) -> list[int]:
        """Zarr reads a lost chunk as the fill value, which the status would pass off as a result."""
        if not self._points.size:
            return []
        arrays = [array for array in self._arrays.values() if array.size]
        files = [damage.chunk_files(self.path, array, self._chunks) for array in (self._status, *arrays)]
        damaged = []
        for number, (status, *variables) in enumerate(zip(*files)):
            if not damage.is_whole(status, self._status):
                lost = status.exists() or self._finished
            else:
                # Points can fail, and so finish their chunk, before `post` has named a variable.
                whole = all(map(damage.is_whole, variables, arrays))
                lost = not whole and any_result(np.fromfile(status, _BYTE))
            damaged += [number] * lost
        return damaged

    def _read_status(self) -> np.ndarray:
        """Return the status of all points, with those of damaged chunks pending."""
        if not self._damaged:
            return np.ravel(self._status[...])
        status = np.full(self._points.size, Status.PENDING, _BYTE)
        for number in set(range(len(self._chunks.edges) - 1)).difference(self._damaged):
            span = self._chunks.span(number)
            status[span.start : span.stop] = np.ravel(self._status[self._chunks.box(span)])
        return status

    def finished_points(self) -> np.ndarray:
        """Return the points that have a result."""
        return np.flatnonzero(np.isin(self._read_status(), (Status.OK, Status.NOT_FINITE)))

    def read(self, span: range) -> Outcome:
        """Return the points of a box that are not pending."""
        box = self._chunks.box(span)
        status = np.ravel(self._status[box])
        ended = np.flatnonzero(status != Status.PENDING)
        variables = {
            name: np.reshape(self._arrays[name][box], (len(span), *shape))[ended].view(dtype)
            for name, (shape, dtype) in self._schema.items()
        }
        return Outcome(ended + span.start, variables, status[ended])

    def accept(self, proved: bool) -> None:
        """Take the store as this sweep's, and mend it. With `proved`, there is no doubt that it is."""
        if self._group is None:
            return
        damage.remove_drafts(self.path)
        damage.remove_partial_files(self.path)
        for name, (_, values) in self._points.coords(self._schema).items():
            # Format 1 did not tell apart the values that share a label.
            older = self._group.attrs["numgraph_format"] == 1 and self._points.is_numbered(name)
            if name in self._group and not older and not damage.holds(self._group[name], values):
                shutil.rmtree(self.path / name / "c", ignore_errors=True)
                self._group[name][:] = values
        if self._damaged:
            count = sum(len(self._chunks.span(number)) for number in self._damaged)
            warn(
                f"files of the store {self.path} are lost or cut short, so {count} of its points are "
                "computed again"
            )
            files = damage.chunk_files(self.path, self._status, self._chunks)
            for number in self._damaged:
                files[number].unlink(missing_ok=True)
            self._damaged, self._finished = [], False
        if proved and not self._finished and ATTRIBUTE not in self._group.attrs:
            self._group.attrs[ATTRIBUTE] = self._sweep.identity.to_json()

    def _read_variables(self) -> None:
        types = json.loads(self._group.attrs["numgraph_variables"])
        # Zarr leaves out a chunk that equals the fill value, but takes any NaN for any other.
        self._arrays = {name: self._group[name].with_config({"write_empty_chunks": True}) for name in types}
        rank = len(self._points.shape)
        self._schema = {name: (self._arrays[name].shape[rank:], np.dtype(t)) for name, t in types.items()}

    def _create(self, schema: Schema, *arithmetics: str) -> None:
        """Build the store beside its place and move it there, so that none is ever half made."""
        import zarr

        points, coords = self._points, self._points.coords(schema)
        most = _MOST_CHUNK_BYTES // (point_bytes(schema) if schema else self._point_bytes)
        most = min(most, -(-points.size // _LEAST_CHUNKS), MOST_POINTS_AT_ONCE)
        self._chunks = Chunks.of_at_most(most, points.shape)
        attrs = {
            "numgraph_format": FORMAT,
            "numgraph_variables": "{}",
            ATTRIBUTE: self._sweep.identity.to_json(),
            ARITHMETIC: arithmetic.joined(arithmetics),
        }
        if others := [name for name in coords if name not in points.dims and name.split() == [name]]:
            attrs["coordinates"] = " ".join(others)
        with damage.draft_of(self.path) as draft:
            group = zarr.create_group(draft, zarr_format=3, attributes=attrs)
            for name, (dim, values) in coords.items():
                _add_coordinate(group, name, dim, values)
            self._add_array(group, "status", (), _BYTE, points.dims, int(Status.PENDING), STATUS_ATTRS)
            self._add_variables(group, schema)
            _consolidate(draft)
            self._install(draft)
        self._open()

    def _install(self, draft: Path) -> None:
        try:
            draft.rename(self.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            raise ValueError(
                f"another sweep or program has written to {self.path} since this sweep began. "
                "Let it end and call again, or give store= a new path."
            ) from None

    def _add_array(
        self, group: Any, name: str, shape: tuple[int, ...], dtype: np.dtype, dims: Any, fill: Any, attrs: Any
    ) -> Any:
        return group.create_array(
            name,
            shape=(*self._points.shape, *shape),
            chunks=(*self._chunks.chunk, *(max(length, 1) for length in shape)),
            dtype=dtype,
            fill_value=fill,
            dimension_names=dims,
            attributes=attrs,
            # The digits of a simulation hardly compress, and a GPU makes them faster than a core could try.
            compressors=None,
            chunk_key_encoding={"name": "default", "separator": "."},
            overwrite=True,
        )

    def _add_variables(self, group: Any, schema: Schema) -> None:
        _check_schema(schema)
        for name, (shape, dtype) in schema.items():
            # Booleans are bytes, as xarray has them, which leaves a value for what is pending.
            stored = _BYTE if dtype == _BOOL else dtype
            mask = {"_FillValue": int(blank(stored))} if stored.kind in "iu" else {}
            dims = dims_of(name, len(shape), self._points)
            array = self._add_array(group, name, shape, stored, dims, blank(stored), mask)
            if dtype == _BOOL and group is self._group:
                # Chunks in which every point failed can be finished before `post` has named a variable.
                for number in np.flatnonzero(~self._pending(self._status[...])).tolist():
                    array[self._chunks.box(self._chunks.span(number))] = 0
        group.attrs["numgraph_variables"] = json.dumps({name: t.str for name, (_, t) in schema.items()})

    def _pending(self, status: np.ndarray) -> np.ndarray:
        if not self._points.size:
            return np.zeros(0, bool)
        return np.minimum.reduceat(np.ravel(status), self._chunks.edges[:-1]) == Status.PENDING

    def progress(self) -> tuple[list[range], int]:
        """Return the points that are missing, and how many finished ones have no result."""
        if self._group is None:
            return [range(self._points.size)] if self._points.size else [], 0
        status = np.ravel(self._status[...])
        pending = status == Status.PENDING
        self._begun = {number for number, _ in self._chunks.split(np.flatnonzero(~pending))}
        turns = np.flatnonzero(np.diff(pending, prepend=False, append=False)).reshape(-1, 2).tolist()
        return [range(*pair) for pair in turns], int(np.count_nonzero(status >= Status.FAULT))

    def put(self, outcome: Outcome) -> None:
        self._finished = False
        if self._group is None:
            self._create(schema_of(outcome.variables), outcome.arithmetic)
        elif outcome.variables and not self._arrays:
            if any(map(any_result, [self._status[...], *(rows.status for rows in self._filling.values())])):
                raise other_names(outcome.variables, [])
            self._add_variables(self._group, schema_of(outcome.variables))
            _consolidate(self.path)
            self._read_variables()
        for number, share in self._chunks.split(outcome.points):
            if number not in self._filling:
                rows = Rows(self._chunks.span(number), self._schema)
                if number in self._begun:
                    rows.put(self.read(rows.span))
                    rows.arithmetics.clear()
                self._filling[number] = rows
            variables = {name: values[share] for name, values in outcome.variables.items()}
            part = outcome._replace(points=outcome.points[share], status=outcome.status[share])
            self._filling[number].put(part._replace(variables=variables))
            self._unwritten.add(number)
            if not self._filling[number].missing:
                self._write(self._filling[number])
                self._unwritten.remove(number)
                del self._filling[number]

    def flush(self) -> None:
        """Write the finished points of the chunks that are not yet whole."""
        began = time.perf_counter()
        for number in sorted(self._unwritten):
            self._write(self._filling[number])
            self._unwritten.remove(number)
        now = time.perf_counter()
        self._flush_at = now + max(_FLUSH_SECONDS, (now - began) / _FLUSH_SHARE)

    def flush_if_due(self) -> None:
        if self._unwritten and time.perf_counter() > self._flush_at:
            self.flush()

    def _write(self, rows: Rows) -> None:
        box = self._chunks.box(rows.span)
        extent = tuple(side.stop - side.start for side in box)
        rows.conform(self._schema)
        for name, values in rows.complete().variables.items():
            shape, dtype = self._schema[name]
            if values.dtype != dtype:
                raise TypeError(
                    f"post returned {values.dtype} for {name!r}, but the store holds the {dtype} of earlier "
                    "points. Return one type for all points, and use a new store."
                )
            array = self._arrays[name]
            stored = values.view(array.dtype)
            stored[rows.status == Status.PENDING] = array.fill_value
            array[box] = stored.reshape((*extent, *shape))
        self._record(rows.arithmetics)
        self._status[box] = rows.status.reshape(extent)

    def _record(self, arithmetics: set[str]) -> None:
        self.arithmetics |= arithmetics
        if self._group.attrs.get(ARITHMETIC) != (text := arithmetic.joined(self.arithmetics)):
            self._group.attrs[ARITHMETIC] = text
            _consolidate(self.path)

    def dataset(self, attrs: Mapping[str, Any]) -> xarray.Dataset:
        """Mark the store as finished, and open it lazily."""
        import xarray

        if self._group is None:
            self._create(self._schema)
        if not self._finished:
            for name, array in self._arrays.items():
                array.attrs.put({"dtype": "bool"} if self._schema[name][1] == _BOOL else {})
            self._group.attrs.update(attrs)
            _consolidate(self.path)
        opened = xarray.open_zarr(self.path, chunks=None)
        recorded = opened.attrs.get(ARITHMETIC, attrs[ARITHMETIC])
        # A store of format 1 lacks the coordinates of an index's levels.
        coords = [name for name in self._points.coords(self._schema) if name in opened.variables]
        return opened.set_coords(coords).assign_attrs({"compiles": attrs["compiles"], ARITHMETIC: recorded})

    def close(self) -> None:
        if self._lock is not None:
            damage.unlock(self._lock)
            self._lock = None
