import contextlib
import gc
import importlib
import os
import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings
from jax.extend.backend import get_backend

jax.config.update("jax_numpy_rank_promotion", "raise")
# Commands would keep their programs in the cache folder of whoever runs the tests.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)

# The tests are tiny, so compiling takes most of their time. FULL_XLA=1 compiles as users do.
if not os.environ.get("FULL_XLA"):
    jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):
    flags = "--xla_cpu_parallel_codegen_split_count=1"  # each worker has one core
    flags += "" if os.environ.get("FULL_XLA") else " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"

# Tracing makes millions of long-lived objects, which each collection would walk again.
gc.set_threshold(100_000, 20, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def flax_lags():
    """Flax may fall behind the newest JAX, and no other."""
    try:
        if jax.__version_info__ >= (0, 12):
            importlib.import_module("flax.nnx")
    except ImportError:
        return True
    return False


FLAX_LAGS = flax_lags()
collect_ignore_glob = ["io/test_flax*.py"] * FLAX_LAGS


def pytest_collection_modifyitems(items):
    for item in items:
        if FLAX_LAGS and re.search(r"flax\.(py|md)", item.nodeid):
            item.add_marker(pytest.mark.skip(reason="this flax does not import under this jax"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)


@pytest.fixture
def full_disk():
    """A context in which the kernel refuses to let any file grow past `size` bytes."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_programs():
    """Files share their small programs, but all of them together would fill 10 GiB."""
    yield
    if len(get_backend().live_executables()) > 3000:
        jax.clear_caches()
        gc.collect()
