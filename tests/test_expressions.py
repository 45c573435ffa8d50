"""Expressions have the value and the type that NumPy gives the same statement."""

import itertools
import math
import random

import numpy as np
import pytest
from numba import cuda
from numerics import assert_same_bits, run

import numgraph as ng

DTYPES = ["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!=", "&", "|", "^", "<<", ">>"]
UNARY = ["-{}", "~{}", "abs({})", "np.sign({})", "np.square({})", "np.floor({})", "np.logical_not({})"]
UNARY += ["np.isfinite({})", "np.sqrt({})", "np.rint({})"]
BINARY = [f"{{}} {operator} {{}}" for operator in OPERATORS]
BINARY += [f"np.{name}({{}}, {{}})" for name in ("minimum", "maximum", "fmod", "logical_and", "logical_xor")]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        tiny, most = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
        return np.array([0, -0.0, 1, -1, 0.1, -2.5, 3.5, 7, tiny, most, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, 64, limits.max, *([-1, -3, limits.min] if limits.min else [])], dtype)


def in_numpy(source, names):
    with np.errstate(all="ignore"):
        return eval(source, {"np": np}, names)


def assert_same_values(actual, expected, source, rtol=0):
    assert actual.dtype == expected.dtype, source
    if rtol:
        np.testing.assert_allclose(actual, expected, rtol=rtol, err_msg=source)
        return
    np.testing.assert_array_equal(actual, expected, source)
    # NumPy's own choice between 0.0 and -0.0 as the lesser depends on the processor.
    if expected.dtype.kind == "f" and not any(name in source for name in ("imum", "fmin", "fmax", "clip")):
        known = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[known]), np.signbit(expected[known]), source)


def check_on_elements(device, sources, rtol=0, **arrays):
    """Evaluate each source on the device for each row of the arrays. `t` is the row."""
    size = len(next(iter(arrays.values())))
    rows = [{"t": t} | {name: array[t] for name, array in arrays.items()} for t in range(size)]
    expected = {source: np.array([in_numpy(source, row) for row in rows]) for source in sources}
    g = ng.Graph()
    inputs = {name: g.array(array) for name, array in arrays.items()}
    outputs = {source: g.zeros(size, values.dtype) for source, values in expected.items()}
    for t in g.loop(g.param("size", size)):
        names = {"t": t} | {name: array[t] for name, array in inputs.items()}
        for source, out in outputs.items():
            value = in_numpy(source, names)
            assert value.dtype == out.dtype, source
            out[t] = value
    sim = run(g, device)
    for source, out in outputs.items():
        assert_same_values(sim.read(out), expected[source], source, rtol)


def defined(sources, **names):
    """Keep the sources that NumPy can evaluate."""
    for source in sources:
        try:
            in_numpy(source, names)
        except (TypeError, OverflowError):
            continue
        yield source


@pytest.mark.parametrize(
    "types", ["? ?", "i1 i1", "u4 u4", "i8 i8", "i8 u8", "u1 i2", "f2 f2", "f4 f4", "f8 f8", "i4 f4"]
)
def test_each_operation_on_edge_values(device, types):
    pairs = itertools.product(*map(edge_values, types.split()))
    x, y = map(np.array, zip(*pairs))
    divisor = y if y.dtype.kind == "f" else np.where(y == 0, y.dtype.type(1), y)
    sources = [form.format("x") for form in UNARY]
    sources += [
        form.format("x", "d" if any(op in form for op in ("//", "%", "fmod")) else "y") for form in BINARY
    ]
    check_on_elements(device, list(defined(sources, x=x[0], y=y[0], d=divisor[0])), x=x, y=y, d=divisor)


def random_source(rng, leaves, depth):
    if depth == 0:
        return rng.choice(leaves)
    a, b = random_source(rng, leaves, depth - 1), random_source(rng, leaves, rng.randrange(depth))
    form = rng.choice([*UNARY, *BINARY, *BINARY[:6], "np.where({0} > 1, {0}, {1})"])
    return f"({form.format(*rng.sample([a, b], 2))})"


