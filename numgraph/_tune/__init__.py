"""The autotuner: the space, the search, the evaluation of candidates, and the report."""
