"""What a graph uses lives exactly as long as it can be used; threads, exit and faults are safe."""

import gc
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda
from scripts import run_script
from small_kernels import FIRST, WARP, add, adding, new_event, scale

import numgraph as ng
from numgraph._trace.arrays import unwrap


def callers_array(device, data=FIRST):
    return data.copy() if device == "cpu" else cuda.to_device(data)


def alive(*references):
    gc.collect()
    return [reference() is not None for reference in references]


class Gate:
    """A callback that holds a run in flight until it is opened."""

    def __init__(self):
        self.opened = threading.Event()

    def __call__(self):
        assert self.opened.wait(20)

    def open_soon(self):
        threading.Timer(0.05, self.opened.set).start()


def test_what_nodes_use_outlives_the_caller_the_nodes_and_the_graph(device):
    g, data, event, gate = ng.Graph(), callers_array(device), new_event(device), Gate()
    gate.opened.set()
    g.copy(g.zeros(4, name="a"), data), g.record(event), g.callback(gate)
    references = [weakref.ref(thing) for thing in (data, event, gate)]
    sim = g.instantiate(device)
    for node in g.nodes:
        node.destroy()
    del g, data, event, gate, node
    assert all(alive(*references))
    sim.run()
    assert sim.read("a").tolist() == FIRST.tolist()
    sim.close()
    assert not any(alive(*references))


def test_a_graph_lets_go_of_what_an_update_or_a_destroy_removes(device):
    g, one, other = ng.Graph(), callers_array(device), callers_array(device)
    updated, destroyed = g.launch(add, WARP, one, 1.0), g.launch(add, WARP, other, 1.0)
    references = weakref.ref(one), weakref.ref(other)
    del one, other
    assert all(alive(*references))
    updated.update(args=(g.zeros(4), 1.0))
    destroyed.destroy()
    assert not any(alive(*references))


def test_an_update_in_flight_keeps_the_old_operands_until_the_run_ends(device):
    g, gate, data = ng.Graph(), Gate(), callers_array(device)
    a, spare = g.zeros(4, name="a"), g.zeros(4)
    g.callback(gate)
    node = g.copy(a, data)
    with g.instantiate(device) as sim:
        node.update(src=spare)
        reference = weakref.ref(data)
        del data
        sim.start()
        gate.open_soon()
        sim[node].update(src=spare)
        assert alive(reference) == [True] or gate.opened.is_set()
        assert sim.read(a).tolist() == FIRST.tolist()
        assert alive(reference) == [False]


def test_a_refused_update_in_flight_keeps_its_new_array_until_that_is_written():
    g, gate, refused = ng.Graph(), Gate(), ng.Graph()
    g.callback(gate)
    node, array = g.embed(ng.Graph()), refused.zeros(4)
    refused.capture(print, array)
    with g.instantiate("cpu") as sim:
        sim.start()
        with pytest.raises(ng.GraphError, match="capture"):
            sim[node].update(child=refused)
        memory = weakref.ref(sim._state.machine.owned[unwrap(array).storage])
        del refused, array
        kept = alive(memory)
        gate.opened.set()
        sim.synchronize()
        assert kept + alive(memory) == [True, False]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_run_in_flight_ends_before_its_executable_goes(device, ending):
    g, gate, out = ng.Graph(), Gate(), np.zeros(4)
    g.callback(gate)
    g.copy(out, g.array(FIRST))
    sim = g.instantiate(device)
    sim.start()
    gate.open_soon()
    if ending == "close":
        sim.close()
    del sim, g
    gc.collect()
    assert out.tolist() == FIRST.tolist()


def census():
    """Count the live objects of numgraph's own classes. Each driver object and allocation is one."""
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    return Counter({kind: n for kind, n in kinds.items() if str(kind.__module__).startswith("numgraph")})


def check_flat(cycle, times):
    for _ in range(5):
        cycle()
    before, objects = census(), len(gc.get_objects())
    for _ in range(times):
        cycle()
    grown = census() - before
    assert not grown
    assert len(gc.get_objects()) - objects < times // 2


