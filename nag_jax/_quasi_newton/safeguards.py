"""Notice noise, wrong gradients, changing data and stalls, and decide when to stop.

When progress ends, the accepted point is evaluated again (the data may have changed)
and then probed for stationarity. Only if that fails is H reset, and the run is given
up only when resets do not help.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nag_jax import _stationarity
from nag_jax._quasi_newton.algebra import ratio
from nag_jax._quasi_newton.state import Accepted, Line, Phase, Search, Watch
from nag_jax._quasi_newton.trial import Evaluation, Precision, Trial
from nag_jax._quasi_newton.verdict import (
    MAX_REJECTIONS,
    Verdict,
    loss_noise,
    plausible_noise,
)
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import first_match

_STRIKES = 3
_MAX_RESETS = 2
_CHANGES_TO_REPORT = 2.5


class Advice(NamedTuple):
    """What the safeguards want next, in falling order of urgency."""

    status: Array
    reset: Array
    audit: Array
    refresh: Array


def init(dtype: DTypeLike) -> Watch:
    counters = dict.fromkeys(("rejections", "strikes", "idle", "alarms"), jnp.int32)
    dtypes = dict.fromkeys(Watch._fields, dtype) | counters | {"mismatch": bool}
    return Watch(**{name: jnp.zeros((), kind) for name, kind in dtypes.items()})


def probe_direction(
    watch: Watch, accepted: Accepted, gradient: Array, precision: Precision
) -> Array:
    """The first probe respects each parameter's own scale; later ones are lenient."""
    first_norm = jnp.where(watch.first_norm > 0, watch.first_norm, 1)
    typical = (
        accepted.norm + precision.params**0.25 * first_norm
    ) / precision.size**0.5
    floor = jnp.where(watch.alarms == 0, precision.params**0.5, 1) * typical
    return _stationarity.probe_step(accepted.params, gradient, floor, precision.each)


