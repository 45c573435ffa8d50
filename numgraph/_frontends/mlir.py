"""Notices the launches of numba-cuda-mlir, whose kernels a graph cannot hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numgraph._python.patching import Patches


def launch_alarm(descriptor: Any, alarm: Callable[[], None]) -> Patches:
    """Call `alarm` before each launch. They all pass through this module of the package."""
    patches = Patches()

    @patches.replace(descriptor._ArgMarshaller, "__call__")
    @patches.replace(descriptor._ForAll, "__call__")
    def launch(original: Callable[..., Any], *args: Any) -> Any:
        alarm()
        with patches.applied(False):
            return original(*args)

    return patches
