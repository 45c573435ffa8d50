"""`sim.save` and `sim.load`."""

import json
import resource
import shutil
import signal
import warnings
import zipfile
from pathlib import Path
from time import sleep

import numpy as np
import pytest
import saved_models
from numba import cuda
from numba.cuda.random import xoroshiro128p_uniform_float64
from scripts import run_script
from small_kernels import FIRST, add

import numgraph as ng

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")
#: It was saved in a pause of `Walkers`, with a gain of 0.5, by the first release that had checkpoints.
FORMAT_1 = Path(__file__).parent / "data" / "checkpoint-1.npz"
STEPS = 3001


@cuda.jit
def walk(out, x, states, gain, time):
    i = cuda.grid(1)
    out[i] = gain * x[i] + xoroshiro128p_uniform_float64(states, i) + time


class Walkers:
    def __init__(self, device="cpu", stop_every=None, kernel=walk, size=8):
        self.mine, self.stop_every = np.zeros(4), stop_every
        with ng.Graph() as g:
            x, out = g.array(np.arange(size, dtype=float), name="x"), g.zeros(size)
            states, gain = g.random_states(size, seed=7), g.param("gain", 0.25)
            time, first = ng.variable(0.0, name="time"), x[1]
            for t in ng.loop(STEPS):
                kernel[1, size](out, x, states, gain, time)
                add[1, 4](self.mine, first)
                x, out, time = out, x, time + 0.001
                ng.cond(t % 100 == 0, lambda: ng.callback(self.reached, t))
            add[1, size](x, 100.0)
        self.sim = g.instantiate(device)

    def reached(self, t):
        if self.stop_every and t % self.stop_every == 0:
            self.sim.stop()
            # A GPU would otherwise be at the end of this short run before it looks.
            sleep(0.06)

    def finish(self):
        while self.sim.paused:
            self.sim.resume()
        return self.state()

    def state(self):
        sim = self.sim
        return sim.read("x").tolist(), float(sim.read("time")), self.mine.tolist(), sim.params, sim.paused


@pytest.fixture(scope="module")
def unbroken():
    model = Walkers()
    model.sim.run(gain=0.5)
    assert model.mine.tolist() == [STEPS] * 4
    return model.state()


def paused(path, device="cpu"):
    model = Walkers(device, stop_every=1000)
    model.sim.run(gain=0.5)
    assert model.sim.paused
    model.sim.save(path)
    return model


def test_another_executable_on_either_device_goes_on_to_the_same_bits(device, tmp_path, unbroken):
    for saves, loads in {("cpu", device), (device, "cpu"), (device, device)}:
        first, second = paused(tmp_path / "run.npz", saves), Walkers(loads)
        second.sim.load(tmp_path / "run.npz")
        assert second.state() == first.state()
        assert second.finish() == first.finish() == unbroken


def test_a_run_that_has_ended_is_saved_too(device, tmp_path):
    first, second = Walkers(device), Walkers(device)
    first.sim.run()
    first.sim.save(tmp_path / "end")
    second.sim.load(str(tmp_path / "end"))
    for model in (first, second):
        assert not model.sim.paused
        model.sim.run()
    assert first.state() == second.state()
    assert [path.name for path in tmp_path.iterdir()] == ["end"]


@pytest.mark.filterwarnings("ignore:the checkpoint .* is from another Python")
def test_a_file_of_format_1_opens(device, unbroken):
    model = Walkers(device)
    model.sim.load(FORMAT_1)
    assert model.sim.paused
    assert model.finish() == unbroken


def test_numpy_reads_it(tmp_path):
    model = paused(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as file:
        np.testing.assert_array_equal(file["arrays/x"], model.sim.read("x"))
        assert json.loads(file["numgraph.json"])["format"] == 1


KILLED = """
import os, signal, sys
from test_checkpoints import *

path, fatal, calls = Path({path!r}), {fatal}, 0
write_array = np.lib.format.write_array
def write_or_die(*args, **keywords):
    global calls
    if (calls := calls + 1) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    write_array(*args, **keywords)
np.lib.format.write_array = write_or_die

model = Walkers({device!r}, stop_every=100)
model.sim.run(gain=0.5)
while model.sim.paused:
    model.sim.save(path)
    model.sim.resume()
"""


@pytest.mark.child
def test_a_process_that_is_killed_in_a_save_goes_on_from_the_one_before(device, tmp_path, unbroken):
    path = tmp_path / "run.npz"
    done = run_script(KILLED.format(path=str(path), fatal=12, device=device))
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert len(list(tmp_path.iterdir())) == 2
    model = Walkers(device)
    model.sim.load(path)
    assert 0 < model.mine[0] < STEPS
    assert model.finish() == unbroken
    model.sim.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path):
    model = paused(path := tmp_path / "run.npz")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    model.finish()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.sim.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@cuda.jit
