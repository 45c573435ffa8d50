"""Seeded stencil programs on tiles of random shapes, against `optimize=False`.

`python tests/random_stencils.py cuda 200` checks so many, side by side.
"""

import collections
import itertools
import math
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
from numba import cuda

import numgraph as ng
from numgraph._config import TileShape
from numgraph._optimize.tiles import cost, loops

#: How an index `i` is brought back to an axis of `n` cells. With no way, a guard keeps cells off the edge.
EDGES = {
    "periodic": "({i}) % {n}",
    "wrapped": "({i} - {n} if {i} >= {n} else {i})",
    "clamped": "min(max({i}, 0), {n} - 1)",
    "mirrored": "(-({i}) if {i} < 0 else 2 * {n} - 2 - ({i}) if {i} >= {n} else {i})",
    "fixed": "{i}",
}


def kernel_from(lines):
    exec("\n".join(lines), names := {"cuda": cuda, "math": math})
    return cuda.jit(names["step"])


class Program:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.seed, self.rank = seed, rng.choice([1, 2, 2, 2, 2, 3])
        sizes = {1: [9, 64, 150, 333], 2: [7, 12, 16, 24, 31, 45], 3: [6, 8, 13]}[self.rank]
        self.shape = tuple(rng.choice(sizes) for _ in range(self.rank))
        self.dtype, self.order = rng.choice([np.float32, np.float64]), rng.choice("CCF")
        self.edges = [rng.choice([*EDGES]) for _ in self.shape]
        self.radius = rng.choice([1, 1, 2]) if self.rank < 3 else 1
        self.scheme = rng.choice(["swap", "swap", "three", "staggered", "red-black", "copy"])
        if self.scheme == "red-black":
            self.edges = ["periodic" if n % 2 == 0 and rng.random() < 0.5 else "fixed" for n in self.shape]
        self.start, self.steps = rng.choice([0, 0, 3]), rng.choice([8, 9, 10, 13, 17, 24, 31])
        self.by_parameter, self.every = rng.random() < 0.3, rng.choice([None, None, None, 9, 10])
        self.until = self.every and rng.random() < 0.4
        self.kernels = [self.stencil() for _ in range(2)]
        self.wall = (
            rng.choice([None, None, "kernel", "copy", "fill"]),
            rng.randrange(self.rank),
            rng.randrange(3),
        )
        self.source = rng.random() < 0.3
        self.wall_kernel = self.walls()

    def stencil(self):
        """Make a kernel `step(out, u, c, t, k, colour)` and its launch."""
        rng, names = self.rng, "ijl"[: self.rank]
        threads = rng.sample(range(self.rank), self.rank)
        flat = self.rank == 2 and self.order == "C" and rng.random() < 0.2
        lines = ["def step(out, u, c, t, k, colour):"]
        if flat:
            lines += ["    i, j = divmod(cuda.grid(1), u.shape[1])"]
        else:
            lines += [f"    {', '.join(names[axis] for axis in threads)} = cuda.grid({self.rank})"]
        guards = [
            f"{self.radius} <= {name} < u.shape[{a}] - {self.radius}"
            if edge == "fixed"
            else f"{name} < u.shape[{a}]"
            for a, (name, edge) in enumerate(zip(names, self.edges))
        ]
        guards += [f"({' + '.join(names)}) % 2 == colour"] * (self.scheme == "red-black")

        def at(offsets):
            moved = (f"{name} + {n}" for name, n in zip(names, offsets))
            return ", ".join(
                EDGES[edge].format(i=i, n=f"u.shape[{a}]")
                for a, (i, edge) in enumerate(zip(moved, self.edges))
            )

        around = list(itertools.product(range(-self.radius, self.radius + 1), repeat=self.rank))
        around = [each for each in around if any(each) and (self.scheme != "red-black" or sum(each) % 2)]
        here, chosen = ", ".join(names), rng.sample(around, min(len(around), rng.randint(1, 4)))
        terms = [f"{rng.uniform(0.05, 0.2):.3f} * u[{at(each)}]" for each in chosen]
        terms += [f"0.3 * out[{here}]"] * (self.scheme not in ("swap", "copy"))
        extras = [
            f"k * c[{here}]",
            f"0.1 * c[{at(rng.choice(around))}]",
            "0.01 * math.sin(t)",
            f"1e-3 * ({names[0]} + cuda.threadIdx.x + 2 * cuda.blockIdx.x)",
            f"(0.1 if u[{here}] > 0.5 else k)",
            f"(1.0 if {' and '.join(f'{name} == 4' for name in names)} else 0.0)",
        ]
        value = " + ".join(terms + rng.sample(extras, rng.randint(0, 2)))
        if rng.random() < 0.5:
            lines += [f"    if {' and '.join(guards)}:", f"        out[{here}] = {value}"]
        else:
            lines += [f"    if not ({' and '.join(guards)}):", "        return", f"    out[{here}] = {value}"]
        extent = [math.prod(self.shape)] if flat else [self.shape[axis] for axis in threads]
        block = tuple(rng.choice([3, 4, 8]) for _ in extent)
        return kernel_from(lines)[tuple(-(-n // size) for n, size in zip(extent, block)), block]

    def wall_cells(self):
        """Return the two walls of one axis, each with the layer that it copies."""
        _, axis, kind = self.wall
        return axis, [[(0, 1), (-1, -2)], [(0, -2), (-1, 1)], [(0, 2)]][kind]

    def walls(self):
        (axis, pairs), names = self.wall_cells(), ["i", "j"][: self.rank - 1]
        extent = [n for a, n in enumerate(self.shape) if a != axis] or [1]
        lines = ["def step(u):", f"    {', '.join(names) or 'i'} = cuda.grid({len(extent)})"]
        lines += [f"    if {' and '.join(f'{name} < {n}' for name, n in zip(names or 'i', extent))}:"]
        for pair in pairs:
            to, source = (", ".join([*names[:axis], str(n), *names[axis:]]) for n in pair)
            lines += [f"        u[{to}] = 0.5 * u[{source}]"]
        return kernel_from(lines)[tuple(-(-n // 4) for n in extent), (4,) * len(extent)]

    def one_pass(self, arrays, c, t, k):
        (a, b, d), (first, second) = arrays, self.kernels
        if self.scheme == "red-black":
            first(a, a, c, t, k, t % 2)
            second(a, a, c, t, k, 1)
        elif self.scheme == "staggered":
            first(b, a, c, t, k, 0)
            second(a, b, c, t, k, 0)
        else:
            first(b, a, c, t, k, 0)
            if self.scheme == "copy":
                a[...] = b
            else:
                a, b, d = (b, a, d) if self.scheme == "swap" else (b, d, a)
        axis, pairs = self.wall_cells()
        if self.wall[0] == "kernel":
            self.wall_kernel(a)
        for to, source in pairs if self.wall[0] in ("copy", "fill") else ():
            before = (slice(None),) * axis
            a[(*before, to, ...)] = a[(*before, source, ...)] if self.wall[0] == "copy" else 0.25
        if self.source:
            a[(2,) * self.rank] = 0.01 * t
        return a, b, d

    def graph(self):
        data = np.random.default_rng(self.seed).random((4, *self.shape)).astype(self.dtype)
        with ng.Graph() as g:
            *arrays, c = (
                g.array(np.array(each, order=self.order), name=name) for each, name in zip(data, "abdc")
            )
            k, stop = g.param("k", self.dtype(0.1)), g.param("stop", self.start + self.steps)
            sums, seen = g.zeros(8, self.dtype, "sums"), g.zeros(1, np.int64, "seen")
            g.zeros(1, np.int64)[0] = stop + k.astype(np.int64)
            until = {"until": lambda: seen[0] >= 2} if self.until else {}
            last = stop if self.by_parameter else self.start + self.steps
            for t in g.loop(self.start, last, count=g.zeros(1, np.int64, "count"), **until):
                arrays = self.one_pass(arrays, c, t, k)
                if self.every:
                    with g.when(t % self.every == 1):
                        g.reduce("max", arrays[0], sums[t // self.every, ...])
                        seen[0] += 1
        return g


@contextmanager
def any_tiles(seed):
    """Let chance choose the shapes. Lattices this small would otherwise never have more than one tile."""
    rng, before = random.Random(seed), loops._choose

    def choose(load, settings, limits):
        for _ in range(300):
            cells = tuple(rng.choice([1, 2, 3] if n > 1 else [1]) for n in load.size)
            cluster, last = rng.choice([1, 1, 1, 2, 4]), sum(n > 1 for n in load.size) - 1
            threads = tuple(
                -(-n // (count * (cluster if axis == last else 1)))
                if cluster > 1 or n == 1 or rng.random() < 0.25
                else rng.choice([3, 5, 8])
                for axis, (n, count) in enumerate(zip(load.size, cells))
            )
            shape = TileShape(cells, threads, rng.randint(1, 3), cluster, rng.random() < 0.3)
            if last == 2 and cluster == 1 and rng.random() < 0.6:
                flat = (*cells[:2], 1), (*threads[:2], 1)
                shape = TileShape(*flat, rng.randint(1, 2), 1, shape.single, rng.randint(3, 16))
            tiling = cost.tiling_with(load, shape, limits, 1)
            if tiling and math.prod(cells) <= 9 and (tiling.whole or not settings.on_chip):
                return tiling, 0
        return before(load, settings, limits)

    loops._choose = choose
    try:
        yield
    finally:
        loops._choose = before


def check(seed, device):
    """Compare runs and a sweep with `optimize=False`. Return how the first kernel runs, and its notes."""
    program, names = Program(seed), ["a", "b", "d", "sums", "count"]
    graph, stops = program.graph(), [program.start + n for n in (program.steps, 0, 1, 6, 15)]
    results = []
    for optimize in (False, True):
        with any_tiles(seed), graph.instantiate(device, optimize=optimize) as sim:
            _, how, notes = sim.explain().iloc[0]
            results.append([])
            for stop in stops:
                sim.reset()
                sim.run(stop=stop)
                results[-1].append([sim.read(name) for name in names])
    for stop, expected, found in zip(stops, *results):
        for name, a, b in zip(names, expected, found):
            assert np.isfinite(a).all()
            np.testing.assert_array_equal(b, a, f"seed {seed}, {name} until {stop}: {notes}")
    if seed % 3 == 0:
        with any_tiles(seed + 1):
            swept = ng.sweep(graph, {"stop": stops}, names, device=device, strategy="batch", progress=False)
        for n, name in enumerate(names):
            np.testing.assert_array_equal(
                swept[name], [each[n] for each in results[0]], f"seed {seed}, a batch"
            )
    return how, notes


def main(device, count, first=0):
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(check, range(first, first + count), itertools.repeat(device)))
    print(f"{count} programs agree:", dict(collections.Counter(how for how, _ in found)))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
