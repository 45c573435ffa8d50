"""The description of the code around a kernel, or of a control step. Equal stubs share one compile.

A stub is a straight list of instructions. What may differ between its launches (addresses, parameters,
scalar arguments) enters through operands, which are the parameters of its entry.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numgraph._config import Dim3
from numgraph._kernel.code import Code

#: The LLVM type of each kind of value. A kind is a NumPy type code, or "ptr".
TYPES = {"b1": "i1", "f2": "i16", "f4": "float", "f8": "double", "ptr": "i8*"}
TYPES |= {f"{sign}{size}": f"i{8 * size}" for sign in "iu" for size in (1, 2, 4, 8)}
#: A kind that has each type.
KINDS = {type_: kind for kind, type_ in TYPES.items()}


class Instruction(NamedTuple):
    """One operation of `instructions.Writer`. `args` are positions of earlier instructions."""

    op: str
    kind: str
    args: tuple[int, ...] = ()
    data: Any = None


class Stub(NamedTuple):
    """It calls `code`. With none it is a control step, which runs once for each point."""

    code: Code | None
    instructions: tuple[Instruction, ...]
    #: The kind of each operand.
    operands: tuple[str, ...]
    #: Launch dimensions, where they are compiled in. Exactly then the kernel's arithmetic is pinned.
    grid: Dim3 | None = None
    block: Dim3 | None = None
    #: Whether one launch serves many points, stacked along the grid's z. Operand 0 is then one point's z.
    batched: bool = False
    #: Of a control step: operand 0 counts the points, and the next so many are conditional handles.
    predicates: int = 0
    #: Whether the kernel keeps its bounds checks.
    checked: bool = False


def stored_type(kind: str) -> str:
    """Return the LLVM type that holds a value in memory and in a parameter list."""
    return "i8" if kind == "b1" else TYPES[kind]


def plain_stub(code: Code) -> Stub:
    """Describe the entry that takes the front end's own parameters and compiles nothing in."""
    kinds = tuple(KINDS[slot.type] for slot in code.slots)
    instructions = [Instruction("operand", kind, data=n) for n, kind in enumerate(kinds)]
    return Stub(code, (*instructions, Instruction("call", "i4", tuple(range(len(kinds))))), kinds)