def random_sources(seed, count, rows):
    """Draw expressions that NumPy evaluates for every row, with no overflow or division by zero."""
    rng, found = random.Random(seed), []
    while len(found) < count:
        source = random_source(rng, [*rows[0], "3", "(-2)", "0.5", "True"], rng.randint(1, 3))
        try:
            with np.errstate(all="raise"):
                results = [eval(source, {"np": np}, row) for row in rows]
        except (TypeError, ValueError, ArithmeticError):
            continue
        # Python's ~True is -2, where an expression's is False.
        if "~" not in source and "_" in source.replace("logical_", "") and isinstance(results[0], np.generic):
            found.append(source)
    return found


def samples(seed, size):
    rng = np.random.default_rng(seed)
    signed = {code: rng.uniform(-9 if np.dtype(code).kind in "if" else 0, 9, size) for code in DTYPES}
    return {f"x_{np.dtype(code).name}": values.astype(code) for code, values in signed.items()}


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_of_elements_and_the_index(device, seed):
    arrays = samples(seed, 4)
    rows = [{"t": t} | {name: array[t] for name, array in arrays.items()} for t in range(4)]
    check_on_elements(device, random_sources(seed, 30, rows), **arrays)


@pytest.mark.parametrize("seed", range(3))
def test_random_expressions_of_parameters(device, seed):
    arrays = samples(seed, 2)
    rows = [{"n": 4 - 7 * t, "h": 0.1 + t} | {name: a[t] for name, a in arrays.items()} for t in range(2)]
    g = ng.Graph()
    params, outputs = {name: g.param(name, value) for name, value in rows[0].items()}, {}
    for source in random_sources(seed, 100, rows):
        value = in_numpy(source, params)
        outputs[source] = g.zeros(2, value.dtype)
        g.fill(outputs[source], value)
    sim = g.instantiate(device)
    for row in rows:
        sim.run(**row)
        for source, out in outputs.items():
            assert_same_values(sim.read(out), np.full(2, in_numpy(source, row)), source)


def test_the_type_of_every_pair_of_operands():
    values = [np.dtype(code).type(1) for code in [*DTYPES, "c8", "c16"]] + [1, 1.0, 1j]
    g = ng.Graph()
    params = [g.param(f"p{n}", value) for n, value in enumerate(values)]
    for (a, x), (b, y) in itertools.product(zip(values, params), repeat=2):
        for source in defined([form.format("a", "b") for form in [*BINARY, "{} ** {}"]], a=a, b=b):
            expected = np.asarray(in_numpy(source, {"a": a, "b": b})).dtype
            for names in ({"a": x, "b": y}, {"a": x, "b": b}, {"a": a, "b": y}):
                assert in_numpy(source, names).dtype == expected, (source, a, b, names)


def test_the_index_is_weak_and_counts_as_python_does(device):
    sources = ["t * x", "t * 0.1", "(t - 3) // 2", "(t - 3) % -2", "t / 4", "2 ** t", "(t + 1) ** -1", "-t"]
    sources += [
        "(t > 1) + (t > 2)",
        "(t > 1) & (t < 4)",
        "t * 0.1 + x",
        "np.float32(0.1) * t",
        "(t * 0.5) ** 2",
    ]
    sources += ["np.clip(t, 1, 3)", "np.sqrt(t) * x", "(t > 2) * x", "abs(t - 3) * x"]
    check_on_elements(device, sources, x=np.linspace(0, 1, 6, dtype=np.float32))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_functions_of_floats(device, dtype):
    names = (
        "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh exp exp2 expm1 log1p cbrt ceil trunc"
    )
    sources = [f"np.{name}(x)" for name in (*names.split(), "deg2rad", "degrees", "reciprocal", "signbit")]
    sources += [f"np.{name}(y)" for name in ("log", "log2", "log10", "arccosh")] + [
        "y ** x",
        "x ** 2",
        "x ** 3",
    ]
    sources += [
        f"np.{name}(y, x)" for name in ("arctan2", "hypot", "copysign", "fmin", "fmax", "float_power")
    ]
    x = np.array([-0.9, -0.2, 0.3, 0.7], dtype)
    check_on_elements(device, sources, 8 * np.finfo(dtype).eps, x=x, y=x + 2)


def test_complex_numbers(device):
    sources = ["z + w", "z - 2", "z * w", "z / w", "w / z", "-z", "abs(z)", "z.real", "np.imag(z)", "z == w"]
    sources += ["np.conj(z)", "np.exp(z)", "np.isfinite(z)", "1j * t", "z.astype('c16')", "z ** 2"]
    z = np.array([1 + 2j, -3 + 0.5j, 0.25 - 4j], np.complex64)
    check_on_elements(device, sources, 1e-6, z=z, w=z[::-1].copy())


