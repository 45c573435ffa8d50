"""Digests of all that decides a sweep's results, by which a store knows its own sweep."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from numgraph._sweep.family import Member
from numgraph._sweep.identity import function_identity
from numgraph._sweep.job import MOST_POINTS_AT_ONCE, Job, Study, pieces

#: What it means if each part differs.
MEANINGS = {
    "points": "the points",
    "outputs": "the outputs",
    "graph": "the graph or its compiled kernels",
    "values": "first contents, constants or parameters",
    "post": "the post function",
    "device": "the kind of device",
    "specialize": "specialize=",
}


def fingerprint(job: Job, study: Study, device: str) -> dict[str, str]:
    digests = {part: hashlib.sha256() for part in MEANINGS}

    def add(part: str, *items: Any) -> None:
        for item in items:
            if isinstance(item, np.ndarray) and not item.dtype.hasobject:
                add(part, item.dtype.str, item.shape)
                digests[part].update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            else:
                digests[part].update(repr(item.tolist() if isinstance(item, np.ndarray) else item).encode())

    points = study.points
    add("points", points.dims, points.shape)
    for name, (_, values) in points.coords().items():
        add("points", name, values)
    for name in points.arrays:
        add("points", name, points.values[name])
    # A model function can read anything, so only the graphs that it builds tell whether it has changed.
    for span in pieces([range(points.size if study.arguments else min(points.size, 1))], MOST_POINTS_AT_ONCE):
        for positions in study.combinations(span)[0]:
            member = Member(study.build(job, positions))
            add("graph", member.structure)
            add("values", member.values)
    add("outputs", sorted(job.outputs))
    add("post", job.post and function_identity(job.post))
    add("device", device.partition(":")[0])
    add("specialize", job.specialize)
    return {part: digest.hexdigest()[:32] for part, digest in digests.items()}
