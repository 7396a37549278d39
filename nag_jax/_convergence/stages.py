"""Test whether a point is a minimum, one evaluation at a time.

The test measures the noise in the loss, and then the curvature along a set of conjugate
directions. The point is a minimum if none of them leads down, and if Newton's step gains
nothing that either the loss or the slopes can resolve. Every length comes from these
measurements, so the units and origins of the parameters and the loss do not matter.
"""

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import finite_or_zero, ratio
from nag_jax._backend import computed_once, sums
from nag_jax._convergence import directions, probe
from nag_jax._convergence.probe import NOISE_MARGIN, Probe, Reading
from nag_jax._convergence.state import (
    FEW_PARAMETERS,
    Model,
    Run,
    Stage,
    Test,
    Verdict,
    least_gain,
)
from nag_jax._records import Evaluation, Precision, blank
from nag_jax._status import underflow_level
from nag_jax._trees import first_match, select

_NOISE_PROBES = 3
_LENGTH_PROBES = 8  # Enough to grow a length across the range of its dtype.
_CONJUGATE_GRADIENTS = 32
_SEEDED_DIRECTIONS = 6  # One that has no curvature leads down half of the time.
_SADDLE_START = 0.01  # Of a random probe.
_MOST_MISSES = 3  # By then it is not rounding that keeps a probe from arriving.
_LEAST_PART = 0.01  # Of a gain, that a parameter must have earned to go far.
_MISS = 0.1  # Of the probe's length.
_ROUNDINGS = 16  # Of gain. Rounding in a loss is several times that of its arguments.
_CONFIRMED = 0.1  # Of its first slope, at the end of a step that found a minimum.
_CONTRACTION = 4  # The least by which Newton's steps must cut the gain that is left.
# A gradient that is noisy or biased leaves a gain that no step can take. It is believed
# to be noise up to these shares of the loss's drop, and of the loss.
_NOISY_DROP, _NOISY_LOSS = 1e-6, 1e-3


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
    *later, better = _advance(test, model, here, evaluation, run, precision)
    return *select(begins, first, tuple(later)), better & ~begins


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
    direction = _roundings(model, precision) * _random(test, precision)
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

    searching = (test.stage >= Stage.NEWTON) & (test.stage != Stage.STEP)
    gain, far = (
        probe.gain(seen, evaluation.loss, test, run, precision),
        probe.is_far(evaluation.params, run),
    )
    gain = computed_once(
        jnp.where(
            searching & (~jnp.any(far) | probe.is_worth_going_far(gain, run)), gain, 0
        )
    )
    step, reading = probe.read(seen, gain, test, model, run, precision)
    new = _note_scales(test, model, seen, reading, run, precision)
    new, stepped = _judge_step(new, model, evaluation, jnp.any(far), run, precision)
    # A projection that holds a probe back hides what lies beyond.
    new = new._replace(gained=new.gained + gain, rough=new.rough | astray)
    better = (gain > 0) | stepped

    # Parameters that the loss ignores, or that have saturated, must not be carried along.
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
        test.index == 0, jnp.abs(run.loss), run.drop
    )
    new = new._replace(on_tail=new.on_tail & (low | (test.stage != Stage.TAIL)))

    model = select(better | ((test.stage == Stage.STEP) & seen.finite), here, model)
    new, model = _turn(new, model, seen, step, reading, searching, better, precision)
    verdict = jnp.where(
        new.stage == Stage.DONE, _verdict(new, run, precision), Verdict.PENDING
    )
    new = new._replace(verdict=verdict.astype(jnp.int32), misses=jnp.int32(0))
    again = computed_once(again)
    return *select(again, repeat, (new, model)), better & ~again


def _noise_span(precision: Precision) -> float:
    """In roundings. Few, so that even a parameter with few digits moves little."""
    return max(probe.roundings(precision) / 16, 4)


def _roundings(model: Model, precision: Precision) -> Array:
    return _noise_span(precision) * precision.each * jnp.abs(model.origin)


def _random(test: Test, precision: Precision) -> Array:
    seed = test.stage * FEW_PARAMETERS + test.index
    return directions.seeded(seed, test.lengths, precision.size)


