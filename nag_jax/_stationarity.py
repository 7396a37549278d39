"""Tell a minimum from a stall, whatever the scale or offset of the loss.

Move every parameter downhill by √ε of its own size. At a minimum the slope there is
uphill and many times steeper than before. At a kink it merely changes sign, and on a
slope it stays as it was.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# The minimum along the probe lies within this fraction of its length.
LOOSE_TOLERANCE = 0.1


def probe_step(params: Array, gradient: Array, floor: Array, eps: ArrayLike) -> Array:
    """The probe. `floor` is the size of a parameter that happens to be zero."""
    return -jnp.sign(gradient) * (jnp.abs(params) + floor) * eps**0.5


def is_stationary(start_slope: Array, end_slope: Array, tolerance: ArrayLike) -> Array:
    return -start_slope <= tolerance * (end_slope - start_slope)
