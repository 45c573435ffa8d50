"""The identity of a sweep, and whether a store's is the same."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numgraph._graph.identity import Identity, add_graph, in_words
from numgraph._python.fingerprint import Snapshot, array_digest
from numgraph._sweep import format1
from numgraph._sweep.job import Job, Study, wants_point
from numgraph._sweep.model import Model

FORMAT = 2
ATTRIBUTE = "numgraph_identity"
_NEW_PATH = "give store= a new path"


class Unverified(NamedTuple):
    """What is left open about a store that was not refused."""

    #: In words: the parts of which only a new computation can tell whether they differ.
    unknown: str
    warnings: list[str]


def add_model(identity: Identity, model: Model, job: Job, study: Study) -> Identity:
    defaults = {name: param.default.tobytes() for name, param in model.params.items()}
    arrays = {name: model.named[name] for name in (*job.outputs, *study.points.arrays)}
    add_graph(identity, model.body, defaults, arrays, study.swept)
    return identity


def _values(array: np.ndarray) -> Any:
    return array.tolist() if array.dtype.kind == "U" else array_digest(array)


def _objects(study: Study) -> list[Any]:
    """List the values of the model function's arguments of which a label may not tell all."""
    points = study.points
    axes = (points.axes[name] for name in study.arguments if points.shown[name].dtype.kind == "U")
    return [value for values in axes for value in values if not isinstance(value, str)]


def identify(job: Job, study: Study, device: str) -> Identity:
    identity, points = Identity(), study.points
    identity.add("points", points.dims, points.shape)
    for name, values in [*points.labelling().items(), *((n, points.values[n]) for n in points.arrays)]:
        identity.add("points", name, _values(values))
    # A model function can read anything, so only the graphs that it builds tell whether it has changed.
    for model in study.models(job):
        add_model(identity, model, job, study)
    identity.add("outputs", sorted(job.outputs))
    if job.post is not None:
        given = _objects(study) if wants_point(job.post) else []
        identity.add_code("post", Snapshot(job.post, *given).fingerprint)
    identity.add("device", device.partition(":")[0])
    identity.add("specialize", job.specialize)
    return identity


def another_sweep(path: Path, what: str) -> ValueError:
    return ValueError(
        f"the store {path} holds another sweep, which differs in: {what}. "
        "Give store= a new path, or delete the store."
    )


def _causes(differing: list[str], study: Study) -> list[str]:
    """Leave out what differs only because the points or the outputs do."""
    own = [key for key in differing if key in ("points", "outputs", "post", "device", "specialize")]
    if "points" in own and study.arguments:
        return own
    if "points" in own or "outputs" in own:
        return [key for key in differing if key in own or key == "nodes" or key.startswith("kernel:")]
    return differing


def _changed(path: Path, key: str) -> str:
    user = "post" if key == "post" else in_words([key])
    return (
        f"a list, dict, object or file that {user} refers to has changed since the store {path} was begun, "
        f"and its finished points are not computed again. If the results depend on that, {_NEW_PATH}."
    )


def _unseen(path: Path, what: str) -> str:
    return (
        f"there is no telling whether {what} has changed since the store {path} was begun, and its finished "
        f"points are not computed again. If it has, {_NEW_PATH}."
    )


class SweepIdentity:
    """The identity of the sweep that asks for a store, in each format that the store may have."""

    def __init__(self, job: Job, study: Study, device: str) -> None:
        self._job, self._study, self._device = job, study, device
        self.identity = identify(job, study, device)

    def check(self, path: Path, attrs: Mapping[str, Any]) -> Unverified:
        """Refuse a store with these attributes if it holds another sweep."""
        version = attrs["numgraph_format"]
        if version == 1 and ATTRIBUTE not in attrs:
            return self._check_format_1(path, attrs)
        try:
            saved = Identity.from_json(attrs[ATTRIBUTE]) if version in (1, FORMAT) else None
        except (ValueError, TypeError, LookupError, AttributeError):
            saved = None
        if saved is None:
            raise ValueError(
                f"the store {path} has format {version}, with an identity that this numgraph cannot read. "
                f"Upgrade numgraph, or {_NEW_PATH}."
            )
        differing, unknown, doubtful = self.identity.compare(saved)
        if differing:
            raise another_sweep(path, in_words(_causes(differing, self._study)))
        unseen = [
            f"{what}, which {in_words([key])} uses,"
            for key, part in self.identity.parts.items()
            for what in part.unseen
        ]
        warnings = [_changed(path, key) for key in doubtful] + [_unseen(path, what) for what in unseen[:1]]
        return Unverified(in_words(unknown), warnings)

    def _check_format_1(self, path: Path, attrs: Mapping[str, Any]) -> Unverified:
        digests, blind = format1.digests(self._job, self._study, self._device)
        changed = [part for part, digest in digests.items() if attrs.get(f"fingerprint_{part}") != digest]
        # Another Python changes the first two. The order of the values follows the graph's.
        open_parts = {"graph", "post", *["values"] * ("graph" in changed)}
        if certain := [part for part in changed if part not in open_parts]:
            raise another_sweep(path, "; ".join(format1.MEANINGS[part] for part in certain))
        if changed:
            return Unverified("; ".join(format1.MEANINGS[part] for part in changed), [])
        post = self._job.post
        if post is not None and attrs.get("numgraph_post_values") != format1.reach_identity(post):
            return Unverified("", [_changed(path, "post")])
        return Unverified("", [_unseen(path, what) for what in blind[:1]])
