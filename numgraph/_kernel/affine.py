"""The integers of a kernel as linear functions of the thread, for the threads in a box.

Whatever is not linear there is an atom, of which only the range is known. A form is exact modulo 2⁶⁴.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from numgraph._kernel.normal import DIVMOD
from numgraph._llvm import flow
from numgraph._llvm.model import Function, Instruction
from numgraph._llvm.writer import Value

#: The least and the greatest value.
Range = tuple[int, int]
#: A range of the thread's global index along x, y and z.
Box = tuple[Range, Range, Range]

AXES = ("x", "y", "z")
#: No thread lives to make so many passes of one loop.
_MOST_PASSES = 2**36
_MOST_DEPTH = 100
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def range_of_type(type_: str) -> Range:
    bits = int(type_[1:]) if type_[0] == "i" else 64
    return (0, 1) if bits == 1 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def hull(boxes: Iterable[Box]) -> Box:
    x, y, z = ((min(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*boxes))
    return x, y, z


def meet(a: Box, b: Box) -> Box | None:
    x, y, z = common = [(max(p[0], q[0]), min(p[1], q[1])) for p, q in zip(a, b)]
    return (x, y, z) if all(low <= high for low, high in common) else None


def volume(box: Box) -> int:
    return math.prod(high - low + 1 for low, high in box)


class Form(NamedTuple):
    """`constant` plus each atom times its factor. The atoms in `AXES` are the thread's global index."""

    terms: Mapping[str, int]
    constant: int
    low: int
    high: int


def number(value: int) -> Form:
    return Form({}, value, value, value)


class Flow:
    """What holds of one function whatever the threads: its definitions, its loops and known values."""

    def __init__(self, function: Function, block: Iterable[int]) -> None:
        """The function's first six parameters are the thread's global index and its block's index."""
        self.definitions, self.order = function.definitions(), flow.in_order(function)
        self.home = {each: label for label, body in function.blocks.items() for each in body}
        self.loops = {next(iter(loop)): loop for loop in flow.loops(function)}
        self.trips = {head: flow.trip_count(loop) for head, loop in self.loops.items()}
        self.indices = {p.name: axis for p, axis in zip(function.parameters, AXES)}
        self.blocks = {p.name: pair for p, pair in zip(function.parameters[3:], zip(AXES, block))}
        #: The threads that may take each jump forward. It is filled in program order.
        self.edges: dict[tuple[str, str], Box] = {}


