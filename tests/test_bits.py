"""No route changes a bit, and the bits are those of plain Numba but for a rare choice of what fuses."""

import re
from fractions import Fraction

import numpy as np
import pytest
import random_kernels as corpus
from numba import cuda, float32
from numerics import launched

import numgraph as ng
from numgraph._errors import CompileError
from numgraph._kernel import oracle
from numgraph._kernel.entry import link_entry
from numgraph._kernel.kernel import code_of
from numgraph._kernel.stub import plain_stub


@pytest.mark.parametrize("seed", range(5))
def test_no_route_changes_a_bit_on_the_cpu(seed):
    dtype = corpus.dtype_of(seed)
    routes = corpus.by_routes(corpus.compiled(corpus.source_of(seed), dtype), dtype, "cpu")
    assert len(set(routes.values())) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_every_route_and_the_cpu_give_numbas_bits(seed):
    assert corpus.differences(seed) == []


#: Each of these tempts a compiler to round otherwise by some route.
BODIES = {
    "a store between a product and its sum": """
    x = p * w[1]
    if p > q:
        vn[i, j] = a
    un[i, j] = w[j % 4] + x""",
    "a product that is the same at every step": """
    un[i, j] = (u[i - 1, j] - p * q) + F(j) * q - w[j % 4] * w[1]""",
    "a product that is computed twice": """
    un[i, j] = u[i, j] * v[i, j] - p * u[i - 1, j]
    vn[i, j] = F(0.3) * v[i - 1, j] - u[i, j] * v[i, j] + F(0.4)""",
    "a loop whose length is a shape": """
    s = F(0)
    for k in range(w.size):
        s = (s + u[i, k]) * b
    un[i, j] = s""",
    "functions of a shape": """
    un[i, j] = a * math.exp(F(1) / F(R)) + math.sin(F(C)) * b + F(R) ** F(0.37)
    vn[i, j] = b / F(C) + a * math.log(F(w.size + 3))""",
}


