"""From a body to a program: the passes, and then lowering."""

from __future__ import annotations

import dataclasses
import functools

from numgraph._graph import ops
from numgraph._graph.blueprint import Body
from numgraph._optimize.blocks import lay_out_blocks
from numgraph._optimize.explain import Note, explain
from numgraph._optimize.resident import Residence, make_resident
from numgraph._plan.limits import Limits
from numgraph._plan.planner import plan
from numgraph._plan.steps import Program, Settings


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
