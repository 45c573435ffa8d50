"""What a frame's bytecode says about the statement that it is running, and about what comes next.

A comprehension has a frame of its own in Python 3.11, and is inlined from 3.12. The answers are the same
either way: it is a part of the function around it, with some variables of its own.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FrameType
from typing import TypeGuard

from numgraph._errors import Line
from numgraph._python.names import NAMING, Names, incremented, names_among, names_in, variables_of

_JUMPS = frozenset(dis.hasjrel)
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")


class _Listing:
    def __init__(self, code: CodeType) -> None:
        self.instructions = list(dis.get_instructions(code))
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._handler_of = {
            n: self.at(entry.target)
            for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
            for n in range(self.at(entry.start), self.at(entry.end - 1) + 1)
        }
        #: The handler of each `with` statement, by the statement's place in the source.
        self.handlers = {
            instruction.positions: n
            for n, instruction in enumerate(self.instructions)
            if instruction.opname == "WITH_EXCEPT_START"
        }
        #: For each instruction of an inlined comprehension: the variables that are the comprehension's own.
        self.private: dict[int, frozenset[str]] = {}
        for n, instruction in enumerate(self.instructions):
            for k in self._comprehension(n) if instruction.opname == "LOAD_FAST_AND_CLEAR" else ():
                self.private[k] = self.private_at(k) | {instruction.argval}

    def private_at(self, n: int) -> frozenset[str]:
        return self.private.get(n, frozenset())

    def at(self, offset: int) -> int:
        return bisect_right(self._offsets, offset) - 1

    def reached_from(self, first: int, stop: int) -> set[int]:
        """Return all that can run from `first` until `stop`, with handlers that do not guard `stop`."""
        waiting, seen = [first], {stop}
        while waiting:
            if (n := waiting.pop()) not in seen:
                seen.add(n)
                handler = self._handler_of.get(n)
                waiting += self.following(n)
                waiting += [] if handler in (None, self._handler_of.get(stop)) else [handler or 0]
        return seen - {stop}

    def guarded_by(self, handler: int) -> set[int]:
        """Return the instructions whose exceptions reach `handler`, perhaps by way of others."""
        found, handlers = set[int](), {handler}
        while more := {n for n, target in self._handler_of.items() if target in handlers} - found:
            found |= more
            handlers |= more
        return found

    def _loop_after(self, n: int) -> int:
        return next(k for k in itertools.count(n) if self.instructions[k].opname in ("FOR_ITER", "GET_ANEXT"))

    def end_of_comprehension(self, n: int) -> int:
        """Return where an inlined comprehension gives back the variable that instruction `n` sets aside."""
        name = self.instructions[n].argval
        rest = range(self.following(self._loop_after(n))[-1], len(self.instructions))
        return next((k for k in rest if ("STORE", name) in variables_of(self.instructions[k])), n)

    def _comprehension(self, n: int) -> Iterator[int]:
        """Yield its instructions, and those that give its variables back after an exception."""
        inside = range(n, self.end_of_comprehension(n) + 1)
        # A global that `:=` assigns is set aside too, to no effect.
        assignment = "STORE_GLOBAL", self.instructions[n].argval
        if any((self.instructions[k].opname, self.instructions[k].argval) == assignment for k in inside):
            return
        yield from inside
        if (handler := self._handler_of.get(self._loop_after(n))) is not None:
            yield from itertools.takewhile(self.following, itertools.count(handler))

    def targets(self, n: int) -> Iterator[str]:
        """Yield the variables that the `for` of instruction `n` sets."""
        for instruction in self.instructions[n + 1 :]:
            if not instruction.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_ARG")):
                return
            # From Python 3.13, one instruction may store the last target and begin the body.
            for action, name in variables_of(instruction):
                if action != "STORE":
                    return
                yield name

    def following(self, n: int) -> list[int]:
        instruction = self.instructions[n]
        target = [self.at(instruction.argval)] if instruction.opcode in _JUMPS else []
        return target if instruction.opname in (*_ALWAYS_JUMP, *_ENDS) else [n + 1, *target]

    def next_work(self, n: int) -> dis.Positions | str | None:
        """Return the place of the first instruction from `n` on that names something or chooses a way.

        If a constant other than `None` is returned before that, return its text.
        """
        for _ in self.instructions:
            instruction, following = self.instructions[n], self.following(n)
            if instruction.opcode in NAMING or len(following) > 1:
                return instruction.positions
            if not following:
                last = self.instructions[n - (instruction.opname == "RETURN_VALUE")]
                return repr(last.argval) if last.opname in _CONSTANTS and last.argval is not None else None
            (n,) = following
        return None


@functools.lru_cache(maxsize=256)
def _listed(code: CodeType) -> _Listing:
    return _Listing(code)


def running(frame: FrameType) -> str:
    """Name the instruction that `frame` is in."""
    listing = _listed(frame.f_code)
    return listing.instructions[listing.at(frame.f_lasti)].opname


def _is_comprehension(code: object) -> TypeGuard[CodeType]:
    return isinstance(code, CodeType) and code.co_name in _COMPREHENSIONS


def around(frame: FrameType) -> FrameType | None:
    """If `frame` is a comprehension's, return the frame that the comprehension is written in."""
    return frame.f_back if _is_comprehension(frame.f_code) else None


