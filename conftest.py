"""Settings that every test folder shares."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_PATIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=32, derandomize=True, **_PATIENT)
settings.register_profile("long", max_examples=2000, derandomize=False, **_PATIENT)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--firefox", action="store_true", help="test the report page in Firefox")
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption(
        "--stand-in-gpu", action="store_true", help="run GPU tests on the stand-in for CuPy"
    )


def pytest_configure(config):
    # Compiled kernels go to a folder of this run's own, and not to the user's cache.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault(
        "HF_HOME",
        str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")),
    )
    os.environ["XDG_CACHE_HOME"] = cache.name
    # Child processes must import the same sources as the tests do.
    paths = [*map(str, config.getini("pythonpath")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if config.getoption("--require-gpu") and not _has_gpu():
        raise pytest.UsageError("--require-gpu: CuPy is missing or finds no GPU")


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("cuda"):
        is_rehearsal = item.config.getoption("--stand-in-gpu")
        if not (marker.kwargs.get("stand_in") if is_rehearsal else _has_gpu()):
            pytest.skip("needs an NVIDIA GPU and CuPy")


@pytest.fixture(scope="session", autouse=True)
def _stand_in_gpu(pytestconfig):
    if pytestconfig.getoption("--stand-in-gpu"):
        import fake_cupy

        with fake_cupy.installed():
            yield
    else:
        yield


@pytest.fixture(scope="session", autouse=True)
def _verified_passes():
    """Every tensor program is verified after each pass."""
    from gpu_vectorize._tensor import pipeline

    pipeline.VERIFIES = True


@pytest.fixture(scope="session")
def symlinks(tmp_path_factory):
    """Skips a test that makes symbolic links, where Windows forbids them or Wine ignores them."""
    link = tmp_path_factory.mktemp("links") / "link"
    with contextlib.suppress(OSError):
        link.symlink_to(__file__)
    if not link.is_symlink():
        pytest.skip("needs symbolic links")


@pytest.fixture
def fused_operators_fall_back(monkeypatch):
    """Sessions lack these rules, which leaves light and heavy operators to cut a model around."""
    from onnx_analysis.runtime._import.ops import RULES

    for name in "FastGelu", "FusedMatMul", "QuickGelu":
        monkeypatch.delitem(RULES, f"com.microsoft.{name}")


@pytest.fixture(scope="module")
def several_threads():
    """Kernels run on three threads, on any machine."""
    from gpu_vectorize import get_num_threads, set_num_threads

    before = get_num_threads()
    set_num_threads(3)
    yield
    set_num_threads(before)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parent


@functools.cache
def _has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False
