"""Calls the user's functions from a device's own thread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numgraph._driver.reentry import in_callback
from numgraph._plan.steps import Host


def invoke(step: Host, buffers: Sequence[np.ndarray], errors: list[BaseException]) -> None:
    """Call a callback on the bytes of its operands, which the byte of its `ready` flag may follow."""
    if step.ready is not None and not buffers[-1][0]:
        return
    in_callback.active = True
    try:
        step.op.fn(
            *(data.view(a.dtype).reshape(a.shape).copy() for a, data in zip(step.op.operands, buffers))
        )
    except BaseException as error:
        errors.append(error)
    finally:
        in_callback.active = False
