"""Two digests of a function's code. Its bytecode's holds for one Python, and its source's for all."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

#: What a function computes does not depend on these fields.
_IDLE = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return bytecode_digest(value)
    if isinstance(value, tuple | frozenset):
        items = [repr(_constant(item)) for item in value]
        return items if isinstance(value, tuple) else sorted(items)
    return repr(value)


def bytecode_digest(code: CodeType) -> str:
    """Leave out the file and the line numbers, so that the function may move."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(code.co_code, code.co_exceptiontable, code.co_names, arguments, _constant(code.co_consts))


def _tree(node: Any) -> Any:
    """Spell out a syntax tree, without docstrings and the empty fields that each new Python adds."""
    if isinstance(node, list):
        return [_tree(n) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in sorted(ast.iter_fields(node)) if name not in _IDLE]
    return type(node).__name__, [(name, _tree(value)) for name, value in fields if value not in (None, [])]


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


class _File:
    def __init__(self, text: str) -> None:
        self.module = ast.parse(text)
        self.codes = self.compiled(self.module.body)
        self.functions: dict[int, list[Any]] = {}
        for node in ast.walk(self.module):
            if isinstance(node, _FUNCTIONS):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                self.functions.setdefault(first, []).append(node)

    @staticmethod
    def compiled(statements: list[ast.stmt]) -> list[CodeType]:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return list(_codes(compile(ast.Module(statements, []), "<source>", "exec", flags, dont_inherit=True)))

    def place_of(self, code: CodeType) -> int | None:
        """Return which of the functions that begin in its line compiles to `code`, if any does."""
        line, wanted = code.co_firstlineno, bytecode_digest(code)

        def versions() -> Iterator[list[CodeType]]:
            yield self.codes
            # A notebook compiles one statement at a time, which changes how imported names are called.
            yield self.compiled([next(s for s in self.module.body if (s.end_lineno or 0) >= line)])

        for codes in versions() if line in self.functions else ():
            digests = [
                bytecode_digest(c) for c in codes if (c.co_firstlineno, c.co_name) == (line, code.co_name)
            ]
            if wanted in digests:
                return digests.index(wanted)
        return None


_parsed = functools.lru_cache(maxsize=16)(_File)


@functools.lru_cache(maxsize=1024)
def _source_digest(code: CodeType, text: str) -> str | None:
    with warnings.catch_warnings():
        # Python has already said what it has to say about this file.
        warnings.simplefilter("ignore")
        try:
            file = _parsed(text)
            place = file.place_of(code)
        except (SyntaxError, ValueError):
            return None
    if place is None:
        return None
    # Decorators and defaults are values, which the function's walk finds.
    nodes = file.functions[code.co_firstlineno]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(place, arguments, [_tree(node.body) for node in nodes])


def source_digest(code: CodeType) -> str | None:
    """Return `None` if there is no source, or if it was edited after Python read it."""
    found = _source_digest(code, "".join(linecache.getlines(code.co_filename)))
    if found is None:
        linecache.checkcache(code.co_filename)
        found = _source_digest(code, "".join(linecache.getlines(code.co_filename)))
    return found
