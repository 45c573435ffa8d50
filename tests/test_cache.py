"""The compile cache: never stale, never trusted, and bounded."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda
from scripts import run_script
from small_kernels import SIGNATURE, result

import numgraph as ng
from numgraph._cpu import runner
from numgraph._kernel import cache, linker
from numgraph._kernel.entry import build_entry, link_entry

KERNEL = 'extern "C" __global__ void k(int* a) { *a = 1; }'
OFFSET = 1.0


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMGRAPH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*"))


def test_a_second_process_skips_nvvm_and_nvjitlink(folder):
    source = """
        import hashlib, os
        from small_kernels import SIGNATURE, add, ng
        from numgraph._kernel import linker
        if os.environ["WARM"]:
            del linker._run_linker, linker.toolkit.compile_ir
        print(hashlib.sha256(ng.compile(add, SIGNATURE, arch="sm_90").cubin).hexdigest())
    """
    cold, warm = (run_script(source, WARM=warm) for warm in ("", "1"))
    assert cold.returncode == warm.returncode == 0, cold.stderr + warm.stderr
    assert cold.stdout == warm.stdout


def test_an_edited_global_closure_or_device_function_never_gets_stale_code(device, monkeypatch):
    table = np.array([10.0])

    helper = cuda.jit(device=True)(lambda: OFFSET)

    @cuda.jit
    def kernel(a):
        a[0] = helper() + table[0]

    def value():
        g = ng.Graph()
        g.launch(kernel, ng.LaunchConfig(1, 1), g.zeros(1, name="a"))
        return result(g, device)[0]

    assert value() == 11
    monkeypatch.setattr(sys.modules[__name__], "OFFSET", 2.0)
    assert value() == 12
    table[0] = 20
    assert value() == 22
    helper = cuda.jit(device=True)(lambda: -OFFSET)
    assert value() == 18


@cuda.jit
def add_double_add(a, b):
    i = cuda.grid(1)
    a[i] += 1
    b[i] *= 2
    a[i] += 1


def test_arrays_that_overlap_never_get_the_code_for_arrays_that_do_not(device, monkeypatch):
    stubs, build = [], runner.build_launcher
    monkeypatch.setattr(runner, "build_launcher", lambda stub, arch: stubs.append(stub) or build(stub, arch))
    for overlapping, expected in [(False, 4), (True, 9)]:
        with ng.Graph() as g:
            a, b = g.zeros(4097, name="a"), g.zeros(4097)
            for _ in range(2):
                add_double_add[32, 128](a[:4096], a if overlapping else b)
        assert result(g, device)[:4096] == [expected] * 4096
    # The CPU device makes no use of what a GPU's compiler is told about overlaps.
    for stub in stubs:
        assert build_entry(stub, "sm_90").cubin == link_entry(stub, "sm_90", "cubin").data


def test_an_edited_linked_file_or_its_header_never_gets_stale_code(tmp_path):
    constant = cuda.declare_device("constant", "int32()", abi="c")

    def kernel(a, x):
        a.view(np.int32)[0] = constant()

    path, header = tmp_path / "constant.cu", tmp_path / "value.h"
    for value, extra in [(1000, 1), (1000, 2), (2000, 2)]:
        header.write_text(f"#define VALUE {value}\n")
        path.write_text(
            f'#include "value.h"\nextern "C" __device__ int constant() {{ return VALUE + {extra}; }}'
        )
        assert f" {value + extra};" in ng.compile(kernel, SIGNATURE, arch="sm_90", link=[path]).ptx


def test_architecture_and_toolchain_are_part_of_the_key(folder, monkeypatch):
    for arch in ("sm_90", "sm_90", "sm_80"):
        ng.link(KERNEL, arch=arch)
    assert len(entries(folder)) == 2
    monkeypatch.setattr(linker, "version", lambda: (99, 0))
    ng.link(KERNEL, arch="sm_90")
    assert len(entries(folder)) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cubin = ng.link(KERNEL, arch="sm_90").cubin
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert ng.link(KERNEL, arch="sm_90").cubin == cubin
    assert entry.read_bytes().endswith(cubin)


def test_an_entry_under_another_key_is_not_believed(folder):
    cache.fetch("one", lambda: b"first")
    entries(folder)[0].rename(folder / "other.ngc")
    assert cache.fetch("other", lambda: b"second") == b"second"


def test_the_variable_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMGRAPH_CACHE", "off")
    assert [cache.fetch("key", build) for build in (lambda: b"1", lambda: b"2")] == [b"1", b"2"]
    assert not entries(tmp_path)


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert cache.fetch("key", lambda: b"built") == b"built"


def test_the_size_is_bounded_and_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("NUMGRAPH_CACHE_MB", "0.1")
    folder.mkdir()
    (folder / "notes.txt").write_text("not the cache's")
    for n in range(40):
        cache.fetch(str(n), lambda: bytes(10_000))
        os.utime(folder / f"{n}.ngc", (n, n))
        cache.fetch("0", pytest.fail)
        assert sum(path.stat().st_size for path in entries(folder)) <= 0.1 * 2**20
    assert {"0.ngc", "39.ngc", "notes.txt"} <= {path.name for path in entries(folder)}


def test_writers_that_race_never_see_part_of_an_entry(folder, monkeypatch):
    monkeypatch.setenv("NUMGRAPH_CACHE_MB", "0.3")

    def agrees(n):
        payload = bytes([n % 5]) * 100_000
        return cache.fetch(str(n % 5), lambda: payload) == payload

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(300)))
    assert not list(folder.glob("draft-*"))
