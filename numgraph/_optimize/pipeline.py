"""From a body to a program: the passes, and then lowering."""

from __future__ import annotations

import dataclasses
import functools

from numgraph._errors import warn
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Body, walk_once
from numgraph._optimize.blocks import lay_out_blocks
from numgraph._optimize.explain import Notes, explain
from numgraph._optimize.resident import Residence, make_resident
from numgraph._optimize.rewrite import rewrite
from numgraph._optimize.tasks import Surroundings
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
    surroundings: Surroundings | None = None,
) -> Program:
    """Make the program for a device with these limits, with each array placed by `rename`.

    `rename` must keep alignments, and which arrays overlap.
    """
    if settings.checked and not limits.always_checked:
        _warn_if_checks_round(body, settings)
    settings = dataclasses.replace(settings, checked=settings.checked or limits.always_checked)
    notes, passed, assumed = Notes(), body, list[tuple[ArrayRef, bytes]]()
    if residence is not None:
        passed = make_resident(body, residence, settings, limits, notes)
    elif settings.optimize and settings.specialize:
        passed, assumed = rewrite(body, settings, limits, surroundings or Surroundings(), notes)
        passed = lay_out_blocks(passed, settings, notes)
    program = plan(passed, settings, rename)
    program.assumed = assumed
    program.explain = functools.partial(explain, body, settings, notes)
    return program


def loops_run_inside(body: Body, settings: Settings, limits: Limits, surroundings: Surroundings) -> bool:
    """Whether a body has loops, and all their own launches move with them into kernels."""
    loops = (item.bodies[0] for item in walk_once(*body.items) if isinstance(item.op, ops.Loop))
    launches = {item.serial for inner in loops for item in inner.items if isinstance(item.op, ops.Launch)}
    rewrite(body, settings, limits, surroundings, notes := Notes())
    return bool(launches) and launches <= notes.inside
