"""The control flow of one LLVM function, read from its text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

NAME = r'%(?:"[^"]*"|[\w.$-]+)'
#: An instruction that sees what other threads write meanwhile.
OBSERVES = r"atomicrmw|cmpxchg|load volatile|@\S*atomic"

#: The text of each basic block, by its label.
Blocks = Mapping[str, str]


def _successors(block: str) -> list[str]:
    return re.findall(rf"label ({NAME})", block)


def blocks_of(function: str) -> Blocks:
    """Put each block that can run after all that can run before it, loops aside. LLVM has any order."""
    body = function.partition("{\n")[2]
    unseen = {"%" + re.split(r":\s", block)[0]: block for block in body.split("\n\n")}
    finished: list[tuple[str, str]] = []
    waiting = [(next(iter(unseen)), "")]
    while waiting:
        label, visited = waiting.pop()
        if visited:
            finished.append((label, visited))
        elif block := unseen.pop(label, ""):
            waiting += [(label, block), *((after, "") for after in _successors(block))]
    return dict(reversed(finished))


def loops_of(blocks: Blocks) -> Iterator[Blocks]:
    """Yield the blocks of each loop. It is found by its jump back: one that only waits has no phi."""
    place = {label: n for n, label in enumerate(blocks)}
    before: dict[str, list[str]] = {label: [] for label in blocks}
    for label, block in blocks.items():
        for after in _successors(block):
            before[after].append(label)
    for head in blocks:
        if waiting := [label for label in before[head] if place[label] >= place[head]]:
            body = {head: blocks[head]}
            while waiting:
                if (label := waiting.pop()) not in body:
                    body[label] = blocks[label]
                    waiting += before[label]
            yield body


def polls(loop: Blocks) -> bool:
    """Whether a loop ends on what an atomic operation in it has seen, and so may wait for another thread."""
    definitions = dict(re.findall(rf"^\s+({NAME}) = (.*)", "\n".join(loop.values()), re.M))

    def sources(text: str) -> set[str]:
        found, waiting = set[str](), re.findall(NAME, text)
        while waiting:
            if (name := waiting.pop()) in definitions and name not in found:
                found.add(name)
                waiting += re.findall(NAME, definitions[name])
        return found

    def retries(name: str) -> bool:
        # A swap that expects what it last saw needs no other thread. Numba's atomic `max` is one.
        swap = re.match(r"cmpxchg [^,]+, ([^,]+)", definitions[name])
        return swap is not None and name in sources(swap[1])

    exits = (block for block in loop.values() if not loop.keys() >= set(_successors(block)))
    conditions = " ".join(re.findall(r"^\s+(?:br|switch) (.*)", "\n".join(exits), re.M))
    return any(re.search(OBSERVES, definitions[name]) and not retries(name) for name in sources(conditions))
