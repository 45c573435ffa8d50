"""Each setting of a `LaunchConfig` is checked, reaches the node, and survives updates."""

import pickle

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda
from small_kernels import FIRST, add, result

import numgraph as ng
from numgraph import LaunchConfig

DEVICE_CODE = r"""
extern "C" __device__ int cluster_blocks() {
    int blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    return blocks;
}
extern "C" __device__ long long now() {
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
"""
cluster_blocks = cuda.declare_device("cluster_blocks", "int32()", abi="c")
now = cuda.declare_device("now", "int64()", abi="c")


def test_a_config_is_an_immutable_value_of_plain_ints():
    config = LaunchConfig(np.int32(8), [32, np.int64(2)], cluster=2, priority=np.int8(-1))
    assert (config.grid, config.block, config.cluster) == ((8, 1, 1), (32, 2, 1), (2, 1, 1))
    assert {type(n) for n in (*config.grid, *config.block, config.priority)} == {int}
    assert (
        len({config, pickle.loads(pickle.dumps(config)), LaunchConfig(8, (32, 2), cluster=2, priority=-1)})
        == 1
    )
    with pytest.raises(AttributeError):
        config.priority = 0


@pytest.mark.parametrize(
    ("config", "grid"),
    [
        (LaunchConfig.cover(1000, 100), (10, 1, 1)),
        (LaunchConfig.cover(1001, 100), (11, 1, 1)),
        (LaunchConfig.cover(1001, 100, cluster=4), (12, 1, 1)),
        (LaunchConfig.cover((33, 9)), (2, 2, 1)),
    ],
)
def test_cover_rounds_up_to_whole_blocks_and_clusters(config, grid):
    assert config.grid == grid


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"block": 2000}, "block 2000"),
        ({"block": (64, 32)}, "2048 threads"),
        ({"grid": 0}, "grid"),
        ({"grid": (1, 70_000)}, "grid"),
        ({"grid": (1, 1, 1, 1)}, "1 to 3 dimensions"),
        ({"grid": 9, "cluster": 2}, "cluster 2 does not divide grid 9"),
        ({"grid": 32, "cluster": 32}, "16 blocks"),
        ({"cluster_policy": "packed"}, "'spread'"),
        ({"shared_memory": -1}, "shared_memory"),
    ],
)
def test_an_impossible_config_is_named(settings, words):
    with pytest.raises(ValueError, match=words):
        LaunchConfig(**{"grid": 1, "block": 1} | settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"priority": -100}, "priority -100 is outside"),
        ({"priority": 1}, "priority 1 is outside"),
        ({"shared_memory": 2**20}, "bytes of shared memory exceed"),
        ({"grid": 10**6, "cooperative": True}, "cooperative"),
    ],
)
def test_what_the_device_cannot_launch_is_named_and_changes_nothing(device, settings, words):
    g, config = ng.Graph(), LaunchConfig(**{"grid": 1, "block": 32} | settings)
    node = g.launch(add, LaunchConfig(1, 32), g.array(FIRST, name="a"), 1.0)
    with g.instantiate(device) as sim:
        with pytest.raises(ValueError, match=f"kernel 'add'.*{words}"):
            sim[node].update(config=config)
        sim.run()
        assert sim.read("a").tolist() == [2, 3, 4, 5]
    node.update(config=config)
    with pytest.raises(ValueError, match=f"kernel 'add'.*{words}"):
        g.instantiate(device)


def test_the_cpu_has_no_use_for_priority_or_clusters():
    g, config = ng.Graph(), LaunchConfig(2, 2, priority=-1, cluster=2, cluster_policy="spread")
    g.launch(add, config, g.array(FIRST, name="a"), 1.0)
    assert result(g, "cpu") == [2, 3, 4, 5]


def test_shared_memory_above_48_kib_survives_updates(device):
    @cuda.jit
    def far_end(a, x):
        tile = cuda.shared.array(0, np.float64)
        tile[tile.size - 1 - cuda.threadIdx.x] = x
        cuda.syncthreads()
        a[0], a[1] = tile[tile.size - 32], tile.size * 8

    g = ng.Graph()
    a, x = g.zeros(2, name="a"), g.param("x", 1.0)
    node = g.launch(far_end, LaunchConfig(1, 32, shared_memory=50 * 1024), a, x)
    with g.instantiate(device) as sim:
        sim.run(x=2)
        assert sim.read(a).tolist() == [2, 50 * 1024]
        sim[node].update(config=LaunchConfig(1, 32, shared_memory=60 * 1024))
        sim.run(x=3)
        assert sim.read(a).tolist() == [3, 60 * 1024]


