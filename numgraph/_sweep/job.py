"""What is to be computed: a job, and a job together with its points."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from numgraph import _checks as check
from numgraph._errors import warn
from numgraph._settings.apply import Overrides
from numgraph._settings.configuration import Setting, graph_setting, tile_of
from numgraph._sweep.lane import Columns
from numgraph._sweep.model import Model
from numgraph._sweep.outcome import BoundPost, Post
from numgraph._sweep.points import Points
from numgraph._sweep.result import Schema, check_room, dims_of, point_bytes
from numgraph._sweep.reuse import detach
from numgraph._sweep.strategies import Tuned
from numgraph._trace.handles import is_graph

MOST_POINTS_AT_ONCE = 2**16


def _unchanged(model: Model) -> Model:
    return model


class Job(NamedTuple):
    """All that decides a sweep's results, apart from its points. It can be sent to another process."""

    model: Model | Callable[..., Any]
    outputs: tuple[str, ...]
    post: Post | None
    device: str | None
    strategy: str
    specialize: bool
    checks: bool = False
    optimize: bool = True
    #: Whether all results are gathered in memory, and not in a store.
    in_memory: bool = False
    tuned: Tuned = Tuned()
    #: Applied to each graph that a model function builds. A `Model` has been through it already.
    rewrite: Callable[[Model], Model] = _unchanged

    def overridden(self, overrides: Overrides, then: Callable[[Model], Model] = _unchanged) -> Job:
        """Return the job with the settings of a tuning or a candidate. Its graphs also go through `then`."""
        setting = functools.partial(graph_setting, overrides.configuration)
        asked, strategy = self.strategy, setting(Setting.STRATEGY, self.strategy)
        if asked not in ("auto", strategy):
            raise ValueError(f"strategy is {asked!r}, but the tuning chose {strategy!r}; leave one out")
        tuned = Tuned(
            setting(Setting.UNROLL),
            setting(Setting.STREAMS),
            setting(Setting.BATCH),
            tile_of(overrides.configuration),
        )
        job = self._replace(strategy=strategy, tuned=tuned)
        rewrite = functools.partial(_overridden, overrides, then)
        if isinstance(self.model, Model):
            return job._replace(model=rewrite(self.model))
        arguments = {name: v for name, v in overrides.arguments.items() if takes_keyword(self.model, name)}
        return job._replace(model=functools.partial(self.model, **arguments), rewrite=rewrite)


def _overridden(overrides: Overrides, then: Callable[[Model], Model], model: Model) -> Model:
    return then(model._replace(body=overrides.body(model.body)))


def takes_keyword(function: Callable[..., object], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def wants_point(post: Post) -> bool:
    """Whether `post` requires a second argument. One that requires a third is refused."""
    try:
        signature = inspect.signature(post)
    except ValueError:
        return False
    for count in (1, 2):
        with suppress(TypeError):
            signature.bind(*[None] * count)
            return count == 2
    raise TypeError(f"post must take (outputs) or (outputs, point), but it takes {signature}")


def check_model(given: object) -> None:
    if not is_graph(given) and not callable(given):
        raise TypeError(f"model must be an ng.Graph or a function that returns one, not {check.shown(given)}")


def frozen(given: Any) -> Model | Callable[..., Any]:
    """Return a graph as it is now, or a model function itself."""
    return detach(given) if is_graph(given) else given


def output_names(given: Any) -> tuple[str, ...]:
    if not isinstance(given, str | list | tuple):
        raise TypeError(f"outputs must be a list of the names of arrays, not {check.shown(given)}")
    names = [check.text(name, "each of outputs") for name in ([given] if isinstance(given, str) else given)]
    if not names:
        raise ValueError("outputs must name at least one array")
    return tuple(dict.fromkeys(names))


def pieces(spans: Iterable[range], size: int) -> Iterator[range]:
    return (span[n : n + size] for span in spans for n in range(0, len(span), size))


def as_argument(value: Any) -> Any:
    """A float64 or an int64 from an array means to a model function what the same number in a list means."""
    return value.item() if type(value) in (np.float64, np.int64) else value


def _arguments(function: Callable[..., Any]) -> dict[str, bool]:
    """Return the arguments that an axis can name, and whether each needs one."""
    parameters = inspect.signature(function).parameters.values()
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name: p.default is p.empty for p in parameters if p.kind in named}


def _first_equal(values: Any, positions: np.ndarray) -> np.ndarray:
    """Replace each position by the first of them that has the same value."""
    distinct, back = np.unique(positions, return_inverse=True)
    first: dict[Any, int] = {}
    # NumPy would print the fields of a record with only some of their digits and elements.
    with np.printoptions(floatmode="unique", threshold=sys.maxsize, legacy=False):
        for row, n in enumerate(distinct.tolist()):
            value = values[n]
            # Equality would confuse 1 with 1.0, and 0.0 with -0.0.
            key = repr(value) if isinstance(value, int | float | str | np.generic) else n
            distinct[row] = first.setdefault(key, n)
    return distinct[back]