def _note_scales(
    test: Test,
    model: Model,
    seen: Probe,
    reading: Reading,
    run: Run,
    precision: Precision,
) -> Test:
    """Learn the noise and the lengths from the probes that are meant for them."""
    noisy = (test.stage == Stage.NOISE) & seen.finite
    (energy,) = sums(jnp.abs(seen.step * seen.change))
    rounding = energy / _noise_span(precision) ** 2
    noise = jnp.abs(seen.rise - seen.trapezoid)

    least, lengths = test.resolved, test.lengths
    if precision.size <= FEW_PARAMETERS:
        factor = jnp.where(
            seen.energy > 0, jnp.minimum(jnp.sqrt(least / seen.energy), 1), 1
        )
        single = (test.stage == Stage.NEWTON) & ~test.conjugated & ~reading.lost
        own = directions.coordinate(test.index, jnp.abs(seen.step))
        lengths = jnp.where(single & (own > 0), own * factor, lengths)
    else:
        balanced = directions.equilibrated(lengths, seen, model, least, precision)
        balanced = jnp.maximum(balanced, precision.each * jnp.abs(model.origin))
        lengths = jnp.where(test.stage == Stage.LENGTHS, balanced, lengths)
    test = test._replace(
        lengths=lengths,
        noise=jnp.where(
            noisy | probe.shows_noise(seen, run),
            jnp.maximum(test.noise, noise),
            test.noise,
        ),
        rounding=jnp.where(noisy, jnp.maximum(test.rounding, rounding), test.rounding),
    )
    return test._replace(resolved=probe.resolved(test, run, precision))


