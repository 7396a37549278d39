"""A least-squares loss, written one sample at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True, eq=False)
class Terms:
    """`fun[name](params, sample)` gives the residuals of one row of `data[name]`.

    Any weights are inside `fun`, so the loss is the plain sum of all their squares.
    """

    fun: dict[str, Callable[[Array, Array], Array]]
    data: dict[str, Array]

    def residuals(self, params: Array, vmap: Callable = jax.vmap) -> Array:
        blocks = [
            vmap(fun, in_axes=(None, 0))(params, self.data[name]).ravel()
            for name, fun in self.fun.items()
        ]
        return jnp.concatenate(blocks)

    def jacobian(self, params: Array) -> Array:
        """That of `residuals`, from reverse passes over one sample each."""
        blocks = [
            jax.vmap(jax.jacrev(fun), (None, 0))(params, self.data[name])
            for name, fun in self.fun.items()
        ]
        return jnp.vstack([block.reshape(-1, params.size) for block in blocks])
