"""The kinds of storage, and the choice between them."""

from typing import Any, Literal

import numpy as np

from nag_jax import _checks
from nag_jax._curvature.interface import Curvature
from nag_jax._curvature.inverse import Inverse
from nag_jax._curvature.limited import Limited, ScaledLimited
from nag_jax._curvature.root import Root
from nag_jax._trees import is_traced

MemorySize = int | Literal["auto", "dense"]
KINDS: tuple[type[Curvature], ...] = (Inverse, Root, Limited, ScaledLimited)

LARGEST_AUTO_DENSE = 4096  # H then takes 134 MB in float64.
_AUTO_PAIRS = (10, 64)  # Fewer slow the run, and more gain little.
_AUTO_HISTORY = 2**22  # Pairs times parameters, so that a step's cost stays level.
# Self-scaling drives H to a condition number that float32 cannot hold. Float64 gets far
# without the root, so it pays for the second pass only while H fits in cache.
_LARGEST_FLOAT64_ROOT = 1024


def check_memory_size(memory_size: Any) -> None:
    if not (isinstance(memory_size, str) and memory_size in ("auto", "dense")):
        remedy = "pass a number of pairs such as 30, 'dense' or 'auto'"
        _checks.check_count("memory_size", memory_size, remedy)


def choose(
    memory_size: MemorySize, size: int, dtype: np.dtype, self_scaled: bool, devices: int
) -> tuple[type[Curvature], int]:
    """The kind for `size` parameters, and its number of pairs if it is limited."""
    if is_traced(memory_size):
        raise TypeError(
            "memory_size sets the shape of the state, so it cannot be traced in init; "
            "use optax.inject_hyperparams(..., static_args='memory_size')."
        )
    automatic = int(np.clip(_AUTO_HISTORY // size, *_AUTO_PAIRS))
    pairs = automatic if isinstance(memory_size, str) else int(memory_size)
    dense = isinstance(memory_size, str) and (
        memory_size == "dense" or size <= LARGEST_AUTO_DENSE
    )
    row_bytes = size * dtype.itemsize
    _checks.check_fits(
        f"memory_size={memory_size!r} for {size:,} parameters",
        dtype.itemsize * (size**2 if dense else pairs * (2 * size + pairs)),
        lambda available: _checks.suggest_pairs(available, row_bytes, automatic),
        devices,
    )
    if not dense:
        return ScaledLimited if self_scaled else Limited, pairs
    root = self_scaled and (dtype == np.float32 or size <= _LARGEST_FLOAT64_ROOT)
    return Root if root else Inverse, 0
