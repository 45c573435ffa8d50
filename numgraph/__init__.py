"""Link Numba CUDA kernels into CUDA graphs, and sweep their parameters."""

from numgraph._api.compile import compile, link
from numgraph._api.executable import Executable
from numgraph._api.graph import Graph
from numgraph._api.sweep import Sweep, sweep
from numgraph._api.tune import tune
from numgraph._config import LaunchConfig
from numgraph._errors import CompileError, DeviceError, Error, GraphError
from numgraph._graph.arrays import ArrayRef as Array
from numgraph._graph.expr import Parameter as Param
from numgraph._graph.expr import Term as Expr
from numgraph._kernel.kernel import Kernel, Linked
from numgraph._trace.current import current_graph
from numgraph._trace.nodes import Node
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
