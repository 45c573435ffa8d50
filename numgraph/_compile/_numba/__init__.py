"""Every use of Numba's internals. Nothing outside this package imports them."""
