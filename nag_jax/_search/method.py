"""What a method gives the shared iteration. See `_methods` for the methods."""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax import Array
from jax.typing import DTypeLike

from nag_jax._curvature.interface import Pair, Secant, SelfScaling
from nag_jax._search.classify import Outcome
from nag_jax._search.measure import Trial
from nag_jax._search.state import Search


class Lookahead(NamedTuple):
    evaluate: Array | bool  # Spend the next evaluation on w + μv.
    extension: Array | float = 0.0  # Or start so many times p beyond w, on estimates.


class Rescale(NamedTuple):
    """Whether H starts again at this accepted point, and with how long a step."""

    wanted: Array | bool = False
    length: Array | float = 0.0
    measured: Array | None = None  # The way to the minimum along the first line.


class Plan(NamedTuple):
    """How far to go along the next direction."""

    memory: dict[str, Array]
    step_size: Array | float = 1.0
    limit: Array | None = None  # On the length of a line search's first step.
    shrink: Array | float = 0.5  # The share of a rejected step's length to try next.
    forced: Array | bool = False  # Take the step untested, however long it is.
    doubts: Array | bool = False  # Test the iterate, though the run still progresses.
    provisional: Array | bool = False  # The step is too short to be an iteration.
    failed: Array | bool = False  # End the run as `LINE_SEARCH_FAILED`.


@dataclass(frozen=True)
class Method(abc.ABC):
    monotone: bool = True  # Whether the iterate's loss may never rise.

    name: ClassVar[str]
    sufficient_decrease: ClassVar[float]  # Armijo's constant.
    # Without it, H starts as I and takes BFGS updates.
    self_scaling: ClassVar[SelfScaling | None] = None

    def init(self, dtype: DTypeLike, size: int) -> dict[str, Array]:
        """The first `Search.memory`."""
        return {}

    def rescale(self, search: Search, trial: Trial, outcome: Outcome) -> Rescale:
        return Rescale()

    @abc.abstractmethod
    def look_ahead(self, momentum: Array, trial: Trial, outcome: Outcome) -> Lookahead:
        """Where the next line search starts."""

    @abc.abstractmethod
    def pair(self, search: Search, trial: Trial, outcome: Outcome) -> Pair:
        """What H learns from this trial. A usable pair has pᵀq > 0."""

    @abc.abstractmethod
    def plan(
        self, search: Search, trial: Trial, outcome: Outcome, secant: Secant
    ) -> Plan:
        """The next step size, at first and after a rejection."""
