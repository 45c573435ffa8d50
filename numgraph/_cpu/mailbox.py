"""What a thread and the scheduler tell each other: a row of int64s for each thread."""

from __future__ import annotations

from numgraph._llvm.writer import Function, Value

#: The hidden argument: shared memory, the mailbox, bytes of dynamic shared memory, the lane.
HOST = "{i8*, i8*, i32, i32}"

# What a thread is doing.
READY, DONE, AT_WARP, AT_ACTIVE, AT_BLOCK, AT_GRID = range(6)

# The thread writes the first four before it waits, and the scheduler answers in the next four.
STATE, VALUE, MASK, SOURCE = range(4)
#: The value of lane `SOURCE`; a bit for each lane whose value is not zero; those whose value is the
#: thread's own; and those that took part. At a block's barrier: unused, then counts.
PICKED, BALLOT, SAME, MEMBERS = range(4, 8)
#: The coroutine's frame, and the index and the size of a failed bounds check.
FRAME, INDEX, SIZE = range(8, 11)
FIELDS = 11


def field(f: Function, mailbox: Value, position: int) -> Value:
    return f.offset(mailbox, 8 * position)
