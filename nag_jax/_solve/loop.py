"""The compiled loop that drives any Optax optimizer, for one run."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from nag_jax._backend import repeat_in_place
from nag_jax._optax.inspection import lookahead_params
from nag_jax._optax.squares import Evaluated
from nag_jax._optax.states import NagIterateState, QuasiNewtonState
from nag_jax._solve import history, signals
from nag_jax._solve.history import History, Log
from nag_jax._solve.judge import judge
from nag_jax._solve.signals import Point
from nag_jax._solve.task import (
    Limits,
    Packed,
    Task,
    evaluate,
    open_optimizer,
)
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import (
    Tree,
    find,
    first_match,
    in_any_lane,
    select,
    strongly_typed,
)

_MOST_ESCAPES = 8  # An optimizer that keeps coming back has another objective.


class RunState(NamedTuple):
    """`Result.state`: all that a later call needs to go on along the same path."""

    params: Tree  # Where the optimizer wants its next gradient.
    opt_state: optax.OptState
    best: Point
    unimproved: Array  # Iterations since the score last fell.
    data: Array  # The fingerprint of the task.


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
    terms, aux = parts(task, point)
    return History(
        n_evals, point.value, point.score if task.monitored else None, aux, terms
    )


def parts(task: Task, point: Point) -> tuple[Any, Tree]:
    """The losses of any named terms, and the user's own `aux`."""
    return point.aux if task.squares else (None, point.aux)


def start(task: Task, state: RunState) -> Carry:
    best, none = state.best, jnp.int32(0)
    unknown, changed = jnp.full_like(best.value, jnp.inf), jnp.array(False)
    log = history.start(reading(task, none, best), best.value.dtype)
    stall = signals.Stall(unknown, unknown, unknown, unknown, none, none, none, none)
    running = jnp.int32(Status.RUNNING)
    return strongly_typed(Carry(state, running, none, none, none, log, changed, stall))


def run(
    task: Task, optimizer: Packed, limits: Limits, carry: Carry, until: Any
) -> Carry:
    """Step until the run stops, or has used `until` evaluations."""
    opened = open_optimizer(optimizer)

    # Vmapped lanes that have stopped keep stepping, with their records frozen: holding
    # their whole state still would cost another pass over it.
    def unfinished(carry: Carry) -> Array:
        # Resuming may have spent an evaluation, but only a step can end the run.
        allowed = (carry.n_evals < until) | ((carry.n_steps == 0) & (until > 0))
        return in_any_lane((carry.status < FIRST_STOP) & allowed)

    def steps(carry: Carry) -> Carry:
        return lax.while_loop(
            unfinished, lambda c: _step(task, opened, limits, c), carry
        )

    if signals.reports_for_itself(carry.state.opt_state):
        return steps(carry)

    def judged_steps(carry: Carry) -> Carry:
        carry = steps(carry)
        stalled = (carry.status == Status.STALLED) & (
            carry.stall.idle + carry.stall.evals > 0
        )
        # At a minimum, a quasi-Newton method may divide zero by zero.
        fell = carry.state.best.value < carry.stall.first_loss
        stalled |= (carry.status == Status.NON_FINITE) & fell & (not task.monitored)
        return repeat_in_place(
            in_any_lane(stalled),
            lambda turn, c: _judge(task, opened, limits, c, stalled & (turn == 0)),
            carry,
        )

    return lax.while_loop(unfinished, judged_steps, carry)


