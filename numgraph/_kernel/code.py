"""A kernel after Numba's front end: typed, analysed, and fit for any device."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import re
import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgraph import _checks as check
from numgraph._errors import CompileError
from numgraph._frontends.numba import extensions, frontend
from numgraph._frontends.numba.fingerprint import fingerprint
from numgraph._frontends.numba.typesystem import Signature, Source
from numgraph._kernel import rewrite, toolkit
from numgraph._kernel.access import written_pointers
from numgraph._kernel.pieces import Piece, read_pieces
from numgraph._llvm import hostir
from numgraph._python.fingerprint import Snapshot

SHARED_ARRAY = re.compile(
    r'^@"([^"]+)" = (external )?(?:addrspace\(3\) )global (.*?)(?: undef)?, align (\d+).*$', re.M
)
_CARVEOUTS = {"default": -1, "maxl1": 0, "maxshared": 100}
_KEPT = 512
_COUNTS_REFERENCES = re.compile(r'^(\s*call|declare) void @"NRT_(in|de)cref"\(.*\n', re.M)


@dataclass(frozen=True)
class Options:
    """The options of `@cuda.jit` that reach the back end."""

    fastmath: bool = False
    opt: bool = True
    debug: bool = False
    lto: bool = True
    max_registers: int | None = None
    launch_bounds: tuple[int, ...] = ()
    carveout: int | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Options:
        debug = check.flag(given["debug"], "debug")
        check.flag(given["lineinfo"], "lineinfo")
        if not isinstance(given["fastmath"], bool | set | dict):
            raise TypeError(f"fastmath must be True or False, not {check.shown(given['fastmath'])}")
        registers, bounds, carveout = (
            given[n] for n in ("max_registers", "launch_bounds", "shared_memory_carveout")
        )
        bounds = () if bounds is None else check.integers(bounds, "launch_bounds", 1)
        if len(bounds) > 3:
            raise ValueError(f"launch_bounds has at most 3 entries, not {len(bounds)}")
        if isinstance(carveout, str):
            carveout = _CARVEOUTS[check.choice(carveout.lower(), "shared_memory_carveout", _CARVEOUTS)]
        return cls(
            fastmath=bool(given["fastmath"]),
            opt=check.flag(given["opt"], "opt"),
            debug=debug,
            lto=not debug and (given["lto"] is None or check.flag(given["lto"], "lto")),
            max_registers=None if registers is None else check.integer(registers, "max_registers", 0) or None,
            launch_bounds=bounds,
            carveout=None if carveout is None else check.integer(carveout, "shared_memory_carveout", -1),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Code:
    name: str
    argument_names: tuple[str, ...]
    signature: Signature
    options: Options
    #: NVVM IR. The first module defines `symbol`, which takes the thread and then `parameters`.
    modules: tuple[str, ...]
    symbol: str
    parameters: tuple[str, ...]
    #: Positions among the parameters, and then the captured arrays, that may be written through.
    written: frozenset[int]
    #: Device arrays from globals and closures, grouped by address.
    captured: tuple[tuple[Any, ...], ...]
    exceptions: dict[int, frontend.Raised]
    cooperative: bool
    static_shared: int
    links: tuple[Piece, ...] = ()
    #: The Python behind it, as it was when it was compiled. Stores and tunings know the kernel by this.
    snapshot: Snapshot | None = None
    #: Whether an extension has compiled the launch's dimensions into it.
    fixed_launch: bool = False

    @functools.cached_property
    def digest(self) -> str:
        """Equal for kernels that compile to the same code. It is a cache key, and is never saved."""
        digest = hashlib.sha256(repr((self.name, self.symbol, self.options)).encode())
        for piece in self.links:
            digest.update(piece.digest.encode())
        return digest.hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.digest == self.digest

    def __repr__(self) -> str:
        return f"kernel {self.name!r}"

    def mentions(self, pattern: str) -> str | None:
        """Return the first text in the IR that matches `pattern`."""
        return next((m[0] for module in self.modules if (m := re.search(pattern, module))), None)


class _Compiled(NamedTuple):
    code: Code
    links: list[Any]
    extensions: tuple[Any, ...]
    #: What `_state_of` gave for them.
    extensions_state: Any


_recent: OrderedDict[Hashable, _Compiled] = OrderedDict()
_lock = threading.Lock()


def argument_names(source: Source, count: int) -> tuple[str, ...]:
    """Name the kernel's arguments, and refuse a call with the wrong number of them."""
    code = source.func.__code__
    starred = bool(code.co_flags & inspect.CO_VARARGS)
    names = code.co_varnames[: code.co_argcount + starred]
    if count != len(names):
        hint = f"; Numba takes *{names[-1]} as one tuple" if starred else ""
        raise TypeError(
            f"kernel {source.func.__name__!r} takes {len(names)} arguments ({', '.join(names)}), "
            f"but {count} were given{hint}"
        )
    return names


