"""The footprint of a launch: each access as a function of the thread, with its guard, or unknown."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from numgraph._kernel.affine import AXES, Box, Flow, Form, Values, hull, number
from numgraph._kernel.normal import CHECK
from numgraph._llvm import flow
from numgraph._llvm.model import Function, Instruction
from numgraph._llvm.passes import size_of
from numgraph._llvm.writer import Value

#: A loop whose length is not known is taken to make so many passes.
GUESSED_PASSES = 1000
#: An atom that can move an address by more than this says nothing about it.
_FARTHEST = 2**61


class Access(NamedTuple):
    """A thread in `box` may touch `size` bytes at `offset + strides · thread + the sum of some steps`."""

    slot: int
    size: int
    written: bool
    #: Whether it is an atomic addition of integers whose result is not used, so that its order cannot show.
    commutes: bool
    box: Box
    #: `None` if it may be anywhere in the array.
    offset: int | None
    strides: tuple[int, int, int]
    #: What else the address depends on: up to `count - 1` times each `stride`, as (stride, count).
    steps: tuple[tuple[int, int], ...]
    #: How often one thread makes it.
    weight: int
    #: The number of the last bounds check before it, which tells where it is in the source.
    check: int = -1


class Footprint(NamedTuple):
    accesses: tuple[Access, ...]
    #: No thread outside it has any effect. `None` if no thread has.
    active: Box | None
    #: How many instructions a thread runs, and how many of them are float64 arithmetic. These are estimates.
    operations: int
    doubles: int
    #: How many of the instructions are in loops whose length is a guess.
    guessed: int = 0


class Pointer(NamedTuple):
    """An address that is `slot` plus each index times its factor, and that memory operations use as it is."""

    value: Value
    slot: int
    indices: tuple[tuple[int, Value], ...]
    #: The instructions that have it as an operand, each with the loads, stores and atomics that it leads to.
    uses: tuple[tuple[Instruction, tuple[Instruction, ...]], ...]


def moved_type(operation: Instruction) -> str:
    """Return the type that a load, a store or an atomic operation moves."""
    if operation.opcode == "store":
        return operation.operands[0].type
    return operation.operands[1].type if operation.opcode == "cmpxchg" else operation.type


def _operations(
    user: Instruction, name: str, users: Mapping[str, list[Instruction]], depth: int = 8
) -> list[Instruction] | None:
    """Return the memory operations that a use of a pointer stands for, or `None` if it may do more."""
    if user.opcode in ("phi", "select") and depth:
        found = [_operations(later, user.value.name, users, depth - 1) for later in users[user.value.name]]
        return None if None in found else [each for group in found for each in group or ()]
    known = user.opcode in ("load", "store", "atomicrmw", "cmpxchg") or user.callee.startswith("nvvm.atomic.")
    places = [n for n, operand in enumerate(user.operands) if operand.name == name]
    return [user] if known and places == [user.opcode == "store"] else None


def pointers_into(
    slot: int, parameter: Value, users: Mapping[str, list[Instruction]]
) -> list[Pointer] | None:
    """Follow a parameter through every step that moves it. Return `None` if it goes anywhere else."""
    found, waiting = [], [Pointer(parameter, slot, (), ())]
    while waiting:
        pointer, uses = waiting.pop(), []
        for user in dict.fromkeys(users.get(pointer.value.name, ())):
            if user.opcode == "getelementptr" and len(user.operands) == 2 and user.operands[1].type == "i64":
                step = size_of(user.target), user.operands[1]
                waiting.append(Pointer(user.value, slot, (*pointer.indices, step), ()))
            elif (operations := _operations(user, pointer.value.name, users)) is None:
                return None
            else:
                uses.append((user, tuple(operations)))
        found += [pointer._replace(uses=tuple(uses))] if uses else []
    return found


class Analysis:
    """What the threads of a box can do in a function."""

    def __init__(self, function: Function, block: tuple[int, ...], box: Box) -> None:
        self.function, self.flow = function, Flow(function, block)
        self._values: dict[Box, Values] = {}
        #: The threads that may reach each block, and the bounds checks that all of them have passed by then.
        self.boxes: dict[str, Box] = {}
        self.checks: dict[str, frozenset[Instruction]] = {}
        arriving: dict[str, list[tuple[Box, frozenset[Instruction]]]] = defaultdict(list)
        arriving[self.flow.order[0]].append((box, frozenset()))
        for label in (label for label in self.flow.order if label in arriving):
            self.boxes[label] = hull(box for box, _ in arriving[label])
            self.checks[label] = frozenset.intersection(*(checks for _, checks in arriving[label]))
            passed = self.checks[label].union(each for each in function.blocks[label] if each.callee == CHECK)
            for target, part in self._jumps(label):
                if target not in self.boxes:
                    self.flow.edges[label, target] = hull([part, self.flow.edges.get((label, target), part)])
                    arriving[target].append((part, passed))

    def values(self, box: Box) -> Values:
        if box not in self._values:
            self._values[box] = Values(self.flow, box)
        return self._values[box]

    def _jumps(self, label: str) -> Iterator[tuple[str, Box]]:
        last, box = self.function.blocks[label][-1], self.boxes[label]
        if last.opcode == "br" and len(last.operands) == 3:
            for target, truth in zip(last.operands[1:], (True, False)):
                if part := self.values(box).where(last.operands[0], truth, box):
                    yield target.name, part
        elif last.opcode == "switch":
            values, (tested, default, *cases) = self.values(box), last.operands
            rest: Box | None = box
            for case, target in zip(cases[::2], cases[1::2]):
                if part := values.equal(tested, case, True, box):
                    yield target.name, part
            # Each case can shave an end off the box, so they are tried upwards and then downwards.
            ordered = sorted(cases[::2], key=lambda case: flow.literal(case) or 0)
            for case in (*ordered, *ordered[::-1]):
                rest = rest and values.equal(tested, case, False, rest)
            if rest:
                yield default.name, rest
        else:
            yield from ((target, box) for target in flow.successors(self.function.blocks[label]))

    def weight(self, label: str) -> int:
        trips = [self.flow.trips[head] for head, loop in self.flow.loops.items() if label in loop]
        # One guess serves a whole nest, since LLVM makes two loops of a `while` with two ways back.
        return math.prod(filter(None, trips)) * (1 if all(trips) else GUESSED_PASSES)

    def _before(self, user: Instruction, label: str) -> list[Instruction]:
        """Return the bounds checks of a block that come before a use of a pointer."""
        block = self.function.blocks[label]
        own = block[: block.index(user)] if user in block and user.opcode != "phi" else block
        return [each for each in own if each.callee == CHECK]

    def _last_check(self, user: Instruction, label: str) -> int:
        """LLVM may sink an access below a branch, into a block that has no check of its own."""
        checks = self._before(user, label)[-1:] or self.checks[label]
        return max((flow.literal(check.operands[2]) or 0 for check in checks), default=-1)

    def _bounded(self, address: Form, values: Values, user: Instruction, label: str) -> Form:
        """Use what bounds checks say of indices that come from data or from a loop."""
        checks = [*sorted(self.checks[label], key=lambda each: each.operands), *self._before(user, label)]
        for check in checks:
            index, size = values.of(check.operands[0]), flow.literal(check.operands[1])
            if not size or not index.terms or not index.terms.keys().isdisjoint(AXES):
                continue
            atom, own_factor = next(iter(index.terms.items()))
            factor = address.terms.get(atom, 0) // own_factor
            matches = all(address.terms.get(name) == factor * each for name, each in index.terms.items())
            if matches and (index.low < 0 or index.high >= size):
                within = values.atom(f"{check.operands[0].name} below {size}", 0, size - 1)
                address = values.sum((1, address), (-factor, index), (factor, within))
        return address

    def accesses(
        self, pointer: Pointer, users: Mapping[str, list[Instruction]]
    ) -> Iterator[tuple[Instruction, Access]]:
        """Yield each load, store or atomic operation that a pointer leads to, with what it may touch."""
        for user, operations in pointer.uses:
            # A phi uses its operand at the end of the block that it comes from.
            pairs = zip(user.operands[::2], user.operands[1::2]) if user.opcode == "phi" else ()
            labels = [source.name for value, source in pairs if value == pointer.value] or [
                self.flow.home[user]
            ]
            for label in (label for label in labels if label in self.boxes):
                values = self.values(box := self.boxes[label])
                address = values.sum((1, number(0)), *((n, values.of(index)) for n, index in pointer.indices))
                if not address.terms.keys() <= set(AXES):
                    address = self._bounded(address, values, user, label)
                others = [(n, *values.ranges[atom]) for atom, n in address.terms.items() if atom not in AXES]
                steps = tuple(sorted((abs(n), high - low + 1) for n, low, high in others))
                offset = address.constant + sum(min(n * low, n * high) for n, low, high in others)
                x, y, z = (address.terms.get(axis, 0) for axis in AXES)
                reach = sum(stride * count for stride, count in steps) + sum(
                    abs(n) * r[1] for n, r in zip((x, y, z), box)
                )
                known = abs(offset) + reach < _FARTHEST
                for each in operations:
                    adds = each.opcode == "atomicrmw" and each.flags[-1] in ("add", "sub")
                    yield (
                        each,
                        Access(
                            pointer.slot,
                            size_of(moved_type(each)),
                            each.opcode != "load",
                            adds and not users.get(each.value.name),
                            box,
                            offset if known else None,
                            (x, y, z),
                            steps,
                            self.weight(self.flow.home[each]),
                            self._last_check(user, label),
                        ),
                    )


def _has_effect(instruction: Instruction) -> bool:
    if instruction.opcode == "ret":
        return instruction.operands[0].name != "0"
    if instruction.opcode == "call":
        return (instruction.type == "void" and not instruction.callee.startswith("llvm.lifetime")) or any(
            operand.type == "ptr" for operand in instruction.operands if "lifetime" not in instruction.callee
        )
    return instruction.opcode in ("store", "atomicrmw", "cmpxchg")


def price(instruction: Instruction) -> int:
    """Guess how many instructions of a GPU it becomes."""
    if instruction.callee.startswith("__nv_"):
        return 1 if instruction.callee.endswith("_rn") else 25
    if (
        instruction.opcode in ("phi", "bitcast", "extractvalue", "sext", "zext", "trunc")
        or instruction.type == "void"
    ):
        return instruction.opcode == "store"
    return 12 if instruction.opcode in ("fdiv", "sdiv", "udiv", "srem", "urem", "call") else 1


def footprint_of(
    function: Function, slots: Mapping[int, Value], written: frozenset[int], block: tuple[int, ...], box: Box
) -> Footprint:
    """`function` is specialised for one launch. `slots` has its pointers, of which some may be `written`."""
    analysis, users = Analysis(function, block, box), function.users()
    reached = {label: function.blocks[label] for label in analysis.boxes}
    boxes = [analysis.boxes[label] for label, body in reached.items() if any(map(_has_effect, body))]
    accesses: list[Access] = []
    for slot, parameter in slots.items():
        if (pointers := pointers_into(slot, parameter, users)) is None:
            accesses.append(Access(slot, 1, slot in written, False, box, None, (0, 0, 0), (), 1))
        accesses += (access for pointer in pointers or () for _, access in analysis.accesses(pointer, users))
    prices = [
        (each, analysis.weight(label) * price(each)) for label, body in reached.items() for each in body
    ]
    doubles = sum(
        n for each, n in prices if each.type == "double" and each.opcode in ("call", "fdiv", "fmul")
    )
    endless = [loop for head, loop in analysis.flow.loops.items() if not analysis.flow.trips[head]]
    guessed = sum(n for each, n in prices if any(analysis.flow.home[each] in loop for loop in endless))
    active = hull(boxes) if boxes else None
    return Footprint(tuple(accesses), active, sum(n for _, n in prices), doubles, guessed)
