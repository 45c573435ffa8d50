"""The immutable description of a graph, and its saved identity."""
