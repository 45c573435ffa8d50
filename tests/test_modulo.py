"""A kernel's signed `%` and `//` floor as Python's do, whether or not the divisor is compiled in."""

import numpy as np
import pytest
from numba import cuda

import numgraph as ng
from kernels import gray_scott
from numgraph._kernel.entry import link_entry
from numgraph._plan.planner import plan
from numgraph._plan.steps import Call, Settings

EDGES = [
    sign * 2**bits + near for bits in (0, 3, 6, 30, 31, 32, 62) for near in (-1, 0, 1) for sign in (1, -1)
]
NUMBERS = np.array([*EDGES, 100, -100, 2**63 - 1, 1 - 2**63])


@cuda.jit
def by_each(numbers, divisors, out):
    i, j = cuda.blockIdx.x, cuda.threadIdx.x
    out[0, i, j], out[1, i, j] = numbers[i] // divisors[j], numbers[i] % divisors[j]


@cuda.jit
def by_shape(numbers, ring, out):
    i = cuda.grid(1)
    out[0, i], out[1, i] = divmod(numbers[i], ring.size)
    out[2, i], out[3, i] = (i - 3) // ring.size, (i - 3) % ring.size


def test_any_divisor(device):
    divisors = NUMBERS[NUMBERS != 0]
    with ng.Graph() as g:
        out = g.zeros((2, NUMBERS.size, divisors.size), np.int64)
        by_each[NUMBERS.size, divisors.size](g.array(NUMBERS), g.array(divisors), out)
    with g.instantiate(device) as sim:
        sim.run()
        np.testing.assert_array_equal(sim.read(out), np.divmod.outer(NUMBERS, divisors))


@pytest.mark.parametrize("size", [1, 7, 8, 100])
def test_a_shape_as_the_divisor(device, size):
    with ng.Graph() as g:
        out = g.zeros((4, NUMBERS.size), np.int64)
        by_shape[1, NUMBERS.size](g.array(NUMBERS), g.zeros(size), out)
    with g.instantiate(device) as sim:
        sim.run()
        expected = [*np.divmod(NUMBERS, size), *np.divmod(np.arange(NUMBERS.size) - 3, size)]
        np.testing.assert_array_equal(sim.read(out), expected)


@pytest.mark.parametrize("size", [100, 128])
def test_a_periodic_stencil_divides_nothing_in_64_bits(size):
    steps = plan(gray_scott.build(size, 1)._blueprint().body, Settings()).block.walk()
    ptx = link_entry(next(step for step in steps if isinstance(step, Call)).stub, "sm_90", "ptx").data
    assert b"st.global" in ptx
    assert not any(opcode in ptx for opcode in (b"mul.hi.s64", b"mul.hi.u64", b"rem.s64", b"shr.s64"))
