"""The compiled loop that drives any Optax optimizer, for one run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from nag_jax import _checks, _stationarity
from nag_jax._inspect import lookahead_params
from nag_jax._nag import NagIterateState
from nag_jax._quasi_newton.packing import QuasiNewtonState, unpack
from nag_jax._quasi_newton.state import Tally
from nag_jax._solve import history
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
    mean_over_lanes,
    select,
    working_dtype,
)

# An optimizer with no stopping rule of its own has stalled after this many evaluations
# in which neither the loss nor the gradient changed.
_STALL_EVALS = 100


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
    previous: Array  # The last loss, and the lowest gradient norm.
    unchanged: Array  # Evaluations for which they have stayed the same.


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

    resumed, changed = isinstance(state, RunState), jnp.array(False)
    if state is not None:
        _checks.check_alike(
            "It was made by another optimizer, or for other parameters; leave it out "
            "to start afresh.",
            optimizer=jax.eval_shape(init, params),
            state=state.opt_state if resumed else state,
        )
    if resumed:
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
    running, previous = jnp.int32(Status.RUNNING), jnp.full(2, unknown)
    return _strongly_typed(
        Carry(state, running, none, none, none, log, changed, previous, none)
    )


def _strongly_typed(tree: Tree) -> Tree:
    # A weak type that turned strong after one chunk would compile the next again.
    return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), tree)


def run(
    task: Task,
    optimizer: Packed,
    limits: Limits,
    carry: Carry,
    until: Any,
    quorum: float = 0,
) -> Carry:
    """Step until the run stops, or has used `until` evaluations.

    Under vmap it also returns when no more than `quorum` of the lanes are running.
    """
    opened = open_optimizer(optimizer)

    # Vmapped lanes that have stopped keep stepping, with their records frozen: holding
    # their whole state still would cost another pass over it.
    def unfinished(carry: Carry) -> Array:
        active = carry.status < FIRST_STOP
        quorate = mean_over_lanes(active.astype(jnp.float32)) > quorum
        return quorate & in_any_lane(active & (carry.n_evals < until))

    carry = lax.while_loop(unfinished, lambda c: _step(task, opened, limits, c), carry)
    if _tally(carry.state.opt_state) is not None:
        return carry
    stalled = in_any_lane(carry.unchanged >= _STALL_EVALS)
    return lax.cond(stalled, lambda c: _probe_stall(task, c), lambda c: c, carry)


def _tally(opt_state: optax.OptState) -> Tally | None:
    """The counts and status of our quasi-Newton method, if just one is in charge."""
    found = find(QuasiNewtonState, opt_state)
    return unpack(found[0].search).tally if len(found) == 1 else None


def _step(
    task: Task,
    optimizer: optax.GradientTransformationExtraArgs,
    limits: Limits,
    carry: Carry,
) -> Carry:
    params, opt_state, best, unimproved, data = carry.state
    active, dtype, before = (
        carry.status < FIRST_STOP,
        best.value.dtype,
        _tally(opt_state),
    )
    at = params
    if find(NagIterateState, opt_state):
        at = lookahead_params(opt_state, params)
    value, aux, grad = evaluate(task, at)

    # Ours take one evaluation at a time; an Optax line search calls the loss itself.
    keywords: dict[str, Any] = {"value_fn": lambda params: task.loss(params)[0]}
    if find(QuasiNewtonState, opt_state):
        keywords = {"loss_changed": carry.loss_changed}
    updates, opt_state = optimizer.update(
        grad, opt_state, params, value=value, grad=grad, **keywords
    )
    params = optax.apply_updates(params, updates)

    value, tally = value.astype(dtype), _tally(opt_state)
    grad_norm = _grad_norm(grad, opt_state).astype(dtype)
    evals = 1 + _line_search_evals(opt_state)
    previous, unchanged = carry.previous, carry.unchanged
    if tally is None or before is None:
        is_iterate = jnp.isfinite(value + grad_norm)
        monotone, iterations = False, 1
        previous = jnp.stack([value, jnp.minimum(grad_norm, carry.previous[1])])
        rounding = 4 * jnp.finfo(dtype).eps * jnp.abs(value)
        same = jnp.abs(value - carry.previous[0]) <= rounding
        same &= grad_norm >= carry.previous[1]
        unchanged = jnp.where(
            active & same, unchanged + evals, jnp.where(active, 0, unchanged)
        )
        own_status = first_match(
            [
                (~is_iterate, Status.NON_FINITE),
                (unchanged >= _STALL_EVALS, Status.STALLED),
            ],
            Status.RUNNING,
        )
    else:
        # A wrapper such as MultiSteps may have kept this evaluation from the method.
        is_iterate = tally.adopted & (tally.n_evals > before.n_evals)
        monotone, iterations = tally.monotone, tally.n_iters - before.n_iters
        own_status = tally.status
    is_iterate &= active

    score = value
    if task.monitored:
        monitor = lambda: task.score(at).astype(dtype)  # noqa: E731
        score = lax.cond(in_any_lane(is_iterate), monitor, lambda: value)
    point = Point(at, value, grad_norm, aux, jnp.where(is_iterate, score, jnp.inf))
    improved = point.score < best.score
    unimproved = jnp.where(improved, 0, unimproved + active * iterations)

    small = limits.gtol is not None and is_iterate & (grad_norm <= limits.gtol)
    low = limits.target is not None and is_iterate & (value <= limits.target)
    tired = limits.patience is not None and unimproved >= limits.patience
    keep = improved | (active & (best.score == jnp.inf) & (carry.n_steps == 0))
    if not task.monitored:
        keep |= (is_iterate & monotone) | small

    n_steps, n_evals = carry.n_steps + active, carry.n_evals + active * evals
    status = first_match(
        [
            (~active, carry.status),
            (small, Status.CONVERGED),
            (low, Status.TARGET_REACHED),
            (
                limits.gtol is not None and own_status == Status.CONVERGED,
                Status.STALLED,
            ),
            (own_status >= FIRST_STOP, own_status),
            (tired, Status.OUT_OF_PATIENCE),
            (n_evals >= limits.max_evals, Status.MAX_EVALS),
        ],
        Status.RUNNING,
    )
    is_new = is_iterate | (carry.n_steps == 0)
    return Carry(
        RunState(params, opt_state, select(keep, point, best), unimproved, data),
        status,
        n_steps,
        carry.n_iters + active * iterations,
        n_evals,
        history.record(carry.log, n_steps, reading(task, n_evals, point), is_new),
        jnp.array(False),
        previous,
        unchanged,
    )


def _grad_norm(grad: Tree, opt_state: optax.OptState) -> Array:
    if isinstance(opt_state, QuasiNewtonState):
        # It is needed only at iterates, where the method has just measured it.
        return unpack(opt_state.search).accepted.grad_norm
    dtype = working_dtype(grad)
    squares = [jnp.sum(jnp.abs(x).astype(dtype) ** 2) for x in jax.tree.leaves(grad)]
    return jnp.sqrt(jnp.sum(jnp.stack(squares)))


def _line_search_evals(opt_state: optax.OptState) -> Any:
    kinds = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
    return sum(
        jnp.int32(search.info.num_linesearch_steps) for search in find(kinds, opt_state)
    )


def _probe_stall(task: Task, carry: Carry) -> Carry:
    """Spend two evaluations to learn whether a stalled run is at a stationary point."""
    params = carry.state.params
    grad, floor = evaluate(task, params)[2], _grad_norm(params, None)
    size = sum(x.size for x in jax.tree.leaves(params))
    floor = jnp.where(floor > 0, floor / size**0.5, 1)

    def probe(x: Array, gradient: Array) -> Array:
        eps = float(jnp.finfo(x.dtype).eps)
        return _stationarity.probe_step(x, gradient, floor, eps).astype(x.dtype)

    def slope(gradient: Tree) -> Array:
        products = jax.tree.map(
            lambda g, p: jnp.sum((g.conj() * p).real), gradient, step
        )
        return jnp.asarray(sum(jax.tree.leaves(products)))

    step = jax.tree.map(probe, params, grad)
    beyond = evaluate(task, optax.apply_updates(params, step))[2]
    tolerance = _stationarity.LOOSE_TOLERANCE
    stationary = _stationarity.is_stationary(slope(grad), slope(beyond), tolerance)
    stalled = (carry.unchanged >= _STALL_EVALS) & (carry.status == Status.STALLED)
    return carry._replace(
        status=jnp.where(
            stalled & stationary, jnp.int32(Status.CONVERGED), carry.status
        ),
        n_evals=carry.n_evals + 2 * stalled.astype(jnp.int32),
        unchanged=jnp.where(stalled, 0, carry.unchanged),
    )
