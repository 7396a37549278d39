"""Read how a step went: from our quasi-Newton state, or from the losses themselves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nag_jax import _stationarity
from nag_jax._optax.states import QuasiNewtonState, unpack
from nag_jax._solve.task import Task, evaluate
from nag_jax._status import Status
from nag_jax._trees import Tree, find, first_match, working_dtype

# An optimizer with no stopping rule of its own has stalled after this many evaluations
# in which the loss did not change and the gradient set no record.
_STALL_EVALS = 100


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
    evals: Array


def reports_for_itself(opt_state: optax.OptState) -> bool:
    return len(find(QuasiNewtonState, opt_state)) == 1


def from_method(old: optax.OptState, new: optax.OptState, grad: Tree) -> Signals:
    before, after = (unpack(find(QuasiNewtonState, x)[0].search) for x in (old, new))
    # Inside a chain, the method's own norm could be of another gradient.
    bare = isinstance(new, QuasiNewtonState)
    own_norm = jnp.where(after.info.adopted, after.iterate.grad_norm, jnp.nan)
    return Signals(
        grad_norm=own_norm if bare else _norm(grad),
        evals=1,
        iterations=after.info.n_iters - before.info.n_iters,
        # A wrapper such as MultiSteps may have kept this evaluation from the method.
        is_iterate=after.info.adopted & (after.info.n_evals > before.info.n_evals),
        monotone=after.info.monotone,
        status=after.info.status,
    )


def from_losses(
    stall: Stall, opt_state: optax.OptState, value: Array, grad: Tree
) -> tuple[Signals, Stall]:
    kinds = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
    searches = find(kinds, opt_state)
    evals = 1 + sum(jnp.int32(search.info.num_linesearch_steps) for search in searches)
    grad_norm = _norm(grad).astype(value.dtype)
    finite = jnp.isfinite(value + grad_norm)

    rounding = 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)
    same = jnp.abs(value - stall.last_loss) <= rounding
    same &= grad_norm >= stall.lowest_grad_norm
    lowest = jnp.minimum(grad_norm, stall.lowest_grad_norm)
    stall = Stall(value, lowest, jnp.where(same, stall.evals + evals, 0))
    status = first_match(
        [(~finite, Status.NON_FINITE), (stall.evals >= _STALL_EVALS, Status.STALLED)],
        Status.RUNNING,
    )
    return Signals(grad_norm, evals, 1, finite, False, status), stall


def is_stationary(task: Task, params: Tree) -> Array:
    """Judge a stall, at the cost of two evaluations."""
    size, norm = sum(x.size for x in jax.tree.leaves(params)), _norm(params)
    floor = jnp.where(norm > 0, norm / size**0.5, 1)

    def probe(x: Array, gradient: Array) -> Array:
        eps = float(jnp.finfo(x.dtype).eps)
        return _stationarity.probe_step(x, gradient, floor, eps).astype(x.dtype)

    grad = evaluate(task, params)[2]
    step = jax.tree.map(probe, params, grad)
    beyond = evaluate(task, optax.apply_updates(params, step))[2]
    slopes = _inner(grad, step), _inner(beyond, step)
    return _stationarity.is_stationary(*slopes, _stationarity.LOOSE_TOLERANCE)


def _inner(a: Tree, b: Tree) -> Array:
    dtype = working_dtype(a)
    parts = jax.tree.map(lambda x, y: jnp.sum((x.conj() * y).real, dtype=dtype), a, b)
    return jnp.sum(jnp.stack(jax.tree.leaves(parts)))


def _norm(tree: Tree) -> Array:
    return jnp.sqrt(_inner(tree, tree))
