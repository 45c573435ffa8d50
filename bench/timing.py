"""Wall-clock timing, for the peers and for figures that are no race."""

import statistics
import time


def median_seconds(function, rounds):
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def medians_in_turn(functions, rounds):
    """Time the functions in turn, so that a drift of the clock rate meets them all."""
    times = [
        {name: median_seconds(function, 1) for name, function in functions.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(row[name] for row in times) for name in functions}


def shown(seconds):
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"
