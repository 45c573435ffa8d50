from numgraph._kernel.pieces import Piece

__all__ = ["Piece"]
