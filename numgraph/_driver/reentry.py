"""Keeps a callback from calling the driver, which is waiting for it to return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from numgraph._errors import DeviceError


class _InCallback(threading.local):
    active = False


in_callback = _InCallback()


def refuse_inside() -> None:
    if in_callback.active:
        raise DeviceError(
            "a callback cannot use a device or an executable: the device is waiting for it to return"
        )


def outside(release: Callable[..., Any], *args: Any) -> None:
    """Call `release` now, or, if the garbage collector asks from inside a callback, on another thread."""
    if in_callback.active:
        threading.Thread(target=release, args=args, daemon=True).start()
    else:
        release(*args)
