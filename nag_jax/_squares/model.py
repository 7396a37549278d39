"""The linear model of the residuals at one point: JᵀJ, Jᵀr, and products with Jᵀ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from nag_jax._backend import dot
from nag_jax._squares import tiles
from nag_jax._squares.jacobian import Blocks
from nag_jax._squares.subspace import Subspace
from nag_jax._squares.terms import half_squares

# A Jacobian is kept for the corrections if it has no more elements than this, or than
# twice those of the Gram matrix and its factor. A larger one is formed again.
_LARGEST_KEPT = 2**23


class Linear(NamedTuple):
    """In the coordinates of a `Subspace`."""

    loss: Array
    gradient: Array  # Jᵀr
    gram: Array  # JᵀJ, in tiles.
    transposed_times: Callable[[list[Array]], Array]  # Of each term's residuals.
    passes: int  # Over the Jacobian, in each such product.


def linearise(terms: list[Blocks], x: Array, space: Subspace) -> Linear:
    (most, width), n_rows = space.shape, sum(term.n_rows for term in terms)
    small = n_rows * most * width <= max(_LARGEST_KEPT, 2 * space.shape.elements)
    keeps = small or all(term.n_blocks == 1 for term in terms)
    return (_kept if keeps else _streamed)(terms, x, space)


def _kept(terms: list[Blocks], x: Array, space: Subspace) -> Linear:
    most, width = space.shape

    def whole(term: Blocks) -> Any:
        def store(total: Any, j: Array, jacobian: Array, values: Array) -> Any:
            return (
                space.project_into(total[0], j, jacobian),
                lax.dynamic_update_index_in_dim(total[1], values, j, 0),
            )

        def only(_: Any, j: Array, jacobian: Array, values: Array) -> Any:
            return space.project(jacobian), values[None]

        if term.n_blocks == 1:
            return term.reduce(x, only, None)
        axes = term.n_blocks, term.samples * term.rows
        blank = jnp.zeros((most, *axes, width), x.dtype), jnp.zeros(axes, x.dtype)
        columns, values = term.reduce(x, store, blank)
        return columns.reshape(most, -1, width), values

    jacobians, values = zip(*map(whole, terms), strict=True)

    def of_blocks(residuals: Any) -> Array:
        pairs = zip(jacobians, residuals, strict=True)
        parts = (tiles.transposed_times(b, r.ravel(), space.n_tiles) for b, r in pairs)
        return sum(parts, space.zeros())

    def product(residuals: list[Array]) -> Array:
        return of_blocks(map(Blocks.cut, terms, residuals, strict=True))

    gram = tiles.zeros(space.zeros())
    for columns in jacobians:
        gram = tiles.add_gram(gram, columns, space.n_tiles)
    return Linear(half_squares(list(values)), of_blocks(values), gram, product, 0)


def _streamed(terms: list[Blocks], x: Array, space: Subspace) -> Linear:
    def add(total: Any, j: Array, jacobian: Array, values: Array) -> Any:
        (loss, gradient, gram), columns = total, space.project(jacobian)
        return (
            loss + jnp.sum(values * values) / 2,
            gradient + tiles.transposed_times(columns, values, space.n_tiles),
            tiles.add_gram(gram, columns, space.n_tiles),
        )

    def product(residuals: list[Array]) -> Array:
        total = jnp.zeros_like(x)
        for term, values in zip(terms, residuals, strict=True):
            blocks = term.cut(values)
            total = term.reduce(
                x, lambda t, j, rows, _, r=blocks: t + dot(r[j], rows), total
            )
        return space.project(total[None])[:, 0]

    total = jnp.zeros((), x.dtype), space.zeros(), tiles.zeros(space.zeros())
    for term in terms:
        total = term.reduce(x, add, total)
    loss, gradient, gram = total
    return Linear(loss, gradient, gram, product, 1)
