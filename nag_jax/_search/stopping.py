"""Notice noise, wrong gradients, changing data and stalls, and decide when to stop.

When progress ends, the accepted point is evaluated again (the data may have changed)
and then probed for stationarity. Only if that fails is H reset, and the run is given
up only when resets do not help.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax import _stationarity
from nag_jax._algebra import ratio
from nag_jax._search.classify import (
    MAX_REJECTIONS,
    Outcome,
    loss_noise,
    plausible_noise,
)
from nag_jax._search.measure import Evaluation, Precision, Trial
from nag_jax._search.state import Iterate, LineSearch, Phase, Safeguards, Search
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import first_match

_MISMATCHES_TO_REPORT = 3
_MAX_RESETS = 2
_CHANGES_TO_REPORT = 2.5


class Advice(NamedTuple):
    """What the safeguards want next, in falling order of urgency."""

    status: Array
    reset: Array
    verify: Array
    refresh: Array


def probe_direction(
    guards: Safeguards, iterate: Iterate, gradient: Array, precision: Precision
) -> Array:
    """The first probe respects each parameter's own scale; later ones are lenient."""
    first_norm = jnp.where(guards.first_norm > 0, guards.first_norm, 1)
    typical = (iterate.norm + precision.params**0.25 * first_norm) / precision.size**0.5
    floor = jnp.where(guards.failed_probes == 0, precision.params**0.5, 1) * typical
    return _stationarity.probe_step(iterate.params, gradient, floor, precision.each)


