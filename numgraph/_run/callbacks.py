"""Calls the user's functions from a device's own thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgraph._errors import DeviceError
from numgraph._plan.steps import Host

_thread = threading.local()


def invoke(step: Host, buffers: Sequence[np.ndarray], errors: list[BaseException]) -> None:
    """Call a callback on the bytes of its operands, which the byte of its `ready` flag may follow."""
    if step.ready is not None and not buffers[-1][0]:
        return
    _thread.inside = True
    try:
        step.op.fn(
            *(data.view(a.dtype).reshape(a.shape).copy() for a, data in zip(step.op.operands, buffers))
        )
    except BaseException as error:
        errors.append(error)
    finally:
        _thread.inside = False


def refuse_inside() -> None:
    if getattr(_thread, "inside", False):
        raise DeviceError(
            "a callback cannot use a device or an executable: the device is waiting for it to return"
        )


def outside(release: Callable[..., Any], *args: Any) -> None:
    """Call `release` now, or, if the garbage collector asks from inside a callback, on another thread."""
    if getattr(_thread, "inside", False):
        threading.Thread(target=release, args=args, daemon=True).start()
    else:
        release(*args)
