from numgraph._kernel.code import Code, Options

__all__ = ["Code", "Options"]
