"""Chooses a device by its name."""

from __future__ import annotations

import re
from typing import Any

from numgraph import _checks as check
from numgraph._cpu.device import CPU
from numgraph._cuda.device import open_cuda
from numgraph._driver.context import NoDeviceError
from numgraph._errors import warn
from numgraph._run.device import Device

_warned = False


def open_device(name: Any) -> Device:
    if name is None:
        try:
            return open_cuda(None)
        except NoDeviceError as error:
            global _warned
            if not _warned:
                _warned = True
                message = f"{error}, so numgraph runs on the CPU. Pass device='cpu' to choose that."
                warn(message)
            return CPU
    if check.text(name, "device") == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if match is None:
        raise ValueError(f"device must be 'cuda', 'cuda:<number>' or 'cpu', not {name!r}")
    return open_cuda(None if match[1] is None else int(match[1]))