class Study:
    """Points that have been checked against a job's first graph."""

    def __init__(self, job: Job, points: Points) -> None:
        self.points = points
        accepted = {} if isinstance(job.model, Model) else _arguments(job.model)
        #: The axes that are arguments of the model function, and those that the device sweeps.
        self.arguments = [name for name in accepted if name in points.axes]
        self.swept = [name for name in points.axes if name not in accepted]
        for name, needed in accepted.items():
            if needed and name not in points.axes and (points.axes or points.size):
                raise TypeError(
                    f"the model needs an axis for its argument: {check.unknown('axis', name, points.axes)}"
                )
        points.check_cells(self.arguments)
        #: The graph of the first point. With no points it is that of the defaults, if the function has them.
        self.first: Model | None = None
        if points.size:
            self.first = self._make(job, dict.fromkeys(self.arguments, 0))
        elif not any(accepted.values()):
            self.first = self._make_default(job)
        if self.first is None:
            empty = [name for name, values in points.axes.items() if not len(values)]
            warn(
                f"there are no points, so the model is never built and the result lacks "
                f"{check.listed(job.outputs)}. Give values to "
                f"{check.listed(empty) if empty else 'the table'}."
            )
        named = self.first.named if self.first else {}
        outputs = {name: (named[name].shape, named[name].dtype) for name in job.outputs if name in named}
        #: The variables of the result, unless `post` decides them.
        self.schema: Schema = outputs if job.post is None else {}
        if job.in_memory:
            # Before the values are converted, which takes long if there are very many.
            sizes = [len(values) for name, values in points.axes.items() if name not in named]
            check_room(math.prod(sizes) if points.labels is None else points.size, self.schema)
        points.resolve(self.first, accepted)
        self._outline = self._outline_of(job, self.first) if self.first else {}
        #: Bytes that travel to and from the device for each point.
        self.point_bytes = point_bytes(outputs) + sum(named[name].nbytes for name in points.arrays)
        for name, (shape, _) in self.schema.items():
            dims_of(name, len(shape), points)

    def _make(self, job: Job, positions: dict[str, int]) -> Model:
        model = job.model
        if not isinstance(model, Model):
            values = {name: as_argument(self.points.axes[name][n]) for name, n in positions.items()}
            model = detach(model(**values))
        for name in job.outputs:
            if name not in model.named:
                raise ValueError(f"{check.unknown('array', name, model.named)} (an output needs name=)")
        return model if model is job.model else job.rewrite(model)

    def _make_default(self, job: Job) -> Model | None:
        # The defaults are no point of the sweep, so they need not work.
        with suppress(*[Exception] * bool(self.arguments)):
            return self._make(job, {})
        return None

    def _outline_of(self, job: Job, model: Model) -> dict[str, str]:
        """Describe the axes and outputs, on which all graphs of a model function must agree."""
        outline = {}
        for name in (*self.swept, *(job.outputs if job.post is None else ())):
            if name in model.params:
                outline[name] = f"a parameter of {model.params[name].dtype}"
            elif name in model.named:
                outline[name] = f"an array of {model.named[name].dtype} with shape {model.named[name].shape}"
            else:
                outline[name] = "missing"
        return outline

    def build(self, job: Job, positions: dict[str, int]) -> Model:
        """Return the model for these positions along the argument axes."""
        if self.first is not None and not any(positions.values()):
            return self.first
        model = self._make(job, positions)
        for name, found in self._outline_of(job, model).items():
            if found != self._outline[name]:
                values = ", ".join(f"{axis}={self.points.shown[axis][n]}" for axis, n in positions.items())
                advice = "" if name in self.swept else " Give post= a function that makes the outputs alike."
                raise ValueError(
                    f"{name!r} is {self._outline[name]} at the first point, "
                    f"but {found} with {values}.{advice}"
                )
        return model

    def models(self, job: Job) -> Iterator[Model]:
        """Build the model for each distinct value of the arguments."""
        size = self.points.size if self.arguments else min(self.points.size, 1)
        for span in pieces([range(size)], MOST_POINTS_AT_ONCE):
            yield from (self.build(job, positions) for positions in self.combinations(span)[0])

    def combinations(self, span: range) -> tuple[list[dict[str, int]], np.ndarray]:
        """Return the distinct values of the arguments among some points, and which of them each point has."""
        if not self.arguments:
            return [{}], np.zeros(len(span), int)
        positions = self.points.positions(np.arange(span.start, span.stop))
        firsts = [_first_equal(self.points.axes[name], positions[name]) for name in self.arguments]
        distinct, which = np.unique(firsts, axis=1, return_inverse=True)
        return [dict(zip(self.arguments, column.tolist())) for column in distinct.T], which.reshape(-1)

    def columns(self, which: np.ndarray) -> Columns:
        positions = self.points.positions(which)
        return {name: self.points.values[name][positions[name]] for name in self.swept}

    def point(self, number: int) -> dict[str, Any]:
        """Return each axis's value at a point: as the model function gets it, or as the result shows it."""
        points, values = self.points, {}
        for name, (n,) in points.positions(np.array([number])).items():
            if name in points.arrays:
                values[name] = points.values[name][n].copy()
            else:
                values[name] = as_argument((points.axes if name in self.arguments else points.shown)[name][n])
        return values

    def bound(self, post: Post | None) -> BoundPost | None:
        if post is not None and wants_point(post):
            return lambda outputs, number: post(outputs, self.point(number))
        return post and (lambda outputs, _: post(outputs))

    def part(self, span: range) -> Study:
        """Return only what another process needs to compute `span`."""
        part = copy.copy(self)
        part.points, part.first = self.points.part(span), None
        return part
