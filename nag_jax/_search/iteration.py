"""The iteration that mnaq, naq and ssnaq share.

It is a branch-free state machine. Each call takes one evaluation, classifies it, learns
from it, and chooses the next point. It never calls the loss.
"""

import jax.numpy as jnp
from jax import Array

from nag_jax._backend import computed_once
from nag_jax._curvature import scaling
from nag_jax._curvature.interface import Curvature, Secant
from nag_jax._search import stopping, transitions
from nag_jax._search.classify import Outcome, classify
from nag_jax._search.measure import Evaluation, Precision, Trial, measure
from nag_jax._search.method import Method
from nag_jax._search.state import (
    Info,
    Iterate,
    LineSearch,
    Phase,
    Safeguards,
    Search,
    blank,
    largest,
)
from nag_jax._status import Status
from nag_jax._trees import select

# So few parameters are usually physical ones, whose sizes hint at their units.
_FEW_PARAMETERS = 32


def init(method: Method, params: Array, curvature: Curvature) -> Search:
    unknown = largest(params.dtype)
    return Search(
        blank(Iterate, params, params=params, loss=unknown),
        blank(LineSearch, params, origin=params, limit=unknown, phase=Phase.START),
        blank(Safeguards, params),
        blank(Info, params, status=Status.RUNNING, monotone=method.monotone),
        curvature,
        method.init(params.dtype),
    )


def requested(search: Search) -> Array:
    """The point at which the next evaluation is wanted."""
    line = search.line
    returns, step_size = computed_once((line.returns_to_iterate, line.step_size))
    ahead = line.origin + step_size * line.direction
    return jnp.where(returns, search.iterate.params, ahead)


def advance(
    method: Method,
    momentum: Array,
    search: Search,
    evaluation: Evaluation,
    precision: Precision,
) -> Search:
    line, info = search.line, search.info

    # Classify the evaluation, and decide what it can teach.
    trial = measure(search, evaluation, precision)
    outcome = classify(
        search, evaluation, trial, method.sufficient_decrease, method.monotone
    )
    ahead = method.look_ahead(momentum, trial, outcome)
    pair = method.pair(search, trial, outcome)
    pair = pair._replace(usable=pair.usable & ~outcome.unexplained)
    outcome, ahead, pair = computed_once((outcome, ahead, pair))
    guards, advice = stopping.observe(
        search, evaluation, trial, outcome, method.monotone
    )
    iterate = _accept(search.iterate, evaluation, trial, outcome)

    # Learn from it.
    secant = Secant(
        pair=pair,
        step=trial.step,
        step_size=trial.step_size,
        along_direction=trial.along_direction,
        start_slope=trial.start_slope,
        incoming=evaluation.gradient,
        at_origin=line.gradient,
        moved=outcome.adopted | outcome.looked_ahead,
        extension=ahead.extension,
        size=precision.size,
    )
    curvature = _reset_if_due(method, search, evaluation, trial, outcome)
    curvature, indefinite = curvature.learn(secant, method.self_scaling)

    # Choose the next point.
    plan = method.plan(search, trial, outcome, secant)
    status = jnp.where(plan.failed, jnp.int32(Status.LINE_SEARCH_FAILED), advice.status)
    advice = advice._replace(status=status, verify=advice.verify | indefinite)
    options = transitions.Directions(
        descent=curvature.direction(secant),
        probe=stopping.probe_direction(guards, iterate, secant.gradient, precision),
        velocity=evaluation.params - search.iterate.params,
        momentum=momentum,
        look_ahead=ahead.evaluate,
    )
    moved = search._replace(line=_move_origin(line, evaluation, trial, outcome, secant))
    line = transitions.aim(moved, options, plan, outcome, advice)
    restarted = outcome.restarted | (line.phase == Phase.RESET)
    info = info._replace(
        n_iters=info.n_iters + outcome.accepted.astype(jnp.int32),
        n_evals=info.n_evals + 1,
        n_restarts=info.n_restarts + restarted.astype(jnp.int32),
        status=status,
        adopted=outcome.adopted,
    )
    return Search(iterate, line, guards, info, curvature, plan.memory)


def _accept(
    old: Iterate, evaluation: Evaluation, trial: Trial, outcome: Outcome
) -> Iterate:
    new = Iterate(
        evaluation.params, evaluation.loss, trial.grad_norm, trial.norm, trial.rounding
    )
    loss = jnp.where(evaluation.loss_changed, largest(old.loss.dtype), old.loss)
    return select(outcome.adopted, new, old._replace(loss=loss))


def _move_origin(
    line: LineSearch,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
    secant: Secant,
) -> LineSearch:
    extension, moved = secant.extension, secant.moved
    beyond = extension * (trial.end_slope + extension * trial.curvature / 2)
    rise = jnp.where(outcome.looked_ahead, trial.trapezoid, beyond)
    return line._replace(
        origin=secant.at_next_origin(evaluation.params, line.origin),
        gradient=secant.gradient,
        loss=jnp.where(moved, evaluation.loss + beyond, line.loss),
        rise=jnp.where(moved, rise, line.rise),
        estimated=jnp.where(moved, extension != 0, line.estimated),
    )


def _reset_if_due(
    method: Method,
    search: Search,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
) -> Curvature:
    phase, size = search.line.phase, trial.precision.size
    scales_first = (phase == Phase.START) & (method.self_scaling is not None)

    def diagonal() -> Array:
        # Resets alternate, so that neither guess at the scales can trap the run.
        trust = (search.info.n_restarts + int(size <= _FEW_PARAMETERS)) % 2 == 1
        values = scaling.by_parameter(evaluation.params, evaluation.gradient, trust)
        # No pair would ever check the growth that self-scaling gives the padding.
        return jnp.where(jnp.arange(values.size) < size, values, 0)

    due = outcome.refreshed & ((phase == Phase.RESET) | scales_first)
    return search.curvature.reset(
        due, scaling.uniform(trial.norm, trial.grad_norm), diagonal
    )
