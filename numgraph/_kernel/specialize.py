"""A pinned kernel for one launch, with known values compiled in, short loops unrolled, and its footprint.

Its function takes the thread's global index and its block's index, as six `i64`s, and then the slots that
remain. It does not depend on the shape of a real block.
"""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from numgraph._config import Dim3
from numgraph._kernel import cache, normal, toolkit
from numgraph._kernel.affine import Box
from numgraph._kernel.code import Code, refusal_of
from numgraph._kernel.facts import operations_in
from numgraph._kernel.footprints import Access, Footprint, footprint_of, pointers_into
from numgraph._kernel.pin import pinned
from numgraph._kernel.types import Part
from numgraph._llvm import flow, model
from numgraph._llvm.model import Builder, Function, Instruction, Module
from numgraph._llvm.passes import size_of
from numgraph._llvm.writer import Value, i64

FUNCTION = "ng_specialized"
INDICES = tuple(Value("i64", f"%ng.{name}.{axis}") for name in ("index", "block") for axis in "xyz")
_KEPT = 512


class Known(NamedTuple):
    grid: Dim3
    block: Dim3
    #: The value of some integer slots, and the bytes to which some pointers point.
    numbers: tuple[tuple[int, int], ...]
    tables: tuple[tuple[int, bytes], ...]


class Specialized(NamedTuple):
    #: A digest of the text.
    key: str
    text: str
    #: The slot behind each parameter that follows the indices.
    slots: tuple[int, ...]
    #: The slots of the tables from which a value was compiled in.
    tables: tuple[int, ...]
    #: The slots of the pointers whose every use is known.
    tame: tuple[int, ...]
    footprint: Footprint
    #: The footprint of a few threads in the middle of the launch, where wraps and edges are out of the way.
    interior: Footprint
    loops: int
    operations: Mapping[str, int]


def _take_indices(module: Module, function: Function, code: Code, known: Known) -> dict[int, Value]:
    """Replace the hidden argument. Return the parameter of each slot."""
    thread, *parameters = function.parameters
    hidden = code.slots[len(code.slots) - code.hidden :]
    parameters += [
        Value("ptr" if s.type == "i8*" else s.type, f"%ng.captured.{n}") for n, s in enumerate(hidden)
    ]
    b = Builder(module, "ng.thread")
    indices = [
        i64(0) if blocks * size == 1 else index
        for index, blocks, size in zip(INDICES, known.grid, known.block)
    ]
    blocks = [i64(0) if count == 1 else index for index, count in zip(INDICES[3:], known.grid)]
    ranks = [
        b.op("sub", index, b.op("mul", block, n)) for index, block, n in zip(indices, blocks, known.block)
    ]
    fields = [
        *ranks,
        *map(i64, known.block),
        *blocks,
        *map(i64, known.grid),
        *parameters[len(code.slots) - code.hidden :],
    ]
    reads = {user.value.name: fields[int(user.suffix[2:])] for user in function.users()[thread.name]}

    def change(old: Instruction) -> list[Instruction] | None:
        # A register is never negative, and has fewer than 31 bits.
        register = reads.get(old.operands[0].name) if old.opcode in ("sext", "zext") else None
        if old.type == "i64" and register is not None and register.type == "i64":
            return [Instruction(old.name, "bitcast", "i64", [reads[old.operands[0].name]])]
        if old.name in reads:
            opcode = "bitcast" if old.type == reads[old.name].type else "trunc"
            return [Instruction(old.name, opcode, old.type, [reads[old.name]])]
        return None

    function.rewrite(change)
    function.prepend(b.made)
    function.parameters = [*INDICES, *parameters]
    function.substitute({parameters[slot].name: str(value) for slot, value in known.numbers})
    return dict(enumerate(parameters))


