"""The Broyden family's update in rank two, of H itself or of a root J with H = JJᵀ.

Throughout, p and q are scaled so that pᵀq = 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from nag_jax._fusion import computed_once
from nag_jax._quasi_newton.algebra import dot, sums
from nag_jax._quasi_newton.formulas import Formula, misalignment
from nag_jax._quasi_newton.secant import Secant


class Images(NamedTuple):
    """For each vector x, the row Hx, and for a root also the row Jᵀx."""

    of_origin: Array  # Of the gradient at the origin.
    of_change: Array
    of_gradient: Array  # Of the gradient at the next origin.


class Update(NamedTuple):
    """The matrix becomes `factor`·(itself + `left`ᵀ`right`)."""

    left: Array
    right: Array
    factor: Array
    of_gradient: Array  # Under the new matrix.
    indefinite: Array | bool = False


def of_inverse(secant: Secant, formula: Formula, images: Images) -> Update:
    unit = lax.rsqrt(secant.pair.curvature)
    p, hq = unit * secant.trial.step, unit * images.of_change[0]
    h = dot(unit * secant.change, hq)
    # After a projection Bp is unknown, and BFGS does without it.
    _, phi, tau, usable = _coefficients(secant, formula, h, projected_phi=1)

    # Two signed squares keep H symmetric to the last bit. No update would remove an
    # asymmetric error, and 1/τ would make it grow.
    pivot = phi * h + tau
    weights = jnp.stack([pivot, (tau * (phi - 1) / h - phi) / pivot])[:, None]
    usable &= jnp.isfinite(weights[1, 0])
    rows = jnp.stack([p - phi / pivot * hq, hq])
    left = jnp.where(usable, jnp.sqrt(jnp.abs(weights)) * rows, 0)
    right = jnp.where(weights < 0, -left, left)

    factor = jnp.where(usable, 1 / tau, 1)
    image = factor * (images.of_gradient + dot(dot(right, secant.gradient), left))
    return Update(left, right, factor, image, secant.pair.usable & (h < 0))


def of_root(secant: Secant, formula: Formula, images: Images) -> Update:
    """In whitened coordinates, turn q to p, and stretch the part of p across it by κ.

    Each pair of rows below is a whitened vector x, as Jx above x.
    """
    trial, unit = secant.trial, lax.rsqrt(secant.pair.curvature)
    q, bp = unit * images.of_change, -trial.step_size * unit * images.of_origin
    h, overlap = sums(q[1] * q[1], q[1] * bp[1])
    # After a projection Bp is unknown, and for a root only DFP does without it.
    b, phi, tau, usable = _coefficients(secant, formula, h, projected_phi=0)

    def masked(*rows: Array) -> Array:
        return jnp.where(usable, jnp.stack(rows), 0)

    along, across = q * lax.rsqrt(h), bp - overlap / h * q
    kappa = jnp.sqrt(jnp.maximum(1 + phi * misalignment(b, h), 1e-4))
    stretch = jnp.where(trial.along_direction, phi * h / (kappa + 1), 0)
    left = masked(jnp.sqrt(tau) * unit * trial.step - along[0], stretch * across[0])
    right, mapped_right = masked(along[1], across[1]), masked(along[0], across[0])

    factor = jnp.where(usable, lax.rsqrt(tau), 1)
    weights = dot(left, secant.gradient)
    whitened = images.of_gradient[1] + dot(weights, right)
    mapped = images.of_gradient[0] + dot(weights, mapped_right)
    mapped += dot(dot(right, whitened), left)
    image = jnp.stack([factor**2 * mapped, factor * whitened])
    return Update(left, right, factor, image)


def _coefficients(
    secant: Secant, formula: Formula, h: Array, projected_phi: int
) -> tuple[Array, Array, Array, Array]:
    """b, φ, τ, and whether they can be used."""
    trial, pair = secant.trial, secant.pair
    b = -trial.step_size * trial.start_slope / pair.curvature
    phi, tau = formula(b, h, secant.size)
    phi = jnp.where(trial.along_direction, phi, projected_phi)
    tau = jnp.where(trial.along_direction, tau, 1)
    usable = pair.usable & (h > 0) & (tau > 0) & jnp.isfinite(h + phi * h + 1 / tau)
    return computed_once((b, phi, tau, usable))
