"""Test whether a point is a minimum, one evaluation at a time.

The test measures the noise in the loss, and then the curvature along a set of conjugate
directions. The point is a minimum if none of them leads down, and if Newton's step
gains nothing that the loss or the slopes can resolve. Every length comes from these
measurements, so the units and origins of the parameters and the loss do not matter.
"""

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import ratio
from nag_jax._backend import computed_once, sums
from nag_jax._convergence import probe, scales, sequence, verdict
from nag_jax._convergence.state import (
    Model,
    Run,
    Stage,
    Test,
    Verdict,
    least_gain,
)
from nag_jax._records import Evaluation, Precision, blank
from nag_jax._trees import select

_MOST_MISSES = 3  # By then it is not rounding that keeps a probe from arriving.
_LEAST_PART = 0.01  # Of a gain, that a parameter must have earned to go far.
_MISS = 0.1  # Of the probe's length.


def take(
    test: Test,
    model: Model,
    evaluation: Evaluation,
    begins: Array,
    run: Run,
    precision: Precision,
) -> tuple[Test, Model, Array]:
    """Take a probe or, if `begins`, the point to test. Say if it is a better point."""
    here = model._replace(
        origin=evaluation.params, gradient=evaluation.gradient, loss=evaluation.loss
    )
    first = _begin(test, here, run, precision)
    test, model, better = _advance(test, model, here, evaluation, run, precision)
    test, model = select(begins, first, (test, model))
    return test, model, better & ~begins


def _begin(
    last: Test, model: Model, run: Run, precision: Precision
) -> tuple[Test, Model]:
    lengths = probe.roundings(precision) * precision.each * jnp.abs(model.origin)
    lengths = jnp.where(lengths == 0, precision.params**2 * run.typical, lengths)
    limits, (slope,) = (
        jnp.finfo(lengths.dtype),
        sums(jnp.abs(model.gradient * model.origin)),
    )
    vanished = (
        slope
        < (least_gain(run.drop) + float(limits.tiny / limits.eps)) / precision.params
    )
    on_tail = vanished & run.grew & (run.drop > 0)
    test = blank(
        Test,
        lengths,
        lengths=lengths,
        stage=jnp.where(on_tail, Stage.TAIL, Stage.NOISE),
        on_tail=on_tail,
        noise=precision.loss * jnp.abs(run.loss),
        rounding=least_gain(run.drop),
        last_predicted=jnp.where(
            last.verdict == Verdict.CLOSER, last.predicted, limits.max
        ),
    )
    direction = scales.noise_probe(model, precision) * sequence.random_signs(
        test, precision
    )
    direction = jnp.where(on_tail, model.origin, direction)
    return test, model._replace(direction=direction, basis=jnp.zeros_like(model.basis))


def _advance(
    test: Test,
    model: Model,
    here: Model,
    evaluation: Evaluation,
    run: Run,
    precision: Precision,
) -> tuple[Test, Model, Array]:
    seen = probe.measure(model, evaluation)
    asked, missed = sums(
        ratio(model.direction, test.lengths) ** 2,
        ratio(evaluation.params - (model.origin + model.direction), test.lengths) ** 2,
    )
    astray = ~(missed <= _MISS**2 * jnp.maximum(asked, 1))
    again = astray & (test.misses < _MOST_MISSES)

    gain, far = (
        probe.gain(seen, evaluation.loss, test, run, precision),
        probe.is_far(evaluation.params, run),
    )
    gain = computed_once(
        jnp.where(
            test.searching & (~jnp.any(far) | probe.is_worth_going_far(gain, run)),
            gain,
            0,
        )
    )
    step, reading = probe.read(seen, gain, test, model, run, precision)
    new = scales.note(test, model, seen, reading, run, precision)
    new, stepped = verdict.judge_step(
        new, model, evaluation, jnp.any(far), run, precision
    )
    # A projection that holds a probe back hides what lies beyond.
    new = new._replace(gained=new.gained + gain, rough=new.rough | astray)
    better = (gain > 0) | stepped

    # Parameters that the loss ignores, or that have saturated, must not move along.
    way = evaluation.params - run.params
    part = jnp.abs(model.gradient * way) + jnp.abs(evaluation.gradient * way)
    idle = (
        better
        & (way != 0)
        & ((part == 0) | (far & (part < _LEAST_PART * (gain + test.predicted))))
    )
    again |= jnp.any(idle) & (test.misses < _MOST_MISSES)
    direction = jnp.where(idle, run.params - model.origin, model.direction)
    repeat = test._replace(misses=test.misses + 1), model._replace(direction=direction)

    low = seen.rise <= precision.loss * jnp.where(
        test.place == 0, jnp.abs(run.loss), run.drop
    )
    new = new._replace(on_tail=new.on_tail & (low | (test.stage != Stage.TAIL)))

    model = select(better | ((test.stage == Stage.STEP) & seen.finite), here, model)
    new, model = sequence.turn(new, model, seen, step, reading, better, precision)
    code = jnp.where(
        new.stage == Stage.DONE, verdict.decide(new, run, precision), Verdict.PENDING
    )
    new = new._replace(verdict=code.astype(jnp.int32), misses=jnp.int32(0))
    again = computed_once(again)
    new, model = select(again, repeat, (new, model))
    return new, model, better & ~again
