"""`ng.Tuning`: the settings that won, the trials behind them, and their saved form."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numgraph import _checks as check
from numgraph._errors import warn
from numgraph._graph.blueprint import Body
from numgraph._plan.steps import Settings
from numgraph._sweep.model import Model
from numgraph._tune import report
from numgraph._tune.choice import Choice, apply, whole
from numgraph._tune.matching import fitting_part, read_graph, written_graph
from numgraph._tune.study import Adjustment
from numgraph._tune.trial import Trial, decode, describe, encode, is_plain, with_tuples

if TYPE_CHECKING:
    import pandas

_FORMAT, _VERSION = "numgraph tuning", 2


class Findings(NamedTuple):
    #: The fingerprints of the graphs that the winner was checked on.
    graphs: list[str]
    device_name: str
    arguments: dict[str, Any]
    speedup: float
    search: str
    notes: list[str]
    #: The winner's position among the trials, of which the first is the untuned graph's.
    chosen: int
    trials: list[Trial]


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, not {check.shown(path)}")
    return Path(path)


class Tuning:
    """The result of `ng.tune`. Pass it as `tuning=` to `Graph.instantiate`, `ng.sweep` or `ng.Sweep`.

    Attributes
    ----------
    speedup : float
        The untuned graph's time over the tuned one's. It is 1.0 if the untuned settings were kept.
    settings : dict
        What differs from the untuned graph.
    arguments : dict
        The values of the model function's arguments that were in the space.
    device_name : str
        The device that it was measured on.
    search : {"exhaustive", "node by node", "out of time", "interrupted"}
        How far the search came.
    notes : list of str
        What limited the search or the check, and what would open more choices.
    """

    def __init__(self, findings: Findings) -> None:
        if not isinstance(findings, Findings):
            raise TypeError("a Tuning comes from ng.tune or from ng.Tuning.load")
        self._findings = findings
        self._choice: Choice = findings.trials[findings.chosen].choice
        self.speedup, self.device_name, self.search = findings.speedup, findings.device_name, findings.search
        labels = report.labels_of(findings.trials)
        self.settings = {labels[knob]: value for knob, value in self._choice.items()}
        self.arguments, self.notes = dict(findings.arguments), list(findings.notes)

    @property
    def trials(self) -> pandas.DataFrame:
        """A row for each candidate, the untuned graph first. An empty setting is as in the untuned graph."""
        return report.table(self._findings.trials, self._findings.chosen)

    def plot(self, ax: Any = None) -> Any:
        """Draw each trial's speed beside the untuned graph's, and return the Matplotlib axes."""
        gain = f"{self.speedup:.2f}x" if self._findings.chosen else "No gain beyond the noise"
        title = f"{gain} on {self.device_name}"
        return report.plot(self._findings.trials, self._findings.chosen, title, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the trials as JSON."""
        findings = self._findings
        for name, value in findings.arguments.items():
            if not is_plain(value):
                raise TypeError(
                    f"argument {name!r} is {check.shown(value)}, which JSON cannot hold. Tune over numbers, "
                    "strings or tuples, and let the model function look the rest up."
                )
        trials = [{"settings": encode(trial.choice), **trial.measured()} for trial in findings.trials]
        saved = {"format": _FORMAT, "version": _VERSION, **findings._asdict(), "trials": trials}
        saved["graphs"] = list(map(written_graph, findings.graphs))
        _path(path).write_text(json.dumps(saved, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Tuning:
        """Read what `save` wrote."""
        data = _path(path).read_bytes()
        try:
            saved = json.loads(data)
            if not isinstance(saved, dict) or saved.pop("format", None) != _FORMAT:
                raise ValueError("it was not written by Tuning.save")
            if (version := saved.pop("version")) not in (1, _VERSION):
                raise ValueError(f"it has version {version!r}, and this numgraph reads 1 and {_VERSION}")
            saved["trials"] = [Trial.read(decode(trial.pop("settings")), trial) for trial in saved["trials"]]
            saved["arguments"] = {name: with_tuples(value) for name, value in saved["arguments"].items()}
            saved["graphs"] = list(map(read_graph, saved["graphs"]))
            saved["speedup"] = float(saved["speedup"])
            return cls(Findings(**saved))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read a tuning from {path}: {problem}") from None

    def to_t4(self, path: str | os.PathLike[str]) -> None:
        """Write the trials in T4, the autotuners' common format for results. Its times are milliseconds."""
        _path(path).write_text(json.dumps(report.t4(self._findings.trials), indent=1) + "\n")

    def _applied(self, body: Body) -> Body:
        """Return `body` with the settings, or refuse a graph that they were not checked on."""
        return apply(body, fitting_part(self._choice, self._findings.graphs, body, self.arguments))

    def _changed(self, model: Model) -> Model:
        return model._replace(body=self._applied(model.body))

    def _adjustment(self) -> Adjustment:
        # A sweep sends this to its workers with each task, and they have no use for the other trials.
        slim = Tuning(self._findings._replace(chosen=0, trials=[Trial(self._choice, "ok")]))
        return Adjustment(slim._changed, self._choice, self._findings.arguments)

    def _settings(self, settings: Settings) -> Settings:
        return dataclasses.replace(settings, unroll=whole(self._choice, "unroll", settings.unroll))

    def _warn_if_elsewhere(self, device_name: str) -> None:
        if device_name != self.device_name:
            message = f"this tuning was measured on {self.device_name}, and may not suit {device_name}"
            warn(message)

    def __repr__(self) -> str:
        count = len(self._findings.trials)
        head = f"{self.speedup:.2f}x on {self.device_name}, {count} trial{'s' * (count > 1)}, {self.search}"
        return "\n".join([f"<Tuning: {describe(self._choice)}; {head}>", *self.notes])


def read_tuning(value: Any) -> Tuning | None:
    if value is not None and not isinstance(value, Tuning):
        hint = "; read a saved one with ng.Tuning.load" * isinstance(value, str | os.PathLike)
        raise TypeError(f"tuning must be an ng.Tuning, not {check.shown(value)}{hint}")
    return value
