"""The few rules of LLVM's syntax that are needed to take its own printed output apart."""

from __future__ import annotations

import re

from numgraph._llvm.writer import Value

NAME = r'(?:"[^"]*"|[-\w.$]+)'
_PUNCTUATION = re.compile(r'"[^"]*"|[][(){}<>,]')
_SIMPLE_TYPE = re.compile(rf"%{NAME}|\w+(?: addrspace\(\d+\))?")
#: Attributes that only tell LLVM what it has worked out itself. Leaving them out changes no value.
_HINTS = re.compile(
    r" (?:(?:captures|range|nofpclass|dereferenceable(?:_or_null)?)\([^()]*\)|initializes\(.*?\)\)|align \d+"
    r"|noundef|nonnull|noalias|nofree|readonly|writeonly|readnone|returned|immarg|writable)(?= |$)"
)
_ATOM = re.compile(rf'c"[^"]*"|[%@]{NAME}|[-+\w.]+')
_EXPRESSION = re.compile(r"[a-z]+(?: [a-z]+)* \(")


class Unsupported(Exception):
    """The IR holds something that numgraph does not know. The text says what."""


def closing(text: str, start: int) -> int:
    """Return the position after the bracket that closes the one at `start`."""
    depth = 0
    for match in _PUNCTUATION.finditer(text, start):
        depth += (match[0] in "[({<") - (match[0] in "])}>")
        if not depth:
            return match.end()
    raise Unsupported(text)


def split(text: str) -> list[str]:
    """Split at the commas that are in no bracket and no string."""
    parts, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        if match[0] != ",":
            depth += (match[0] in "[({<") - (match[0] in "])}>")
        elif not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def read_type(text: str) -> tuple[str, str]:
    """Return the type that `text` begins with, and what follows it and its attributes."""
    if text[0] in "[{<":
        end = closing(text, 0)
    elif match := _SIMPLE_TYPE.match(text):
        end = match.end()
    else:
        raise Unsupported(text)
    rest = end
    while hint := _HINTS.match(text, rest):
        rest = hint.end()
    return text[:end], text[rest:].lstrip()


def without_hints(text: str) -> str:
    text = " " + text
    while hint := _HINTS.match(text):
        text = text[hint.end() :]
    return text.lstrip()


def read_value(text: str) -> tuple[Value, str]:
    """Return the typed value that `text` begins with, and what follows it."""
    type_, text = read_type(text)
    if text[:1] in ("[", "{", "<"):
        end = closing(text, 0)
    elif match := _EXPRESSION.match(text):
        end = closing(text, match.end() - 1)
    elif match := _ATOM.match(text):
        end = match.end()
    else:
        raise Unsupported(f"{type_} {text}")
    return Value(type_, text[:end]), text[end:]


def is_expression(value: Value) -> bool:
    """Whether it is a constant that is written as an operation on others."""
    return value.name[-1] == ")" and value.name[0].isalpha()


def members(type_: str) -> list[str]:
    """Return the types in a struct, or the one type of an array's elements."""
    if type_[0] == "[":
        return [type_[1:-1].split(" x ", 1)[1]]
    if "{" not in type_[:2]:
        raise Unsupported(f"the type {type_}")
    return split(type_.strip("<>")[1:-1])
