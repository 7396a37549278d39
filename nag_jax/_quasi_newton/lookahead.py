"""Where the next search starts: at y = w + μv, evaluated or estimated."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._quasi_newton.algebra import ratio
from nag_jax._quasi_newton.trial import Trial
from nag_jax._quasi_newton.verdict import Verdict


class Lookahead(NamedTuple):
    evaluate: Array | bool  # Spend the next evaluation on w + μv.
    extension: Array | float  # Or start this multiple of p beyond w, on estimates.


Rule = Callable[[Array, Trial, Verdict], Lookahead]


def evaluated(momentum: Array, trial: Trial, verdict: Verdict) -> Lookahead:
    """The published rule. With μ = 0 the gradient at y is already known."""
    return Lookahead(verdict.accepted & (momentum > 0), 0.0)


def estimated(momentum: Array, trial: Trial, verdict: Verdict) -> Lookahead:
    """Look ahead to the minimum along the last step, by at most ±μ of that step.

    The gradient there is extrapolated, so this costs no evaluation. It is used only
    where the loss has just proved close to quadratic.
    """
    quadratic = (trial.curvature > 0) & (jnp.abs(trial.bend) < 0.3)
    to_minimum = jnp.clip(ratio(-trial.end_slope, trial.curvature), -momentum, momentum)
    return Lookahead(False, jnp.where(verdict.accepted & quadratic, to_minimum, 0))
