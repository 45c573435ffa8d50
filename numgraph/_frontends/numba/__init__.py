"""numba-cuda as a front end."""
