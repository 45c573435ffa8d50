"""A few kernels that many tests share, all on four float64s, so that each is compiled once."""

import threading

import numpy as np
from numba import cuda

import numgraph as ng

WARP = ng.LaunchConfig(1, 32)
FIRST = np.array([1.0, 2.0, 3.0, 4.0])
#: The signature of `add`.
SIGNATURE = "void(float64[::1], float64)"


@cuda.jit
def add(a, x):
    i = cuda.grid(1)
    if i < a.size:
        a[i] += x


@cuda.jit
def scale(a, x):
    i = cuda.grid(1)
    if i < a.size:
        a[i] *= x


@cuda.jit
def twice(out, a):
    i = cuda.grid(1)
    if i < a.size:
        out[i] = 2 * a[i]


def adding(x=1.0):
    """Return a graph that adds the parameter "x" to the array "a", and that array and node."""
    g = ng.Graph()
    a = g.array(FIRST, name="a")
    return g, a, g.launch(add, WARP, a, g.param("x", x))


def result(g, device, name="a", **params):
    with g.instantiate(device) as sim:
        sim.run(**params)
        return sim.read(name).tolist()


def new_event(device):
    return threading.Event() if device == "cpu" else cuda.event()


def first_element(launch, device="cpu"):
    with ng.Graph() as g:
        launch(g.zeros(1000, name="u"))
    with g.instantiate(device) as sim:
        sim.run()
        return sim.read("u")[0]