def private_variables(frame: FrameType) -> frozenset[str]:
    """Return the variables of the comprehensions that `frame` is in. They hide others of their names."""
    if _is_comprehension(code := frame.f_code):
        return frozenset(code.co_varnames + code.co_cellvars)
    # Only an inlined comprehension gives a module such variables, and a module can be long.
    if not code.co_varnames:
        return frozenset()
    return _listed(code).private_at(_listed(code).at(frame.f_lasti))


def in_for(frame: FrameType) -> bool:
    """Whether `frame` is taking an item for the `for` of a statement or a comprehension."""
    listing = _listed(frame.f_code)
    if running(frame) != "FOR_ITER":
        return False
    # Python 3.14 writes out tuple(), any() and all() of a generator expression as loops.
    return listing.instructions[listing.at(frame.f_lasti) + 1].opname not in ("LIST_APPEND", "TO_BOOL")


@functools.lru_cache(maxsize=1024)
def _body(code: CodeType, here: int) -> dict[int, dis.Instruction]:
    listing = _listed(code)
    instruction = listing.instructions[here]
    if instruction.opname == "FOR_ITER":
        places = listing.reached_from(here + 1, stop=here)
    elif instruction.positions in listing.handlers:
        places = listing.guarded_by(listing.handlers[instruction.positions] - 1)
    else:
        return dict(enumerate(listing.instructions))
    return {n: listing.instructions[n] for n in sorted(places)}


@functools.lru_cache(maxsize=1024)
def _names_in_body(code: CodeType, here: int) -> tuple[Names, frozenset[str]]:
    body, private_at = _body(code, here), _listed(code).private_at
    stored = {
        name
        for n, instruction in body.items()
        for action, name in variables_of(instruction)
        if action == "STORE" and name not in private_at(n) - private_at(here)
    }
    return names_among(body.values(), code.co_freevars), frozenset(stored)


def names_in_body(frame: FrameType) -> tuple[Names, frozenset[str]]:
    """Return the names in the `for` or `with` block that `frame` is entering, and the variables that it sets.

    If it is entering neither, they are those of all its code.
    """
    return _names_in_body(frame.f_code, _listed(frame.f_code).at(frame.f_lasti))


def _reads(instructions: Iterable[dis.Instruction], skipped: Container[CodeType]) -> set[tuple[str, str]]:
    found, holder = set[tuple[str, str]](), ""
    for each in (i for i in instructions if i.opname not in ("EXTENDED_ARG", "COPY")):
        name = next((name for action, name in list(variables_of(each))[-1:] if action == "LOAD"), "")
        if each.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"):
            found.add(("", name))
        elif isinstance(each.argval, CodeType):
            found |= reads_in(each.argval, skipped)
        elif each.opname in ("LOAD_ATTR", "LOAD_CONST") and isinstance(each.argval, str) and holder:
            found.add((holder, name := each.argval))
        holder = name
    return found


def reads_in(code: CodeType | FrameType, skipped: Container[CodeType]) -> set[tuple[str, str]]:
    """Return what some code reads, or the block that a frame is entering, apart from `skipped` functions.

    `s.dt` and `s["dt"]` give ("s", "dt"), and a variable `dt` that other functions can set gives ("", "dt").
    """
    if isinstance(code, FrameType):
        return _reads(_body(code.f_code, _listed(code.f_code).at(code.f_lasti)).values(), skipped)
    return set() if code in skipped else _reads(_listed(code).instructions, skipped)


@functools.lru_cache(maxsize=1024)
def identity_tests(code: CodeType) -> dict[str, Line]:
    """Return the variables and attributes that are compared with `is True` or `is False`, and where."""
    found = {}
    instructions = [i for i in _listed(code).instructions if i.opname not in ("EXTENDED_ARG", "COPY")]
    for subject, constant, test in zip(instructions, instructions[1:], instructions[2:]):
        if test.opname == "IS_OP" and constant.opname == "LOAD_CONST" and type(constant.argval) is bool:
            names = subject.argval if isinstance(subject.argval, tuple) else [subject.argval]
            if subject.opcode in NAMING and test.positions and test.positions.lineno:
                found[names[-1]] = Line(code.co_filename, test.positions.lineno)
    return found


@functools.lru_cache(maxsize=256)
def _loop_variables(code: CodeType, private: frozenset[str]) -> frozenset[str]:
    listing = _listed(code)
    loops = [n for n, instruction in enumerate(listing.instructions) if instruction.opname == "FOR_ITER"]
    return frozenset(
        name for n in loops for name in listing.targets(n) if name not in listing.private_at(n) - private
    )


