"""Products at full precision: TF32 or bfloat16 passes would wreck H."""

import jax.numpy as jnp
from jax import Array, lax


def dot(a: Array, b: Array) -> Array:
    # Products with two rows are written out, so that they fuse with their neighbours.
    if b.ndim == 2 and len(b) == 2:
        return a[..., 0, None] * b[0] + a[..., 1, None] * b[1]
    if b.ndim == 1 and a.ndim == 2 and (len(a) == 2 or b.size <= 32):
        return jnp.sum(a * b, axis=-1)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def times(matrix: Array, vectors: Array) -> Array:
    """`matrix` times one vector, or times each row of `vectors`."""
    return dot(matrix, vectors) if vectors.ndim == 1 else dot(vectors, matrix.T)


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is zero."""
    return jnp.where(denominator == 0, 0, numerator / denominator)


def finite_or_zero(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)
