"""The iteration that mnaq, naq and ssnaq share.

It is a branch-free state machine. Each call takes one evaluation, classifies it, learns
from it, and chooses the next point. It never calls the loss.
"""

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import ratio
from nag_jax._backend import computed_once
from nag_jax._convergence.state import Test, empty_basis
from nag_jax._curvature import scaling
from nag_jax._curvature.interface import Curvature, Secant
from nag_jax._records import Evaluation, Precision, blank
from nag_jax._search import stopping, transitions, verdicts
from nag_jax._search.box import Box
from nag_jax._search.classify import Outcome, classify
from nag_jax._search.measure import Trial, measure
from nag_jax._search.method import Method, Rescale
from nag_jax._search.state import (
    Info,
    Iterate,
    LineSearch,
    Phase,
    Safeguards,
    Search,
    largest,
)
from nag_jax._search.units import by_slopes_if_far
from nag_jax._status import Status
from nag_jax._trees import select


def init(method: Method, params: Array, size: int, curvature: Curvature) -> Search:
    unknown, units = largest(params.dtype), jnp.ones_like(params)
    if method.self_scaling is not None:
        units = scaling.units(params, size)
    return Search(
        blank(Iterate, params, params=params, units=units, loss=unknown),
        blank(LineSearch, params, origin=params, limit=unknown, phase=Phase.START),
        blank(Safeguards, params, stalled=True),
        blank(Info, params, status=Status.RUNNING, monotone=method.monotone),
        blank(Test, params),
        empty_basis(size, params.dtype),
        curvature,
        method.init(params.dtype, size),
    )


def requested(search: Search, box: Box | None = None) -> Array:
    """The point at which the next evaluation is wanted."""
    if box is not None:
        return box.allowed(search, requested(search))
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
    box: Box | None = None,
) -> Search:
    line, info = search.line, search.info
    slopes, probe, withheld = evaluation.gradient, evaluation, None
    if box is not None:
        wanted = requested(search)
        evaluation = box.received(search, wanted, evaluation, precision)
        probe = box.for_test(search, wanted, evaluation)
        evaluation = box.with_held_zeroed(evaluation)
        # The pair is of the parameters that were free to make the step.
        slopes = jnp.where(box.holds(line.origin, line.gradient), 0, slopes)
        withheld = slopes - evaluation.gradient

    # Classify the evaluation, and decide what it can teach.
    trial = measure(search, evaluation, precision, slopes)
    outcome = classify(
        search, evaluation, trial, method.sufficient_decrease, method.monotone
    )
    ahead = method.look_ahead(momentum, trial, outcome)
    pair = method.pair(search, trial, outcome)
    pair = pair._replace(usable=pair.usable & ~outcome.unexplained)
    # A new H has no product with the old gradient, from which to extrapolate.
    rescale = method.rescale(search, trial, outcome)
    stays = rescale.wanted
    if box is not None and withheld is not None:
        beyond = evaluation.params + ahead.extension * trial.step
        stays |= jnp.any(withheld != 0) | ~box.contains(beyond)
    ahead = ahead._replace(extension=jnp.where(stays, 0, ahead.extension))
    outcome, ahead, pair, rescale = computed_once((outcome, ahead, pair, rescale))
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
        units=iterate.units,
        size=precision.size,
        withheld=withheld,
    )
    curvature = _reset_if_due(method, search, trial, outcome, rescale)
    curvature, indefinite = curvature.learn(secant, method.self_scaling)

    # Choose the next point.
    plan = method.plan(search, trial, outcome, secant)
    status = jnp.where(plan.failed, jnp.int32(Status.LINE_SEARCH_FAILED), advice.status)
    stalled = advice.verify | indefinite
    guards = guards._replace(
        stalled=stalled | (guards.stalled & jnp.logical_not(plan.doubts))
    )
    advice = advice._replace(status=status, verify=stalled | plan.doubts)
    moved = search._replace(line=_move_origin(line, evaluation, trial, outcome, secant))
    descent = curvature.direction(secant)
    options = transitions.Directions(
        descent=descent if box is None else box.feasible(moved.line, descent),
        velocity=evaluation.params - search.iterate.params,
        momentum=momentum,
        look_ahead=ahead.evaluate,
    )
    line = transitions.aim(moved, options, plan, outcome, advice)
    counts = outcome.accepted & jnp.logical_not(plan.provisional)
    info = info._replace(
        n_iters=info.n_iters + counts.astype(jnp.int32),
        n_evals=info.n_evals + 1,
        n_restarts=info.n_restarts + outcome.restarted.astype(jnp.int32),
        status=status,
        adopted=outcome.adopted,
    )
    noise = jnp.where(outcome.new_loss, 0, search.test.noise)
    test = search.test._replace(noise=noise)
    search = Search(iterate, line, guards, info, test, search.basis, None, plan.memory)
    if rescale.measured is not None and precision.size <= scaling.MOST_PHYSICAL:
        first_step = jnp.where(rescale.wanted, rescale.measured, jnp.inf)
        search = by_slopes_if_far(search, secant.at_origin, first_step)
    search = verdicts.test_if_due(search, probe, trial, outcome, box)
    return search._replace(curvature=curvature)


def _accept(
    old: Iterate, evaluation: Evaluation, trial: Trial, outcome: Outcome
) -> Iterate:
    new = trial.as_iterate(evaluation, old.units)
    loss = jnp.where(evaluation.loss_changed, largest(old.loss.dtype), old.loss)
    return select(outcome.adopted, new, old._replace(loss=loss))._replace(
        units=old.units
    )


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
    method: Method, search: Search, trial: Trial, outcome: Outcome, rescale: Rescale
) -> Curvature:
    """H = cs², for the c that gives the first step its length."""
    phase, units = search.line.phase, search.iterate.units
    scales_first = (phase == Phase.START) & (method.self_scaling is not None)
    due = rescale.wanted | (outcome.refreshed & ((phase == Phase.RESET) | scales_first))
    length = jnp.where(rescale.wanted, rescale.length, scaling.first_length(trial.norm))
    scale = scaling.giving(length, trial.steepness)

    def roots() -> Array:
        # No pair would ever check the growth that self-scaling gives the padding.
        real = jnp.arange(units.size) < trial.precision.size
        return jnp.where(real, jnp.sqrt(scale) * units, 0)

    # A storage with no diagonal takes the multiple of I that has the same gᵀHg.
    uniform = scale * ratio(trial.steepness, trial.grad_norm) ** 2
    return search.curvature.reset(due, jnp.where(uniform > 0, uniform, scale), roots)
