"""The order of the test's probes: lengths within directions within stages."""

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import finite_or_zero
from nag_jax._backend import computed_once
from nag_jax._convergence import directions, probe, scales, verdict
from nag_jax._convergence.probe import Probe, Reading
from nag_jax._convergence.state import (
    FEW_PARAMETERS,
    Model,
    Stage,
    Test,
)
from nag_jax._records import Precision
from nag_jax._trees import first_match, select

_NOISE_PROBES = 3
_LENGTH_PROBES = 8  # Enough to grow a length across the range of its dtype.
_CONJUGATE_GRADIENTS = 32
_SEEDED_DIRECTIONS = 6  # One that has no curvature leads down half of the time.
_SADDLE_START = 0.01  # Of a random probe.


def turn(
    test: Test,
    model: Model,
    seen: Probe,
    step: Array,
    reading: Reading,
    better: Array,
    precision: Precision,
) -> tuple[Test, Model]:
    """Try another length, or the other side, or go on to the next direction."""
    few, stage = precision.size <= FEW_PARAMETERS, test.stage
    solving, searching = test.solving, test.searching
    # With no slope to choose a side, either may lead down.
    mirror = searching & reading.done & ~test.mirrored & ~better
    mirror &= test.seeded | (reading.curved & (seen.slope == 0))
    ends = ~searching | (reading.done & ~mirror)
    curved, settled = ends & solving & reading.curved, ends & solving & ~reading.curved
    test = test._replace(
        curved=test.curved | curved,
        falling=test.falling | (searching & reading.falling),
        flat=test.flat | settled,
        rough=test.rough | (settled & (reading.sloped | reading.unsure)),
    )
    if few:
        silent = probe.is_silent(seen, reading, test, model, precision)
        test = test._replace(silent=silent, n_idle=test.n_idle + (settled & silent))

    ends, mirror, curved, settled = computed_once((ends, mirror, curved, settled))
    if few:
        basis = directions.with_row(
            model.basis, test.place, step, reading.energy, curved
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
            last_seeded & (test.place + 1 == _SEEDED_DIRECTIONS), _SADDLE_START, share
        )
        model = directions.moved(model, seen, share)

    following = computed_once(_following(test, model, settled, precision))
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
    sided = test.seeded | retry.mirrored
    step = directions.downhill(factor * step, model.gradient, sided)
    direction = finite_or_zero(jnp.where(ends, fresh, step))
    return select(ends, following, retry), model._replace(direction=direction)


def _following(
    test: Test, model: Model, exhausted: Array, precision: Precision
) -> Test:
    """The test at the start of its next direction."""
    few = precision.size <= FEW_PARAMETERS
    counts = {
        Stage.TAIL: 2,
        Stage.NOISE: _NOISE_PROBES,
        Stage.DORMANT: _SEEDED_DIRECTIONS,
        Stage.LENGTHS: _LENGTH_PROBES,
        Stage.NEWTON: precision.size if few else _CONJUGATE_GRADIENTS,
        Stage.SEEDED: _SEEDED_DIRECTIONS,
        Stage.SADDLE: _CONJUGATE_GRADIENTS,
    }
    count = first_match([(test.stage == k, x) for k, x in counts.items()], 1)
    over = (test.place + 1 >= count) | (exhausted & (not few))
    stage = test.stage + over
    # The first of a row of tests is enough for dormant parameters.
    dormant = jnp.any(directions.is_dormant(model, precision.size))
    dormant &= test.last_predicted == jnp.finfo(test.noise.dtype).max
    stage += (stage == Stage.DORMANT) & ~dormant
    progressed = (test.gained > 0) | verdict.is_closer(test)
    skips = [
        (over & test.on_tail, Stage.DONE),
        ((test.stage == Stage.DORMANT) & progressed, Stage.DONE),
        ((stage == Stage.LENGTHS) & few, Stage.NEWTON),
        ((stage >= Stage.SEEDED) & progressed, Stage.DONE),
        ((stage == Stage.SEEDED) & few & ~test.flat, Stage.DONE),
        ((stage == Stage.SADDLE) & few, Stage.DONE),
    ]
    no = jnp.array(False)
    return test._replace(
        stage=first_match(skips, stage),
        place=jnp.where(over, 0, test.place + 1),
        tries=jnp.int32(0),
        too_short=jnp.zeros_like(test.too_short),
        too_long=jnp.zeros_like(test.too_long),
        sloped=no,
        mirrored=no,
        conjugated=no,
        silent=no,
    )


def _first_direction(
    test: Test, model: Model, seen: Probe, follows: Array, precision: Precision
) -> tuple[Array, Array]:
    """The first try along the direction that `test` is at, and Newton's gain."""
    random, few = random_signs(test, precision), precision.size <= FEW_PARAMETERS
    awake = ~directions.is_dormant(model, precision.size)
    direction = jnp.where(
        (test.stage == Stage.DORMANT) & awake, 0, random * test.lengths
    )
    at_random = (test.stage == Stage.LENGTHS) | test.seeded
    if few:
        line = directions.coordinate(test.place, test.lengths)
        direction = jnp.where(
            at_random, directions.scaled(direction, test.lengths), line
        )
        step, predicted = directions.newton_step(model)
        predicted = jnp.where(test.stage == Stage.STEP, predicted, test.predicted)
    else:
        line = directions.conjugate_gradient(
            model, test, seen, follows & (test.place > 0)
        )
        direction = directions.scaled(
            jnp.where(at_random, direction, line), test.lengths
        )
        step, predicted = 0, test.predicted
    direction = directions.downhill(direction, model.gradient, at_random)
    for stage, other in (
        (Stage.TAIL, -model.origin / 2),
        (Stage.NOISE, scales.noise_probe(model, precision) * random),
        (Stage.STEP, step),
    ):
        direction = jnp.where(test.stage == stage, other, direction)
    return direction, predicted


def random_signs(test: Test, precision: Precision) -> Array:
    seed = test.stage * FEW_PARAMETERS + test.place
    return directions.seeded(seed, test.lengths, precision.size)
