"""Compiled code, kept on disk between processes.

An entry is a file named after its key: the SHA-256 of key and payload, then the payload. The
cache only ever saves time, so a folder that cannot be read or written counts as empty.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

_SUFFIX = ".ngc"
_DEFAULT_MEGABYTES = 512
#: Bytes that this process may still write before it next measures the folder.
_allowance: dict[tuple[Path, int], int] = {}


def folder() -> Path | None:
    """Return the cache's folder, or `None` if it is turned off."""
    setting = os.environ.get("NUMGRAPH_CACHE")
    if setting is None:
        return platformdirs.user_cache_path("numgraph")
    return None if setting.lower() in ("", "0", "off") else Path(setting).expanduser()


def _limit() -> int:
    setting = os.environ.get("NUMGRAPH_CACHE_MB", _DEFAULT_MEGABYTES)
    try:
        return int(float(setting) * 2**20)
    except (ValueError, OverflowError):
        raise ValueError(f"NUMGRAPH_CACHE_MB must be a number of megabytes, not {setting!r}") from None


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry for `key`, building and storing it if it is missing or damaged."""
    home = folder()
    if home is None:
        return build()
    path = home / (key + _SUFFIX)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _seal(key, stored[32:]):
            with suppress(OSError):
                os.utime(path)
            return stored[32:]
    payload = build()
    with suppress(OSError):
        _store(path, _seal(key, payload) + payload)
    return payload


def _store(path: Path, data: bytes) -> None:
    home, limit = path.parent, _limit()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The draft has the suffix too, so that one left by a killed process is evicted in time.
    handle, draft = tempfile.mkstemp(_SUFFIX, "draft-", home)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    _allowance[home, limit] = _allowance.get((home, limit), 0) - len(data)
    if _allowance[home, limit] < 0:
        _allowance[home, limit] = limit // 16
        _evict(home, limit - limit // 16)


def _evict(home: Path, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `limit` bytes."""
    entries = []
    for path in home.glob("*" + _SUFFIX):
        with suppress(OSError):
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        limit -= status.st_size
        if limit < 0:
            path.unlink(missing_ok=True)
