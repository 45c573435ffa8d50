"""Fills, copies and swaps of any dtype and strides, and allocation nodes."""

import numpy as np
import pytest
from small_kernels import FIRST, WARP, add, result, twice

import numgraph as ng

PACKED = np.dtype([("tag", "u1"), ("x", "f8")])
VALUES = [
    ("?", True),
    ("i1", -3),
    ("u2", 0x0102),
    ("i4", -2),
    ("i8", 2**40 + 1),
    ("u8", 2**64 - 1),
    ("f2", 1.5),
    ("f4", -0.0),
    ("f8", np.nan),
    ("c8", 1 + 2j),
    ("c16", 1 - 2j),
    ("M8[s]", np.datetime64(5, "s")),
    ("S3", b"ab"),
    (PACKED, (7, 2.5)),
]
VIEWS = [np.s_[...], np.s_[1], np.s_[:, 1:3], np.s_[::2, ::-1, 1::2], np.s_[1, 2, 3:4], np.s_[:, :0]]


def noise(dtype, shape=(3, 4, 5), seed=0):
    dtype = np.dtype(dtype)
    size = np.prod(shape) * dtype.itemsize
    data = np.random.default_rng(seed).integers(2 if dtype.kind == "b" else 256, size=size, dtype=np.uint8)
    return data.view(dtype).reshape(shape)


def check_bytes(g, device, pairs):
    with g.instantiate(device) as sim:
        sim.run()
        for n, (array, expected) in enumerate(pairs):
            assert sim.read(array).tobytes() == expected.tobytes(), f"case {n}"


@pytest.mark.parametrize(("dtype", "value"), VALUES, ids=str)
def test_fill_copy_and_swap_move_exact_bytes(device, dtype, value):
    g, pairs = ng.Graph(), []
    for index in (np.s_[...], np.s_[:, 1:3]):
        a, b, c = (noise(dtype, seed=seed) for seed in range(3))
        arrays = [g.array(data) for data in (a, b, c)]
        g.fill(arrays[0][index], value)
        g.copy(arrays[0][1:][index], arrays[1][:2][index])
        g.swap(arrays[1][index], arrays[2][index])
        a[index] = value
        a[1:][index] = b[:2][index]
        b[index], c[index] = c[index].copy(), b[index].copy()
        pairs += zip(arrays, (a, b, c))
    check_bytes(g, device, pairs)


@pytest.mark.parametrize("place", ["array", "bind"])
def test_views_of_any_rank_and_strides(device, place):
    g, pairs = ng.Graph(), []
    for index in VIEWS:
        a, b = noise("i4"), noise("i4", seed=1)
        filled, copied, source = (getattr(g, place)(data.copy()) for data in (a, a, b))
        g.fill(filled[index], 77)
        g.copy(copied[index], source[index])
        expected = a.copy()
        expected[index], a[index] = 77, b[index]
        pairs += [(filled, expected), (copied, a)]
    check_bytes(g, device, pairs)


@pytest.mark.parametrize("place", ["array", "bind"])
def test_an_overlapping_copy_reads_all_before_it_writes(device, place):
    moves = [
        lambda a: (a.ravel()[1:], a.ravel()[:-1]),
        lambda a: (a.ravel()[:-1], a.ravel()[1:]),
        lambda a: (a[::-1], a),
        lambda a: (a, a.T),
        lambda a: (a, a[1]),
        lambda a: (a, a),
    ]
    g, pairs = ng.Graph(), []
    for move in moves:
        data = noise("i4", (40, 40))
        array = getattr(g, place)(data.copy())
        g.copy(*move(array))
        dst, src = move(data)
        dst[...] = src.copy()
        pairs.append((array, data))
    check_bytes(g, device, pairs)


def test_numpy_arrays_that_overlap_still_do_in_the_graph(device):
    g, data = ng.Graph(), np.arange(6.0)
    g.launch(add, WARP, data[:4], 10.0)
    g.launch(add, WARP, data[2:], 100.0)
    with g.instantiate(device) as sim:
        sim.run()
    assert data.tolist() == [10, 11, 112, 113, 104, 105]


def test_a_strided_numpy_target_leaves_the_callers_other_elements_alone(device):
    g, data = ng.Graph(), np.zeros(6)
    g.fill(data[::2], 1)
    g.callback(lambda: data[1::2].fill(5))
    with g.instantiate(device) as sim:
        sim.run()
    assert data.tolist() == [1, 5, 1, 5, 1, 5]


def test_assignment_adds_fills_and_copies(device):
    g = ng.Graph()
    a, source = g.zeros((4, 4), name="a"), g.array(FIRST)
    a[0] = 9
    a[1] = source
    a[2] = [5, 6, 7, 8]
    a[3, 1] = source[3] * g.param("x", 2.0)
    assert result(g, device) == [[9] * 4, [1, 2, 3, 4], [5, 6, 7, 8], [0, 8, 0, 0]]


