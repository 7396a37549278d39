"""The subspace of the parameters in which a Gauss-Newton step is taken.

A network's Jacobian has far fewer directions that matter than it has columns, and a
random subspace a little larger than their number can do all that they can. So the
parameters are cut into tiles, and tile c moves with tile c mod T of the subspace, under
random signs. T grows as it is needed, up to the whole space.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from nag_jax._convergence.directions import seeded
from nag_jax._convergence.state import FEW_PARAMETERS
from nag_jax._squares import tiles

_MOST_TILES = 16  # More would make each product too small to be quick.
_WIDTH_MULTIPLE = 8  # Whole vector registers.
_LARGEST = 8192  # The Gram matrix and its factor then take 570 MB in float64.
_PER_ROW = 2  # So many random columns for each row span all that the rows can.


class Shape(NamedTuple):
    most: int  # Tiles.
    width: int

    @classmethod
    def of(cls, size: int, n_rows: int) -> Shape:
        if size <= FEW_PARAMETERS:
            return cls(1, size)
        largest = min(size, max(_PER_ROW * n_rows, FEW_PARAMETERS), _LARGEST)
        most = min(-(-largest // FEW_PARAMETERS), _MOST_TILES)
        width = -(-largest // (most * _WIDTH_MULTIPLE)) * _WIDTH_MULTIPLE
        return cls(-(-largest // width), width)

    @property
    def elements(self) -> int:
        """Of the Gram matrix and its factor."""
        return self.most * (self.most + 1) * self.width**2


class Subspace(NamedTuple):
    weights: Array  # Each parameter's sign, or zero if it may not move.
    n_tiles: tiles.Count  # T
    shape: Shape
    size: int  # Of the parameters, without their padding.

    @classmethod
    def drawn(
        cls, shape: Shape, count: Array, seed: Array, free: Array, size: int
    ) -> Subspace:
        weights = free[:size] * jnp.sign(seeded(seed, free, size)[:size])
        count = jnp.minimum(count, shape.most)
        return cls(weights, 1 if shape.most == 1 else count, shape, size)

    @property
    def _groups(self) -> int:
        return -(-self.size // self.shape.width)

    def zeros(self) -> Array:
        return jnp.zeros(self.shape, self.weights.dtype)

    def project(self, rows: Array) -> Array:
        """A Jacobian in the subspace's coordinates, on the axes (tile, row, column)."""
        most, width = self.shape
        if self._groups == 1:
            return (rows[:, :width] * self.weights[None])[None]
        blank = jnp.zeros((most, 1, len(rows), width), rows.dtype)
        return self.project_into(blank, jnp.int32(0), rows)[:, 0]

    def project_into(self, blocks: Array, j: Array, rows: Array) -> Array:
        """The same, written over the tiles in use of `blocks[:, j]`."""
        width, groups, zero = self.shape.width, self._groups, jnp.zeros_like(j)
        if groups == 1:
            return lax.dynamic_update_index_in_dim(blocks, self.project(rows), j, 1)
        # The last tile ends with the parameters, and ignores those that it shares.
        whole = (groups - 1) * width
        shared = jnp.zeros(groups * width - self.size, rows.dtype)
        weights = jnp.concatenate([self.weights[:whole], shared, self.weights[whole:]])

        def add(c: Array, blocks: Array) -> Array:
            place = c % self.n_tiles, j, zero, zero
            start = jnp.minimum(c * width, self.size - width)
            part = lax.dynamic_slice_in_dim(rows, start, width, 1)
            part *= lax.dynamic_slice_in_dim(weights, c * width, width)[None]
            old = lax.dynamic_slice(blocks, place, (1, 1, *part.shape))
            new = jnp.where(c < self.n_tiles, 0, old) + part[None, None]
            return lax.dynamic_update_slice(blocks, new, place)

        return lax.fori_loop(jnp.int32(0), jnp.int32(groups), add, blocks)

    def lift(self, vector: Array, like: Array) -> Array:
        """The step of the parameters that has these coordinates."""
        parts = vector[jnp.arange(self._groups, dtype=jnp.int32) % self.n_tiles]
        rest = self.size - parts[:-1].size
        step = jnp.concatenate([parts[:-1].ravel(), parts[-1, -rest:]])
        return jnp.pad(step * self.weights, (0, like.size - self.size))
