"""Products at full precision: TF32 or bfloat16 passes would wreck H."""

import operator
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

_FEW_ROWS = 10


def dot(a: Array, b: Array) -> Array:
    # Sums of a few rows are written out, so that they fuse with their neighbours.
    if b.ndim == 2 and len(b) <= _FEW_ROWS:
        return reduce(operator.add, (a[..., i, None] * row for i, row in enumerate(b)))
    if b.ndim == 1 and a.ndim == 2 and (len(a) == 2 or b.size <= 32):
        return jnp.sum(a * b, axis=-1)
    # XLA's matrix-matrix product is slow on two rows.
    if a.ndim == b.ndim == len(a) == 2:
        return jnp.stack([dot(row, b) for row in a])
    highest = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if a.ndim == b.ndim:
        return highest(a, b)
    # A CPU is exact by default, and in JAX 0.12 asking for more costs it five times.
    default = partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(a, b, cpu=default, default=highest)


def times(matrix: Array, vectors: Array) -> Array:
    """`matrix` times one vector, or times each of two rows."""
    if vectors.ndim == 1:
        return dot(matrix, vectors)
    return jnp.stack([dot(matrix, row) for row in vectors])


def ratio(numerator: Array | float, denominator: Array) -> Array:
    """The quotient, or zero where the denominator is zero."""
    return jnp.where(denominator == 0, 0, numerator / denominator)


def finite_or_zero(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)
