"""What a compiler looks up while it compiles a kernel, and to which no walk from the kernel leads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from numgraph._python.authors import is_users
from numgraph._python.names import closure_of
from numgraph._python.patching import Original, Patches


class Computed(NamedTuple):
    """An attribute that a module of the user's does not hold, but works out when it is asked."""

    module: ModuleType
    name: str


def watch_lookups(
    patches: Patches,
    base: Any,
    typing: Any,
    note: Callable[[Any], object],
    note_computed: Callable[[Computed], object],
) -> None:
    """Report each lowering that a compiler picks, and what it finds in modules. Both modules are its own."""

    @patches.replace(base.OverloadSelector, "find")
    def lowering(original: Original, *args: Any) -> Any:
        found = original(*args)
        note(found)
        # Numba wraps the function that lowers an attribute.
        note(closure_of(found).get("real_impl") if isinstance(found, FunctionType) else None)
        return found

    @patches.replace(typing.BaseContext, "resolve_getattr")
    def attribute(original: Original, context: Any, type_: Any, name: str) -> Any:
        found, module = original(context, type_, name), getattr(type_, "pymod", None)
        if isinstance(module, ModuleType) and name not in vars(module) and is_users(module):
            note_computed(Computed(module, name))
        return found


def present(extensions: Iterable[Any]) -> list[Any]:
    """Put its present value in the place of each computed attribute."""
    return [getattr(each.module, each.name, None) if type(each) is Computed else each for each in extensions]
