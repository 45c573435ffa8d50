"""A graph as DOT text, and as a picture for notebooks."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator

from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Body, Item, bodies_of, visible_predecessors

_SHAPES = {"kernel": "box", "loop": "hexagon", "branch": "diamond", "child": "folder"}


def _quoted(*lines: str) -> str:
    """Write lines as one DOT string in which no character has a meaning of its own."""

    def escaped(line: str) -> str:
        printable = "".join(c if c.isprintable() else " " for c in line)
        return printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(escaped(line) for line in lines if line) + '"'


def _array(array: ArrayRef) -> str:
    return array.name or f"{array.dtype}{list(array.shape)}"


def _label(item: Item) -> list[str]:
    op = item.op
    if isinstance(op, ops.Launch):
        config = op.config
        extras = ("priority", "cluster", "cluster_policy", "shared_memory", "cooperative")
        settings = [f"{name} {getattr(config, name)}" for name in extras if getattr(config, name)]
        names = dict.fromkeys(array.name for array, _ in op.arrays() if array.name)
        return [op.name, ", ".join(names), f"grid {config.grid}, block {config.block}", *settings]
    if isinstance(op, ops.Loop):
        return [f"loop({op.start}, {op.stop}, {op.step})", "" if op.until is None else f"until {op.until}"]
    if isinstance(op, ops.Branch):
        return [f"branch on {op.selector}"]
    detail = op.op if isinstance(op, ops.Reduce) else getattr(getattr(op, "fn", None), "__name__", "")
    return [f"{op.kind} {detail}".strip(), ", ".join(_array(array) for array, _ in op.arrays())]


def _statements(body: Body, numbers: Iterator[int], roots: list[str]) -> Iterator[str]:
    """Yield a body's statements, and add the nodes that have no predecessor to `roots`."""
    preds = visible_predecessors(body)
    names = {serial: f"n{next(numbers)}" for serial in preds}
    for item in body.items:
        if item.serial not in names:
            continue
        name, kind = names[item.serial], item.op.kind
        head = (
            f"{name} [label={_quoted(item.name or '', *_label(item))}, shape={_SHAPES.get(kind, 'ellipse')}];"
        )
        if not bodies_of(item):
            yield head
        else:
            yield from (f"subgraph cluster_{name} {{", 'label=""; style=rounded;', head)
            for inner in bodies_of(item):
                case = "otherwise" if inner.case is None else f"case {inner.case}"
                case = case if isinstance(item.op, ops.Branch) else ""
                first: list[str] = []
                yield f"subgraph cluster_{next(numbers)} {{ label={_quoted(case)}; style=dotted;"
                yield from _statements(inner, numbers, first)
                yield "}"
                yield from (f"{name} -> {root} [style=dashed];" for root in first)
            yield "}"
        before = sorted(names[pred] for pred in preds[item.serial])
        yield from (f"{pred} -> {name};" for pred in before)
        if not before:
            roots.append(name)


def to_dot(body: Body) -> str:
    statements = _statements(body, itertools.count(), [])
    return "\n".join(["digraph numgraph {", 'node [fontname="sans-serif", fontsize=10];', *statements, "}\n"])


def picture(dot: str, summary: str) -> dict[str, str]:
    """Return a notebook's display data: SVG if Graphviz is installed, and else the DOT text."""
    try:
        import graphviz

        return {"image/svg+xml": graphviz.Source(dot).pipe("svg", encoding="utf-8"), "text/plain": summary}
    except (ImportError, RuntimeError):
        note = "To see a picture, install numgraph's plot extra and Graphviz's dot program."
        return {"text/html": f"<p>{note}</p><pre>{html.escape(dot)}</pre>", "text/plain": summary}
