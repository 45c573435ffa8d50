"""What could make a tile differ from a launch: wrong values in its halo, and threads that race."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

from numgraph._kernel.affine import AXES
from numgraph._kernel.footprints import Analysis
from numgraph._llvm import flow
from numgraph._llvm.model import Function, Instruction
from numgraph._llvm.writer import Value

#: A modulus, and a factor for each axis. All cells that pass some test have the same sum, modulo the first.
Colouring = tuple[int, int, int, int]


def uniform_values(function: Function, varying: Collection[Value]) -> set[str]:
    """Name the values that are the same for every cell, in a function with no loop."""
    found = {each.name for each in function.parameters if each not in varying}
    for each in (each for label in flow.in_order(function) for each in function.blocks[label]):
        pure = each.name and each.opcode not in ("phi", "load", "alloca")
        pure = pure and not (each.opcode == "call" and any(value.type == "ptr" for value in each.operands))
        if pure and all(value.name in found or value.name[0] != "%" for value in each.operands):
            found.add(each.value.name)
    return found


def tainted(function: Function, loads: Collection[Instruction]) -> set[str]:
    """Name the values and the blocks that depend on these loads, in a function with no loop."""
    order, found = flow.in_order(function), set[str]()
    definitions = function.definitions()
    later: dict[str, set[str]] = {}
    always: dict[str, set[str]] = {}
    for label in reversed(order):
        after = flow.successors(function.blocks[label])
        later[label] = set(after).union(*(later[each] for each in after))
        always[label] = {label} | (set.intersection(*(always[each] for each in after)) if after else set())
    forks = set()

    def local(pointer: Value) -> bool:
        return any(definitions[name].opcode == "alloca" for name in flow.sources([pointer.name], definitions))

    for label in order:
        for each in function.blocks[label]:
            names = [value.name for value in each.operands if value.type != "label" or each.opcode == "phi"]
            depends = each in loads or any(name in found or name in forks for name in names)
            if each.name and (depends or (each.opcode == "load" and local(each.operands[0]))):
                found.add(each.name)
            elif depends and each.opcode in ("br", "switch"):
                forks.add(label)
                found |= later[label] - always[label]
    return found


def _implied(
    condition: Value, truth: bool, definitions: Mapping[str, Instruction]
) -> Iterator[tuple[Instruction, bool]]:
    if (source := definitions.get(condition.name)) is None:
        return
    yield source, truth
    names, parts = [value.name for value in source.operands], []
    if source.opcode == ("and" if truth else "or"):
        parts = source.operands
    elif source.opcode == "select" and names[1 + truth] == ("false" if truth else "true"):
        parts = [source.operands[0], source.operands[2 - truth]]
    elif source.opcode == "xor" and names[1] == "true":
        parts, truth = source.operands[:1], not truth
    for part in parts:
        yield from _implied(part, truth, definitions)


def colourings(analysis: Analysis, uniform: Collection[str]) -> dict[str, frozenset[tuple[str, Colouring]]]:
    """Find the tests such as `(i + j) % 2 == colour` that guard each block, and name their outcomes."""
    function, definitions = analysis.function, analysis.flow.definitions

    def colouring(test: Instruction, truth: bool, label: str) -> Colouring | None:
        values = analysis.values(analysis.boxes[label])
        if test.opcode == "trunc":
            gap, modulus = values.of(test.operands[0]), 2
        elif test.opcode == "icmp" and test.flags[-1] in ("eq", "ne") and test.operands[0].type[0] == "i":
            gap, modulus = values.sum(*zip((1, -1), map(values.exact, test.operands))), 0
            # Of two values, the one that is left is known too.
            if truth != (test.flags[-1] == "eq") and (gap.low, gap.high) not in ((0, 1), (-1, 0)):
                return None
        else:
            return None
        free = (n for atom, n in gap.terms.items() if atom not in AXES and atom.rstrip("!") not in uniform)
        x, y, z = (gap.terms.get(axis, 0) for axis in AXES)
        return (modulus, x, y, z) if (modulus := math.gcd(modulus, *free)) > 1 else None

    found: dict[str, frozenset[tuple[str, Colouring]]] = {analysis.flow.order[0]: frozenset()}
    for label in analysis.boxes:
        last = function.blocks[label][-1]
        for n, target in enumerate(flow.successors(function.blocks[label])):
            forks = last.opcode == "br" and len(last.operands) == 3
            tests = _implied(last.operands[0], not n, definitions) if forks else ()
            passed = found[label].union(
                (f"{test.name} {truth}", each)
                for test, truth in tests
                if (each := colouring(test, truth, label))
            )
            found[target] = found.get(target, passed) & passed
    return found
