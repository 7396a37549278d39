"""Read how a step went: from our quasi-Newton state, or from the losses themselves."""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from nag_jax._algebra import norm_from, squares_in_range
from nag_jax._convergence.state import count_live
from nag_jax._methods.nagn import Nagn
from nag_jax._methods.ssnaq import Ssnaq
from nag_jax._optax.layout import Layout
from nag_jax._optax.states import QuasiNewtonState, unpack
from nag_jax._status import Status
from nag_jax._trees import Tree, find, first_match, working_dtype

# An optimizer with no stopping rule of its own has stalled after this many evaluations
# in which the loss did not change and the gradient set no record.
_STALL_EVALS = 100
# If noise keeps the loss moving, it is tested when neither has set a record for this
# long, and for half of the run, and lies within this share of its drop from its record.
_IDLE_EVALS, _NEAR_RECORD = 200, 1e-4


class Point(NamedTuple):
    """Parameters with their own readings. `score` is the monitor's, or the loss."""

    params: Tree
    value: Array
    grad_norm: Array
    aux: Tree
    score: Array


class Signals(NamedTuple):
    grad_norm: Array  # Valid at iterates.
    evals: Any
    iterations: Any
    is_iterate: Array  # Whether the point just evaluated may be returned.
    monotone: Any  # Whether the latest iterate is always the one to return.
    status: Array


class Stall(NamedTuple):
    last_loss: Array
    lowest_grad_norm: Array
    lowest_loss: Array
    first_loss: Array
    first_live: Array
    evals: Array  # With no change.
    idle: Array  # Evaluations with no record.
    escapes: Array  # From saddles.

    @property
    def is_frozen(self) -> Array:
        return self.evals >= _STALL_EVALS


def reports_for_itself(opt_state: optax.OptState) -> bool:
    return len(find(QuasiNewtonState, opt_state)) == 1


def _method_names(opt_state: optax.OptState) -> list[str]:
    return [name for x in find(QuasiNewtonState, opt_state) for name in x.search.method]


def check_honours_bounds(opt_state: optax.OptState) -> None:
    names = _method_names(opt_state)
    if names not in ([Ssnaq.name], [Nagn.name]):
        raise ValueError(
            f"{' with '.join(names) or 'This optimizer'} cannot honour bounds; use "
            "ssnaq or nagn, as the drivers do by default."
        )


def takes_residuals(opt_state: optax.OptState) -> bool:
    return Nagn.name in _method_names(opt_state)


def from_method(
    old: optax.OptState, new: optax.OptState, grad: Tree, bounded: bool
) -> Signals:
    before, after = (unpack(find(QuasiNewtonState, x)[0].search) for x in (old, new))
    # Inside a chain, the method's own norm could be of another gradient. With bounds
    # it is needed all the same, as it leaves out the parameters that they hold.
    bare = isinstance(new, QuasiNewtonState) or bounded
    own_norm = jnp.where(after.info.adopted, after.iterate.grad_norm, jnp.nan)
    return Signals(
        grad_norm=own_norm if bare else gradient_norm(grad, own_norm.dtype),
        evals=jnp.maximum(after.info.n_evals - before.info.n_evals, 1),
        iterations=after.info.n_iters - before.info.n_iters,
        # A wrapper such as MultiSteps may have kept this evaluation from the method.
        is_iterate=after.info.adopted & (after.info.n_evals > before.info.n_evals),
        monotone=after.info.monotone,
        status=after.info.status,
    )


def from_losses(
    stall: Stall, opt_state: optax.OptState, value: Array, grad: Tree, n_evals: Array
) -> tuple[Signals, Stall]:
    kinds = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
    searches = find(kinds, opt_state)
    evals = 1 + sum(jnp.int32(search.info.num_linesearch_steps) for search in searches)
    grad_norm = gradient_norm(grad, value.dtype)
    finite = jnp.isfinite(value + grad_norm)

    rounding = 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    flatter = grad_norm < stall.lowest_grad_norm
    same = (jnp.abs(value - stall.last_loss) <= rounding) & ~flatter
    record = flatter | (value < stall.lowest_loss - rounding)
    first, layout = stall.first_loss == jnp.inf, Layout.of(grad)
    n_live = count_live(layout.ravel(grad), layout.size)
    stall = stall._replace(
        last_loss=value,
        lowest_grad_norm=jnp.minimum(grad_norm, stall.lowest_grad_norm),
        lowest_loss=jnp.minimum(value, stall.lowest_loss),
        first_loss=jnp.where(first, value, stall.first_loss),
        first_live=jnp.where(first, n_live, stall.first_live),
        evals=jnp.where(same, stall.evals + evals, 0),
        idle=jnp.where(record, 0, stall.idle + evals),
    )
    near = value - stall.lowest_loss <= _NEAR_RECORD * (stall.first_loss - value)
    due = stall.is_frozen | (
        near & (stall.idle >= jnp.maximum(_IDLE_EVALS, n_evals // 2))
    )
    status = first_match(
        [(~finite, Status.NON_FINITE), (due, Status.STALLED)], Status.RUNNING
    )
    return Signals(grad_norm, evals, 1, finite, False, status), stall


def gradient_norm(grad: Tree, dtype: DTypeLike) -> Array:
    working = working_dtype(grad)
    sizes = (jnp.abs(x).astype(working) for x in jax.tree.leaves(grad))
    totals = zip(
        *([jnp.sum(x) for x in squares_in_range(size)] for size in sizes), strict=True
    )
    return norm_from(*(reduce(jnp.add, parts) for parts in totals)).astype(dtype)
