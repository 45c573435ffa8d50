"""The CUDA device. Nothing outside this package calls the driver."""
