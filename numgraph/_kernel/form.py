"""The description of a generated entry. Equal forms share one compile.

A form is a straight list of instructions. What may differ between launches of one entry
(addresses, parameters, scalar arguments) enters through words, which are its kernel parameters.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numgraph._config import Dim3
from numgraph._kernel.code import Code

#: The LLVM type of each kind of value. A kind is a NumPy type code, or "ptr".
TYPES = {"b1": "i1", "f2": "i16", "f4": "float", "f8": "double", "ptr": "i8*"}
TYPES |= {f"{sign}{size}": f"i{8 * size}" for sign in "iu" for size in (1, 2, 4, 8)}


class Instruction(NamedTuple):
    """One operation of `instructions.Writer`. `args` are positions of earlier instructions."""

    op: str
    kind: str
    args: tuple[int, ...] = ()
    data: Any = None


class Form(NamedTuple):
    """An entry that calls `code`, or, with none, a control step that runs once for each point."""

    code: Code | None
    instructions: tuple[Instruction, ...]
    #: The kind of each word.
    words: tuple[str, ...]
    #: Launch dimensions, where they are compiled in.
    grid: Dim3 | None = None
    block: Dim3 | None = None
    #: Whether one launch serves many points, stacked along the grid's z. Word 0 is then one point's z.
    batched: bool = False
    #: Of a control step: word 0 counts the points, and the next `gates` words are conditional handles.
    gates: int = 0
    #: Whether the kernel keeps its bounds checks.
    checked: bool = False


def stored_type(kind: str) -> str:
    """Return the LLVM type that holds a value in memory and in a parameter list."""
    return "i8" if kind == "b1" else TYPES[kind]
