"""`ng.Expr` and `ng.Param`: a `Term` as the user sees it."""

from __future__ import annotations

import sys
from types import FrameType

import numpy as np

from numgraph._driver.reentry import in_callback
from numgraph._errors import GraphError, warn
from numgraph._graph.expr import PRINTING, Parameter, Symbolic, Term
from numgraph._python.authors import is_users_frame
from numgraph._trace.bytecode import looks_up
from numgraph._trace.current import recording


class Expr(Symbolic["Expr"]):
    """A scalar that is computed each time the graph runs.

    Parameters, loop indices, array elements and the results of `ng.variable` are expressions. One can be a
    kernel's argument, a fill value, a condition, a loop's bound or an index.

    Expressions combine with one another and with numbers, by NumPy 2's rules of promotion. The operators are
    `+`, `-`, `*`, `/`, `//`, `%`, `**`, `&`, `|`, `^`, `~`, `<<`, `>>`, `abs` and the comparisons. NumPy's
    ufuncs, `np.where` and `np.clip` take them too. Whatever needs the number at once, such as `if` or
    `float`, raises a `GraphError`.
    """

    __slots__ = ("__weakref__", "_term")

    def __init__(self, term: Term) -> None:
        self._term = term

    def _wrap(self, term: Term) -> Expr:
        return self if term is self._term else Expr(term)

    @property
    def dtype(self) -> np.dtype:
        """The type with which the value reaches a kernel."""
        return self._term.dtype

    @property
    def weak(self) -> bool:
        """Whether it takes on the type of a NumPy operand, as a Python number does."""
        return self._term.weak

    def __deepcopy__(self, _: object) -> Expr:
        # It never changes, and the graph would not know a copy of its element or its loop index.
        return self

    def __hash__(self) -> int:
        # A set or a dict of numbers would never find it: `t in {100, 200}` would be false in every pass.
        caller = sys._getframe(1)
        if self._term.origins and not caller.f_globals.get("__name__", "").startswith("numgraph."):
            self._no_value()
        if is_users_frame(caller) and self.dtype.kind in "biu" and looks_up(caller):
            warn(
                f"{self} is looked up in a set or a dict, where no number will ever match it, whatever "
                "value it is given. To choose by a parameter, use `with g.switch(mode) as s:`."
            )
        return object.__hash__(self)

    def __format__(self, spec: str) -> str:
        if spec:
            self._no_value()
        self._refuse_as_text(sys._getframe(1))
        origins = self._term.origins
        # A loop's first pass has drawn the warning already.
        if origins and is_users_frame(sys._getframe(1)) and not any(origin.repeated for origin in origins):
            warn(f"{self} has a value only while the graph runs, so this text holds its name. {PRINTING}")
        return repr(self)

    def __str__(self) -> str:
        self._refuse_as_text(sys._getframe(1))
        return repr(self)

    def _refuse_as_text(self, caller: FrameType) -> None:
        """In `g.loop` and `g.when` the text of an expression is its name, which programs may rely on."""
        if in_callback.active and is_users_frame(caller):
            raise GraphError(
                f"a callback has taken the expression {self!r} from around it, and so has no value for it. "
                "Pass it as an argument: ng.callback(fn, t)."
            )
        portable = self._term.origins and recording.builders and recording.builders[-1].is_portable()
        if portable and is_users_frame(caller):
            self._no_value()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """In a notebook, whoever ends a cell with an expression hopes for a number."""
        return {
            "text/plain": f"{self!r}\nThis {self.dtype} expression has a value only while the graph runs. "
            "sim.params has the parameters, and sim.read gives an array or a named variable."
        }

    def __repr__(self) -> str:
        return repr(self._term)


class Param(Expr):
    """A named scalar that can change between runs. `Graph.param` makes it."""

    __slots__ = ()
    _term: Parameter

    @property
    def name(self) -> str:
        """The name by which `Executable.run` and a sweep's points set it."""
        return self._term.name

    @property
    def default(self) -> np.generic:
        """The value that it has until it is set."""
        return self._term.default
