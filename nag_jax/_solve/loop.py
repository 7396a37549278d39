"""The compiled loop that drives any Optax optimizer, for one run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from nag_jax import _checks
from nag_jax._optax.inspection import lookahead_params
from nag_jax._optax.states import NagIterateState, QuasiNewtonState
from nag_jax._solve import history, signals
from nag_jax._solve.history import History, Log
from nag_jax._solve.task import (
    Limits,
    Packed,
    Task,
    evaluate,
    fingerprint,
    open_optimizer,
)
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import (
    Tree,
    find,
    first_match,
    in_any_lane,
    select,
    working_dtype,
)


class Point(NamedTuple):
    """Parameters with their own readings. `score` is the monitor's, or the loss."""

    params: Tree
    value: Array
    grad_norm: Array
    aux: Tree
    score: Array


class RunState(NamedTuple):
    """`Result.state`: all that a later call needs to go on along the same path."""

    params: Tree  # Where the optimizer wants its next gradient.
    opt_state: optax.OptState
    best: Point
    unimproved: Array  # Iterations since the score last fell.
    data: Array  # The fingerprint of `args`.


class Carry(NamedTuple):
    state: RunState
    status: Array
    n_steps: Array
    n_iters: Array
    n_evals: Array
    log: Log
    loss_changed: Array
    stall: signals.Stall


def reading(task: Task, n_evals: Any, point: Point) -> History:
    return History(
        n_evals, point.value, point.score if task.monitored else None, point.aux
    )


def begin(task: Task, optimizer: Packed, params: Tree, state: Any) -> Carry:
    """Start from `params`, or resume a `RunState` or a bare optimizer state."""
    params, init = _strongly_typed(params), open_optimizer(optimizer).init
    value, aux, _ = jax.eval_shape(evaluate, task, params)
    dtype = jnp.promote_types(value.dtype, working_dtype(params))
    unknown, none = jnp.array(jnp.inf, dtype), jnp.int32(0)
    aux = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), aux)
    best, data = Point(params, unknown, unknown, aux, unknown), fingerprint(task)

    changed = jnp.array(False)
    if state is not None:
        _checks.check_alike(
            "It was made by another optimizer, or for other parameters; leave it out "
            "to start afresh.",
            optimizer=jax.eval_shape(init, params),
            state=state.opt_state if isinstance(state, RunState) else state,
        )
    if isinstance(state, RunState):
        changed = state.data != data
        kept = jax.tree.map(jnp.shape, state.best) == jax.tree.map(jnp.shape, best)
        best = select(changed, best, state.best) if kept else best
        unimproved = jnp.where(changed, 0, state.unimproved)
        state = RunState(state.params, state.opt_state, best, unimproved, data)
    else:
        state = RunState(
            params, init(params) if state is None else state, best, none, data
        )
    log = history.start(reading(task, none, best), dtype)
    running, stall = jnp.int32(Status.RUNNING), signals.Stall(unknown, unknown, none)
    return _strongly_typed(Carry(state, running, none, none, none, log, changed, stall))


def _strongly_typed(tree: Tree) -> Tree:
    # A weak type that turned strong after one chunk would compile the next again.
    return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), tree)


def run(
    task: Task, optimizer: Packed, limits: Limits, carry: Carry, until: Any
) -> Carry:
    """Step until the run stops, or has used `until` evaluations."""
    opened = open_optimizer(optimizer)

    # Vmapped lanes that have stopped keep stepping, with their records frozen: holding
    # their whole state still would cost another pass over it.
    def unfinished(carry: Carry) -> Array:
        return in_any_lane((carry.status < FIRST_STOP) & (carry.n_evals < until))

    carry = lax.while_loop(unfinished, lambda c: _step(task, opened, limits, c), carry)
    if signals.reports_for_itself(carry.state.opt_state):
        return carry
    stalled = (carry.status == Status.STALLED) & (carry.stall.evals > 0)

    def judge() -> tuple[Array, Array]:
        converged = stalled & signals.is_stationary(task, carry.state.params)
        status = jnp.where(converged, _at_precision(limits), carry.status)
        return status, carry.n_evals + 2 * stalled.astype(jnp.int32)

    status, n_evals = lax.cond(
        in_any_lane(stalled), judge, lambda: (carry.status, carry.n_evals)
    )
    stall = carry.stall._replace(evals=jnp.where(stalled, 0, carry.stall.evals))
    return carry._replace(status=status, n_evals=n_evals, stall=stall)


def _at_precision(limits: Limits) -> Array:
    """The status where precision runs out. That cannot stand in for a given `gtol`."""
    return jnp.int32(Status.CONVERGED if limits.gtol is None else Status.STALLED)


def _step(
    task: Task,
    optimizer: optax.GradientTransformationExtraArgs,
    limits: Limits,
    carry: Carry,
) -> Carry:
    params, old, best, unimproved, data = carry.state
    active, dtype = carry.status < FIRST_STOP, best.value.dtype
    at = lookahead_params(old, params) if find(NagIterateState, old) else params
    value, aux, grad = evaluate(task, at)

    # Ours take one evaluation at a time; an Optax line search calls the loss itself.
    keywords: dict[str, Any] = {"value_fn": lambda params: task.loss(params)[0]}
    if find(QuasiNewtonState, old):
        keywords = {"loss_changed": carry.loss_changed}
    updates, new = optimizer.update(
        grad, old, params, value=value, grad=grad, **keywords
    )
    params, value = optax.apply_updates(params, updates), value.astype(dtype)

    if signals.reports_for_itself(new):
        seen, stall = signals.from_method(old, new, grad), carry.stall
    else:
        seen, stall = signals.from_losses(carry.stall, new, value, grad)
        stall = select(active, stall, carry.stall)
    is_iterate, first = active & seen.is_iterate, carry.n_steps == 0
    n_steps, n_evals = carry.n_steps + active, carry.n_evals + active * seen.evals

    score = value
    if task.monitored:
        score = lax.cond(
            in_any_lane(is_iterate), lambda: task.score(at).astype(dtype), lambda: value
        )
    score = jnp.where(is_iterate, score, jnp.inf)
    point = Point(at, value, seen.grad_norm.astype(dtype), aux, score)
    improved = score < best.score
    unimproved = jnp.where(improved, 0, unimproved + active * seen.iterations)

    small = limits.gtol is not None and is_iterate & (point.grad_norm <= limits.gtol)
    low = limits.target is not None and is_iterate & (value <= limits.target)
    tired = limits.patience is not None and unimproved >= limits.patience
    status = first_match(
        [
            (~active, carry.status),
            (small, Status.CONVERGED),
            (low, Status.TARGET_REACHED),
            (seen.status == Status.CONVERGED, _at_precision(limits)),
            (seen.status >= FIRST_STOP, seen.status),
            (tired, Status.OUT_OF_PATIENCE),
            (n_evals >= limits.max_evals, Status.MAX_EVALS),
        ],
        Status.RUNNING,
    )

    # Even a run that fails at once returns a point with that point's own readings.
    keep = improved | (first & (best.score == jnp.inf))
    if not task.monitored:
        keep |= (is_iterate & seen.monotone) | small
    latest = reading(task, n_evals, point)
    return Carry(
        state=RunState(params, new, select(keep, point, best), unimproved, data),
        status=status,
        n_steps=n_steps,
        n_iters=carry.n_iters + active * seen.iterations,
        n_evals=n_evals,
        log=history.record(carry.log, n_steps, latest, is_iterate | first),
        loss_changed=jnp.array(False),
        stall=stall,
    )
