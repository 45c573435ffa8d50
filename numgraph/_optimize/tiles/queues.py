"""The timetable of a block that streams through the planes of a 3-D lattice.

Each stage works some planes behind the one before it. What it writes is a new version of a field, of which
the last few planes wait in a queue of registers.
"""

from __future__ import annotations

from typing import NamedTuple

from numgraph._kernel.cells.parts import Field
from numgraph._optimize.tiles.stencil import Stencil


class Version(NamedTuple):
    """A field as the stage with this position left it. As it was loaded, it has the position -1."""

    field: Field
    position: int


class Entry(NamedTuple):
    """What one stage does in each round."""

    lag: int
    #: For each plane that it reads, the queue and the place in that.
    reads: dict[Field, tuple[Version, int]]
    writes: list[Version]


class Timetable:
    def __init__(self, stencil: Stencil, depth: int) -> None:
        latest = {field: Version(field, -1) for field in stencil.types}
        #: By how many planes each version is behind the first that a round loads.
        self.lags: dict[Version, int] = {}
        stages, lag = [], stencil.reach[2] + 1
        for position, stage in enumerate(stencil.stages * depth):
            reaches = [reach for part in stage.parts for reach in part.reaches]
            sources = {
                stage.field(r.field)._replace(plane=r.near[2]): latest[stage.field(r.field)] for r in reaches
            }
            lag = max([lag, *(self.lags[v] + w.plane for w, v in sources.items() if v.position >= 0)])
            for window, version in (pair for pair in sources.items() if pair[1].position < 0):
                # A plane is loaded a round before it is needed, so that nothing waits for it.
                self.lags[version] = min(self.lags.get(version, lag), lag - window.plane - 1)
            writes = sorted({Version(stage.field(r.field), position) for r in reaches if r.written})
            self.lags |= dict.fromkeys(writes, lag)
            latest |= {version.field: version for version in writes}
            stages.append((lag, sources, writes))
        self.entries = [
            Entry(lag, {w: (v, lag - w.plane - self.lags[v]) for w, v in sources.items()}, writes)
            for lag, sources, writes in stages
        ]
        self.lengths = dict.fromkeys(self.lags, 1)
        for version, age in (place for entry in self.entries for place in entry.reads.values()):
            self.lengths[version] = max(self.lengths[version], age + 1)
        self.loaded = [version for version in self.lags if version.position < 0]
        self.stored = [latest[field] for field in sorted(stencil.written)]
        self.lag = lag

    @property
    def held(self) -> int:
        """The bytes of one cell that pass from a round to the next."""
        return sum(max(version.field.size, 4) * (length - 1) for version, length in self.lengths.items())
