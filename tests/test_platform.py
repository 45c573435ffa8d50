"""What numgraph assumes of the driver: its default streams, forks, and errors that end a context."""

import pytest
from cuda.bindings import driver as cu
from scripts import run_script

from numgraph._driver.calls import error_for

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Grid size")


@pytest.mark.gpu
@pytest.mark.child
def test_a_run_is_ordered_with_a_threads_own_default_stream_and_a_fork_is_refused():
    script = """
        import multiprocessing, numpy as np
        from numba import cuda
        from small_kernels import adding, twice
        import numgraph as ng
        ng._frontends.numba.compiler.contexts()

        @cuda.jit
        def slowly_add(u):
            for _ in range(200):
                cuda.nanosleep(1_000_000)
            u[0] += 5

        u, out = cuda.to_device(np.zeros(1)), cuda.to_device(np.zeros(1))
        twice[1, 1](out, u)
        with ng.Graph() as g:
            twice[1, 1](out, u)
            slowly_add[1, 1](out)
        sim = g.instantiate("cuda")
        slowly_add[1, 1](u)
        sim.start()
        twice[1, 1](u, out)
        print(u[0], flush=True)

        def child():
            try:
                print(adding()[0].instantiate().device, flush=True)
            except ng.DeviceError as error:
                print("fork" in str(error), flush=True)

        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
    """
    done = run_script(script, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1")
    assert done.stdout.split() == ["30.0", "True"], done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("code", "cause"),
    [(702, "watchdog"), (721, "kernel faulted"), (226, "driver"), (810, "driver"), (911, "driver")],
)
def test_errors_that_end_the_context(code, cause):
    message = str(error_for(cu.CUresult(code), "the run"))
    assert cause in message and "must restart" in message
