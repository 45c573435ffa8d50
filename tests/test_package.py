"""The package as a newcomer meets it: its names, its import, its self-check and its limits."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
from scripts import printed_by

import numgraph as ng
from numgraph import __main__ as self_check
from numgraph._kernel import linker

NODE = "*, after=(), name=None"
SWEEP = "*, device=None, strategy='auto', tuning=None, specialize=True, post=None, store=None, client=None"
REDUCTIONS = ("sum", "min", "max", "mean", "any", "all")
SIGNATURES = {
    "compile": "func, signature, *, arch=None, link=(), **options",
    "link": "*inputs, arch=None, incremental=False",
    "current_graph": "",
    "loop": "start, stop=Ellipsis, step=1, *, until=None, count=None, met=None, name=None",
    "cond": "condition, then, otherwise=None",
    "variable": "value, name=None",
    "callback": "fn, /, *args, **keywords",
    "require": "condition, message",
    "Graph.require": f"condition, message, {NODE}",
    "LaunchConfig": "grid, block, *, shared_memory=0, priority=None, cluster=None, cluster_policy=None, "
    "cooperative=False",
    "LaunchConfig.cover": "extent, block=None, **same",
    "Graph.param": "name, default",
    "Graph.array": "data, name=None",
    "Graph.zeros": "shape, dtype=<class 'numpy.float64'>, name=None",
    "Graph.bind": "array, name=None",
    "Graph.random_states": "n, seed, subsequence_start=0, name=None",
    "Graph.launch": "kernel, config, *args, after=(), name=None",
    "Graph.fill": f"dst, value, {NODE}",
    "Graph.copy": f"dst, src, {NODE}",
    "Graph.swap": f"a, b, {NODE}",
    "Graph.reduce": f"op, src, out, axis=None, {NODE}",
    "Graph.allocate": "shape, dtype, *, device=None, memory_type='device', peer_access=None, after=(), "
    "name=None",
    "Graph.free": f"array, {NODE}",
    "Graph.loop": "start, stop=Ellipsis, step=1, *, until=None, count=None, met=None, after=(), name=None",
    "Graph.when": f"cond, {NODE}",
    "Graph.otherwise": "",
    "Graph.switch": f"expr, {NODE}",
    "Graph.callback": "fn, *arrays, after=(), name=None",
    "Graph.capture": "fn, *arrays, after=(), name=None",
    "Graph.record": f"event, {NODE}",
    "Graph.wait": f"event, {NODE}",
    "Graph.embed": f"child, {NODE}",
    "Graph.join": "*nodes, after=(), name=None",
    "Graph.to_dot": "",
    "Graph.instantiate": "device=None, *, tuning=None, specialize=True, device_launch=False, "
    "checks=False, optimize=True, progress=None",
    "Node.update": "**changes",
    "Node.destroy": "",
    "Executable.run": "**params",
    "Executable.start": "stream=None",
    "Executable.synchronize": "",
    "Executable.stop": "",
    "Executable.resume": "",
    "Executable.save": "path",
    "Executable.load": "path",
    "Executable.update": "graph=Ellipsis, /, **params",
    "Executable.read": "array_or_name",
    "Executable.write": "array_or_name, data",
    "Executable.view": "array_or_name",
    "Executable.rebind": "old, new",
    "Executable.reset": "",
    "Executable.profile": "",
    "Executable.explain": "",
    "Executable.close": "",
    "sweep": f"model, points, outputs, {SWEEP}, progress=None, checks=False, optimize=True",
    "Sweep": f"model, outputs, {SWEEP}, progress=None, checks=False, optimize=True",
    "Sweep.close": "",
    "tune": "model, space=None, *, points=None, outputs=None, rtol=0.0, atol=0.0, budget=30.0, device=None, "
    "progress=None",
    "Tuning.plot": "ax=None",
    "ExecutableNode.update": "**changes",
    "SwitchNode.case": "value",
    "SwitchNode.default": "",
    "Expr.astype": "dtype",
    "Array.copy_to_device": "ary, stream=0",
    "Array.copy_to_host": "ary=None, stream=0",
    "Array.reshape": "*shape",
    "Array.view": "dtype",
    "Value.reshape": "*shape, order='C'",
    "Value.flatten": "",
    "Value.copy": "",
    **{
        f"{owner}.{method}": parameters
        for owner in ("Array", "Value")
        for method, parameters in {
            **dict.fromkeys(REDUCTIONS, "axis=None, *, keepdims=False, out=None, **more"),
            "clip": "min=None, max=None, out=None",
            "astype": "dtype",
            "transpose": "*axes",
            "ravel": "",
            "conj": "",
        }.items()
    },
    "Tuning.to_t4": "path",
    "Tuning.save": "path",
    "Tuning.load": "path",
}
TYPES = (
    "Array Expr Param Node Graph Executable Kernel Linked Tuning Error CompileError GraphError DeviceError "
    "LoopNode WhenNode SwitchNode ExecutableNode View Value"
)
OF_NODES = "name kind operands pred succ update destroy"
OF_VALUES = "sum min max mean any all clip astype real imag conj"
MEMBERS = {
    "Array": "shape strides dtype ndim size itemsize nbytes name T transpose reshape ravel view "
    f"copy_to_device copy_to_host {OF_VALUES}",
    "Value": f"shape dtype ndim size T transpose reshape ravel flatten copy {OF_VALUES}",
    "Expr": "dtype weak astype real imag",
    "Param": "dtype weak astype real imag name default",
    "Node": OF_NODES,
    "LoopNode": OF_NODES,
    "WhenNode": OF_NODES,
    "SwitchNode": f"{OF_NODES} case default",
    "ExecutableNode": "update enabled handles",
    "View": "shape strides dtype",
}
#: What the other classes have besides the methods in `SIGNATURES`.
PROPERTIES = {
    "Graph": "nodes edges",
    "Executable": "params paused handle graph_handle",
    "LaunchConfig": "automatic threads",
    "Kernel": "ptx",
    "Linked": "cubin ptx",
    "Sweep": "",
    "Tuning": "trials",
}


def test_the_public_names():
    expected = {*TYPES.split(), "__version__", *(name.partition(".")[0] for name in SIGNATURES)}
    assert set(ng.__all__) == expected
    assert {name for name in vars(ng) if not name.startswith("_")} <= expected


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_public_signatures(name):
    owner, _, member = name.partition(".")
    function = getattr(getattr(ng, owner), member) if member else getattr(ng, owner)
    given = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])
    assert str(bare) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("name", PROPERTIES)
def test_the_public_members(name):
    methods = {key.partition(".")[2] for key in SIGNATURES if key.startswith(f"{name}.")}
    members = {member for member in dir(getattr(ng, name)) if member[0] != "_"}
    assert members == methods | set(PROPERTIES[name].split())


def test_public_calls_return_public_types_that_show_only_their_documented_members():
    g = ng.Graph()
    a, x = g.zeros(4), g.param("x", 1)
    copy, loop = g.copy(a, np.ones(4)), g.loop(2)
    returned = {"Array": [a, a[1:], a.T, *copy.operands.values()], "Param": [x], "Expr": [x + 1]}
    for t in loop:
        made = t, a[t], np.sqrt(t), np.where(t, x, 0), t.astype(float), t.imag
    returned["Expr"] += made
    returned["Value"] = [a + 1, np.sqrt(a), a.copy_to_host()]
    with g.when(x) as when, g.switch(x) as switch:
        pass
    with g.instantiate("cpu") as sim:
        returned |= {"ExecutableNode": [sim[copy]], "View": [sim.view(a)]}
    returned |= {"Node": [copy], "LoopNode": [loop], "WhenNode": [when], "SwitchNode": [switch]}
    assert returned.keys() == MEMBERS.keys()
    for name, values in returned.items():
        for value in values:
            assert (type(value), type(value).__name__) == (getattr(ng, name), name)
            assert {member for member in dir(value) if member[0] != "_"} == set(MEMBERS[name].split())
    assert copy.operands["dst"] is a


def test_importing_touches_no_gpu_and_no_extra():
    script = """
import sys
import numgraph
from numgraph._driver import context
heavy = {"xarray", "pandas", "matplotlib", "zarr", "dask", "distributed", "graphviz", "tqdm"}
print(sorted(heavy & sys.modules.keys()), context._context.cache_info().currsize > 0)
"""
    assert printed_by(script) == "[] False\n"


def test_the_self_check():
    report = subprocess.check_output([sys.executable, "-m", "numgraph"], text=True)
    assert f"numgraph           {ng.__version__}" in report
    assert "small run          right" in report


def test_the_self_check_names_an_extra_that_does_not_suit_the_driver():
    major = linker.version()[0]
    assert f"use the cu{major - 1} extra" in self_check._mismatch((major - 1, 4))
    assert self_check._mismatch((major + 1, 0)) == self_check._mismatch(None)
