"""From a body to a program: the passes, and then lowering."""

from __future__ import annotations

import dataclasses
import functools

from numgraph._errors import warn
from numgraph._graph import ops
from numgraph._graph.blueprint import Body, walk_once
from numgraph._optimize.blocks import lay_out_blocks
from numgraph._optimize.explain import Note, explain
from numgraph._optimize.resident import Residence, make_resident
from numgraph._plan.limits import Limits
from numgraph._plan.planner import plan
from numgraph._plan.steps import Program, Settings


def _warn_if_checks_round(body: Body, settings: Settings) -> None:
    """A bounds check between a product and a sum keeps them from fusing, unless they are pinned."""
    for item in walk_once(*body.items):
        code = item.op.code if isinstance(item.op, ops.Launch) else None
        if code is None or code.options.debug:
            continue
        if code.unpinnable or (
            not settings.specialize and any("fmul" in name for name in code.facts.operations)
        ):
            why = code.unpinnable or "is not pinned while specialize is False"
            warn(f"checks=True may change the last bits of {code}, which {why}")
            return


def lower(
    body: Body,
    settings: Settings,
    limits: Limits,
    rename: ops.Rename = lambda array: array,
    residence: Residence | None = None,
) -> Program:
    """Make the program for a device with these limits, with each array placed by `rename`.

    `rename` must keep alignments, and which arrays overlap.
    """
    if settings.checked and not limits.always_checked:
        _warn_if_checks_round(body, settings)
    settings = dataclasses.replace(settings, checked=settings.checked or limits.always_checked)
    notes: dict[int, Note] = {}
    passed = body
    if residence is not None:
        passed = make_resident(body, residence, settings, limits, notes)
    elif settings.optimize and settings.specialize:
        passed = lay_out_blocks(body, settings, notes)
    program = plan(passed, settings, rename)
    program.explain = functools.partial(explain, body, settings, notes)
    return program
