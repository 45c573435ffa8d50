"""The "resident" strategy: a whole program as one kernel, with a point's state in one block."""
