import jax
import pytest
from hypothesis import settings

from nag_jax import _backend

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run every combination of method and storage, on fully optimised code",
    )


def pytest_configure(config):
    # Compiling takes most of the tests' time.
    jax.config.update("jax_disable_most_optimizations", not config.option.exhaustive)


def pytest_collection_modifyitems(config, items):
    if not config.option.exhaustive:
        extra = [item for item in items if item.get_closest_marker("exhaustive")]
        items[:] = [item for item in items if item not in extra]
        config.hook.pytest_deselected(items=extra)


@pytest.fixture(autouse=True)
def one_device(request, monkeypatch):
    """Most users have one device, and get other compiled code than those with four."""
    if not request.node.get_closest_marker("several_devices"):
        monkeypatch.setattr(_backend, "device_count", lambda: 1)
