"""Which arithmetics computed the points of a result. Each is known by the text of `arithmetic_of`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from numgraph._errors import warn

#: The attribute that lists them, in a dataset and in a store. No text holds the separator.
ARITHMETIC, _SEPARATOR = "arithmetic", "; "
#: Stands for the arithmetic of points that a store holds without a record.
UNRECORDED = "the unrecorded arithmetic of an earlier numgraph"


def joined(texts: Iterable[str]) -> str:
    return _SEPARATOR.join(sorted(texts)) or "none"


def split(attribute: object) -> set[str]:
    """Read the attribute of a store that holds results."""
    return set(attribute.split(_SEPARATOR)) if isinstance(attribute, str) and attribute else {UNRECORDED}


def warn_of_mix(texts: Iterable[str], store: Path | None) -> None:
    whose = "this sweep" if store is None else f"the store {store}"
    way_out = "use workers that are alike" if store is None else "fill a new store with one of them"
    warn(
        f"the last bits may differ between the points of {whose}, since they come from more than one "
        f"arithmetic: {joined(texts)}. If the bits matter, {way_out}."
    )
