"""A kernel of numba-cuda-mlir, from its function to `Code`."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
from collections.abc import Hashable
from typing import Any

from numba_cuda_mlir.memory_management.config import is_nrt_enabled
from numba_cuda_mlir.numba_cuda.cudadrv import linkable_code

from numgraph._config import LaunchConfig
from numgraph._frontends import options
from numgraph._frontends.fingerprint import fingerprint
from numgraph._frontends.linkables import read_wrapped
from numgraph._frontends.mlir import compiler, operations, rewrite
from numgraph._frontends.mlir.typesystem import TYPES, annotated, record_alignments
from numgraph._frontends.source import Compiled, JitSource, by_address
from numgraph._frontends.typesystem import Signature
from numgraph._kernel import toolkit
from numgraph._kernel.code import Code, normal_form
from numgraph._kernel.faults import Fault
from numgraph._kernel.pieces import Piece
from numgraph._kernel.types import ArgumentType
from numgraph._llvm.passes import Unit

NAME = "numba-cuda-mlir"


def read_linkable(value: Any) -> Piece | None:
    return read_wrapped(linkable_code, value)


class MlirSource(JitSource):
    types = TYPES
    _read_linkable = staticmethod(read_linkable)

    @property
    def _fixed(self) -> int | None:
        """The number of parameters before `*args`, if it has that."""
        code = self.func.__code__
        return code.co_argcount if code.co_flags & inspect.CO_VARARGS else None

    def argument_names(self, count: int) -> tuple[str, ...]:
        code = self.func.__code__
        names = code.co_varnames[: code.co_argcount]
        if self._fixed is not None:
            names += tuple(f"{code.co_varnames[len(names)]}[{n}]" for n in range(count - len(names)))
        if count != len(names):
            raise self._wrong_count(names, count)
        return names

    def compile(self, given: tuple[ArgumentType, ...], config: LaunchConfig, args: tuple[Any, ...]) -> Code:
        signature = TYPES.signature_of(given)
        if len(self.declared) > 1:
            best, _ = self.kernel._resolve_overload(signature)
            if len(best) != 1:
                raise self._not_declared(signature)
            return self._build(tuple(best[0]), None)
        if self.declared:
            return self._build(self.declared[0], None)
        notes, names = self.func.__annotations__, self.argument_names(len(given))
        return self._build(
            tuple(annotated(notes[n], each) if n in notes else each for n, each in zip(names, signature)),
            None,
        )

    def _settings(self) -> Hashable:
        # Code that runs while the kernel is compiled can read any of its options.
        own = {
            name: value for name, value in self.kernel.targetoptions.items() if name not in ("chip", "link")
        }
        return is_nrt_enabled(), fingerprint(tuple(own.items()))

    def _registered(self) -> Hashable:
        return compiler.registered()

    def _compile(self, signature: Signature, launch: None) -> Compiled:
        settings, names = options.read(self.options), self.argument_names(len(signature))
        # A missing toolkit is reported as that, and not as a fault of the kernel.
        toolkit.module_header()
        argtypes = signature
        if (fixed := self._fixed) is not None:
            argtypes = (*signature[:fixed], TYPES.types.StarArgTuple.from_types(signature[fixed:]))
        try:
            lowered = compiler.lower(self.func, argtypes, self.kernel.targetoptions)
            rewritten = rewrite.rewrite(lowered.text, signature, debug=settings.debug)
            # A few kernels get IR that is not valid. Parsing it here makes that a failure of this compile.
            Unit(rewritten.text)
        except Exception as error:
            raise self._failure(NAME, names, signature, error) from error
        arrays = by_address(lowered.captured)
        captured = tuple(arrays[address] for address in rewritten.addresses)
        slots = TYPES.slots_of(signature, rewritten.parameters, list(map(len, captured)), rewritten.closure)
        alignments = record_alignments(signature, slots[: len(rewritten.parameters)])
        symbol = "ng_" + hashlib.sha256(f"{rewritten.text}{alignments}".encode()).hexdigest()[:24]
        text = rewritten.text.replace(rewrite.PREFIX, symbol)
        errors = rewrite.ERRORS if settings.debug else {}
        code = Code(
            name=self.name,
            symbol=symbol,
            slots=slots,
            # Up to sm_90, its fastmath reaches no compiler.
            options=dataclasses.replace(settings, fastmath=False),
            original=(rewrite.without_marks(text),),
            normal=normal_form(
                symbol, slots, len(captured), lambda: operations.read(text, symbol), alignments
            ),
            line=self.line,
            lines=rewritten.lines,
            argument_names=names,
            types=tuple(map(TYPES.from_numba, signature)),
            signature=signature,
            captured=captured,
            exceptions={Fault.FIRST_RAISED + n: (kind, (), None) for n, kind in errors.items()},
            cooperative=lowered.cooperative,
            snapshot=self._snapshot(signature, lowered.extensions),
            closure=tuple(dict.fromkeys(key for _, key, _ in rewritten.closure)),
            frontend=NAME,
        )
        return Compiled(code, lowered.links, lowered.extensions)
