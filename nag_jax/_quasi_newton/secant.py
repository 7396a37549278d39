"""What storage is handed after each evaluation."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._quasi_newton.corrections import Pair
from nag_jax._quasi_newton.trial import Trial


class Secant(NamedTuple):
    """A pair to learn from, and the gradient for which a direction is wanted.

    Both are combinations of the incoming gradient and the origin's. The same
    combinations of their images under a linear map give the images of both.
    """

    trial: Trial
    pair: Pair
    incoming: Array
    at_origin: Array
    moved: Array  # Whether the origin moves to the point received,
    extension: Array | float  # and by what multiple of p beyond it.
    size: int  # The number of parameters.

    @property
    def change(self) -> Array:
        """The corrected q."""
        change = self._change(self.incoming, self.at_origin)
        if self.pair.of_step is None:
            return change
        return change + self.pair.of_step * self.trial.step

    @property
    def gradient(self) -> Array:
        """The gradient at the next origin."""
        return self.at_next_origin(self.incoming, self.at_origin)

    def at_next_origin(self, incoming: Array, at_origin: Array) -> Array:
        extended = incoming + self.extension * (incoming - at_origin)
        return jnp.where(self.moved, extended, at_origin)

    def images(
        self, linear_map: Callable[[Array], Array], of_origin: Array
    ) -> tuple[Array, Array]:
        """The images of `change` and `gradient`, from one call of `linear_map`."""
        if self.pair.of_step is not None:
            both = linear_map(jnp.stack([self.change, self.gradient]))
            return both[..., 0, :], both[..., 1, :]
        incoming = linear_map(self.incoming)
        return (
            self._change(incoming, of_origin),
            self.at_next_origin(incoming, of_origin),
        )

    def _change(self, incoming: Array, at_origin: Array) -> Array:
        pair = self.pair
        return pair.of_change * (incoming - at_origin) + pair.of_gradient * at_origin
