"""Finds what a killed process, a full disk or a partial copy has done to a store."""

from __future__ import annotations

import fcntl
import glob
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from numgraph._sweep.chunks import Chunks


def lock(folder: Path) -> int:
    """Return a descriptor that holds the folder's lock. Raise `BlockingIOError` if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        # Some network file systems have no locks; a sweep goes ahead there.
        pass
    return descriptor


def unlock(descriptor: int) -> None:
    # A process that was forked meanwhile would otherwise keep the lock.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Lend a locked folder beside `path`, in which to build what will take its place."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    draft.mkdir()
    descriptor = lock(draft)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        unlock(descriptor)


def remove_drafts(path: Path) -> None:
    """Remove the drafts of a store whose writers have died."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):
            descriptor = lock(draft)
            shutil.rmtree(draft, ignore_errors=True)
            unlock(descriptor)


def remove_partial_files(path: Path) -> None:
    """Remove the files that Zarr had not yet moved into place. Hold the store's lock."""
    for file in path.rglob(f"*.{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):
            file.unlink()


def chunk_files(path: Path, array: Any, chunks: Chunks) -> list[Path]:
    """Return the file of each chunk of a variable."""
    counts = [-(-length // step) for length, step in zip(chunks.shape, chunks.chunk)]
    inner = (0,) * (array.ndim - len(counts))
    folder = path / array.path
    return [folder / array.metadata.encode_chunk_key((*index, *inner)) for index in np.ndindex(*counts)]


def is_whole(file: Path, array: Any) -> bool:
    """Chunks are not compressed, so each has one size."""
    return file.is_file() and file.stat().st_size == math.prod(array.chunks) * array.dtype.itemsize


def holds(array: Any, values: np.ndarray) -> bool:
    """Whether a coordinate reads back as `values`."""
    try:
        stored = array[...]
    except (ValueError, RuntimeError):
        return False
    if values.dtype.kind == "U":
        return bool(stored.tolist() == values.tolist())
    return np.array_equal(stored, values, equal_nan=values.dtype.kind in "fcmM")
