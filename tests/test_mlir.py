"""What is particular to kernels of numba-cuda-mlir: their launches, types, captures, checks and compiles."""

import io
import pickle
import re
import tomllib
from collections import namedtuple
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numba.cuda
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from numerics import launched, run
from packaging.requirements import Requirement
from scripts import printed_by

import numgraph as ng
from numgraph._frontends.mlir import TESTED
from numgraph._kernel.entry import link_entry
from numgraph._kernel.kernel import code_of
from numgraph._kernel.stub import plain_stub

cuda = pytest.importorskip("numba_cuda_mlir.cuda")
from numba_cuda_mlir import extending, linker, tools, types  # noqa: E402
from numba_cuda_mlir.cuda.experimental import consteval  # noqa: E402
from numba_cuda_mlir.numba_cuda.np.numpy_support import from_dtype  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size", "ignore:.*Host array used")


@pytest.fixture
def compiles_anywhere(monkeypatch):
    """The package asks the GPU for its architecture before each compile of its own."""
    if not numba.cuda.is_available():
        for module in (tools, linker):
            monkeypatch.setattr(
                module, "get_gpu_compute_capability", lambda kind=str: (9, 0) if kind is tuple else "sm_90a"
            )


def add(a, x):
    i = cuda.grid(1)
    if i < a.size:
        a[i] += x


def double(a):
    a[numba.cuda.grid(1)] *= 2


def test_its_launches_share_a_loop_with_numba_cudas(device):
    ours, other, a = cuda.jit(add), numba.cuda.jit(double), np.zeros(200)
    with ng.Graph() as g:
        for t in ng.loop(5):
            ours[2, 100](a, t)
            other[2, 100](a)
            ours.forall(200)(a, 0.5)
            ours.forall(200, 64)(cuda.InOut(a), 0.5)
            cuda.synchronize()
    sim = run(g, device)
    expected = 0
    for t in range(5):
        expected = 2 * (expected + t) + 1
    assert a.tolist() == [expected] * 200
    assert len(sim.explain()) == 4


def test_forall_has_the_block_of_its_own_launcher(device):
    @cuda.jit
    def shape(out):
        out[0], out[1] = cuda.blockDim.x, cuda.gridDim.x

    with ng.Graph() as g:
        shape.forall(1000)(out := np.zeros(2, np.int64))
    run(g, device)
    assert out.tolist() == [128, 8]
    for again in range(2 * (device == "cuda")):
        shape.forall(1000)(own := np.zeros(2, np.int64))
        assert own.tolist() == [128, 8]


def test_a_cluster_is_recorded():
    with ng.Graph():
        node = cuda.jit(add)[4, 32, 0, 16, 2](np.zeros(128), 1.0)
    assert node.operands["config"] == ng.LaunchConfig(
        4, 32, shared_memory=16, cluster=2, cluster_policy="spread"
    )


@pytest.mark.gpu
def test_a_cluster_has_the_ranks_that_its_own_launcher_gives():
    source = cuda.CUSource("""
        extern "C" __device__ int rank(int* out) {
            asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(*out));
            return 0;
        }""")
    rank = cuda.declare_device("rank", "int32()", link=source)

    @cuda.jit
    def ranks(out):
        out[cuda.blockIdx.x] = rank()

    launched("cuda", ranks, (8, 1, 0, 0, 4), out := np.zeros(8, np.int32))
    ranks[8, 1, 0, 0, 4](own := np.zeros(8, np.int32))
    assert out.tolist() == own.tolist() == [0, 1, 2, 3] * 2


@pytest.mark.filterwarnings("error:.*is outside")
def test_a_launch_outside_the_block_is_noticed():
    kernel = cuda.jit(add)
    with pytest.raises(RuntimeWarning, match="'add' is outside `with g:`"):
        for t in ng.Graph().loop(3):
            kernel[1, 4](np.zeros(4), 1.0)


@pytest.mark.gpu
def test_its_device_arrays_are_recorded():
    kernel, seen = cuda.jit(add), []
    u, copy, theirs = cuda.to_device(np.zeros(8)), cuda.device_array(8), numba.cuda.to_device(np.zeros(8))
    with ng.Graph() as g:
        for t in ng.loop(3):
            kernel[1, 8](u, 1.0)
            u[0] = u[7] * 10
            copy.copy_to_device(u)
            kernel[1, 8](theirs, copy.copy_to_host().sum())
            numba.cuda.jit(double)[1, 4](copy[4:])
            ng.callback(seen.append, copy)
    assert not u.copy_to_host().any()
    run(g, "cuda")
    assert seen[-1].tolist() == copy.copy_to_host().tolist() == [30, 3, 3, 3, 6, 6, 6, 6]
    assert theirs.copy_to_host().tolist() == [17 + 34 + 51] * 8


