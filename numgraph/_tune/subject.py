"""What is being tuned: a model, with the arguments that the space gives it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from numgraph import _checks as check
from numgraph._errors import Error
from numgraph._graph import ops
from numgraph._graph.blueprint import Body, walk
from numgraph._kernel import cache
from numgraph._kernel.code import Code
from numgraph._measure.running import GraphRun, Owned
from numgraph._measure.stepping import node_times
from numgraph._optimize.pipeline import lower
from numgraph._plan.steps import Call, Program, Settings
from numgraph._run.values import defaults
from numgraph._sweep.family import Member
from numgraph._sweep.job import as_argument
from numgraph._sweep.model import Model, detach
from numgraph._trace.handles import is_graph
from numgraph._tune.choice import Choice, Knob, apply, arguments_of, fingerprint, graph_key, whole
from numgraph._tune.compare import checked_arrays, written_names
from numgraph._tune.shorten import Shortened, shorten
from numgraph._tune.space import Gpu, Option, Space, options_of

_KEPT_MODELS = 4


class Run(Protocol):
    def time(self) -> float:
        """Run from the first state, and return the seconds."""

    def outputs(self) -> dict[str, np.ndarray]: ...


class _Planned(NamedTuple):
    choice: Choice
    passes: int | None
    model: Model
    body: Body
    program: Program


def _untuned_arguments(model: Any, space: Space) -> dict[str, Any]:
    """Give each argument in the space its default, or, if it has none, its first value."""
    parameters = {} if is_graph(model) else inspect.signature(model).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    found = {}
    for name, values in space.arguments.items():
        if name not in parameters and not takes_any:
            hint = " To tune one, pass the function that builds the graph." * is_graph(model)
            raise ValueError(f"in space, {check.unknown('argument of the model', name, parameters)}{hint}")
        default = parameters[name].default if name in parameters else inspect.Parameter.empty
        found[name] = as_argument(values[0]) if default is inspect.Parameter.empty else default
    return found


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | tuple) and repr(a) == repr(b))


class Subject:
    """A graph that runs by itself."""

    #: The least that a timed run should take.
    least_seconds = 0.01

    def __init__(self, model: Any, space: Space, outputs: Sequence[str] | None, device: Any) -> None:
        self.source, self.space, self.device = model, space, device
        self.untuned_arguments = _untuned_arguments(model, space)
        self._owned: Owned = weakref.WeakKeyDictionary()
        self._models: dict[Any, Model] = {}
        self._identities: dict[Any, str] = {}
        self._planned: list[_Planned] = []
        #: Whether trials can be kept: so far, every graph has been of code that numgraph compiles.
        self.cacheable = True
        self.outputs = outputs
        first = self.model({})
        space.check(first.body)
        if outputs is None and space.arguments:
            # Working arrays may differ from one value of an argument to the next.
            self.outputs = written_names(first) or None
        checked_arrays(first, self.outputs)

    def arguments(self, choice: Choice) -> dict[str, Any]:
        return self.untuned_arguments | arguments_of(choice)

    def _build(self, arguments: dict[str, Any]) -> Model:
        return detach(self.source if is_graph(self.source) else self.source(**arguments))

    def _noted(self, model: Model) -> Model:
        """Code that numgraph did not compile can change without a trace."""
        self.cacheable &= not any(
            isinstance(item.op, ops.Capture) or (isinstance(item.op, ops.Launch) and item.op.code is None)
            for item in walk(*model.body.items)
        )
        return model

    def model(self, choice: Choice) -> Model:
        """Return the untuned graph for the arguments of `choice`."""
        key = graph_key(choice)
        model = self._models.pop(key, None) or self._noted(self._build(self.arguments(choice)))
        self._models[key] = model
        if len(self._models) > _KEPT_MODELS:
            del self._models[next(old for old in self._models if old)]
        return model

    def _identify(self, choice: Choice) -> str:
        member = Member(self.model(choice))
        return cache.key_of(member.structure, *member.values)

    def identity(self, choice: Choice) -> str:
        """Identify the code, shapes and contents that `choice` starts from."""
        key = graph_key(choice)
        if key not in self._identities:
            self._identities[key] = self._identify(choice)
        return self._identities[key]

    def fingerprints(self, choice: Choice) -> list[str]:
        return [fingerprint(self.model(choice).body)]

    def shortened(self, choice: Choice, passes: int | None) -> Shortened:
        model = self.model(choice)
        return shorten(apply(model.body, choice), passes, defaults(model.params))

    def _settings(self, choice: Choice) -> Settings:
        return Settings(unroll=whole(choice, "unroll", Settings.unroll))

    def _plan(self, choice: Choice, passes: int | None) -> _Planned:
        body = self.shortened(choice, passes).body
        return _Planned(
            choice, passes, self.model(choice), body, lower(body, self._settings(choice), self.device.limits)
        )

    def prepare(self, choice: Choice, passes: int | None) -> Run:
        ready = (p for p in self._planned if p.choice is choice and p.passes == passes)
        _, _, model, body, program = next(ready, None) or self._plan(choice, passes)
        checked = checked_arrays(model, self.outputs)
        return GraphRun(body, program, defaults(model.params), checked, self.device, self._owned)

    def precompile(self, choices: Iterable[Choice], passes: int | None) -> None:
        """Compile several candidates side by side. What fails here fails again in its trial."""
        self._planned = []
        for choice in choices if self.device.limits.warp > 1 else ():
            # Each value of an argument has arrays of its own, and there may be no room for many.
            if graph_key(choice) in self._models:
                with contextlib.suppress(Error, ValueError):
                    self._planned.append(self._plan(choice, passes))
        self.device.precompile(planned.program for planned in self._planned)

    def argument_options(self) -> list[Option]:
        options = []
        for name, given in self.space.arguments.items():
            values = tuple(v for v in map(as_argument, given) if not _same(v, self.untuned_arguments[name]))
            options += [Option(Knob("argument", name), values)] if values else []
        return options

    def options(self, choice: Choice, passes: int | None) -> list[Option]:
        """List the knobs of the graph that the arguments of `choice` build."""
        body = self.model(choice).body
        if self.device.limits.warp == 1:
            return options_of(body, self.space, None)
        settings = dataclasses.replace(self._settings(choice), optimize=False)
        program = lower(self.shortened(choice, passes).body, settings, self.device.limits)
        calls = {step.launch.code: step for step in program.block.walk() if isinstance(step, Call)}

        @functools.cache
        def registers(code: Code) -> int:
            return self.device.registers(calls[code]) if code in calls else 0

        return options_of(body, self.space, Gpu(self.device.limits.priorities[0], registers))

    def costs(self, choice: Choice) -> list[tuple[int, float]]:
        """Estimate the seconds that a run spends in each node, by position."""
        model = self.model(choice)
        times = node_times(model.body, self.device, self._settings(choice), defaults(model.params))
        return [(position, seconds * runs) for position, (seconds, runs) in times.items()]
