"""What the first release pickled still loads and runs."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import numgraph as ng


def loaded(name):
    return pickle.loads((Path(__file__).parent / "data" / "pickles" / f"{name}.pickle").read_bytes())


def test_pickles_of_the_first_release_still_serve(device):
    kernel, y, x = loaded("kernel"), np.ones(8), np.arange(4.0)
    assert kernel.name == "axpy"
    for kernel in (kernel, pickle.loads(pickle.dumps(kernel))):
        g = ng.Graph()
        g.launch(kernel, ng.LaunchConfig(1, 8), y, x, 0.5)
        g.instantiate(device).run()
    np.testing.assert_array_equal(y, 1 + np.tile(x, 2))
    assert isinstance(loaded("config"), ng.LaunchConfig)
    assert loaded("cover").extent is not None
    assert ng.link(loaded("linked"), arch=loaded("linked").arch).cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_pickled_kernel_keeps_its_linked_code():
    g, y = ng.Graph(), np.arange(8.0)
    g.launch(loaded("linked-kernel"), ng.LaunchConfig(1, 8), y)
    g.instantiate("cuda").run()
    np.testing.assert_array_equal(y, 2 * np.arange(8))
