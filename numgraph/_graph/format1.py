"""How version 1 of the store and of the tuning knew a kernel, a launch and a graph.

These digests hang on the text of Numba's IR. A match proves that the graph is the same, but a mismatch
proves nothing: another Python is enough to cause one.
"""

from __future__ import annotations

import hashlib
from typing import Any

from numgraph._config import LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef
from numgraph._graph.blueprint import Body, Item, bodies_of, walk
from numgraph._graph.expr import Term
from numgraph._kernel.code import Code

_OPTIONS = ("fastmath", "opt", "debug", "lto", "max_registers", "launch_bounds", "carveout")
_CONFIG = ("grid", "block", "shared_memory", "priority", "cluster", "cluster_policy", "cooperative", "extent")


def code_digest(code: Code) -> str:
    options = ", ".join(f"{name}={getattr(code.options, name)!r}" for name in _OPTIONS)
    digest = hashlib.sha256(f"({code.name!r}, {code.symbol!r}, Options({options}))".encode())
    for piece in code.links:
        digest.update(hashlib.sha256(piece.data).digest())
    return digest.hexdigest()


def config_text(config: LaunchConfig) -> str:
    if config.automatic and config.extent:
        config = LaunchConfig.cover(config.extent[0], 256, shared_memory=config.shared_memory)
    settings = [f"{name}={value!r}" for name in _CONFIG if (value := getattr(config, name))]
    return f"LaunchConfig({', '.join(settings)})"


def tuning_digest(body: Body) -> str:
    def operand(value: Any) -> Any:
        if isinstance(value, ArrayRef):
            return value.shape, value.strides, str(value.dtype)
        if isinstance(value, LaunchConfig):
            return config_text(value)
        if isinstance(value, Code):
            return code_digest(value)
        return str(value.dtype) if isinstance(value, Term) else None

    def describe(item: Item) -> Any:
        op = item.op
        if isinstance(op, ops.Launch):
            operands = [operand(value) for _, value, _ in op.parts()]
        else:
            operands = [operand(array) for array, _ in op.arrays()]
        return op.kind, operands, [len(inner.items) for inner in bodies_of(item)]

    return hashlib.sha256(repr(list(map(describe, walk(*body.items)))).encode()).hexdigest()
