"""Trials as a table, as a picture, as a notebook's summary, and in the T4 results format."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numgraph import _checks as check
from numgraph._settings.configuration import Setting, Tunable, describe, shown
from numgraph._tune.trial import Trial, TrialStatus

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_COLUMNS = ("status", "seconds", "spread", "samples", "speedup", "chosen", "cached", "reason")
_T4_INVALIDITY = {
    TrialStatus.WRONG: "correctness",
    TrialStatus.CANNOT_COMPILE: "compile",
    TrialStatus.CANNOT_RUN: "runtime",
}
_MOST_BARS, _MOST_ROWS = 40, 5
_COLOURS = {"chosen": "#1b7837", "untuned": "#444444", "correct": "#92b8d8", "rejected": "#c0392b"}


def labels_of(trials: Sequence[Trial]) -> dict[Tunable, str]:
    """Name each tunable. An argument gives way to a column or to another tunable of its name."""
    tunables = {tunable for trial in trials for tunable in trial.configuration}
    taken = {*_COLUMNS, *(tunable.name for tunable in tunables if tunable.setting is not Setting.ARGUMENT)}
    return {k: k.name + ".argument" * (k.setting is Setting.ARGUMENT and k.name in taken) for k in tunables}


def _configurations(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Give each trial a value for every tunable: `None` where it is as in the untuned graph."""
    labels = labels_of(trials)
    rows = [{labels[k]: shown(value) for k, value in trial.configuration.items()} for trial in trials]
    blank = dict.fromkeys(name for row in rows for name in row)
    return [blank | row for row in rows]


def table(trials: Sequence[Trial], chosen: int) -> pandas.DataFrame:
    import pandas

    from numgraph._measure.table import Table

    untuned = trials[0].seconds
    measured = [
        (t.status, t.seconds, t.spread, len(t.samples), untuned / t.seconds, n == chosen, t.cached, t.reason)
        for n, t in enumerate(trials)
    ]
    settings = pandas.DataFrame(_configurations(trials), index=range(len(trials)), dtype=object)
    plain = [(status.value, *rest) for status, *rest in measured]
    return Table(settings.join(pandas.DataFrame(plain, columns=_COLUMNS)).rename_axis("trial"))


def summary(trials: Sequence[Trial], chosen: int, title: str, search: str, notes: Sequence[str]) -> str:
    """Return HTML with the outcome, the notes, and the fastest trials beside the untuned graph."""
    correct = sorted((n for n, trial in enumerate(trials) if trial.correct), key=lambda n: trials[n].seconds)
    kept = sorted({0, chosen, *correct[:_MOST_ROWS]}, key=lambda n: trials[n].seconds)
    rows = [
        (
            str(n),
            describe(trials[n].configuration),
            f"{trials[n].seconds * 1e3:,.3f} ms",
            f"{trials[0].seconds / trials[n].seconds:.2f}x",
            "chosen" * (n == chosen),
        )
        for n in kept
    ]

    def row(tag: str, cells: Sequence[str]) -> str:
        texts = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(texts)}</tr>"

    facts = [f"Settings: {describe(trials[chosen].configuration)}", f"Search: {search}", *notes]
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(title)}</b></p>'
        f"<ul>{''.join(f'<li>{html.escape(fact)}</li>' for fact in facts)}</ul>"
        f"<table><thead>{row('th', ('trial', 'settings', 'time', 'speedup', ''))}</thead>"
        f"<tbody>{''.join(row('td', cells) for cells in rows)}</tbody></table>"
        f"<p><small>The table has {len(rows)} of {len(trials)} trials; .trials and .plot() show more. "
        "A trial is a short run, so its speedup is only an estimate.</small></p></div>"
    )


def t4(trials: Sequence[Trial]) -> dict[str, Any]:
    results = [
        {
            "configuration": configuration,
            "times": {"compilation_time": trial.setup * 1e3, "runtimes": [s * 1e3 for s in trial.samples]},
            "invalidity": "correct" if trial.correct else _T4_INVALIDITY[trial.status],
            "correctness": int(trial.correct),
            "objectives": ["time"],
            "measurements": [{"name": "time", "value": trial.seconds * 1e3, "unit": "ms"}] * trial.correct,
        }
        for trial, configuration in zip(trials, _configurations(trials))
    ]
    return {"schema_version": "1.0.0", "results": results}


def plot(trials: Sequence[Trial], chosen: int, title: str, ax: Axes | None) -> Axes:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("Tuning.plot needs Matplotlib: pip install '.[plot]' in the clone") from None
    if ax is not None and not isinstance(ax, plt.Axes):
        raise TypeError(f"ax must be Matplotlib axes, not {check.shown(ax)}")

    seconds = [trial.seconds for trial in trials]
    ranked = sorted(range(len(trials)), key=lambda n: (not trials[n].correct, np.nan_to_num(seconds[n])))
    kept = {0, chosen, *ranked[: _MOST_BARS * 3 // 4], *ranked[-_MOST_BARS // 4 :]}
    rows = [n for n in ranked if n in kept]
    labels = [textwrap.fill(describe(trials[n].configuration), 70, max_lines=2) for n in rows]
    if ax is None:
        each = 0.34 if any("\n" in label for label in labels) else 0.22
        ax = plt.subplots(figsize=(9, 1.4 + each * len(rows)), layout="constrained")[1]
    for y, n in enumerate(rows):
        trial = trials[n]
        role = {0: "untuned", chosen: "chosen"}.get(n, "correct" if trial.correct else "rejected")
        speeds: Any = [seconds[0] / seconds[n] if trial.samples else 0.0]
        ax.barh(y, speeds[0], color=_COLOURS[role], alpha=1 if trial.correct else 0.35)
        if len(trial.samples) > 1:
            speeds = seconds[0] / np.percentile(trial.samples, (75, 25))
            ax.plot(speeds, (y, y), color="black", linewidth=1)
        text = "chosen" if n == chosen else "" if trial.correct else trial.status
        ax.text(speeds[-1], y, f" {text}", va="center", fontsize="small", color=_COLOURS[role])
    ax.axvline(1, color=_COLOURS["untuned"], linewidth=0.8, linestyle="dotted")
    ax.set_yticks(range(len(rows)), labels, fontsize="small", parse_math=False)
    ax.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, ax.get_xlim()[1] * 1.12))
    shown_part = f" ({len(rows)} of {len(trials)} trials)" * (len(rows) < len(trials))
    ax.set(xlabel="speed relative to untuned (median and quartiles)", title=title + shown_part)
    return ax
