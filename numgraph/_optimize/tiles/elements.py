"""A statement about single cells, such as `u[0] = u[1]` or `u[9, 9] += pulse`, as the task of one thread."""

from __future__ import annotations

from numgraph._graph import ops
from numgraph._graph.blueprint import Item
from numgraph._graph.expr import Term, can_fault, leaves, rewritten
from numgraph._kernel.footprints import Access
from numgraph._kernel.specialize import FUNCTION, INDICES
from numgraph._kernel.stub import stored_type
from numgraph._kernel.types import Part, Slot
from numgraph._llvm.writer import Function, Module, Value, i32
from numgraph._optimize.elementwise import task_from
from numgraph._optimize.statements import Statement
from numgraph._optimize.tasks import Task
from numgraph._plan.arithmetic import kind_of

_OPERATIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}


class _Unsupported(Exception):
    pass


def _numbers(value: Term) -> list[Term]:
    """Return the largest parts that read no cell. The launch works them out, as it does any argument."""
    found: list[Term] = []

    def rule(term: Term, _: Term | None) -> Term | None:
        if leaves(term, "source"):
            return None
        found.append(term)
        return term

    rewritten(value, rule)
    return found


def _type(term: Term) -> str:
    if term.dtype.kind not in "iuf" or (term.dtype.kind == "f" and term.dtype.itemsize < 4):
        raise _Unsupported
    return stored_type(kind_of(term.dtype))


def _converted(f: Function, value: Value, type_: str) -> Value:
    if value.type == type_:
        return value
    if "i" in (value.type[0], type_[0]):
        raise _Unsupported
    return f.convert("fpext" if type_ == "double" else "fptrunc", value, type_)


def _value(f: Function, value: Term, cells: list[Value], numbers: list[Value]) -> Value:
    """It takes `numbers` from the front. Like `_numbers`, it enters a shared term only once."""
    done: dict[int, Value] = {}

    def visit(term: Term) -> Value:
        if not leaves(term, "source"):
            return numbers.pop(0)
        if id(term) not in done:
            done[id(term)] = write(term)
        return done[id(term)]

    def write(term: Term) -> Value:
        if term.op == "source":
            return f.let(_type(term), f"load {_type(term)}, {cells[term.data]}")
        if can_fault(term):
            raise _Unsupported
        operands = [_converted(f, visit(arg), _type(term)) for arg in term.args]
        if term.op in ("index", "cast", "promote"):
            return operands[0]
        if term.op not in _OPERATIONS:
            raise _Unsupported
        if term.dtype.kind != "f":
            return f.op(_OPERATIONS[term.op], *operands)
        return f.call(_type(term), f"__nv_{_type(term)[0]}{_OPERATIONS[term.op]}_rn", *operands)

    return visit(value)


def element_task(item: Item) -> Task | None:
    """Return `None` unless the cells meet only in plain arithmetic that cannot fault."""
    op = item.op
    assert isinstance(op, Statement)
    arrays, numbers = [op.dst, *op.sources], _numbers(op.value)
    if op.value.dtype != op.dst.dtype or op.dst.picks or any(a.address % a.itemsize for a in arrays):
        return None
    try:
        slots = [Slot("i8*", Part.ADDRESS, n) for n in range(len(arrays))]
        slots += (Slot(_type(term), Part.VALUE, n) for n, term in enumerate(numbers, len(arrays)))
        module = Module()
        f = module.function(FUNCTION, "i32", [*(index.type for index in INDICES), *(s.type for s in slots)])
        target, *rest = f.args[len(INDICES) :]
        value = _value(f, op.value, rest[: len(op.sources)], rest[len(op.sources) :])
    except _Unsupported:
        return None
    f.do(f"store {value}, {target}")
    f.ret(i32(0))
    one = ((0, 0),) * 3
    accesses = [Access(n, a.itemsize, not n, False, one, 0, (0, 0, 0), (), 1) for n, a in enumerate(arrays)]
    arguments = [ops.Argument("an element", ops.Role.RECORD, a, not n) for n, a in enumerate(arrays)]
    arguments += (ops.Argument(ops.FILLED, ops.Role.SCALAR, term) for term in numbers)
    return task_from(item, module, slots, arguments, accesses, len(arrays))