def drift(out, x, states, gain, time):
    i = cuda.grid(1)
    out[i] = gain * x[i] + xoroshiro128p_uniform_float64(states, i) - time


def refused(model, path, pattern):
    before = model.state()
    with pytest.raises(ValueError, match=pattern):
        model.sim.load(path)
    assert model.state() == before


@pytest.mark.parametrize("change", [{"kernel": drift}, {"size": 16}])
def test_another_graphs_file_is_refused(tmp_path, change):
    paused(tmp_path / "run.npz")
    refused(Walkers(**change), tmp_path / "run.npz", "is of another graph, which differs in")


def test_a_tuning_may_change_the_launches_and_nothing_else_may(tmp_path):
    def tuned(graph):
        with warnings.catch_warnings(action="ignore"):
            tuning = ng.Tuning.load(FORMAT_1.parent / "format-2" / "tuning.json")
            return graph.instantiate("cpu", tuning=tuning)

    def plain(graph):
        return graph.instantiate("cpu")

    other = saved_models.model()
    other.nodes[-1].update(config=ng.LaunchConfig(1, 1))
    for saving, loading in [(tuned, plain), (plain, tuned)]:
        first, second = saving(saved_models.model()), loading(saved_models.model())
        first.run()
        first.save(tmp_path / "run.npz")
        second.load(tmp_path / "run.npz")
        np.testing.assert_allclose(second.read("u"), saved_models.expected())
        with pytest.raises(ValueError, match="differs in: the launch configurations"):
            plain(other).load(tmp_path / "run.npz")


def test_a_damaged_file_is_refused_or_loads_right(tmp_path):
    first, model = paused(path := tmp_path / "run.npz"), Walkers()
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        refused(model, path, "is damaged")
    for position in np.random.default_rng(1).integers(0, len(whole), 25):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x10]) + whole[position + 1 :])
        before = model.state()
        try:
            model.sim.load(path)
        except ValueError:
            assert model.state() == before
        else:
            assert model.state() == first.state()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def rewritten(path, name, write):
    with (
        zipfile.ZipFile(shutil.copy(path, path.with_suffix(".old"))) as old,
        zipfile.ZipFile(path, "w") as new,
    ):
        for member in old.namelist():
            with new.open(member, "w") as file:
                write(file, old.read(member)) if member == name else file.write(old.read(member))


def test_loading_runs_no_code_from_the_file(tmp_path):
    model = paused(path := tmp_path / "run.npz")
    rewritten(path, "arrays/x.npy", lambda file, _: np.save(file, np.array([Trap(tmp_path / "sprung")] * 8)))
    refused(model, path, "is damaged")
    assert not (tmp_path / "sprung").exists()


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    model = paused(path := tmp_path / "run.npz")
    rewritten(
        path, "numgraph.json", lambda file, text: file.write(text.replace(b'"format": 1', b'"format": 9'))
    )
    refused(model, path, "upgrade numgraph")


def test_the_boundary_of_an_array_is_saved_and_a_disabled_node_is_noticed(tmp_path):
    g, mine = ng.Graph(), FIRST.copy()
    u = g.bind(mine)
    u[1:-1] = u[:-2] + u[2:]
    with g.instantiate("cpu") as sim:
        sim.save(tmp_path / "run.npz")
        mine[:] = 0
        sim.load(tmp_path / "run.npz")
        assert mine.tolist() == FIRST.tolist()
        sim[g.nodes[0]].enabled = False
        with pytest.raises(ValueError, match="which nodes are disabled"):
            sim.load(tmp_path / "run.npz")


def test_an_input_that_has_changed_draws_a_warning(tmp_path):
    g, table = ng.Graph(), FIRST.copy()
    g.copy(g.zeros(4), table)
    with g.instantiate("cpu") as sim:
        sim.save(tmp_path / "run.npz")
        table[0] = 9
        with pytest.warns(RuntimeWarning, match="had other contents"):
            sim.load(tmp_path / "run.npz")
