"""A store never passes off old or lost results as those of the present code."""

import os
import sqlite3
import sys
import types

import numpy as np
import pandas as pd
import pytest
from numba import cuda

import numgraph as ng
from numgraph._graph.identity import Identity, add_graph
from numgraph._sweep import damage
from numgraph._sweep.reuse import detach

pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("error", "ignore:Grid size", "ignore::ResourceWarning")

PRELUDE = (
    "import collections, dataclasses, enum, fractions, functools, os, pathlib, re\n"
    "import numba, numpy as np, pandas as pd\n"
)
#: Each defines `k()`, which returns K.
EDITS = {
    "a helper": "def k(): return K",
    "a default": "def k(x=K): return x",
    "a chain of helpers": "def a(): return K\n"
    + "".join(f"def {y}(): return {x}()\n" for x, y in zip("abcdef", "bcdefk")),
    "a dict of functions": "table = {'k': lambda: K}\ndef k(): return table['k']()",
    "a static method": "class M:\n @staticmethod\n def h(): return K\ndef k(): return M.h()",
    "a class method": "class M:\n @classmethod\n def h(cls): return K\ndef k(): return M.h()",
    "a constructor": "class M:\n def __init__(self): self.y = K\ndef k(): return M().y",
    "a base class": "class A:\n def __len__(self): return K\nclass B(A): pass\ndef k(): return len(B())",
    "a property": "class C:\n @property\n def y(self): return K\nc = C()\ndef k(): return c.y",
    "a slot": "@dataclasses.dataclass(slots=True)\nclass C: y: float\nc = C(K)\ndef k(): return c.y",
    "a field's default": "@dataclasses.dataclass(slots=True)\nclass C: y: float = K\ndef k(): return C().y",
    "a named tuple's default": "C = collections.namedtuple('C', 'y', defaults=[K])\ndef k(): return C().y",
    "vars": "class C: pass\nc = C()\nc.y = K\ndef k(): return sum(vars(c).values())",
    "a cache": "@functools.cache\ndef k(): return K",
    "a partial": "k = functools.partial(max, 0, K)",
    "a decorator": "def twice(f): return lambda: f()\n@twice\ndef k(): return K",
    "np.vectorize": "h = np.vectorize(lambda x: x * K)\ndef k(): return h(1)",
    "np.poly1d": "h = np.poly1d([K, 0])\ndef k(): return h(1)",
    "a method of an array": "k = np.array([K]).sum",
    "an enum": "class E(enum.Enum): A = K\ndef k(): return E.A.value",
    "a fraction": "f = fractions.Fraction(K)\ndef k(): return float(f)",
    "a mask": "m = np.ma.array([1.0, 1, 1], mask=np.arange(3) >= K)\ndef k(): return m.sum()",
    "a deque": "d = collections.deque([K])\ndef k(): return d[0]",
    "a long list": "d = [0] * 100 + [K]\ndef k(): return sum(d)",
    "a table's index": "s = pd.Series([0], index=[K])\ndef k(): return s.idxmax()",
    "numba.njit": "@numba.njit\ndef k(): return K",
    "a file": "open('k.txt', 'w').write('K')\ndef k(): return np.loadtxt('k.txt')",
    "a file in a folder": "d = pathlib.Path.cwd()\n(d / 'k.txt').write_text('K')\n"
    "def k(): return np.loadtxt(d / 'k.txt')",
    "a library's function of the same name": "import math, cmath\nsqrt = [math, cmath][K - 2].sqrt\n"
    "def k(): return abs(sqrt(4))",
    "the order of a dict": "d = dict.fromkeys([K, 5 - K])\ndef k(): return next(iter(d))",
    "the order of fields": "C = dataclasses.make_dataclass('C', ['xy', 'yx'][K - 2])\n"
    "def k(): return C(2, 3).x",
    "an enum's members": "class E(enum.IntEnum): A = K\ndef k(): return sum(E)",
    "a stencil": "h = numba.stencil(lambda x: K * x[0])\ndef k(): return h(np.ones(1))[0]",
    "np.frompyfunc": "h = np.frompyfunc(lambda x: K * x, 1, 1)\ndef k(): return h(1)",
    "singledispatch": "h = functools.singledispatch(lambda x: 0)\nh.register(int, lambda x: K)\n"
    "def k(): return h(1)",
    "a name in a string": "y = K\ndef k(): return len(pd.DataFrame({'u': range(9)}).query('u < @y'))",
    "a subclass": "class A: pass\nclass B(A): y = K\ndef k(): return A.__subclasses__()[0].y",
    "reordered fields": "r = np.full(1, K, 'f8,f8')[['f1', 'f0']]\ndef k(): return r['f0'][0]",
    "the environment": "os.environ['FACTOR'] = 'K'\ndef k(): return int(os.environ['FACTOR'])",
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACTOR", "")
    return tmp_path / "study.zarr"


def echo(path, points=None, **options):
    g = ng.Graph()
    g.fill(g.zeros(1, np.int64, name="u"), g.param("p", 1))
    return ng.sweep(
        g, {"p": [1, 2, 3]} if points is None else points, "u", device="cpu", store=path, **options
    )


def with_helper(path, source):
    scope = {}
    exec(PRELUDE + source + "\ndef post(p): return {'y': p['u'] * k()}", scope)
    return echo(path, post=scope["post"]).y.values.ravel().tolist()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_what_post_uses_is_refused_or_draws_a_warning(path, edit):
    def run(factor):
        return with_helper(path, EDITS[edit].replace("K", factor))

    assert run("2") == run("2") == [2, 4, 6]
    with pytest.raises(
        (ValueError, RuntimeWarning), match="the post function|that post refers to has changed"
    ):
        run("3")


#: Each defines `k()`, which returns 2 although what it holds depends on K.
NO_EDITS = {
    "a path's spelling": "open('k.txt', 'w').write('2')\n"
    "p = pathlib.Path(['k.txt', os.path.abspath('k.txt')][K])\ndef k(): return np.loadtxt(p)",
    "padding": "r = np.full(16, K, 'u1').view(np.dtype('i1,f8', align=True))\nr[0] = 2, 2\n"
    "def k(): return r['f0'][0]",
    "a cached property": "class C:\n @functools.cached_property\n def y(self): return 2\n"
    "c = C()\nif K: c.y\ndef k(): return c.y",
    "NumPy's own generator": "np.random.rand(K)\nheld = [np.random.rand]\ndef k(): return 2 * len(held)",
    "a pattern": "r = re.compile('a')\ndef k(): return len(r.findall('aa'))",
    "a long table of dates": "t = pd.DataFrame({'a': pd.date_range(0, periods=60000, freq='s'), 'b': 2})\n"
    "def k(): return t.b[0]",
    "a long table of text": "t = pd.DataFrame({'a': ['x'] * 60000, 'b': 2})\ndef k(): return t.b[0]",
}


@pytest.mark.parametrize("case", NO_EDITS)
def test_what_is_no_edit_draws_no_warning(path, case):
    for accident in "01":
        assert with_helper(path, NO_EDITS[case].replace("K", accident)) == [2, 4, 6]


def test_the_padding_of_records_is_no_edit(path):
    for accident in (0, 1):
        records = np.full(32, accident, "u1").view(np.dtype("i1,f8", align=True))
        records["f0"], records["f1"] = 1, 2
        with ng.Graph() as g:
            table = g.array(records)
            g.fill(table["f1"], g.param("x", 0.0))
            g.copy(g.zeros(2, name="out"), table["f1"])
        assert ng.sweep(g, {"x": [3.0]}, "out", device="cpu", store=path).out.values.tolist() == [[3, 3]]


def test_a_module_that_post_imports_counts_before_it_is_first_imported(path, monkeypatch):
    def post(point):
        import late_helper

        return {"y": late_helper.scaled(point["u"])}

    def run(source):
        (path.parent / "late_helper.py").write_text(source)
        monkeypatch.delitem(sys.modules, "late_helper", raising=False)
        return echo(path, post=post).y.values.ravel().tolist()

    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert run("def scaled(u): return 2 * u") == run("def scaled(u):\n    return 2*u") == [2, 4, 6]
    with pytest.raises(ValueError, match="the post function"):
        run("def scaled(u): return 30 * u")


calls = 0


def test_a_count_that_post_keeps_is_no_reason_to_refuse(path):
    def post(point):
        global calls
        calls += 1
        return point

    echo(path, post=post)
    with pytest.warns(RuntimeWarning, match="that post refers to has changed"):
        assert echo(path, post=post).u.values.ravel().tolist() == [1, 2, 3]


def test_what_cannot_be_seen_is_named(path):
    database = sqlite3.connect(":memory:")

    def post(point):
        return {"y": database.execute("select 7").fetchone()[0]}

    assert echo(path, post=post).y[0] == 7
    with pytest.warns(RuntimeWarning, match="no telling whether `database`, a Connection"):
        echo(path, post=post)


def identity_of(g):
    identity = Identity()
    add_graph(identity, detach(g).body, {}, {}, ())
    return identity


def test_an_included_header_is_part_of_its_kernel(tmp_path):
    scale = cuda.declare_device("scale", "float32(float32)", abi="c")
    (tmp_path / "f.cu").write_text('#include "a.h"\nextern "C" __device__ float scale(float x) { return K; }')
    (tmp_path / "a.h").write_text('#include "b.h"\n')

    def with_header(text):
        @cuda.jit(link=[str(tmp_path / "f.cu")])
        def kernel(u):
            u[0] = scale(u[0])

        (tmp_path / "b.h").write_text(text)
        with ng.Graph() as g:
            kernel[1, 1](g.zeros(1, np.float32))
        return identity_of(g)

    first = with_header("#define K 2")
    assert with_header("#define K 2").compare(first).differing == []
    assert with_header("#define K 3").compare(first).differing == ["kernel:kernel"]


def test_what_a_capture_calls_is_part_of_it():
    def calling(source):
        helpers, g = types.ModuleType("helpers"), ng.Graph()
        exec(source, vars(helpers))
        g.capture(lambda stream, u: helpers.step(u), g.zeros(1))
        return identity_of(g)

    first = calling("def step(u): u *= 2")
    assert calling("def step(u): u *= 2").compare(first).differing == []
    assert calling("def step(u): u *= 3").compare(first).differing == ["capture"]


@pytest.mark.parametrize("file", ["u/c.1.0", "status/c.1"])
@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 0)], ids=["lost", "cut"])
def test_a_damaged_chunk_is_computed_again(path, file, harm):
    echo(path)
    harm(path / file)
    with pytest.warns(RuntimeWarning, match="lost or cut short, so 1 of its points"):
        again = echo(path)
    assert (again.u.values.ravel().tolist(), again.status.values.tolist()) == ([1, 2, 3], [0, 0, 0])
    assert echo(path).attrs["compiles"] == 0


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 5)], ids=["lost", "cut"])
def test_a_damaged_coordinate_is_written_again(path, harm):
    table = pd.DataFrame({"p": [4, 5]}, index=["a", "b"])
    echo(path, table)
    harm(path / "p/c/0"), harm(path / "point/c/0")
    again = echo(path, table)
    assert (again.p.values.tolist(), again.point.values.tolist()) == ([4, 5], ["a", "b"])


