"""One evaluation, reduced to the few numbers that decisions rest on."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import norm_from, ratio, squares_in_range
from nag_jax._backend import sums
from nag_jax._convergence.state import count_live, least_gain
from nag_jax._records import Evaluation, Precision
from nag_jax._search.state import Iterate, Safeguards, Search

NEARLY_QUADRATIC = 0.3  # A `Trial.cubic_term` up to which slopes can be extrapolated.
_ROUNDINGS = 4  # Of the origin, the step, the update and their sum.
_SLOPE_TOLERANCE = 1e-3  # Covers the rounding of the long sums that give slopes.
_NEGLIGIBLE = 1 / 8  # Of the rounding's bound, which its errors seldom all reach.


class Trial(NamedTuple):
    """The step p from the origin to the point received."""

    step: Array
    finite: Array
    length: Array
    start_slope: Array  # gᵀp at the origin.
    end_slope: Array  # gᵀp at the point received.
    rise: Array  # The change in loss.
    step_size: Array  # α, such that p = αd.
    along_direction: Array  # Whether there is such an α, so that Bp = −αg is known.
    negligible: Array  # Whether rounding hides the step's effect.
    vanishing: Array  # Whether that effect is nothing, even where there is no rounding.
    grad_norm: Array
    steepness: Array
    norm: Array
    rounding: Array
    n_live: Array
    precision: Precision

    @property
    def curvature(self) -> Array:
        """pᵀq, where q is the change in gradient."""
        return self.end_slope - self.start_slope

    @property
    def trapezoid(self) -> Array:
        """The change in loss that the slopes predict; exact for a quadratic."""
        return (self.start_slope + self.end_slope) / 2

    @property
    def cubic_term(self) -> Array:
        """The cubic fit's curvature at the origin is 1 + this times its mean."""
        return ratio(6 * (self.rise - self.trapezoid), jnp.abs(self.curvature))

    def as_iterate(self, evaluation: Evaluation, units: Array) -> Iterate:
        readings = self.grad_norm, self.steepness, self.norm, self.rounding
        return Iterate(evaluation.params, units, evaluation.loss, *readings)

    def as_start(self, guards: Safeguards, loss: Array, first: Array) -> Safeguards:
        """`guards`, with this point's readings for the start's if it is the `first`."""
        return guards._replace(
            first_loss=jnp.where(first, loss, guards.first_loss),
            first_norm=jnp.where(first, self.norm, guards.first_norm),
            first_live=jnp.where(first, self.n_live, guards.first_live),
        )


def measure(
    search: Search, evaluation: Evaluation, precision: Precision, slopes: Array
) -> Trial:
    """`slopes` is the gradient, with any parts that a bound now holds left in."""
    line, iterate = search.line, search.iterate
    params, gradient, units = evaluation.params, evaluation.gradient, iterate.units
    step = params - jnp.where(line.returns_to_iterate, iterate.params, line.origin)
    start_slope, end_slope, rounding, *squares = sums(
        line.gradient * step,
        slopes * step,
        jnp.abs(gradient * params) * precision.each,
        *(x * x for x in (step / units, gradient * units, params / units)),
        *squares_in_range(gradient),
    )
    length, steepness, norm = map(jnp.sqrt, squares[:3])

    # A step along d has d's slope per unit length; a projected one does not.
    step_size = ratio(length, line.length)
    allowance = _ROUNDINGS * iterate.rounding - _SLOPE_TOLERANCE * start_slope
    along_direction = jnp.abs(start_slope - step_size * line.slope) <= allowance

    limits = jnp.finfo(params.dtype)
    drop = jnp.maximum(search.safeguards.first_loss - iterate.loss, 0)
    least = least_gain(drop) + float(limits.tiny / limits.eps)
    return Trial(
        step=step,
        finite=jnp.isfinite(evaluation.loss + norm + end_slope),
        length=length,
        start_slope=start_slope,
        end_slope=end_slope,
        rise=evaluation.loss - line.loss,
        step_size=step_size,
        along_direction=along_direction,
        negligible=jnp.abs(start_slope) <= _NEGLIGIBLE * iterate.rounding + least,
        vanishing=jnp.abs(start_slope) <= least,
        grad_norm=norm_from(*squares[3:]),
        steepness=steepness,
        norm=norm,
        rounding=rounding,
        n_live=count_live(gradient * units, precision.size),
        precision=precision,
    )
