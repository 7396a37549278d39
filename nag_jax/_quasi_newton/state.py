"""The records that the quasi-Newton methods carry. Users checkpoint these.

Vectors are flat (see `layout`). Optax finds `value`, `grad` and `count` by name, so
each of those names appears exactly once.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nag_jax._trees import Tree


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
    loss: Array
    grad_norm: Array
    norm: Array
    rounding: Array  # How far rounding the parameters can move the loss.


class Line(NamedTuple):
    """The search from the look-ahead point y. It asks for y + αd next."""

    origin: Array  # y
    gradient: Array  # g, at y
    direction: Array  # d
    loss: Array  # At y.
    rise: Array  # E(y) − E(w), as estimated from slopes.
    estimated: Array  # Whether the loss and gradient at y were never evaluated.
    slope: Array  # gᵀd
    length: Array  # ‖d‖
    step_size: Array  # α
    limit: Array  # The longest step allowed.
    phase: Array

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

    rejections: Array  # Trials since the last accepted one.
    discrepancy: Array  # The last trial's change in loss, less what slopes predicted.
    predicted: Array  # That trial's −gᵀp.
    strikes: Array  # Rejections in a row whose discrepancy shrank with the step.
    noise: Array  # The measured rounding error of the loss.
    mismatch: Array  # Whether the gradient is known not to be the loss's.
    first_loss: Array
    first_norm: Array
    steepest: Array  # The largest gradient norm seen on the scale of the start.
    best_loss: Array
    best_grad_norm: Array
    idle: Array  # Evaluations since either best improved.
    alarms: Array  # Failed probes since then.
    changes: Array  # A fading count of changes of the loss that cost a step.


class Tally(NamedTuple):
    n_iters: Array  # Accepted iterates.
    n_evals: Array
    n_restarts: Array
    status: Array
    adopted: Array  # Whether the last point evaluated is now the accepted one.
    monotone: Array  # Whether the accepted point is always the best one.


class Search(NamedTuple):
    """Everything that the iteration reads and writes."""

    accepted: Accepted
    line: Line
    curvature: Curvature
    pace: Any  # The step rule's own record.
    watch: Watch
    tally: Tally


class QuasiNewtonState(NamedTuple):
    """The Optax state of `mnaq`, `naq` and `ssnaq`."""

    search: Search
    value: Array  # With `grad`, for `optax.value_and_grad_from_state`; inf if stale.
    grad: Tree
    parked: Array  # Whether `params` were left at the iterate, as whole iterations do.
    fell_back: Array  # Whether `value_fn` was given but could not be used.
    count: Array  # Calls of `update`, as in Optax.