@pytest.mark.parametrize("fastmath", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_surroundings_do_not_reach_the_arithmetic(device, name, fastmath):
    if fastmath and device == "cpu" and name != "functions of a shape":
        pytest.skip("the CPU has no approximations")
    kernel = corpus.compiled(corpus.HEAD + BODIES[name], np.float32, fastmath=fastmath)
    routes = corpus.by_routes(kernel, np.float32, device)
    assert [route for route in routes if routes[route] != routes["run"]] == []


@cuda.jit
def product_and_sum(out, a, b, c):
    i = cuda.grid(1)
    out[0, i] = a[i] * b[i] - c[i]
    out[1, i] = kept = a[i] * c[i]
    out[2, i] = kept + 1


def test_a_fused_product_is_rounded_once_on_each_device(device):
    a, b, c = data = np.random.default_rng(0).uniform(-1, 1, (3, 64))
    launched(device, product_and_sum, (1, 64), out := np.zeros((3, 64)), *data)
    exact = [float(Fraction(x) * Fraction(y) - Fraction(z)) for x, y, z in zip(a, b, c)]
    assert out[0].tolist() == exact != (a * b - c).tolist()
    assert out[1].tolist() == (a * c).tolist()


def test_without_specializing_the_cpu_fuses_nothing():
    a, b, c = data = np.random.default_rng(0).uniform(-1, 1, (3, 64))
    with ng.Graph() as g:
        product_and_sum[1, 64](out := np.zeros((3, 64)), *data)
    g.instantiate("cpu", specialize=False).run()
    np.testing.assert_array_equal(out, [a * b - c, a * c, a * c + 1])


@cuda.jit
def two_products(out, a):
    i = cuda.grid(1)
    out[i] = a[i, 0] * a[i, 1] + a[i, 2] * a[i, 3] - float32(1)


def code_for(arch):
    return code_of(ng.compile(two_products, "void(float32[::1], float32[:, ::1])", arch=arch))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_100a"])
def test_the_line_table_shows_what_a_plain_launch_fuses(arch):
    kinds = [kind for became in oracle.observe(code_for(arch), arch).values() for kind in became.elements()]
    assert sorted(kinds) == ["add", "fma", "mul"]


@pytest.mark.parametrize("observed", [True, False])
def test_pinned_code_leaves_the_compiler_no_choice(observed, monkeypatch):
    def fail(code, arch):
        raise CompileError("no line table")

    monkeypatch.setenv("NUMGRAPH_CACHE", "off")
    if not observed:
        monkeypatch.setattr(oracle, "observe", fail)
    stub = plain_stub(code_for("sm_90"))._replace(grid=(2, 1, 1), block=(32, 1, 1))
    found = re.findall(rb"\b(?:fma|mul|add|sub)[.\w]*\.f32", link_entry(stub, "sm_90", "ptx").data)
    assert [name.replace(b"sub", b"add") for name in found] == [b"mul.rn.f32", b"fma.rn.f32", b"add.rn.f32"]


blend = cuda.declare_device("blend", "float32(float32, float32)")
BLEND = 'extern "C" __device__ int blend(float* r, float a, float b) { *r = a * b + 0.3f; return 0; }'


@cuda.jit(link=[cuda.CUSource(BLEND)])
def linked(u, p):
    u[cuda.grid(1)] = blend(u[cuda.grid(1)], p)


@cuda.jit
def halves(u, p):
    i = cuda.grid(1)
    u[i] = u[i] * u[i] + np.float16(p)


@pytest.mark.parametrize(
    ("kernel", "dtype"), [(halves, np.float16), pytest.param(linked, np.float32, marks=pytest.mark.gpu)]
)
def test_a_kernel_that_cannot_be_pinned_takes_no_route_that_could_change_it(device, kernel, dtype):
    if kernel is linked and device == "cpu":
        pytest.skip("the CPU runs no C++")
    first = np.random.default_rng(0).random(64).astype(dtype)
    with ng.Graph() as g:
        kernel[1, 64](g.array(first, name="u"), g.param("p", np.float32(0.3)))
    automatic = ng.sweep(g, {"p": [0.7, 0.3]}, ["u"], device=device)
    with pytest.warns(RuntimeWarning, match="takes the place of.*last bits"):
        asked = ng.sweep(
            g, {"p": [0.7, 0.3]}, ["u"], device=device, strategy="batch" if device == "cuda" else "resident"
        )
    assert (
        automatic.attrs["strategy"] == asked.attrs["strategy"] == ("update" if device == "cuda" else "batch")
    )
    assert "cannot be pinned" in g.instantiate(device).explain().notes[0]
    if device == "cuda":
        kernel[1, 64](plain := cuda.to_device(first), np.float32(0.3))
        expected = plain.copy_to_host()
    else:
        expected = first * first + np.float16(0.3)
    np.testing.assert_array_equal([automatic.u[1], asked.u[1]], [expected] * 2)


@cuda.jit
def at_the_edges(out, x, count, big):
    folded = mask = 0
    for k in range(4):
        folded ^= (x << 8 * k) | (x >> (64 - 8 * k))
        mask += x & ((1 << 32 * k) - 1)
    k = 0
    while (1 << k) != 0 and k < 100:
        k += 1
    state = 12345
    for _ in range(3):
        state = state * 6364136223846793005 + 7442695040888963407
    out[0], out[1], out[2], out[3] = folded, mask, k, (1 << count) - 1 == -1
    out[4], out[5], out[6] = int(1e20), np.uint32(-1.0 if big > 0 else 3.0), state % 1000
    out[7] = min(max(np.int8(x) + np.int8(count), -128), 127)
    out[8] = min(max(np.int8(-x) - np.int8(count), -128), 127)


def test_what_llvm_leaves_undefined_has_the_hardwares_value(device):
    launched(device, at_the_edges, (1, 1), out := np.zeros(9, np.int64), 100, 64, 1.0)
    state = 12345
    for _ in range(3):
        state = (state * 6364136223846793005 + 7442695040888963407 + 2**63) % 2**64 - 2**63
    assert out.tolist() == [0x64646464, 300, 64, 1, 2**63 - 1, 0, state % 1000, 127, -128]


@cuda.jit
def narrows(out, x):
    i = cuda.grid(1)
    if i < x.size:
        out[0, i], out[1, i], out[2, i] = x[i], -float(x.size), 70000.0


@pytest.mark.parametrize(
    ("dtype", "wide"),
    [(np.int8, np.int16), (np.uint8, np.uint16), (np.int16, np.int16), (np.uint16, np.uint16)],
)
def test_a_float_saturates_at_16_bits_in_a_narrow_integer_by_every_route(device, dtype, wide):
    x, limits = np.resize([2.5, 300.0, -3.0, 1e5, -1e5, 1e20], 300), np.iinfo(wide)
    expected = np.clip([x, [-300] * 300, [70000] * 300], limits.min, limits.max).astype(wide).astype(dtype)
    with ng.Graph() as g:
        out, given = g.array(np.full((3, 300), 7, dtype), name="out"), g.array(x)
        for _ in g.loop(4):
            narrows[5, 64](out, given)
    for optimize in (False, True):
        with g.instantiate(device, optimize=optimize) as sim:
            sim.run()
            np.testing.assert_array_equal(sim.read("out"), expected)


def test_a_float16_of_the_other_front_end_saturates_too(device):
    mlir = pytest.importorskip("numba_cuda_mlir.cuda")

    @mlir.jit
    def convert(out, x):
        i = mlir.grid(1)
        out[i] = x[i]

    with ng.Graph() as g:
        out, x = g.zeros(64, np.int16, name="out"), g.array(np.float16([2.5, 6e4, -6e4, np.inf] * 16))
        for _ in g.loop(4):
            convert[1, 64](out, x)
    for optimize in (False, True):
        with g.instantiate(device, optimize=optimize) as sim:
            sim.run()
            assert sim.read("out").tolist() == [2, 32767, -32768, 32767] * 16


@pytest.mark.parametrize("signature", ["void(uint8[::1], float64[::1])", "void(int16[::1], float32[::1])"])
def test_a_narrow_conversion_is_the_instruction_that_numba_takes(signature):
    def convert(out, x):
        out[0] = x[0]

    plain = plain_stub(code_of(ng.compile(convert, signature, arch="sm_90")))
    numbas, pinned = (
        re.findall(rb"cvt\.rzi[.\w]+", link_entry(stub, "sm_90", "ptx").data)
        for stub in (plain, plain._replace(grid=(1, 1, 1), block=(1, 1, 1)))
    )
    assert pinned == numbas != []


def test_a_wide_integer_is_moved_whole():
    def double(a):
        a[cuda.grid(1)] *= 2

    stub = plain_stub(code_of(ng.compile(double, "void(int64[::1])", arch="sm_90")))
    ptx = link_entry(stub._replace(grid=(2, 1, 1), block=(32, 1, 1)), "sm_90", "ptx").data
    assert re.findall(rb"(ld|st)\.global\.\w(\d+)", ptx) == [(b"ld", b"64"), (b"st", b"64")]


@pytest.mark.gpu
def test_checks_say_so_where_they_could_change_a_bit():
    with ng.Graph() as g:
        product_and_sum[1, 64](g.zeros((3, 64)), *np.ones((3, 64)))
    with pytest.warns(RuntimeWarning, match="checks=True may change the last bits"):
        g.instantiate("cuda", specialize=False, checks=True)
