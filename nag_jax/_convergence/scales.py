"""What the test learns of the noise, the rounding and each parameter's scale."""

import jax.numpy as jnp
from jax import Array

from nag_jax._backend import sums
from nag_jax._convergence import directions, probe
from nag_jax._convergence.probe import Probe, Reading
from nag_jax._convergence.state import (
    FEW_PARAMETERS,
    Model,
    Run,
    Stage,
    Test,
)
from nag_jax._records import Precision

_STIFF = 0.01  # Of a probe's energy, in one parameter.


def _noise_span(precision: Precision) -> float:
    """In roundings. Few, so that even a parameter with few digits moves little."""
    return max(probe.roundings(precision) / 16, 4)


def noise_probe(model: Model, precision: Precision) -> Array:
    return _noise_span(precision) * precision.each * jnp.abs(model.origin)


def note(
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
        own = directions.coordinate(test.place, jnp.abs(seen.step))
        lengths = jnp.where(single & (own > 0), own * factor, lengths)
    else:
        balanced = directions.equilibrated(lengths, seen, model, least, precision)
        balanced = jnp.maximum(balanced, precision.each * jnp.abs(model.origin))
        lengths = jnp.where(test.stage == Stage.LENGTHS, balanced, lengths)
    # A parameter that curves up by itself, as a last bias does, hides the way down.
    response = seen.change * seen.step
    stiff = (test.stage == Stage.DORMANT) & (test.place == 0) & test.mirrored
    stiff &= reading.done & (response > _STIFF * seen.energy) & (seen.energy > 0)
    test = test._replace(
        lengths=jnp.where(stiff, precision.params * lengths, lengths),
        noise=jnp.where(
            noisy | probe.shows_noise(seen, run),
            jnp.maximum(test.noise, noise),
            test.noise,
        ),
        rounding=jnp.where(noisy, jnp.maximum(test.rounding, rounding), test.rounding),
    )
    return test._replace(resolved=probe.resolved(test, run, precision))
