"""`ng.link`, and device code linked into kernels."""

import pickle
import re
import shutil
import subprocess

import pytest
from cuda.core import Program, ProgramOptions
from numba import cuda
from small_kernels import FIRST, SIGNATURE, WARP, result

import numgraph as ng
from numgraph._kernel import linker

SHIFT = 'extern "C" __device__ double shift(double x) { return x + 1.5; }'
CALLER = """
extern "C" __device__ double shift(double);
extern "C" __global__ void caller(double* a) { a[0] = shift(a[0]); }
"""
#: 1.5, as PTX writes it.
CONSTANT = "0d3FF8000000000000"
PTX = f"""
.version 8.0
.target sm_75
.address_size 64
.visible .func (.param .b64 result) shift(.param .b64 x) {{
    .reg .f64 value;
    ld.param.f64 value, [x];
    add.f64 value, value, {CONSTANT};
    st.param.f64 [result], value;
    ret;
}}
"""

shift = cuda.declare_device("shift", "float64(float64)", abi="c")
incremental = pytest.mark.skipif(
    linker.version() < linker.INCREMENTAL_VERSION, reason="needs an nvJitLink with incremental links"
)


def shifted(a, x):
    i = cuda.grid(1)
    if i < a.size:
        a[i] = shift(a[i])


def object_code(kind, arch):
    options = ProgramOptions(
        arch=arch, relocatable_device_code=True, link_time_optimization=kind == "ltoir" or None
    )
    return Program(SHIFT, "c++", options).compile(kind)


def shift_as(form, arch, folder):
    if form in ("source", "CUSource"):
        return SHIFT if form == "source" else cuda.CUSource(SHIFT)
    if form == "ptx":
        return PTX
    if form in ("ltoir", "cubin"):
        return bytes(object_code(form, arch).code)
    if form == "ObjectCode":
        return object_code("ltoir", arch)
    (folder / "shift.cu").write_text(SHIFT)
    if form != ".cu":
        if not (shutil.which("nvcc") and shutil.which("ar")):
            pytest.skip("needs nvcc and ar")
        subprocess.run(["nvcc", f"-arch={arch}", "-dc", "shift.cu"], cwd=folder, check=True)
        subprocess.run(["ar", "rcs", "shift.a", "shift.o"], cwd=folder, check=True)
    return folder / f"shift{form}"


FORMS = ["source", "CUSource", ".cu", "ltoir", "ObjectCode", "ptx", "cubin", ".o", ".a"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_code_links_and_those_with_lto_are_inlined(form, tmp_path):
    kernel = ng.compile(shifted, SIGNATURE, arch="sm_90", link=[shift_as(form, "sm_90", tmp_path)])
    assert kernel.cubin.startswith(b"\x7fELF")
    inlined = CONSTANT in kernel.ptx and not re.search(r"\bcall\b", kernel.ptx)
    assert inlined == (FORMS.index(form) < FORMS.index("ptx"))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["source", "ltoir", "ptx", "cubin", ".a"])
def test_linked_code_runs(form, tmp_path):
    arch = "sm_{}{}".format(*cuda.get_current_device().compute_capability)
    g = ng.Graph()
    kernel = ng.compile(shifted, SIGNATURE, link=[shift_as(form, arch, tmp_path)])
    g.launch(kernel, WARP, g.array(FIRST, name="a"), 0.0)
    assert result(g, "cuda") == (FIRST + 1.5).tolist()


def test_the_decorators_link_holds():
    kernel = cuda.jit(link=[cuda.CUSource(SHIFT)])(shifted)
    assert CONSTANT in ng.compile(kernel, SIGNATURE, arch="sm_90").ptx


def test_the_cpu_refuses_linked_code_by_name():
    g = ng.Graph()
    g.launch(ng.compile(shifted, SIGNATURE, arch="sm_90", link=[SHIFT]), WARP, g.zeros(4), 0.0)
    with pytest.raises(ng.Error, match="shifted"):
        g.instantiate("cpu")


def test_a_link_of_cpp_alone_gives_a_cubin_and_can_be_pickled():
    linked = pickle.loads(pickle.dumps(ng.link(CALLER, SHIFT, arch="sm_90")))
    assert (linked.kind, linked.cubin[:4]) == ("cubin", b"\x7fELF")
    assert CONSTANT in linked.ptx and not re.search(r"\bcall\b", linked.ptx)


def test_a_complete_link_can_be_an_input_again():
    library = ng.link(SHIFT, arch="sm_90")
    assert CONSTANT in ng.link(CALLER, library, arch="sm_90").ptx


@incremental
def test_an_incremental_link_stays_lto_ir_and_is_inlined_later():
    partial = ng.link(CALLER, arch="sm_90", incremental=True)
    assert partial.kind == "ltoir" and not hasattr(partial, "cubin")
    whole = ng.link(ng.link(partial, SHIFT, arch="sm_90", incremental=True), arch="sm_90")
    assert CONSTANT in whole.ptx and not re.search(r"\bcall\b", whole.ptx)
    library = ng.link(SHIFT, arch="sm_90", incremental=True)
    assert CONSTANT in ng.compile(shifted, SIGNATURE, arch="sm_90", link=[library]).ptx


@incremental
def test_machine_code_waits_beside_an_incremental_link():
    partial = ng.link(CALLER, object_code("cubin", "sm_90"), arch="sm_90", incremental=True)
    assert b"shift" in ng.link(partial, arch="sm_90").cubin


def test_an_older_linker_gets_an_error_that_names_the_version(monkeypatch):
    monkeypatch.setattr(linker, "version", lambda: (13, 0))
    with pytest.raises(ng.CompileError, match=r"needs nvJitLink 13\.3.*this is nvJitLink 13\.0"):
        ng.link(SHIFT, arch="sm_90", incremental=True)


def test_link_errors_carry_the_log_with_readable_names():
    with pytest.raises(ng.CompileError, match=r"(?s)'shifted'.*(Undefined|Unresolved) .* 'shift'"):
        ng.compile(shifted, SIGNATURE, arch="sm_90")
    source = "__device__ float absent(float, int); __global__ void k(float* a) { *a = absent(*a, 1); }"
    with pytest.raises(ng.CompileError, match=r"absent\(float, int\)"):
        ng.link(source, arch="sm_90")
    with pytest.raises(ng.CompileError, match='"nonsense" is undefined'):
        ng.link("__device__ int f() { return nonsense; }", arch="sm_90")


@pytest.mark.parametrize("code", ["absent.cu", "notes.txt", "", b"", b"\0\1\2"])
def test_what_is_no_device_code_is_refused(code):
    with pytest.raises(ValueError, match=r"cannot link|not CUDA"):
        ng.link(code, arch="sm_90")


@pytest.mark.parametrize("kind", ["cubin", "ltoir", "ptx"])
def test_truncated_code_is_an_error(kind):
    code = shift_as(kind, "sm_90", None)
    with pytest.raises((ng.CompileError, ValueError)):
        ng.link(CALLER, code[: len(code) * 3 // 4], arch="sm_90")
