"""The name under which tests/test_platform.py imports this."""

from numgraph._sweep.dask import gpu_ranks as _ranks  # noqa: F401
