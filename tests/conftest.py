"""Every test sees 8 simulated CPU devices, and a TPU compiler that asks no cloud service."""

import gc
import importlib.util
import logging
import os
import pathlib

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Many tests compile the same tiny programs, so all workers and their children share one cache.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / ".pytest_cache/compiled")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Tiny programs take far longer to optimise than to run. The TPU compiler's figures need its best.
if not importlib.util.find_spec("libtpu"):
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import pytest

from tpuframe.parallel.offline import OFFLINE_ENVIRONMENT, has_tpu_compiler

os.environ.update(OFFLINE_ENVIRONMENT)
# Tracing makes many objects and little garbage.
gc.set_threshold(100_000, 10, 10)

NO_COMPILER = "libtpu is not installed; it comes with the tpu extra on Linux x86-64"


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu_compiler") and not has_tpu_compiler():
        pytest.skip(NO_COMPILER)


def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    count = sum(NO_COMPILER in str(report.longrepr) for report in skipped)
    if count and not hasattr(config, "workerinput"):
        reporter.write_line(f"{count} tests were skipped for lack of the TPU compiler (libtpu).")


@pytest.fixture(scope="session", autouse=True)
def _start_backend():
    """Fixes the device count before a test can simulate a smaller slice."""
    import jax

    jax.devices()


@pytest.fixture(autouse=True)
def _restore_logging():
    """`cli.main` takes the package's logger over, which would hide records from `caplog`."""
    yield
    logger = logging.getLogger("tpuframe")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def always_ring(monkeypatch):
    """Sends even short sequences round the ring, which would otherwise be gathered."""
    from tpuframe.kernels.ring import api, methods

    monkeypatch.setattr(methods, "GATHERED_LENGTH", 0)
    api._attend_on_mesh.clear_cache()
    yield
    api._attend_on_mesh.clear_cache()