def observe(
    search: Search,
    evaluation: Evaluation,
    trial: Trial,
    verdict: Verdict,
    precision: Precision,
    guarded: bool,
) -> tuple[Watch, Advice]:
    watch, refresh = search.watch, jnp.array(False)
    if guarded:
        watch, refresh = _compare_loss_with_slopes(search, trial, verdict, precision)

    watch = _note_scales(watch, search.line.phase, evaluation, trial, verdict)
    watch, progress = _note_records(
        search, watch, evaluation, trial, verdict, precision
    )

    rejections = watch.rejections + (verdict.rejected | verdict.restarted)
    exhausted = (trial.negligible & (rejections >= 3)) | (rejections >= MAX_REJECTIONS)
    # The longer a run has been, the rarer its records; and an unguarded one may climb.
    bored = guarded & ~progress & (watch.idle >= 48 + search.tally.n_evals // 8)
    audit = (verdict.rejected & (bored | exhausted)) | (verdict.stepped & bored)

    stationary, sloped = _read_probe(
        search.line, search.accepted, watch, trial, precision
    )
    # Steps that pass on slopes, down a real slope, are progress that the loss hides.
    hidden_progress = sloped & (watch.rejections == 0) & (watch.idle > 2)
    failed = verdict.probed & ~stationary & ~hidden_progress

    changes = watch.changes + (verdict.surprised | verdict.discarded)
    cleared = verdict.accepted | verdict.probed | verdict.renewed
    watch = watch._replace(
        rejections=jnp.where(cleared, 0, rejections),
        idle=jnp.where(progress | verdict.probed, 0, watch.idle + 1),
        alarms=jnp.where(progress, 0, watch.alarms + failed),
        changes=jnp.where(verdict.accepted, 0.9 * changes, jnp.minimum(changes, 5)),
    )
    status = _status(search, watch, evaluation, trial, verdict, stationary)
    return watch, Advice(status, failed, audit, refresh)


def _note_scales(
    watch: Watch, phase: Array, evaluation: Evaluation, trial: Trial, verdict: Verdict
) -> Watch:
    first = verdict.renewed & (phase == Phase.START)
    first_norm = jnp.where(first, trial.norm, watch.first_norm)
    nearby = trial.finite & (trial.norm <= 2 * first_norm + 1)
    return watch._replace(
        first_loss=jnp.where(first, evaluation.loss, watch.first_loss),
        first_norm=first_norm,
        steepest=jnp.maximum(watch.steepest, jnp.where(nearby, trial.grad_norm, 0)),
    )


def _note_records(
    search: Search,
    watch: Watch,
    evaluation: Evaluation,
    trial: Trial,
    verdict: Verdict,
    precision: Precision,
) -> tuple[Watch, Array]:
    """Progress is a new loss, a lower one, or a lower gradient at the same loss."""
    lower = evaluation.loss < watch.best_loss - loss_noise(search, precision)
    lower = verdict.renewed | (verdict.accepted & lower)
    flatter = verdict.accepted & (trial.grad_norm < 0.9 * watch.best_grad_norm)
    watch = watch._replace(
        best_loss=jnp.where(lower, evaluation.loss, watch.best_loss),
        best_grad_norm=jnp.where(
            lower | flatter, trial.grad_norm, watch.best_grad_norm
        ),
    )
    return watch, lower | flatter


def _compare_loss_with_slopes(
    search: Search, trial: Trial, verdict: Verdict, precision: Precision
) -> tuple[Watch, Array]:
    """Explain trials that the loss rejects although it falls at both of their ends.

    As the step shrinks, the discrepancy shrinks with it if the gradient is wrong. If it
    stays, it is rounding, or the loss has changed and the iterate needs a refresh.
    """
    watch, line = search.watch, search.line
    discrepancy = jnp.where(trial.finite, trial.rise - trial.trapezoid, 0)
    predicted = jnp.where(trial.finite, -trial.start_slope, 0)
    repeated = verdict.rejected & (watch.rejections > 0)
    suspect = repeated & trial.finite & ~line.estimated & (trial.end_slope < 0)
    suspect &= ~trial.negligible & (discrepancy > loss_noise(search, precision))

    shrink = ratio(predicted, watch.predicted)
    proportional = jnp.abs(discrepancy - shrink * watch.discrepancy) < 0.1 * discrepancy
    straight = jnp.abs(trial.curvature) < predicted / 2
    strike = suspect & proportional & straight & (shrink < 0.75)
    strikes = jnp.where(strike, watch.strikes + 1, 0)

    stays = discrepancy > 0.7 * watch.discrepancy
    rounding = discrepancy < plausible_noise(watch, search.accepted.loss, precision)
    noise = jnp.where(verdict.accepted, 0.97, 1) * watch.noise
    watch = watch._replace(
        discrepancy=discrepancy,
        predicted=predicted,
        strikes=strikes,
        noise=jnp.where(suspect & stays & rounding, 2 * discrepancy, noise),
        mismatch=(watch.mismatch & ~verdict.renewed) | (strikes >= _STRIKES),
    )
    third = verdict.rejected & (search.watch.rejections % 3 == 2)
    return watch, third & (line.estimated | (stays & ~rounding))


def _read_probe(
    line: Line, accepted: Accepted, watch: Watch, trial: Trial, precision: Precision
) -> tuple[Array, Array]:
    """Whether the probe shows a stationary point, and whether clearly not one."""
    slopes, loose = (trial.start_slope, trial.end_slope), _stationarity.LOOSE_TOLERANCE
    strict = min(precision.params**0.25, loose)
    tolerance = jnp.where(watch.alarms == 0, strict, loose)
    # A later link may have held the probe back.
    arrived = trial.finite & (trial.start_slope <= line.slope / 4)
    # Weights that have run away can make even a large gradient look like rounding.
    small = accepted.grad_norm <= precision.params ** (1 / 3) * watch.steepest
    return (
        arrived & small & _stationarity.is_stationary(*slopes, tolerance),
        arrived & ~_stationarity.is_stationary(*slopes, loose),
    )


def _status(
    search: Search,
    watch: Watch,
    evaluation: Evaluation,
    trial: Trial,
    verdict: Verdict,
    stationary: Array,
) -> Array:
    previous, largest = search.tally.status, float(jnp.finfo(trial.norm.dtype).max)
    # Stop while squares are still representable.
    diverged = (trial.norm > largest**0.4) | (evaluation.loss < -(largest**0.45))
    still_stopped = (previous >= FIRST_STOP) & (previous != Status.NON_FINITE)
    changing = watch.changes > _CHANGES_TO_REPORT
    in_order = [
        (search.line.returns_to_iterate & ~trial.finite, Status.NON_FINITE),
        (still_stopped & ~verdict.renewed, previous),
        (verdict.accepted & diverged, Status.UNBOUNDED),
        (watch.mismatch & evaluation.unaltered, Status.GRADIENT_MISMATCH),
        (verdict.probed & stationary, Status.CONVERGED),
        (changing, Status.LOSS_CHANGING),
        (watch.alarms > _MAX_RESETS, Status.STALLED),
    ]
    return first_match(in_order, Status.RUNNING)
