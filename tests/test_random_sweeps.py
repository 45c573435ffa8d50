"""Random graphs, swept: every strategy gives what sequential NumPy gives at each point."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import ARRAYS, InGraph, InNumpy, first_contents, program

import numgraph as ng

NAMES = [f"a{n}" for n in range(ARRAYS)]
VALUES = [3, 0, 8, 1, 5]


@pytest.mark.filterwarnings("ignore:no node uses")
@pytest.mark.parametrize("strategy", ["update", "batch", "resident"])
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32))
def test_a_swept_random_graph_equals_numpy(device, strategy, seed):
    statements, built = program(seed), InGraph()
    built.run(statements)
    result = ng.sweep(built.g, {"p": VALUES}, NAMES, device=device, strategy=strategy)
    for n, value in enumerate(VALUES):
        expected = InNumpy(first_contents(), value)
        expected.run(statements)
        np.testing.assert_array_equal([result[name][n] for name in NAMES], expected.arrays)
