"""How each point ended, and what is kept of it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from numgraph import _checks as check
from numgraph._sweep.lane import Batch

#: It takes one point's outputs, and perhaps the point's values too.
Post = Callable[..., Mapping[str, Any]]
#: It takes a point's outputs and its number.
BoundPost = Callable[[dict[str, np.ndarray], int], Mapping[str, Any]]


class Status(enum.IntEnum):
    PENDING = -1
    OK = 0
    NOT_FINITE = 1
    FAULT = 2
    POST_FAILED = 3


#: The attributes by which the CF conventions explain a variable of codes.
STATUS_ATTRS = {
    "flag_values": [int(status) for status in Status],
    "flag_meanings": " ".join(status.name.lower() for status in Status),
}


class Outcome(NamedTuple):
    points: np.ndarray
    variables: dict[str, np.ndarray]
    status: np.ndarray
    #: What went wrong at the first point that failed.
    error: str | None = None
    #: `arithmetic_of` in the process that computed the points. It is empty for what was read back.
    arithmetic: str = ""


def any_result(status: np.ndarray) -> bool:
    """Whether some point has ended with a result. Only such points tell what `post` returns."""
    return bool(((status == Status.OK) | (status == Status.NOT_FINITE)).any())


def blank(dtype: np.dtype) -> Any:
    """Return what stands in a variable where a point has no result."""
    if dtype.names:
        record = np.zeros((), dtype)
        for name in dtype.names:
            record[name] = blank(dtype[name].base)
        return record[()]
    if dtype.kind in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    special = {"f": np.nan, "c": complex(np.nan, np.nan), "m": "NaT", "M": "NaT"}
    return np.array(special[dtype.kind], dtype)[()] if dtype.kind in special else np.zeros((), dtype)[()]


def _mark_not_finite(status: np.ndarray, variables: Mapping[str, np.ndarray]) -> None:
    for values in variables.values():
        if values.dtype.names:
            _mark_not_finite(status, {name: values[name] for name in values.dtype.names})
        elif values.dtype.kind in "fc":
            finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
            status[~finite & (status == Status.OK)] = Status.NOT_FINITE


def _kept(returned: Any, like: dict[str, np.ndarray] | None) -> dict[str, np.ndarray]:
    if not isinstance(returned, Mapping):
        raise TypeError(f"post must return a dict, not {check.shown(returned)}")
    kept = {check.text(name, "a key that post returns"): np.array(value) for name, value in returned.items()}
    for name, value in kept.items():
        if value.dtype.kind not in "biufcmM":
            raise TypeError(f"post returned {check.shown(returned[name])} for {name!r}, which is not numeric")
        # A plain array that is made from a list of masked ones has lost their masks.
        given = np.ma.array(returned[name]) if isinstance(returned[name], list | tuple) else returned[name]
        if np.ma.is_masked(given):
            value[np.ma.getmaskarray(given)] = blank(value.dtype)
    rows = kept, kept if like is None else like
    shapes, expected = ({name: value.shape for name, value in row.items()} for row in rows)
    if shapes != expected:
        raise ValueError(f"post returned shapes {shapes}, but {expected} for an earlier point")
    return kept


def _apply(post: BoundPost, batch: Batch, status: np.ndarray) -> tuple[dict[str, np.ndarray], str | None]:
    rows: dict[int, dict[str, np.ndarray]] = {}
    error = None
    for n in np.flatnonzero(~batch.faulted).tolist():
        try:
            outputs = {name: values[n, ...].copy() for name, values in batch.outputs.items()}
            returned = post(outputs, int(batch.points[n]))
        except Exception as raised:
            status[n], error = Status.POST_FAILED, error or f"point {batch.points[n]}: post raised {raised!r}"
        else:
            rows[n] = _kept(returned, next(iter(rows.values()), None))
    variables = {}
    for name in next(iter(rows.values()), {}):
        stacked = np.stack([row[name] for row in rows.values()])
        variables[name] = np.full((len(status), *stacked.shape[1:]), blank(stacked.dtype), stacked.dtype)
        variables[name][list(rows)] = stacked
    return variables, error


def finish(batch: Batch, post: BoundPost | None, arithmetic: str) -> Outcome:
    status = (batch.faulted * Status.FAULT.value).astype(np.int8)
    error = batch.first_fault and f"point {batch.points[batch.faulted.argmax()]}: {batch.first_fault}"
    variables = batch.outputs
    _mark_not_finite(status, variables)
    if post is not None:
        variables, failure = _apply(post, batch, status)
        _mark_not_finite(status, variables)
        error = error or failure
    elif batch.first_fault:
        for values in variables.values():
            values[batch.faulted] = blank(values.dtype)
    return Outcome(batch.points, variables, status, error or None, arithmetic)
