"""A kernel of numba-cuda, from its function to `Code`."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections.abc import Hashable, Sequence
from typing import Any

from numgraph._config import LaunchConfig
from numgraph._errors import CompileError
from numgraph._frontends import options
from numgraph._frontends.numba import compiler, extensions, linkables, rewrite
from numgraph._frontends.numba.typesystem import TYPES, best_match
from numgraph._frontends.source import Compiled, JitSource, by_address
from numgraph._frontends.typesystem import Signature
from numgraph._kernel import toolkit
from numgraph._kernel.code import Code, normal_form
from numgraph._kernel.types import ArgumentType

_COUNTS_REFERENCES = re.compile(r'^(\s*call|declare) void @"NRT_(in|de)cref"\(.*\n', re.M)


def _with_runtime(name: str, lowered: compiler.Lowered, linked: tuple[Any, ...]) -> compiler.Lowered:
    """Link Numba's runtime if the kernel allocates. If it does not, it has no references to count."""
    modules = [_COUNTS_REFERENCES.sub("", module) for module in lowered.modules]
    allocates = any('@"NRT_' in module for module in modules)
    if allocates and not compiler.has_runtime():
        raise CompileError(
            f"kernel {name!r} allocates arrays on the device; use cuda.local.array or an argument, or switch "
            "on Numba's runtime with NUMBA_CUDA_ENABLE_NRT=1"
        )
    if allocates or any(getattr(link, "nrt", False) for link in (*lowered.links, *linked)):
        return lowered._replace(links=[*lowered.links, linkables.RUNTIME_SOURCE])
    return lowered._replace(modules=modules)


def code_from(
    modules: Sequence[str],
    symbol: str,
    parameters: Sequence[str],
    signature: Signature,
    closure: Sequence[tuple[str, str, str]] = (),
    **fields: Any,
) -> Code:
    """Make `Code` of modules that have been rewritten. `closure` is what `rewrite.closure_parts` gives."""
    captured = list(map(len, fields["captured"]))
    slots = TYPES.slots_of(signature, parameters, captured, closure)
    return Code(
        symbol=symbol,
        closure=tuple(dict.fromkeys(key for _, key, _ in closure)),
        slots=slots,
        original=tuple(map(rewrite.as_numba_has_it, modules)),
        normal=normal_form(symbol, slots, len(captured), lambda: rewrite.read(modules)),
        types=tuple(map(TYPES.from_numba, signature)),
        signature=signature,
        lines=rewrite.lines_of_checks(modules),
        **fields,
    )


class NumbaSource(JitSource):
    types = TYPES
    _read_linkable = staticmethod(linkables.read_linkable)

    def argument_names(self, count: int) -> tuple[str, ...]:
        code = self.func.__code__
        starred = bool(code.co_flags & inspect.CO_VARARGS)
        names = code.co_varnames[: code.co_argcount + starred]
        if count != len(names):
            hint = f"; Numba takes *{names[-1]} as one tuple" if starred else ""
            raise self._wrong_count(names, count, hint)
        return names

    def compile(self, given: tuple[ArgumentType, ...], config: LaunchConfig, args: tuple[Any, ...]) -> Code:
        # Numba compiles a `forall` before it has a launch.
        dimensions = config.grid, config.block, config.shared_memory
        launch = None if config.automatic else extensions.Launch(self.kernel, dimensions, args)
        signature = self.declared[0] if len(self.declared) == 1 else TYPES.signature_of(given)
        best = best_match(self.declared, signature) if len(self.declared) > 1 else signature
        if best is None:
            raise self._not_declared(signature)
        return self._build(best, launch)

    def _settings(self) -> Hashable:
        return compiler.has_runtime()

    def _registered(self) -> Hashable:
        return extensions.registered()

    def _compile(self, signature: Signature, launch: extensions.Launch | None) -> Compiled:
        name, settings, names = self.name, options.read(self.options), self.argument_names(len(signature))
        # A missing toolkit is reported as that, and not as a fault of the kernel.
        toolkit.module_header()
        try:
            lowered = compiler.lower(self.func, signature, self.options, launch)
        except Exception as error:
            raise self._failure("Numba", names, signature, error) from error
        if launch is not None and launch.pre_launch_callbacks:
            raise TypeError(f"the launch of {name!r} has callbacks, which a graph cannot repeat")
        lowered = _with_runtime(name, lowered, self.link)

        captured = by_address(lowered.captured)
        modules = rewrite.rewrite(lowered, list(captured), inline=not settings.debug)
        # Files of format 1 know a kernel by this digest.
        text = rewrite.without_marks("\n".join(modules))
        symbol = "ng_" + hashlib.sha256(text.encode()).hexdigest()[:24]
        statuses = map(int, re.findall(r"ret i32 (\d+)", text))
        code = code_from(
            [module.replace(rewrite.PREFIX, symbol) for module in modules],
            symbol,
            rewrite.erased(lowered.parameters),
            signature,
            rewrite.closure_parts(lowered),
            name=name,
            line=self.line,
            argument_names=names,
            options=settings,
            captured=tuple(captured.values()),
            exceptions={s: compiler.RAISED[s] for s in statuses if s in compiler.RAISED and settings.debug},
            cooperative=lowered.cooperative,
            snapshot=self._snapshot(signature, lowered.extensions),
            fixed_launch=launch is not None and launch.consulted,
        )
        reshapes = "nocopy_empty_reshape" in text or "numba_attempt_nocopy_reshape" in text
        links = lowered.links + [linkables.RESHAPE_SOURCE] * reshapes
        return Compiled(code, links, lowered.extensions)
