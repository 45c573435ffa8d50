"""Parameter sweeps: points, strategies and results."""
