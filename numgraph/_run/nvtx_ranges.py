"""NVTX ranges, which name runs and sweeps in a profiler where the nvtx package is installed."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any


@functools.cache
def _nvtx() -> Any:
    try:
        import nvtx
    except ImportError:
        return None
    return nvtx


def traced(name: str) -> AbstractContextManager[Any]:
    return nullcontext() if _nvtx() is None else _nvtx().annotate(name, domain="numgraph")
