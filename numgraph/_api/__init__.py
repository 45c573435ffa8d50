"""The public classes and functions. Nothing else in the package imports this."""