@pytest.mark.parametrize("name", ["u", "status", "p"])
def test_lost_metadata_is_an_error_that_says_so(path, name):
    echo(path)
    (path / name / "zarr.json").unlink()
    with pytest.raises(ValueError, match="is damaged"):
        echo(path)


def test_what_a_killed_process_left_is_removed_but_not_what_a_live_one_is_writing(path):
    dead, other = (path.with_name(f".{name}.{'0' * 32}.partial") for name in (path.name, "other.zarr"))
    (dead / "status").mkdir(parents=True), other.mkdir()
    with damage.draft_of(path) as live:
        echo(path)
        assert set(path.parent.iterdir()) == {path, live, other}
    half = path / "u" / f"c.1.{'a' * 32}.partial"
    half.touch()
    echo(path)
    assert not half.exists()


def test_which_variables_of_a_closure_hold_the_same_expression_is_part_of_a_kernel(path):
    def sweep(third):
        with ng.Graph() as g:
            params = g.param("p", 1.0), g.param("q", 5.0)
            a, b, c = -params[0], -params[1], -params[third]

            @cuda.jit
            def combine(u):
                u[0] = a + 10 * b + 100 * c

            combine[1, 1](g.zeros(1, name="u"))
        return ng.sweep(g, {"p": [2.0]}, "u", store=path, device="cpu").u.item()

    assert sweep(0) == sweep(0) == -252
    with pytest.raises(ValueError, match=r"differs in: the kernels \('combine'\)"):
        sweep(1)


class Settings:
    def __init__(self, scale):
        self.scale = scale


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (Settings, lambda value: value.scale),
        (lambda k: lambda: k, lambda value: value()),
        (lambda k: np.pad([k], 1000), lambda value: value[1000]),
    ],
)
def test_what_post_reads_from_the_point_is_part_of_it(path, make, use):
    def model(case):
        g = ng.Graph()
        g.array([10.0], name="u")
        return g

    def post(outputs, point):
        return {"scaled": outputs["u"][0] * use(point["case"])}

    def sweep(k):
        return ng.sweep(model, {"case": [make(k)]}, "u", post=post, store=path, device="cpu").scaled.item()

    assert sweep(2) == sweep(2) == 20
    with pytest.raises(ValueError, match="differs in: the post function"):
        sweep(3)
