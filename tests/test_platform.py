"""What numgraph assumes of drivers, processes, threads and other libraries' arrays."""

import contextlib
import ctypes
import itertools
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda
from numba.cuda import types
from small_kernels import FIRST, WARP, add, adding, run_script

import numgraph as ng
from numgraph import __main__ as self_check
from numgraph._driver.calls import error_for
from numgraph._kernel import linker
from numgraph._sweep.dask import gpu_ranks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


def on_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize("interrupted", ["run", "read"])
def test_threads_that_undo_each_others_work_are_told(interrupted):
    sim = adding()[0].instantiate("cpu")
    steps = {"reset": sim.reset, "run": sim.run, "read": lambda: sim.read("a")}
    with pytest.warns(RuntimeWarning, match="another thread has used this executable"):
        for name, step in steps.items():
            if name == interrupted:
                on_another_thread(sim.run)
            step()


def test_threads_may_take_turns_hand_over_watch_and_steer():
    sim, lock = adding()[0].instantiate("cpu"), threading.Lock()

    def trial(x):
        with lock:
            sim.reset()
            sim.run(x=x)
            return sim.read("a")[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trial, range(20))) == list(range(1, 21))
    sim.write("a", 0.0)
    on_another_thread(lambda: sim.run(x=1))
    assert sim.read("a")[0] == 1
    sim.run()
    on_another_thread(lambda: (sim.read("a"), sim.update(x=10)))
    sim.run()
    assert sim.read("a")[0] == 12


def test_float16_after_a_barrier(device):
    @cuda.jit
    def double(y, x):
        cuda.syncthreads()
        for _ in range(3):
            y[cuda.threadIdx.x] += x[cuda.threadIdx.x]
            cuda.syncthreads()

    with ng.Graph() as g:
        double[1, 4](g.zeros(4, np.float16, name="y"), g.array(FIRST.astype(np.float16)))
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read("y").tolist() == [3, 6, 9, 12]


def test_the_cpu_refuses_a_pointer_that_is_not_the_hosts():
    def mark(pointer):
        pointer[0] = 1.0

    def run(address):
        g = ng.Graph()
        kernel = ng.compile(mark, (types.CPointer(types.float64),), arch="sm_90")
        g.launch(kernel, ng.LaunchConfig(1, 1), address)
        g.instantiate("cpu").run()

    data = np.zeros(1)
    run(data.ctypes.data)
    assert data[0] == 1
    # The addresses of a GPU are reserved in the process, and barred like these.
    page = mmap.mmap(-1, mmap.PAGESIZE)
    address = np.frombuffer(page, np.uint8).ctypes.data
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, 0)
    with pytest.raises(ng.GraphError, match="CPU device cannot use argument 1.*pointer to GPU memory"):
        run(address)


class OnlyDLPack:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


def test_an_array_that_offers_only_dlpack(device):
    data = (np if device == "cpu" else pytest.importorskip("cupy")).arange(8.0)
    g = ng.Graph()
    g.launch(add, WARP, OnlyDLPack(data[::2]), 1.0)
    g.array(OnlyDLPack(data), name="copy")
    with g.instantiate(device) as sim:
        sim.run()
        assert (data.tolist(), sim.read("copy").tolist()) == ([1, 1, 3, 3, 5, 5, 7, 7], list(range(8)))


def test_a_masked_device_array_is_refused():
    class Masked:
        __cuda_array_interface__ = {"shape": (4,), "typestr": "<f8", "data": (2**40, False), "mask": FIRST}  # noqa: RUF012

    with pytest.raises(TypeError, match="would ignore its mask"):
        ng.Graph().bind(Masked())


@pytest.mark.gpu
def test_pytorchs_conjugates_and_bfloat16():
    torch = pytest.importorskip("torch")
    conjugated, g = torch.full((1,), 1 + 2j, device="cuda").conj(), ng.Graph()
    g.array(conjugated, name="x")
    assert g.instantiate("cuda").read("x")[0] == 1 - 2j
    with pytest.raises(TypeError, match="resolve_conj"):
        g.bind(conjugated)

    @cuda.jit
    def double(u):
        u[0] = u[0] + u[0]

    pytest.importorskip("ml_dtypes")
    short = torch.full((1,), 1.5, dtype=torch.bfloat16, device="cuda")
    g.launch(double, ng.LaunchConfig(1, 1), short)
    g.instantiate("cuda").run()
    assert float(short) == 3


@pytest.mark.gpu
def test_compile_links_for_the_architecture_that_a_graph_does():
    major, minor = cuda.get_current_device().compute_capability
    assert ng.compile(add, "void(float64[::1], float64)").arch == f"sm_{major}{minor}" + "a" * (major >= 9)


@pytest.mark.gpu
def test_a_run_is_ordered_with_a_threads_own_default_stream_and_a_fork_is_refused():
    script = """
        import multiprocessing, numpy as np
        from numba import cuda
        from small_kernels import adding, twice
        import numgraph as ng
        ng._frontends.numba.compiler.contexts()

        @cuda.jit
        def slowly_add(u):
            for _ in range(200):
                cuda.nanosleep(1_000_000)
            u[0] += 5

        u, out = cuda.to_device(np.zeros(1)), cuda.to_device(np.zeros(1))
        twice[1, 1](out, u)
        with ng.Graph() as g:
            twice[1, 1](out, u)
            slowly_add[1, 1](out)
        sim = g.instantiate("cuda")
        slowly_add[1, 1](u)
        sim.start()
        twice[1, 1](u, out)
        print(u[0], flush=True)

        def child():
            try:
                print(adding()[0].instantiate().device, flush=True)
            except ng.DeviceError as error:
                print("fork" in str(error), flush=True)

        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
    """
    done = run_script(script, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1")
    assert done.stdout.split() == ["30.0", "True"], done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("code", "cause"),
    [(702, "watchdog"), (721, "kernel faulted"), (226, "driver"), (810, "driver"), (911, "driver")],
)
def test_errors_that_end_the_context(code, cause):
    message = str(error_for(cu.CUresult(code), "the run"))
    assert cause in message and "must restart" in message


def test_an_allocation_that_can_never_fit_is_refused_at_instantiation(device):
    g = ng.Graph()
    g.fill(g.allocate(2**45, np.uint8), 0)
    with pytest.raises(MemoryError, match="no room"):
        g.instantiate(device)


def test_dask_workers_that_see_the_same_gpus_are_numbered():
    sights = {"b": ("node", None), "a": ("node", None), "c": ("other", None), "d": ("node", "1,0")}
    assert gpu_ranks(sights) == {"a": 0, "b": 1, "c": 0, "d": 0}


def test_the_self_check_names_an_extra_that_does_not_suit_the_driver():
    major = linker.version()[0]
    assert f"use the cu{major - 1} extra" in self_check._mismatch((major - 1, 4))
    assert self_check._mismatch((major + 1, 0)) == self_check._mismatch(None)


@pytest.mark.parametrize("axis", [range(10**9), itertools.count()], ids=["long", "endless"])
def test_too_many_points_are_refused_before_they_are_listed(axis, monkeypatch):
    monkeypatch.setattr(np, "arange", None)
    with contextlib.closing(ng.Sweep(adding()[0], "a", device="cpu")) as sweep:
        with pytest.raises(ValueError, match="at most 1,000,000,000"):
            sweep({"x": axis, "a": [FIRST, FIRST]})
