"""`ng.compile`, `ng.link` and what they return."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Literal

from numgraph._kernel import linker
from numgraph._kernel.code import Code, Options
from numgraph._kernel.entry import build_entry, link_entry
from numgraph._kernel.pieces import Piece, read_piece, with_headers
from numgraph._kernel.stub import plain_stub


def _text(output: linker.Output) -> str:
    return output.data.rstrip(b"\0").decode()


class Kernel:
    """A kernel, compiled and linked for one signature. `ng.compile` makes it; it can be pickled.

    Attributes
    ----------
    name : str
        The Python function's name.
    signature : tuple
        The Numba type of each argument.
    arch : str
        The architecture of `cubin`.
    cubin : bytes
        Machine code with Numba's own parameter list. A graph links the kernel again, with its
        shapes and launch dimensions as constants.
    symbol : str
        The kernel's name inside `cubin`.
    registers : int
        Registers for each thread.
    shared_memory : int
        Bytes of static shared memory that the kernel declares for each block.
    """

    def __init__(self, code: Code, arch: str) -> None:
        if not isinstance(code, Code):
            raise TypeError("a Kernel is made by ng.compile(func, signature)")
        self._code = code
        self.name, self.signature, self.arch = code.name, code.signature, arch
        binary = build_entry(plain_stub(code), arch)
        self.cubin, self.symbol = binary.cubin, binary.symbol
        self.registers = binary.registers
        self.shared_memory = code.facts.shared

    @functools.cached_property
    def ptx(self) -> str:
        """The PTX after link-time optimization."""
        return _text(link_entry(plain_stub(self._code), self.arch, "ptx"))

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(map(str, self.signature))}) for {self.arch}>"


def code_of(kernel: Kernel) -> Code:
    return kernel._code  # noqa: SLF001


class Linked:
    """The result of `ng.link`. It can be pickled, and can be an input of another link.

    Attributes
    ----------
    kind : {"cubin", "ltoir"}
        An incremental link is LTO-IR.
    code : bytes
        The linked code. Of an incremental link, only the inputs that were C++ or LTO-IR.
    arch : str
        The architecture that it was linked for.
    log : str
        The linker's report.
    """

    def __init__(self, pieces: list[Piece], arch: str, kind: Literal["cubin", "ltoir"]) -> None:
        self._inputs, self.arch, self.kind = pieces, arch, kind
        # Machine code and PTX cannot become LTO-IR, so they wait beside it for the final link.
        later = [piece for piece in pieces if kind == "ltoir" and piece.kind not in ("cu", "ltoir")]
        now = [piece for piece in pieces if piece not in later]
        if not now:
            raise ValueError(
                "an incremental link stays LTO-IR, so it needs CUDA C++ or LTO-IR among its inputs"
            )
        self.code, self.log = linker.link("the inputs", [], now, arch, Options(), kind)
        # A complete link has dropped the functions that no kernel calls, so its inputs stand for it.
        self._pieces = pieces if kind == "cubin" else [Piece(kind, "<link>", self.code), *later]

    @property
    def cubin(self) -> bytes:
        """The machine code of a complete link."""
        if self.kind != "cubin":
            raise AttributeError("an incremental link is LTO-IR; pass it to ng.link again to get a cubin")
        return self.code

    @functools.cached_property
    def ptx(self) -> str:
        """The PTX after link-time optimization."""
        return _text(linker.link("the inputs", [], self._inputs, self.arch, Options(), "ptx"))

    def __repr__(self) -> str:
        return f"<Linked {self.kind} of {len(self.code)} bytes for {self.arch}>"


def read_inputs(values: Iterable[object]) -> list[Piece]:
    """Read the inputs of a link, among which may be earlier links."""
    groups = (value._pieces if isinstance(value, Linked) else [read_piece(value)] for value in values)  # noqa: SLF001
    return [with_headers(piece) for group in groups for piece in group]
