"""Notes what a compile takes from outside the kernel: the user's extensions of Numba, and the launch.

Nothing that a kernel refers to leads to the function behind an `@overload`, so only a compile can find it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import numba.core.typing.templates
from numba.cuda import launchconfig
from numba.cuda.core import base
from numba.cuda.typing import context, templates
from numba.cuda.typing.typeof import typeof_impl

from numgraph._frontends.lookups import watch_lookups
from numgraph._python.authors import is_users
from numgraph._python.patching import Patches


class Launch:
    """Stands for Numba's own configured launch, for an extension that asks for it."""

    def __init__(self, dispatcher: Any, dimensions: tuple[Any, Any, int], args: tuple[Any, ...]) -> None:
        self.dispatcher, self.dimensions = dispatcher, dimensions
        self.pre_launch_callbacks: list[Any] = []
        #: Whether the compiled code may depend on it.
        self.consulted = False
        self._kernel_launch_config_sensitive = False
        self._known = dict(zip(("griddim", "blockdim", "sharedmem"), dimensions), args=args, stream=0)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_known", ()):
            raise AttributeError(name)
        self.consulted = True
        return self._known[name]

    def _is_kernel_launch_config_sensitive(self) -> bool:
        return self._kernel_launch_config_sensitive


class Usage:
    """What the present compile has used. Numba's compiler lock guards it."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, launch: Launch | None) -> None:
        self.launch = launch
        #: The user's functions, the constants of the user's types, and what modules have computed.
        self.found: dict[Hashable, Any] = {}
        self._implementations: dict[type, dict[Any, Any]] = {}

    def note(self, function: Any, template: Any = None) -> None:
        if isinstance(function, FunctionType) and is_users(function):
            self.found[function] = function
            if template is not None:
                # Numba would keep what the function returned the first time, with the values of that time.
                template._impl_cache = self._implementations.setdefault(type(template), {})

    def note_constant(self, type_: Any, value: Any) -> None:
        """Only the user's own functions know which attributes of such a value are compiled in."""
        if is_users(type(type_)):
            self.found[id(value)] = value
            self.note(typeof_impl.dispatch(type(value)))


usage = Usage()


def registered() -> tuple[int, ...]:
    """Return what changes when an extension is registered, perhaps in the place of another."""
    registries = templates.builtin_registry, numba.core.typing.templates.builtin_registry
    return tuple(
        len(entries) for registry in registries for entries in (registry.functions, registry.attributes)
    )


def watch(patches: Patches) -> None:
    for module in (templates, numba.core.typing.templates):

        @patches.replace(module._OverloadFunctionTemplate, "_get_impl")
        def overload(original: Callable[..., Any], template: Any, *args: Any) -> Any:
            usage.note(template._overload_func, template)
            return original(template, *args)

        @patches.replace(module._IntrinsicTemplate, "generic")
        def intrinsic(original: Callable[..., Any], template: Any, *args: Any) -> Any:
            usage.note(template._definition_func, template)
            return original(template, *args)

    watch_lookups(patches, base, context, usage.note, lambda each: usage.found.setdefault(each, each))

    @patches.replace(launchconfig._dispatcher, "get_current_launch_config")
    def current_launch(original: Callable[..., Any]) -> Any:
        return usage.launch
