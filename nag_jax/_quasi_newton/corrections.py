"""Turn a trial into a secant pair (p, q) with pᵀq > 0, from which H can learn."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._quasi_newton.algebra import ratio
from nag_jax._quasi_newton.state import Search
from nag_jax._quasi_newton.trial import Trial
from nag_jax._quasi_newton.verdict import Verdict


class Pair(NamedTuple):
    """q = of_change·(g' − g) + of_gradient·g + of_step·p, with g at the origin.

    Keeping the weights lets storage derive Hq from its one product with g'.
    """

    usable: Array
    curvature: Array  # pᵀq
    of_change: Array | float = 1.0
    of_gradient: Array | float = 0.0
    of_step: Array | None = None


Correction = Callable[[Search, Trial, Verdict], Pair]


def uncorrected(search: Search, trial: Trial, verdict: Verdict) -> Pair:
    """NAQ skips a pair whose curvature is not positive."""
    return Pair(verdict.stepped & (trial.curvature > 0), trial.curvature)


def add_xi(search: Search, trial: Trial, verdict: Verdict) -> Pair:
    """mNAQ's q = q₀ + ξp, with ξ = ω‖∇E(w)‖ + max(−pᵀq₀/pᵀp, 0)."""
    grad_norm, squared_length = search.accepted.grad_norm, trial.length**2
    shift = jnp.where(grad_norm > 1e-2, 2, 100) * grad_norm
    xi = shift + jnp.maximum(ratio(-trial.curvature, squared_length), 0)
    # Written so that a negative pᵀq₀ does not have to cancel.
    curvature = jnp.maximum(trial.curvature, 0) + shift * squared_length
    # ξ can leave q all but orthogonal to p, which would make H enormous.
    least = jnp.where(search.tally.monotone, jnp.maximum(-1e-4 * trial.curvature, 0), 0)
    return Pair(verdict.stepped & (curvature > least), curvature, of_step=xi)


def powell_damping(
    search: Search, trial: Trial, verdict: Verdict, least: float = 0.2
) -> Pair:
    """Blend q with Bp = −αg until pᵀq ≥ `least`·pᵀBp.

    A trial that overshot also makes a pair, unless it is far from quadratic. The search
    goes on from the origin, so its q is scaled to the curvature there.
    """
    overshot = verdict.rejected & trial.finite & (trial.end_slope > 0)
    overshot &= jnp.abs(trial.bend) < 9
    at_origin = overshot & ~search.line.estimated & ~search.watch.mismatch
    weight = 1 + jnp.where(at_origin, jnp.clip(trial.bend, -0.7, 0.5), 0)
    curvature = weight * trial.curvature

    predicted = -trial.step_size * trial.start_slope
    damped = trial.along_direction & (curvature < least * predicted)
    kept = jnp.where(damped, ratio((1 - least) * predicted, predicted - curvature), 1)
    curvature = jnp.where(damped, least * predicted, curvature)
    usable = (verdict.stepped | overshot) & ~trial.negligible & (curvature > 0)
    return Pair(usable, curvature, kept * weight, (kept - 1) * trial.step_size)
