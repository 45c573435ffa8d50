"""A kernel as data: typed, in normal form, with its facts, and fit for any device."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numgraph._errors import Line
from numgraph._kernel import cache, normal, toolkit
from numgraph._kernel.alignment import raise_alignments
from numgraph._kernel.facts import Facts, Scope, facts_of, unknown
from numgraph._kernel.faults import Raised, Site
from numgraph._kernel.pieces import Piece
from numgraph._kernel.types import ArgumentType, Slot
from numgraph._llvm import model
from numgraph._llvm.syntax import Unsupported
from numgraph._llvm.typed import print_typed
from numgraph._python.fingerprint import Snapshot


@dataclass(frozen=True)
class Options:
    """The options of a kernel that reach the back end."""

    fastmath: bool = False
    opt: bool = True
    debug: bool = False
    lto: bool = True
    max_registers: int | None = None
    launch_bounds: tuple[int, ...] = ()
    carveout: int | None = None


class NormalForm(NamedTuple):
    """Both texts are empty if numgraph cannot read the kernel's IR."""

    text: str
    #: The step before it, whose arithmetic is still as the front end wrote it.
    inlined: str
    facts: Facts


@dataclass(frozen=True, eq=False, repr=False)
class Code:
    """`symbol` takes the thread and then a value for each slot. The last `hidden` go in the thread."""

    name: str
    symbol: str
    slots: tuple[Slot, ...]
    options: Options
    #: NVVM IR as its writer made it, with no bounds checks and no pin.
    original: tuple[str, ...]
    normal: NormalForm
    links: tuple[Piece, ...] = ()

    #: Where it is defined, and where each of its bounds checks comes from.
    line: Line | None = None
    lines: tuple[Line, ...] = ()
    argument_names: tuple[str, ...] = ()
    types: tuple[ArgumentType, ...] = ()
    #: The same types as the front end has them. Only their text means anything elsewhere.
    signature: tuple[Any, ...] = ()
    #: Device arrays from globals and closures, grouped by address.
    captured: tuple[tuple[Any, ...], ...] = ()
    exceptions: Mapping[int, Raised] = field(default_factory=dict)
    cooperative: bool = False
    #: The Python behind it, as it was when it was compiled. Stores and tunings know the kernel by this.
    snapshot: Snapshot | None = None
    #: Whether an extension has compiled the launch's dimensions into it.
    fixed_launch: bool = False
    #: The keys of the expressions that it takes from globals and closures. Their arguments come last.
    closure: tuple[str, ...] = ()
    #: The package that compiled it, unless that is numba-cuda. Their arithmetic differs.
    frontend: str = ""

    @property
    def hidden(self) -> int:
        """The number of slots for captured arrays, and then for the parts of those expressions."""
        if not self.closure:
            return len(self.captured)
        first = self.slots[-1].argument - len(self.closure) + 1
        return len(self.captured) + sum(slot.argument >= first for slot in self.slots)

    @property
    def facts(self) -> Facts:
        return self.normal.facts

    @property
    def unpinnable(self) -> str:
        """Why its rounding is left to the compiler, as words that follow its name; empty if it is pinned."""
        return "is compiled for debugging" if self.options.debug else self.facts.unpinnable

    @property
    def tie(self) -> str:
        """What needs a real thread for each of its own, as such words; empty if nothing does."""
        if self.options.debug or not (self.options.lto and self.options.opt):
            return "is compiled for debugging, or without optimization"
        return self.facts.tie

    @property
    def kernels(self) -> tuple[Code, ...]:
        """The front ends' kernels that it runs."""
        return (self,)

    @functools.cached_property
    def digest(self) -> str:
        """Equal for kernels that compile to the same code. It is a cache key, and is never saved."""
        # A region's entry promises the compiler what `disjoint` says, and its symbol does not show that.
        disjoint = isinstance(self, RegionCode) and self.disjoint
        digest = hashlib.sha256(repr((self.name, self.symbol, self.options, disjoint)).encode())
        for piece in self.links:
            digest.update(piece.digest.encode())
        return digest.hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.digest == self.digest

    def __repr__(self) -> str:
        return f"kernel {self.name!r}"


@dataclass(frozen=True, eq=False, repr=False)
class RegionCode(Code):
    """Code that numgraph has written around other kernels. It rounds nothing, so `original` is all of it."""

    callees: tuple[Code, ...] = ()
    #: Where the faults that it reports itself come from.
    sites: tuple[Site, ...] = ()
    #: Whether no memory that it writes through one slot is touched through another.
    disjoint: bool = False

    @property
    def kernels(self) -> tuple[Code, ...]:
        return self.callees


def refusal_of(text: str) -> str:
    """Say why NVVM would not take a module that has been through LLVM, if it would not."""
    try:
        toolkit.verify(toolkit.module_header() + print_typed(model.read(text)))
    except Unsupported as error:
        return f"uses {error}, which numgraph cannot hand back to NVVM"
    return ""


def _normalized(
    module: model.Module, symbol: str, captured: int, alignments: Mapping[int, int]
) -> NormalForm:
    module = normal.inlined(module, symbol)
    inlined = str(module)
    module = normal.cleaned(module)
    if alignments:
        raise_alignments(module.functions[symbol], alignments)
    text, facts = str(module), facts_of(module, symbol, captured)
    if refusal_of(text):
        # The cleaning may bring in an operation that NVVM lacks.
        text, facts = inlined, facts._replace(unpinnable=facts.unpinnable or refusal_of(inlined))
    return NormalForm(text, inlined, facts)


def normal_form(
    symbol: str,
    slots: Sequence[Slot],
    captured: int,
    read: Callable[[], model.Module],
    alignments: Mapping[int, int] | None = None,
) -> NormalForm:
    """`symbol` must be a digest of the kernel's IR. `read` returns that IR, with its named operations.

    `alignments` says, by slot, to what some pointers are aligned. The digest must cover that too.
    """

    def build() -> bytes:
        try:
            form = _normalized(read(), symbol, captured, alignments or {})
        except Unsupported as error:
            pointers = frozenset(n for n, slot in enumerate(slots) if slot.type == "i8*")
            form = NormalForm("", "", unknown(f"uses {error}, which numgraph cannot read", pointers))
        return json.dumps(form, default=sorted).encode()

    text, inlined, fields = json.loads(cache.fetch(cache.key_of(toolkit.identity(), "normal", symbol), build))
    facts = Facts(*fields)
    return NormalForm(
        text, inlined, facts._replace(scope=Scope(facts.scope), written=frozenset(facts.written))
    )
