"""The records that the quasi-Newton methods carry. Vectors are flat (see `layout`).

The order of the fields is part of the checkpoint format (see `packing`).
"""

import enum
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

Number = Annotated[Array, "a real scalar"]
Counter = Annotated[Array, "an int32 scalar"]
Flag = Annotated[Array, "a boolean scalar"]


class Phase(enum.IntEnum):
    """What the next evaluation is for. The first four are at the accepted point."""

    START = 0  # Adopt what comes back, and set the scale of H.
    RESET = 1  # The same, after the old H has failed.
    REFRESH = 2  # Adopt what comes back: the loss may have changed.
    AUDIT = 3  # Refresh, then probe.
    PROBE = 4  # Test whether the accepted point is stationary.
    LOOKAHEAD = 5  # The gradient at w + μv.
    TRIAL = 6  # A step that must lower the loss.
    FORCED = 7  # mNAQ's explicit step, which is taken untested.


def unknown_loss(dtype: DTypeLike) -> float:
    """Stands for a loss not yet seen, or no limit, and keeps the state finite."""
    return float(jnp.finfo(dtype).max)


class Accepted(NamedTuple):
    """The iterate w."""

    params: Array
    loss: Number
    grad_norm: Number
    norm: Number
    rounding: Number  # How far rounding the parameters can move the loss.


class Line(NamedTuple):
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
        return self.phase <= Phase.AUDIT


class Curvature(NamedTuple):
    """The inverse Hessian H; `dense` and `limited` each say what the fields hold.

    They share one record because `optax.tree_map_params` needs a structure that does
    not depend on the number of parameters.
    """

    matrix: Array
    left: Array
    right: Array
    diagonal: Array
    scale: Array
    image: Array  # The last product with the origin's gradient, kept for reuse.
    slot: Array  # Where `left` and `right` are written next.


class Watch(NamedTuple):
    """What the safeguards remember."""

    rejections: Counter  # Trials since the last accepted one.
    discrepancy: Number  # The last trial's change in loss, less what slopes predicted.
    predicted: Number  # That trial's −gᵀp.
    strikes: Counter  # Rejections in a row whose discrepancy shrank with the step.
    noise: Number  # The measured rounding error of the loss.
    mismatch: Flag  # Whether the gradient is known not to be the loss's.
    first_loss: Number
    first_norm: Number
    steepest: Number  # The largest gradient norm seen on the scale of the start.
    best_loss: Number
    best_grad_norm: Number
    idle: Counter  # Evaluations since either best improved.
    alarms: Counter  # Failed probes since then.
    changes: Number  # A fading count of changes of the loss that cost a step.


class Tally(NamedTuple):
    n_iters: Counter  # Accepted iterates.
    n_evals: Counter
    n_restarts: Counter
    status: Counter
    adopted: Flag  # Whether the last point evaluated is now the accepted one.
    monotone: Flag  # Whether the accepted point is always the best one.
    parked: Flag  # Whether `params` were left at the iterate, as whole iterations do.
    fell_back: Flag  # Whether `value_fn` was given but could not be used.


class Search(NamedTuple):
    """Everything that the iteration reads and writes."""

    accepted: Accepted
    line: Line
    curvature: Curvature
    pace: Any  # The step rule's own record.
    watch: Watch
    tally: Tally
