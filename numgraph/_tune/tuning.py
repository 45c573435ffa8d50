"""`ng.Tuning`: the settings that won, the trials behind them, and their saved form."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from numgraph import _checks as check
from numgraph._settings.apply import Overrides
from numgraph._settings.configuration import decode, describe, encode, is_plain, with_tuples
from numgraph._settings.matching import read_graph, written_graph
from numgraph._tune import report
from numgraph._tune.trial import Trial

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_FORMAT, _VERSION = "numgraph tuning", 2


class TuningRecord(NamedTuple):
    """All that a tuning knows. The names of the fields are the keys of its saved form."""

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

    def __init__(self, record: TuningRecord) -> None:
        if not isinstance(record, TuningRecord):
            raise TypeError("a Tuning comes from ng.tune or from ng.Tuning.load")
        self._record = record
        configuration = record.trials[record.chosen].configuration
        self._overrides = Overrides(configuration, record.arguments, record.device_name, record.graphs)
        self.speedup, self.device_name, self.search = record.speedup, record.device_name, record.search
        labels = report.labels_of(record.trials)
        self.settings: dict[str, Any] = {labels[tunable]: value for tunable, value in configuration.items()}
        self.arguments, self.notes = dict(record.arguments), list(record.notes)

    @property
    def trials(self) -> pandas.DataFrame:
        """A row for each candidate, the untuned graph first. An empty setting is as in the untuned graph."""
        return report.table(self._record.trials, self._record.chosen)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each trial's speed beside the untuned graph's, and return the Matplotlib axes."""
        return report.plot(self._record.trials, self._record.chosen, self._title(), ax)

    def _title(self) -> str:
        gain = f"{self.speedup:.2f}x" if self._record.chosen else "No gain beyond the noise"
        return f"{gain} on {self.device_name}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the trials as JSON."""
        record = self._record
        for name, value in record.arguments.items():
            if not is_plain(value):
                raise TypeError(
                    f"argument {name!r} is {check.shown(value)}, which JSON cannot hold. Tune over numbers, "
                    "strings or tuples, and let the model function look the rest up."
                )
        trials = [{"settings": encode(trial.configuration), **trial.measured()} for trial in record.trials]
        saved = {"format": _FORMAT, "version": _VERSION, **record._asdict(), "trials": trials}
        saved["graphs"] = list(map(written_graph, record.graphs))
        check.path(path, "path").write_text(json.dumps(saved, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Tuning:
        """Read what `save` wrote."""
        data = check.path(path, "path").read_bytes()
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
            return cls(TuningRecord(**saved))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read a tuning from {path}: {problem}") from None

    def to_t4(self, path: str | os.PathLike[str]) -> None:
        """Write the trials in T4, the autotuners' common format for results. Its times are milliseconds."""
        check.path(path, "path").write_text(json.dumps(report.t4(self._record.trials), indent=1) + "\n")

    def _repr_html_(self) -> str:
        record = self._record
        return report.summary(record.trials, record.chosen, self._title(), self.search, self.notes)

    def __repr__(self) -> str:
        count = len(self._record.trials)
        head = f"{self.speedup:.2f}x on {self.device_name}, {count} trial{'s' * (count > 1)}, {self.search}"
        return "\n".join([f"<Tuning: {describe(self._overrides.configuration)}; {head}>", *self.notes])


def overrides_of(tuning: object) -> Overrides | None:
    """Read the argument `tuning=`."""
    if tuning is not None and not isinstance(tuning, Tuning):
        hint = "; read a saved one with ng.Tuning.load" * isinstance(tuning, str | os.PathLike)
        raise TypeError(f"tuning must be an ng.Tuning, not {check.shown(tuning)}{hint}")
    return None if tuning is None else tuning._overrides  # noqa: SLF001