def test_conversions(device):
    sources = [f"{name}.astype('{code}')" for name in "xn" for code in DTYPES]
    check_on_elements(
        device, sources, x=np.array([0, 0.9, 2.5, 100.7]), n=np.array([0, -1, 300, 2**40 + 2049])
    )


@cuda.jit
def add(out, a, b):
    out[0] = a + b


def test_an_expression_is_rounded_before_the_kernel_adds_to_it(device):
    factor = 1 + 2.0**-30
    with ng.Graph() as g:
        x, out = g.array([factor]), g.zeros(1)
        add[1, 1](out, x[0] * x[0], -(factor * factor))
    assert_same_bits(run(g, device).read(out), [0.0])


def test_an_element_is_read_where_it_is_indexed(device):
    with ng.Graph() as g:
        a, out = g.array([1.0, 2.0]), g.zeros(3)
        a[0], a[1] = a[1], a[0]
        before = a[0]
        for t in g.loop(100):
            add[1, 1](a, a[0], before)
        out[0], out[1], out[2] = before, a[0], a[-1]
    assert run(g, device).read(out).tolist() == [2, 202, 1]


def test_indices_may_be_elements_and_count_from_the_end(device):
    table, order = np.arange(12.0).reshape(3, 4), np.array([2, -3, -1], np.int8)
    with ng.Graph() as g:
        ours, picks, rows, single = g.array(table), g.array(order), g.zeros((3, 4)), g.zeros(3)
        for t in g.loop(3):
            rows[t] = ours[picks[t]]
            single[-1 - t] = ours[picks[t], t + 1]
    sim = run(g, device)
    np.testing.assert_array_equal(sim.read(rows), table[order])
    np.testing.assert_array_equal(sim.read(single)[::-1], table[order, [1, 2, 3]])


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("source", "good", "bad", "error"),
    [
        ("table[n]", 2, 4, IndexError),
        ("table[n]", -2, -5, IndexError),
        ("table[n.astype('u8')]", 2, -1, IndexError),
        ("6 // n", 2, 0, ZeroDivisionError),
        ("7 % n", 4, 0, ZeroDivisionError),
        ("np.int8(1) + n", 2, 300, OverflowError),
        ("n * n - 1", 2, 2**32, OverflowError),
    ],
)
def test_a_fault_skips_the_node_and_is_raised_at_the_wait(device, on_device, source, good, bad, error):
    with ng.Graph() as g:
        n, table, out = g.param("n", good), g.array([1, 2, 3, 4]), g.zeros(3)
        for t in g.loop(n, n + 1):
            value = eval(source, {"np": np, "table": table, "n": t if on_device else n})
            add[1, 1](out, value, 0)
            out[1] = value
            out[2] = 9
    sim = g.instantiate(device)
    with pytest.raises(error, match="skipped") as caught:
        sim.run(n=bad)
    assert isinstance(caught.value, ng.DeviceError)
    assert sim.read(out).tolist() == [0, 0, 9]
    sim.run(n=good)
    assert sim.read(out).tolist() == [3, 3, 9]


@pytest.mark.parametrize("use", [bool, int, float, complex, range, math.sin, np.asarray, lambda x: max(x, 1)])
def test_python_cannot_have_the_value(use):
    with pytest.raises(ng.GraphError, match=rf"(?s)g\.when.*g\.loop.*{__file__}"):
        use(ng.Graph().param("n", 1))


def test_operations_that_are_refused():
    g = ng.Graph()
    x, small = g.zeros(4), g.zeros(1, np.int8)
    with pytest.raises(TypeError, match="must be an integer"):
        x[x[0]]
    with pytest.raises(TypeError, match="not defined for float64"):
        x[0] & 1
    with pytest.raises(TypeError, match="use a kernel"):
        np.logaddexp(x[0], 1.0)
    with pytest.raises(TypeError, match="only with other scalars"):
        np.ones(3) * x[0]
    with pytest.raises(ValueError, match="300 does not fit in int8"):
        small[0] + 300
    with pytest.raises(IndexError):
        x[4]
