"""The control flow of one function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from numgraph._llvm.model import Function, Instruction


def successors(block: list[Instruction]) -> list[str]:
    return [operand.name for operand in block[-1].operands if operand.type == "label"]


def in_order(function: Function) -> list[str]:
    """Put each block that can run after all that can run before it, loops aside. LLVM has any order."""
    unseen, finished = dict(function.blocks), []
    waiting = [(next(iter(unseen)), False)]
    while waiting:
        label, visited = waiting.pop()
        if visited:
            finished.append(label)
        elif block := unseen.pop(label, None):
            waiting += [(label, True), *((after, False) for after in successors(block))]
    return finished[::-1]


def loops(function: Function) -> Iterator[dict[str, list[Instruction]]]:
    """Yield the blocks of each loop. It is found by its jump back: one that only waits has no phi."""
    place = {label: n for n, label in enumerate(in_order(function))}
    before: dict[str, list[str]] = {label: [] for label in place}
    for label in place:
        for after in successors(function.blocks[label]):
            before[after].append(label)
    for head in place:
        if waiting := [label for label in before[head] if place[label] >= place[head]]:
            body = {head: function.blocks[head]}
            while waiting:
                if (label := waiting.pop()) not in body:
                    body[label] = function.blocks[label]
                    waiting += before[label]
            yield body


def sources(names: Iterable[str], definitions: Mapping[str, Instruction]) -> set[str]:
    """Return those of `definitions` that the values are, or are computed from."""
    found, waiting = set[str](), list(names)
    while waiting:
        if (name := waiting.pop()) in definitions and name not in found:
            found.add(name)
            waiting += (operand.name for operand in definitions[name].operands)
    return found
