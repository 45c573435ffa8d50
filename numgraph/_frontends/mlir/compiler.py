"""Runs numba-cuda-mlir: a Python function and its argument types in, LLVM 7 text with marks out.

The compile needs no driver, and leaves nothing in the user's dispatchers: each device function is compiled
in a twin of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any, NamedTuple

from numba_cuda_mlir import cuda, extending, mlir_compiler, mlir_optimization, tools
from numba_cuda_mlir._mlir.passmanager import PassManager
from numba_cuda_mlir._whole_function_planners import _REQUIRED_DYNAMIC_SHARED_MEMORY_KEY
from numba_cuda_mlir.descriptor import MLIRDispatcher, MLIRDispatcherType, MLIRTypingContext, mlir_target
from numba_cuda_mlir.lowering_utilities import context
from numba_cuda_mlir.mlir_lowering import MLIRLower
from numba_cuda_mlir.numba_cuda.core import base, ir_utils
from numba_cuda_mlir.numba_cuda.core.compiler_lock import global_compiler_lock
from numba_cuda_mlir.numba_cuda.core.errors import TypingError
from numba_cuda_mlir.numba_cuda.np import numpy_support
from numba_cuda_mlir.numba_cuda.typing import context as typing_context
from numba_cuda_mlir.numba_cuda.typing import templates
from numba_cuda_mlir.numba_cuda.typing.typeof import typeof_impl

from numgraph._frontends import closures
from numgraph._frontends.lookups import Computed, watch_lookups
from numgraph._frontends.mlir import marks
from numgraph._python.authors import declared_signatures, is_users
from numgraph._python.patching import Original, Patches

#: Its lowering is the same for every architecture. Up to this one, it prints the IR that all of NVVM reads.
_CAPABILITY, _CHIP = (9, 0), "sm_90a"
#: What would add debug information, print, or use its cache on disk. None of that changes the code.
_OFF = ("debug", "lineinfo", "dump", "dump_numba_ir", "dump_mlir", "cache", "profile_jit", "capi")
#: The pass after which operations on whole arrays are loads and stores.
_TO_LOOPS = "convert-linalg-to-parallel-loops"
_CACHES = ("_impl_cache", "_overload_result_cache")


class Lowered(NamedTuple):
    text: str
    links: list[Any]
    captured: list[Any]
    #: The user's functions behind the overloads, intrinsics and lowerings that it uses, and those that run
    #: Python while they are compiled. Also what the user's modules have computed.
    extensions: tuple[Any, ...]
    cooperative: bool


class _Compile:
    """What the present compile has met. Numba's compiler lock guards it."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self.links: list[Any] = []
        self.results: list[Any] = []
        self.extensions: dict[FunctionType | Computed, None] = {}
        #: Why the last global that had no type had none.
        self.untyped = ""
        self._twins: dict[Any, Any] = {}
        self._templates: set[type] = set()

    def twin(self, callee: Any) -> Any:
        if callee not in self._twins:
            own = callee if isinstance(callee, MLIRDispatcher) else cuda.jit(device=True)(callee.py_func)
            twin = MLIRDispatcher(own.py_func, _private(own.targetoptions) | {"device": True})
            self._twins[callee] = self._twins[twin] = twin
            for argtypes in declared_signatures(own):
                twin._compile_as_device_callee(argtypes)
            twin._can_compile = own._can_compile
        return self._twins[callee]

    def note(self, function: Any, template: Any = None) -> None:
        if not (isinstance(function, FunctionType) and is_users(function)):
            return
        self.extensions[function] = None
        # Numba would keep what the function returned the first time, with the values of that time.
        if template is not None and (cls := type(template)) not in self._templates:
            self._templates.add(cls)
            for name in (name for name in _CACHES if name in vars(cls)):
                self._undo.callback(setattr, cls, name, vars(cls)[name])
                setattr(cls, name, {})


_patches = Patches()
_compiles: list[_Compile] = []
marks.watch(_patches)
watch_lookups(
    _patches,
    base,
    typing_context,
    lambda function: _compiles[-1].note(function),
    lambda computed: _compiles[-1].extensions.setdefault(computed),
)
closures.keep_unknown(_patches, ir_utils)
closures.teach(typeof_impl, numpy_support.from_dtype, _patches)


def _private(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, **dict.fromkeys(_OFF, False), "chip": _CHIP}


@_patches.replace(tools, "get_gpu_compute_capability")
def _any_device(original: Original, as_type: type = str) -> Any:
    return _CAPABILITY if as_type is tuple else _CHIP


