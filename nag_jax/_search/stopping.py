"""Notice noise, wrong gradients, changing data and the end of progress.

When progress ends, the accepted point is evaluated again, as the data may have changed,
and then handed to the test of convergence (see `verdicts`).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import ratio
from nag_jax._convergence.state import has_plunged
from nag_jax._records import Evaluation
from nag_jax._search.classify import (
    MAX_REJECTIONS,
    Outcome,
    loss_noise,
    plausible_noise,
)
from nag_jax._search.measure import Trial
from nag_jax._search.state import Phase, Safeguards, Search
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import first_match

_MISMATCHES_TO_REPORT = 3
_CHANGES_TO_REPORT = 2.5


class Advice(NamedTuple):
    """What the safeguards want next, in falling order of urgency."""

    status: Array
    verify: Array
    refresh: Array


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

    first = outcome.new_loss & (search.line.phase == Phase.START)
    guards = trial.as_start(guards, evaluation.loss, first)
    guards, progress = _note_records(search, guards, evaluation, trial, outcome)

    rejections = guards.rejections + (outcome.rejected | outcome.restarted)
    exhausted = (trial.negligible & (rejections >= 3)) | (rejections >= MAX_REJECTIONS)
    # The longer a run has been, the rarer its records. One not monotone may climb.
    stagnant = (
        monotone & ~progress & (guards.unimproved >= 48 + search.info.n_evals // 8)
    )
    stagnant |= trial.vanishing & (guards.unimproved >= 3)
    verify = (outcome.rejected & (stagnant | exhausted)) | (outcome.stepped & stagnant)

    changes = guards.loss_changes + (outcome.unannounced | outcome.discarded)
    steady = outcome.accepted | (outcome.refreshed & ~outcome.new_loss)
    cleared = outcome.accepted | outcome.probed | outcome.new_loss
    guards = guards._replace(
        rejections=jnp.where(cleared, 0, rejections),
        unimproved=jnp.where(progress | outcome.probed, 0, guards.unimproved + 1),
        failed_tests=jnp.where(progress, 0, guards.failed_tests),
        loss_changes=jnp.where(steady, 0.9 * changes, jnp.minimum(changes, 5)),
    )
    status = _status(search, guards, evaluation, trial, outcome)
    return guards, Advice(status, verify, refresh)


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
    flatter = outcome.accepted & (trial.steepness < 0.9 * guards.best_steepness)
    guards = guards._replace(
        best_loss=jnp.where(lower, evaluation.loss, guards.best_loss),
        best_steepness=jnp.where(
            lower | flatter, trial.steepness, guards.best_steepness
        ),
    )
    return guards, outcome.new_loss | ((lower | flatter) & ~trial.vanishing)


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


def _status(
    search: Search,
    guards: Safeguards,
    evaluation: Evaluation,
    trial: Trial,
    outcome: Outcome,
) -> Array:
    previous, largest = search.info.status, float(jnp.finfo(trial.norm.dtype).max)
    # Stop while squares are still representable.
    diverged = trial.norm > largest**0.4
    diverged |= has_plunged(guards.first_loss, evaluation.loss)
    still_stopped = (previous >= FIRST_STOP) & (previous != Status.NON_FINITE)
    changing = guards.loss_changes > _CHANGES_TO_REPORT
    # The way back from a far trial can round to a point outside the loss's domain.
    arrived = (trial.length == 0) | (search.line.phase == Phase.START)
    arrived |= guards.unimproved % MAX_REJECTIONS == 0
    in_order = [
        (search.line.returns_to_iterate & ~trial.finite & arrived, Status.NON_FINITE),
        (still_stopped & ~outcome.new_loss, previous),
        (outcome.accepted & diverged, Status.UNBOUNDED),
        (outcome.contradicted, Status.GRADIENT_MISMATCH),
        (changing, Status.LOSS_CHANGING),
    ]
    return first_match(in_order, Status.RUNNING)
