"""Runs Python source in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def _python(source, **environment):
    tests = Path(__file__).parent
    paths = [str(tests.parent), str(tests), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "args": [sys.executable, "-c", textwrap.dedent(source)],
        "env": os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }


def run_script(source, timeout=120, **environment):
    """Run Python source in a new process that can import numgraph and the tests' modules."""
    return subprocess.run(**_python(source, **environment), timeout=timeout)


def start_script(source):
    return subprocess.Popen(**_python(source))


def printed_by(source):
    done = run_script(source)
    assert done.returncode == 0, done.stderr
    return done.stdout
