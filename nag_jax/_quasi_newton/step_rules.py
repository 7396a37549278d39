"""How far to go along the direction, at first and after a rejection."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nag_jax._quasi_newton.algebra import dot, ratio
from nag_jax._quasi_newton.scaling import first_length
from nag_jax._quasi_newton.secant import Secant
from nag_jax._quasi_newton.state import Phase, Search, unknown_loss
from nag_jax._quasi_newton.trial import Precision, Trial
from nag_jax._quasi_newton.verdict import Verdict, loss_noise

_MAX_STREAK = 8


class Plan(NamedTuple):
    """The next step size is min(`step_size`, `limit`/‖d‖)."""

    pace: Any
    step_size: Array | float
    limit: Array
    forced: Array | bool = False
    failed: Array | bool = False


class StepRule(Protocol):
    pace: ClassVar[type]

    @property
    def sufficient_decrease(self) -> float: ...

    def init(self, dtype: DTypeLike) -> Any: ...

    def plan(
        self,
        search: Search,
        trial: Trial,
        verdict: Verdict,
        secant: Secant,
        precision: Precision,
    ) -> Plan: ...


def _limit(
    search: Search, verdict: Verdict, shrink: Array | float, fresh: Array | float
) -> Array:
    """Shorten a rejected step, keep the limit across a refresh, or start `fresh`."""
    line = search.line
    announced = verdict.renewed & ~verdict.surprised
    resumed = line.returns_to_iterate & ~announced & (search.watch.rejections > 0)
    shortened = shrink * line.step_size * line.length
    return jnp.where(verdict.rejected, shortened, jnp.where(resumed, line.limit, fresh))


class HalvingPace(NamedTuple):
    """NAQ's rule has no memory."""


@dataclass(frozen=True)
class Halving:
    """NAQ's rule: halve α from 1, and fail below `shortest`."""

    shortest: float
    sufficient_decrease: float = 1e-3
    pace: ClassVar[type] = HalvingPace

    def init(self, dtype: DTypeLike) -> HalvingPace:
        return HalvingPace()

    def plan(
        self,
        search: Search,
        trial: Trial,
        verdict: Verdict,
        secant: Secant,
        precision: Precision,
    ) -> Plan:
        limit = _limit(search, verdict, 0.5, unknown_loss(trial.length.dtype))
        failed = verdict.rejected & (search.line.step_size / 2 < self.shortest)
        return Plan(search.pace, 1.0, limit, failed=failed)


class ExplicitPace(NamedTuple):
    lipschitz: Array
    streak: Array  # Explicit steps since the last tested one.


@dataclass(frozen=True)
class Explicit:
    """mNAQ's rule: α = 1, or else α = −δ gᵀd/(L dᵀd) with no further test.

    Where rounding would swallow that step, it halves α instead.
    """

    guarded: bool
    sufficient_decrease: float = 1e-3
    pace: ClassVar[type] = ExplicitPace

    def init(self, dtype: DTypeLike) -> ExplicitPace:
        return ExplicitPace(jnp.array(100, dtype), jnp.int32(0))

    def plan(
        self,
        search: Search,
        trial: Trial,
        verdict: Verdict,
        secant: Secant,
        precision: Precision,
    ) -> Plan:
        line, accepted, (lipschitz, streak) = search.line, search.accepted, search.pace
        streak = jnp.where(
            verdict.stepped, (streak + 1) * (line.phase == Phase.FORCED), streak
        )
        delta = jnp.where(line.length > 1000, 1e-7, 1e-4)
        step_size = ratio(-delta * line.slope, lipschitz * line.length**2)
        forced = verdict.rejected & (line.phase == Phase.TRIAL) & (line.step_size == 1)
        forced &= step_size * line.length > 16 * precision.params * accepted.norm
        if self.guarded:
            # The guard compares losses, so the step must show in the loss too.
            hidden = loss_noise(search, precision) + accepted.rounding
            forced &= (-step_size * line.slope > hidden) & (search.watch.rejections < 3)
            # Explicit steps are tiny, and a long run of them has stalled.
            forced &= streak < _MAX_STREAK
            # A loss that moves by itself would drown them.
            forced &= search.watch.changes < 0.1

        measured = 100 * jnp.sqrt(dot(secant.change, secant.change)) / trial.length
        known = secant.pair.usable & jnp.isfinite(measured)
        unlimited = unknown_loss(lipschitz.dtype)
        return Plan(
            ExplicitPace(jnp.where(known, measured, lipschitz), streak),
            jnp.where(forced, step_size, 1),
            jnp.where(forced, unlimited, _limit(search, verdict, 0.5, unlimited)),
            forced,
        )


class AdaptivePace(NamedTuple):
    step_size: Array  # A running mean of the best α along recent directions.
    radius: Array  # The length of recent steps.


@dataclass(frozen=True)
class Adaptive:
    """ssnaq's rule: try the α that would have been best on recent steps.

    Self-scaling keeps H too large on purpose, since an update mends that in one step
    but a small H only slowly. Unit steps would then be rejected four times in ten.
    """

    adapts: bool = True
    sufficient_decrease: float = 1e-4
    pace: ClassVar[type] = AdaptivePace

    def init(self, dtype: DTypeLike) -> AdaptivePace:
        return AdaptivePace(jnp.ones((), dtype), jnp.zeros((), dtype))

    def plan(
        self,
        search: Search,
        trial: Trial,
        verdict: Verdict,
        secant: Secant,
        precision: Precision,
    ) -> Plan:
        step_size, radius = search.pace
        descent = -trial.start_slope
        best = trial.step_size * descent / jnp.maximum(trial.curvature, 0.1 * descent)
        factor = jnp.sqrt(jnp.sqrt(jnp.clip(best / step_size, 0.2, 5)))
        informative = (verdict.stepped | verdict.rejected) & trial.finite
        informative &= (descent > 0) & ~trial.negligible & self.adapts
        step_size = jnp.clip(jnp.where(informative, factor, 1) * step_size, 0.05, 4)
        reset = search.line.phase == Phase.RESET
        step_size = jnp.where(reset, 1, step_size)

        radius = jnp.where(
            verdict.accepted, jnp.maximum(trial.length, radius / 2), radius
        )
        anew = verdict.renewed | verdict.probed
        norm = jnp.where(verdict.renewed, trial.norm, search.accepted.norm)
        radius = jnp.where(anew, jnp.maximum(first_length(norm), radius), radius)

        # A pair has already bent the direction; otherwise go to the parabola's minimum.
        parabola = jnp.clip(ratio(descent, 2 * (trial.rise + descent)), 0.1, 0.5)
        shrink = jnp.where(trial.finite, parabola, 0.1)
        shrink = jnp.where(secant.pair.usable, 0.7, shrink)
        limit = _limit(search, verdict, shrink, 3 * radius)
        return Plan(AdaptivePace(step_size, radius), step_size, limit)
