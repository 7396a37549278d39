"""Find, along one direction, the shortest probe that measures the curvature well."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import ratio, times
from nag_jax._backend import computed_once, dot, sums
from nag_jax._convergence.state import Model, Run, Stage, Test, least_gain
from nag_jax._records import Evaluation, Precision

NOISE_MARGIN = 4  # The largest of a few samples is seldom further below the bound.
PRODUCTIVE = 1e-2  # A share of `Run.stake` that no weight gains by running away.
_LEAST_SHARE = 1e-7  # A tail that gains less would take weights beyond 1e4.
_FEWEST_ROUNDINGS = 8  # A probe of so many measures the curvature to a few percent.
_ABOVE_NOISE = 16  # A probe's energy, in units of the loss's noise.
_BRACKET = 8  # A probe goes at least so many times as far as the minimum along it.
_TOO_LONG = 16  # Times the length that is needed.
_SPARE = 2  # On a new length, so that it is enough at the first try.
_PAST_MINIMUM = 1.25  # So that the slope there tells a minimum from a tail.
_VANISHED = 1e-4  # Of the slope at the origin.
_LOUDEST = 1e-3  # Of the loss. A larger jump is an edge, not noise.
_COARSE = 1e-8  # Of the loss's drop. A far origin makes rounding so large.
_BEND = 0.25  # Of its energy: the most that a probe may have along earlier directions.
_LONG = 0.01  # Of a parameter's size.
_MOST_TRIES = 24  # Enough to cross the range of float64.
_LARGEST_SHARE = 0.5  # Of a parameter's size, for a probe that shows no slope.


class Probe(NamedTuple):
    """The step p to the point received, and the change q in the gradient."""

    step: Array
    change: Array
    finite: Array
    rise: Array  # The change in loss.
    slope: Array  # gᵀp at the origin.
    energy: Array  # pᵀq

    @property
    def trapezoid(self) -> Array:
        """The change in loss that the slopes predict."""
        return self.slope + self.energy / 2


class Reading(NamedTuple):
    """A probe, less its parts along the basis, and what to do about it."""

    energy: Array
    conjugated: Array  # Whether any were taken away.
    curved: Array  # The curvature is positive, and well measured.
    falling: Array  # The curvature is negative.
    sloped: Array  # The slope is more than rounding.
    lost: Array  # The probe is too long to say anything of its origin.
    done: Array
    unsure: Array  # No length was right, and rounding could hide a slope.
    factor: Array  # For the length of the next try.


def roundings(precision: Precision) -> float:
    """How many a probe spans: its error is then far below the step that it judges."""
    return max(precision.params**-0.25, _FEWEST_ROUNDINGS)


def own_noise(test: Test, run: Run, precision: Precision) -> Array:
    """The noise, unless it is just the rounding of the value, which slopes escape."""
    rounding = _ABOVE_NOISE * precision.loss * jnp.abs(run.loss)
    return jnp.where(test.noise > rounding, test.noise, 0)


def resolved(test: Test, run: Run, precision: Precision) -> Array:
    """The energy at which a probe stands clear of rounding and noise."""
    local = _ABOVE_NOISE * precision.params * run.drop
    ample = jnp.minimum(roundings(precision) ** 2 * test.rounding, local)
    noise = own_noise(test, run, precision) + precision.loss * run.stake
    least = _FEWEST_ROUNDINGS**2 * test.rounding + _ABOVE_NOISE * noise
    return ample + least + precision.loss**2 * jnp.abs(run.loss)


def reach(params: Array) -> Array:
    """The longest probe of each parameter where nothing suggests a longer one."""
    return _LARGEST_SHARE * jnp.maximum(jnp.abs(params), 1)


def measure(model: Model, evaluation: Evaluation) -> Probe:
    step = evaluation.params - model.origin
    change = evaluation.gradient - model.gradient
    slope, energy = sums(model.gradient * step, change * step)
    rise = evaluation.loss - model.loss
    finite = jnp.isfinite(rise + slope + energy)
    return Probe(step, change, finite, rise, slope, energy)


def is_far(point: Array, run: Run) -> Array:
    """Whether each parameter has doubled."""
    return jnp.abs(point) > 2 * jnp.maximum(jnp.abs(run.params), run.typical)


def is_worth_going_far(gain: Array, run: Run) -> Array:
    """Weights would run out along tails if any gain were."""
    return gain > jnp.where(run.routine, PRODUCTIVE, _LEAST_SHARE) * run.stake


def shows_noise(probe: Probe, run: Run) -> Array:
    """Whether the loss jumped a little, although its slope stayed about as small."""
    jump, descent = jnp.abs(probe.rise - probe.trapezoid), jnp.abs(probe.slope)
    end = jnp.abs(probe.slope + probe.energy)
    steady = jnp.minimum(descent, end) > _VANISHED**0.5 * jnp.maximum(descent, end)
    return (
        steady
        & (descent + end < _VANISHED * jump)
        & (jump < _LOUDEST * (jnp.abs(run.loss) + run.drop))
    )


def is_coarse(test: Test, run: Run) -> Array:
    """Whether the parameters have few digits left, as when their origin is far away."""
    return test.rounding > _COARSE * run.drop


def slope_error(spans: Array, test: Test, run: Run, precision: Precision) -> Array:
    """Rounding in the gradient gives a slope even to a direction that is flat.

    `spans` is the probe's squared length, in units of `Test.lengths`.
    """
    error = jnp.minimum(precision.params**2 * jnp.abs(run.loss), test.rounding)
    return NOISE_MARGIN * jnp.sqrt(error) * jnp.sqrt(test.resolved) * jnp.sqrt(spans)


def gain(
    probe: Probe, loss: Array, test: Test, run: Run, precision: Precision
) -> Array:
    """By how much the probe has surely improved on the best point, or zero.

    Slopes must agree with the loss, and decide alone where it is lost in noise.
    """
    by_loss, by_slopes = run.loss - loss, -probe.trapezoid
    noise = NOISE_MARGIN * (test.noise + test.rounding) + test.resolved / _BRACKET
    seen = ~run.mismatch & (by_loss > noise)
    hidden = run.mismatch | (jnp.abs(by_loss) <= noise)
    least = test.resolved / _BRACKET + precision.params * run.drop
    (spans,) = sums(ratio(probe.step, test.lengths) ** 2)
    error = slope_error(spans, test, run, precision)
    hidden &= by_slopes > least + jnp.where(
        test.conjugated & ~is_coarse(test, run), error, 0
    )
    # Far out on a tail, the slopes promise much more than the loss gives.
    kept = run.mismatch | (by_slopes <= _BRACKET * jnp.maximum(by_loss, noise))
    amount = jnp.where(seen, by_loss, jnp.where(hidden, by_slopes, 0))
    agreed = (by_slopes > 0) | (seen & (by_loss > PRODUCTIVE * run.stake))
    return jnp.where(probe.finite & kept & agreed, amount, 0)


def is_silent(
    probe: Probe, reading: Reading, test: Test, model: Model, precision: Precision
) -> Array:
    """Whether this direction's parameter has no effect here, if it has further off."""
    effect, moves = jnp.abs(probe.energy) + jnp.abs(probe.slope), probe.step != 0
    long = jnp.any(moves & (jnp.abs(probe.step) > _LONG * jnp.abs(model.origin)))
    silent = long & (_ABOVE_NOISE * effect < test.resolved)
    silent |= jnp.any(moves) & (effect <= precision.params * test.rounding)
    # One that is merely near zero has an effect in the end, which others may share.
    shared = reading.conjugated & ~reading.lost & (2 * reading.energy < probe.energy)
    shared &= probe.energy > 0
    return (test.silent | (silent & ~test.conjugated)) & ~shared


