"""A thread's context on the host: a row of int64s through which it and the scheduler talk."""

from __future__ import annotations

from numgraph._llvm.writer import Function, Value

#: The hidden argument: shared memory, the thread's context, bytes of dynamic shared memory, and the lane.
HOST = "{i8*, i8*, i32, i32}"

# What a thread is doing.
READY, DONE, AT_WARP, AT_ACTIVE, AT_BLOCK, AT_GRID = range(6)

# The thread writes the first four before it waits, and the scheduler answers in the next four.
STATE, VALUE, MASK, SOURCE = range(4)
#: The value of lane `SOURCE`; a bit for each lane whose value is not zero; those whose value is the
#: thread's own; and those that took part. At a block's barrier: unused, then counts.
PICKED, BALLOT, SAME, MEMBERS = range(4, 8)
#: The coroutine's frame.
FRAME = 8
FIELDS = 9


def field(f: Function, context: Value, position: int) -> Value:
    return f.offset(context, 8 * position)


def shared_size(f: Function, dynamic: Value, static: int) -> Value:
    """Return the bytes from one block's shared memory to the next one's."""
    return f.op("and", f.op("add", f.convert("zext", dynamic, "i64"), static + 128), -128)
