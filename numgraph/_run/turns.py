"""Notices threads that use one executable by turns, and so get one another's results."""

from __future__ import annotations

import threading

from numgraph._errors import warn

SET, PREPARE, RUN, READ = range(4)


class Turns:
    """Each call is safe by itself. But `reset`, `run` and `read` act on one state, whoever calls them.

    A thread may hand the executable to another, or watch or steer another's runs. It may not find its own
    work undone between two of its calls.
    """

    def __init__(self) -> None:
        self._own = threading.local()
        #: How many calls have changed a parameter, and how many the arrays.
        self._sets = self._changes = 0
        self._warned = False

    def take(self, action: int) -> None:
        last, sets, changes = getattr(self._own, "last", (READ, 0, 0))
        if action == RUN:
            undone = last in (SET, PREPARE) and (sets, changes) != (self._sets, self._changes)
        else:
            undone = action == READ and last == RUN and changes != self._changes
        self._sets += action == SET
        self._changes += action in (PREPARE, RUN)
        self._own.last = action, self._sets, self._changes
        if undone and not self._warned:
            self._warned = True
            warn(
                "another thread has used this executable between two calls of this thread, so they get one "
                "another's results. Give each thread its own g.instantiate(), or hold a lock from reset to "
                "read."
            )
