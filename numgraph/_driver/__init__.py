"""The CUDA driver, and the streams, events and arrays of the libraries that use it."""
