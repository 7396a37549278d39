"""Curves of best loss against time, and the speed-up measured from them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FRACTIONS = (0.25, 0.5, 1.0)
OVERTIME = 3  # The budgets that we may use to reach a target that we missed in one.
_TIE = 1e-9  # Converged runs differ by rounding, which must not decide a race.
_RESOLUTION = 0.005  # Curves keep one point for each such relative step in time.


class Curve(NamedTuple):
    """The best loss so far from one start; it holds between points and after them."""

    seconds: list[float]
    loss: list[float]
    final: float  # The loss at the budget, as used to compare final losses.


class SpeedUp(NamedTuple):
    factor: float
    is_bound: bool  # We never reached a target, so the true factor is lower.


def best_so_far(
    start_loss: float, seconds: np.ndarray, losses: np.ndarray
) -> tuple[list[float], list[float]]:
    """The points of a `Curve`, from losses that may rise or not be finite."""
    best = np.fmin.accumulate(np.append(start_loss, losses))
    improved = best[1:] < best[:-1]
    seconds, best = seconds[improved], best[1:][improved]
    last_in_bin = np.diff(np.log(seconds) // _RESOLUTION, append=np.inf) > 0
    kept_seconds, kept_losses = seconds[last_in_bin], best[last_in_bin]
    return [0.0, *kept_seconds.tolist()], [start_loss, *kept_losses.tolist()]


def median(values: Sequence[ArrayLike]) -> np.ndarray:
    """The upper median: with it, the median curve meets a loss at the median time."""
    return np.sort(np.array(values), axis=0)[len(values) // 2]


def loss_at(curves: Sequence[Curve], seconds: ArrayLike) -> np.ndarray:
    """The median curve at the given times."""
    return median(
        [
            np.take(c.loss, np.searchsorted(c.seconds, seconds, "right") - 1)
            for c in curves
        ]
    )


def final_loss(curves: Sequence[Curve]) -> float:
    return float(median([curve.final for curve in curves]))


def time_to(curves: Sequence[Curve], target: float) -> float:
    """When the median curve first reaches `target`; infinite if it never does."""

    def first(curve: Curve) -> float:
        reached = np.array(curve.loss) <= target * (1 + _TIE)
        return curve.seconds[reached.argmax()] if reached.any() else math.inf

    return float(median([first(curve) for curve in curves]))


def targets(peers: Sequence[Sequence[Curve]], budget: float) -> list[float]:
    """The lowest of the peers' median losses at each fraction of the budget."""
    times = np.multiply(FRACTIONS, budget)
    return np.min([loss_at(curves, times) for curves in peers], axis=0).tolist()


def speed_ups(
    ours: Sequence[Curve], peers: Sequence[Sequence[Curve]], budget: float
) -> list[SpeedUp]:
    """For each target, the earliest peer's time over ours."""
    limit, results = OVERTIME * budget, []
    for target in targets(peers, budget):
        theirs = min(time_to(curves, target) for curves in peers)
        mine = time_to(ours, target)
        # Both times are zero when no peer has yet improved on the start.
        factor = theirs / min(mine, limit) if mine else 1.0
        results.append(SpeedUp(factor, is_bound=mine > limit))
    return results


def geometric_mean(values: Iterable[SpeedUp]) -> SpeedUp:
    factors, bounds = zip(*values, strict=True)
    return SpeedUp(float(np.exp(np.mean(np.log(factors)))), any(bounds))
