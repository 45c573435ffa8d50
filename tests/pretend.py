"""`--pretend`: both devices plan and round as another card does, and a Hopper GPU runs that card's PTX.

All of numgraph and of NVVM then work for the other generation. Only the last step, from PTX to machine code,
is Hopper's. Processes that a test starts do not pretend.
"""

import dataclasses
import functools
import re

from numba.cuda import codegen
from numba.cuda.cudadrv import driver

from numgraph._cpu import device as cpu
from numgraph._cuda import device, kernels, resources
from numgraph._kernel import linker
from numgraph._kernel.code import Options
from numgraph._kernel.entry import Binary, link_entry, symbol_of
from numgraph._kernel.pieces import Piece

HOST = "sm_90a"
#: The targets of all the PTX that has been assembled for Hopper in this process.
targets = set()
#: What the CPU device takes from a GPU.
_BORROWED = "arch", "most_shared", "most_in_cluster", "registers", "most_blocks", "reserved_shared", "rates"


def for_hopper(ptx):
    """Split PTX into its modules, and change the target of each."""
    targets.update(name.decode() for name in re.findall(rb"(?m)^\.target (sm_\w+)", ptx))
    ptx = re.sub(rb"(?m)^\.target sm_\w+", b".target " + HOST.encode(), ptx.replace(b"\0", b""))
    return re.split(rb"(?m)^(?=\.version )", ptx)[1:]


def assembled(stub, arch):
    """Stand in for `build_entry`: compile for `arch` as far as PTX, and assemble that for Hopper."""
    code, symbol = stub.code, symbol_of(stub)
    pieces = [Piece("ptx", symbol, module) for module in for_hopper(link_entry(stub, arch, "ptx").data)]
    others = linker.pieces_of(code) if code else []
    pieces += [piece for piece in others if piece.kind not in ("cu", "ltoir", "ptx")]
    cubin, log = linker.link(symbol, [], pieces, HOST, code.options if code else Options())
    return Binary(cubin, symbol, log)


def numbas_cubin(library, card, otherwise):
    """Do the same for a plain launch, which is the reference of many tests."""
    if not library._lto or library.needs_cudadevrt or library._linking_files:
        return otherwise()
    ptx = library.get_lto_ptx(cc=(*card.capability, "a" * (card.capability >= (9, 0))))
    assembler = driver._Linker(max_registers=library._max_registers, cc=(9, 0, "a"), lto=False)
    for module in for_hopper(ptx.encode()):
        assembler.add_ptx(module)
    return assembler.complete()


def pretend(card, patch):
    """Call this before a device is opened. `patch` is a `pytest.MonkeyPatch`."""
    attribute, cpu_limits = device.CudaDevice.attribute, cpu._limits
    get_cubin, borrowed = codegen.CUDACodeLibrary.get_cubin, {n: getattr(card.limits, n) for n in _BORROWED}

    def published(self, name):
        return card.attributes[name] if name in card.attributes else attribute(self, name)

    def cubin(self, cc=None):
        return numbas_cubin(self, card, functools.partial(get_cubin, self, cc))

    patch.setattr(device.CudaDevice, "attribute", published)
    for module in (device, kernels, resources):
        patch.setattr(module, "build_entry", assembled)
    patch.setattr(cpu, "_limits", lambda cores: dataclasses.replace(cpu_limits(cores), **borrowed))
    patch.setattr(codegen.CUDACodeLibrary, "get_cubin", cubin)
