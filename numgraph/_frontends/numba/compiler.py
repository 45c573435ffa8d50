"""Runs Numba's front end: a Python function and its argument types in, LLVM IR out.

The compile needs no driver and leaves nothing in the user's dispatchers. Its IR suits every
architecture and the CPU: bounds checks are marked, so that a device can keep or drop them.
"""

from __future__ import annotations

import sys
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import _helperlib
from numba.cuda import cgutils, dispatcher, types
from numba.cuda.compiler import compile_cuda
from numba.cuda.core import callconv, config
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.np import numpy_support
from numba.cuda.target import CUDATargetContext
from numba.cuda.typing.typeof import typeof_impl

from numgraph._errors import Line
from numgraph._frontends import lines
from numgraph._frontends.closures import teach
from numgraph._frontends.fingerprint import fingerprint
from numgraph._frontends.numba import closures, extensions
from numgraph._kernel.faults import Fault, Raised
from numgraph._llvm import passes
from numgraph._python.authors import is_users_module
from numgraph._python.patching import Patches

#: Numba's IR depends on the architecture only below this, which is also CUDA 13's oldest.
_CAPABILITY = (7, 5)
BOUNDS_MARK = "ng.outside"
#: Follows each address that Numba itself would have computed as an integer.
MOVED_MARK = " ; moved"
#: Follows each bounds check, with a key of `lines.LINES`.
LINE_MARK = " ; line "
#: The CPU device finds the C function behind an array's `reshape` under the name that it has on a GPU.
passes.add_host_function("numba_attempt_nocopy_reshape", _helperlib.c_helpers["attempt_nocopy_reshape"])

RAISED: dict[int, Raised] = {}


class Lowered(NamedTuple):
    modules: list[str]
    symbol: str
    parameters: tuple[str, ...]
    links: list[Any]
    captured: list[Any]
    cooperative: bool
    #: What `extensions.usage` has found.
    extensions: tuple[Any, ...]


@contextmanager
def _row_stack() -> Iterator[None]:
    """Lend NumPy 2.5 the name that numba-cuda reads while it loads its registries."""
    missing = "row_stack" not in vars(np)
    if missing:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        if missing:
            del vars(np)["row_stack"]


with _row_stack():
    from numba.cuda.np import arrayobj

_patches = Patches()
_private_overloads: weakref.WeakKeyDictionary[Any, tuple[Hashable, Any]] = weakref.WeakKeyDictionary()
_private_subroutines: dict[bool, dict[Any, Any]] = {False: {}, True: {}}
_borrowed: dict[Any, Any] = {}
extensions.watch(_patches)
closures.watch(_patches)
teach(typeof_impl, numpy_support.from_dtype, _patches)


def has_runtime() -> bool:
    """Whether Numba's runtime is switched on, with which kernels can allocate arrays."""
    return bool(getattr(config, "CUDA_ENABLE_NRT", False))


@_patches.replace(dispatcher, "get_current_device")
def _any_device(original: Callable[..., Any]) -> Any:
    return SimpleNamespace(compute_capability=_CAPABILITY)


@_patches.replace(dispatcher.CUDADispatcher, "get_call_template", "get_overload")
def _with_private_overloads(original: Callable[..., Any], callee: Any, *args: Any) -> Any:
    if callee not in _borrowed:
        key = fingerprint(callee), has_runtime()
        known, overloads = _private_overloads.get(callee, (None, {}))
        users = _borrowed[callee] = callee.overloads
        callee.overloads = overloads if known == key else {}
        if known != key and not callee._can_compile:
            for argtypes, declared in users.items():
                callee.compile_device(argtypes, declared.signature.return_type)
        _private_overloads[callee] = key, callee.overloads
    return original(callee, *args)


def _comment(instruction: Any, text: str) -> None:
    describe = type(instruction).descr

    def descr(buf: list[str]) -> None:
        describe(instruction, buf)
        buf[-1] = buf[-1].rstrip() + text

    instruction.descr = descr


def _line_being_lowered() -> int:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "lower_inst":
        frame = frame.f_back
    where = frame and frame.f_locals["inst"].loc
    return lines.key_of(Line(where.filename, where.line) if where else Line("", 0))


@_patches.replace(cgutils, "do_boundscheck")
def _marked_check(original: Any, context: Any, builder: Any, index: Any, size: Any, axis: Any = None) -> None:
    if isinstance(context.fndesc.call_conv, callconv.MinimalCallConv):
        outside = builder.icmp_unsigned(">=", index, size, name=BOUNDS_MARK)
        _comment(outside, f"{LINE_MARK}{_line_being_lowered()}")
        with builder.if_then(outside):
            builder.ret(ir.IntType(32)(Fault.KERNEL_INDEX.value))