def test_updates_with_fresh_arrays_leave_memory_flat(device):
    g = ng.Graph()
    a = g.zeros(4)
    node = g.copy(a, callers_array(device))
    with g.instantiate(device) as sim:
        check_flat(lambda: sim[node].update(src=callers_array(device)), 2000)
        sim.run()
        assert sim.read(a).tolist() == FIRST.tolist()


def test_cycles_of_instantiate_and_close_leave_memory_flat(device):
    g, a, _ = adding()
    g.copy(g.allocate(4, np.float64), a)
    g.callback(len, a)
    runs = iter([True] * 20)

    def cycle():
        with g.instantiate(device) as sim:
            if next(runs, False):
                sim.run()

    check_flat(cycle, 400)


@pytest.mark.gpu
def test_the_driver_keeps_no_more_for_allocation_nodes_after_many_runs_and_executables():
    g = ng.Graph()
    g.fill(g.allocate(2**24, np.uint8), 1)

    def reserved_after(cycles):
        for _ in range(cycles):
            with g.instantiate("cuda") as sim:
                for _ in range(5):
                    sim.run()
        kind = cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
        code, value = cu.cuDeviceGetGraphMemAttribute(cu.CUdevice(cuda.get_current_device().id), kind)
        assert not code
        return int(value)

    assert reserved_after(1) >= reserved_after(20)


def test_close_releases_at_once_with_no_help_from_the_collector(device):
    g, a, node = adding()
    g.callback(len, a)
    sim = g.instantiate(device)
    sim.run()
    sim[node].update(kernel=scale)
    memory = weakref.ref(sim._state.machine.owned[unwrap(a).storage])
    gc.disable()
    try:
        sim.close()
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.child
def test_exit_with_live_graphs_neither_hangs_nor_crashes(device):
    done = run_script(f"""
        import time
        from small_kernels import WARP, add, adding

        g, a, _ = adding()
        g.copy(g.allocate(4, "f8"), a)
        idle = g.instantiate({device!r})
        view = idle.view("a")
        for _ in g.loop(20_000):
            g.launch(add, WARP, a, 1.0)
        busy = g.instantiate({device!r})
        g.callback(lambda: time.sleep(0.2))
        calling = g.instantiate({device!r})
        for _ in range(3):
            busy.start()
            calling.start()
    """)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


def test_on_the_cpu_a_stray_index_is_reported_and_the_executable_goes_on():
    def stray(a, i):
        a[i] = 1

    g = ng.Graph()
    g.launch(stray, ng.LaunchConfig(1, 1), g.zeros(4, name="a"), g.param("i", 2**40))
    with g.instantiate("cpu") as sim:
        with pytest.raises(ng.DeviceError, match=f"index {2**40} .* kernel 'stray'"):
            sim.run()
        sim.run(i=1)
        assert sim.read("a").tolist() == [0, 1, 0, 0]


@pytest.mark.gpu
@pytest.mark.child
def test_after_a_kernel_fault_every_error_says_that_the_process_must_restart():
    # A trap ends this process's context only. A stray address could also disturb others on the GPU.
    done = run_script("""
        from numba import cuda
        import numgraph as ng

        trap = cuda.declare_device("trap", "int32()", abi="c")
        source = 'extern "C" __device__ int trap() { __trap(); return 0; }'

        def faulty(a):
            a[0] = trap()

        g = ng.Graph()
        g.launch(ng.compile(faulty, "void(float64[::1])", link=[source]), ng.LaunchConfig(1, 1), g.zeros(1))
        sim = g.instantiate("cuda")
        for call in (sim.run, sim.run, lambda: g.instantiate("cuda"), sim.close):
            try:
                call()
            except ng.DeviceError as error:
                print(error)
    """)
    assert (done.returncode, done.stdout.count("the process must restart")) == (0, 4), (
        done.stdout + done.stderr
    )
