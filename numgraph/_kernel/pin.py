"""Decides once which products of a kernel fuse with which sums, in a way that no compiler can undo.

NVVM and ptxas would choose anew in each surrounding. The choice here imitates theirs for a plain launch.
Nothing but the match with that launch depends on how good the imitation is.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from numgraph._errors import CompileError
from numgraph._kernel import cache, oracle, toolkit
from numgraph._kernel.code import Code
from numgraph._kernel.normal import ARITHMETIC, FLOATS, OPAQUE_ZERO, site_of
from numgraph._llvm import model
from numgraph._llvm.model import Builder, Function, Instruction, Module
from numgraph._llvm.writer import Value

#: For each sum that is fused, which of its two operands is the product.
Fusions = dict[Instruction, int]

_BITS = {"float": "i32", "double": "i64"}
_TWO = "2.000000e+00"
#: NVVM computes a product again in each of so many sums, rather than keep it.
_MOST_SUMS = 4
#: The functions of libdevice that are one exact instruction, so that a compiler folds them to the same bits.
_EXACT = re.compile(
    r"__nv_((fabs|floor|ceil|trunc|rint|fmin|fmax|copysign|fma)f?|sqrt|is\w+|\w+_r[nzud]|\w+_as_\w+)"
)


class _Arithmetic:
    """The sums of one function, and the products that they could fuse with."""

    def __init__(self, function: Function) -> None:
        self.definitions, self.users = function.definitions(), function.users()
        self.block = {each: label for label, block in function.blocks.items() for each in block}
        self.place = {each: n for n, each in enumerate(self.block)}
        sums = (each for each in self.block if each.opcode in ("fadd", "fsub") and each.type in FLOATS)
        found = {each: {k: p for k in (0, 1) if (p := self.product(each.operands[k])[0])} for each in sums}
        self.candidates = {each: products for each, products in found.items() if products}

    def product(self, value: Value) -> tuple[Instruction | None, bool]:
        """Return the multiplication behind a value, if any, and whether the value is its negative."""
        source, negated = self.definitions.get(value.name), False
        while source and source.opcode == "fneg":
            source, negated = self.definitions.get(source.operands[0].name), not negated
        return (source if source and source.opcode == "fmul" else None), negated

    def _consumers(self, source: Instruction) -> Iterator[Instruction]:
        for user in self.users[source.value.name]:
            yield from self._consumers(user) if user.opcode == "fneg" else (user,)

    def by_rule(self) -> Fusions:
        """Guess as the compilers usually choose: first NVVM, within one block, and then ptxas."""
        fused: Fusions = {}

        def needing(product: Instruction) -> list[Instruction]:
            users = self._consumers(product)
            return [u for u in users if u not in fused or self.candidates[u][fused[u]] is not product]

        for each, products in self.candidates.items():
            for k, product in products.items():
                users = needing(product)
                near = all(
                    u.opcode == "fadd" and u not in fused and self.block[u] == self.block[product]
                    for u in users
                )
                if near and len(users) <= _MOST_SUMS and each.operands[k].name == product.name:
                    fused[each] = k
                    break
        for each, products in self.candidates.items():
            # NVVM has made an addition of a product with 2.
            able = [
                k
                for k, product in products.items()
                if all(operand.name != _TWO for operand in product.operands)
                and all(u.opcode in ("fadd", "fsub") and u not in fused for u in needing(product))
            ]
            if able:
                fused[each] = min(
                    able, key=lambda k: (len(needing(products[k])) > 1, self.place[products[k]])
                )
        return fused

    def as_observed(self, observed: oracle.Observed) -> Fusions:
        """A sum fuses if its site did. Of two products it takes the one whose multiplication vanished."""
        guess, fused = self.by_rule(), {}
        copies, able = Counter(map(site_of, self.block)), Counter(map(site_of, self.candidates))
        became: dict[int | None, Counter[str]] = defaultdict(Counter, observed.items())
        for each, products in self.candidates.items():
            site = site_of(each)
            fmas, total = became[site]["fma"], became[site]["fma"] + became[site]["add"]
            if not total and each in guess:
                fused[each] = guess[each]
            elif fmas and (fmas * copies[site] >= able[site] * total or each in guess):
                sites = {k: site_of(product) for k, product in products.items()}
                left = {k: (became[s]["mul"] + became[s]["add"]) / copies[s] for k, s in sites.items()}
                fused[each] = min(left, key=lambda k: (left[k], k != guess.get(each)))
        return fused


def _choose_factors(module: Module, function: Function, observed: oracle.Observed) -> None:
    """Where a sum was fused with a choice between two products, choose the factors instead."""
    definitions, users = function.definitions(), function.users()
    names = {}

    def change(select: Instruction) -> list[Instruction] | None:
        if select.opcode != "select" or select.type not in FLOATS:
            return None
        arms = [
            definitions[v.name]
            for v in select.operands[1:]
            if v.name in definitions and len(users[v.name]) == 1
        ]
        sums = (site_of(user) for user in users[select.value.name])
        if [arm.opcode for arm in arms] != ["fmul"] * 2 or not any(
            s in observed and observed[s]["fma"] for s in sums
        ):
            return None
        a, b = arms[0].operands, arms[1].operands
        pairs = zip(a, b[::-1] if a[0] == b[1] or a[1] == b[0] else b)
        factors = [
            Instruction(module.fresh("ng.factor"), "select", select.type, [select.operands[0], *pair])
            for pair in pairs
        ]
        # The product keeps the site of the first.
        name = names[select.value.name] = f"{arms[0].name}.either"
        return [*factors, Instruction(name, "fmul", select.type, [factor.value for factor in factors])]

    function.rewrite(change)
    function.substitute(names)


class _Writer(Builder):
    def __init__(self, module: Module, fastmath: bool) -> None:
        super().__init__(module, "ng.pin")
        self.fastmath = fastmath

    def signed(self, value: Value, negated: bool) -> Value:
        return self.let("fneg", value.type, value) if negated else value

    def hidden(self, value: Value) -> Value:
        """Return the same float, in a form that stays unknown even if its sources are compiled in."""
        if value.type not in FLOATS or value.name[0] != "%":
            return value
        bits, zero = _BITS[value.type], self.call("i32", OPAQUE_ZERO)
        zero = zero if bits == "i32" else self.let("zext", bits, zero)
        return self.let("bitcast", value.type, self.let("or", bits, self.let("bitcast", bits, value), zero))

    def is_inexact(self, old: Instruction) -> bool:
        """Whether a compiler that knew its operands might compute other bits than the GPU does."""
        if old.opcode == "fdiv" or old.callee == "__nv_sqrtf":
            return self.fastmath and old.type == "float"
        is_math = old.callee.startswith("__nv_") or (old.assembly or "").startswith("tanh")
        return old.opcode == "frem" or (is_math and not _EXACT.fullmatch(old.callee))

    def write(self, old: Instruction, arithmetic: _Arithmetic, fused: Fusions) -> list[Instruction] | None:
        self.made, single = [], old.type == "float"
        if self.is_inexact(old):
            old.operands = list(map(self.hidden, old.operands))
            return [*self.made, old]
        if old.opcode not in ARITHMETIC or old.type not in FLOATS:
            return None
        # libdevice's operations with a named rounding are never fused, and never taken apart.
        callee, operands = f"__nv_{'f' if single else 'd'}{old.opcode[1:]}_rn", old.operands
        if (k := fused.get(old)) is not None:
            product, negated = arithmetic.product(old.operands[k])
            assert product is not None
            subtracts = old.opcode == "fsub"
            # A sign costs nothing on a literal.
            first, second = product.operands[:: 1 if product.operands[1].name[0] == "%" else -1]
            factor = self.signed(first, negated != (subtracts and k == 1))
            addend = self.signed(old.operands[1 - k], subtracts and k == 0)
            callee, operands = f"__nv_fma{'f' * single}_rn", [factor, second, addend]
        return [*self.made, self.module.call(old.name, old.type, callee, *operands)]


def _observed(code: Code, arch: str, module: Module) -> oracle.Observed:
    opcodes = {each.opcode for function in module.defined for each in function.instructions()}
    if "fmul" not in opcodes or opcodes.isdisjoint(("fadd", "fsub")):
        return {}
    try:
        return oracle.observe(code, arch)
    except (CompileError, model.Unsupported):
        return {}


def _pin(code: Code, arch: str) -> bytes:
    module = model.read(code.normal.text)
    observed, writer = _observed(code, arch, module), _Writer(module, code.options.fastmath)
    for function in module.defined:
        _choose_factors(module, function, observed)
        arithmetic = _Arithmetic(function)
        function.rewrite(
            functools.partial(writer.write, arithmetic=arithmetic, fused=arithmetic.as_observed(observed))
        )
        assert not any(each.opcode in ARITHMETIC and each.type in FLOATS for each in function.instructions())
    return str(module).encode()


def pinned(code: Code, arch: str) -> str:
    """Return the normal form with its arithmetic pinned. The options that tuning sets do not enter."""
    options = code.options
    settings = repr((code.symbol, arch, options.fastmath, options.opt, options.lto))
    return cache.fetch(cache.key_of(toolkit.identity(), "pin", settings), lambda: _pin(code, arch)).decode()
