"""The iteration that mnaq, naq and ssnaq share.

It is a branch-free state machine. Each call takes one evaluation, classifies it, learns
from it, and chooses the next point. It never calls the loss.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nag_jax._fusion import computed_once
from nag_jax._quasi_newton import (
    dense,
    limited,
    lookahead,
    safeguards,
    scaling,
    storage,
)
from nag_jax._quasi_newton.algebra import finite_or_zero, ratio, sums
from nag_jax._quasi_newton.corrections import Correction
from nag_jax._quasi_newton.formulas import Formula
from nag_jax._quasi_newton.safeguards import Advice
from nag_jax._quasi_newton.secant import Secant
from nag_jax._quasi_newton.state import (
    Accepted,
    Curvature,
    Line,
    Phase,
    Search,
    Tally,
    unknown_loss,
)
from nag_jax._quasi_newton.step_rules import Plan, StepRule
from nag_jax._quasi_newton.trial import Evaluation, Precision, Trial, measure
from nag_jax._quasi_newton.verdict import Verdict, classify
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import first_match, select


@dataclass(frozen=True)
class Parts:
    """What sets one method apart from another."""

    lookahead: lookahead.Rule
    step_rule: StepRule
    correction: Correction
    formula: Formula
    scaled: bool  # Whether H takes its scale from the problem, or starts as I.
    guarded: bool  # Whether the accepted loss may never rise.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Method:
    momentum: Any
    parts: Parts = field(metadata={"static": True})


def init(parts: Parts, params: Array, pairs: int | None) -> Search:
    dtype = params.dtype
    zero, no, none = jnp.zeros((), dtype), jnp.array(False), jnp.int32(0)
    zeros, unknown = jnp.zeros_like(params), zero + unknown_loss(dtype)
    line = Line(
        origin=params,
        gradient=zeros,
        direction=zeros,
        loss=zero,
        rise=zero,
        estimated=no,
        slope=zero,
        length=zero,
        step_size=zero,
        limit=unknown,
        phase=jnp.int32(Phase.START),
    )
    tally = Tally(
        n_iters=none,
        n_evals=none,
        n_restarts=none,
        status=jnp.int32(Status.RUNNING),
        adopted=no,
        monotone=jnp.array(parts.guarded),
        parked=no,
        fell_back=no,
    )
    return Search(
        Accepted(params, unknown, zero, zero, zero),
        line,
        storage.init(params.size, dtype, pairs, parts.scaled),
        parts.step_rule.init(dtype),
        safeguards.init(dtype),
        tally,
    )


def requested(search: Search) -> Array:
    """The point at which the next evaluation is wanted."""
    line = search.line
    returns, step_size = computed_once((line.returns_to_iterate, line.step_size))
    ahead = line.origin + step_size * line.direction
    return jnp.where(returns, search.accepted.params, ahead)


def advance(
    method: Method, search: Search, evaluation: Evaluation, precision: Precision
) -> Search:
    parts, line, tally = method.parts, search.line, search.tally

    # Classify the evaluation, and decide what it can teach.
    trial = measure(search, evaluation, precision)
    decrease = parts.step_rule.sufficient_decrease
    verdict = classify(search, evaluation, trial, precision, decrease, parts.guarded)
    ahead = parts.lookahead(method.momentum, trial, verdict)
    pair = parts.correction(search, trial, verdict)
    pair = pair._replace(usable=pair.usable & ~verdict.foreign)
    verdict, ahead, pair = computed_once((verdict, ahead, pair))
    watch, advice = safeguards.observe(
        search, evaluation, trial, verdict, precision, parts.guarded
    )
    accepted = _accept(search.accepted, evaluation, trial, verdict)

    # Learn from it.
    moved = verdict.adopted | verdict.looked_ahead
    secant = Secant(
        trial,
        pair,
        evaluation.gradient,
        line.gradient,
        moved,
        ahead.extension,
        precision.size,
    )
    curvature, product, indefinite = _learn(parts, search, evaluation, secant, verdict)

    # Choose the next point.
    plan = parts.step_rule.plan(search, trial, verdict, secant, precision)
    status = jnp.where(plan.failed, jnp.int32(Status.LINE_SEARCH_FAILED), advice.status)
    advice = advice._replace(status=status, audit=advice.audit | indefinite)
    probe = safeguards.probe_direction(watch, accepted, secant.gradient, precision)
    velocity = evaluation.params - search.accepted.params
    options = _Directions(-product, probe, velocity, method.momentum, ahead.evaluate)
    line = _move_origin(line, evaluation, secant, verdict)
    line = _aim(line, options, plan, verdict, advice)
    tally = tally._replace(
        n_iters=tally.n_iters + verdict.accepted,
        n_evals=tally.n_evals + 1,
        n_restarts=tally.n_restarts + (verdict.restarted | (line.phase == Phase.RESET)),
        status=status,
        adopted=verdict.adopted,
    )
    return Search(accepted, line, curvature, plan.pace, watch, tally)


class _Directions(NamedTuple):
    descent: Array  # −Hg
    probe: Array
    velocity: Array
    momentum: Any
    look_ahead: Array | bool


def _aim(
    line: Line, options: _Directions, plan: Plan, verdict: Verdict, advice: Advice
) -> Line:
    """Set the direction, step size and purpose of the next evaluation."""
    probing = (line.phase == Phase.AUDIT) & verdict.refreshed & ~verdict.renewed
    direction = jnp.where(probing, options.probe, options.descent)
    # A look-ahead point that is not finite is tried again at half the distance.
    retrying = (line.phase == Phase.LOOKAHEAD) & ~verdict.looked_ahead
    if options.look_ahead is not False:
        direction = jnp.where(retrying, line.direction, direction)
        direction = jnp.where(options.look_ahead, options.velocity, direction)
    slope, squared_length = sums(line.gradient * direction, direction * direction)
    length = jnp.sqrt(squared_length)
    descends = (slope < 0) & jnp.isfinite(slope + length)

    step_size = jnp.minimum(plan.step_size, ratio(plan.limit, length))
    step_size = jnp.where(retrying, line.step_size / 2, step_size)
    step_size = jnp.where(options.look_ahead, options.momentum, step_size)
    step_size = jnp.where(probing, 1, step_size)
    in_order = [
        (line.returns_to_iterate & ~verdict.refreshed, line.phase),
        ((advice.status >= FIRST_STOP) | verdict.discarded, Phase.REFRESH),
        (advice.reset, Phase.RESET),
        (advice.audit, Phase.AUDIT),
        (advice.refresh | verdict.restarted, Phase.REFRESH),
        (probing, Phase.PROBE),
        (retrying & (step_size < 1e-3), Phase.REFRESH),
        (retrying | options.look_ahead, Phase.LOOKAHEAD),
        # With no way down: take the product afresh, then probe, then give up on H.
        (~descends & (line.phase == Phase.AUDIT), Phase.RESET),
        (~descends & verdict.refreshed, Phase.AUDIT),
        (~descends, Phase.REFRESH),
        (plan.forced, Phase.FORCED),
    ]
    return line._replace(
        direction=direction,
        slope=finite_or_zero(slope),
        length=finite_or_zero(length),
        step_size=finite_or_zero(step_size),
        limit=plan.limit,
        phase=first_match(in_order, Phase.TRIAL),
    )


def _accept(
    old: Accepted, evaluation: Evaluation, trial: Trial, verdict: Verdict
) -> Accepted:
    new = Accepted(
        evaluation.params, evaluation.loss, trial.grad_norm, trial.norm, trial.rounding
    )
    loss = jnp.where(evaluation.loss_changed, unknown_loss(old.loss.dtype), old.loss)
    return select(verdict.adopted, new, old._replace(loss=loss))


def _move_origin(
    line: Line, evaluation: Evaluation, secant: Secant, verdict: Verdict
) -> Line:
    trial, extension, moved = secant.trial, secant.extension, secant.moved
    beyond = extension * (trial.end_slope + extension * trial.curvature / 2)
    rise = jnp.where(verdict.looked_ahead, trial.trapezoid, beyond)
    return line._replace(
        origin=secant.at_next_origin(evaluation.params, line.origin),
        gradient=secant.gradient,
        loss=jnp.where(moved, evaluation.loss + beyond, line.loss),
        rise=jnp.where(moved, rise, line.rise),
        estimated=jnp.where(moved, extension != 0, line.estimated),
    )


def _learn(
    parts: Parts,
    search: Search,
    evaluation: Evaluation,
    secant: Secant,
    verdict: Verdict,
) -> tuple[Curvature, Array, Array | bool]:
    """The new H, its product with the next origin's gradient, and whether it broke."""
    trial, phase = secant.trial, search.line.phase
    reset = verdict.refreshed & (
        (phase == Phase.RESET) | (parts.scaled & (phase == Phase.START))
    )
    if storage.pairs_in(search.curvature) is not None:
        scale = scaling.uniform(trial.norm, trial.grad_norm)
        learned = limited.advance(search.curvature, secant, parts.scaled, reset, scale)
        return *learned, False

    def diagonal() -> Array:
        # Resets alternate, so that neither guess at the scales can trap the run.
        trust = (search.tally.n_restarts + (secant.size <= 32)) % 2 == 1
        return scaling.by_parameter(evaluation.params, evaluation.gradient, trust)

    return dense.advance(search.curvature, secant, parts.formula, reset, diagonal)
