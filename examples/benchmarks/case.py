"""The record that the reliability suites share."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

VectorFn = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Case:
    """One least-squares fit from one start. The suites assume float64."""

    name: str
    loss: VectorFn
    residuals: VectorFn
    start: np.ndarray
    solved: Callable[[float], bool]


def sum_of_squares(residuals: VectorFn) -> VectorFn:
    """The loss that belongs to `residuals`, with no factor of one half."""
    return lambda x: jnp.sum(residuals(x) ** 2)
