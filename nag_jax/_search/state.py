"""The records that the quasi-Newton methods carry. Vectors are flat (see `layout`)."""

import enum
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

Number = Annotated[Array, "a real scalar"]
Counter = Annotated[Array, "an int32 scalar"]
Flag = Annotated[Array, "a boolean scalar"]


class Phase(enum.IntEnum):
    """What the next evaluation is for. The first four are at the iterate."""

    START = 0  # Adopt what comes back, and set the scale of H.
    RESET = 1  # The same, after the old H has failed.
    REFRESH = 2  # Adopt what comes back: the loss may have changed.
    VERIFY = 3  # Refresh, then probe.
    PROBE = 4  # Test whether the iterate is stationary.
    LOOKAHEAD = 5  # The gradient at w + μv.
    TRIAL = 6  # A step that must lower the loss.
    FORCED = 7  # A step that is taken untested.


def largest(dtype: DTypeLike) -> float:
    """Stands for a loss not yet seen, or no limit, and keeps the state finite."""
    return float(jnp.finfo(dtype).max)


class Iterate(NamedTuple):
    """The accepted point w."""

    params: Array
    loss: Number
    grad_norm: Number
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
    steepest: Number  # The largest gradient norm seen on the scale of the start.
    best_loss: Number
    best_grad_norm: Number
    unimproved: Counter  # Evaluations since either best improved.
    failed_probes: Counter  # Since then.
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
    curvature: Any  # A `Curvature`.
    memory: dict[str, Array]  # The method's own scalars.


RECORDS = {
    "iterate": Iterate,
    "line": LineSearch,
    "safeguards": Safeguards,
    "info": Info,
}


def blank(record: Any, vector: Array, **given: Any) -> Any:
    """A record with zeros in the fields that are not given."""
    dtypes = {Number: vector.dtype, Counter: jnp.int32, Flag: bool}
    return record._make(
        given.get(name, jnp.zeros_like(vector))
        if kind is Array
        else jnp.asarray(given.get(name, 0), dtypes[kind])
        for name, kind in record.__annotations__.items()
    )
