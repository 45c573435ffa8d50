"""A kernel's `print`, on the host."""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any

from numgraph._llvm.passes import add_host_function

_ARGUMENT = {"lld": ctypes.c_int64, "llu": ctypes.c_uint64, "f": ctypes.c_double, "s": ctypes.c_char_p}
_ARGUMENT |= {"d": ctypes.c_int32, "u": ctypes.c_uint32}


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
def vprintf(template: bytes, address: int) -> int:
    """Do what CUDA's `vprintf` does: the arguments lie at `address`, each at its natural alignment."""

    def formatted(match: re.Match[str]) -> str:
        nonlocal address
        kind: Any = _ARGUMENT[match[1]]
        address += -address % ctypes.sizeof(kind)
        value = kind.from_address(address).value
        address += ctypes.sizeof(kind)
        return value.decode() if isinstance(value, bytes) else f"{value:f}" if match[1] == "f" else str(value)

    sys.stdout.write(re.sub(f"%({'|'.join(_ARGUMENT)})", formatted, template.decode()))
    return 0


NAME = "numgraph_vprintf"
add_host_function(NAME, ctypes.cast(vprintf, ctypes.c_void_p).value or 0)