def test_a_field_of_packed_records_is_filled_from_a_parameter(device):
    g, expected = ng.Graph(), noise(PACKED, (5,))
    a = g.array(expected)
    g.fill(a["x"], g.param("x", 0.25))
    expected["x"] = 0.25
    check_bytes(g, device, [(a, expected)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g, a: g.copy(a, g.zeros(4, "f4")), TypeError, "does not convert"),
        (lambda g, a: g.copy(a, g.zeros(5, "i1")), ValueError, r"shape \(5,\)"),
        (lambda g, a: g.swap(a[:3], a[1:]), ValueError, "overlap"),
        (lambda g, a: g.swap(a[:1], a[1:]), ValueError, "shape"),
        (lambda g, a: g.fill(a, 300), ValueError, "int8 cannot hold"),
        (lambda g, a: g.fill(a, 0.5), ValueError, "int8 cannot hold"),
        (lambda g, a: g.fill(np.frombuffer(b"abcd", "i1"), 0), ValueError, "read-only"),
        (lambda g, a: g.allocate(4, "f8", memory_type="pinned"), ValueError, "memory_type"),
        (lambda g, a: g.allocate(-1, "f8"), ValueError, "shape"),
        (lambda g, a: g.free(a), ng.GraphError, "allocate"),
    ],
)
def test_what_cannot_be_honoured_adds_no_node(call, error, words):
    g = ng.Graph()
    with pytest.raises(error, match=words):
        call(g, g.zeros(4, "i1"))
    assert not g.nodes


def doubling_through(free=True, **options):
    g = ng.Graph()
    a, work = g.array(FIRST, name="a"), g.allocate(4, np.float64, **options)
    g.launch(twice, WARP, work, a)
    g.copy(a, work)
    if free:
        g.free(work)
    return g, work


@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize("memory_type", ["device", "host", "managed"])
def test_a_graph_with_allocations_runs_many_times_in_several_executables(device, memory_type, free):
    g, _ = doubling_through(free, memory_type=memory_type)
    with g.instantiate(device) as one, g.instantiate(device) as other:
        for _ in range(3):
            one.start()
            other.start()
        one.run()
        assert (one.read("a").tolist(), other.read("a").tolist()) == ([16, 32, 48, 64], [8, 16, 24, 32])


def test_an_allocation_can_name_its_device_and_its_peers(device):
    assert result(doubling_through(device=0, peer_access=["cuda:0"])[0], device) == [2, 4, 6, 8]


@pytest.mark.gpu
def test_an_allocation_for_a_missing_gpu_is_refused():
    with pytest.raises(ValueError, match="cuda:99"):
        doubling_through(peer_access=[99])[0].instantiate("cuda")


def test_an_allocation_serves_a_loop_and_survives_a_node_update(device):
    g = ng.Graph()
    a, work = g.zeros(4, name="a"), g.allocate(4, np.float64)
    start = g.fill(work, 0)
    for _ in g.loop(g.param("n", 300)):
        g.launch(add, WARP, work, 1.0)
    g.copy(a, work)
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read("a")[0] == 300
        sim[start].update(value=0.1875)
        sim.run()
        assert sim.read("a")[0] == 300.1875


def test_use_after_free_and_double_free_are_refused_where_written():
    g, work = doubling_through()
    before = g.nodes
    with pytest.raises(ng.GraphError, match=r"used after it was freed at .*test_memory\.py"):
        g.fill(work[1:], 0)
    with pytest.raises(ng.GraphError, match="used after it was freed"):
        work[0]
    with pytest.raises(ng.GraphError, match="already freed"):
        g.free(work)
    assert g.nodes == before


def test_edits_cannot_use_memory_outside_its_lifetime():
    g = ng.Graph()
    early = g.fill(g.zeros(4), 0)
    work = g.allocate(4, np.float64)
    allocation, use, free = g.nodes[-1], g.fill(work, 0), g.free(work)
    with pytest.raises(ng.GraphError, match="not allocated"):
        early.update(dst=work)
    with pytest.raises(ng.GraphError, match="lifetime"):
        use.pred.remove(allocation)
    with pytest.raises(ng.GraphError, match="lifetime"):
        use.succ.remove(free)
    with pytest.raises(ng.GraphError, match="still used"):
        allocation.destroy()
    free.destroy()
    assert use in g.fill(work, 1).pred


def test_an_allocation_cannot_be_read_or_disabled_from_outside(device):
    g, work = doubling_through()
    with g.instantiate(device) as sim:
        with pytest.raises(ValueError, match="only during a run"):
            sim.read(work)
        with pytest.raises(ng.GraphError, match="cannot be disabled"):
            sim[g.nodes[0]].enabled = False


def test_a_graph_with_allocations_can_be_swept(device):
    g, _ = doubling_through()
    g.launch(add, WARP, g.nodes[2].operands["dst"], g.param("x", 0.0))
    for strategy in ("update", "batch"):
        found = ng.sweep(g, {"x": [1.0, 2.0, 3.0]}, ["a"], device=device, strategy=strategy)
        assert found.a.values.tolist() == [(2 * FIRST + x).tolist() for x in (1, 2, 3)]


def test_a_record_is_filled_whole_although_the_fill_changes_its_index(device):
    dtype = np.dtype([("next", np.int64), ("x", np.float64)])
    with ng.Graph() as g:
        records = g.zeros(3, dtype, name="records")
        g.fill(records[records["next"][0], ...], np.array((2, 1.5), dtype)[()])
    with g.instantiate(device) as sim:
        sim.run()
        assert sim.read("records").tolist() == [(2, 1.5), (0, 0), (0, 0)]
