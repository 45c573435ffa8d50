"""The front ends that numgraph has. No higher package reaches one in any other way."""

from __future__ import annotations

from typing import Any

from numgraph._frontends.interface import Frontend
from numgraph._frontends.numba.frontend import NumbaFrontend

#: It compiles plain functions and numgraph's own kernels, and explains what is no kernel at all.
DEFAULT: Frontend = NumbaFrontend()
FRONTENDS = (DEFAULT,)


def is_kernel(value: Any) -> bool:
    return any(frontend.accepts(value) for frontend in FRONTENDS)


def frontend_of(kernel: Any) -> Frontend:
    for frontend in FRONTENDS:
        if frontend.accepts(kernel):
            return frontend
    return DEFAULT
