"""Tuning and profiling: the space, the search, measurement and the report."""
