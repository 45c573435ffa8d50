"""Computes ranges of points, for a graph or for a function that builds one for each of some values."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgraph import _checks as check
from numgraph._graph.arrays import Array
from numgraph._run.device import open_device
from numgraph._sweep.engine import Columns, Engine
from numgraph._sweep.family import Family, Member
from numgraph._sweep.model import Model, detach
from numgraph._sweep.outcome import Outcome, Post, finish
from numgraph._sweep.points import Points
from numgraph._sweep.recipe import Recipe, result_type

#: The graphs of a model function are built so many at a time, or as many as hold so many bytes.
_MOST_MEMBERS, _MOST_MEMBER_BYTES = 1024, 2**28
_MOST_POINTS_AT_ONCE = 2**16
_KEPT_ENGINES = 8


class Job(NamedTuple):
    """All that decides a sweep's results, apart from its points. It can be sent to another process."""

    model: Model | Callable[..., Any]
    outputs: tuple[str, ...]
    post: Post | None
    device: str | None
    strategy: str
    specialize: bool

    def arguments(self, points: Points) -> list[str]:
        """Return the axes that are arguments of the model function."""
        if isinstance(self.model, Model):
            return []
        parameters = inspect.signature(self.model).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in points.axes:
                raise TypeError(
                    f"the model needs an axis for its argument: {check.unknown('axis', parameter.name, points.axes)}"
                )
        return [parameter.name for parameter in named if parameter.name in points.axes]

    def build(self, points: Points, positions: dict[str, int]) -> Model:
        """Return the model for these positions along the argument axes."""
        model = self.model
        if not isinstance(model, Model):
            values = {name: points.axes[name][n] for name, n in positions.items()}
            # A float64 or an int64 from an array means what the same number in a list means.
            plain = {name: v.item() if type(v) in (np.float64, np.int64) else v for name, v in values.items()}
            model = detach(model(**plain))
        for name in self.outputs:
            if name not in model.named:
                raise ValueError(check.unknown("array", name, model.named))
        return model

    def combinations(self, points: Points, span: range) -> tuple[list[dict[str, int]], np.ndarray]:
        """Return the distinct values of the arguments among some points, and which of them each point has."""
        names, positions = self.arguments(points), points.positions(np.arange(span.start, span.stop))
        firsts = [_first_equal(points.axes[name], positions[name]) for name in names]
        distinct, which = np.unique(np.reshape(firsts, (len(names), len(span))), axis=1, return_inverse=True)
        return [dict(zip(names, column.tolist())) for column in distinct.T], which.reshape(-1)


def _first_equal(values: Any, positions: np.ndarray) -> np.ndarray:
    """Replace each position by the first of them that has the same value."""
    distinct, back = np.unique(positions, return_inverse=True)
    first: dict[Any, int] = {}
    keys = (
        repr(v) if isinstance(v, int | float | str | np.generic) else n for n in distinct for v in [values[n]]
    )
    return np.array([first.setdefault(key, n) for key, n in zip(keys, distinct.tolist())], int)[back]


