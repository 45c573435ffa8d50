"""From a body to a program: the passes, and then lowering."""

from __future__ import annotations

import dataclasses

from numgraph._graph import ops
from numgraph._graph.blueprint import Body
from numgraph._plan.limits import Limits
from numgraph._plan.planner import plan
from numgraph._plan.steps import Program, Settings


def lower(
    body: Body, settings: Settings, limits: Limits, rename: ops.Rename = lambda array: array
) -> Program:
    """Make the program for a device with these limits, with each array placed by `rename`."""
    settings = dataclasses.replace(settings, checked=settings.checked or limits.always_checked)
    return plan(body, settings, rename)
