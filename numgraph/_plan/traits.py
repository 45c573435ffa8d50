"""Whether one real thread may stand for several of a kernel's threads, and with the same bits.

The compiler fuses a product with the addition that uses it, and its choice depends on where the
product is computed and how often it is used. So a kernel is fragile if new surroundings could move or
merge a product: one that is the same at every step, such as `dt * alpha`, or one in a kernel that
computes with a value read after a store, which only a plain launch must assume to have changed it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from numgraph._graph.arrays import ArrayRef
from numgraph._kernel.access import probe
from numgraph._kernel.code import Code
from numgraph._llvm import hostir
from numgraph._plan.flow import NAME, OBSERVES, blocks_of, loops_of, polls
from numgraph._plan.steps import Call

_FLOAT = r"\b(float|double)\b"
_NEEDS_REAL_THREADS = {
    r"nvvm\.barrier|cudaCG": "has barriers of its own",
    r"addrspace\(3\)": "has shared memory of its own",
    r"nvvm\.(shfl|vote|match|bar\.warp)|laneid|activemask|lanemask": "uses warp operations",
    r"nvvm\.membar": "uses memory fences, so its threads may wait for one another",
    r'\basm [^"\n]*"(?!cvt\.|tanh\.)': "uses inline PTX",
}


class Traits(NamedTuple):
    fragile: bool
    #: Whether it has a loop, and so a cost for each thread that is not known.
    loops: bool


def needs_real_threads(code: Code) -> str | None:
    """Say what ties a kernel to real blocks and warps, if anything does."""
    if any(not piece.builtin for piece in code.links):
        return "links other code, which would see the real thread indices"
    if code.options.debug or not (code.options.lto and code.options.opt):
        return "is compiled for debugging, or without optimization"
    return _tie(code.modules, code.symbol, code.parameters, len(code.captured))


@functools.lru_cache(maxsize=16)
def _inlined(modules: tuple[str, ...], symbol: str, parameters: tuple[str, ...], captured: int) -> str:
    with hostir.lock:
        module = probe(modules, symbol, parameters, captured)
        return str(module.get_function("probe"))


@functools.lru_cache(maxsize=256)
def _tie(modules: tuple[str, ...], symbol: str, parameters: tuple[str, ...], captured: int) -> str | None:
    text = "\n".join(modules)
    for pattern, problem in _NEEDS_REAL_THREADS.items():
        if re.search(pattern, text):
            return problem
    if re.search(OBSERVES, text):
        blocks = blocks_of(_inlined(modules, symbol, parameters, captured))
        if any(map(polls, loops_of(blocks))):
            return "ends a loop on the result of an atomic operation, so its threads may wait for one another"
    return None


def traits_of(step: Call, is_state: Callable[[ArrayRef], bool]) -> Traits:
    """`is_state` says which arrays give each thread and each step values of their own."""
    code, instructions = step.form.code, step.form.instructions
    assert code is not None
    state: dict[int, ArrayRef] = {}
    call = next(instruction for instruction in instructions if instruction.op == "call")
    for position, source in enumerate(instructions[n] for n in call.args):
        while source.op == "offset":
            source = instructions[source.args[0]]
        word = step.words[source.data] if source.op == "word" else None
        if isinstance(word, ArrayRef) and is_state(word):
            state[position] = word
    found = _traits(code.modules, code.symbol, code.parameters, len(code.captured), frozenset(state))
    # Seeing that two arguments are one array would also merge their loads.
    shared = len({array.storage for array in state.values()}) < len(state)
    return found._replace(fragile=found.fragile or shared)


@functools.lru_cache(maxsize=256)
def _traits(
    modules: tuple[str, ...], symbol: str, parameters: tuple[str, ...], captured: int, state: frozenset[int]
) -> Traits:
    function = _inlined(modules, symbol, parameters, captured)
    blocks = blocks_of(function)
    text = "\n".join(blocks.values())
    changing = {f"%a{position}" for position in state}
    defined = set(re.findall(r"%a\d+", function.partition("{\n")[0]))
    products = invariant = False
    for name, opcode, rest in re.findall(rf"^\s+({NAME}) = (?:tail )?(\w+)(.*)", text, re.M):
        if opcode == "phi":
            incoming = re.findall(r"\[ (.+?), %", rest)
            later = [value for value in incoming if value[0] == "%" and value not in defined]
            depends = all(value in changing or value in later for value in incoming)
        else:
            depends = not changing.isdisjoint(re.findall(NAME, rest))
        defined.add(name)
        if depends:
            changing.add(name)
        if opcode == "fmul" or (opcode == "call" and re.search(_FLOAT, rest)):
            products, invariant = True, invariant or not depends
    loops = any(loops_of(blocks))
    return Traits(invariant or (products and (loops or _computes_after_a_store(text))), loops)


def _computes_after_a_store(text: str) -> bool:
    """Whether a value that is read after a store reaches floating-point arithmetic or a branch."""
    stored, late = False, set[str]()
    for name, opcode, rest in re.findall(rf"^\s+(?:({NAME}) = )?(?:tail )?(\w+)(.*)", text, re.M):
        if not late.isdisjoint(re.findall(NAME, rest)) or (stored and opcode == "load"):
            if re.search(_FLOAT, rest) or opcode in ("br", "switch", "select"):
                return True
            late.add(name)
        stored |= opcode in ("store", "atomicrmw", "cmpxchg") or (opcode == "call" and "atomic" in rest)
    return False
