"""From a Numba kernel to a cubin: IR, generated entries, nvJitLink and the cache."""
