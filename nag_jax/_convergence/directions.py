"""The directions that the test probes, and the model that it builds from them.

With few parameters it takes each in turn, made conjugate to those before, which factors
the Hessian exactly. With many it takes conjugate gradients.
"""

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import finite_or_zero, norms, ratio, times
from nag_jax._backend import dot, sums
from nag_jax._convergence.probe import Probe, reach
from nag_jax._convergence.state import Model, Test
from nag_jax._records import Precision

_SPAN = 2  # A new direction's length, in units of `Test.lengths`.


def seeded(seed: Array, like: Array, size: int) -> Array:
    """Numbers of either sign, from ½ to 1 in size, that depend on `seed` alone."""
    position = jnp.arange(like.size, dtype=jnp.uint32)
    bits = position + (seed.astype(jnp.uint32) + 1) * jnp.uint32(0x9E3779B9)
    for shift, odd in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 0x9E3779B1)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(odd)
    uniform = (bits >> 16).astype(like.dtype) / 2**16
    return jnp.where(position < size, jnp.where(uniform < 0.5, uniform - 1, uniform), 0)


def is_dormant(model: Model, size: int) -> Array:
    """Where a network that was started at zeros has not moved, and has no slope."""
    real = jnp.arange(model.origin.size) < size
    return real & (model.origin == 0) & (model.gradient == 0)


def scaled(direction: Array, lengths: Array) -> Array:
    """`direction` at about the length that resolves its curvature."""
    spans = ratio(direction, lengths)
    spans = ratio(spans, jnp.max(jnp.abs(spans)))
    return finite_or_zero(_SPAN * lengths * spans / norms(spans)[0])


def downhill(direction: Array, gradient: Array, keeps_side: Array) -> Array:
    turns = ~keeps_side & (sums(direction * gradient)[0] > 0)
    return jnp.where(turns, -direction, direction)


def equilibrated(
    lengths: Array, probe: Probe, model: Model, energy: Array, precision: Precision
) -> Array:
    """Lengths at which each parameter's gradient would change by about `energy`."""
    (spans,) = sums(ratio(probe.step, lengths) ** 2)
    response = jnp.abs(probe.change * lengths) * jnp.sqrt(precision.size / spans)
    boldest = precision.params**-0.5
    factor = jnp.clip(jnp.sqrt(energy / response), 1 / boldest, boldest)
    new = lengths * jnp.where(jnp.isfinite(response), factor, 1 / boldest)
    idle = (response == 0) & (model.gradient == 0)
    return jnp.where(idle, jnp.minimum(new, reach(model.origin)), new)


def coordinate(index: Array, lengths: Array) -> Array:
    return jnp.where(jnp.arange(lengths.size, dtype=index.dtype) == index, lengths, 0)


def with_row(
    basis: Array, index: Array, step: Array, energy: Array, wanted: Array
) -> Array:
    row = step[: len(basis)] / jnp.sqrt(energy)
    rows = jnp.arange(len(basis), dtype=index.dtype)[:, None]
    return jnp.where(wanted & (rows == index), row[None], basis)


def newton_step(model: Model) -> tuple[Array, Array]:
    """The step to the minimum in the span of the basis, and its gain."""
    size = len(model.basis)
    slopes = times(model.basis, model.gradient[:size])
    step = jnp.pad(-dot(slopes, model.basis), (0, model.origin.size - size))
    return step, sums(slopes * slopes)[0] / 2


def moved(model: Model, probe: Probe, share: Array) -> Model:
    """The model at `share` of the way along the probe."""
    step, change = (jnp.where(share == 0, 0, x) for x in (probe.step, probe.change))
    rise = share * (probe.slope + share * probe.energy / 2)
    return model._replace(
        origin=model.origin + share * step,
        gradient=model.gradient + share * change,
        loss=model.loss + jnp.where(share == 0, 0, rise),
    )


def conjugate_gradient(model: Model, test: Test, probe: Probe, follows: Array) -> Array:
    """Steepest descent in units of the lengths, conjugate to a probe it follows."""
    slopes = test.lengths * model.gradient
    descent = -test.lengths * ratio(slopes, jnp.max(jnp.abs(slopes)))
    share = sums(descent * probe.change)[0] / probe.energy
    return jnp.where(follows, descent - share * probe.step, descent)
