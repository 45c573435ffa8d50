"""Compiles an expression in a global or a closure as a call, which `rewrite` turns into a hidden argument."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core import ir_utils
from numba.cuda.target import CUDATargetContext

from numgraph._frontends.closures import describe, keep_unknown
from numgraph._frontends.numba.extensions import usage
from numgraph._python.patching import Patches

#: Such a call, with the type of its result, the expression's key, and which part of a complex number it is.
CALL = re.compile(r'call (\w+) @"ng\.closure\.(\w+)\.(\d)"\(\)')
DECLARATION = re.compile(r'^declare \w+ @"ng\.closure\..*\n', re.M)


def watch(patches: Patches) -> None:
    keep_unknown(patches, ir_utils)

    @patches.replace(CUDATargetContext, "get_constant_generic")
    def constant(original: Callable[..., Any], context: Any, builder: Any, type_: Any, value: Any) -> Any:
        if (described := describe(value)) is None:
            usage.note_constant(type_, value)
            return original(context, builder, type_, value)

        def part(of: Any, number: int = 0) -> Any:
            signature = ir.FunctionType(context.get_data_type(of), [])
            name = f"ng.closure.{described[0]}.{number}"
            return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [])

        if isinstance(type_, types.Complex):
            number = context.make_complex(builder, type_)
            number.real, number.imag = (part(type_.underlying_float, n) for n in range(2))
            return number._getvalue()
        return context.data_model_manager[type_].from_data(builder, part(type_))
