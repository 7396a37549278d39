"""Look for a root of a square system whose sum of squares has stopped falling.

Away from a root, that sum has its minima only where J is singular, and no step that
must lower it gets past one. Newton's full steps do, as they need not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from nag_jax._squares.jacobian import with_jacobian
from nag_jax._squares.terms import Term, half_squares

_MOST_STEPS = 200  # They wander at first, and come back from afar only linearly.
_ARRIVED = 1e-6  # Of the loss at the start. A lesser fall may be just another minimum.


class Attempt(NamedTuple):
    point: Array
    loss: Array
    found: Array
    evals: Array


def newton(
    terms: list[Term],
    inside: Callable[[Array], Array],
    start: Array,
    loss: Array,
    budget: Array,
) -> Attempt:
    """x ← x − J⁻¹r from `start`, which has this `loss`, until a root is near."""

    def rows(x: Array, _: None) -> Array:
        return jnp.concatenate([term.values(x) for term in terms])

    def turn(old: Attempt) -> Attempt:
        jacobian, residuals = with_jacobian(rows, old.point, None)
        here = half_squares([residuals])
        found = here < _ARRIVED * loss
        following = inside(old.point - jnp.linalg.solve(jacobian, residuals))
        return Attempt(
            jnp.where(found, old.point, following), here, found, old.evals + 1
        )

    def goes_on(root: Attempt) -> Array:
        allowed = root.evals < jnp.minimum(budget, _MOST_STEPS)
        return allowed & ~root.found & jnp.all(jnp.isfinite(root.point))

    return lax.while_loop(
        goes_on, turn, Attempt(start, loss, jnp.array(False), jnp.int32(0))
    )
