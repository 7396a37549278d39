"""Products at full precision: TF32 or bfloat16 passes would wreck H."""

import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from nag_jax._fusion import on_one_cpu

_FEW_ROWS = 10
_LONGEST_SERIAL_SUM = 4096
_STRIPES = 8


def sums(*terms: Array) -> list[Array]:
    """The sum of each term along its last axis, all in one pass over memory."""
    *rows, size = terms[0].shape
    serial = size <= _LONGEST_SERIAL_SUM
    if not on_one_cpu() or not (serial or size % _STRIPES == 0):
        return [jnp.sum(term, axis=-1) for term in terms]

    # On a CPU, XLA joins reductions only when they are written as one.
    def add_up(terms: list[Array]) -> list[Array]:
        zeros = [jnp.zeros((), term.dtype) for term in terms]
        add = partial(jax.tree.map, operator.add)
        return lax.reduce(terms, zeros, add, [len(rows)])

    if serial:
        return add_up(list(terms))
    # Adding stripes to each other vectorises, and leaves little to sum.
    stripes = add_up([term.reshape(*rows, _STRIPES, -1) for term in terms])
    return [jnp.sum(stripe, axis=-1) for stripe in stripes]


def norms(*vectors: Array) -> list[Array]:
    return [jnp.sqrt(total) for total in sums(*(x * x for x in vectors))]


def matmul(a: Array, b: Array) -> Array:
    # A CPU is exact by default, and in JAX 0.12 asking for more costs it five times.
    default = partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    highest = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if a.ndim == b.ndim == 1:
        return highest(a, b)
    return lax.platform_dependent(a, b, cpu=default, default=highest)


def dot(a: Array, b: Array) -> Array:
    """`a @ b`, in the form that XLA runs fastest for these shapes."""
    # Sums of a few rows are written out, so that they fuse with their neighbours.
    if b.ndim == 2 and len(b) <= _FEW_ROWS:
        return reduce(operator.add, (a[..., i, None] * row for i, row in enumerate(b)))
    if b.ndim == 1 and a.ndim == len(a) == 2:
        return jnp.stack(sums(*(row * b for row in a)))
    if b.ndim == 1 and a.ndim == 2 and b.size <= 32:
        return jnp.sum(a * b, axis=-1)
    return matmul(a, b)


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