def _state_of(functions: tuple[Any, ...]) -> Any:
    return functions and (Snapshot(*functions, in_kernel=True).key, extensions.registered())


def build_code(source: Source, signature: Signature, launch: extensions.Launch | None = None) -> Code:
    """Return the kernel for these types and for the present values of its globals and closures."""
    # An extension that finds no launch may compile something else, so that is another key.
    general = (
        fingerprint(source.func),
        signature,
        repr(source.options),
        frontend.has_runtime(),
        launch is None,
    )
    particular = (*general, launch and launch.dimensions)
    # A kernel that holds device arrays is kept with its function, so that it keeps them no longer.
    own = vars(source.func).get("_numgraph_code", {})
    with _lock:
        found = _recent.get(general) or own.get(general) or _recent.get(particular) or own.get(particular)
    if found is None or found.extensions_state != _state_of(found.extensions):
        found = _compile(source, signature, launch)
    code, key = found.code, particular if found.code.fixed_launch else general
    with _lock:
        if code.captured:
            vars(source.func)["_numgraph_code"] = {k: v for k, v in own.items() if k[0] == key[0]} | {
                key: found
            }
        else:
            _recent[key] = found
            _recent.move_to_end(key)
            if len(_recent) > _KEPT:
                _recent.popitem(last=False)
    if not found.links and not source.link:
        return code
    # Files are read anew each time, so that an edited one is never stale.
    return dataclasses.replace(code, links=tuple(sorted(set(read_pieces((*found.links, *source.link))))))


def _with_runtime(name: str, lowered: frontend.Lowered, linked: tuple[Any, ...]) -> frontend.Lowered:
    """Link Numba's runtime if the kernel allocates. If it does not, it has no references to count."""
    modules = [_COUNTS_REFERENCES.sub("", module) for module in lowered.modules]
    allocates = any('@"NRT_' in module for module in modules)
    if allocates and not frontend.has_runtime():
        raise CompileError(
            f"kernel {name!r} allocates arrays on the device; use cuda.local.array or an argument, or switch "
            "on Numba's runtime with NUMBA_CUDA_ENABLE_NRT=1"
        )
    if allocates or any(getattr(link, "nrt", False) for link in (*lowered.links, *linked)):
        return lowered._replace(links=[*lowered.links, toolkit.RUNTIME_SOURCE])
    return lowered._replace(modules=modules)


def _compile(source: Source, signature: Signature, launch: extensions.Launch | None) -> _Compiled:
    name, options = source.func.__name__, Options.read(source.options)
    names = argument_names(source, len(signature))
    toolkit.module_header()
    try:
        lowered = frontend.lower(source.func, signature, source.options, launch)
    except Exception as error:
        arguments = ", ".join(f"{n}: {t}" for n, t in zip(names, signature))
        raise CompileError(f"Numba could not compile kernel {name!r} for ({arguments}):\n{error}") from error
    if launch is not None and launch.pre_launch_callbacks:
        raise TypeError(f"the launch of {name!r} has callbacks, which a graph cannot repeat")
    lowered = _with_runtime(name, lowered, source.link)

    captured: dict[int, tuple[Any, ...]] = {}
    for array in lowered.captured:
        if address := array.__cuda_array_interface__["data"][0]:
            captured[address] = (*captured.get(address, ()), array)
    modules = rewrite.rewrite(lowered, list(captured), inline=not options.debug)
    text = "\n".join(modules)
    symbol = "ng_" + hashlib.sha256(text.encode()).hexdigest()[:24]
    parameters = rewrite.erased(lowered.parameters)
    statuses = map(int, re.findall(r"ret i32 (\d+)", text))
    code = Code(
        name=name,
        argument_names=names,
        signature=signature,
        options=options,
        modules=tuple(module.replace(rewrite.PREFIX, symbol) for module in modules),
        symbol=symbol,
        parameters=parameters,
        written=written_pointers(modules, parameters, len(captured)),
        captured=tuple(captured.values()),
        exceptions={s: frontend.RAISED[s] for s in statuses if s in frontend.RAISED and options.debug},
        cooperative=lowered.cooperative,
        static_shared=sum(hostir.size_of(match[3]) for match in SHARED_ARRAY.finditer(text)),
        snapshot=Snapshot(source.func, *lowered.extensions, in_kernel=True),
        fixed_launch=launch is not None and launch.consulted,
    )
    reshapes = "nocopy_empty_reshape" in text or "numba_attempt_nocopy_reshape" in text
    links = lowered.links + [toolkit.RESHAPE_SOURCE] * reshapes
    return _Compiled(code, links, lowered.extensions, _state_of(lowered.extensions))
