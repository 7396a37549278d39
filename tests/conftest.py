import os

import jax
import pytest
from hypothesis import settings

from nag_jax import _backend

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# Compiling takes most of the tests' time.
if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:
    jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def one_device(request, monkeypatch):
    """Most users have one device, and get other compiled code than those with four."""
    if not request.node.get_closest_marker("several_devices"):
        monkeypatch.setattr(_backend, "device_count", lambda: 1)