@pytest.mark.parametrize("asked", [True, False])
def test_a_grid_synchronizes_also_after_updates(device, asked):
    @cuda.jit
    def reverse(a, x):
        i = cuda.grid(1)
        mine = a[i]
        cuda.cg.this_grid().sync()
        a[a.size - 1 - i] = mine + x

    g = ng.Graph()
    a = g.array(np.arange(128.0))
    node = g.launch(reverse, LaunchConfig(4, 32, cooperative=asked), a, g.param("x", 0.0))
    with g.instantiate(device) as sim:
        sim.run(x=1)
        assert sim.read(a).tolist() == list(range(128, 0, -1))
        sim[node].update(args=(a, 10.0))
        sim.run()
        assert sim.read(a).tolist() == list(range(11, 139))
        if device == "cuda":
            assert attribute(sim, node, "COOPERATIVE").cooperative == 1


def attribute(sim, node, name):
    (handle,) = sim[node].handles
    code, value = cu.cuGraphKernelNodeGetAttribute(
        handle, getattr(cu.CUkernelNodeAttrID, "CU_LAUNCH_ATTRIBUTE_" + name)
    )
    assert not code
    return value


@pytest.fixture
def clusters():
    if cuda.get_current_device().compute_capability < (9, 0):
        pytest.skip("needs a GPU with clusters")


def report_cluster(seen, x):
    seen[0], seen[1], seen[2] = cluster_blocks(), cuda.gridDim.x, x


@pytest.mark.gpu
def test_the_kernel_sees_its_cluster_also_after_updates(clusters):
    g = ng.Graph()
    kernel = ng.compile(report_cluster, "void(int64[::1], int64)", link=[DEVICE_CODE])
    node = g.launch(kernel, LaunchConfig(16, 1, cluster=4), g.zeros(3, np.int64, name="a"), g.param("x", 0))
    with g.instantiate("cuda") as sim:
        for x, cluster in enumerate([4, 2, None, 8, 16], 1):
            sim[node].update(config=LaunchConfig(16, 1, cluster=cluster))
            sim.run(x=x)
            assert sim.read("a").tolist() == [cluster or 1, 16, x]


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["spread", "load_balancing"])
def test_the_cluster_policy_reaches_the_node(clusters, policy):
    g, config = ng.Graph(), LaunchConfig(2, 2, cluster=2, cluster_policy=policy)
    node = g.launch(add, config, g.array(FIRST, name="a"), g.param("x", 0.0))
    with g.instantiate("cuda") as sim:
        sim.run(x=1)
        assert sim.read("a").tolist() == [2, 3, 4, 5]
        found = attribute(sim, node, "CLUSTER_SCHEDULING_POLICY_PREFERENCE").clusterSchedulingPolicyPreference
    assert found == getattr(cu.CUclusterSchedulingPolicy, "CU_CLUSTER_SCHEDULING_POLICY_" + policy.upper())


def stay_busy(end, nanoseconds):
    start = now()
    for _ in range(100_000):
        if now() - start > nanoseconds:
            break
    if cuda.threadIdx.x == 0:
        cuda.atomic.max(end, 0, now())


@pytest.mark.gpu
@pytest.mark.parametrize("urgent", [0, 1])
def test_of_two_long_independent_kernels_the_urgent_one_ends_first(urgent):
    # Each kernel has far more blocks than fit at once, so the two compete for the whole of their time.
    blocks = 100 * cuda.get_current_device().MULTIPROCESSOR_COUNT
    kernel, g = ng.compile(stay_busy, "void(int64[::1], int64)", link=[DEVICE_CODE]), ng.Graph()
    ends, duration = [g.zeros(1, np.int64) for _ in range(2)], g.param("duration", 100_000)
    configs = [LaunchConfig(blocks, 1024, priority=-1 if n == urgent else None) for n in range(2)]
    nodes = [g.launch(kernel, config, end, duration) for config, end in zip(configs, ends)]

    def first_to_end(sim, **params):
        sim.run(**params)
        return np.argmin([sim.read(end)[0] for end in ends])

    with g.instantiate("cuda") as sim:
        sim.run()
        assert first_to_end(sim) == urgent
        assert first_to_end(sim, duration=120_000) == urgent
        for node, config in zip(nodes, reversed(configs)):
            sim[node].update(config=config)
        assert first_to_end(sim) == 1 - urgent
