"""The `math`, `cmath` and float16 functions of Numba's CUDA target, against Python and NumPy."""

import cmath
import math

import numpy as np
import pytest
from numerics import rows_of

UNARY = """acos asin asinh atan atanh ceil cos cosh degrees erf erfc exp exp2 expm1 fabs floor gamma lgamma
log1p radians sin sinh tan tanh trunc"""
BINARY = "atan2 copysign fmod hypot remainder"
COMPLEX = "acos acosh asin asinh atan atanh cos cosh exp log log10 phase sin sinh sqrt tan tanh"


def in_python(source, **arrays):
    rows = zip(*(array.tolist() for array in arrays.values()))
    return [eval(source, {"math": math, "cmath": cmath, "np": np}, dict(zip(arrays, row))) for row in rows]


def check_against_python(device, sources, dtype, rtol, options=None, **arrays):
    for source, row in rows_of(device, sources, dtype, options, **arrays).items():
        np.testing.assert_allclose(row, in_python(source, **arrays), rtol=rtol, err_msg=source)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math(device, dtype):
    sources = [f"math.{name}(x)" for name in UNARY.split()] + [
        f"math.{name}(x, y)" for name in BINARY.split()
    ]
    sources += [f"math.{name}(y)" for name in ("acosh", "log", "log2", "log10", "sqrt")]
    sources += [f"math.{name}(y)[{n}]" for name in ("frexp", "modf") for n in (0, 1)]
    sources += ["math.pow(y, x)", "math.pow(x, np.int32(-3))", "math.ldexp(x, 5)", "x ** 3", "y ** x"]
    sources += ["x // y", "x % y", "round(y)", "round(y, 1)", "abs(x)", "min(x, y)", "max(x, y)", "int(-y)"]
    x, y = np.array([-0.875, -0.3, 0.1, 0.625], dtype), np.array([1.5, 2.5, 3.3, 100.125], dtype)
    check_against_python(device, sources, dtype, 32 * np.finfo(dtype).eps, x=x, y=y)


def test_math_of_integers(device):
    sources = ["math.sqrt(y)", "math.sin(x)", "math.atan2(x, y)", "math.hypot(x, y)", "math.isnan(x)"]
    sources += ["x // y", "x % y", "y // x", "y % x", "x / y", "x ** 3", "abs(x)", "x >> 1", "min(x, y)"]
    check_against_python(device, sources, float, 1e-14, x=np.array([-7, -1, 5]), y=np.array([2, 3, 40]))


def test_fast_math(device):
    sources = [
        f"math.{name}(x)" for name in ("sin", "cos", "tan", "tanh", "exp", "log", "log2", "log10", "sqrt")
    ]
    x = np.array([0.25, 0.75, 1.25], np.float32)
    check_against_python(
        device, [*sources, "x / y", "x ** y"], x.dtype, 2e-3, {"fastmath": True}, x=x, y=x + 1
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_and_exact_functions(device, dtype):
    x, y = np.array([np.nan, np.inf, -np.inf, -0.0, 8, -27], dtype), np.array([1, 1, 2, 3, np.nan, 0], dtype)
    with np.errstate(all="ignore"):
        expected = {
            **{f"math.{name}(x)": getattr(np, name)(x) for name in ("isnan", "isinf", "isfinite", "sqrt")},
            "math.nextafter(x, y)": np.nextafter(x, y),
            "max(x, y)": np.fmax(x, y),
            "x / y": x / y,
            "round(cuda.cbrt(xs[5]))": -3,
            "cuda.fma(e, e, -(e * e))": np.finfo(dtype).eps ** 2,
        }
    e = np.full(6, 1 + np.finfo(dtype).eps, dtype)
    for source, row in rows_of(device, expected, dtype, x=x, y=y, e=e).items():
        np.testing.assert_array_equal(row, np.asarray(expected[source], dtype), source)


def test_floats_that_an_integer_cannot_hold_are_clamped(device):
    rows = rows_of(device, ["np.int32(x)"], int, x=np.array([1e30, -1e30, -2.9]))
    assert rows["np.int32(x)"].tolist() == [2**31 - 1, -(2**31), -2]


def test_an_integer_division_by_zero_does_not_end_the_process(device):
    x, y = np.array([7, 7, -(2**63)]), np.array([2, 0, -1])
    rows = rows_of(device, ["x // y", "x % y", "np.uint64(x) // np.uint64(y)"], int, x=x, y=y)
    assert [row[0] for row in rows.values()] == [3, 1, 3]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_cmath(device, dtype):
    sources = [f"cmath.{name}(z)" for name in (*COMPLEX.split(), "isnan", "isinf", "isfinite")]
    sources += ["cmath.polar(z)[0]", "cmath.polar(z)[1]", "cmath.rect(z.real, z.imag)", "cmath.log(z, w)"]
    sources += ["z * w", "z / w", "z ** w", "z ** 2", "abs(z)", "z.conjugate()", "z == w"]
    z = np.array([0.5 + 0.25j, -1.5 + 2j, 0.75 - 1.25j], dtype)
    check_against_python(device, sources, dtype, 200 * np.finfo(dtype).eps, z=z, w=z[::-1] + 1)


def test_float16_arithmetic_rounds_as_numpy_does(device):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, 256)) * 4.0 ** rng.integers(-9, 6, (2, 256))).astype(np.float16)
    with np.errstate(all="ignore"):
        expected = {
            source: eval(source, {"x": x, "y": y})
            for source in ("x + y", "x - y", "x * y", "-x", "abs(x)", "x < y", "x >= y", "x == y", "x != y")
        }
        expected |= {
            "cuda.fp16.hadd(x, y)": x + y,
            "cuda.fp16.hsub(x, y)": x - y,
            "cuda.fp16.hmul(x, y)": x * y,
            "cuda.fp16.hfma(x, y, x)": x.astype(float) * y + x,
            "cuda.fp16.hneg(x)": -x,
            "cuda.fp16.habs(x)": abs(x),
            "cuda.fp16.hmax(x, y)": np.maximum(x, y),
            "cuda.fp16.hmin(x, y)": np.minimum(x, y),
            "cuda.fp16.hle(x, y)": x <= y,
            "cuda.fp16.hrint(x)": np.rint(x),
            **{f"math.{name}(x)": getattr(np, name)(x) for name in ("floor", "ceil", "trunc", "fabs")},
            "np.float64(x) * 3.3": x.astype(float) * 3.3,
            "np.float32(x) * np.float32(y)": x.astype("f4") * y,
            "i * 301": np.arange(256) * 301,
        }
        for source, row in rows_of(device, expected, np.float16, x=x, y=y).items():
            np.testing.assert_array_equal(row, expected[source].astype(np.float16), source)


def test_float16_functions(device):
    x = np.array([0.125, 0.7, 1.3, 2.5], np.float16)
    wide = x.astype(float)
    names = ("sin", "cos", "tanh", "exp", "exp2", "log", "log2", "log10", "sqrt")
    expected = {f"math.{name}(x)": getattr(np, name)(wide) for name in names}
    expected |= {
        "cuda.fp16.hrcp(x)": 1 / wide,
        "cuda.fp16.hrsqrt(x)": wide**-0.5,
        "x / xs[1]": wide / wide[1],
    }
    expected |= {"cuda.fp16.hexp10(x)": 10**wide, "x * 2.0": 2 * wide, "x + i": wide + np.arange(4)}
    for source, row in rows_of(device, expected, float, x=x).items():
        np.testing.assert_allclose(row, expected[source], rtol=2e-3, err_msg=source)
