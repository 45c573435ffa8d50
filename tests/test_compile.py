"""`ng.compile` and `Kernel`."""

import math
import pickle
import re

import numpy as np
import pytest
from numba import cuda, types
from scripts import run_script
from small_kernels import FIRST, SIGNATURE, WARP, add, adding, result

import numgraph as ng
from numgraph._kernel.entry import link_entry
from numgraph._plan.planner import plan
from numgraph._plan.steps import Settings
from numgraph._python.patching import Patches


def compiled(func, signature=SIGNATURE, **options):
    return ng.compile(func, signature, arch="sm_90", **options)


@cuda.jit(device=True)
def wave(x):
    return math.sin(x)


def waves(a, x):
    a[0] = wave(np.float32(x))


def test_a_kernel_compiles_for_a_named_architecture():
    kernel = compiled(add)
    assert (kernel.name, kernel.arch, kernel.shared_memory) == ("add", "sm_90", 0)
    assert kernel.signature == (types.float64[::1], types.float64)
    assert kernel.cubin.startswith(b"\x7fELF") and kernel.symbol.encode() in kernel.cubin
    assert 0 < kernel.registers <= 32
    assert ".target sm_90" in kernel.ptx
    assert ".target sm_80" in ng.compile(add, kernel.signature, arch="sm_80").ptx


def test_a_device_function_is_inlined_and_its_dispatcher_is_left_alone():
    ptx = compiled(waves, fastmath=False).ptx
    assert ptx.count(".entry") == 1 and not re.search(r"\bcall\b", ptx)
    assert not wave.overloads


def test_the_decorators_options_hold_unless_overridden():
    def root(a, x):
        a[0] = math.sqrt(np.float32(x))

    fast = cuda.jit(fastmath=True, launch_bounds=128)(root)
    assert "sqrt.approx" in compiled(fast).ptx
    assert "sqrt.rn" in compiled(fast, fastmath=False).ptx
    assert re.search(r"\.maxntid 128", compiled(fast).ptx)
    g = ng.Graph()
    with pytest.raises(ValueError, match="launch_bounds of 128"):
        g.launch(fast, ng.LaunchConfig(1, 256), g.zeros(4), 1.0)


def test_max_registers_holds_and_shared_memory_is_reported():
    def hungry(a, x):
        tile, kept = cuda.shared.array(64, np.float64), cuda.local.array(24, np.float64)
        for n in range(24):
            kept[n] = a[n]
        tile[cuda.threadIdx.x] = x
        cuda.syncthreads()
        for n in range(24):
            a[n] = kept[23 - n] * tile[n]

    assert compiled(hungry, max_registers=24).registers <= 24 < compiled(hungry).registers
    assert compiled(hungry).shared_memory == 512


def test_a_pickled_kernel_runs(device):
    original = compiled(add)
    kernel = pickle.loads(pickle.dumps(original))
    assert (kernel.cubin, kernel.signature) == (original.cubin, original.signature)
    g = ng.Graph()
    g.launch(kernel, WARP, g.array(FIRST, name="a"), 2)
    assert result(g, device) == [3, 4, 5, 6]


def test_shapes_are_compiled_in_unless_specialize_is_off(device):
    def wrap(a):
        i = cuda.grid(1)
        a[i] = (i + 5) % a.size

    g = ng.Graph()
    g.launch(wrap, ng.LaunchConfig(1, 7), g.zeros(7, np.int64, name="a"))
    for specialize in (True, False):
        (step,) = plan(g._blueprint().body, Settings(specialize)).block.steps
        assert bool(re.search(rb"\b(rem|div)\.", link_entry(step.stub, "sm_90", "ptx").data)) != specialize
        with g.instantiate(device, specialize=specialize) as sim:
            sim.run()
            assert sim.read("a").tolist() == [5, 6, 0, 1, 2, 3, 4]


def test_a_debug_kernel_raises_its_exception_and_the_executable_goes_on(device):
    @cuda.jit(debug=True, opt=False)
    def strict(a, x):
        if x < 0:
            raise ValueError("x is negative")
        a[0] = x

    g = ng.Graph()
    g.launch(strict, ng.LaunchConfig(1, 1), g.zeros(4, name="a"), g.param("x", -1.0))
    with g.instantiate(device) as sim:
        with pytest.raises(ValueError, match=r"x is negative.*kernel 'strict'"):
            sim.run()
        sim.run(x=2)
        assert sim.read("a")[0] == 2