def _judge(
    task: Task,
    optimizer: optax.GradientTransformationExtraArgs,
    limits: Limits,
    carry: Carry,
    stalled: Array,
) -> Carry:
    """Say whether a stall is a minimum, and leave it if it is a saddle."""
    state, stall = carry.state, carry.stall
    budget = jnp.where(stalled, limits.max_evals - carry.n_evals, 0)
    broke = carry.status == Status.NON_FINITE
    start = state.best._replace(params=select(broke, state.best.params, state.params))
    status, point, evals = judge(task, optimizer, state.opt_state, start, stall, budget)
    failed = broke & (status != Status.CONVERGED)
    status = jnp.where(failed, carry.status, status)
    point = point._replace(params=select(failed, state.params, point.params))
    escapes = stall.escapes + (status == Status.RUNNING)
    n_evals = carry.n_evals + evals
    moves_on = (status == Status.STALLED) & ~stall.is_frozen
    endings = [
        ((status != Status.RUNNING) & ~moves_on, status),
        (escapes > _MOST_ESCAPES, Status.STALLED),
        (n_evals >= limits.max_evals, Status.MAX_EVALS),
    ]
    tested = (status == Status.CONVERGED) & (not task.monitored)
    best = select(tested, point._replace(score=point.value), state.best)
    # The way out of a saddle would teach a quasi-Newton method a negative curvature.
    fresh = strongly_typed(optimizer.init(point.params))
    opt_state = select(status == Status.RUNNING, fresh, state.opt_state)
    new = carry._replace(
        state=state._replace(params=point.params, opt_state=opt_state, best=best),
        status=first_match(endings, Status.RUNNING),
        n_evals=n_evals,
        stall=stall._replace(
            evals=0 * stall.evals, idle=0 * stall.idle, escapes=escapes
        ),
    )
    return select(stalled, new, carry)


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
    def value_fn(trial: Tree) -> Array:
        # Its step size may have widened the dtypes that the loss was traced for.
        return task.loss(optax.tree.cast_like(trial, params))[0]

    keywords: dict[str, Any] = {"value_fn": value_fn}
    if find(QuasiNewtonState, old):
        keywords = {"loss_changed": carry.loss_changed}
    if task.squares and signals.takes_residuals(old):
        evaluated = Evaluated(value, grad, limits.max_evals - carry.n_evals, active)
        keywords |= task.residual_keywords() | {"evaluated": evaluated}
    if task.bounds is not None:
        signals.check_honours_bounds(old)
        keywords["driver_bounds"] = task.bounds
    updates, new = optimizer.update(
        grad, old, params, value=value, grad=grad, **keywords
    )
    params = task.inside(optax.apply_updates(params, updates))
    value = value.astype(dtype)

    if signals.reports_for_itself(new):
        seen = signals.from_method(old, new, grad, task.bounds is not None)
        first_loss = jnp.where(carry.n_steps == 0, value, carry.stall.first_loss)
        stall = carry.stall._replace(first_loss=first_loss)
    else:
        seen, stall = signals.from_losses(carry.stall, new, value, grad, carry.n_evals)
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
    unscored = ~(best.score < jnp.inf)  # Also where the monitor gave NaN.
    improved = score < jnp.where(unscored, jnp.inf, best.score)
    unimproved = jnp.where(improved, 0, unimproved + active * seen.iterations)

    # A gradient of exactly zero may be a maximum or a plateau, so it is tested.
    sloped = is_iterate & (point.grad_norm > 0)
    small = limits.gtol is not None and sloped & (point.grad_norm <= limits.gtol)
    low = limits.target is not None and is_iterate & (value <= limits.target)
    tired = limits.patience is not None and unimproved >= limits.patience
    status = first_match(
        [
            (~active, carry.status),
            (small, Status.CONVERGED),
            (low, Status.TARGET_REACHED),
            (seen.status >= FIRST_STOP, seen.status),
            (tired, Status.OUT_OF_PATIENCE),
            (n_evals >= limits.max_evals, Status.MAX_EVALS),
        ],
        Status.RUNNING,
    )

    # Even a run that fails at once returns a point with that point's own readings.
    keep = improved | (first & (best.value == jnp.inf))
    # The loss decides until a monitor has given a score.
    by_loss = (is_iterate & (seen.monotone | ~(value >= best.value))) | small
    keep |= by_loss & (unscored | (not task.monitored))
    # Gauss-Newton spends its further evaluations after it has read this point.
    read_at = carry.n_evals + active if signals.takes_residuals(old) else n_evals
    latest = reading(task, jnp.where(status < FIRST_STOP, read_at, n_evals), point)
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
