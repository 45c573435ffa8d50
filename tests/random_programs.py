"""Seeded programs that tempt each pass, and a reference that runs their threads one by one in Python.

`python tests/random_programs.py cuda 200` checks so many, side by side.
"""

import collections
import itertools
import multiprocessing
import random
import sys
import types
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from numba import cuda

import numgraph as ng

N, COLUMNS, MODULUS = 24, 3, 1009


def own(dst, src, table, k):
    i = cuda.grid(1)
    if i < dst.shape[0] and i < src.shape[0]:
        for q in range(COLUMNS):
            dst[i, q] = (dst[i, q] + 3 * src[i, table[q]] + k) % MODULUS


def row_view(dst, src, table, k):
    i = cuda.grid(1)
    if i >= min(len(dst), len(src)):
        return
    row = dst[i]
    row[k % COLUMNS] = (row[-1] + src[i, 0] * table[1] + 1) % MODULUS


def neighbour(dst, src, table, k):
    i = cuda.grid(1)
    if i < dst.shape[0]:
        dst[i, 0] = (src[(i + table[0]) % len(src), 1] + dst[i, 2] + k) % MODULUS


def clamped(dst, src, table, k):
    i = cuda.grid(1)
    if i < dst.shape[0]:
        dst[i, 1] = (src[min(i, len(src) - 3), 2] + (src[i - 1, 0] if i < 9 else k) + dst[i, 1]) % MODULUS


def one_reaches_far(dst, src, table, k):
    i = cuda.grid(1)
    if i < min(len(dst), len(src)):
        dst[i, 2] = (src[len(src) - 1 if i == 5 else i, 0] + 7 * dst[i, 2] + k) % MODULUS


def from_data(dst, src, table, k):
    i = cuda.grid(1)
    if i < min(len(dst), len(src)):
        dst[i, src[i, 0] % COLUMNS] = (src[src[i, 1] % len(src) if table[2] else i, 2] + k) % MODULUS


def flat(dst, src, table, k):
    n = cuda.grid(1)
    i, q = n // COLUMNS, n % COLUMNS
    if i < min(len(dst), len(src)):
        dst[i, q] = (2 * dst[i, q] + src[i, q] + cuda.threadIdx.x) % MODULUS


def striding(dst, src, table, k):
    for i in range(cuda.grid(1), min(len(dst), len(src)), cuda.gridsize(1)):
        dst[i, 1] = (dst[i, 0] + src[i, 1] + cuda.blockIdx.x + k) % MODULUS


def backwards(dst, src, table, k):
    i = cuda.grid(1)
    if i < min(len(dst), len(src)):
        dst[-1 - i, 0] = (dst[-1 - i, 1] + src[-1 - i, 0] + table[i % 3]) % MODULUS


def counts(dst, src, table, k):
    i = cuda.grid(1)
    if i < len(src):
        cuda.atomic.add(dst, (src[i, 0] % 4, 1), 1)


def turns_the_table(dst, src, table, k):
    if cuda.grid(1) == 0:
        table[0], table[1] = table[1], (table[0] + src[0, 0]) % COLUMNS


def plane(dst, src, table, k):
    x, y = cuda.grid(2)
    if x < min(len(dst), len(src)) and y < COLUMNS:
        dst[x, y] = (dst[x, y] * 5 + src[x, y] + cuda.blockIdx.y + k) % MODULUS


