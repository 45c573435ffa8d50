"""A kernel is compiled again whenever anything that Numba would put into it has changed."""

import enum
import types

import numba.extending
import numpy as np
import pytest
from numba import cuda
from numba.cuda import config, launchconfig
from numba.cuda import types as nt
from numba.cuda.extending import intrinsic, overload, overload_method

import numgraph as ng
from numgraph._frontends.numba import compiler

settings = types.ModuleType("settings")
RATE = 1


def first_element(launch, device="cpu"):
    with ng.Graph() as g:
        launch(g.zeros(1000, name="u"))
    with g.instantiate(device) as sim:
        sim.run()
        return sim.read("u")[0]


def by_overload(): ...
def by_cpu_overload(): ...
def by_setting(): ...


overload(by_overload)(lambda: lambda: RATE)
numba.extending.overload(by_cpu_overload)(lambda: lambda: RATE)


@overload(by_setting)
def _():
    rate = settings.rate
    return lambda: rate


@overload_method(nt.Array, "rate_for_a_test")
def _(array):
    return lambda array: RATE


@intrinsic
def by_intrinsic(context):
    rate = RATE
    return nt.int64(), lambda context, builder, signature, args: context.get_constant(nt.int64, rate)


read = cuda.jit(device=True)(lambda module: module.rate)
rate = cuda.jit(device=True)(lambda: RATE)
call = cuda.jit(device=True)(lambda function: function())
through_a_callee = cuda.jit(device=True)(lambda: by_overload())
WAYS = {
    "an overload's global": lambda u: by_overload(),
    "an overload of Numba's for the CPU": lambda u: by_cpu_overload(),
    "a value that an overload takes while typing": lambda u: by_setting(),
    "an overloaded method": lambda u: u.rate_for_a_test(),
    "an overload behind a device function": lambda u: through_a_callee(),
    "an intrinsic": lambda u: by_intrinsic(),
    "a module that is passed along": lambda u: read(settings),
    "a device function that is passed along": lambda u: call(rate),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_changed_value_is_seen(way, monkeypatch):
    value = cuda.jit(device=True)(WAYS[way])

    @cuda.jit
    def kernel(u):
        u[0] = value(u)

    for number in (2, 3):
        monkeypatch.setitem(globals(), "RATE", number)
        monkeypatch.setattr(settings, "rate", number, raising=False)
        assert first_element(kernel[1, 1]) == number
    monkeypatch.setattr(compiler, "lower", None)
    assert first_element(kernel[1, 1]) == 3


def test_kernels_that_differ_only_behind_an_overload(device, tmp_path):
    def model(rate, factor=1):
        def decay(): ...

        overload(decay)(lambda: lambda: rate * factor)

        @cuda.jit
        def step(y):
            y[0] = decay()

        with ng.Graph() as g:
            step[1, 1](g.zeros(1, name="y"))
        return g

    call = {"points": {"rate": [2.0, 3.0, 5.0]}, "outputs": "y", "device": device}
    assert ng.sweep(model, **call).y.values.ravel().tolist() == [2, 3, 5]
    pytest.importorskip("zarr")
    ng.sweep(model, store=tmp_path / "store", **call)
    assert ng.sweep(model, store=tmp_path / "store", **call).attrs["compiles"] == 0
    with pytest.raises(ValueError, match=r"the kernels \('step'\)"):
        ng.sweep(lambda rate: model(rate, 2), store=tmp_path / "store", **call)


def test_an_overload_that_is_edited_and_run_again():
    scope = {"cuda": cuda, "overload": overload}
    source = "def f(): pass\noverload(f)(lambda: lambda: {})\n@cuda.jit\ndef step(y): y[0] = f()"
    for number in (2, 30):
        exec(source.format(number), scope)
        assert first_element(scope["step"][1, 1]) == number


def block_size(): ...


@overload(block_size)
def _():
    size = launchconfig.ensure_current_launch_config().blockdim[0]
    return lambda: size


def test_an_extension_sees_each_launch_that_it_is_compiled_for(device):
    @cuda.jit
    def kernel(u):
        u[0] = block_size()

    assert [first_element(kernel[1, n], device) for n in (64, 32, 64)] == [64, 32, 64]
    g = ng.Graph()
    node = g.launch(kernel, ng.LaunchConfig.cover(100), g.zeros(1))
    assert node.operands["config"] == ng.LaunchConfig(1, 256)


def test_forall_keeps_to_launch_bounds(device):
    @cuda.jit(launch_bounds=128)
    def kernel(u):
        u[0] = cuda.blockDim.x

    assert first_element(kernel.forall(1000), device) == 128


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 24])
def test_forall_takes_numbas_block(width):
    @cuda.jit
    def kernel(u):
        kept = cuda.local.array(width, np.float64)
        for n in range(width):
            kept[n] = u[n + 1]
        for _ in range(int(u[1])):
            for n in range(width):
                kept[n] = kept[n] * kept[(n + 1) % width] + 1
        for n in range(width):
            u[n + 100] = kept[n]
        u[0] = cuda.blockDim.x

    plain = cuda.to_device(np.zeros(1000))
    kernel.forall(1000)(plain)
    assert first_element(kernel.forall(1000), "cuda") == plain[0]


def test_with_numbas_runtime_a_kernel_that_allocates_nothing_runs_anywhere(device, monkeypatch):
    @cuda.jit
    def kernel(u):
        part = u[:2]
        part[0] = 7

    monkeypatch.setattr(config, "CUDA_ENABLE_NRT", True, raising=False)
    assert first_element(kernel[1, 1], device) == 7
    assert ng.compile(kernel, "void(float64[::1])", arch="sm_90").cubin


def test_with_numbas_runtime_a_kernel_allocates_on_a_gpu(device, monkeypatch):
    @cuda.jit
    def kernel(u):
        u[0] = np.full(5, 3.0).sum()

    monkeypatch.setattr(config, "CUDA_ENABLE_NRT", True, raising=False)
    if device == "cuda":
        assert first_element(kernel[1, 1], device) == 15
    else:
        assert b"malloc" in ng.compile(kernel, "void(float64[::1])", arch="sm_90").cubin
        with pytest.raises(ng.CompileError, match="to allocate arrays"):
            first_element(kernel[1, 1])


class Fluid(enum.Enum):
    WATER = (998.0, 1.0)
    AIR = (1.25, 0.018)


def test_an_enum_of_tuples_and_starred_arguments(device):
    @cuda.jit
    def kernel(u, fluid, *terms):
        u[0] = fluid.value[0] + terms[1]

    assert first_element(lambda u: kernel[1, 1](u, Fluid.AIR, (1.0, 2.0)), device) == 3.25
    with pytest.raises(TypeError, match=r"takes \*terms as one tuple"):
        first_element(lambda u: kernel[1, 1](u, Fluid.AIR, 1.0, 2.0))
    with pytest.raises(TypeError, match="by position only"):
        first_element(lambda u: kernel[1, 1](u, fluid=Fluid.AIR))
