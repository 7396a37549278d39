"""The Nesterov-accelerated quasi-Newton method: BFGS from y = w + μv."""

from dataclasses import dataclass
from typing import ClassVar

import optax
from jax import Array
from jax.typing import ArrayLike

from nag_jax import _checks
from nag_jax._curvature.interface import Pair, Secant
from nag_jax._optax.adapter import MemorySize, transformation
from nag_jax._search.method import Lookahead, Method, Outcome, Plan, Search, Trial

_SHORTEST_STEP_SIZE = 1e-4  # As published.


def naq(
    momentum: ArrayLike = 0.85,
    *,
    restart: bool = True,
    memory_size: MemorySize = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The Nesterov-accelerated quasi-Newton method, with a backtracking line search.

    `update` is called as for `ssnaq`.

    Args:
        momentum: In [0, 1). With 0 this is BFGS.
        restart: As for `mnaq`. With False the search also fails below a step size of
            1e-4, as published; with True it goes on, and then resets H.
        memory_size: As for `ssnaq`.
    """
    _checks.check_flag("restart", restart)
    return transformation(Naq(monotone=restart), momentum, memory_size)


@dataclass(frozen=True)
class Naq(Method):
    name: ClassVar[str] = "naq"
    sufficient_decrease: ClassVar[float] = 1e-3

    def look_ahead(self, momentum: Array, trial: Trial, outcome: Outcome) -> Lookahead:
        """y = w + μv. With μ = 0 the gradient there is already known."""
        return Lookahead(evaluate=outcome.accepted & (momentum > 0))

    def pair(self, search: Search, trial: Trial, outcome: Outcome) -> Pair:
        """Skip a pair whose curvature is not positive."""
        return Pair(outcome.stepped & (trial.curvature > 0), trial.curvature)

    def plan(
        self, search: Search, trial: Trial, outcome: Outcome, secant: Secant
    ) -> Plan:
        """Halve α from 1."""
        too_short = search.line.step_size / 2 < _SHORTEST_STEP_SIZE
        return Plan({}, failed=outcome.rejected & too_short & (not self.monotone))
