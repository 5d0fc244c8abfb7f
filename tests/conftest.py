import gc
import importlib
import os
import re
import signal
import tempfile

import psutil
import pytest
from hypothesis import HealthCheck, settings

# Tests share compiled code with each other and with their subprocesses, but not with the user.
_cache = tempfile.TemporaryDirectory(prefix="canter-tests-")
os.environ.setdefault("CANTER_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Compiling is most of their time, and takes half as long this way.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Tracing is most of the rest. It makes many objects, and a stack trace for each operation.
gc.set_threshold(100_000, 20, 20)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
os.environ.pop("RAY_ADDRESS", None)  # no test joins the user's cluster

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also the cases marked as further")


def pytest_collection_modifyitems(config, items):
    def further(item):
        marks = item.iter_markers("further")
        return any(not x.args or re.search(x.args[0], item.callspec.id) for x in marks)

    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(further, items)))
        items[:] = [item for item in items if not further(item)]


@pytest.fixture(autouse=True, scope="session")
def _jax_as_in_training():
    from canter.run import runtime

    runtime.configure()


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def optimised(monkeypatch):
    """The test and its processes compile as a user's do. Long learning is far faster so."""
    import jax

    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    monkeypatch.delenv(name.upper())
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)


@pytest.fixture
def default_signals():
    """A shell starts background jobs with Ctrl-C ignored, which children would inherit."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture
def sb3():
    """Stable-Baselines3, where it is installed. CI insists on it."""
    required = os.environ.get("CANTER_REQUIRE_SB3")
    return (importlib.import_module if required else pytest.importorskip)("stable_baselines3")
