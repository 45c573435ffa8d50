"""Finds kernels whose rounding could change if the compiler moved work out of the time loop.

A product that does not depend on the state, such as `dt * alpha` or `i * dx`, is the same at
every step. Computed once before the loop, it is no longer fused with the addition that uses it,
and the result differs in its last bit from that of a plain launch.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from numgraph._compile import hostir
from numgraph._compile.ir import Module
from numgraph._compile.rewrite import REGISTERS, without_bounds_checks

_NAME = r'%(?:"[^"]*"|[\w.$-]+)'


class Traits(NamedTuple):
    #: Whether it has a floating-point product that does not depend on the state.
    hoistable: bool
    #: Whether it has a loop, and so a cost for each thread that is not known.
    loops: bool


def probe(modules, symbol, parameters, captured):
    types = [*parameters, *["i8*"] * captured]
    module = Module()
    f = module.function("probe", "void", [*types, *["i32"] * len(REGISTERS)])
    f.call(
        "i32",
        symbol,
        f.struct(f.args[len(types) :] + f.args[len(parameters) : len(types)]),
        *f.args[: len(parameters)],
    )
    f.ret()
    whole = hostir.join(
        [str(module), *(hostir.portable(without_bounds_checks(t)) for t in modules)], keep="probe"
    )
    hostir.run_passes(
        whole,
        "always_inliner",
        "sroa",
        "sccp",
        "simplify_cfg",
        "sroa",
        "instruction_combine",
        "aggressive_dce",
    )
    return whole


@functools.lru_cache(maxsize=256)
def traits(
    modules: tuple[str, ...], symbol: str, parameters: tuple[str, ...], captured: int, state: frozenset[int]
) -> Traits:
    """`state` holds the positions of the parameters that point to shared memory."""
    with hostir.lock:
        function = probe(modules, symbol, parameters, captured)
        lines = str(function.get_function("probe")).splitlines()
    changing = {f"%a{position}" for position in state}
    defined: set[str] = set()
    hoistable = loops = False
    for line in lines:
        match = re.match(rf"\s+({_NAME}) = (?:tail )?(\w+)(.*)", line)
        if match is None:
            continue
        name, opcode, rest = match.groups()
        operands = re.findall(_NAME, rest)
        if opcode == "phi":
            incoming = re.findall(r"\[ (.+?), %", rest)
            later = [
                value
                for value in incoming
                if value[0] == "%" and not re.fullmatch(r"%a\d+", value) and value not in defined
            ]
            loops |= bool(later)
            depends = all(value in changing or value in later for value in incoming)
        else:
            depends = not changing.isdisjoint(operands)
        defined.add(name)
        if depends:
            changing.add(name)
        elif opcode == "fmul" or (opcode == "call" and re.search(r"\b(float|double)\b", rest)):
            hoistable = True
    return Traits(hoistable, loops)
