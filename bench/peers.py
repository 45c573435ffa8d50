"""The other ways to run Gray-Scott and FDTD. Each returns a function that runs it once and waits."""

import numpy as np
import pytest
from numba import cuda

from kernels import fdtd, gray_scott

HAND_WRITTEN = r"""
__device__ float laplacian(const float* a, unsigned i, unsigned j) {
    float around = a[(i + N - 1) % N * N + j] + a[(i + 1) % N * N + j];
    around += a[i * N + (j + N - 1) % N] + a[i * N + (j + 1) % N];
    return around - 4.0f * a[i * N + j];
}

extern "C" __global__ void react(const float* __restrict__ u, const float* __restrict__ v,
                                 float* __restrict__ u_next, float* __restrict__ v_next,
                                 const float* __restrict__ feeds, const float* __restrict__ kills) {
    unsigned j = blockIdx.x * 32 + threadIdx.x, i = blockIdx.y * 8 + threadIdx.y;
    size_t point = (size_t)blockIdx.z * N * N;
    float feed = feeds[blockIdx.z], kill = kills[blockIdx.z];
    u += point, v += point;
    float a = u[i * N + j], b = v[i * N + j], reaction = a * b * b;
    u_next[point + i * N + j] = a + (0.16f * laplacian(u, i, j) - reaction + feed * (1.0f - a));
    v_next[point + i * N + j] = b + (0.08f * laplacian(v, i, j) + reaction - (feed + kill) * b);
}
"""


def captured(launches):
    """Capture what `launches(stream)` puts on a stream. Return its result, and a function to replay it."""
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream()
    stream.begin_capture()
    result = launches(cuda.external_stream(stream.ptr))
    graph = stream.end_capture()

    def replay():
        graph.launch(stream)
        stream.synchronize()

    return result, replay


class OnePoint:
    """The plain Numba loop and its replay. With `to_host`, a run restores u and v, and fetches v."""

    def __init__(self, size, steps, feed, kill, to_host):
        self.first, self.to_host = gray_scott.first_state(size), to_host
        self.state = [cuda.to_device(array) for array in self.first * 2]
        self.arguments = steps, feed, kill
        gray_scott.numba_loop(self.state, 1, feed, kill)
        self.restore()
        self.last, self._replay = captured(
            lambda stream: gray_scott.numba_loop(self.state, *self.arguments, stream)
        )

    def restore(self):
        for array, contents in zip(self.state, self.first):
            array.copy_to_device(contents)

    def _run(self, simulate):
        if self.to_host:
            self.restore()
        simulate()
        cuda.synchronize()
        return self.last[1].copy_to_host() if self.to_host else None

    def loop(self):
        return self._run(lambda: gray_scott.numba_loop(self.state, *self.arguments))

    def replay(self):
        return self._run(self._replay)


def hand_written(size, steps, feeds, kills, to_host=True):
    """CUDA C++ with a constant size, all points in each launch, and the launches replayed as a graph."""
    cupy = pytest.importorskip("cupy")
    react = cupy.RawKernel(f"#define N {size}u\n{HAND_WRITTEN}", "react")
    react.compile()
    first = [cupy.asarray(array) for array in gray_scott.first_state(size)]
    state = [cupy.empty((len(feeds), size, size), np.float32) for _ in range(4)]
    rates = [cupy.asarray(values, np.float32) for values in (feeds, kills)]
    stream = cupy.cuda.Stream()
    with stream:
        state[0][:], state[1][:] = first
        stream.begin_capture()
        for step in range(steps):
            arrays = state[2:] + state[:2] if step % 2 else state
            react((size // 32, size // 8, len(feeds)), (32, 8), (*arrays, *rates))
        graph = stream.end_capture()

    def run():
        with stream:
            if to_host:
                state[0][:], state[1][:] = first
            graph.launch(stream)
            stream.synchronize()
            return state[3 if steps % 2 else 1].get() if to_host else state[3 if steps % 2 else 1]

    return run


def copying(nbytes, steps):
    """The floor for a step that reads `nbytes` and writes as many: plain copies, back and forth."""
    cupy = pytest.importorskip("cupy")
    buffers = [cupy.random.random(nbytes // 4, np.float32) for _ in range(2)]

    def run():
        for step in range(steps):
            buffers[step % 2].data.copy_from_device_async(buffers[1 - step % 2].data, nbytes)
        cupy.cuda.Device().synchronize()

    return run


def jax_sweep(size, steps, feeds, kills, to_host=True):
    jax = pytest.importorskip("jax")
    jnp = jax.numpy

    def laplacian(a):
        return (jnp.roll(a, 1, 0) + jnp.roll(a, -1, 0)) + (jnp.roll(a, 1, 1) + jnp.roll(a, -1, 1)) - 4 * a

    def simulate(first, feed, kill):
        def step(_, state):
            u, v = state
            reaction = u * v * v
            du = 0.16 * laplacian(u) - reaction + feed * (1 - u)
            return u + du, v + (0.08 * laplacian(v) + reaction - (feed + kill) * v)

        return jax.lax.fori_loop(0, steps, step, first, unroll=10)[1]

    batched = jax.jit(jax.vmap(simulate, in_axes=(None, 0, 0)))
    first = tuple(map(jnp.asarray, gray_scott.first_state(size)))
    fetch = np.asarray if to_host else jax.block_until_ready
    return lambda: fetch(batched(first, np.float32(feeds), np.float32(kills)))


def jax_fdtd(size, steps):
    jax = pytest.importorskip("jax")

    def simulate(ez, hx, hy, response):
        def step(_, state):
            ez, hx, hy = state
            hx, hy = hx - fdtd.DT * (ez[:, 1:] - ez[:, :-1]), hy + fdtd.DT * (ez[1:] - ez[:-1])
            curl = (hy[1:, 1:-1] - hy[:-1, 1:-1]) - (hx[1:-1, 1:] - hx[1:-1, :-1])
            return ez + response * jax.numpy.pad(curl, 1), hx, hy

        return jax.lax.fori_loop(0, steps, step, (ez, hx, hy), unroll=10)[0]

    compiled, first = jax.jit(simulate), [*map(jax.numpy.asarray, fdtd.first_state(size))]
    return lambda: jax.block_until_ready(compiled(*first))
