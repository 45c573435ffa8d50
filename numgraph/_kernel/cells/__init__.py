"""Stencil kernels, seen as what they do to each cell of a lattice, and as code for a patch of cells."""
