"""Members of the self-scaled Broyden family.

With u = p/pᵀq − Hq/qᵀHq, each is

    H' = (H − Hq qᵀH/qᵀHq + φ (qᵀHq) uuᵀ) / τ + ppᵀ/pᵀq

and picks φ and τ from b = pᵀBp/pᵀq, h = qᵀHq/pᵀq and the number of parameters n.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

Formula = Callable[[Array, Array, int], tuple[Array, Array]]


def bfgs(b: Array, h: Array, n: int) -> tuple[Array, Array]:
    return jnp.ones_like(h), jnp.ones_like(h)


def misalignment(b: Array, h: Array) -> Array:
    """a = bh − 1, which is zero when Hq is parallel to p; floored above that."""
    return jnp.maximum(b * h - 1, 8 * jnp.finfo(h.dtype).eps)


def self_scaled_broyden(b: Array, h: Array, n: int) -> tuple[Array, Array]:
    """Al-Baali's choice of φ and τ."""
    if n == 1:  # Every member gives H' = p/q.
        return bfgs(b, h, n)
    a = misalignment(b, h)
    # This is h(1 − √(a/(1+a))), in a form that does not cancel.
    r = jnp.minimum(1, h / ((1 + a) * (1 + jnp.sqrt(a / (1 + a)))))
    theta = jnp.maximum((r - 1) / a, jnp.minimum(1 / r, (1 - b) / b))
    sigma = jnp.maximum(1 + a * theta, r)  # At least r, but for rounding.
    s, m = sigma ** (1 / (1 - n)), jnp.minimum(1, 1 / b)
    tau = jnp.where(
        theta <= 0, jnp.minimum(m * s, sigma), m * jnp.minimum(s, 1 / theta)
    )
    return (1 - theta) / sigma, tau
