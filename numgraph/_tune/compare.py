"""Which arrays are checked, and whether two runs agree on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from numgraph import _checks as check
from numgraph._graph.arrays import ArrayRef, StorageKind
from numgraph._graph.blueprint import arrays_in, walk
from numgraph._sweep.model import Model

Outputs = Mapping[str, np.ndarray]


def written_names(model: Model) -> list[str]:
    written = {array.storage for array, is_written in arrays_in(*model.body.items) if is_written}
    return [name for name, array in model.named.items() if array.storage in written]


def checked_arrays(model: Model, names: Sequence[str] | None) -> dict[str, ArrayRef]:
    """Return the named arrays, or all that the model writes, under labels that a message can use."""
    for name in names or ():
        if name not in model.named:
            raise ValueError(check.unknown("array", name, model.named))
    found = {repr(name): model.named[name] for name in names or written_names(model)}
    seen = {array.key for array in found.values()}
    for item in walk(*model.body.items) if names is None else ():
        for label, array, written in item.op.parts():
            if isinstance(array, ArrayRef) and written and array.storage.kind == StorageKind.OWNED:
                array = array.storage.whole if array.storage.layout else array
                if array.key not in seen:
                    seen.add(array.key)
                    found[f"{label} ({len(found)})" if label in found else label] = array
    return found


class Tolerance(NamedTuple):
    """It applies to floats. Everything else must be equal."""

    rtol: float
    atol: float

    def difference(self, got: Outputs, expected: Outputs) -> str | None:
        """Describe the first output that differs."""
        for label, wanted in expected.items():
            if label not in got:
                return f"{label} is missing"
            if problem := self._differs(got[label], wanted):
                return f"{label} {problem}"
        return None

    def _differs(self, got: np.ndarray, wanted: np.ndarray) -> str | None:
        if got.shape != wanted.shape or got.dtype.names != wanted.dtype.names:
            return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        if wanted.dtype.names:
            problems = (self._differs(got[name], wanted[name]) for name in wanted.dtype.names)
            return next(filter(None, problems), None)
        if np.array_equal(got, wanted):
            return None
        with np.errstate(all="ignore"):
            if wanted.dtype.kind not in "fc":
                wrong = (got != wanted) & ((got == got) | (wanted == wanted))
                size = ""
            else:
                wrong = ~np.isclose(got, wanted, self.rtol, self.atol, equal_nan=True)
                error = abs(got[wrong] - wanted[wrong])
                relative = error / abs(wanted[wrong])
                size = f", by up to {error.max(initial=0):.3g} ({relative.max(initial=0):.3g} relative)"
        count = np.count_nonzero(wrong)
        return f"differs in {count:,} of {wanted.size:,} elements{size}" if count else None
