"""What is known about a kernel comes from its values, and what is on no list is unknown."""

import numpy as np
import pytest
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

import numgraph as ng
from numgraph._kernel.facts import Scope
from numgraph._kernel.kernel import code_of
from numgraph._kernel.types import Part

I32 = ir.IntType(32)


def code(kernel, signature="void(int32[::1])"):
    return code_of(ng.compile(kernel, signature, arch="sm_90a"))


def test_a_variables_name_means_nothing(device):
    @cuda.jit
    def shfl(u, activemask):
        laneid = cuda.grid(1)
        u[laneid] += activemask

    with ng.Graph() as g:
        shfl[1, 32](g.zeros(32, name="u"), g.param("k", 1.0))
    result = ng.sweep(g, {"k": [1.0, 2.0]}, ["u"], device=device, strategy="resident")
    np.testing.assert_array_equal(result.u, np.repeat([[1], [2]], 32, axis=1))


@pytest.mark.parametrize(
    ("name", "returns", "args"),
    [
        ("llvm.nvvm.bar.sync", ir.VoidType(), [1]),
        ("llvm.nvvm.redux.sync.add", I32, [1, -1]),
        ("llvm.nvvm.read.ptx.sreg.warpid", I32, []),
        ("llvm.nvvm.read.ptx.sreg.clusterid.z", I32, []),
    ],
)
def test_an_intrinsic_that_is_not_listed_is_unknown(name, returns, args):
    @intrinsic
    def call(context):
        def write(context, builder, signature, _):
            function = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(returns, [I32] * len(args)), name
            )
            result = builder.call(function, list(map(I32, args)))
            return result if returns is I32 else I32(0)

        return types.int32(), write

    @cuda.jit
    def kernel(u, k):
        u[cuda.grid(1)] = call() + k

    with ng.Graph() as g:
        kernel[4, 64](g.zeros(256, np.int32, name="u"), g.param("k", 1))
    with pytest.raises(ng.GraphError, match="does not know" if "cluster" not in name else "block index"):
        ng.sweep(g, {"k": [1, 2]}, ["u"], device="cpu", strategy="resident")


def alone(u):
    u[cuda.grid(1)] = 1


def shuffles(u):
    u[0] = cuda.shfl_sync(-1, u[1], 0)


def waits(u):
    cuda.syncthreads()


def fences(u):
    cuda.threadfence()


@pytest.mark.parametrize(
    ("kernel", "scope"),
    [(alone, Scope.NONE), (shuffles, Scope.WARP), (waits, Scope.BLOCK), (fences, Scope.GRID)],
)
def test_the_scope_of_synchronization(kernel, scope):
    assert code(kernel).facts.scope == scope


def test_writes_loops_and_operations():
    def kernel(first, pair, k):
        source, target = pair
        for n in range(k):
            target[cuda.threadIdx.y] += source[n] * first[n]

    found = code(kernel, "void(float32[:], UniTuple(float32[::1], 2), int64)")
    facts = found.facts
    assert facts.loops == 1
    assert [(found.slots[n].part, found.slots[n].argument) for n in facts.written] == [(Part.ADDRESS, 2)]
    assert (facts.operations["fmul float"], facts.operations["fadd float"]) == (1, 1)
