"""The settings that the tuner finds by itself, and what each does to a graph."""

import math

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import numgraph as ng
from numgraph._graph.blueprint import predecessors, walk
from numgraph._graph.ops import Launch
from numgraph._settings.apply import apply
from numgraph._settings.configuration import Setting, Tunable
from numgraph._settings.matching import fingerprint
from numgraph._tune.space import GpuTraits, Space, block_shapes, domains_of
from numgraph._tune.trial import Trial, TrialStatus
from numgraph._tune.tuning import TuningRecord

GPU = GpuTraits(most_urgent=-5, registers=lambda code: 56)


@cuda.jit
def add(a, b):
    i = cuda.grid(1)
    if i < a.size:
        a[i] += b[i]


def diamond(passes=3, **same):
    """Two independent launches, then one that needs both. After n passes `a` holds n + n (n + 1) / 2."""
    g = ng.Graph()
    a, b, one = g.zeros(64, name="a"), g.zeros(64), g.array(np.ones(64))
    for t in g.loop(g.param("passes", passes)):
        g.launch(add, ng.LaunchConfig(2, 32, **same), a, one, name="left")
        g.launch(add, ng.LaunchConfig(2, 32), b, one, name="right")
        g.launch(add, ng.LaunchConfig(1, 64), a, b, name="both")
    return g


def domains(graph, gpu=GPU):
    return {domain.tunable.name: domain for domain in domains_of(graph._blueprint().body, Space(None), gpu)}


def tuning_of(graph, candidate, device):
    with graph.instantiate(device) as sim:
        graphs = [fingerprint(graph._blueprint().body)]
        return ng.Tuning(
            TuningRecord(
                graphs, sim.device_name, {}, 1.0, "exhaustive", [], 0, [Trial(candidate, TrialStatus.OK)]
            )
        )


def test_the_tunables_of_a_branching_graph():
    found = {name: domain.values for name, domain in domains(diamond(cluster=2)).items()}
    assert found.pop("unroll")
    assert found == {
        "add.registers": (48, 40, 32),
        "left.cluster_policy": ("spread", "load_balancing"),
        "left.priority": (-5,),
        "right.priority": (-5,),
        "chain": (True,),
    }
    assert not domains(diamond(), None)


def test_what_the_user_has_set_is_left_alone():
    found = domains(diamond(cluster=2, cluster_policy="spread", priority=-1))
    assert not any(name.startswith("left") for name in found)


def test_a_chain_has_no_priorities():
    g = ng.Graph()
    a = g.zeros(64)
    for _ in range(2):
        g.launch(add, ng.LaunchConfig.cover(64), a, a)
    found = domains(g)
    assert found.keys() == {"add.launch", "add.registers"} and found["add.launch"].tunable.nodes == (0, 1)


@pytest.mark.parametrize(
    "extent", [1, 5, 10**6, (3, 3), (1, 500), (1000, 1000), (4, 2**20), (2, 2, 900), (99,) * 3]
)
@pytest.mark.parametrize("most", [128, 1024])
def test_block_shapes_can_be_launched(extent, most):
    shapes = block_shapes(ng.LaunchConfig.cover(extent, (3, 33)), most)
    assert 0 < len(set(shapes)) == len(shapes) < 40
    for shape in shapes:
        config = ng.LaunchConfig.cover(extent, shape)
        assert math.prod(shape) <= most
        assert all(g * b >= n for g, b, n in zip(config.grid, config.block, config.extent))


def test_each_setting_reaches_its_node_and_keeps_the_results(device, tmp_path):
    g = diamond()
    candidate = {domain.tunable: domain.values[-1] for domain in domains(g).values()}
    body = apply(g._blueprint().body, candidate)
    launches = [item for item in walk(*body.items) if isinstance(item.op, Launch)]
    assert [item.op.config.priority for item in launches] == [-5, -5, None]
    assert {item.op.code.options.max_registers for item in launches} == {32}
    assert launches[0].serial in predecessors(body.items[0].bodies[0])[launches[1].serial]

    tuning_of(g, candidate, device).save(tmp_path / "t.json")
    with g.instantiate(device, tuning=ng.Tuning.load(tmp_path / "t.json")) as sim:
        assert sim._state.settings.unroll == candidate[Tunable.of_graph(Setting.UNROLL)]
        sim.run(passes=100)
        assert_array_equal(sim.read("a"), np.full(64, 100 + 5050))


def test_a_sweep_takes_strategy_batch_and_streams(device):
    g = diamond()
    candidate = {
        Tunable.of_graph(Setting(name)): value
        for name, value in {"strategy": "batch", "batch": 3, "streams": 1}.items()
    }
    tuning = tuning_of(g, candidate, device)
    with ng.Sweep(g, ["a"], device=device, tuning=tuning) as run:
        result = run({"passes": range(7)})
        (engine,) = run._coordinator.solver._engines.values()
        assert (result.strategy, engine.capacity, len(engine.lanes)) == ("batch", 3, 1)
    assert_array_equal(result.a[:, 0], [n + n * (n + 1) // 2 for n in range(7)])
    with pytest.raises(ValueError, match="the tuning chose 'batch'"):
        ng.Sweep(g, ["a"], device=device, strategy="update", tuning=tuning)


@pytest.mark.gpu
def test_every_setting_runs_on_the_gpu(monkeypatch):
    monkeypatch.setattr("numgraph._tune.workload.Workload.least_seconds", 0.002)
    cluster = {"cluster": 2} if cuda.get_current_device().compute_capability >= (9, 0) else {}
    g = diamond(10**9, **cluster)
    trials = ng.tune(g, device="cuda", budget=120, progress=False).trials
    assert {"unroll", "chain", "left.priority", "right.priority"} <= set(trials.columns)
    assert ("left.cluster_policy" in trials) == bool(cluster)
    assert set(trials.status) <= {"ok", "slow"} and (trials.seconds > 0).all()


@pytest.mark.gpu
def test_float_atomics_need_a_tolerance():
    @cuda.jit
    def total(x, sums):
        i = cuda.grid(1)
        cuda.atomic.add(sums, i % sums.size, x[i])

    g = ng.Graph()
    x = g.array(np.random.default_rng(0).random(2**21, np.float32))
    g.launch(total, ng.LaunchConfig(2**13, 256), x, g.zeros(1024, np.float32, name="sums"))
    space = {total: [ng.LaunchConfig(2**14, 128)]}
    with pytest.raises(ng.GraphError, match="does not repeat"):
        ng.tune(g, space, device="cuda", budget=120)
    assert set(ng.tune(g, space, rtol=1e-3, device="cuda", budget=120).trials.status) <= {"ok", "slow"}


def test_a_tuned_sweep_runs_on_a_cluster_and_into_a_store(tmp_path):
    distributed = pytest.importorskip("distributed")
    pytest.importorskip("zarr")
    candidate = {Tunable.of_graph(Setting.STRATEGY): "update", Tunable.of_graph(Setting.CHAIN): True}
    options = {
        "device": "cpu",
        "tuning": tuning_of(diamond(), candidate, "cpu"),
        "store": tmp_path / "s.zarr",
    }
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, dashboard_address=None, scheduler_kwargs=quiet
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        result = ng.sweep(diamond, {"passes": [1, 2]}, ["a"], client=client, **options)
    assert result.strategy == "update"
    assert_array_equal(result.a[:, 0], [2, 5])
