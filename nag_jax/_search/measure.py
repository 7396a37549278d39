"""One evaluation, reduced to the few numbers that decisions rest on."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import ratio
from nag_jax._backend import sums
from nag_jax._search.state import Search

_ROUNDINGS = 4  # Of the origin, the step, the update and their sum.
_SLOPE_TOLERANCE = 1e-3  # Covers the rounding of the long sums that give slopes.
_NEGLIGIBLE = 1 / 8  # Of the rounding's bound, which its errors seldom all reach.


class Evaluation(NamedTuple):
    """The loss and gradient at the point received, which may not be the one asked."""

    params: Array
    loss: Array
    gradient: Array
    loss_changed: Array  # The caller says that the data were resampled.
    unaltered: Array  # The gradient is known to have passed no earlier link.


class Precision(NamedTuple):
    """Machine epsilons, and how many parameters there are without the padding."""

    each: Array | float  # Of each parameter.
    params: float  # The coarsest among them.
    loss: float
    size: int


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
    grad_norm: Array
    norm: Array
    rounding: Array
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


def measure(search: Search, evaluation: Evaluation, precision: Precision) -> Trial:
    line, iterate = search.line, search.iterate
    params, gradient = evaluation.params, evaluation.gradient
    step = params - jnp.where(line.returns_to_iterate, iterate.params, line.origin)
    start_slope, end_slope, rounding, *squares = sums(
        line.gradient * step,
        gradient * step,
        jnp.abs(gradient * params) * precision.each,
        *(x * x for x in (step, gradient, params)),
    )
    length, grad_norm, norm = map(jnp.sqrt, squares)

    # A step along d has d's slope per unit length; a projected one does not.
    step_size = ratio(length, line.length)
    allowance = _ROUNDINGS * iterate.rounding - _SLOPE_TOLERANCE * start_slope
    along_direction = jnp.abs(start_slope - step_size * line.slope) <= allowance

    limits = jnp.finfo(params.dtype)
    underflow = float(limits.tiny / limits.eps)
    return Trial(
        step=step,
        finite=jnp.isfinite(evaluation.loss + grad_norm + norm + end_slope),
        length=length,
        start_slope=start_slope,
        end_slope=end_slope,
        rise=evaluation.loss - line.loss,
        step_size=step_size,
        along_direction=along_direction,
        negligible=jnp.abs(start_slope) <= _NEGLIGIBLE * iterate.rounding + underflow,
        grad_norm=grad_norm,
        norm=norm,
        rounding=rounding,
        precision=precision,
    )
