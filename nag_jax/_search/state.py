"""The records that the quasi-Newton methods carry. Vectors are flat (see `layout`)."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nag_jax._convergence.state import Test, stake
from nag_jax._records import Counter, Flag, Number


class Phase(enum.IntEnum):
    """What the next evaluation is for. The first four are at the iterate."""

    START = 0  # Adopt what comes back, and set the scale of H.
    RESET = 1  # The same, after the old H has failed.
    REFRESH = 2  # Adopt what comes back: the loss may have changed.
    VERIFY = 3  # Refresh, then start the test of convergence.
    PROBE = 4  # A point that the test of convergence asked for.
    LOOKAHEAD = 5  # The gradient at w + μv.
    TRIAL = 6  # A step that must lower the loss.
    FORCED = 7  # A step that is taken untested.


def largest(dtype: DTypeLike) -> float:
    """Stands for a loss not yet seen, or no limit, and keeps the state finite."""
    return float(jnp.finfo(dtype).max)


class Iterate(NamedTuple):
    """The accepted point w."""

    params: Array
    units: Array  # s. Lengths and norms are of w/s, and slopes of s∘∇E.
    loss: Number
    grad_norm: Number  # Euclidean, for the user.
    steepness: Number  # ‖s∘∇E‖
    norm: Number
    rounding: Number  # How far rounding the parameters can move the loss.


class LineSearch(NamedTuple):
    """The search from the look-ahead point y. It asks for y + αd next."""

    origin: Array  # y
    gradient: Array  # g, at y
    direction: Array  # d
    loss: Number  # At y.
    rise: Number  # E(y) − E(w), as estimated from slopes.
    estimated: Flag  # Whether the loss and gradient at y were never evaluated.
    slope: Number  # gᵀd
    length: Number  # ‖d‖
    step_size: Number  # α
    limit: Number  # The longest step allowed.
    phase: Counter

    @property
    def returns_to_iterate(self) -> Array:
        return self.phase <= Phase.VERIFY


class Safeguards(NamedTuple):
    """What is known of noise, wrong gradients and stalls."""

    rejections: Counter  # Trials since the last accepted one.
    discrepancy: Number  # The last trial's change in loss, less what slopes predicted.
    predicted: Number  # That trial's −gᵀp.
    mismatches: Counter  # Rejections in a row whose discrepancy shrank with the step.
    noise: Number  # The measured rounding error of the loss.
    mismatch: Flag  # Whether the gradient is known not to be the loss's.
    first_loss: Number
    first_norm: Number
    first_live: Counter  # How many parameters had a slope at the start.
    trusted_norm: Number  # Up to here the loss is taken to have a regular minimum.
    best_loss: Number
    best_steepness: Number
    unimproved: Counter  # Evaluations since either best improved.
    stalled: Flag  # Whether the next test is for want of progress.
    failed_tests: Counter  # Since then.
    loss_changes: Number  # A fading count of changes of the loss that cost a step.


class Info(NamedTuple):
    """What `diagnostics` and the drivers read."""

    n_iters: Counter  # Accepted iterates.
    n_evals: Counter
    n_restarts: Counter
    status: Counter
    adopted: Flag  # Whether the last point evaluated is now the iterate.
    monotone: Flag  # Whether the iterate is always the best point.
    left_at_iterate: Flag  # Whether `params` are the iterate, after a whole iteration.
    fell_back: Flag  # Whether `value_fn` was given but could not be used.


class Search(NamedTuple):
    """Everything that the iteration reads and writes."""

    iterate: Iterate
    line: LineSearch
    safeguards: Safeguards
    info: Info
    test: Test
    basis: Array  # The test's.
    curvature: Any  # A `Curvature`.
    memory: dict[str, Array]  # The method's own scalars.

    @property
    def stake(self) -> Array:
        return stake(self.safeguards.first_loss, self.iterate.loss)

    @property
    def growth(self) -> Array:
        """Of the parameters' norm, since the start."""
        return self.iterate.norm / jnp.maximum(self.safeguards.first_norm, 1)


RECORDS = {
    "iterate": Iterate,
    "line": LineSearch,
    "safeguards": Safeguards,
    "info": Info,
    "test": Test,
}
