"""Temporary replacements of Numba's attributes that only one thread sees."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Patches:
    """A set of replaced functions, installed for as long as any thread has them applied.

    A replacement gets the original as its first argument. Other threads call the original.
    """

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, str, Callable[..., Any]]] = []
        self._originals: list[tuple[Any, str, Any]] = []
        self._users = 0
        self._lock = threading.Lock()
        self._thread = threading.local()

    def replace(self, owner: Any, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
            self._wanted += [(owner, name, replacement) for name in names]
            return replacement

        return register

    @contextmanager
    def applied(self, active: bool = True) -> Iterator[None]:
        """Turn the replacements on for this thread, or off for a moment with `active=False`."""
        with self._lock:
            if self._users == 0:
                for owner, name, replacement in self._wanted:
                    self._originals.append((owner, name, vars(owner).get(name)))
                    setattr(owner, name, self._switch(getattr(owner, name), replacement))
            self._users += 1
        before = getattr(self._thread, "active", False)
        self._thread.active = active
        try:
            yield
        finally:
            self._thread.active = before
            with self._lock:
                self._users -= 1
                while self._users == 0 and self._originals:
                    owner, name, original = self._originals.pop()
                    if original is None:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, original)

    def _switch(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def switch(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "active", False):
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        return switch
