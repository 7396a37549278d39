"""What the test of convergence knows while it runs."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nag_jax._records import Counter, Flag, Number

# Up to this many parameters the test measures the whole Hessian.
FEW_PARAMETERS = 64
_ROUNDINGS = 64  # Of the largest slope: a generous bound on the error of the others.


class Stage(enum.IntEnum):
    TAIL = 0  # Where the gradient has underflowed: twice the parameters, and half.
    NOISE = 1  # Steps of a few roundings, which show the noise.
    DORMANT = 2  # Random steps of the parameters that are still zero, with no slope.
    LENGTHS = 3  # With many parameters: the length at which each one responds.
    NEWTON = 4  # Conjugate directions, which add up to Newton's step.
    STEP = 5  # That step.
    SEEDED = 6  # Random directions, which find the ways down that have no curvature.
    SADDLE = 7  # With many parameters: conjugate directions from a random point.
    DONE = 8


class Verdict(enum.IntEnum):
    PENDING = 0
    MINIMUM = 1
    CLOSER = 2  # Newton's step worked, so test the new point.
    ELSEWHERE = 3  # There is more to gain, or the loss is not smooth here.
    BLIND = 4  # The loss is flat, or underflows.
    DIVERGED = 5  # The loss only falls further as the parameters grow.
    PLATEAU = 6  # Nothing is lower, but only as a parameter has lost its effect.


class Test(NamedTuple):
    """Energies are in the loss's units: a probe p has pᵀHp, for the Hessian H."""

    lengths: Array  # For each parameter, a probe whose energy is `resolved`.
    stage: Counter
    place: Counter  # Of the direction within the stage.
    verdict: Counter
    noise: Number  # Of the loss.
    rounding: Number  # The energy of rounding the parameters.
    resolved: Number  # An energy that stands clear of both.
    gained: Number  # By probes that lowered the loss.
    predicted: Number  # The gain of Newton's step.
    last_predicted: Number  # The same in the test before, if that led to this one.
    stepped: Flag  # Whether that step was taken.
    on_tail: Flag  # Whether the loss is as low at both points of the first stage.
    curved: Flag  # Whether any direction curves up.
    falling: Flag  # Whether any curves down.
    flat: Flag  # Whether any has no curvature that can be measured.
    rough: Flag  # Whether any had to be given up, or has a slope but no minimum.
    n_idle: Counter  # With few parameters: how many the loss does not depend on.
    # The search for the right length along the present direction.
    tries: Counter
    misses: Counter  # Points in a row that were not the one asked for.
    too_short: Number  # A length that was, relative to the present one; or zero.
    too_long: Number  # Likewise.
    sloped: Flag  # Whether the last probe that was not lost had a real slope.
    mirrored: Flag  # Whether this is the direction's second side.
    conjugated: Flag  # Whether the direction moves more than a single parameter.
    silent: Flag  # Whether that parameter was moved with no effect.

    @property
    def seeded(self) -> Array:
        return (self.stage == Stage.DORMANT) | (self.stage == Stage.SEEDED)

    @property
    def solving(self) -> Array:
        return (self.stage == Stage.NEWTON) | (self.stage == Stage.SADDLE)

    @property
    def searching(self) -> Array:
        """Whether the stage looks for the right length along each direction."""
        return self.seeded | self.solving


class Model(NamedTuple):
    """The point from which probes start. The next one is at `origin + direction`."""

    origin: Array
    gradient: Array
    direction: Array
    loss: Array
    basis: Array  # With few parameters: rows v with vᵀHv = 1, conjugate to each other.


class Run(NamedTuple):
    """What the test needs to know of the run that it judges."""

    params: Array  # The best point so far.
    loss: Array
    first_loss: Array
    first_live: Array  # `count_live` at the start, or zero where bounds may idle some.
    typical: Array  # The size of a parameter, as far as it is known.
    routine: Array  # Whether the optimizer is still making progress.
    grew: Array  # Whether the parameters are larger than at the start.
    lenient: Array  # Whether the optimizer has already started afresh in vain.
    mismatch: Array  # Whether the gradient is known not to be the loss's.

    @property
    def drop(self) -> Array:
        return jnp.maximum(self.first_loss - self.loss, 0)

    @property
    def stake(self) -> Array:
        return stake(self.first_loss, self.loss)


def stake(first_loss: Array, loss: Array) -> Array:
    """The loss's drop so far, or all that is left if it falls towards zero."""
    return jnp.minimum(jnp.abs(loss), jnp.maximum(first_loss - loss, 0))


def count_live(slopes: Array, size: int) -> Array:
    """Of few parameters, how many have a slope that is surely not just rounding."""
    if size > FEW_PARAMETERS:
        return jnp.int32(0)
    sizes = jnp.abs(slopes)
    rounding = _ROUNDINGS * jnp.finfo(sizes.dtype).eps * jnp.max(sizes)
    return jnp.sum(sizes > rounding, dtype=jnp.int32)


def has_plunged(first_loss: Array, loss: Array) -> Array:
    """Whether the loss has fallen so far that its square would soon overflow."""
    depth = float(jnp.finfo(loss.dtype).max) ** 0.45
    return loss < jnp.minimum(first_loss, 0) - depth - jnp.abs(first_loss)


def empty_basis(size: int, dtype: DTypeLike) -> Array:
    return jnp.zeros((size, size) if size <= FEW_PARAMETERS else (1, 1), dtype)


def least_gain(drop: Array) -> Array:
    """Gains below this are nothing, even at zero, where rounding sets no limit.

    It leaves x⁸ within one rounding of the distance that the run has come.
    """
    limits = jnp.finfo(drop.dtype)
    eps4 = float(limits.eps) ** 4
    return jnp.maximum(drop * eps4 * eps4, 4 * float(limits.tiny))
