"""`Executable.profile`: each node's time and resources."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph._errors import refusal
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, StorageKind, all_bytes
from numgraph._graph.blueprint import Body, arrays_in, map_operands, walk
from numgraph._measure.stepping import UNTIMED, node_times
from numgraph._optimize.explain import How
from numgraph._optimize.pipeline import lower
from numgraph._plan.holds import without_copies
from numgraph._plan.steps import Call
from numgraph._run.device import Device
from numgraph._run.mirrors import Mirrors
from numgraph._run.state import State

if TYPE_CHECKING:
    import pandas

_TEXT = ["node", "kind", "line", "grid", "block", "note"]
_COLUMNS = ["node", "kind", "seconds", "runs", "share", "grid", "block", "registers", "spill_bytes"]
_COLUMNS += ["local_bytes", "shared_bytes", "occupancy", "note", "line"]
_DOUBLE_ARITHMETIC = re.compile(r"(f(add|sub|mul|div|rem)|__nv_\w+) double")


def _copy_of(state: State) -> Body:
    """Return the executable's graph on memory of its own, which starts as the present state."""
    body = without_copies(state.blueprint.body)
    for item in walk(*body.items):
        if isinstance(item.op, ops.Library):
            raise refusal(f"a profile {ops.Library.COPIES}", item.line)
        for argument in item.op.arguments if isinstance(item.op, ops.Launch) else ():
            if argument.role == ops.Role.POINTER and argument.written:
                raise refusal(
                    f"{argument.label} is a raw pointer, so a profile could not leave its memory as it was. "
                    "Pass it to the kernel as an array.",
                    item.line,
                )
    arrays = {array.key: array for array, _ in arrays_in(*body.items)}.values()
    mirrors = Mirrors(arrays, copied=True)
    owned = dict.fromkeys(array.storage for array in arrays if array.storage.kind == StorageKind.OWNED)
    copies = {s: Storage(StorageKind.OWNED, s.nbytes, initial=state.read(all_bytes(s))) for s in owned}

    def rename(array: ArrayRef) -> ArrayRef:
        return mirrors.rename(array.replace(storage=copies.get(array.storage, array.storage)))

    return map_operands(body, rename)


def _precision_note(op: ops.Launch) -> str:
    floats = [array.dtype for array, _ in op.arrays() if array.dtype.kind in "fc"]
    single = floats and all(np.finfo(dtype).bits <= 32 for dtype in floats)
    if not (single and op.code and any(map(_DOUBLE_ARITHMETIC.fullmatch, op.code.facts.operations))):
        return ""
    return (
        "float64 arithmetic on float32 arrays: a literal, a Python float or an int64 widens it. "
        "Write float32(0.5), and pass np.float32 scalars."
    )


def _launch_columns(op: ops.Launch, step: Call | None, device: Device) -> dict[str, Any]:
    columns: dict[str, Any] = {"grid": op.config.grid, "block": op.config.block, "note": _precision_note(op)}
    columns["shared_bytes"] = op.config.shared_memory + (op.code.facts.shared if op.code else 0)
    if step is not None:
        columns |= device.resources(step)
    return columns


def profile(state: State) -> pandas.DataFrame:
    import pandas

    state.use_program()
    times = node_times(body := _copy_of(state), state.device, state.settings, state.values)
    hidden = {position for position, item in enumerate(walk(*body.items)) if item.op.hidden}
    total = sum(seconds * runs for position, (seconds, runs) in times.items() if position not in hidden)
    steps = list(state.machine.program.block.walk())
    if any(how != How.ALONE for _, how, _ in state.machine.program.explain()):
        # A node that shares a kernel is described as it would be alone. It has no dynamic shared memory.
        plain = dataclasses.replace(state.settings, optimize=False)
        steps = list(lower(state.blueprint.body, plain, state.device.limits).block.walk())
    calls = {step.serial: step for step in steps if isinstance(step, Call)}
    rows = []
    for position, item in enumerate(walk(*body.items)):
        op = item.op
        if op.hidden or isinstance(op, ops.Loop | ops.Branch | ops.Embed):
            continue
        row: dict[str, Any] = {"kind": op.kind, "line": str(item.line), "note": ""}
        row["node"] = item.name or (op.name if isinstance(op, ops.Launch) else op.kind)
        if isinstance(op, ops.Launch):
            row |= _launch_columns(op, calls.get(item.serial), state.device)
        if position in times:
            seconds, runs = times[position]
            row |= {"seconds": seconds, "runs": runs, "share": seconds * runs / total}
        else:
            why = "not timed" if isinstance(op, UNTIMED) else "not reached" if item.enabled else "disabled"
            row["note"] = "; ".join(filter(None, [why, row["note"]]))
        rows.append(row)
    table = pandas.DataFrame(rows, columns=_COLUMNS)
    return table.astype({name: float for name in _COLUMNS if name not in _TEXT})
