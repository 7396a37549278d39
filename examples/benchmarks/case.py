"""The record that the reliability suites share."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks.terms import Terms

VectorFn = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Case:
    """One least-squares fit from one start. The suites assume float64."""

    name: str
    loss: VectorFn
    residuals: VectorFn
    start: np.ndarray
    solved: Callable[[float], bool]

    @property
    def terms(self) -> Terms:
        """All the residuals as one sample."""
        return Terms(
            {"all": lambda x, _: self.residuals(x)}, {"all": jnp.zeros((1, 1))}
        )


def sum_of_squares(residuals: VectorFn) -> VectorFn:
    """The loss that belongs to `residuals`, with no factor of one half."""
    return lambda x: jnp.sum(residuals(x) ** 2)