LOCAL = [own, own, row_view, flat, striding, backwards, plane]
KERNELS = [*LOCAL, neighbour, clamped, one_reaches_far, from_data, counts, turns_the_table]
COMPILED = {kernel: cuda.jit(kernel) for kernel in KERNELS}
VIEWS = [np.s_[:]] * 12 + [np.s_[1:], np.s_[:-1], np.s_[::-1], np.s_[N // 2 :]]


def in_python(kernel, grid, block, args, order):
    """Run each thread in turn. `order` rearranges them."""

    def add(array, index, value):
        array[index] += value

    fake = types.SimpleNamespace(atomic=types.SimpleNamespace(add=add), gridsize=lambda n: grid[0] * block[0])
    function = types.FunctionType(kernel.__code__, {**kernel.__globals__, "cuda": fake})
    for x, y in order(list(itertools.product(range(grid[0] * block[0]), range(grid[1] * block[1])))):
        fake.grid = lambda n: x if n == 1 else (x, y)
        fake.threadIdx = types.SimpleNamespace(x=x % block[0])
        fake.blockIdx = types.SimpleNamespace(x=x // block[0], y=y // block[1])
        function(*args)


class Program:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.calm, self.swaps = rng.random() < 0.5, rng.random() < 0.3
        self.bounds = rng.choice([(0, 9, 1), (0, 12, 1), (3, 20, 1), (2, 17, 2), (8, -1, -1), (0, 0, 1)])
        self.by_parameter = rng.random() < 0.4
        self.period = rng.choice([None, None, (4, 0), (5, 4), (8, 3)])
        self.body = [self.statement() for _ in range(rng.randint(1, 4))]
        self.place = rng.randint(0, len(self.body))
        self.periodic = self.statement(calm=False)

    def statement(self, calm=True):
        rng, calm = self.rng, calm and self.calm
        while True:
            views = [(rng.randrange(3), np.s_[:] if calm else rng.choice(VIEWS)) for _ in range(2)]
            kernel = rng.choice([*(LOCAL[:3] * 2 + [rng.choice(LOCAL)] if calm else KERNELS), "fill", "copy"])
            if isinstance(kernel, str):
                return (
                    kernel,
                    rng.randrange(3),
                    rng.randrange(3),
                    rng.choice([np.s_[:], np.s_[:], np.s_[:, 1]]),
                )
            block = (rng.choice([5, 8, 32]), rng.choice([1, 2]) if kernel is plane else 1)
            threads = rng.choice([N, N, N, N - 7, N + 9]) * (COLUMNS if kernel is flat else 1)
            grid = (
                1 if kernel is striding else -(-threads // block[0]),
                -(-COLUMNS // block[1]) if kernel is plane else 1,
            )
            statement = kernel, grid, block, views, rng.choice([2, 5, "t"])
            if self.has_no_race(statement):
                return statement

    @staticmethod
    def first_state(seed=0):
        data = np.random.default_rng(seed).integers(0, MODULUS, (3, N, COLUMNS))
        return [array.copy() for array in data], np.array([1, 2, 0] if seed % 2 == 0 else [2, 0, 1])

    def has_no_race(self, statement):
        kernel, _, _, ((dst, dst_view), (src, src_view)), _ = statement
        if dst == src and (kernel not in LOCAL or dst_view != src_view):
            return False
        results = set()
        for order in (list, reversed):
            arrays, table = self.first_state()
            self.run(statement, arrays, table, 3, lambda *launch: in_python(*launch, order))
            results.add(np.stack(arrays).tobytes())
        return len(results) == 1

    @staticmethod
    def run(statement, arrays, table, t, launch):
        if statement[0] == "fill":
            arrays[statement[1]][statement[3]] = t + 20 if statement[2] else 7
        elif statement[0] == "copy":
            arrays[statement[1]][statement[3]] = arrays[statement[2]][statement[3]]
        else:
            kernel, grid, block, views, k = statement
            launch(
                kernel, grid, block, (*(arrays[n][view] for n, view in views), table, t if k == "t" else k)
            )

    def passes(self, arrays, table, passes, launch, when):
        a, b, c = arrays
        for t in passes:
            for n, statement in enumerate([*self.body, None]):
                if n == self.place and self.period:
                    when(
                        (t + 1) % self.period[0] == self.period[1],
                        lambda: self.run(self.periodic, (a, b, c), table, t, launch),
                    )
                if statement:
                    self.run(statement, (a, b, c), table, t, launch)
            if self.swaps:
                a, b = b, a
        return a, b, c

    def expected(self, arrays, table):
        def launch(*details):
            in_python(*details, list)

        return self.passes(arrays, table, range(*self.bounds), launch, lambda holds, then: holds and then())

    def graph(self):
        def when(condition, then):
            with g.when(condition):
                then()

        def launch(kernel, grid, block, args):
            COMPILED[kernel][grid, block](*args)

        (arrays, table), (start, stop, step) = self.first_state(), self.bounds
        with ng.Graph() as g:
            arrays = [g.array(array, name=name) for array, name in zip(arrays, "abc")]
            parameter = g.param("stop", stop)
            passes = g.loop(
                start, parameter if self.by_parameter else stop, step, count=g.zeros(1, np.int64, "count")
            )
            self.passes(arrays, g.array(table, name="table"), passes, launch, when)
            g.zeros(1, np.int64)[0] = parameter
        return g


def check(seed, device):
    """Compare runs and a sweep with the reference. Return the optimiser's notes."""
    program = Program(seed)
    graph, (arrays, table) = program.graph(), program.first_state()
    first = np.stack(program.expected(arrays, table))
    second = np.stack(program.expected(list(first.copy()), program.first_state(1)[1]))
    for optimize in (False, True):
        with graph.instantiate(device, optimize=optimize) as sim:
            notes = " ".join(sim.explain().notes)
            for expected in (first, second):
                sim.run()
                np.testing.assert_array_equal(
                    [sim.read(name) for name in "abc"], expected, f"seed {seed}: {notes}"
                )
                assert sim.read("count") == len(range(*program.bounds))
                sim.write("table", program.first_state(1)[1])
    points = {"stop": [program.bounds[1] - 3, program.bounds[1]]}
    result = ng.sweep(graph, points, list("abc"), device=device, strategy="batch", progress=False)
    np.testing.assert_array_equal([result[name][1] for name in "abc"], first, f"seed {seed}, as a batch")
    return notes


def check_eagerly(seed, device):
    """Arrays this small would never be worth transposing or turning, so every gain is made to count."""
    from numgraph._optimize import cost, rewrite

    before = cost.WORTH_IT, rewrite.LEAST_TURNED, cost.best_order

    def cheap_launches(tasks, layouts, rates):
        order, seconds = before[2](tasks, layouts, rates.__class__(processors=1, cache_bytes=0.01))
        return order, seconds

    cost.WORTH_IT, rewrite.LEAST_TURNED, cost.best_order = 0, 0, cheap_launches if seed % 2 else before[2]
    try:
        return check(seed, device)
    finally:
        cost.WORTH_IT, rewrite.LEAST_TURNED, cost.best_order = before


def main(device, count, first=0):
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        notes = list(pool.map(check_eagerly, range(first, first + count), itertools.repeat(device)))
    words = ("One kernel does", "inside the kernel", "transposed", "thread order", "'table'")
    print(
        f"{count} programs agree:",
        dict(collections.Counter(word for text in notes for word in words if word in text)),
    )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
