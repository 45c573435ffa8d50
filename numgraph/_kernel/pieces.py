"""Device code to link, read from whatever form the user has it in."""

from __future__ import annotations

import hashlib
import os
import re
import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numgraph import _checks as check
from numgraph._kernel import toolkit

_SUFFIXES = {
    ".cu": "cu",
    ".ptx": "ptx",
    ".ltoir": "ltoir",
    ".cubin": "cubin",
    ".fatbin": "fatbin",
    ".o": "object",
    ".a": "library",
}
_MAGIC = {b"\xed\x43\x4e\x7f": "ltoir", b"\x50\xed\x55\xba": "fatbin", b"!<ar": "library"}
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n\0]+)', re.M)
_ELF_MACHINE_CUDA = (190).to_bytes(2, "little")
_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")


@dataclass(frozen=True, order=True)
class Piece:
    """One input of the linker."""

    kind: str
    name: str
    data: bytes = field(repr=False)
    #: A front end's own support code, which reads no index register.
    builtin: bool = False
    #: Of CUDA C++: the contents of the user's headers that it includes.
    headers: tuple[bytes, ...] = field(default=(), repr=False)

    @property
    def digest(self) -> str:
        parts = (hashlib.sha256(part).digest() for part in (self.data, *self.headers))
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def __post_init__(self) -> None:
        # nvJitLink 13.0 trusts the offsets in an ELF header, and crashes if they point past the end.
        if self.kind in ("cubin", "object") and not _is_whole_elf(self.data):
            raise ValueError(f"cannot link {self.name!r}: it is cut short, or is no {self.kind}")


def _is_whole_elf(data: bytes) -> bool:
    if len(data) < _ELF_HEADER.size or not data.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at, segment_size, segments, section_size, sections = _ELF_HEADER.unpack_from(data)
    return max(segments_at + segment_size * segments, sections_at + section_size * sections) <= len(data)


def _kind_of(data: bytes) -> str:
    if data.startswith(b"\x7fELF"):
        return "cubin" if data[18:20] == _ELF_MACHINE_CUDA else "object"
    if data[:4] in _MAGIC:
        return _MAGIC[data[:4]]
    if re.search(rb"^\s*\.version\s+\d", data, re.M):
        return "ptx"
    if b"\0" in data or not data.strip():
        raise ValueError("these bytes are not CUDA C++, PTX, LTO-IR, a cubin, an object or an archive")
    return "cu"


def _read_file(path: Path) -> Piece:
    if path.suffix not in _SUFFIXES:
        raise ValueError(f"cannot link {str(path)!r}: a file's name must end in {check.listed(_SUFFIXES)}")
    try:
        return Piece(_SUFFIXES[path.suffix], str(path), path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot link {str(path)!r}: {error.strerror}") from None


def with_headers(piece: Piece) -> Piece:
    """Read each header that an `#include` could find outside the toolkit, whatever `#if` stands around it."""
    if piece.kind != "cu" or piece.builtin:
        return piece
    found: dict[Path, bytes] = {}
    sources = [(Path(piece.name).parent, piece.data)]
    folders = [Path(folder) for find in toolkit.users_headers for folder in find()]
    for home, text in sources:
        for name in _INCLUDE.findall(text):
            for folder in (home, Path(), *folders):
                path = Path(folder, os.fsdecode(name)).resolve()
                if path not in found and path.is_file():
                    found[path] = path.read_bytes()
                    sources.append((path.parent, found[path]))
    return replace(piece, headers=tuple(found.values()))


def read_piece(value: Any) -> Piece:
    """Read a path, source text, bytes or a cuda.core `ObjectCode`."""
    if isinstance(value, Piece):
        return value
    if isinstance(value, os.PathLike) or (isinstance(value, str) and not re.search(r"[\n;{]", value)):
        return _read_file(Path(value))
    if type(value).__name__ == "ObjectCode":
        return read_piece(value.code)
    if isinstance(value, str | bytes | bytearray):
        data = value.encode() if isinstance(value, str) else bytes(value)
        kind = _kind_of(data)
        return Piece(kind, f"<{kind}>", data)
    raise TypeError(f"code to link must be a path, source text, bytes or a link, not {check.shown(value)}")
