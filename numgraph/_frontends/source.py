"""A `@cuda.jit` kernel with its settings, and the compiles of it that this process remembers."""

from __future__ import annotations

import abc
import dataclasses
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, cast

from numgraph._errors import CompileError, Line
from numgraph._frontends import closures, lookups
from numgraph._frontends.fingerprint import expressions_of, fingerprint
from numgraph._frontends.typesystem import Signature, TypeSystem
from numgraph._kernel.code import Code
from numgraph._kernel.kernel import read_inputs
from numgraph._kernel.pieces import Piece
from numgraph._python.fingerprint import Snapshot

_KEPT = 512


class Compiled(NamedTuple):
    code: Code
    links: list[Any]
    #: The user's functions and values that it depends on, and to which the kernel's own key does not lead.
    extensions: tuple[Any, ...]
    #: What `_state_of` gave for them.
    extensions_state: Any = None


_recent: OrderedDict[Hashable, Compiled] = OrderedDict()
_lock = threading.Lock()


def by_address(arrays: Iterable[Any]) -> dict[int, tuple[Any, ...]]:
    """Group the device arrays that a kernel has taken from globals and closures."""
    captured: dict[int, tuple[Any, ...]] = {}
    for array in arrays:
        if address := array.__cuda_array_interface__["data"][0]:
            captured[address] = (*captured.get(address, ()), array)
    return captured


@dataclasses.dataclass(frozen=True)
class JitSource(abc.ABC):
    """`declared` is empty if the kernel takes any types."""

    kernel: Any
    func: Callable[..., Any]
    options: dict[str, Any]
    link: tuple[Any, ...]
    declared: tuple[Signature, ...]
    types: ClassVar[TypeSystem]

    @abc.abstractmethod
    def _compile(self, signature: Signature, launch: Any) -> Compiled: ...

    @abc.abstractmethod
    def _settings(self) -> Hashable:
        """Return the compiler's own settings that change the code."""

    @abc.abstractmethod
    def _registered(self) -> Hashable:
        """Return what changes when an extension is registered, perhaps in the place of another."""

    @staticmethod
    @abc.abstractmethod
    def _read_linkable(value: Any) -> Piece | None: ...

    @property
    def name(self) -> str:
        return self.func.__name__

    @property
    def line(self) -> Line:
        return Line(self.func.__code__.co_filename, self.func.__code__.co_firstlineno)

    def _wrong_count(self, names: Sequence[str], count: int, hint: str = "") -> TypeError:
        return TypeError(
            f"kernel {self.name!r} takes {len(names)} arguments ({', '.join(names)}), "
            f"but {count} were given{hint}"
        )

    def _not_declared(self, signature: Signature) -> TypeError:
        return TypeError(f"kernel {self.name!r} is declared for {list(self.declared)}, not for {signature}")

    def _failure(
        self, compiler: str, names: Sequence[str], signature: Signature, why: object
    ) -> CompileError:
        arguments = ", ".join(f"{n}: {t}" for n, t in zip(names, signature))
        return CompileError(f"{compiler} could not compile kernel {self.name!r} for ({arguments}):\n{why}")

    def compile_as(self, signature: Any, link: Sequence[Any]) -> Code:
        argtypes = self.types.read_signature(signature)
        if self.declared and argtypes not in self.declared:
            raise self._not_declared(argtypes)
        code = dataclasses.replace(self, link=(*self.link, *link))._build(argtypes, None)
        if code.closure:
            raise CompileError(
                f"kernel {self.name!r} takes a parameter of a graph from a global or a closure, so it "
                "cannot be compiled by itself. Launch the function in that graph, or pass the parameter as "
                "an argument."
            )
        return code

    def closure_values(self, code: Code) -> list[Any]:
        found = expressions_of(cast(FunctionType, self.func))
        if not found.keys() >= set(code.closure):
            raise CompileError(
                f"kernel {self.name!r} takes a parameter through an overload or an intrinsic; pass it as an "
                "argument"
            )
        return [found[key] for key in code.closure]

    def _snapshot(self, signature: Signature, extensions: tuple[Any, ...]) -> Snapshot:
        # The text of a signature leaves out the names of a named tuple's fields.
        roots = *lookups.present(extensions), *self.types.field_names(signature)
        return Snapshot(self.func, *roots, in_kernel=True, key_of=closures.key_of)

    def _state_of(self, extensions: tuple[Any, ...]) -> Any:
        return extensions and (Snapshot(*lookups.present(extensions), in_kernel=True).key, self._registered())

    def _build(self, signature: Signature, launch: Any) -> Code:
        """`launch`, if there is one, has `dimensions`, which the code may depend on."""
        # An extension that finds no launch may compile something else, so that is another key.
        general = (
            fingerprint(self.func),
            type(self),
            signature,
            repr(self.options),
            self._settings(),
            launch is None,
        )
        particular = (*general, launch and launch.dimensions)
        # A kernel that holds device arrays is kept with its function, so that it keeps them no longer.
        own = vars(self.func).get("_numgraph_code", {})
        with _lock:
            found = _recent.get(general) or own.get(general) or _recent.get(particular) or own.get(particular)
        if found is None or found.extensions_state != self._state_of(found.extensions):
            found = self._compile(signature, launch)
            found = found._replace(extensions_state=self._state_of(found.extensions))
        code, key = found.code, particular if found.code.fixed_launch else general
        with _lock:
            if code.captured:
                current = {k: v for k, v in own.items() if k[0] == key[0]}
                vars(self.func)["_numgraph_code"] = current | {key: found}
            else:
                _recent[key] = found
                _recent.move_to_end(key)
                if len(_recent) > _KEPT:
                    _recent.popitem(last=False)
        if not found.links and not self.link:
            return code
        # Files are read anew each time, so that an edited one is never stale.
        inputs = (self._read_linkable(value) or value for value in (*found.links, *self.link))
        return dataclasses.replace(code, links=tuple(sorted(set(read_inputs(inputs)))))
