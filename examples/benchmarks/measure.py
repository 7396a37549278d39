"""Curves of the error on unseen points, and the speed-up measured from them."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FRACTIONS = (0.25, 0.5, 1.0)
OVERTIME = 3  # The budgets that we may use to reach a target that we missed in one.
_TIE = 1e-9  # Converged runs differ by rounding, which must not decide a race.

Cost = Literal["seconds", "evals"]


class Curve(NamedTuple):
    """From one start, the error of the point that the method would then return.

    It holds between readings and after them. It can rise, since no method sees it.
    """

    seconds: list[float]
    evals: list[int]
    error: list[float]


class SpeedUp(NamedTuple):
    factor: float
    is_bound: bool  # We never reached a target, so the true factor is lower.


def median(values: Sequence[ArrayLike]) -> np.ndarray:
    """The upper median: a median curve below a target has most starts below it."""
    return np.sort(np.array(values), axis=0)[len(values) // 2]


def errors_at(curves: Sequence[Curve], seconds: ArrayLike) -> list[np.ndarray]:
    """Each start's error at the given times."""
    return [
        np.take(c.error, np.searchsorted(c.seconds, seconds, "right") - 1)
        for c in curves
    ]


def error_at(curves: Sequence[Curve], seconds: ArrayLike) -> np.ndarray:
    """The median curve at the given times."""
    return median(errors_at(curves, seconds))


def cost_to(curves: Sequence[Curve], target: float, cost: Cost = "seconds") -> float:
    """The median cost of first reaching `target`; infinite if most starts never do."""

    def first(curve: Curve) -> float:
        reached = np.array(curve.error) <= target * (1 + _TIE)
        return getattr(curve, cost)[reached.argmax()] if reached.any() else math.inf

    return float(median([first(curve) for curve in curves]))


def targets(peers: Sequence[Sequence[Curve]], budget: float) -> list[float]:
    """The lowest of the peers' median errors at each fraction of the budget."""
    times = np.multiply(FRACTIONS, budget)
    return np.min([error_at(curves, times) for curves in peers], axis=0).tolist()


def speed_ups(
    ours: Sequence[Curve], peers: Sequence[Sequence[Curve]], budget: float
) -> list[SpeedUp]:
    """For each target, the earliest peer's time over ours."""
    limit, results = OVERTIME * budget, []
    for target in targets(peers, budget):
        theirs = min(cost_to(curves, target) for curves in peers)
        mine = cost_to(ours, target)
        # Both times are zero when no peer has yet improved on the start.
        factor = theirs / min(mine, limit) if mine else 1.0
        results.append(SpeedUp(factor, is_bound=mine > limit))
    return results


def geometric_mean(values: Iterable[SpeedUp]) -> SpeedUp:
    factors, bounds = zip(*values, strict=True)
    return SpeedUp(float(np.exp(np.mean(np.log(factors)))), any(bounds))
