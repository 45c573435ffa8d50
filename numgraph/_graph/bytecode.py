"""What a frame's bytecode says about the statement that it is running, and about what comes next."""

from __future__ import annotations

import dis
import functools
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from types import CodeType, FrameType

_JUMPS = frozenset(dis.hasjrel)
_NAMING = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree])
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


class _Listing:
    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self._offsets = [instruction.offset for instruction in self.instructions]
        #: The handler of each `with` statement, by the statement's place in the source.
        self.handlers = {
            instruction.positions: n
            for n, instruction in enumerate(self.instructions)
            if instruction.opname == "WITH_EXCEPT_START"
        }

    def at(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def following(self, n: int) -> list[int]:
        instruction = self.instructions[n]
        target = [self.at(instruction.argval)] if instruction.opcode in _JUMPS else []
        return target if instruction.opname in (*_ALWAYS_JUMP, *_ENDS) else [n + 1, *target]

    def next_work(self, n: int) -> dis.Positions | None:
        """Return the place of the first instruction from `n` on that names something or chooses a way."""
        for _ in self.instructions:
            instruction, following = self.instructions[n], self.following(n)
            if instruction.opcode in _NAMING or len(following) > 1:
                return instruction.positions
            if not following:
                break
            (n,) = following
        return None


@functools.lru_cache(maxsize=256)
def _listed(code: CodeType) -> _Listing:
    return _Listing(code)


def running(frame: FrameType) -> str:
    """Name the instruction that `frame` is in."""
    listing = _listed(frame.f_code)
    return listing.instructions[listing.at(frame.f_lasti)].opname


def _variables(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Yield "LOAD" or "STORE" and the name, for each variable that an instruction uses."""
    parts = [part for part in instruction.opname.split("_") if part != "BORROW"]
    if instruction.opcode in _NAMING and "CLEAR" not in parts:
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        for action, place, name in zip(parts[::2], parts[1::2], names):
            if place in ("FAST", "NAME", "GLOBAL", "DEREF"):
                yield action, name


@functools.lru_cache(maxsize=256)
def loop_variables(code: CodeType) -> frozenset[str]:
    """Return the names that are targets of `for` statements."""
    names: set[str] = set()
    after_for = False
    for instruction in _listed(code).instructions:
        if after_for and instruction.opname.startswith("STORE_"):
            names.update(name for action, name in _variables(instruction) if action == "STORE")
        elif not instruction.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            after_for = instruction.opname == "FOR_ITER"
    return frozenset(names)


@functools.lru_cache(maxsize=256)
def incremented_attributes(code: CodeType) -> frozenset[str]:
    """Return the attributes that are targets of `+=` and its kin."""
    pairs = itertools.pairwise(i for i in _listed(code).instructions if i.opname != "EXTENDED_ARG")
    return frozenset(b.argval for a, b in pairs if (a.opname, b.opname) == ("SWAP", "STORE_ATTR"))


def subscripts_in_loop(frame: FrameType) -> Iterator[tuple[str, bool]]:
    """Yield each `a.b[constant]` in the body of the `for` statement that `frame` is in.

    The flag says whether it is assigned to. One that is only read counts if its index is an integer.
    """
    listing = _listed(frame.f_code)
    first = listing.at(frame.f_lasti)
    body = [
        i for i in listing.instructions[first : listing.following(first)[-1]] if i.opname != "EXTENDED_ARG"
    ]
    path, index = "", None
    for instruction in body:
        name = instruction.opname
        if name in ("STORE_SUBSCR", "STORE_SLICE") and path and index is not None:
            yield path, True
        elif (name == "BINARY_SUBSCR" or instruction.argrepr == "[]") and path and index is int:
            yield path, False
        if name in ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_SLICE"):
            index = type(instruction.argval) if index is None else slice
        elif name == "LOAD_ATTR" and path and index is None:
            path += "." + instruction.argval
        else:
            loaded = [variable for action, variable in _variables(instruction) if action == "LOAD"]
            path, index = loaded[-1] if loaded else "", None


def read_later(frame: FrameType, name: str) -> bool:
    """Whether the variable may be read before it is set again, once the present block or loop has ended."""
    listing = _listed(frame.f_code)
    waiting, seen = listing.following(listing.at(frame.f_lasti))[-1:], set()
    while waiting:
        n = waiting.pop()
        if n not in seen:
            seen.add(n)
            uses = [action for action, used in _variables(listing.instructions[n]) if used == name]
            if uses[:1] == ["LOAD"]:
                return True
            if not uses:
                waiting += listing.following(n)
    return False


def left_on_purpose(frame: FrameType) -> bool:
    """Whether `frame` is dropping a loop's iterator by `break` or `return`, and not by an exception."""
    return running(frame) in ("POP_TOP", "POP_ITER")


def skips_work(frame: FrameType) -> bool:
    """Whether `frame` is leaving a `with` block by `continue`, `break` or `return`, past other statements."""
    listing = _listed(frame.f_code)
    here = listing.at(frame.f_lasti)
    n = listing.handlers.get(listing.instructions[here].positions)
    if n is None:
        return False
    # A handler that swallows the exception goes on at the statement after the block.
    while listing.instructions[n].opcode not in _JUMPS:
        n += 1
    after_block = listing.next_work(listing.following(n)[-1])
    return after_block is not None and after_block != listing.next_work(here + 1)
