"""Fixtures that every test shares. A test that takes `device` runs on each device that is present."""

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from numba import cuda

pytest.register_assert_rewrite("two_ways")
HAS_GPU = cuda.is_available()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--pretend",
        choices=["sm_75", "sm_100"],
        help="plan with the limits of this generation's card, and run its PTX on a Hopper GPU",
    )
    parser.addoption(
        "--every-architecture",
        action="store_true",
        help="link every simulation by every route for every card, and not just a sample; -k does so too",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --every-architecture or -k")
    config.addinivalue_line("markers", "pretending: runs only with --pretend")
    if arch := config.getoption("--pretend"):
        from cards import CARDS
        from pretend import pretend

        if HAS_GPU and cuda.gpus[0].compute_capability != (9, 0):
            raise pytest.UsageError("--pretend needs a Hopper GPU, or none at all")
        pretend(CARDS[arch], patch := pytest.MonkeyPatch())
        config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(config, items):
    wanted = {
        "exhaustive": config.getoption("--every-architecture") or config.getoption("keyword"),
        "pretending": config.getoption("--pretend"),
    }
    left_out = {item for item in items for mark in item.iter_markers() if not wanted.get(mark.name, True)}
    if left_out:
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and this machine has none"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the suite out of the user's compile cache. Parallel workers share one folder."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "NUMGRAPH_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell starts its background jobs with SIGINT ignored, and tests of Ctrl-C would then never end."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Collect garbage less often, and without searching all that Numba has compiled for earlier files."""
    gc.set_threshold(20_000)
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def plain_numba():
    """Let plain Numba launches, the tests' reference, compile under NumPy 2.5 too."""
    from numgraph._frontends.numba.compiler import contexts

    contexts()


@pytest.fixture(autouse=True)
def _plain_numba_on_the_gpu(request):
    if "gpu" in request.keywords:
        request.getfixturevalue("plain_numba")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
