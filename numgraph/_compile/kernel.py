from numgraph._kernel.kernel import Kernel, Linked

__all__ = ["Kernel", "Linked"]
