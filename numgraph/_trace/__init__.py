"""All that is mutable while a graph is built: the builder, loops, Python's frames and other libraries."""