def read(
    probe: Probe,
    gained: Array,
    test: Test,
    model: Model,
    run: Run,
    precision: Precision,
) -> tuple[Array, Reading]:
    """The probe less its parts along the basis, and what that shows."""
    least, size, seeded = test.resolved, len(model.basis), test.seeded
    step, shared, conjugates = probe.step, jnp.zeros_like(least), jnp.array(False)
    single = (test.stage == Stage.NEWTON) & (size == precision.size) & ~test.conjugated
    if size == precision.size:
        # Gram and Schmidt's process, in the inner product of the Hessian.
        shares = times(model.basis, probe.change[:size])
        (shared,) = sums(shares * shares)
        conjugates = ~seeded & (~single | (jnp.abs(probe.energy) + shared >= least))
        conjugates &= shared <= _TOO_LONG**2 * (least + _BRACKET * jnp.abs(probe.slope))
        conjugates = computed_once(conjugates)
        step -= jnp.pad(
            dot(jnp.where(conjugates, shares, 0), model.basis), (0, step.size - size)
        )
    natural = test.lengths / (roundings(precision) * precision.params)
    limit = jnp.maximum(reach(model.origin), jnp.where(single | seeded, 0, natural))
    slope, spans, extent = sums(
        model.gradient * step, ratio(step, test.lengths) ** 2, (step / limit) ** 2
    )
    descent, energy = jnp.abs(slope), probe.energy - jnp.where(conjugates, shared, 0)

    error = slope_error(spans, test, run, precision)
    floor = jnp.where(single | seeded, least, jnp.maximum(least / _SPARE**2, error))
    sloped = descent > least / _BRACKET + jnp.where(single, 0, error)

    # A probe is lost if it leaves the basin, a curved valley, or the loss's domain.
    explained = NOISE_MARGIN * (jnp.abs(probe.slope) + jnp.abs(probe.energy))
    lost = ~run.mismatch & (probe.rise > explained + _ABOVE_NOISE * test.noise + least)
    overshoot = PRODUCTIVE * run.drop + _ABOVE_NOISE * test.noise + _TOO_LONG**2 * least
    lost |= sloped & ~run.mismatch & (probe.rise > overshoot)
    lost |= jnp.abs(probe.slope + probe.energy) < _VANISHED * descent
    lost |= ~probe.finite | (test.conjugated & ~conjugates)
    lost &= (gained == 0) & ~shows_noise(probe, run)

    # The energy grows with the square of the length, and the slope with the length.
    known = jnp.maximum(jnp.abs(energy), jnp.abs(probe.energy) / roundings(precision))
    to_minimum, to_resolve = descent / known, jnp.sqrt(floor / known)
    factor = _SPARE * jnp.maximum(_BRACKET * to_minimum, to_resolve)
    too_long = (factor < 1 / _TOO_LONG) & ((descent > 0) | seeded)
    turned = (gained > 0) & (energy >= descent / 2)
    bracketed = (energy >= jnp.maximum(_BRACKET * descent, floor)) & ~too_long
    # Coarse floats need long probes, which can take a bent valley's wall for its floor.
    coarse = is_coarse(test, run)
    bent = shared > jnp.where(test.conjugated & coarse, _BEND, 1) * jnp.abs(energy)
    cancelled = ~seeded & bent & (conjugates | (shared > least))
    curved = ~lost & ~cancelled & (bracketed | turned)

    # Go for the minimum of a real slope, and down a curve until the loss shows it.
    straight = sloped & (jnp.abs(energy) < descent / 2)
    factor = jnp.where(straight, _PAST_MINIMUM * to_minimum, factor)
    clear = precision.loss**0.5 * jnp.maximum(jnp.abs(run.loss), run.drop)
    clear += least_gain(run.drop) / precision.params**3
    falling = (energy < -floor) & ~cancelled & ~straight
    wanted = jnp.where(gained > 0, clear, precision.params * run.drop)
    steeper = jnp.maximum(_SPARE * jnp.sqrt(wanted / known), _BRACKET)
    factor = jnp.where(falling, steeper, jnp.where(known > 0, factor, jnp.inf))
    factor = jnp.where(cancelled & ~conjugates, jnp.sqrt(least / shared), factor)

    # The bounds close in as in bisection, on the logarithm of the length.
    boldest = precision.params**-0.5
    room = jnp.where(test.too_long > 0, jnp.sqrt(test.too_long), boldest)
    back = jnp.where(test.too_short > 0, jnp.sqrt(test.too_short), 1 / boldest)
    factor = jnp.where(lost, back, jnp.clip(factor, 1 / boldest, room))
    unguided = jnp.where(
        single, descent + known == 0, ~sloped & (jnp.abs(energy) < floor)
    )
    unguided &= ~lost
    factor = jnp.where(unguided, jnp.minimum(factor, extent**-0.5), factor)

    done = curved | (unguided & (_SPARE**2 * extent > 1)) | (falling & (gained > clear))
    done |= ~lost & ~cancelled & (room < _SPARE)
    given_up = ~done & (test.tries + 1 >= _MOST_TRIES)
    # A bent valley of minima also ends so. Only coarse floats could hide its slope.
    unsure = given_up & coarse
    sloped = jnp.where(lost, test.sloped, sloped)
    flags = conjugates, curved, falling, sloped, lost, done | given_up, unsure
    reading = Reading(energy, *flags, factor)
    return step, computed_once(reading)