def observe(
    search: Search,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
    monotone: bool,
) -> tuple[Safeguards, Advice]:
    guards, refresh = search.safeguards, jnp.array(False)
    if monotone:
        guards, refresh = _compare_loss_with_slopes(search, trial, outcome)

    guards = _note_scales(guards, search.line.phase, evaluation, trial, outcome)
    guards, progress = _note_records(search, guards, evaluation, trial, outcome)

    rejections = guards.rejections + (outcome.rejected | outcome.restarted)
    exhausted = (trial.negligible & (rejections >= 3)) | (rejections >= MAX_REJECTIONS)
    # The longer a run has been, the rarer its records. One not monotone may climb.
    stagnant = (
        monotone & ~progress & (guards.unimproved >= 48 + search.info.n_evals // 8)
    )
    verify = (outcome.rejected & (stagnant | exhausted)) | (outcome.stepped & stagnant)

    stationary, sloped = _read_probe(search.line, search.iterate, guards, trial)
    # Steps that pass on slopes, down a real slope, are progress that the loss hides.
    hidden_progress = sloped & (guards.rejections == 0) & (guards.unimproved > 2)
    failed = outcome.probed & ~stationary & ~hidden_progress

    changes = guards.loss_changes + (outcome.unannounced | outcome.discarded)
    cleared = outcome.accepted | outcome.probed | outcome.new_loss
    guards = guards._replace(
        rejections=jnp.where(cleared, 0, rejections),
        unimproved=jnp.where(progress | outcome.probed, 0, guards.unimproved + 1),
        failed_probes=jnp.where(progress, 0, guards.failed_probes + failed),
        loss_changes=jnp.where(
            outcome.accepted, 0.9 * changes, jnp.minimum(changes, 5)
        ),
    )
    status = _status(search, guards, evaluation, trial, outcome, stationary)
    return guards, Advice(status, failed, verify, refresh)


def _note_scales(
    guards: Safeguards,
    phase: Array,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
) -> Safeguards:
    first = outcome.new_loss & (phase == Phase.START)
    first_norm = jnp.where(first, trial.norm, guards.first_norm)
    nearby = trial.finite & (trial.norm <= 2 * first_norm + 1)
    return guards._replace(
        first_loss=jnp.where(first, evaluation.loss, guards.first_loss),
        first_norm=first_norm,
        steepest=jnp.maximum(guards.steepest, jnp.where(nearby, trial.grad_norm, 0)),
    )


def _note_records(
    search: Search,
    guards: Safeguards,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
) -> tuple[Safeguards, Array]:
    """Progress is a new loss, a lower one, or a lower gradient at the same loss."""
    lower = evaluation.loss < guards.best_loss - loss_noise(search, trial)
    lower = outcome.new_loss | (outcome.accepted & lower)
    flatter = outcome.accepted & (trial.grad_norm < 0.9 * guards.best_grad_norm)
    guards = guards._replace(
        best_loss=jnp.where(lower, evaluation.loss, guards.best_loss),
        best_grad_norm=jnp.where(
            lower | flatter, trial.grad_norm, guards.best_grad_norm
        ),
    )
    return guards, lower | flatter


def _compare_loss_with_slopes(
    search: Search, trial: Trial, outcome: Outcome
) -> tuple[Safeguards, Array]:
    """Explain trials that the loss rejects although it falls at both of their ends.

    As the step shrinks, the discrepancy shrinks with it if the gradient is wrong. If it
    stays, it is rounding, or the loss has changed and the iterate needs a refresh.
    """
    guards, line = search.safeguards, search.line
    discrepancy = jnp.where(trial.finite, trial.rise - trial.trapezoid, 0)
    predicted = jnp.where(trial.finite, -trial.start_slope, 0)
    repeated = outcome.rejected & (guards.rejections > 0)
    suspect = repeated & trial.finite & ~line.estimated & (trial.end_slope < 0)
    suspect &= ~trial.negligible & (discrepancy > loss_noise(search, trial))

    shrink = ratio(predicted, guards.predicted)
    proportional = (
        jnp.abs(discrepancy - shrink * guards.discrepancy) < 0.1 * discrepancy
    )
    straight = jnp.abs(trial.curvature) < predicted / 2
    mismatched = suspect & proportional & straight & (shrink < 0.75)
    mismatches = jnp.where(mismatched, guards.mismatches + 1, 0)

    stays = discrepancy > 0.7 * guards.discrepancy
    rounding = discrepancy < plausible_noise(search, trial.precision)
    noise = jnp.where(outcome.accepted, 0.97, 1) * guards.noise
    guards = guards._replace(
        discrepancy=discrepancy,
        predicted=predicted,
        mismatches=mismatches,
        noise=jnp.where(suspect & stays & rounding, 2 * discrepancy, noise),
        mismatch=(guards.mismatch & ~outcome.new_loss)
        | (mismatches >= _MISMATCHES_TO_REPORT),
    )
    third = outcome.rejected & (search.safeguards.rejections % 3 == 2)
    return guards, third & (line.estimated | (stays & ~rounding))


def _read_probe(
    line: LineSearch, iterate: Iterate, guards: Safeguards, trial: Trial
) -> tuple[Array, Array]:
    """Whether the probe shows a stationary point, and whether clearly not one."""
    slopes, loose = (trial.start_slope, trial.end_slope), _stationarity.LOOSE_TOLERANCE
    strict = min(trial.precision.params**0.25, loose)
    tolerance = jnp.where(guards.failed_probes == 0, strict, loose)
    # A later link may have held the probe back.
    arrived = trial.finite & (trial.start_slope <= line.slope / 4)
    # Weights that have run away can make even a large gradient look like rounding.
    small = iterate.grad_norm <= trial.precision.params ** (1 / 3) * guards.steepest
    return (
        arrived & small & _stationarity.is_stationary(*slopes, tolerance),
        arrived & ~_stationarity.is_stationary(*slopes, loose),
    )


def _status(
    search: Search,
    guards: Safeguards,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
    stationary: Array,
) -> Array:
    previous, largest = search.info.status, float(jnp.finfo(trial.norm.dtype).max)
    # Stop while squares are still representable.
    diverged = (trial.norm > largest**0.4) | (evaluation.loss < -(largest**0.45))
    still_stopped = (previous >= FIRST_STOP) & (previous != Status.NON_FINITE)
    changing = guards.loss_changes > _CHANGES_TO_REPORT
    in_order = [
        (search.line.returns_to_iterate & ~trial.finite, Status.NON_FINITE),
        (still_stopped & ~outcome.new_loss, previous),
        (outcome.accepted & diverged, Status.UNBOUNDED),
        (guards.mismatch & evaluation.unaltered, Status.GRADIENT_MISMATCH),
        (outcome.probed & stationary, Status.CONVERGED),
        (changing, Status.LOSS_CHANGING),
        (guards.failed_probes > _MAX_RESETS, Status.STALLED),
    ]
    return first_match(in_order, Status.RUNNING)
