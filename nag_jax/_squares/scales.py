"""The scales of a Gauss-Newton step: D, the first λ, and the size of the subspace."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import finite_or_zero
from nag_jax._convergence.state import FEW_PARAMETERS
from nag_jax._curvature.scaling import beyond_chance
from nag_jax._search.state import Search
from nag_jax._squares import tiles
from nag_jax._squares.model import Linear
from nag_jax._squares.subspace import Shape, Subspace
from nag_jax._trees import first_match

# Of JᵀJ's mean diagonal. A random network does better to start with gradient descent.
_FIRST_DAMPING, _FIRST_DAMPING_IF_FEW = 1, 0.1
# Times ‖r‖/|w| at the start. So D mostly keeps relative changes alike, and a parameter
# with no effect yet cannot leap; J's columns decide where the origin is far away.
_LEAST_COLUMN = 30
_SHARPNESS = 4  # Sizes that spread well beyond chance count in full.
_FIRST_TILES = 1  # Strong damping leaves few directions that matter.
_CRAMPED, _VERY_CRAMPED = 3, 100  # The last pivots over λ, in too small a subspace.
_PIVOTS = 16
_EARLY_GROWTH, _EARLY_LOSS = 2.5, 3e-3  # Of the first norm, and the first loss.


class Metric(NamedTuple):
    diagonal: Array  # D
    columns: Array  # The longest that each of J's has been.
    damping: Array
    rounding: Array  # A λ below this is lost in that of JᵀJ.


def metric(search: Search, model: Linear, space: Subspace) -> Metric:
    """With few parameters, D follows J's columns, if they differ beyond chance."""
    memory, squares = search.memory, tiles.diagonal(model.gram, space.shape.most)
    fresh, columns = memory["damping"] == 0, memory["columns"]
    diagonal, share = jnp.ones_like(squares), _FIRST_DAMPING
    if space.size <= FEW_PARAMETERS:
        lengths = finite_or_zero(jnp.sqrt(squares[0]))
        sizes = jnp.abs(search.iterate.params[: space.size])
        relative = jnp.where(sizes > 0, jnp.sqrt(2 * model.loss) / sizes, lengths)
        least = finite_or_zero(_LEAST_COLUMN * relative)
        columns = jnp.maximum(jnp.where(fresh, least, columns), lengths)
        diagonal = beyond_chance(columns, _SHARPNESS)[None] ** 2
        share = _FIRST_DAMPING_IF_FEW
    mean, limits = (
        finite_or_zero(jnp.sum(squares / diagonal) / space.size),
        jnp.finfo(squares.dtype),
    )
    damping = jnp.where(fresh, share * mean, memory["damping"])
    # It must stay above zero, through a fall and a product with D.
    damping = jnp.maximum(damping, float(limits.tiny) ** 0.9)
    return Metric(diagonal, columns, damping, limits.eps * mean)


def _has_far_to_go(search: Search) -> Array:
    """A subspace also moves weights at random where the data have no say.

    Over a long way that adds up to far more than the start's own randomness.
    """
    early = search.iterate.loss > _EARLY_LOSS * search.safeguards.first_loss
    return early & (search.growth > _EARLY_GROWTH)


def n_tiles(search: Search, shape: Shape) -> Array:
    usual = jnp.maximum(search.memory["tiles"], _FIRST_TILES)
    return jnp.where(_has_far_to_go(search), shape.most, usual)


def next_tiles(search: Search, space: Subspace, factor: Array, damping: Array) -> Array:
    """A new direction that still adds more than λ shows that more are needed."""
    pivots = tiles.diagonal(factor, space.shape.most)[space.n_tiles - 1, -_PIVOTS:]
    excess = jnp.exp(jnp.mean(jnp.log(pivots**2 / damping)))
    more = [
        (excess > _VERY_CRAMPED, space.n_tiles),
        (excess > _CRAMPED, 1),
    ]
    count = jnp.minimum(space.n_tiles + first_match(more, 0), space.shape.most)
    return jnp.where(_has_far_to_go(search), search.memory["tiles"], count)