@_patches.replace(arrayobj, "basic_indexing")
def _checked_integers(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return original(*args[:6], **options | {"boundscheck": True})


@_patches.replace(cgutils, "get_item_pointer")
def _checked_pointer(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    # Indexing asks for a check only where the context enables them, and atomics never do.
    caller = sys._getframe(2)
    wanted = "boundscheck" in options or caller.f_globals["__name__"].endswith(("cudaimpl", "cache_hints"))
    # Basic indexing checks its integers itself, and an empty slice may start at the array's end.
    if wanted and caller.f_code.co_name != "basic_indexing":
        options["boundscheck"] = True
    return original(*args, **options)


@_patches.replace(cgutils, "get_item_pointer2")
def _checked_pointer2(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if "boundscheck" in options and sys._getframe(2).f_globals["__name__"] != cgutils.__name__:
        options["boundscheck"] = True
    return original(*args, **options)


@_patches.replace(arrayobj, "make_array_flat_cls")
def _checked_flat(original: Callable[..., Any], flat_type: Any) -> Any:
    unchecked = original(flat_type)

    def checked(name: str) -> Callable[..., Any]:
        def access(
            flat: Any, context: Any, builder: Any, type_: Any, array: Any, index: Any, *value: Any
        ) -> Any:
            wide = builder.sext(index, array.nitems.type)
            cgutils.do_boundscheck(context, builder, wide, array.nitems)
            return getattr(unchecked, name)(flat, context, builder, type_, array, index, *value)

        return access

    return type(unchecked.__name__, (unchecked,), {name: checked(name) for name in ("getitem", "setitem")})


@_patches.replace(cgutils, "pointer_add")
def _traceable_add(original: Any, builder: Any, pointer: Any, offset: Any, return_type: Any = None) -> Any:
    # Numba goes through an integer, which hides from LLVM which array a store belongs to.
    offset = ir.IntType(64)(offset) if isinstance(offset, int) else offset
    moved = builder.gep(builder.bitcast(pointer, ir.IntType(8).as_pointer()), [offset])
    _comment(moved, MOVED_MARK)
    return builder.bitcast(moved, return_type or pointer.type)


@_patches.replace(callconv._MinimalCallHelper, "_add_exception")
def _stable_exception(original: Any, helper: Any, kind: Any, args: Any, where: Any) -> int:
    # Numba numbers exceptions in each function from 1, so a callee's are mistaken for the caller's.
    status = zlib.crc32(repr((kind, args, where)).encode()) % 2**30 + Fault.FIRST_RAISED
    RAISED[status] = kind, args or (), where
    return status


def contexts() -> tuple[Any, CUDATargetContext]:
    """Return Numba's typing and target contexts, with their registries loaded."""
    with global_compiler_lock, _row_stack():
        cuda_target.target_context.refresh()
        return cuda_target.typing_context, cuda_target.target_context


def _stands_for_python(type_: Any) -> bool:
    """Whether an argument is a module or a function, of which a callee freezes what its key does not hold."""
    if isinstance(type_, types.BaseTuple):
        return any(map(_stands_for_python, type_))
    return isinstance(type_, types.Module | types.Callable)


def _give_back(callee: Any, overloads: Any) -> None:
    """Restore a device function's own compiles, and keep those of ours that its key accounts for."""
    usage, ours = extensions.usage, callee.overloads
    callee.overloads = overloads
    consulted = usage.found or (usage.launch is not None and usage.launch.consulted)
    if consulted or any(_stands_for_python(type_) for argtypes in ours for type_ in argtypes):
        _private_overloads.pop(callee, None)


def _forget_users(subroutines: dict[Any, Any]) -> None:
    """Numba knows what a lowering has compiled by its code and its closure, and not by its globals."""
    for key in [key for key, result in subroutines.items() if is_users_module(str(result.fndesc.modname))]:
        del subroutines[key]


@contextmanager
def _isolated(launch: extensions.Launch | None) -> Iterator[None]:
    with global_compiler_lock, ExitStack() as undo:
        _, context = contexts()
        undo.callback(setattr, context, "cached_internal_func", context.cached_internal_func)
        context.cached_internal_func = _private_subroutines[has_runtime()]
        undo.callback(_forget_users, context.cached_internal_func)
        extensions.usage.begin(launch)
        undo.callback(extensions.usage.begin, None)
        try:
            with _patches.applied():
                yield
        finally:
            while _borrowed:
                _give_back(*_borrowed.popitem())


def lower(
    func: Callable[..., Any],
    argtypes: tuple[Any, ...],
    options: dict[str, Any],
    launch: extensions.Launch | None,
) -> Lowered:
    """Compile `func` as a kernel's body. Raises whatever Numba raises."""
    nvvm_options = {"fastmath": options["fastmath"], "opt": 3 if options["opt"] else 0}
    if options["debug"]:
        nvvm_options["g"] = None
    with _isolated(launch):
        result = compile_cuda(
            func,
            types.void,
            argtypes,
            debug=options["debug"],
            lineinfo=options["lineinfo"],
            fastmath=options["fastmath"],
            nvvm_options=nvvm_options,
            cc=_CAPABILITY,
        )
        library, symbol = result.library, result.fndesc.llvm_func_name
        modules = {id(module): module for module in library.modules}
        return Lowered(
            modules=[nvvm.llvm_replace(str(module)) for module in modules.values()],
            symbol=symbol,
            parameters=tuple(str(arg.type) for arg in library.get_function(symbol).args[1:]),
            links=list(library._linking_files),
            captured=list(library.referenced_objects.values()),
            cooperative=library.use_cooperative,
            extensions=tuple(extensions.usage.found.values()),
        )
