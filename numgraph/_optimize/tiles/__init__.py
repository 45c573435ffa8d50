"""Time tiles: a block loads a part of the lattice, and takes several passes of a loop on the chip."""