class Solver:
    """Keeps the engines of one job. `size` is the number of points, if it will only be asked once."""

    def __init__(self, job: Job, size: int | None = None) -> None:
        self.job, self.size = job, size
        self.device = open_device(job.device)
        self.label, self.name = self.device.label, self.device.name
        self._engines: OrderedDict[Any, Engine] = OrderedDict()
        #: The strategies that have been used, each with the reason why no faster one was.
        self.choices: dict[str, str] = {}
        self._forms: set[Any] = set()

    @property
    def compiles(self) -> int:
        return len(self._forms)

    def _engine(
        self,
        key: Any,
        points: Points,
        make: Callable[[], tuple[Model, list[str], dict[str, Array]]],
        size: int | None,
    ) -> Engine:
        axes = [name for name in points.axes if name not in self.job.arguments(points)]
        key = key, frozenset(axes)
        if key not in self._engines:
            while len(self._engines) >= _KEPT_ENGINES:
                self._engines.popitem(last=False)
            model, swept, given = make()
            swept += [name for name in axes if name not in points.arrays]
            recipe = Recipe(
                model, self.job.outputs, swept, given | {name: model.named[name] for name in points.arrays}
            )
            self._engines[key] = Engine(recipe, self.device, self.job.strategy, self.job.specialize, size)
            self._forms |= self._engines[key].forms
        self._engines.move_to_end(key)
        engine = self._engines[key]
        self.choices.setdefault(*engine.choice)
        return engine

    def solve(self, points: Points, first: Model, spans: Iterable[range]) -> Iterator[Outcome]:
        """Yield outcomes, each valid until the next. `first` is the model of the first point."""
        arguments = self.job.arguments(points)

        def columns(which: np.ndarray) -> Columns:
            positions = points.positions(which)
            return {
                name: values[positions[name]]
                for name, values in points.values.items()
                if name not in arguments
            }

        if arguments:
            parts = (
                s[n : n + _MOST_POINTS_AT_ONCE] for s in spans for n in range(0, len(s), _MOST_POINTS_AT_ONCE)
            )
            batches = (batch for part in parts for batch in self._by_family(points, first, part, columns))
        else:
            key = None if isinstance(self.job.model, Model) else Family([Member(first)], ()).key
            batches = self._engine(key, points, lambda: (first, [], {}), self.size).run(spans, columns)
        for batch in batches:
            yield finish(batch, self.job.post)

    def _by_family(
        self, points: Points, first: Model, span: range, columns: Callable[[np.ndarray], Columns]
    ) -> Iterator[Any]:
        combinations, which = self.job.combinations(points, span)
        waiting: dict[int, Member] = {}
        held = 0
        for number, positions in enumerate(combinations):
            model = self.job.build(points, positions)
            check_alike(model, first, points, self.job, positions)
            waiting[number] = Member(model)
            held += sum(storage.nbytes for storage in waiting[number].storages)
            if len(waiting) < _MOST_MEMBERS and held < _MOST_MEMBER_BYTES and number + 1 < len(combinations):
                continue
            groups: dict[bytes, list[int]] = {}
            for n, member in waiting.items():
                groups.setdefault(member.structure, []).append(n)
            for numbers in groups.values():
                yield from self._run_family(
                    points, [waiting[n] for n in numbers], numbers, span, which, columns
                )
            waiting, held = {}, 0

    def _run_family(
        self,
        points: Points,
        members: Sequence[Member],
        numbers: list[int],
        span: range,
        which: np.ndarray,
        columns: Callable[[np.ndarray], Columns],
    ) -> Iterator[Any]:
        family = Family(members, points.axes.keys() - set(self.job.arguments(points)))
        chosen = np.flatnonzero(np.isin(which, numbers)) + span.start
        engine = self._engine(family.key, points, family.model, self.size and len(chosen))

        def all_columns(part: np.ndarray) -> Columns:
            return {**columns(part), **family.columns(np.searchsorted(numbers, which[part - span.start]))}

        return engine.run([chosen], all_columns)


def check_alike(model: Model, first: Model, points: Points, job: Job, positions: dict[str, int]) -> None:
    """Refuse a graph whose axes or outputs do not fit those of the first graph."""
    values = ", ".join(f"{name}={points.shown[name][n]}" for name, n in positions.items())
    for name in points.axes.keys() - positions.keys():
        kinds = [m.params.get(name, m.named.get(name)) for m in (model, first)]
        if len({(type(k), getattr(k, "dtype", None), getattr(k, "shape", None)) for k in kinds}) > 1:
            raise ValueError(f"axis {name!r} is {kinds[1]} in the first graph, but {kinds[0]} with {values}")
    if job.post is None and result_type(model, job.outputs) != result_type(first, job.outputs):
        shapes = [[m.named[name] for name in job.outputs] for m in (model, first)]
        raise ValueError(
            f"with {values} the outputs are {shapes[0]}, but at the first point {shapes[1]}. "
            "Give post= a function that reduces them to one shape."
        )