Pair = namedtuple("Pair", "array number")
RECORD = np.dtype([("flag", "i1"), ("z", "c16"), ("row", "f4", 3)], align=True)


def test_each_kind_of_argument_arrives(device):
    @cuda.jit
    def kernel(out, flag, half, z, pair, view, field, records, *rest):
        out[0], out[1], out[2], out[3] = flag, half, z.imag, pair.array[1] + pair.number
        out[4], out[5], out[6] = view[1, 0] + view.shape[1], field[1].real, records[1].row[2]
        out[7] = rest[0] + rest[1][0]

    records, base = np.zeros(2, RECORD), np.arange(12.0).reshape(3, 4)
    records["z"], records["row"] = [1j, 7 + 2j], [[0, 0, 0], [1, 2, 3]]
    assert records["z"].strides[0] % 16, "a stride that is no whole number of elements"
    arguments = True, np.float16(1.5), 2 + 3j, Pair(np.arange(3), np.float32(4)), base[::-1, 1::2]
    launched(device, kernel, (1, 1), out := np.zeros(8), *arguments, records["z"], records, 5, base[2])
    assert out.tolist() == [1, 1.5, 3, 5, 7, 7, 3, 13]


def test_annotations_and_declared_signatures_set_the_types(device, compiles_anywhere):
    def partly(a, x: types.float32):
        a[0] = x

    def wholly(a: types.float64[::1], x: types.float32):
        a[0] = x

    def unmarked(a, x):
        a[0] = x

    both = ["void(float64[::1], float32)", "void(int64[::1], int64)"]
    for kernel in (cuda.jit(partly), cuda.jit(wholly), cuda.jit(both[0])(unmarked), cuda.jit(both)(unmarked)):
        launched(device, kernel, (1, 1), a := np.zeros(1), 0.1)
        assert a[0] == np.float32(0.1) != np.float64(0.1)
    launched(device, kernel, (1, 1), a := np.zeros(1, np.int64), 2**60 + 1)
    assert a[0] == 2**60 + 1
    with pytest.raises(TypeError, match="'unmarked' is declared for"):
        launched(device, kernel, (1, 1), np.zeros(1, np.float32), 1.0)
    with pytest.raises(TypeError, match=r"argument 1 \('a'\) of kernel 'wholly' must be array\(float64"):
        launched(device, cuda.jit(wholly), (1, 1), np.zeros(1, np.float32), 1.0)


def linked_kernels():
    source = 'extern "C" __device__ int twice(float* out, float x) { *out = 2 * x; return 0; }'
    declared = cuda.declare_device("twice", "float32(float32)")
    carried = cuda.declare_device("twice", "float32(float32)", link=cuda.CUSource(source))

    @cuda.jit(link=[cuda.CUSource(source)])
    def with_link(a):
        a[0] = declared(a[0])

    @cuda.jit(device=True)
    def inner(x):
        return carried(x)

    @cuda.jit
    def through_a_callee(a):
        a[0] = inner(a[0])

    return with_link, through_a_callee


def test_linked_code_is_inlined():
    for kernel in linked_kernels():
        compiled = ng.compile(kernel, "void(float32[::1])", arch="sm_80")
        assert "twice" not in compiled.ptx
        assert pickle.loads(pickle.dumps(compiled)).cubin == compiled.cubin


@pytest.mark.gpu
def test_linked_code_runs():
    for kernel in linked_kernels():
        launched("cuda", kernel, (1, 1), a := np.float32([21]))
        assert a[0] == 42


def capturing(counts, table):
    @cuda.jit(device=True)
    def count(i):
        counts[i] += table[i]

    @cuda.jit
    def kernel():
        count(cuda.grid(1))

    return kernel


def test_a_captured_array_is_an_argument_whose_writes_are_known():
    def array(address):
        interface = {"shape": (4,), "typestr": "<f8", "data": (address, False), "strides": None, "version": 3}
        return SimpleNamespace(__cuda_array_interface__=interface)

    counts, table = array(2**40), array(2**41)
    code, other = (
        code_of(ng.compile(capturing(*arrays), (), arch="sm_90"))
        for arrays in ((counts, table), (table, counts))
    )
    assert [code.captured[slot] for slot in code.facts.written] == [(counts,)]
    assert len(code.captured) == 2
    assert code.symbol == other.symbol, "no address is compiled in"


