"""Graphs that differ only in contents and in values that are not compiled in, joined into one model."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from numgraph._config import LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, Storage, all_bytes
from numgraph._graph.blueprint import Item, map_items
from numgraph._graph.expr import Parameter, Term, constant, rewritten
from numgraph._graph.identity import structure
from numgraph._kernel.code import Code
from numgraph._python.fingerprint import fingerprint
from numgraph._sweep.model import Model


def _fill_by_expression(item: Item) -> Item:
    op = item.op
    if isinstance(op, ops.Fill) and isinstance(op.value, bytes) and op.dst.dtype.kind in "biufc":
        return item._replace(op=op.replace(value=constant(np.frombuffer(op.value, op.dst.dtype)[0])))
    return item


def _with_constants(model: Model, replace: Callable[[Term], Term]) -> tuple[Model, list[Storage]]:
    """Pass each constant to `replace`, in a fixed order. Also return the storages, in order of first use."""
    storages: dict[Storage, Storage] = {}

    def rule(term: Term, parent: Term | None) -> Term | None:
        # An exponent decides how a power is computed.
        exponent = parent is not None and parent.op in ("power", "float_power") and term is parent.args[1]
        return replace(term) if term.op == "const" and not exponent else None

    def lower(expr: Term) -> Term:
        return rewritten(expr, rule)

    def rename(array: ArrayRef) -> ArrayRef:
        old = array.storage
        if old not in storages:
            seeding = old.seeding and (lower(old.seeding[0]), old.seeding[1])
            storages[old] = dataclasses.replace(old, seeding=seeding) if seeding else old
        picks = tuple(pick._replace(position=lower(pick.position)) for pick in array.picks)
        return array.replace(storage=storages[old], picks=picks)

    mapped = model._replace(body=map_items(model.body, _fill_by_expression)).map(rename, lower)
    return mapped, list(storages.values())


def _placeholder(number: int, like: Term) -> Parameter:
    return Parameter(f"<constant {number}>", like.data.item() if like.weak else like.data)


class Member:
    """A model, split into its structure and its values. Neither depends on the process."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.constants: list[Term] = []

        def collect(expr: Term) -> Term:
            self.constants.append(expr)
            return _placeholder(len(self.constants), expr)

        skeleton, self.storages = _with_constants(model, collect)
        self._objects: list[int] = []
        self._numbers = {storage: n for n, storage in enumerate(self.storages)}
        text = [
            structure(skeleton.body, self._operands),
            [(name, param.key) for name, param in model.params.items()],
            [(name, self._value(array)) for name, array in skeleton.named.items()],
            [(s.kind, s.nbytes, s.seeding and (s.seeding[0].key, s.seeding[1])) for s in self.storages],
        ]
        self.structure = hashlib.sha256(repr(text).encode()).digest()
        #: Equal, within this process, for members that one engine can serve. Two callbacks can look
        #: alike and still hold different state, so only the very same objects count as equal.
        self.kind = self.structure, tuple(self._objects)
        #: For each constant, each parameter's default and each storage: what tells its value from another.
        self.values = [expr.data.tobytes() for expr in self.constants]
        self.values += [param.default.tobytes() for param in model.params.values()]
        initials = (storage.initial for storage in self.storages)
        self.values += [b"" if data is None else hashlib.sha256(data.data).digest() for data in initials]

    def _value(self, value: Any) -> Any:
        if isinstance(value, ArrayRef):
            return self._numbers[value.storage], value.address, value.form
        if isinstance(value, Term):
            return value.key
        return value if value is None or isinstance(value, int | str | bytes) else self._code(value)

    def _code(self, value: Any) -> Any:
        """Describe a kernel, a launch configuration, a function or an event."""
        if isinstance(value, Code | LaunchConfig):
            return value.digest if isinstance(value, Code) else value
        self._objects.append(id(value))
        if not callable(value):
            return repr(value)
        known = fingerprint(value)
        return known.bytecode, known.values

    def _operands(self, op: ops.Op) -> list[Any]:
        return [] if isinstance(op, ops.Embed) else [self._value(value) for _, value, _ in op.parts()]


class Family:
    """Members of one structure. What differs between them becomes a parameter or first contents."""

    def __init__(
        self, members: Sequence[Member], swept: Collection[str], earlier: Sequence[bytes | None] | None
    ) -> None:
        """`earlier` is the `fixed` of another family of this kind, which the model will serve too."""
        self.members, first = members, members[0]
        rows = [earlier or first.values, *(member.values for member in members)]
        #: The values that all share, and `None` for the rest. One engine serves families that agree in it.
        self.fixed = tuple(values[0] if len(set(values)) == 1 else None for values in zip(*rows))
        varies = [value is None for value in self.fixed]
        flags = iter(varies)
        self._constants = {_placeholder(n, c).name: n for n, c in enumerate(first.constants) if next(flags)}
        self._defaults = [name for name in first.model.params if next(flags) and name not in swept]
        self._contents = {f"<contents {n}>": n for n in range(len(first.storages)) if next(flags)}

    def model(self) -> tuple[Model, list[str], dict[str, ArrayRef]]:
        """Return the model that serves all members, its added swept parameters, and its added inputs."""
        first, added, count = self.members[0], {}, iter(range(len(self.members[0].constants)))

        def replace(expr: Term) -> Term:
            param = _placeholder(next(count), expr)
            if param.name not in self._constants:
                return expr
            added[param.name] = param
            return param

        model, storages = _with_constants(first.model, replace)
        given = {name: all_bytes(storages[n]) for name, n in self._contents.items()}
        return model._replace(params=model.params | added), [*added, *self._defaults], given

    def columns(self, which: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of what differs, for points whose members have the positions `which`."""
        distinct, back = np.unique(which, return_inverse=True)
        members = [self.members[n] for n in distinct]
        rows: dict[str, Any] = {k: [m.constants[n].data for m in members] for k, n in self._constants.items()}
        rows |= {name: [m.model.params[name].default for m in members] for name in self._defaults}
        for name, n in self._contents.items():
            storages = [member.storages[n] for member in members]
            rows[name] = [np.zeros(s.nbytes, np.uint8) if s.initial is None else s.initial for s in storages]
        return {name: np.array(values)[back] for name, values in rows.items()}
