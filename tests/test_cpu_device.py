"""What only the CPU device does: it checks indices, sees deadlocks, and refuses GPU code by name."""

import ctypes
import mmap

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic
from numerics import launched, rows_of, run

import numgraph as ng


@cuda.jit
def poke(a, index):
    if cuda.threadIdx.x == 3 and cuda.blockIdx.y == 1:
        a[index] = 1


@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_names_the_kernel_and_the_thread(index):
    with ng.Graph() as g:
        around = g.zeros(12)
        poke[(1, 2), 8](around[4:8], g.param("index", index))
    sim = g.instantiate("cpu")
    message = (
        rf"index {index} .* size 4 in kernel 'poke', thread \(3, 0, 0\) of block \(0, 1, 0\)\n  at {__file__}"
    )
    with pytest.raises(IndexError, match=message) as caught:
        sim.run()
    assert isinstance(caught.value, ng.DeviceError)
    assert not sim.read(around).any()
    sim.run(index=-4)
    assert np.flatnonzero(sim.read(around)).tolist() == [4]


@cuda.jit(device=True)
def element(a, n):
    return a[0, n]


@cuda.jit
def reach(a, way, n):
    shared, own = cuda.shared.array(4, numba.float64), cuda.local.array(4, numba.float64)
    dynamic = cuda.shared.array(0, numba.float64)
    if way == 0:
        a[0, 0] = element(a, n)
    elif way == 1:
        shared[n] = 1
    elif way == 2:
        own[n] = 1
    elif way == 3:
        dynamic[n] = 1
    elif way == 4:
        cuda.atomic.add(a, (0, n), 1)
    elif way == 5:
        a[n][0] = 1
    elif way == 6:
        a[0, :4][n] = 1
    elif way == 7:
        a[n, :] = 1
    elif way == 8:
        a[0].flat[n] = 1
    elif way == 9:
        a[:, 0].flat[n] = 1
    cuda.syncthreads()


@pytest.mark.parametrize("way", range(10))
def test_every_way_of_indexing_is_checked(way):
    with ng.Graph() as g:
        reach[1, 2, 0, 32](g.zeros((8, 4))[:4], way, g.param("n", 3))
    sim = run(g, "cpu")
    with pytest.raises(IndexError, match="index 4 is out of range for size 4 in kernel 'reach'"):
        sim.run(n=4)


def test_an_empty_slice_at_the_end_is_in_range(device):
    @cuda.jit
    def row_sums(out, values, starts):
        i = cuda.grid(1)
        for value in values[starts[i] : starts[i + 1]]:
            out[i] += value

    out = np.zeros(3)
    launched(device, row_sums, (1, 3), out, np.array([1.0, 2, 4]), np.array([0, 1, 3, 3]))
    assert out.tolist() == [1, 6, 0]


def test_barriers_that_would_hang_a_gpu_are_reported():
    @cuda.jit
    def crossed():
        if cuda.threadIdx.x == 0:
            cuda.syncwarp()
        else:
            cuda.syncthreads()

    with pytest.raises(ng.DeviceError, match="'crossed' wait at barriers"):
        launched("cpu", crossed, (1, 32))


def test_an_exception_in_a_debug_kernel(device):
    @cuda.jit(debug=True, opt=False)
    def strict(a):
        if cuda.grid(1) == 2:
            raise ValueError("too hot")

    with pytest.raises(ValueError, match=r"too hot.*'strict', thread \(2, 0, 0\)"):
        launched(device, strict, (1, 4), np.zeros(1))


def test_print(capsys):
    @cuda.jit
    def speak(x):
        i = cuda.grid(1)
        print("100% of", i, x[i], np.uint8(200), i > 0, (-i, 0.5), cuda.blockDim)

    launched("cpu", speak, (1, 2), np.array([1.5, -2], np.float32))
    assert capsys.readouterr().out.splitlines() == [
        "100% of 0 1.500000 200 False (0, 0.500000) (2, 1, 1)",
        "100% of 1 -2.000000 200 True (-1, 0.500000) (2, 1, 1)",
    ]


def test_a_large_local_array():
    @cuda.jit
    def kernel(out):
        own = cuda.local.array(20_000, numba.int64)
        for n in range(own.size):
            own[n] = 2 * n
        out[0] = own[out[0]]

    out = np.array([19_999])
    launched("cpu", kernel, (1, 1), out)
    assert out[0] == 39_998


def test_recursion():
    @cuda.jit(device=True)
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    @cuda.jit
    def kernel(out):
        out[cuda.grid(1)] = factorial(cuda.grid(1))

    out = np.zeros(6, int)
    launched("cpu", kernel, (1, 6), out)
    assert out.tolist() == [1, 1, 2, 6, 24, 120]


def test_linked_device_code_is_refused_by_name():
    source = cuda.CUSource('extern "C" __device__ int twice(float* out, float x) { *out = 2 * x; return 0; }')
    twice = cuda.declare_device("twice", "float32(float32)", link=source)

    @cuda.jit
    def kernel(a):
        a[0] = twice(a[0])

    with pytest.raises(ng.CompileError, match="cannot run kernel 'kernel'.*'twice' from linked device code"):
        launched("cpu", kernel, (1, 1), np.ones(1, np.float32))


def test_inline_ptx_is_refused_by_name():
    @intrinsic
    def clock(context):
        def lower(context, builder, signature, args):
            assembly = ir.InlineAsm(ir.FunctionType(ir.IntType(32), []), "mov.u32 $0, %clock;", "=r")
            return builder.call(assembly, [])

        return numba.uint32(), lower

    @cuda.jit
    def kernel(a):
        a[0] = clock()

    with pytest.raises(ng.CompileError, match="cannot run kernel 'kernel'.*inline PTX.*%clock"):
        launched("cpu", kernel, (1, 1), np.ones(1))


def test_a_compile_for_the_cpu_leaves_the_users_dispatchers_alone():
    launched("cpu", reach, (1, 2, 0, 32), np.zeros((4, 4)), 0, 0)
    assert not reach.overloads
    assert not element.overloads


def test_a_local_array_larger_than_cuda_allows_is_refused():
    def summing(size):
        @cuda.jit
        def kernel(out, n):
            work = cuda.local.array(size, np.float64)
            for i in range(n):
                work[i] = i
            out[0] = work[n // 2]

        return kernel

    out = np.zeros(1)
    launched("cpu", summing(60_000), (1, 1), out, 60_000)
    assert out[0] == 30_000
    with pytest.raises(ng.CompileError, match="'kernel' has 80,000,000 bytes of local arrays"):
        launched("cpu", summing(10**7), (1, 1), out, 10**7)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_shift_past_the_width_shifts_every_bit_out(dtype):
    x = np.array([5, -5, 5, -5, 5, -5, 5, -5]).astype(dtype)
    n = np.array([0, 1, 63, 63, 64, 64, 65, 200], dtype)
    results = rows_of("cpu", ["x << n", "x >> n"], dtype, x=x, n=n)
    np.testing.assert_array_equal(list(results.values()), [x << n, x >> n])


@cuda.jit(device=True)
def deep(a, n, levels):
    if levels == 0:
        return a[n]
    return deep(a, n, levels - 1) + 1


def test_a_check_fails_at_any_depth_of_a_recursion():
    @cuda.jit
    def kernel(a, n):
        a[0] = deep(a, n, n + 1)

    with pytest.raises(IndexError, match="index 3 is out of range for size 3"):
        launched("cpu", kernel, (1, 1), np.zeros(3), 3)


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
