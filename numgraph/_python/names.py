"""The names that a piece of bytecode uses, and the values that a function finds under them."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

NAMING = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree])
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
#: These, of Python, pandas and numexpr, look up the variables that a string names.
_EVALUATION = frozenset(["eval", "exec", "query", "evaluate"])


class Names(NamedTuple):
    """Each includes what nested functions use."""

    #: Every variable that is read or set, and those of them that are looked up in the module.
    variables: frozenset[str]
    globals: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]
    #: Modules, with a leading dot for each level of a relative import.
    imports: frozenset[str]
    #: What outlives a call and is changed by it: globals and cells that are set, and targets of `+=`.
    changed: frozenset[str]
    functions: frozenset[CodeType]


def variables_of(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Yield "LOAD" or "STORE" and the name, for each variable that an instruction uses."""
    parts = [part for part in instruction.opname.split("_") if part != "BORROW"]
    if instruction.opcode in NAMING and "CLEAR" not in parts:
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        for action, place, name in zip(parts[::2], parts[1::2], names):
            if place in ("FAST", "NAME", "GLOBAL", "DEREF"):
                yield action, name


def incremented(instructions: Iterable[dis.Instruction]) -> set[str]:
    """Return the attributes that are targets of `+=` and its kin."""
    pairs = itertools.pairwise(i for i in instructions if i.opname != "EXTENDED_ARG")
    return {b.argval for a, b in pairs if (a.opname, b.opname) == ("SWAP", "STORE_ATTR")}


def names_among(given: Iterable[dis.Instruction], cells: Iterable[str] = ()) -> Names:
    """`cells` are the variables that belong to an enclosing function."""
    instructions = [instruction for instruction in given if instruction.opname != "EXTENDED_ARG"]

    def arguments(*opnames: str) -> set[str]:
        return {instruction.argval for instruction in instructions if instruction.opname in opnames}

    # Only from Python 3.13 are the names of keyword arguments loaded as constants.
    constants = [
        instruction.argval
        for instruction, following in itertools.zip_longest(instructions, instructions[1:])
        if instruction.opname == "LOAD_CONST" and not (following and following.opname == "CALL_KW")
    ]
    constants += [item for group in constants if isinstance(group, tuple | frozenset) for item in group]
    own: tuple[set[Any], ...] = (
        {name for instruction in instructions for _, name in variables_of(instruction)},
        arguments("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"),
        arguments(*_ATTRIBUTES),
        {constant for constant in constants if isinstance(constant, str)},
        {
            "." * instructions[n - 2].argval + instruction.argval
            for n, instruction in enumerate(instructions)
            if instruction.opname == "IMPORT_NAME" and n >= 2
        },
        arguments("STORE_GLOBAL") | (arguments("STORE_DEREF") & set(cells)) | incremented(instructions),
        {constant for constant in constants if isinstance(constant, CodeType)},
    )
    nested = [names_in(constant) for constant in constants if isinstance(constant, CodeType)]
    return merged([Names(*map(frozenset, own)), *nested])


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    return names_among(dis.get_instructions(code), code.co_freevars)


@functools.lru_cache(maxsize=4096)
def _looked_up(code: CodeType) -> tuple[str, ...]:
    names = names_in(code)
    evaluates = not _EVALUATION.isdisjoint(names.globals | names.attributes)
    words = re.findall(r"\w+", " ".join(names.strings)) if evaluates else ()
    return tuple(sorted(names.globals.union(words)))


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables of enclosing functions that it uses, apart from those that are not set yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def environment(function: FunctionType) -> dict[str, Any]:
    """Return a function's closure, the globals that it names, and its defaults, each by its name."""
    code, scope = function.__code__, function.__globals__
    found = closure_of(function) | {name: scope[name] for name in _looked_up(code) if name in scope}
    if function.__defaults__:
        found.update(zip(code.co_varnames[: code.co_argcount][::-1], function.__defaults__[::-1]))
    return found | (function.__kwdefaults__ or {})


def merged(names: Iterable[Names]) -> Names:
    return Names(*(frozenset().union(*parts) for parts in zip(*names)))
