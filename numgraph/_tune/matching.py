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
from numgraph._tune.choice import Choice, Knob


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


def _finds_its_nodes(knob: Knob, items: Sequence[Item]) -> bool:
    name = re.sub(r"(#\d+)?\.\w+$", "", knob.name)
    chosen = [items[position] for position in knob.nodes if position < len(items)]
    named = [item for item in chosen if isinstance(item.op, ops.Launch) and name in (item.name, item.op.name)]
    return len(named) == len(knob.nodes)


def fitting_part(choice: Choice, graphs: Sequence[str], body: Body, arguments: dict[str, Any]) -> Choice:
    """Return the settings that may be applied to `body`, or refuse it. `graphs` are the tuning's."""
    if any(map(_is_version_1, graphs)):
        if format1.tuning_digest(body) in graphs:
            return choice
        items = list(walk(*body.items))
        if strays := [knob.name for knob in choice if not _finds_its_nodes(knob, items)]:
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
            return choice
        unknown = in_words(nearest.unknown)
    # Only a whole launch from space= can change what a kernel computes.
    unchecked = [knob for knob, value in choice.items() if knob.nodes and isinstance(value, LaunchConfig)]
    left_out = f", except {check.listed(knob.name for knob in unchecked)}" if unchecked else ""
    warn(
        f"this tuning was made by another Python or numgraph, or for another graph: {unknown} could not be "
        f"compared. Its settings that cannot change a result are applied{left_out}. Tune again to be sure."
    )
    return {knob: value for knob, value in choice.items() if knob not in unchecked}
