"""Imports the packages that only some sweeps need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str, argument: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{argument}= needs the package {module!r}. Install numgraph with its {extra!r} extra: "
            f"pip install '.[{extra}]' in numgraph's folder."
        ) from error
