"""What the test concludes from Newton's step and from its probes."""

import jax.numpy as jnp
from jax import Array

from nag_jax._backend import computed_once, sums
from nag_jax._convergence import probe
from nag_jax._convergence.probe import NOISE_MARGIN
from nag_jax._convergence.state import (
    FEW_PARAMETERS,
    Model,
    Run,
    Stage,
    Test,
    Verdict,
    has_plunged,
)
from nag_jax._records import Evaluation, Precision
from nag_jax._status import underflow_level
from nag_jax._trees import first_match

_ROUNDED_GAIN = 1 / 4  # Of `Test.rounding`: the nearest floats may lie so much higher.
_LEAST_STEP = 1 / 16  # Of `Test.rounding`. A step that gains less is not worth another.
_CONFIRMED = 0.1  # Of its first slope, at the end of a step that found a minimum.
_KEPT = 1 / 8  # Of the gain that the slopes promise. A tail gives less.
_TERM_ROUNDINGS = 8  # Of the loss's drop, which stands in for the size of its terms.
_CONTRACTION = 4  # The least by which Newton's steps must cut the gain that is left.
# A gradient that is noisy or biased leaves a gain that no step can take. It is believed
# to be noise up to these shares of the loss's drop, and of the loss.
_NOISY_DROP, _NOISY_LOSS = 1e-8, 1e-3


def judge_step(
    test: Test,
    model: Model,
    evaluation: Evaluation,
    far: Array,
    run: Run,
    precision: Precision,
) -> tuple[Test, Array]:
    """Whether Newton's step gained what it should, which noise would not."""
    step = evaluation.params - run.params
    start, end, length = sums(
        model.gradient * step, evaluation.gradient * step, jnp.abs(jnp.sign(step))
    )
    if precision.size > FEW_PARAMETERS:  # The model has moved on from the start.
        start = -2 * test.predicted
    by_slopes, by_loss = -(start + end) / 2, run.loss - evaluation.loss
    noise = NOISE_MARGIN * test.noise
    real = (by_slopes > test.predicted / 2) & (run.mismatch | (by_loss >= -noise))
    real |= (by_slopes > 0) & (by_loss > noise + test.rounding) & ~run.mismatch
    real &= (
        (test.stage == Stage.STEP) & (length > 0) & jnp.isfinite(by_slopes + by_loss)
    )
    gain = jnp.where(run.mismatch, by_slopes, jnp.minimum(by_slopes, by_loss + noise))
    confirmed = jnp.abs(end) < _CONFIRMED * jnp.abs(start)
    real &= (gain > _KEPT * by_slopes) & (
        ~far | confirmed | probe.is_worth_going_far(gain, run)
    )
    real = computed_once(real)
    return test._replace(stepped=test.stepped | real), real


def is_closer(test: Test) -> Array:
    """Whether Newton's steps are still closing in."""
    contracts = _CONTRACTION * test.predicted < test.last_predicted
    return test.stepped & contracts & (test.predicted > _LEAST_STEP * test.rounding)


def decide(test: Test, run: Run, precision: Precision) -> Array:
    limits, size = jnp.finfo(run.loss.dtype), jnp.abs(run.loss)
    eps, left = float(limits.eps), test.predicted
    faint = jnp.maximum(size, jnp.abs(run.first_loss)) < underflow_level(size.dtype)
    unmoved = run.drop == 0
    blind = (faint & (~unmoved | test.flat)) | (unmoved & ~test.curved & ~run.grew)

    noise = probe.own_noise(test, run, precision)
    if precision.size > FEW_PARAMETERS:
        # Conjugate gradients take rounding in the slopes for a gain, where it is flat.
        terms = jnp.minimum(test.noise, _TERM_ROUNDINGS * eps * run.drop)
        noise = jnp.maximum(noise, terms)
    noisy = jnp.minimum(_NOISY_DROP * run.drop, _NOISY_LOSS * size) + noise
    nothing = _ROUNDED_GAIN * test.rounding
    nothing += jnp.where(test.stepped, 0, eps**1.5 * (run.drop + size))
    # An exact fit cannot be bettered, whatever parameters it has no need of.
    plateau = (precision.size - test.n_idle < run.first_live) & (size > eps * run.drop)
    lowest = jnp.where(
        plateau & (run.drop > test.resolved), Verdict.PLATEAU, Verdict.MINIMUM
    )
    in_order = [
        (test.on_tail | has_plunged(run.first_loss, run.loss), Verdict.DIVERGED),
        (is_closer(test) & (test.gained == 0), Verdict.CLOSER),
        (blind & (test.gained == 0), Verdict.BLIND),
        (test.rough | (test.falling & ~test.curved), Verdict.ELSEWHERE),
        ((test.gained == 0) & (left <= nothing), lowest),
        (run.lenient & (test.gained + left <= nothing + noisy), lowest),
    ]
    return first_match(in_order, Verdict.ELSEWHERE)
