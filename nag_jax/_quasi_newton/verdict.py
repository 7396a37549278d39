"""Classify an evaluation: what was it for, and did it succeed?"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._quasi_newton.state import Phase, Search, Watch, unknown_loss
from nag_jax._quasi_newton.trial import Evaluation, Precision, Trial

MAX_REJECTIONS = 64


class Verdict(NamedTuple):
    discarded: Array  # The loss changed while a step was out, so nothing compares.
    refreshed: Array  # The accepted point was evaluated again, and is adopted.
    renewed: Array  # ...and the loss there is a new one.
    surprised: Array  # ...of which the caller said nothing.
    probed: Array
    looked_ahead: Array  # The look-ahead point becomes the origin.
    stepped: Array  # The step passed its test, or needed none.
    accepted: Array  # ...and its end is the new iterate.
    rejected: Array
    foreign: Array  # The loss moved far more than this step can explain.

    @property
    def adopted(self) -> Array:
        return self.accepted | self.refreshed

    @property
    def restarted(self) -> Array:
        """The step was sound, but the look-ahead cost more than it gained."""
        return self.stepped & ~self.accepted


def loss_noise(search: Search, precision: Precision) -> Array:
    """Changes in the loss up to this size carry no information."""
    return search.watch.noise + 4 * precision.loss * jnp.abs(search.accepted.loss)


def plausible_noise(watch: Watch, loss: Array, precision: Precision) -> Array:
    """The most that rounding can explain.

    Residuals are rounded at the size of the data, for which the first loss stands in,
    so the error of a sum of squares falls only with the square root of the loss.
    """
    size = jnp.abs(loss)
    data = jnp.maximum(size, jnp.abs(watch.first_loss))
    return 64 * precision.loss * jnp.sqrt(size) * jnp.sqrt(data)


def classify(
    search: Search,
    evaluation: Evaluation,
    trial: Trial,
    precision: Precision,
    sufficient_decrease: float,
    guarded: bool,
) -> Verdict:
    line, accepted, watch = search.line, search.accepted, search.watch
    discarded = evaluation.loss_changed & ~line.returns_to_iterate
    is_trial = ~discarded & (line.phase == Phase.TRIAL)
    is_forced = ~discarded & (line.phase == Phase.FORCED)
    gain = accepted.loss - evaluation.loss
    noise = loss_noise(search, precision)

    # Slopes decide where the loss is lost in rounding, or is not the gradient's.
    required = sufficient_decrease * trial.start_slope
    by_slopes = guarded & ~trial.negligible & (trial.trapezoid <= required)
    rise = jnp.where(line.estimated, -gain, trial.rise)
    decreased = jnp.where(
        watch.mismatch, by_slopes, (rise <= required) | (by_slopes & (rise <= noise))
    )
    # An estimated origin can lie so near the minimum that no step is left to take.
    landed = line.estimated & trial.negligible & (gain > noise)
    tested = is_trial & ((trial.start_slope < 0) | landed) & decreased
    stepped = trial.finite & (tested | is_forced)
    improved = jnp.where(
        watch.mismatch | (jnp.abs(gain) <= noise),
        (line.rise + trial.trapezoid <= 0) | line.estimated,
        gain > 0,
    )

    # At the accepted point, only the rounding of `params + updates` explains a change.
    announced = evaluation.loss_changed | (accepted.loss == unknown_loss(gain.dtype))
    explained = jnp.abs(trial.start_slope) + jnp.abs(trial.end_slope)
    # Weights that have grown cancel each other, and round the loss more coarsely.
    growth = jnp.maximum(accepted.norm / jnp.maximum(watch.first_norm, 1), 1)
    coarse = jnp.where(trial.length > 0, growth, 1)
    tolerance = 2 * explained + coarse * plausible_noise(
        watch, accepted.loss, precision
    )
    differs = jnp.abs(gain) > tolerance
    differs |= (trial.length == 0) & (trial.grad_norm > 4 * accepted.grad_norm)
    # After a far trial, the way back can round to a worse point: then ask again.
    missed = (trial.length > 0) & (-gain > noise) & ~watch.mismatch
    missed &= ~announced & ~differs & (watch.idle % MAX_REJECTIONS < MAX_REJECTIONS - 1)
    refreshed = line.returns_to_iterate & trial.finite & ~missed

    return Verdict(
        discarded=discarded,
        refreshed=refreshed,
        renewed=refreshed & (announced | differs),
        surprised=refreshed & ~announced & differs,
        probed=~discarded & (line.phase == Phase.PROBE),
        looked_ahead=~discarded & (line.phase == Phase.LOOKAHEAD) & trial.finite,
        stepped=stepped,
        accepted=stepped & (improved | (not guarded)),
        rejected=(is_trial | is_forced) & ~stepped,
        foreign=guarded & ~watch.mismatch & (jnp.abs(trial.rise) > 2 * tolerance),
    )
