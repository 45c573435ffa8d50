"""Keeps a kernel's bounds checks on a GPU.

A check that fails ends the thread with a status, as on the CPU. It leaves the index and the size in two
words of the thread's own, whose address every function gains as a hidden argument.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from numgraph._kernel.rewrite import BOUNDS_CHECK, DEFINED, add_argument
from numgraph._llvm.writer import Module, Value

_WORDS = Value("i64*", '%"ng.words"')
_FAILED = re.compile(r'^declare i64 @"ng\.failed".*$', re.M)


def _helpers(types: set[str], reads: bool) -> str:
    module = Module()
    for type_ in sorted(types):
        f = module.helper(f"ng_check_{type_}", "i1", [_WORDS.type, type_, type_])
        words, index, size = f.args
        outside = f.op("icmp uge", index, size)
        with f.when(outside):
            for n, value in enumerate((index, size)):
                f.store(
                    f.convert("sext", value, "i64"), f.let("i64*", f"getelementptr i64, {words}, i32 {n}")
                )
        f.ret(outside)
    if reads:
        f = module.helper("ng_failed", "i64", [_WORDS.type, "i32"])
        f.ret(f.load("i64", f.let("i64*", f"getelementptr i64, {f.args[0]}, {f.args[1]}")))
    return str(module)


def with_bounds_checks(modules: Sequence[str], entry: str) -> list[str]:
    """`entry` names the `__global__` function, which the first module defines."""
    functions = {name for text in modules for name in DEFINED.findall(text)} - {entry}

    def checked(text: str) -> str:
        types = {match[2] for match in BOUNDS_CHECK.finditer(text)}
        text, reads = _FAILED.subn("", add_argument(text, functions, str(_WORDS)))
        text = text.replace('@"ng.failed"(', f'@"ng_failed"({_WORDS}, ')
        text = BOUNDS_CHECK.sub(rf'\1 = call i1 @"ng_check_\2"({_WORDS}, \2 \3, \2 \4)', text)
        return text + "\n" + _helpers(types, bool(reads))

    first, *others = map(checked, modules)
    head = rf'^define [^@\n]*@"{re.escape(entry)}"\(.*\nentry:\n'
    return [re.sub(head, rf"\g<0>  {_WORDS.name} = alloca i64, i32 2\n", first, flags=re.M), *others]
