"""Link Numba CUDA kernels into CUDA graphs, and sweep their parameters."""

from numgraph._compile.kernel import Kernel, Linked, compile, link
from numgraph._config import LaunchConfig
from numgraph._errors import CompileError, DeviceError, Error, GraphError
from numgraph._graph.arrays import Array
from numgraph._graph.current import current_graph
from numgraph._graph.expr import Expr, Param
from numgraph._graph.graph import Graph
from numgraph._graph.nodes import Node
from numgraph._run.executable import Executable
from numgraph._sweep.sweep import Sweep, sweep
from numgraph._tune.tune import tune
from numgraph._tune.tuning import Tuning
from numgraph._version import __version__

__all__ = [
    "Array",
    "CompileError",
    "DeviceError",
    "Error",
    "Executable",
    "Expr",
    "Graph",
    "GraphError",
    "Kernel",
    "LaunchConfig",
    "Linked",
    "Node",
    "Param",
    "Sweep",
    "Tuning",
    "__version__",
    "compile",
    "current_graph",
    "link",
    "sweep",
    "tune",
]
