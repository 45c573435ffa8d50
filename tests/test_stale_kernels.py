"""A kernel is compiled again whenever anything that Numba would put into it has changed."""

import collections
import math
import types

import numba.extending
import numpy as np
import pytest
from numba import cuda
from numba.cuda import dispatcher, launchconfig
from numba.cuda import types as nt
from numba.cuda.core.imputils import lower_constant, lower_getattr
from numba.cuda.extending import (
    intrinsic,
    make_attribute_wrapper,
    models,
    overload,
    overload_method,
    register_model,
    typeof_impl,
)
from numba.cuda.typing.templates import AttributeTemplate, infer_getattr
from small_kernels import first_element

import numgraph as ng
from numgraph._frontends.numba import compiler

settings = types.ModuleType("settings")
RATE = 1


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


@intrinsic
def by_subroutine(context):
    def lower(context, builder, signature, args):
        return context.compile_internal(builder, lambda: RATE, signature, args)

    return nt.int64(), lower


@infer_getattr
class _Attributes(AttributeTemplate):
    key = nt.Array

    def resolve_lowered_for_a_test(self, array):
        return nt.int64


@lower_getattr(nt.Array, "lowered_for_a_test")
def _(context, builder, type_, array):
    return context.get_constant(nt.int64, RATE)


class Knob:
    rate = 1


class KnobType(nt.Type):
    """A `Knob` is compiled in as its rate."""


knob, computing = Knob(), types.ModuleType("computing")
computing.__getattr__ = lambda name: getattr(settings, name)
typeof_impl.register(Knob, lambda value, context: KnobType("knob"))
make_attribute_wrapper(KnobType, "rate", "rate")


@register_model(KnobType)
class _KnobModel(models.StructModel):
    def __init__(self, manager, type_):
        super().__init__(manager, type_, [("rate", nt.int64)])


@lower_constant(KnobType)
def _(context, builder, type_, value):
    return context.get_value_type(type_)([value.rate])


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
    "a function that an intrinsic compiles": lambda u: by_subroutine(),
    "a lowered attribute": lambda u: u.lowered_for_a_test,
    "an object of a type of the user's": lambda u: knob.rate,
    "a module that computes its attributes": lambda u: computing.rate,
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
        monkeypatch.setattr(knob, "rate", number)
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


def calling(function):
    @cuda.jit
    def kernel(u):
        u[0] = function(u[1] + 2.7)

    return kernel[1, 1]


def tell_apart(first, second, path):
    """Return the results of two launches, once the second has refused a checkpoint of the first."""
    results = []
    for launch in (first, second):
        with ng.Graph() as g:
            launch(g.zeros(2, name="u"))
        with g.instantiate("cpu") as sim:
            sim.run()
            results.append(sim.read("u")[0])
            if len(results) == 1:
                sim.save(path / "run.npz")
                sim.load(path / "run.npz")
            else:
                with pytest.raises(ValueError, match="differs in: the kernels"):
                    sim.load(path / "run.npz")
    return results


def test_device_functions_that_differ_only_in_their_declared_result(tmp_path, monkeypatch, plain_numba):
    # Numba asks the GPU for its architecture when it is given a signature.
    monkeypatch.setattr(
        dispatcher, "get_current_device", lambda: types.SimpleNamespace(compute_capability=(7, 5))
    )
    wide, narrow = (cuda.jit(f"{t}(float64)", device=True)(lambda x: x) for t in ("float64", "float32"))
    assert tell_apart(calling(wide), calling(narrow), tmp_path) == [2.7, float(np.float32(2.7))]


@pytest.mark.filterwarnings("ignore:.*Could not find source")
def test_device_functions_that_differ_only_in_debug(tmp_path):
    quiet, raising = (cuda.jit(device=True, debug=d, opt=False)(lambda x: x / 0.0) for d in (False, True))
    assert tell_apart(calling(quiet), calling(raising), tmp_path) == [np.inf, 0]


class Metres(float):
    def __repr__(self):
        return f"{self:.1f} m"


def test_numbers_that_print_alike(tmp_path):
    def taking(length):
        return calling(cuda.jit(device=True)(lambda x: math.copysign(length, length)))

    def sign_of(number):
        return calling(cuda.jit(device=True)(lambda x: math.copysign(1.0, number)))

    assert tell_apart(taking(Metres(1.01)), taking(Metres(1.02)), tmp_path) == [1.01, 1.02]
    assert [first_element(sign_of(number)) for number in (math.nan, -math.nan)] == [1, -1]


def test_long_tuples_that_differ_only_in_type(tmp_path):
    def dividing(dtype):
        table = tuple(np.arange(65, dtype=dtype))
        return calling(cuda.jit(device=True)(lambda x: table[1] / table[3]))

    assert tell_apart(dividing("f4"), dividing("f8"), tmp_path) == [float(np.float32(1 / 3)), 1 / 3]


def test_a_device_array_in_a_closure_that_offers_other_memory():
    class Field:
        @property
        def __cuda_array_interface__(self):
            return {"version": 3, "typestr": "<f8", "shape": (self.size,), "data": (self.address, False)}

    field = Field()
    last = cuda.jit(device=True)(lambda: field[field.size - 1])

    def kernel(u):
        u[0] = last() + field[0]

    for field.address, field.size in [(2**40, 1001), (2**41, 2001)]:
        ptx = ng.compile(kernel, "void(float64[::1])", arch="sm_90").ptx
        assert f"+{8 * (field.size - 1)}]" in ptx
        assert str(2**40) not in ptx


def test_named_tuples_that_differ_only_in_the_order_of_their_fields(tmp_path):
    @cuda.jit
    def kernel(u, rates):
        u[0] = rates.gain - rates.loss

    def launch(fields):
        return lambda u: kernel[1, 1](u, collections.namedtuple("Rates", fields)(1.0, 5.0))

    assert tell_apart(launch("gain loss"), launch("loss gain"), tmp_path) == [-4, 4]