@pytest.mark.gpu
def test_the_writes_to_a_captured_array_keep_their_place():
    counts, table = cuda.to_device(np.zeros(4)), cuda.to_device(np.arange(4.0))
    kernel, other = capturing(counts, table), cuda.jit(add)
    with ng.Graph() as g:
        out, steps = g.zeros(4, name="out"), g.param("steps", 3)
        for t in g.loop(steps):
            kernel[1, 4]()
            other[1, 4](table, 1.0)
        out[:] = g.bind(counts)
    assert run(g, "cuda").read("out").tolist() == [3, 6, 9, 12]
    with pytest.raises(ng.GraphError, match="global or closure of kernel 'kernel'"):
        ng.sweep(g, {"steps": [1, 2]}, ["out"], device="cuda")


@pytest.mark.parametrize("align", [True, False])
def test_fields_are_moved_whole_where_their_records_are_aligned(align):
    dtype = np.dtype([("small", "u1"), ("large", "u8")], align=align)

    @cuda.jit
    def kernel(records):
        records[cuda.grid(1)].large += 1

    launched("cpu", kernel, (1, 2), records := np.ones(2, dtype))
    assert records.tolist() == [(1, 2)] * 2
    code = code_of(ng.compile(kernel, [types.Array(from_dtype(dtype), 1, "C", aligned=align)], arch="sm_90"))
    ptx = link_entry(plain_stub(code)._replace(grid=(1, 1, 1), block=(2, 1, 1)), "sm_90", "ptx").data
    assert re.findall(rb"ld\.global\.\w(\d+)", ptx) == ([b"64"] if align else [b"8"] * 8)


def test_parameters_come_from_closures(device):
    with ng.Graph() as g:
        scale, flag, z = g.param("scale", 1.0), g.param("flag", True), g.param("z", 1j)
        pair, settings = (scale * 2, 5.0), ModuleType("settings")
        settings.pick = pick = g.param("pick", 1)

        @cuda.jit(device=True)
        def scaled(x):
            return x * scale

        @cuda.jit
        def kernel(out):
            out[0] = scaled(3.0) + pair[0] + z.imag + (9.0, -1.0)[pick] + settings.pick
            if flag:
                out[0] += 100

        kernel[1, 1](g.zeros(1, name="out"))
    result = ng.sweep(g, {"scale": [1.0, 2.0], "flag": [False, True]}, ["out"], device=device, progress=False)
    assert result.out.values[..., 0].tolist() == [[6, 106], [11, 111]]


def test_what_exists_only_in_a_run_cannot_come_from_a_closure():
    with ng.Graph() as g:
        held = g.zeros(4)

        @cuda.jit(device=True)
        def first():
            return held[0]

        @cuda.jit
        def kernel(out):
            out[0] = first()

        with pytest.raises(ng.CompileError, match="or a closure. Pass it as an argument"):
            kernel[1, 1](np.zeros(1))


#: Each way to reach memory, with the index `n`, and the size that it has to stay below.
REACHES = {
    "a[n] = 1": 4,
    "out[0] = m[1, n]": 3,
    "out[0] = m[n][0]": 2,
    "out[0] = a[1:][n]": 3,
    "out[0] = m[0 : n + 1, 0][0]": 2,
    "out[0] = m[:, n][0]": 3,
    "out[0] = (1.0, 2.0, 3.0)[n]": 3,
    "out[0] = records[n].row[0]": 2,
    "out[0] = records[0].row[n]": 3,
    "cuda.atomic.add(a, n, 1.0)": 4,
    "cuda.atomic.max(m, (0, n), 1.0)": 3,
    "cuda.atomic.cas(counts, n, 0, 1)": 5,
    "cuda.atomic.exch(counts, n, 1)": 5,
    "out[0] = cuda.ldcg(a, n)": 4,
    "cuda.vector.store(a, 0, cuda.vector.load(a, n - 1, 2))": 4,
    "cuda.shared.array(6, np.float32)[n] = 1": 6,
    "cuda.shared.array(0, np.float32)[n] = 1": 8,
    "out[0] = cuda.local.array(7, np.float64)[n]": 7,
    "out[0] = deep(a, n, 2)": 4,
    "np.sqrt(a[: n + 1], m[0])": 3,
    "cuda.atomic.add(m, n, 1.0)": 6,
    "cuda.atomic.add(m[::-1], n, 1.0)": 1,
    "out[0] = a[np.uint8(n)]": 4,
}


