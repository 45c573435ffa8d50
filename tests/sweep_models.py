"""What the tests of sweeps share: small models with the NumPy that they must equal, and ways to watch one."""

import _thread
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from numba import cuda
from small_kernels import add

import numgraph as ng

SIZE = 16
FIRST = np.arange(SIZE, dtype=np.float64)


@cuda.jit
def shift(u, out, gain, offset):
    i = cuda.grid(1)
    if i < u.size:
        out[i] = u[(i + 1) % u.size] * gain + offset


def shifting(steps=5, first=FIRST):
    """With gains that are powers of two, fused and unfused arithmetic agree."""
    with ng.Graph() as g:
        gain, offset, count = g.param("gain", 0.5), g.param("offset", 1.0), g.param("steps", steps)
        u, out = g.array(first, name="u"), g.zeros(SIZE, np.float64, name="previous")
        for t in g.loop(count):
            shift[1, SIZE](u, out, gain, offset)
            u, out = out, u
    return g


def shifted(gain=0.5, offset=1.0, steps=5, first=FIRST):
    u = first
    for t in range(steps):
        u = np.roll(u, -1) * gain + offset
    return u


FOR_EVER = 1e15


def counting(most=10**16):
    with ng.Graph() as g:
        a, goal = g.zeros(4, name="a"), g.param("goal", 1.0)
        made, met = g.zeros((), int, name="made"), g.zeros((), bool, name="met")
        for _ in ng.loop(most, until=lambda: a[0] >= goal, count=made, met=met):
            add[1, 4](a, 1.0)
        add[1, 4](a, 0.5)
    return g


@contextmanager
def ctrl_c_when(condition):
    """Expect the interrupt."""
    done = threading.Event()

    def watch():
        while not condition() and not done.wait(0.02):
            pass
        if not done.wait(0.3):
            _thread.interrupt_main()

    (thread := threading.Thread(target=watch)).start()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            yield caught
    finally:
        done.set()
        thread.join()


def files(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}