def _judge_step(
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
    # Far out on a tail, the slopes promise much more than the loss gives.
    gain = jnp.where(run.mismatch, by_slopes, jnp.minimum(by_slopes, by_loss + noise))
    confirmed = jnp.abs(end) < _CONFIRMED * jnp.abs(start)
    real &= (gain > by_slopes / 8) & (
        ~far | confirmed | probe.is_worth_going_far(gain, run)
    )
    real = computed_once(real)
    return test._replace(stepped=test.stepped | real), real


def _turn(
    test: Test,
    model: Model,
    seen: Probe,
    step: Array,
    reading: Reading,
    searching: Array,
    better: Array,
    precision: Precision,
) -> tuple[Test, Model]:
    """Try another length, or the other side, or go on to the next direction."""
    few, stage = precision.size <= FEW_PARAMETERS, test.stage
    solving = (stage == Stage.NEWTON) | (stage == Stage.SADDLE)
    # With no slope to choose a side, either may lead down.
    mirror = searching & reading.done & ~test.mirrored & ~better
    mirror &= (stage == Stage.SEEDED) | (reading.curved & (seen.slope == 0))
    ends = ~searching | (reading.done & ~mirror)
    curved, settled = ends & solving & reading.curved, ends & solving & ~reading.curved
    test = test._replace(
        curved=test.curved | curved,
        falling=test.falling | (searching & reading.falling),
        flat=test.flat | settled,
        rough=test.rough | (settled & reading.sloped),
    )

    ends, mirror, curved, settled = computed_once((ends, mirror, curved, settled))
    if few:
        basis = directions.with_row(
            model.basis, test.index, step, reading.energy, curved
        )
        model = model._replace(basis=basis)
    else:
        share = jnp.where(curved & ~better, -seen.slope / seen.energy, 0)
        predicted = jnp.where(better, 0, test.predicted)
        predicted -= jnp.where(curved, share * seen.slope / 2, 0)
        test = test._replace(
            predicted=jnp.where(stage == Stage.NEWTON, predicted, test.predicted)
        )
        last_seeded = ends & (stage == Stage.SEEDED) & seen.finite & ~better
        share = jnp.where(
            last_seeded & (test.index + 1 == _SEEDED_DIRECTIONS), _SADDLE_START, share
        )
        model = directions.moved(model, seen, share)

    following = computed_once(_following(test, settled, precision))
    fresh, predicted = _first_direction(following, model, seen, curved, precision)
    following = following._replace(predicted=predicted)

    step = jnp.where(reading.lost | (reading.energy == 0), model.direction, step)
    factor = jnp.where(mirror, -1, reading.factor)
    too_short = jnp.where(reading.lost, test.too_short, jnp.where(factor > 1, 1, 0))
    too_long = jnp.where(reading.lost, 1, test.too_long)
    retry = test._replace(
        tries=test.tries + 1,
        too_short=jnp.where(mirror, 0, too_short / factor),
        too_long=jnp.where(mirror | better, 0, too_long / factor),
        sloped=reading.sloped,
        mirrored=test.mirrored | mirror,
        conjugated=test.conjugated | (reading.conjugated & ~reading.lost),
    )
    sided = (stage == Stage.SEEDED) | retry.mirrored
    step = jnp.where(
        sided, factor * step, directions.downhill(factor * step, model.gradient)
    )
    direction = finite_or_zero(jnp.where(ends, fresh, step))
    return select(ends, following, retry), model._replace(direction=direction)


def _following(test: Test, exhausted: Array, precision: Precision) -> Test:
    """The test at the start of its next direction."""
    few = precision.size <= FEW_PARAMETERS
    counts = {
        Stage.TAIL: 2,
        Stage.NOISE: _NOISE_PROBES,
        Stage.LENGTHS: _LENGTH_PROBES,
        Stage.NEWTON: precision.size if few else _CONJUGATE_GRADIENTS,
        Stage.SEEDED: _SEEDED_DIRECTIONS,
        Stage.SADDLE: _CONJUGATE_GRADIENTS,
    }
    count = first_match([(test.stage == k, x) for k, x in counts.items()], 1)
    over = (test.index + 1 >= count) | (exhausted & (not few))
    stage = test.stage + over
    progressed = (test.gained > 0) | _is_closer(test)
    skips = [
        (over & test.on_tail, Stage.DONE),
        ((stage == Stage.LENGTHS) & few, Stage.NEWTON),
        ((stage >= Stage.SEEDED) & progressed, Stage.DONE),
        ((stage == Stage.SEEDED) & few & ~test.flat, Stage.DONE),
        ((stage == Stage.SADDLE) & few, Stage.DONE),
    ]
    no = jnp.array(False)
    return test._replace(
        stage=first_match(skips, stage),
        index=jnp.where(over, 0, test.index + 1),
        tries=jnp.int32(0),
        too_short=jnp.zeros_like(test.too_short),
        too_long=jnp.zeros_like(test.too_long),
        sloped=no,
        mirrored=no,
        conjugated=no,
    )


def _first_direction(
    test: Test, model: Model, seen: Probe, follows: Array, precision: Precision
) -> tuple[Array, Array]:
    """The first try along the direction that `test` is at, and Newton's gain."""
    random = _random(test, precision)
    if precision.size <= FEW_PARAMETERS:
        line = directions.coordinate(test.index, test.lengths)
        step, predicted = directions.newton_step(model)
        predicted = jnp.where(test.stage == Stage.STEP, predicted, test.predicted)
    else:
        line = directions.conjugate_gradient(
            model, test, seen, follows & (test.index > 0)
        )
        line, step, predicted = directions.scaled(line, test.lengths), 0, test.predicted
    direction = directions.downhill(line, model.gradient)
    at_random = (test.stage == Stage.LENGTHS) | (test.stage == Stage.SEEDED)
    for chosen, other in (
        (test.stage == Stage.TAIL, -model.origin / 2),
        (test.stage == Stage.NOISE, _roundings(model, precision) * random),
        (at_random, directions.scaled(test.lengths * random, test.lengths)),
        (test.stage == Stage.STEP, step),
    ):
        direction = jnp.where(chosen, other, direction)
    return direction, predicted


def _is_closer(test: Test) -> Array:
    """Whether Newton's steps are still closing in."""
    contracts = _CONTRACTION * test.predicted < test.last_predicted
    return test.stepped & contracts & (_ROUNDINGS * test.predicted > test.rounding)


def _verdict(test: Test, run: Run, precision: Precision) -> Array:
    limits, size = jnp.finfo(run.loss.dtype), jnp.abs(run.loss)
    eps, left = float(limits.eps), test.predicted
    faint = jnp.maximum(size, jnp.abs(run.first_loss)) < underflow_level(size.dtype)
    unmoved = run.drop == 0
    blind = (faint & (~unmoved | test.flat)) | (unmoved & ~test.curved & ~run.grew)

    noise = probe.own_noise(test, run, precision)
    noisy = jnp.minimum(_NOISY_DROP * run.drop, _NOISY_LOSS * size) + noise
    nothing = _ROUNDINGS * test.rounding
    nothing += jnp.where(test.stepped, 0, eps**1.5 * (run.drop + size))
    in_order = [
        (test.on_tail, Verdict.DIVERGED),
        (_is_closer(test) & (test.gained == 0), Verdict.CLOSER),
        (blind & (test.gained == 0), Verdict.BLIND),
        (test.rough, Verdict.ELSEWHERE),
        ((test.gained == 0) & (left <= nothing), Verdict.MINIMUM),
        (run.lenient & (test.gained + left <= nothing + noisy), Verdict.MINIMUM),
    ]
    return first_match(in_order, Verdict.ELSEWHERE)
