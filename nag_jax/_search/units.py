"""Change the units s of a run, when the first guess at them proves wrong."""

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import norms, ratio
from nag_jax._curvature.scaling import beyond_chance
from nag_jax._search.state import Phase, Search, largest

_FAR = 1e-5  # Of the parameters' norm. Stiffness alone seldom makes a step so short.


def in_units(search: Search, units: Array, wanted: Array) -> Search:
    iterate, guards = search.iterate, search.safeguards
    units = jnp.where(wanted & (units > 0) & jnp.isfinite(units), units, iterate.units)
    (norm,) = norms(iterate.params / units)
    return search._replace(
        iterate=iterate._replace(units=units, norm=norm),
        safeguards=guards._replace(
            first_norm=jnp.where(wanted, norm, guards.first_norm),
            best_steepness=jnp.where(
                wanted, largest(norm.dtype), guards.best_steepness
            ),
        ),
    )


def by_slopes_if_far(search: Search, slopes: Array, first_step: Array) -> Search:
    """Start again if the first step shows that the parameters' origin is far away.

    Their sizes then say nothing of their units, and the one whose unit is guessed too
    large would do all the moving. So each is given about the same slope instead.
    """
    info, line = search.info, search.line
    far = (first_step < _FAR * search.iterate.norm) & (info.n_restarts == 0)
    search = in_units(search, beyond_chance(ratio(1, jnp.abs(slopes))), far)
    return search._replace(
        line=line._replace(phase=jnp.where(far, Phase.RESET, line.phase)),
        info=info._replace(n_restarts=info.n_restarts + far),
    )
