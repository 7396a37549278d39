"""Sums and products at full precision, each in the form that XLA runs fastest."""

import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from nag_jax._fusion import on_one_cpu

_FEW_ROWS = 10
_FEW_COLUMNS = 32
_LONGEST_SERIAL_SUM = 4096
_STRIPES = 8


def sums(*terms: Array) -> list[Array]:
    """The sum of each vector, all in one pass over memory."""
    size = terms[0].size
    if _is_striped(size):
        # Adding stripes to each other vectorises, and leaves little to sum.
        stripes = _add_rows([term.reshape(_STRIPES, -1) for term in terms])
        return [jnp.sum(stripe) for stripe in stripes]
    if on_one_cpu() and size <= _LONGEST_SERIAL_SUM:
        return _add_rows(list(terms))
    return [jnp.sum(term) for term in terms]


def _is_striped(size: int) -> bool:
    return on_one_cpu() and size > _LONGEST_SERIAL_SUM and size % _STRIPES == 0


@jax.custom_jvp
def _add_rows(terms: list[Array]) -> list[Array]:
    # On a CPU, XLA joins reductions only when they are written as one.
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, partial(jax.tree.map, operator.add), [0])


# JAX cannot differentiate a joint reduction that has a constant among its operands.
_add_rows.defjvps(lambda tangents, *_: [jnp.sum(x, axis=0) for x in tangents])


def norms(*vectors: Array) -> list[Array]:
    return [jnp.sqrt(total) for total in sums(*(x * x for x in vectors))]


def dot(a: Array, b: Array) -> Array:
    """`a @ b`. Small products are written out, to fuse with their neighbours."""
    if b.ndim == 2 and len(b) <= _FEW_ROWS:
        return reduce(operator.add, (a[..., i, None] * row for i, row in enumerate(b)))
    if a.ndim == 2 and b.ndim == 1:
        if len(a) == 2 or (len(a) <= _FEW_ROWS and _is_striped(b.size)):
            return jnp.stack(sums(*(row * b for row in a)))
        if b.size <= _FEW_COLUMNS:
            return jnp.sum(a * b, axis=-1)
    # TF32 or bfloat16 passes would wreck H.
    highest = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if a.ndim == b.ndim == 1:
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
