"""A `Code` of release 0.1 held Numba's IR as text, and becomes today's when it is loaded."""

from typing import Any

from numgraph._frontends.numba.source import code_from
from numgraph._kernel.code import Options

__all__ = ["Code", "Options"]


class Code:
    def __setstate__(self, state: dict[str, Any]) -> None:
        outdated = ("written", "static_shared", "digest")
        code = code_from(**{name: value for name, value in state.items() if name not in outdated})
        vars(self).update(vars(code))
        self.__class__ = type(code)  # type: ignore[assignment]
