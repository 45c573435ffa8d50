"""Arrays that describe themselves in unusual ways."""

import numpy as np
import pytest
from numba import cuda
from small_kernels import FIRST, WARP, add

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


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
