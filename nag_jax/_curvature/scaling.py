"""The first step, and the H that gives it, when nothing is known of the curvature."""

import jax.numpy as jnp
from jax import Array

from nag_jax._backend import sums

# A longer first step can leave the basin that the start was chosen to lie in.
_FIRST_STEP = 0.01
# The variance of log|w| is about 1.2 in a random initialisation.
_SPREAD_BY_CHANCE = 2
# So few parameters are usually physical ones, whose sizes hint at their units.
MOST_PHYSICAL = 32


def first_length(norm: Array) -> Array:
    return _FIRST_STEP * jnp.maximum(norm, 1)


def giving(length: Array, grad_norm: Array) -> Array:
    """The multiple of I that gives a step of this length."""
    return length / jnp.maximum(grad_norm, float(jnp.finfo(length.dtype).tiny) ** 0.5)


def units(params: Array, size: int) -> Array:
    """Each parameter's size, as a guess at its unit.

    Physical parameters can differ by orders of magnitude, whereas the sizes of random
    weights mean nothing. So sizes count only as far as their spread exceeds chance.
    """
    if size > MOST_PHYSICAL:
        return jnp.ones_like(params)
    return beyond_chance(jnp.abs(params))


def beyond_chance(sizes: Array, sharpness: int = 1) -> Array:
    """`sizes` over their geometric mean, drawn towards 1 by the spread of chance."""
    nonzero = sizes != 0
    logs = jnp.log(jnp.where(nonzero, sizes, 1))
    count, total, squares = sums(nonzero.astype(sizes.dtype), logs, logs**2)
    count = jnp.maximum(count, 1)
    mean = total / count
    # A size of zero says nothing, and is taken as at least 1.
    logs = jnp.where(nonzero, logs - mean, jnp.maximum(-mean, 0))
    spread = squares / count - mean**2
    weight = jnp.where(
        spread > _SPREAD_BY_CHANCE, 1 - (_SPREAD_BY_CHANCE / spread) ** sharpness, 0
    )
    widest = jnp.finfo(sizes.dtype).maxexp / 8  # Keeps fourth powers finite.
    return jnp.exp(jnp.clip(weight * logs, -widest, widest))
