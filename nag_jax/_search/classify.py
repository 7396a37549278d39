"""Classify an evaluation: what was it for, and did it succeed?"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._convergence.probe import NOISE_MARGIN
from nag_jax._records import Evaluation, Precision
from nag_jax._search.measure import Trial
from nag_jax._search.state import Phase, Search, largest

MAX_REJECTIONS = 64  # Halving has by then used up the digits of any step.
_LAST_ROUNDINGS = 4  # Of the loss's own size, in its last few operations.
_ALL_ROUNDINGS = 64  # A generous bound on those of a whole evaluation.
_MARGIN = 2  # On a change that is estimated from slopes.
_BIAS = 1e-6  # Of the loss's drop: what an inexact gradient may cost.
_STEEPER = 4  # A gradient that grows so much at the same point is another loss's.


class Outcome(NamedTuple):
    discarded: Array  # The loss changed while a step was out, so nothing compares.
    refreshed: Array  # The iterate was evaluated again, and is adopted.
    new_loss: Array  # ...and the loss there is a new one.
    unannounced: Array  # ...of which the caller said nothing.
    probed: Array
    looked_ahead: Array  # The look-ahead point becomes the origin.
    stepped: Array  # The step passed its test, or needed none.
    accepted: Array  # ...and its end is the new iterate.
    rejected: Array
    contradicted: Array  # The gradient leads where the loss is clearly higher.
    unexplained: Array  # The loss moved far more than this step can explain.

    @property
    def adopted(self) -> Array:
        return self.accepted | self.refreshed

    @property
    def restarted(self) -> Array:
        """The step was sound, but the look-ahead cost more than it gained."""
        return self.stepped & ~self.accepted


def loss_noise(search: Search, trial: Trial) -> Array:
    """Changes in the loss up to this size carry no information."""
    rounding = _LAST_ROUNDINGS * trial.precision.loss * jnp.abs(search.iterate.loss)
    return search.safeguards.noise + NOISE_MARGIN * search.test.noise + rounding


def plausible_noise(search: Search, precision: Precision) -> Array:
    """The most that rounding can explain.

    Residuals are rounded at the size of the data, for which the first loss stands in,
    so the error of a sum of squares falls only with the square root of the loss.
    """
    size = jnp.abs(search.iterate.loss)
    data = jnp.maximum(size, jnp.abs(search.safeguards.first_loss))
    rounding = _ALL_ROUNDINGS * precision.loss * jnp.sqrt(size) * jnp.sqrt(data)
    return rounding + NOISE_MARGIN * search.test.noise


def classify(
    search: Search,
    evaluation: Evaluation,
    trial: Trial,
    sufficient_decrease: float,
    monotone: bool,
) -> Outcome:
    line, iterate, guards = search.line, search.iterate, search.safeguards
    discarded = evaluation.loss_changed & ~line.returns_to_iterate
    phase = jnp.where(discarded, -1, line.phase)
    gain, noise = iterate.loss - evaluation.loss, loss_noise(search, trial)

    # Slopes decide where the loss is lost in rounding, or is not the gradient's.
    required = sufficient_decrease * trial.start_slope
    by_slopes = monotone & ~trial.negligible & (trial.trapezoid <= required)
    rise = jnp.where(line.estimated, -gain, trial.rise)
    by_loss = (rise <= required) | (by_slopes & (rise <= noise))
    # A gradient from an iterative solver is a little off, and is followed to its zero.
    drop = jnp.maximum(guards.first_loss - guards.best_loss, 0)
    contradicted = guards.mismatch & evaluation.unaltered & by_slopes
    contradicted &= evaluation.loss > guards.best_loss + noise + _BIAS * drop
    contradicted &= (phase == Phase.TRIAL) & trial.finite & (trial.end_slope < 0)
    decreased = jnp.where(guards.mismatch, by_slopes & ~contradicted, by_loss)
    # An estimated origin can lie so near the minimum that no step is left to take.
    landed = line.estimated & trial.negligible & (gain > noise)
    passed = (phase == Phase.TRIAL) & ((trial.start_slope < 0) | landed) & decreased
    stepped = trial.finite & (passed | (phase == Phase.FORCED))
    improved = jnp.where(
        guards.mismatch | (jnp.abs(gain) <= noise),
        (line.rise + trial.trapezoid <= 0) | line.estimated,
        gain > 0,
    )

    # At the iterate, only the rounding of `params + updates` explains a change.
    announced = evaluation.loss_changed | (iterate.loss == largest(gain.dtype))
    # Weights that have grown cancel each other, and round the loss more coarsely.
    growth = jnp.maximum(search.growth, 1)
    tolerance = _MARGIN * (jnp.abs(trial.start_slope) + jnp.abs(trial.end_slope))
    tolerance += jnp.where(trial.length > 0, growth, 1) * plausible_noise(
        search, trial.precision
    )
    differs = jnp.abs(gain) > tolerance
    differs |= (trial.length == 0) & (trial.grad_norm > _STEEPER * iterate.grad_norm)
    # After a far trial, the way back can round to a worse point: then ask again.
    missed = (trial.length > 0) & (-gain > noise) & ~guards.mismatch
    missed &= ~announced & ~differs & ((guards.unimproved + 1) % MAX_REJECTIONS != 0)
    refreshed = line.returns_to_iterate & trial.finite & ~missed

    jumped = jnp.abs(trial.rise) > _MARGIN * tolerance
    return Outcome(
        discarded=discarded,
        refreshed=refreshed,
        new_loss=refreshed & (announced | differs),
        unannounced=refreshed & ~announced & differs,
        probed=phase == Phase.PROBE,
        looked_ahead=(phase == Phase.LOOKAHEAD) & trial.finite,
        stepped=stepped,
        accepted=stepped & (improved | (not monotone)),
        rejected=(phase >= Phase.TRIAL) & ~stepped,
        contradicted=contradicted,
        unexplained=monotone & ~guards.mismatch & jumped,
    )
