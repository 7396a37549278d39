"""Choose between dense and limited storage, and refuse what cannot fit."""

from typing import Any, Literal

import numpy as np

from nag_jax import _checks, _memory
from nag_jax._quasi_newton import dense, limited
from nag_jax._quasi_newton.state import Curvature
from nag_jax._trees import is_traced

MemorySize = int | Literal["auto", "dense"]

# Checkpoints depend on these: a state is restored into the shapes that `init` gives.
LARGEST_AUTO_DENSE = 4096
_AUTO_PAIRS = (10, 64)
_AUTO_HISTORY = 2**22  # Pairs times parameters, where those bounds allow.
_LARGEST_FLOAT64_ROOT = 1024


def check_memory_size(memory_size: Any) -> None:
    if not (isinstance(memory_size, str) and memory_size in ("auto", "dense")):
        remedy = "pass a number of pairs such as 30, 'dense' or 'auto'"
        _checks.check_count("memory_size", memory_size, remedy)


def choose_pairs(
    memory_size: MemorySize, size: int, dtype: np.dtype, devices: int
) -> int | None:
    """The number of pairs to keep for `size` parameters, or None for dense storage."""
    if is_traced(memory_size):
        raise TypeError(
            "memory_size sets the shape of the state, so it cannot be traced in init; "
            "use optax.inject_hyperparams(..., static_args='memory_size')."
        )
    fewest, most = _AUTO_PAIRS
    automatic = min(max(_AUTO_HISTORY // size, fewest), most)
    if not isinstance(memory_size, str):
        pairs = int(memory_size)
    elif memory_size == "dense" or size <= LARGEST_AUTO_DENSE:
        pairs = None
    else:
        pairs = automatic
    row_bytes = size * dtype.itemsize
    _memory.check_fits(
        f"memory_size={memory_size!r} for {size:,} parameters",
        row_bytes * (size if pairs is None else 2 * pairs),
        lambda available: _memory.suggest_pairs(available, row_bytes, automatic),
        devices,
    )
    return pairs


def init(size: int, dtype: np.dtype, pairs: int | None, scaled: bool) -> Curvature:
    if pairs is not None:
        return limited.init(size, dtype, pairs, scaled)
    # Self-scaling drives H to a condition number that float32 cannot hold. Float64 gets
    # far without the root, so it pays for the second pass only while H fits in cache.
    root = scaled and (dtype == np.float32 or size <= _LARGEST_FLOAT64_ROOT)
    return dense.init(size, dtype, root)


def is_small(curvature: Curvature) -> bool:
    """Whether a step has too little arithmetic to share between threads."""
    return pairs_in(curvature) is None and len(curvature.matrix) <= dense.ONE_CORE_SIZE


def pairs_in(curvature: Curvature, lane_axes: int = 0) -> int | None:
    """The number of pairs that `curvature` has room for, or None if it is dense."""
    return None if curvature.diagonal.ndim == lane_axes else curvature.left.shape[-2]
