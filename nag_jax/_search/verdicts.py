"""Run the test of convergence on the iterate, and act on its verdict."""

import jax.numpy as jnp
from jax import Array

from nag_jax._backend import seldom
from nag_jax._convergence import probe, stages
from nag_jax._convergence.state import FEW_PARAMETERS, Model, Run, Verdict
from nag_jax._records import Evaluation
from nag_jax._search.box import Box
from nag_jax._search.classify import Outcome, loss_noise
from nag_jax._search.measure import Trial
from nag_jax._search.state import Phase, Search
from nag_jax._search.units import in_units
from nag_jax._status import Status
from nag_jax._trees import first_match, in_any_lane, select

_TRUSTED_GROWTH = 10  # Of the norm, free of damping, where the test found no tail.
_MISSED_SHARE = 0.1  # A run that missed so much of `Run.stake` has the wrong units.
_VECTORS = 16  # About so many are read or written by a turn of the test.
_MOST_FAILURES = 3  # Fresh starts that gain nothing, before the run has stalled.


def test_if_due(
    search: Search,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
    box: Box | None,
) -> Search:
    """`search` after the test's part in this evaluation. It needs no curvature."""
    due = search.line.phase == Phase.PROBE

    def turn(index: Array, old: Search) -> Search:
        # Both depend on `index`, so that XLA leaves all work on them in the loop.
        params, gradient = (
            jnp.where(index == 0, x, 0)
            for x in (evaluation.params, evaluation.gradient)
        )
        seen = evaluation._replace(params=params, gradient=gradient)
        return select(due, _test(old, seen, trial, outcome.probed, box), old)

    return seldom(in_any_lane(due), turn, search, _VECTORS * evaluation.params.size)


def _test(
    search: Search, evaluation: Evaluation, trial: Trial, begun: Array, box: Box | None
) -> Search:
    iterate, line, guards, info = search[:4]
    grew, cornered, reached = iterate.norm > guards.first_norm, False, evaluation
    first_live = guards.first_live
    if box is not None:
        first_live = jnp.where(jnp.any(box.touches(iterate.params)), 0, first_live)
        grew &= box.is_open_beyond(iterate.params)
        cornered = ~begun & jnp.all(box.holds(iterate.params, evaluation.gradient))
        reached = evaluation._replace(params=box.allowed(search, evaluation.params))
    few = trial.precision.size <= FEW_PARAMETERS
    run = Run(
        params=iterate.params,
        loss=iterate.loss,
        first_loss=guards.first_loss,
        first_live=first_live,
        typical=jnp.maximum(iterate.norm / trial.precision.size**0.5, 1)
        * iterate.units,
        routine=~guards.stalled,
        grew=grew,
        lenient=guards.failed_tests > 0,
        mismatch=guards.mismatch,
    )
    model = Model(line.origin, line.gradient, line.direction, line.loss, search.basis)
    test, model, better = stages.take(
        search.test, model, evaluation, ~begun, run, trial.precision
    )

    if box is not None:
        # Either side shows the curvature, but only if the probe is not clipped.
        either = test.solving & ~test.sloped & few
        inward = box.inner_side(model.origin, model.direction, model.gradient)
        model = model._replace(direction=jnp.where(either, inward, model.direction))
    test = test._replace(verdict=jnp.where(cornered, Verdict.MINIMUM, test.verdict))
    iterate = select(better, trial.as_iterate(reached, iterate.units), iterate)
    lower = better & (iterate.loss < guards.best_loss - loss_noise(search, trial))
    gain = test.gained + jnp.where(test.stepped, test.predicted, 0)
    regular = ~(test.flat | test.falling) & (gain > 0)
    share = jnp.where(run.routine, _MISSED_SHARE, probe.PRODUCTIVE)
    productive = (gain > share * run.stake) | (regular & run.routine & few)
    elsewhere = test.verdict == Verdict.ELSEWHERE
    failed = elsewhere & (guards.stalled | productive)
    failures = jnp.where(lower, 0, guards.failed_tests) + failed
    guards = guards._replace(
        best_loss=jnp.where(lower, iterate.loss, guards.best_loss),
        failed_tests=failures,
        stalled=guards.stalled | (test.verdict == Verdict.ELSEWHERE),
    )
    endings = [
        (test.verdict == Verdict.MINIMUM, Status.CONVERGED),
        (test.verdict == Verdict.DIVERGED, Status.UNBOUNDED),
        (test.verdict == Verdict.PLATEAU, Status.PLATEAU),
        (test.verdict == Verdict.BLIND, Status.STALLED),
        (failures > _MOST_FAILURES, Status.STALLED),
    ]
    status = first_match(endings, info.status)
    phases = [
        (test.verdict == Verdict.PENDING, Phase.PROBE),
        (status != info.status, Phase.REFRESH),
        (failed, Phase.RESET),
        (test.verdict == Verdict.CLOSER, Phase.VERIFY),
    ]
    phase = first_match(phases, Phase.REFRESH)
    search = search._replace(
        iterate=iterate,
        line=line._replace(
            origin=model.origin,
            gradient=model.gradient,
            direction=model.direction,
            loss=model.loss,
            phase=phase,
        ),
        safeguards=guards,
        info=info._replace(
            n_iters=info.n_iters + better,
            n_restarts=info.n_restarts + (phase == Phase.RESET),
            status=status,
            adopted=info.adopted | better,
        ),
        test=test,
        basis=model.basis,
    )
    # In these units, a step of length 1 has the energy of that gain.
    factor = jnp.sqrt(gain) / jnp.sqrt(test.resolved)
    # A saturated weight has no curvature, and must not be free to run away.
    sizes = jnp.maximum(jnp.abs(iterate.params), run.typical)
    units = jnp.minimum(test.lengths * factor, jnp.where(regular & few, jnp.inf, sizes))
    # At a saddle from which the run has only now begun, curvature says little.
    escaped = test.falling & ((2 * gain > run.drop) | ~test.curved)
    escaped |= ~(test.curved | test.flat)
    search = in_units(search, units, failed & productive & ~escaped)
    trusted = (_TRUSTED_GROWTH if few else 2) * search.iterate.norm
    trusted = jnp.where(elsewhere & regular, trusted, guards.trusted_norm)
    return search._replace(safeguards=search.safeguards._replace(trusted_norm=trusted))
