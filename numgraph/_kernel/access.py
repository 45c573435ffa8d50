"""Proves from a kernel's IR which of its pointers it never writes through."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from numgraph._kernel.rewrite import PREFIX, REGISTERS, without_bounds_checks
from numgraph._llvm import hostir
from numgraph._llvm.writer import Module

_PASSES = ("always_inliner", "sroa", "sccp", "simplify_cfg", "sroa", "instruction_combine", "aggressive_dce")
#: Loads with a cache hint, which Numba writes as assembly.
_HINTED_LOAD = re.compile(r'call (\w+) asm[^"]*"ld\.global\.[^"]*", "[^"]*"\(([^()]*)\)')


def probe(modules: Sequence[str], symbol: str, parameters: Sequence[str], captured: int) -> Any:
    """Return a module whose one function, "probe", is the kernel with all calls inlined and simplified.

    It takes the parameters, then the captured arrays, then the index registers. Hold `hostir.lock`.
    """
    types = [*parameters, *["i8*"] * captured]
    module = Module()
    f = module.function("probe", "void", [*types, *["i32"] * len(REGISTERS)])
    thread = f.struct(f.args[len(types) :] + f.args[len(parameters) : len(types)])
    f.call("i32", symbol, thread, *f.args[: len(parameters)])
    f.ret()
    texts = [hostir.portable(without_bounds_checks(text)) for text in modules]
    whole = hostir.join(
        [str(module), *(_HINTED_LOAD.sub(r"load \1, \2", text) for text in texts)], keep="probe"
    )
    hostir.run_passes(whole, *_PASSES, "post_order_function_attributes")
    return whole


def written_pointers(modules: Sequence[str], parameters: Sequence[str], captured: int) -> frozenset[int]:
    """Return the positions, among parameters and then captured arrays, that may be written.

    With all calls inlined, LLVM marks a pointer read-only if nothing derived from it is stored
    through, stored away or handed to unknown code. Any other counts as written.
    """
    with hostir.lock:
        whole = probe(modules, PREFIX, parameters, captured)
        marks = [b" ".join(arg.attributes) for arg in whole.get_function("probe").arguments]
    return frozenset(
        position
        for position, type_ in enumerate([*parameters, *["i8*"] * captured])
        if type_ == "i8*" and not re.search(rb"read(only|none)", marks[position])
    )
