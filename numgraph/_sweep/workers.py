"""Whether a Dask worker has the code that its client has.

Python pickles a function of a module by its name. So a worker that imported the module before it was
edited, or that has another copy of it, computes something else.
"""

from __future__ import annotations

from typing import NamedTuple

from numgraph._graph.identity import Identity, in_words
from numgraph._python.fingerprint import Fingerprint, fingerprint
from numgraph._sweep.identity import add_model
from numgraph._sweep.job import Job, Study
from numgraph._sweep.model import Model

_WAY_OUT = (
    "Workers import your modules for themselves, and do not see a reload or a variable that was set here. "
    "Call client.restart(), and keep settings in the file or pass them with functools.partial."
)
#: What a model function may draw at random, so that it differs without any edit.
_DRAWN = ("contents", "constants", "parameter")


def functions_of(job: Job) -> dict[str, Fingerprint]:
    functions = {"the model function": None if isinstance(job.model, Model) else job.model, "post": job.post}
    return {name: fingerprint(function) for name, function in functions.items() if function is not None}


class Expectation(NamedTuple):
    """What the client has."""

    functions: dict[str, Fingerprint]
    #: For a model function: the first point, and the identity of its graph as JSON.
    first: Study | None
    graph: str

    @classmethod
    def of(cls, functions: dict[str, Fingerprint], job: Job, study: Study) -> Expectation:
        if isinstance(job.model, Model) or study.first is None:
            return cls(functions, None, "")
        return cls(functions, study.part(range(1)), add_model(Identity(), study.first, job, study).to_json())

    def check(self, job: Job, own: dict[str, Fingerprint]) -> list[str]:
        """Refuse a worker that is sure to compute something else. Return warnings if it may."""
        doubts = []
        for name, theirs in self.functions.items():
            same = theirs.same_code(own[name])
            if same is False:
                raise ValueError(f"the code of {name} on a worker differs from the code here. {_WAY_OUT}")
            if not same or (theirs.values, theirs.state) != (own[name].values, own[name].state):
                doubts.append(name)
        warnings = [f"something that {name} uses is not the same on a worker. {_WAY_OUT}" for name in doubts]
        if self.first is None:
            return warnings
        model = self.first.build(job, dict.fromkeys(self.first.arguments, 0))
        built = add_model(Identity(), model, job, self.first)
        differing = built.compare(Identity.from_json(self.graph)).differing
        problem = f"a worker builds another graph than this process, which differs in: {in_words(differing)}."
        drawn = "the model function" not in doubts and all(key.startswith(_DRAWN) for key in differing)
        if differing and not drawn:
            raise ValueError(f"{problem} {_WAY_OUT}")
        return warnings + [f"{problem} If it draws random numbers, give it a seed."] * bool(differing)
