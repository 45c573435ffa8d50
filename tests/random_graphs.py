"""Random programs, and two ways to carry one out: as a graph, and statement by statement in NumPy.

A program works on four arrays of integers. Every view has one length and one of two strides, and
the kernel's shapes are not compiled in, so that hundreds of programs share a few compiles.
"""

import random
from types import SimpleNamespace

import numpy as np
from numba import cuda

import numgraph as ng

SIZE, LENGTH, MODULUS = 10, 4, 1009
ARRAYS = 4
CONFIG = ng.LaunchConfig(1, 1)


@cuda.jit
def mix(dst, src, x):
    """One thread works in order, so that the result is defined although the views overlap."""
    for i in range(dst.size):
        dst[i] = (3 * dst[i] + src[i] + x) % MODULUS


def first_contents():
    return [np.arange(SIZE, dtype=np.int64) * (n + 2) + n for n in range(ARRAYS)]


def _view(rng):
    step = rng.choice([1, 1, 2])
    start = rng.randrange(SIZE - (LENGTH - 1) * step)
    return rng.randrange(ARRAYS), slice(start, start + (LENGTH - 1) * step + 1, step)


def _value(rng, in_loop):
    kind = rng.choice(["number", "param", "element", *["index"] * in_loop])
    return kind, rng.randrange(ARRAYS), rng.randrange(SIZE)


def _simple(rng, kind, in_loop):
    return SimpleNamespace(
        kind=kind,
        dst=_view(rng),
        src=_view(rng),
        value=_value(rng, in_loop),
        pair=rng.sample(range(ARRAYS), 2),
    )


def _statement(rng, depth, in_loop):
    kinds = ["mix", "mix", "mix", "fill", "copy", "copy", "swap", "store"]
    kind = rng.choice(kinds + ["loop", "loop", "when", "switch"] * (depth < 2))
    if kind in kinds:
        return _simple(rng, kind, in_loop)

    def body(in_loop):
        return [_statement(rng, depth + 1, in_loop) for _ in range(rng.randint(1, 3))]

    if kind == "loop":
        cycle = rng.sample(range(ARRAYS), rng.choice([0, 2, 2, 3]))
        return SimpleNamespace(
            kind=kind,
            stop=rng.choice([0, 1, 2, 3, 5, "param", 70 if depth == 0 else 4]),
            cycle=cycle,
            until=rng.choice([None, None, ("element", rng.randrange(ARRAYS), rng.randrange(SIZE))]),
            body=body(True),
        )
    arms = rng.randint(1, 2 if kind == "when" else 3)
    return SimpleNamespace(kind=kind, value=_value(rng, in_loop), bodies=[body(in_loop) for _ in range(arms)])


def program(seed):
    rng = random.Random(seed)
    return [_statement(rng, 0, False) for _ in range(rng.randint(2, 7))]


def edited(statement, seed):
    """Return a statement of the same kind with other operands, none of which is read on the device."""
    rng = random.Random(seed)
    new = _simple(rng, statement.kind, False)
    new.value = rng.choice(["number", "param"]), *new.value[1:]
    return new


class Machine:
    """What the two ways share. `arrays` are the program's variables, which loops rotate."""

    def __init__(self, arrays, param):
        self.arrays, self.param = list(arrays), param

    def view(self, view):
        return self.arrays[view[0]][view[1]]

    def value(self, value, t):
        kind, array, index = value
        if kind == "element":
            return self.arrays[array][index]
        return {"number": index, "param": self.param, "index": t}[kind]

    def stop(self, statement):
        return self.param if statement.stop == "param" else statement.stop

    def rotate(self, cycle):
        held = [self.arrays[n] for n in cycle]
        for n, array in zip(cycle, held[1:] + held[:1]):
            self.arrays[n] = array

    def run(self, statements, t=None):
        return [getattr(self, statement.kind)(statement, t) for statement in statements]


class InNumpy(Machine):
    def mix(self, s, t):
        mix.py_func(self.view(s.dst), self.view(s.src), self.value(s.value, t))

    def fill(self, s, t):
        self.view(s.dst)[...] = self.value(s.value, t)

    def copy(self, s, t):
        self.view(s.dst)[...] = self.view(s.src).copy()

    def swap(self, s, t):
        a, b = (self.arrays[n] for n in s.pair)
        a[...], b[...] = b.copy(), a.copy()

    def store(self, s, t):
        self.view(s.dst)[0] = self.value(s.value, t)

    def loop(self, s, _):
        for t in range(self.stop(s)):
            self.run(s.body, t)
            self.rotate(s.cycle)
            if s.until and self.value(s.until, t) % 5 == 0:
                break

    def when(self, s, t):
        arm = self.value(s.value, t) % 2
        self.run(s.bodies[arm] if arm < len(s.bodies) else [], t)

    def switch(self, s, t):
        arm = self.value(s.value, t) % 3
        self.run(s.bodies[arm] if arm < len(s.bodies) else [], t)


class InGraph(Machine):
    def __init__(self):
        self.g = g = ng.Graph()
        arrays = [g.array(data, name=f"a{n}") for n, data in enumerate(first_contents())]
        super().__init__(arrays, g.param("p", 3))

    def operands(self, s, t=None):
        """Return the keywords of the call that makes a simple statement's node."""
        if s.kind == "mix":
            return {"args": (self.view(s.dst), self.view(s.src), self.value(s.value, t))}
        if s.kind == "copy":
            return {"dst": self.view(s.dst), "src": self.view(s.src)}
        if s.kind == "swap":
            return dict(zip("ab", (self.arrays[n] for n in s.pair)))
        dst = self.view(s.dst)
        return {"dst": dst if s.kind == "fill" else dst[:1], "value": self.value(s.value, t)}

    def mix(self, s, t):
        return self.g.launch(mix, CONFIG, *self.operands(s, t)["args"])

    def fill(self, s, t):
        return self.g.fill(**self.operands(s, t))

    store = fill

    def copy(self, s, t):
        return self.g.copy(**self.operands(s, t))

    def swap(self, s, t):
        return self.g.swap(**self.operands(s, t))

    def loop(self, s, _):
        until = (lambda: self.value(s.until, None) % 5 == 0) if s.until else None
        for t in (node := self.g.loop(self.stop(s), until=until)):
            self.run(s.body, t)
            self.rotate(s.cycle)
        return node

    def when(self, s, t):
        node = self.g.when(self.value(s.value, t) % 2 == 0)
        with node:
            self.run(s.bodies[0], t)
        if s.bodies[1:]:
            with self.g.otherwise():
                self.run(s.bodies[1], t)
        return node

    def switch(self, s, t):
        node = self.g.switch(self.value(s.value, t) % 3)
        with node:
            for case in range(len(s.bodies)):
                with node.case(case):
                    self.run(s.bodies[case], t)
        return node
