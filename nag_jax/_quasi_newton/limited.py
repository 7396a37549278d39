"""Limited-memory storage: the last m pairs, applied in compact form.

`left` and `right` are ring buffers S and Y of steps and gradient changes, each pair
scaled to pᵀq = 1. `matrix` is the inverse of R, the triangle of SYᵀ, which is kept up
to date instead of being solved for. With a = R⁻¹Sg and r = H₀(g − Yᵀa),

    Hg = r + SᵀR⁻ᵀ(a − Yr)

which reads each buffer twice. `image` holds Sg for the origin's gradient. H₀ is `scale`
times the identity, or is built from `diagonal`, the running RMS of Y's rows.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nag_jax._quasi_newton.algebra import dot, ratio, times
from nag_jax._quasi_newton.secant import Secant
from nag_jax._quasi_newton.state import Curvature

_DIAGONAL_MEMORY = 0.9
# H₀ is made this much too large: pairs correct that quickly, but a small H₀ slowly.
_INFLATION = 20


def init(size: int, dtype: DTypeLike, pairs: int, scaled: bool) -> Curvature:
    return Curvature(
        matrix=jnp.zeros((pairs, pairs), dtype),
        left=jnp.zeros((pairs, size), dtype),
        right=jnp.zeros((pairs, size), dtype),
        diagonal=jnp.zeros(size if scaled else 1, dtype),
        scale=jnp.ones((), dtype),
        image=jnp.zeros(pairs, dtype),
        slot=jnp.zeros((), jnp.int32),
    )


def advance(
    curvature: Curvature, secant: Secant, scaled: bool, reset: Array, reset_to: Array
) -> tuple[Curvature, Array]:
    """Learn the pair, or reset H to `reset_to` times I; return H' and H'g."""
    inverse, steps, changes, diagonal, scale, image, slot = curvature
    usable, unit = secant.pair.usable, lax.rsqrt(secant.pair.curvature)
    index = slot % len(steps)
    is_new = usable & (jnp.arange(len(steps)) == index)

    def store(rows: Array, row: Array) -> Array:
        # Dropping the write spares the copy of the old row that a select would make.
        return rows.at[jnp.where(usable, index, len(rows))].set(row, mode="drop")

    change = unit * secant.change
    steps, changes = store(steps, unit * secant.trial.step), store(changes, change)
    image = jnp.where(is_new, unit * secant.trial.start_slope, image)
    of_change, image = secant.images(lambda x: times(steps, x), image)

    # Dropping the oldest pair drops its row and column of the triangle's inverse.
    inverse = jnp.where(reset | is_new | is_new[:, None], 0, inverse)
    column = jnp.where(is_new, 1, -unit * dot(inverse, of_change))
    inverse = jnp.where(is_new, column[:, None], inverse)

    scale = jnp.where(reset, reset_to, scale)
    if scaled:
        diagonal, divisor = _diagonal(
            diagonal, change, usable, reset, scale, slot, secant.size
        )
    else:
        scale = jnp.where(usable, ratio(1, dot(change, change)), scale)
        divisor = 1 / scale

    weights = dot(inverse, image)
    remainder = secant.gradient - dot(weights, changes)
    # XLA would repeat this pass over Y for each use, but not a division by a vector.
    remainder /= jnp.where(remainder == 0, 1, divisor)
    product = remainder + dot(dot(weights - dot(changes, remainder), inverse), steps)
    slot = jnp.where(reset, 0, slot + usable)
    return Curvature(inverse, steps, changes, diagonal, scale, image, slot), product


def _diagonal(
    rms: Array,
    change: Array,
    usable: Array,
    reset: Array,
    scale: Array,
    seen: Array,
    size: int,
) -> tuple[Array, Array]:
    """The new RMS, and 1/H₀ = rms·Σrms, for which qᵀH₀q = pᵀq on average."""
    share = jnp.maximum(1 / (seen + 1).astype(rms.dtype), 1 - _DIAGONAL_MEMORY)
    mixed = jnp.sqrt((1 - share) * rms**2 + share * change**2)
    rms = jnp.where(usable, mixed, rms)
    total = jnp.sum(rms)
    learned = ~reset & (seen + usable > 0) & (total > 0)
    divisor = total / _INFLATION * (rms + 1e-3 * total / size)
    return rms, jnp.where(learned, divisor, 1 / scale)