@cuda.jit(device=True)
def deep(a, n, levels):
    if levels == 0:
        return a[n]
    return deep(a, n, levels - 1) + 1


@pytest.mark.parametrize("statement", REACHES)
def test_every_way_of_indexing_is_checked(statement):
    names, size = {"cuda": cuda, "np": np, "deep": deep}, REACHES[statement]
    exec(f"def reach(out, a, m, counts, records, n):\n    {statement}", names)
    arrays = np.zeros(1), np.zeros(4), np.zeros((2, 3)), np.zeros(5, np.int32), np.zeros(2, RECORD)
    with ng.Graph() as g:
        cuda.jit(names["reach"])[1, 1, 0, 32](*arrays, g.param("n", size - 1))
    sim = run(g, "cpu")
    with pytest.raises(IndexError, match=f"index {size} is out of range for size {size} in kernel 'reach'"):
        sim.run(n=size)


def test_small_temporaries_need_no_heap(device):
    @cuda.jit
    def kernel(out, a):
        for n in range(200_000):
            out[0] += a.sum() + (a[n % 3] in (1.0, 2.0))

    launched(device, kernel, (1, 1), out := np.zeros(1), np.arange(3.0))
    assert out[0] == 3 * 200_000 + 133_333


def test_an_atomic_does_not_count_from_the_end(device):
    @cuda.jit
    def kernel(a, n):
        cuda.atomic.add(a, n, 1.0)

    with ng.Graph() as g:
        kernel[1, 1](g.zeros(4), -1)
    with pytest.raises(IndexError, match="index -1 is out of range.*does not count .* from the end"):
        g.instantiate(device, checks=True).run()


def test_recursion_and_division_by_zero(device):
    @cuda.jit
    def kernel(out, a, zero, least):
        out[0], out[1], out[2] = deep(a, 1, 5), 7 // zero + 7 % zero, least // (zero - 1) == least
        out[3] = np.int32(7) // np.int32(zero) + np.int64(np.uint64(7) % np.uint64(zero))

    launched(device, kernel, (1, 1), out := np.ones(4), np.arange(3.0), 0, -(2**63))
    assert out.tolist() == [6, 0, 1, 0]


@pytest.mark.parametrize("debug", [False, True])
def test_an_exception_is_raised_only_with_debug(device, debug):
    @cuda.jit(debug=debug, opt=not debug)
    def strict(a):
        if a[cuda.grid(1)] > 1:
            raise ValueError("too hot")
        a[cuda.grid(1)] = -1

    a = np.arange(3.0)
    if debug:
        with pytest.raises(ValueError, match=r"raised by kernel 'strict', thread \(2, 0, 0\)"):
            launched(device, strict, (1, 3), a)
    else:
        launched(device, strict, (1, 3), a)
        assert a.tolist() == [-1, -1, 2]


def test_threads_that_wait_with_a_swap_are_not_made_to_take_turns(device):
    @cuda.jit
    def meet(count, rounds):
        cuda.atomic.add(count, 0, 1)
        while cuda.atomic.cas(count, 0, -1, -1) < 2048 * rounds:
            pass

    with ng.Graph() as g:
        meet[8, 256](g.zeros(1, np.int32, "count"), g.param("rounds", 1))
    with pytest.raises(ng.GraphError, match="result of an atomic"):
        ng.sweep(g, {"rounds": [0]}, ["count"], device=device, strategy="resident")


def test_products_and_sums_of_halves_are_not_taken_for_pinned():
    @cuda.jit
    def kernel(h):
        h[0] = cuda.fp16.hadd(cuda.fp16.hmul(h[0], h[1]), h[2])

    with ng.Graph() as g:
        kernel[1, 1](h := np.float16([1.001, 3.003, 0.1]))
    expected = h[0] * h[1] + h[2]
    assert "cannot be pinned" in run(g, "cpu").explain().notes[0]
    assert h[0] == expected