def test_a_kernel_that_numba_cannot_type_is_named():
    def broken(a, x):
        a[0] = a.no_such_attribute

    with pytest.raises(ng.CompileError, match=r"(?s)kernel 'broken'.*no_such_attribute"):
        compiled(broken)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: compiled(add, "void(float64[::1])"), TypeError, r"takes 2 arguments \(a, x\), but 1"),
        (lambda: compiled(add, "int32(float64[::1], float64)"), TypeError, "returns nothing"),
        (lambda: compiled(add, "nonsense("), TypeError, "signature"),
        (lambda: compiled(wave, "void(float64)"), TypeError, "device function"),
        (lambda: compiled(add, fast_math=True), TypeError, "Did you mean 'fastmath'"),
        (lambda: ng.compile(add, SIGNATURE, arch="hopper"), ValueError, "sm_90"),
        (lambda: ng.compile(add, SIGNATURE, arch="sm_11"), ng.CompileError, "sm_11"),
    ],
)
def test_a_bad_request_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (lambda a: (a,), r"'add' takes 2 arguments \(a, x\), but 1"),
        (lambda a: (a, None), r"argument 2 \('x'\) of kernel 'add'.*None"),
        (lambda a: ([1.0], 1.0), r"argument 1 \('a'\) of kernel 'add'.*list"),
        (lambda a: (a[::2], 1.0), r"argument 1 \('a'\).*must be array\(float64, 1d, C\)"),
        (lambda a: (a.view("i8"), 1.0), r"argument 1 \('a'\).*but it is array\(int64"),
        (lambda a: (a, 1j), r"argument 2 \('x'\).*must be float64, but it is complex128"),
    ],
)
def test_a_bad_argument_is_named_and_adds_no_node(args, words):
    g, a, node = adding()
    with pytest.raises(TypeError, match=words):
        g.launch(compiled(add), WARP, *args(a))
    assert g.nodes == (node,)


def test_a_missing_linker_or_gpu_is_named_with_the_way_out():
    source = """
        from cuda.bindings import nvjitlink
        from cuda.pathfinder import DynamicLibNotFoundError
        from small_kernels import SIGNATURE, add, ng

        def missing():
            raise DynamicLibNotFoundError("libnvJitLink.so")

        nvjitlink.version = missing
        for arch, expected in (("sm_90", ng.CompileError), (None, ng.DeviceError)):
            try:
                ng.compile(add, SIGNATURE, arch=arch)
            except expected as error:
                print(error)
    """
    done = run_script(source, CUDA_VISIBLE_DEVICES="")
    assert re.search(r"(?s)nvJitLink could not be loaded.*cu13.*arch='sm_90'", done.stdout), done.stderr


@pytest.mark.gpu
def test_the_cubin_loads_by_itself_and_takes_numbas_parameters():
    core = pytest.importorskip("cuda.core")
    kernel, a = ng.compile(add, SIGNATURE), cuda.to_device(FIRST)
    loaded = core.ObjectCode.from_cubin(kernel.cubin).get_kernel(kernel.symbol)
    flattened = map(np.int64, (0, 0, 4, 8, a.__cuda_array_interface__["data"][0], 4, 8))
    gpu = core.Device()
    gpu.set_current()
    core.launch(gpu.default_stream, core.LaunchConfig(grid=1, block=32), loaded, *flattened, np.float64(2))
    gpu.sync()
    assert a.copy_to_host().tolist() == [3, 4, 5, 6]


@pytest.mark.gpu
def test_compile_links_for_the_architecture_that_a_graph_does():
    major, minor = cuda.get_current_device().compute_capability
    assert ng.compile(add, "void(float64[::1], float64)").arch == f"sm_{major}{minor}" + "a" * (major >= 9)


def test_patches_apply_all_together_or_not_at_all():
    class Library:
        def present(self):
            return "own"

    own, patches = Library.present, Patches()
    patches.replace(Library, "present", "gone")(lambda original, self: "patched")
    with pytest.raises(ng.CompileError, match="Library has no 'gone'"), patches.applied():
        pass
    assert Library.present is own
