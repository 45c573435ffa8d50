"""A sweep into a store that can be made to die part of the way: `stored_sweep.py STORE DEVICE HOW`."""

import os
import resource
import signal
import sys

import numpy as np
from sweep_models import shifting

import numgraph as ng

OFFSETS = np.arange(24.0)
seen = []
plan = {}


def die(how):
    if how == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
    else:
        os.kill(os.getpid(), getattr(signal, how))


def summarise(point):
    seen.append(point["u"][0])
    if plan and len(seen) == 10:
        die(plan["how"])
    return {"u": point["u"], "whole": int(point["u"][0]), "odd": point["u"][0] % 2 == 1}


def run(store, device):
    points = {"gain": 1.0, "offset": OFFSETS}
    return ng.sweep(shifting(), points, "u", device=device, strategy="update", post=summarise, store=store)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    plan["how"] = sys.argv[3]
    run(*sys.argv[1:3])