class Values:
    def __init__(self, function: Flow, box: Box) -> None:
        self.function, self.box = function, box
        self.ranges: dict[str, Range] = dict(zip(AXES, box))
        self._known: dict[str, Form] = {}
        #: The dividend and the divisor of each atom that is a quotient.
        self._quotients: dict[str, tuple[Form, int]] = {}
        self._depth = 0

    def atom(self, name: str, low: int, high: int) -> Form:
        self.ranges[name] = low, high
        return number(low) if low == high else Form({name: 1}, 0, low, high)

    def _index(self, atom: str) -> Form:
        return Form({atom: 1}, 0, *self.ranges[atom])

    def sum(self, *parts: tuple[int, Form]) -> Form:
        terms: dict[str, int] = {}
        for factor, form in parts:
            for atom, own in form.terms.items():
                terms[atom] = terms.get(atom, 0) + factor * own
        terms = {atom: factor for atom, factor in terms.items() if factor}
        constant = sum(factor * form.constant for factor, form in parts)
        # The atoms bound it, and so do the parts. A remainder is known better than its atoms show.
        ends = [sorted(factor * end for end in self.ranges[atom]) for atom, factor in terms.items()]
        given = [sorted((factor * form.low, factor * form.high)) for factor, form in parts]
        low = max(constant + sum(end[0] for end in ends), sum(end[0] for end in given))
        return Form(
            terms, constant, low, min(constant + sum(end[1] for end in ends), sum(end[1] for end in given))
        )

    def exact(self, value: Value) -> Form:
        """Return a form that equals the value as a signed number, and not only modulo 2⁶⁴."""
        form, (least, most) = self.of(value), range_of_type(value.type)
        return form if least <= form.low and form.high <= most else self.atom(value.name + "!", least, most)

    def of(self, value: Value) -> Form:
        if (literal := flow.literal(value)) is not None:
            return number(literal)
        if value.name not in self._known:
            self._depth += 1
            found = self._evaluate(value) if self._depth < _MOST_DEPTH else None
            self._depth -= 1
            least, most = range_of_type(value.type)
            if found is None or (value.type != "i64" and not least <= found.low <= found.high <= most):
                found = self.atom(value.name, least, most)
            self._known[value.name] = found
        return self._known[value.name]

    def _divmod(self, x: Form, by: int) -> tuple[Form, Form]:
        # Of `column + width * row`, the quotient is the row.
        whole = {atom: factor // by for atom, factor in x.terms.items() if factor % by == 0}
        rows = self.sum(*((factor, self._index(atom)) for atom, factor in whole.items()))
        rest = self.sum((1, x), (-by, rows))
        if (more := rest.low // by) == rest.high // by:
            return self.sum((1, rows), (more, number(1))), self.sum((1, rest), (-by * more, number(1)))
        name = f"{sorted(x.terms.items())}{x.constant:+}//{by}"
        self._quotients[name] = x, by
        quotient = self.atom(name, *self.ranges.get(name, (x.low // by, x.high // by)))
        rest = self.sum((1, x), (-by, quotient))
        return quotient, rest._replace(low=max(rest.low, 0), high=min(rest.high, by - 1))

    def _evaluate(self, value: Value) -> Form | None:
        function = self.function
        if value.name in function.indices:
            return self._index(function.indices[value.name])
        if value.name in function.blocks:
            axis, size = function.blocks[value.name]
            return self._divmod(self._index(axis), size)[0]
        if (source := function.definitions.get(value.name)) is None or value.type[0] != "i":
            return None
        if value.type == "i1":
            truth = self.truth(value)
            return None if truth is None else number(truth)
        if source.opcode == "phi":
            return self._phi(source)
        if source.opcode == "select":
            truth = self.truth(source.operands[0])
            return self._either(
                source, source.operands[1:] if truth is None else [source.operands[2 - truth]]
            )
        if source.opcode == "extractvalue":
            call = function.definitions.get(source.operands[0].name)
            if call and call.opcode == "freeze":
                call = function.definitions.get(call.operands[0].name)
            if call and call.callee == DIVMOD and (by := flow.literal(call.operands[1]) or 0) > 0:
                # A sum that has wrapped keeps its remainder by a power of two.
                rest = source.suffix == ", 1"
                x = (self.of if rest and by & (by - 1) == 0 else self.exact)(call.operands[0])
                return self._divmod(x, by)[rest]
            return None
        if source.operands and all(operand.type[0] == "i" for operand in source.operands):
            return self._operation(source, *source.operands)
        return None

    def _operation(self, source: Instruction, x: Value, y: Value | None = None, *_: Value) -> Form | None:
        opcode = source.callee.removeprefix("llvm.").partition(".")[0] or source.opcode
        if y is None:
            a = self.exact(x)
            if opcode == "sext" and x.type == "i1":
                return self.sum((-1, a))
            if opcode == "zext" and a.low < 0:
                return self.atom(source.value.name, 0, 2 ** int(x.type[1:]) - 1)
            return a if opcode in ("sext", "zext", "trunc", "freeze") else None
        if opcode == "abs":
            a = self.exact(x)
            if a.low >= 0 or a.high <= 0:
                return self.sum((1 if a.low >= 0 else -1, a))
            return self.atom(source.value.name, 0, max(-a.low, a.high))
        if opcode in ("add", "sub") or (opcode == "or" and "disjoint" in source.flags):
            return self.sum((1, self.of(x)), (-1 if opcode == "sub" else 1, self.of(y)))
        a, b, by = self.exact(x), self.exact(y), flow.literal(y)
        if source.callee.startswith("llvm.usub.sat") and min(a.low, b.low) >= 0:
            # LLVM writes `i - 1 if i else 0` so.
            a, b, opcode = self.sum((1, a), (-1, b)), number(0), "smax"
        if opcode in ("smin", "smax") or (opcode in ("umin", "umax") and min(a.low, b.low) >= 0):
            pick, gap = min if "min" in opcode else max, self.sum((1, a), (-1, b))
            if gap.low >= 0 or gap.high <= 0:
                return a if (gap.low >= 0) == (pick is max) else b
            return self.atom(source.value.name, pick(a.low, b.low), pick(a.high, b.high))
        if by is None:
            return None
        shifts = 0 <= by < int(x.type[1:])
        if opcode == "mul" or (opcode == "shl" and shifts):
            return self.sum((by if opcode == "mul" else 2**by, self.of(x)))
        if opcode == "xor" and by == -1:
            return self.sum((-1, self.of(x)), (-1, number(1)))
        if opcode in _BITWISE and a.low == a.high:
            return number(_BITWISE[opcode](a.low, by))
        if opcode == "lshr" and shifts and by and a.high < 0:
            return self._divmod(self.sum((1, a), (1, number(2 ** int(x.type[1:])))), 2**by)[0]
        if opcode == "and" and by > 0:
            rest = self._divmod(self.of(x), by + 1)[1]
            return rest if by & (by + 1) == 0 else self.atom(source.value.name, 0, by)
        if shifts and (opcode == "ashr" or (opcode == "lshr" and a.low >= 0)):
            return self._divmod(a, 2**by)[0]
        if opcode in ("udiv", "sdiv", "urem", "srem") and a.low >= 0 and by > 0:
            return self._divmod(a, by)["rem" in opcode]
        return None

    def _either(self, source: Instruction, values: list[Value]) -> Form | None:
        forms = [self.of(value) for value in values]
        if not forms:
            return None
        if all(form[:2] == forms[0][:2] for form in forms):
            return forms[0]._replace(
                low=min(form.low for form in forms), high=max(form.high for form in forms)
            )
        forms = [self.exact(value) for value in values]
        return self.atom(source.value.name, min(form.low for form in forms), max(form.high for form in forms))

    def _phi(self, phi: Instruction) -> Form | None:
        function, label = self.function, self.function.home[phi]
        incoming = {source.name: value for value, source in zip(phi.operands[::2], phi.operands[1::2])}
        if (loop := function.loops.get(label)) is None:
            taken = (source for source in incoming if (source, label) in function.edges)
            return self._either(phi, [incoming[s] for s in taken if meet(function.edges[s, label], self.box)])
        firsts = {value for source, value in incoming.items() if source not in loop}
        laters = {value for source, value in incoming.items() if source in loop}
        add = function.definitions.get(laters.pop().name) if len(firsts) == len(laters) == 1 else None
        if add is None or add.opcode != "add" or add.operands[0] != phi.value:
            return None
        if (step := flow.literal(add.operands[1])) is None:
            return None
        passes = self.atom("passes of " + label, 0, (function.trips[label] or _MOST_PASSES) - 1)
        return self.sum((1, self.of(firsts.pop())), (step, passes))

    def truth(self, condition: Value) -> bool | None:
        """Return what a condition is for every thread in the box, if they agree."""
        possible = [truth for truth in (False, True) if self.where(condition, truth, self.box) is not None]
        return possible[0] if len(possible) == 1 else None

    def where(self, condition: Value, truth: bool, box: Box, depth: int = 8) -> Box | None:
        """Return the part of `box`, which lies in this one, in which a condition may have this truth."""
        if condition.name in ("true", "false"):
            return box if (condition.name == "true") == truth else None
        source = self.function.definitions.get(condition.name)
        if source is None or not depth:
            return box
        opcode, operands = source.opcode, source.operands
        if opcode == "icmp" and operands[0].type[0] == "i" and operands[0].type != "i1":
            return self._compared(
                source.flags[-1], truth, self.exact(operands[0]), self.exact(operands[1]), box
            )
        if opcode == "freeze" or (opcode == "xor" and operands[1].name == "true"):
            return self.where(operands[0], truth == (opcode == "freeze"), box, depth - 1)
        if opcode not in ("select", "and", "or"):
            return box
        if opcode != "select":
            fixed = Value("i1", "false" if opcode == "and" else "true")
            operands = [operands[0], *((operands[1], fixed) if opcode == "and" else (fixed, operands[1]))]
        parts = []
        for first, arm in zip((True, False), operands[1:]):
            part = self.where(operands[0], first, box, depth - 1)
            parts.append(part and self.where(arm, truth, part, depth - 1))
        return hull(filter(None, parts)) if any(parts) else None

    def equal(self, a: Value, b: Value, truth: bool, box: Box) -> Box | None:
        """Return the part of `box` in which two integers may be equal, or may differ."""
        return box if a.type == "i1" else self._compared("eq", truth, self.exact(a), self.exact(b), box)

    def _compared(self, predicate: str, truth: bool, a: Form, b: Form, box: Box) -> Box | None:
        test = predicate[-2:] if truth else _NEGATED[predicate[-2:]]
        if predicate[0] == "u" and min(a.low, b.low) < 0:
            # As unsigned, a negative number is above every other.
            if b.low < 0 or test not in ("lt", "le"):
                return box
            if (rest := self._at_most(self.sum((-1, a)), 0, box)) is None:
                return None
            box = rest
        gap, back = self.sum((1, a), (-1, b)), self.sum((-1, a), (1, b))
        if test == "ne":
            parts = [part for form in (gap, back) if (part := self._at_most(form, -1, box))]
            return hull(parts) if parts else None
        if test == "eq":
            part = self._at_most(gap, 0, box)
            return part and self._at_most(back, 0, part)
        return self._at_most(gap if test[0] == "l" else back, -(test[1] == "t"), box)

    def _at_most(self, form: Form, limit: int, box: Box) -> Box | None:
        if form.low > limit:
            return None
        ranges = self.ranges | dict(zip(AXES, box))
        least = {atom: min(factor * end for end in ranges[atom]) for atom, factor in form.terms.items()}
        room = limit - form.constant - sum(least.values())
        if room < 0:
            return None
        for atom, factor in form.terms.items():
            low, high = ranges[atom]
            width = min(high - low, room // abs(factor))
            ranges[atom] = (low, low + width) if factor > 0 else (high - width, high)
        found: Box | None = ranges["x"], ranges["y"], ranges["z"]
        # A bound on a row's number is one on the flat index.
        for atom in (a for a in form.terms if a in self._quotients and ranges[a] != self.ranges[a]):
            (x, by), (low, high) = self._quotients[atom], ranges[atom]
            found = found and self._at_most(x, (high + 1) * by - 1, found)
            found = found and self._at_most(self.sum((-1, x)), -low * by, found)
        return found