@_patches.replace(MLIRDispatcher, "get_call_template", "get_overload", "_compile_as_device_callee")
def _in_the_twin(original: Original, callee: Any, *args: Any, **keywords: Any) -> Any:
    return original(_compiles[-1].twin(callee), *args, **keywords)


@_patches.replace(MLIRTypingContext, "resolve_value_type")
def _type_of_global(original: Original, typing: Any, value: Any) -> Any:
    try:
        found = original(typing, value)
    except ValueError as error:
        _compiles[-1].untyped = str(error)
        raise
    # A function finds that it calls itself by asking whether its callee is being compiled.
    return (
        _compiles[-1].twin(found.dispatcher)._numba_type_ if isinstance(found, MLIRDispatcherType) else found
    )


@_patches.replace(MLIRLower, "build_user_defined_function_call")
def _call_the_twin(original: Original, lower: Any, target: Any, callee: Any, *args: Any, **more: Any) -> Any:
    return original(lower, target, _compiles[-1].twin(callee), *args, **more)


@_patches.replace(mlir_compiler, "compile_mlir")
def _noted(original: Original, pyfunc: Any, *args: Any, **keywords: Any) -> Any:
    result = original(pyfunc, *args, **keywords)
    _compiles[-1].results.append(result)
    if result.metadata["transformed_source"] is not None:
        _compiles[-1].note(pyfunc)
    return result


@_patches.replace(MLIRLower, "link_external_item")
def _noted_link(original: Original, lower: Any, item: Any) -> None:
    _compiles[-1].links.append(item)


@_patches.replace(MLIRLower, "_create_resolved_linker")
@_patches.replace(mlir_optimization, "optimize")
def _no_machine_code(original: Original, *args: Any) -> None:
    return None


@_patches.replace(templates._OverloadFunctionTemplate, "_get_impl")
def _overload(original: Original, template: Any, *args: Any) -> Any:
    _compiles[-1].note(template._overload_func, template)
    return original(template, *args)


@_patches.replace(templates._IntrinsicTemplate, "generic")
def _intrinsic(original: Original, template: Any, *args: Any) -> Any:
    _compiles[-1].note(template._definition_func, template)
    return original(template, *args)


@_patches.replace(MLIRLower, "_get_registered_builder", "get_getattr_builder")
def _builder(original: Original, *args: Any) -> Any:
    _compiles[-1].note(builder := original(*args))
    return builder


def registered() -> tuple[int, ...]:
    """Return what changes when an extension is registered, perhaps in the place of another."""
    registries = templates.builtin_registry, extending.typing_registry
    return tuple(len(entries) for each in registries for entries in (each.functions, each.attributes))


@contextmanager
def _isolated() -> Iterator[_Compile]:
    with global_compiler_lock, ExitStack() as undo:
        _compiles.append(_Compile(undo))
        undo.callback(_compiles.pop)
        with _patches.applied():
            mlir_target.ensure_initialized()
            yield _compiles[-1]


def lower(func: Callable[..., Any], argtypes: tuple[Any, ...], options: Mapping[str, Any]) -> Lowered:
    """Compile `func` as a kernel with the options of its dispatcher. Raises whatever the compiler raises."""
    with _isolated() as met:
        try:
            result = mlir_compiler.compile_mlir(func, None, argtypes, _private(options) | {"link": []})
        except TypingError as error:
            # Of such a global in a function that it has inlined, it says only that it is not defined.
            if "NameError" in str(error):
                error.patch_message(f"{error}\n{met.untyped}")
            raise
        if any(each.metadata.get(_REQUIRED_DYNAMIC_SHARED_MEMORY_KEY) for each in met.results):
            raise NotImplementedError(
                "a planner sets its shared memory at each launch, which a graph cannot do"
            )
        with context.get_context():
            module = result.metadata["mlir_module"]
            before, after = mlir_optimization.get_base_pipeline().split(f"{_TO_LOOPS},")
            PassManager.parse(f"{before}{_TO_LOOPS})").run(module.operation)
            marks.check_loops(module)
            PassManager.parse(f"builtin.module({after}").run(module.operation)
            result.metadata["mlir_module_optimized"] = str(module)
        return Lowered(
            text=mlir_optimization.get_llvmir(result),
            # The device runtime is linked to every cooperative kernel anyway.
            links=[each for each in met.links if not str(each).endswith("libcudadevrt.a")],
            captured=[array for each in met.results for array in each.library.referenced_objects.values()],
            extensions=tuple(met.extensions),
            cooperative=any(each.metadata.get("use_cooperative") for each in met.results),
        )
