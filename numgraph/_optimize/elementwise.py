"""Fills and copies as tasks, with a thread for each element or short row, so that they can join kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from numgraph._config import Dim3, LaunchConfig
from numgraph._graph import ops
from numgraph._graph.arrays import ArrayRef, overlap
from numgraph._graph.blueprint import Item
from numgraph._kernel import cache
from numgraph._kernel.code import Code, NormalForm, Options
from numgraph._kernel.facts import Facts, Scope
from numgraph._kernel.footprints import Access, Footprint
from numgraph._kernel.specialize import FUNCTION, INDICES, Specialized
from numgraph._kernel.stub import stored_type
from numgraph._kernel.types import Part, Slot
from numgraph._llvm.writer import Module, i32, i64
from numgraph._optimize.statements import Statement
from numgraph._optimize.tasks import Task
from numgraph._plan.arithmetic import kind_of
from numgraph._plan.host import may_fault
from numgraph._trace.make import broadcast

#: One thread takes at most so many elements.
MOST_ELEMENTS = 32
#: An axis of up to so many elements is taken to hold the components of a cell.
_SHORT = 4


def operands_of(op: ops.Op) -> list[ops.Argument] | None:
    """Return the target, the source, and the elements that it reads, if an element is one number."""
    if isinstance(op, ops.Copy) and not overlap(op.dst, op.src):
        source = ops.Argument("the source of a copy", ops.Role.RECORD, broadcast(op.src, op.dst.shape))
    elif isinstance(op, ops.Fill) and isinstance(op.value, bytes):
        source = ops.Argument(ops.FILLED, ops.Role.BYTES, op.value)
    elif isinstance(op, Statement) and op.dst.dtype.kind in "biuf":
        source = ops.Argument(ops.FILLED, ops.Role.SCALAR, op.loading())
    elif isinstance(op, ops.Fill) and op.dst.dtype.kind in "biuf":
        source = ops.Argument(ops.FILLED, ops.Role.SCALAR, op.value)
    else:
        return None
    arrays = [op.dst, *([source.value] if source.role == ops.Role.RECORD else [])]
    steps = (n for a in arrays for n in (a.address, *a.strides, *(pick.stride for pick in a.picks)))
    if op.dst.itemsize not in (1, 2, 4, 8) or math.gcd(*steps) % op.dst.itemsize or not op.dst.size:
        return None
    if op.dst.size == 1 and op.dst.picks:
        return None
    read = op.sources if isinstance(op, Statement) else ()
    elements = (ops.Argument("an element", ops.Role.RECORD, array) for array in read)
    return [ops.Argument(f"the target of a {op.kind}", ops.Role.RECORD, op.dst, True), source, *elements]


def _task(item: Item, arguments: list[ops.Argument], axes: Sequence[int | None]) -> Task:
    """`axes` gives the axis of the arrays along which x, y and z run."""
    dst, source = arguments[0].value, arguments[1]
    arrays: list[ArrayRef] = [dst, *([source.value] if source.role == ops.Role.RECORD else [])]
    type_ = stored_type(kind_of(dst.dtype)) if source.role == ops.Role.SCALAR else f"i{8 * dst.itemsize}"
    slots = [Slot("i8*", Part.ADDRESS, n) for n in range(len(arguments))]
    slots[1] = slots[1] if arrays[1:] else Slot(type_, Part.VALUE, 1)
    x, y, z = ((0, 0 if axis is None else dst.shape[axis] - 1) for axis in axes)
    rest = [axis for axis in range(dst.ndim) if axis not in axes]

    module, accesses = Module(), []
    f = module.function(FUNCTION, "i32", [*(index.type for index in INDICES), *(slot.type for slot in slots)])
    for index, (_, high) in zip(f.args, (x, y, z)):
        f.ret_if(f.op("icmp sgt", index, high), i32(0))
    for position in np.ndindex(*(dst.shape[axis] for axis in rest)):
        pointers = []
        for slot, array in enumerate(arrays):
            a, b, c = (0 if axis is None else array.strides[axis] for axis in axes)
            offset = sum(n * array.strides[axis] for n, axis in zip(position, rest))
            moved = i64(offset)
            for index, stride in zip(f.args, (a, b, c)):
                moved = f.op("add", f.op("mul", index, stride), moved) if stride else moved
            pointers.append(f.offset(f.args[len(INDICES) + slot], moved))
            accesses.append(Access(slot, dst.itemsize, slot == 0, False, (x, y, z), offset, (a, b, c), (), 1))
        value = f.let(type_, f"load {type_}, {pointers[1]}") if arrays[1:] else f.args[len(INDICES) + 1]
        f.do(f"store {value}, {pointers[0]}")
    f.ret(i32(0))
    # The stub loads the elements of a statement. Only what the first thread loads is used.
    for slot, element in enumerate(arguments[2:], 2):
        accesses.append(Access(slot, element.value.itemsize, False, False, (x, y, z), 0, (0, 0, 0), (), 1))

    return task_from(item, module, slots, arguments, accesses, len(arrays))


def task_from(
    item: Item,
    module: Module,
    slots: Sequence[Slot],
    arguments: Sequence[ops.Argument],
    accesses: Sequence[Access],
    arrays: int,
) -> Task:
    """Make a task of generated code. Its first slots point to so many arrays, and it writes the first."""
    text, footprint = str(module), Footprint(tuple(accesses), accesses[0].box, 3 * len(accesses), 0)
    counts = {f"load i{8 * accesses[0].size}": sum(0 < access.slot < arrays for access in accesses)}
    tame = (*range(arrays),)
    special = Specialized(
        cache.key_of(text), text, (*range(len(slots)),), (), tame, footprint, footprint, 0, counts
    )
    facts = Facts(Scope.NONE, "", False, frozenset([0]), 0, counts, 0, "")
    code = Code(item.op.kind, special.key, tuple(slots), Options(), (), NormalForm("", "", facts))
    return Task(item, ops.Launch(code, LaunchConfig(1, 256), tuple(arguments), ops.Given()), special)


def tasks_beside(item: Item, extent: Dim3) -> Iterator[Task]:
    """Yield the ways in which the threads of a launch of about this extent could do a fill or a copy."""
    if (arguments := operands_of(item.op)) is None:
        return
    shape = arguments[0].value.shape
    # Every thread works out the value. One that sees what the first has stored could report a false fault.
    if math.prod(shape) == 1 and any(map(may_fault, item.op.exprs())):
        return
    long = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    for axes in itertools.product([*long, None], repeat=3):
        taken = [axis for axis in axes if axis is not None]
        sizes = [1 if axis is None else shape[axis] for axis in axes]
        fits = all(
            size <= 2 * wanted + 2 and (size == 1 or wanted > 1) for size, wanted in zip(sizes, extent)
        )
        if fits and len(set(taken)) == len(taken) and math.prod(shape) <= MOST_ELEMENTS * math.prod(sizes):
            yield _task(item, arguments, axes)


def by_element(item: Item) -> Task | None:
    """Return a fill or a copy as a task with a thread for each element, or for each short last axis."""
    if (arguments := operands_of(item.op)) is None:
        return None
    shape = arguments[0].value.shape
    long = [axis for axis in reversed(range(len(shape))) if shape[axis] > _SHORT]
    if len(long) > 3 or math.prod(shape) > MOST_ELEMENTS * math.prod(shape[axis] for axis in long):
        return None
    return _task(item, arguments, [*long, None, None, None][:3])


def retargeted(task: Task, item: Item) -> Task:
    """Return a task with the operands of another item, which differ only in where they lie."""
    if isinstance(item.op, ops.Launch):
        return task._replace(item=item, launch=item.op)
    return task._replace(item=item, launch=task.launch.replace(arguments=tuple(operands_of(item.op) or ())))


def row_copy(item: Item) -> Task:
    """Return the task of a copy between aligned arrays of short rows, with a thread for each row."""
    arguments = operands_of(item.op)
    assert arguments is not None
    return _task(item, arguments, (0, None, None))