def test_changed_globals_overloads_and_compile_time_values_are_compiled_anew():
    settings, factor = {"count": 2}, [10]

    def scaled(x):
        raise NotImplementedError

    @extending.overload(scaled, typing_registry=extending.typing_registry)
    def implementation(x):
        by = factor[0]
        return lambda x: x * by

    extending.refresh_registries()

    @cuda.jit(device=True)
    def callee():
        return offset

    @cuda.jit(experimental_ast_transforms=True)
    def kernel(out):
        out[0] = scaled(consteval(settings["count"])) + callee()

    def result():
        launched("cpu", kernel, (1, 1), out := np.zeros(1))
        return out[0]

    offset = 1
    assert result() == 21
    offset = 2
    assert result() == 22
    settings["count"] = 3
    assert result() == 32
    factor[0] = 100
    assert result() == 302


def test_a_module_that_computes_its_attributes_is_asked_again():
    settings, values = ModuleType("settings"), SimpleNamespace()
    settings.__getattr__ = lambda name: getattr(values, name)

    @cuda.jit
    def kernel(out):
        out[0] = settings.rate

    for values.rate in (2, 3):
        launched("cpu", kernel, (1, 1), out := np.zeros(1))
        assert out[0] == values.rate


def test_the_users_own_compiles_are_unchanged(compiles_anywhere):
    def make():
        @cuda.jit(device=True, inline="never")
        def callee(a, i):
            return a[i % a.size]

        @cuda.jit
        def kernel(a):
            a[0] = callee(a, 5)

        return kernel, callee

    def own_cubin(kernel):
        return kernel.compile("void(float64[::1])").metadata["cubin"]

    (before, _), (after, callee) = make(), make()
    options, expected = dict(callee.targetoptions), own_cubin(before)
    for kernel in (before, after):
        launched("cpu", kernel, (1, 1), a := np.arange(4.0))
        assert a[0] == 1
    assert (after.overloads, callee.overloads, callee.targetoptions) == ({}, {}, options)
    assert own_cubin(before) == expected
    own_cubin(after)
    assert "ng_" not in "".join(after.inspect_llvm().values())
    assert sections(own_cubin(after)) == sections(expected)


def sections(cubin):
    """Return the instructions of the kernel. The names of its callees differ from one compile to the next."""
    return [s.data() for s in ELFFile(io.BytesIO(cubin)).iter_sections() if s.name.startswith(".text.")]


def test_a_store_knows_which_front_end_compiled_its_kernels(tmp_path):
    def fill(out, x):
        out[0] = x

    def sweep(jit):
        with ng.Graph() as g:
            jit(fill)[1, 1](g.zeros(1, name="out"), g.param("x", 0.0))
        return ng.sweep(g, {"x": [1.0, 2.0]}, ["out"], device="cpu", store=tmp_path / "store", progress=False)

    for again in range(2):
        assert sweep(cuda.jit).out.values.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match=r"differs in: the kernels \('fill'\)"):
        sweep(numba.cuda.jit)


def test_its_kernels_can_be_tuned(device):
    kernel = cuda.jit(add)
    with ng.Graph() as g:
        a = g.zeros(4096, name="a")
        for t in g.loop(20):
            g.launch(kernel, ng.LaunchConfig.cover(4096), a, 1.0)
    tuning = ng.tune(g, space={kernel: [ng.LaunchConfig(8, 512)]}, budget=1, device=device, progress=False)
    assert len(tuning.trials) > 1
    with g.instantiate(device, tuning=tuning) as sim:
        sim.run()
        assert set(sim.read("a")) == {20}


def test_it_is_imported_only_by_the_user_and_another_version_is_refused():
    printed = printed_by("""
        import sys, warnings, numba.cuda, numpy as np, numgraph as ng

        def fill(a):
            a[0] = 1

        def launch(jit):
            with ng.Graph() as g:
                jit(fill)[1, 1](a := np.zeros(1))
            g.instantiate("cpu").run()
            return a[0]

        print(launch(numba.cuda.jit), "numba_cuda_mlir" in sys.modules)
        import numba_cuda_mlir
        numba_cuda_mlir.__version__ = "0.7.0"
        with warnings.catch_warnings(record=True) as caught, ng.Graph():
            from numba_cuda_mlir import cuda
        print(caught[-1].message)
        print(launch(numba.cuda.jit))
        try:
            launch(cuda.jit)
        except ng.CompileError as error:
            print(error)
    """)
    assert printed.startswith("1.0 False\nnumba_cuda_mlir was imported inside the `with` block")
    assert "\n1.0\nnumgraph takes the kernels of numba-cuda-mlir" in printed
    assert "but version 0.7.0 is installed" in printed


def test_the_tested_range_is_that_of_the_extra():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert Requirement(project["optional-dependencies"]["mlir"][0]).specifier == TESTED
