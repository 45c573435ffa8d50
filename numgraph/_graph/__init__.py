"""The description of a graph: arrays, expressions, nodes, edges and loops."""
