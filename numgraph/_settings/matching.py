"""Whether a tuning was made for a graph."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from numgraph import _checks as check
from numgraph._config import LaunchConfig
from numgraph._errors import GraphError, refusal, warn
from numgraph._graph import format1, ops
from numgraph._graph.blueprint import Body, Item, walk
from numgraph._graph.identity import Identity, add_outline, in_words
from numgraph._settings.configuration import Configuration, Tunable


def fingerprint(body: Body) -> str:
    """Return, as JSON, the identity by which a tuning knows its graph."""
    identity = Identity()
    add_outline(identity, body)
    return identity.to_json()


def _is_version_1(graph: str) -> bool:
    return not graph.startswith("{")


def written_graph(graph: str) -> Any:
    return graph if _is_version_1(graph) else json.loads(graph)


def read_graph(saved: Any) -> str:
    if isinstance(saved, dict):
        return Identity.from_json(json.dumps(saved)).to_json()
    return check.text(saved, "a fingerprint")


def _another_graph(what: str, arguments: dict[str, Any]) -> GraphError:
    hint = f" Build it with tuning.arguments, {arguments}, or tune" if arguments else " Tune"
    return refusal(
        f"this tuning was made for another graph, which differs in: {what}.{hint} this graph with ng.tune."
    )


def _finds_its_nodes(tunable: Tunable, items: Sequence[Item]) -> bool:
    name = re.sub(r"(#\d+)?\.\w+$", "", tunable.name)
    chosen = [items[position] for position in tunable.nodes if position < len(items)]
    named = [item for item in chosen if isinstance(item.op, ops.Launch) and name in (item.name, item.op.name)]
    return len(named) == len(tunable.nodes)


def fitting_part(
    configuration: Configuration, graphs: Sequence[str], body: Body, arguments: dict[str, Any]
) -> Configuration:
    """Return the settings that may be applied to `body`, or refuse it. `graphs` are the tuning's."""
    if any(map(_is_version_1, graphs)):
        if format1.tuning_digest(body) in graphs:
            return configuration
        items = list(walk(*body.items))
        if strays := [tunable.name for tunable in configuration if not _finds_its_nodes(tunable, items)]:
            raise _another_graph(f"the nodes that {check.listed(strays)} were set on", arguments)
        unknown = "its kernels, launches and shapes"
    else:
        identity = Identity()
        add_outline(identity, body)
        comparisons = [identity.compare(Identity.from_json(graph)) for graph in graphs]
        nearest = min(comparisons, key=lambda found: (len(found.differing), len(found.unknown)), default=None)
        if nearest is None or nearest.differing:
            raise _another_graph(in_words(nearest.differing if nearest else ["nodes"]), arguments)
        if not nearest.unknown:
            return configuration
        unknown = in_words(nearest.unknown)
    # Only a whole launch from space= can change what a kernel computes.
    unchecked = [k for k, value in configuration.items() if k.nodes and isinstance(value, LaunchConfig)]
    left_out = f", except {check.listed(tunable.name for tunable in unchecked)}" if unchecked else ""
    warn(
        f"this tuning was made by another Python or numgraph, or for another graph: {unknown} could not be "
        f"compared. Its settings that cannot change a result are applied{left_out}. Tune again to be sure."
    )
    return {tunable: value for tunable, value in configuration.items() if tunable not in unchecked}