def _read_tables(function: Function, tables: Mapping[int, tuple[Value, bytes]], used: set[int]) -> bool:
    """Replace each load of an integer from a known place in a table. Return whether there was one."""
    users, names = function.users(), {}
    for slot, (parameter, data) in tables.items():
        for pointer in pointers_into(slot, parameter, users) or ():
            indices = [flow.literal(index) for _, index in pointer.indices]
            at = sum(n * (index or 0) for (n, _), index in zip(pointer.indices, indices))
            for load in (user for user, _ in pointer.uses if user.opcode == "load" and not user.flags):
                size = size_of(load.type)
                if (
                    None not in indices
                    and load.type in ("i8", "i16", "i32", "i64")
                    and 0 <= at <= len(data) - size
                ):
                    names[load.value.name] = str(int.from_bytes(data[at : at + size], "little", signed=True))
                    used.add(slot)
    function.rewrite(lambda instruction: [] if instruction.name in names else None)
    function.substitute(names)
    return bool(names)


def _interior(active: Box) -> Box:
    # Off the very middle, where a flat index would begin a row.
    starts = (low + (high - low) // 2 + min((high - low) // 4, 5) for low, high in active)
    x, y, z = ((start, min(start + 1, high)) for start, (_, high) in zip(starts, active))
    return x, y, z


def _specialized(code: Code, arch: str, known: Known) -> Specialized | None:
    module = model.read(pinned(code, arch))
    if len(module.defined) > 1:
        return None
    function = module.functions[FUNCTION] = module.functions.pop(code.symbol)
    function.name, function.linkage = "@" + FUNCTION, ""
    parameters = _take_indices(module, function, code, known)
    tables, used = {slot: (parameters[slot], data) for slot, data in known.tables}, set[int]()
    module = normal.simplified(module, lambda module: _read_tables(module.functions[FUNCTION], tables, used))
    function = module.functions[FUNCTION]
    users = function.users()
    # An argument stays even if it is not used, since computing it may fault.
    gone = {slot for slot, _ in known.numbers} | {
        n for n, slot in enumerate(code.slots) if slot.part == Part.NULL
    }
    remaining = {slot: each for slot, each in parameters.items() if slot not in gone or users.get(each.name)}
    function.parameters = [*INDICES, *remaining.values()]
    if refusal_of(text := str(module)):
        return None
    pointers = {slot: parameter for slot, parameter in remaining.items() if parameter.type == "ptr"}
    x, y, z = ((0, blocks * size - 1) for blocks, size in zip(known.grid, known.block))
    whole = footprint_of(function, pointers, code.facts.written, known.block, (x, y, z))
    inner = footprint_of(
        function, pointers, code.facts.written, known.block, _interior(whole.active or (x, y, z))
    )
    return Specialized(
        key=cache.key_of(text),
        text=text,
        slots=tuple(remaining),
        tables=tuple(sorted(used)),
        tame=tuple(
            slot for slot, parameter in pointers.items() if pointers_into(slot, parameter, users) is not None
        ),
        footprint=whole,
        interior=inner,
        loops=len(list(flow.loops(function))),
        operations=operations_in(function.instructions()),
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _loaded(data: bytes) -> Specialized | None:
    if (fields := _frozen(json.loads(data))) is None:
        return None
    found = Specialized(*fields)
    whole, inner = (
        Footprint(tuple(Access(*a) for a in each[0]), *each[1:]) for each in (found.footprint, found.interior)
    )
    return found._replace(footprint=whole, interior=inner)


_recent: OrderedDict[Hashable, Specialized | None] = OrderedDict()
_lock = threading.Lock()


def specialize(code: Code, arch: str, known: Known) -> Specialized | None:
    """Its threads must not depend on their real blocks.

    Return `None` if the kernel calls itself, or if NVVM would not take the result.
    """
    options = code.options
    which = code.symbol, arch, options.fastmath, options.opt, options.lto, known
    with _lock:
        if which in _recent:
            _recent.move_to_end(which)
            return _recent[which]
    key = cache.key_of(toolkit.identity(), "specialized", repr(which))
    found = _loaded(cache.fetch(key, lambda: json.dumps(_specialized(code, arch, known)).encode()))
    with _lock:
        _recent[which] = found
        if len(_recent) > _KEPT:
            _recent.popitem(last=False)
    return found