def loop_variables(frame: FrameType) -> frozenset[str]:
    """Return the targets of the `for` statements in `frame`, and of the comprehensions that it is in."""
    own = _loop_variables(frame.f_code, private_variables(frame))
    return own if (outer := around(frame)) is None else own | loop_variables(outer)


@functools.lru_cache(maxsize=256)
def incremented_attributes(code: CodeType) -> frozenset[str]:
    return frozenset(incremented(_listed(code).instructions))


def _subscripts(instructions: Iterable[dis.Instruction]) -> Iterator[tuple[str, bool]]:
    path = ""
    # The types of the constants that are on the stack, above the object at `path`.
    index: list[type] = []
    for instruction in instructions:
        name, argument = instruction.opname, instruction.argval
        if _is_comprehension(argument):
            found = _subscripts(_listed(argument).instructions)
            yield from (each for each in found if each[0].partition(".")[0] not in argument.co_varnames)
        elif path and (name, len(index)) in (("STORE_SUBSCR", 1), ("STORE_SLICE", 2)):
            yield path, True
        elif path and (name == "BINARY_SUBSCR" or instruction.argrepr == "[]") and index == [int]:
            yield path, False
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            index.append(type(argument))
        elif name in ("BUILD_SLICE", "BUILD_TUPLE") and 0 < argument <= len(index):
            index[-argument:] = [object]
        elif name == "LOAD_ATTR" and path and not index:
            path += "." + argument
        elif name != "EXTENDED_ARG":
            loaded = [variable for action, variable in variables_of(instruction) if action == "LOAD"]
            path, index = loaded[-1] if loaded else "", []


def subscripts_in_loop(frame: FrameType) -> Iterator[tuple[str, bool]]:
    """Yield each `a.b[constant]` in the body of the `for` statement that `frame` is in.

    The flag says whether it is assigned to. One that is only read counts if its index is an integer.
    """
    if running(frame) != "FOR_ITER":
        return
    listing = _listed(frame.f_code)
    here = listing.at(frame.f_lasti)
    body = _body(frame.f_code, here)
    for private, part in itertools.groupby(body, lambda n: listing.private_at(n) - listing.private_at(here)):
        found = _subscripts(body[n] for n in part)
        yield from (each for each in found if each[0].partition(".")[0] not in private)


def _function_reads(instruction: dis.Instruction, name: str, code: CodeType) -> bool:
    """Whether the instruction makes a function that uses a variable of `code`."""
    inner = instruction.argval
    if not isinstance(inner, CodeType):
        return False
    return name in (inner.co_freevars if code.co_flags & inspect.CO_OPTIMIZED else names_in(inner).globals)


def read_later(frame: FrameType, name: str, after_call: bool = False) -> bool:
    """Whether the variable may be read before it is set again, once the present block, loop or call ends."""
    listing = _listed(frame.f_code)
    here = listing.at(frame.f_lasti)
    waiting, seen = [here + 1] if after_call else listing.following(here)[-1:], set()
    while waiting:
        n = waiting.pop()
        if n in seen:
            continue
        seen.add(n)
        instruction = listing.instructions[n]
        if (
            instruction.opname == "LOAD_FAST_AND_CLEAR"
            and instruction.argval == name
            and name in listing.private_at(n)
        ):
            waiting += listing.following(listing.end_of_comprehension(n))
            continue
        uses = [action for action, used in variables_of(instruction) if used == name]
        if uses[:1] == ["LOAD"] or _function_reads(instruction, name, frame.f_code):
            return True
        if not uses:
            waiting += listing.following(n)
    outer = around(frame)
    return (
        outer is not None
        and name not in private_variables(frame)
        and read_later(outer, name, after_call=True)
    )


def _lasting_functions(instructions: Iterable[dis.Instruction]) -> Iterator[dis.Instruction]:
    """Leave out comprehensions, which have ended, but not the functions that they have made."""
    for instruction in instructions:
        if _is_comprehension(instruction.argval):
            yield from _lasting_functions(_listed(instruction.argval).instructions)
        elif isinstance(instruction.argval, CodeType):
            yield instruction


def read_elsewhere(frame: FrameType, name: str, body: Names) -> bool:
    """Whether other functions can see a variable that a body sets."""
    listing = _listed(frame.f_code)
    before = listing.instructions[: listing.at(frame.f_lasti)]
    made = [i for i in _lasting_functions(before) if _function_reads(i, name, frame.f_code)]
    return name in body.changed or any(i.argval not in body.functions for i in made)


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


def looks_up(frame: FrameType) -> bool:
    """Whether `frame` may be searching a set or a dict, and is not building one."""
    return not running(frame).startswith(("BUILD_", "STORE_", "MAP_ADD", "SET_"))
