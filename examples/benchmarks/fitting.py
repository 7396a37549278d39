"""What the network problems share: points, flat networks, losses and errors.

Parameters are one flat vector, the layout in which the dense peers run fastest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy.stats import qmc

from examples.benchmarks.case import VectorFn, sum_of_squares
from examples.benchmarks.terms import Terms
from examples.networks import apply_mlp, init_mlp

# A function of the network, one sample and any fitted constants, and a row for each
# sample. It adds the mean over the samples of its squared norm to the loss.
Term = tuple[Callable[..., Array], np.ndarray]
Truth = Callable[..., np.ndarray]  # The right outputs, from an array for each input.

_UNSEEN_POINTS = 1000


@dataclass(frozen=True)
class Fit:
    """A loss with its starts. Where it has `terms`, it is their sum of squares."""

    init: Callable[[int], Array]
    loss: VectorFn
    error: VectorFn  # On points that the loss does not see.
    terms: Terms | None = None

    @property
    def residuals(self) -> VectorFn | None:
        return self.terms and self.terms.residuals


def points(count: int, dimensions: int) -> np.ndarray:
    """Points that cover [-1, 1]^dimensions evenly."""
    if dimensions == 1:
        return np.linspace(-1, 1, count)[:, None]
    return 2 * qmc.Halton(dimensions, scramble=False).random(count) - 1


def flat_mlp(
    sizes: Sequence[int], activation: VectorFn = jnp.tanh, limit: float | None = None
) -> tuple[Callable[[int], Array], Callable[[Array, Array], Array]]:
    layers = partial(init_mlp, sizes=sizes, limit=limit)
    _, unravel = ravel_pytree(layers(0))
    return (
        lambda seed: ravel_pytree(layers(seed))[0],
        lambda params, inputs: apply_mlp(unravel(params), inputs, activation),
    )


def least_squares(
    named: dict[str, Term],
    truth: Truth,
    sizes: Sequence[int],
    constants: Sequence[float] = (),
    **network: Any,
) -> Fit:
    """A network on [-1, 1]^inputs. Its error is the relative L2 one at random points.

    `constants` are the starts of further parameters, which follow the weights.
    """
    init, apply = flat_mlp(sizes, **network)
    n_weights = init(0).size
    unseen = np.random.default_rng(1).uniform(-1, 1, (_UNSEEN_POINTS, sizes[0]))
    right = truth(*unseen.T).reshape(_UNSEEN_POINTS, -1)

    def of_params(residual: Callable[..., Array], count: int) -> Callable:
        def fun(params: Array, sample: Array) -> Array:
            u = partial(apply, params[:n_weights])
            return residual(u, sample, *params[n_weights:]) / count**0.5

        return fun

    terms = Terms(
        {name: of_params(each, len(rows)) for name, (each, rows) in named.items()},
        {name: jnp.asarray(rows) for name, (_, rows) in named.items()},
    )

    def error(params: Array) -> Array:
        misfit = apply(params[:n_weights], unseen) - right
        return jnp.linalg.norm(misfit) / np.linalg.norm(right)

    return Fit(
        lambda seed: jnp.append(init(seed), jnp.array(constants)),
        sum_of_squares(terms.residuals),
        jax.jit(error),
        terms,
    )


def matching(inputs: np.ndarray, values: np.ndarray, weight: float = 1.0) -> Term:
    """The network's misfit to `values`. A sample holds the inputs, then the values."""
    size = inputs.shape[1]

    def misfit(u: VectorFn, sample: Array, *_: Array) -> Array:
        return weight**0.5 * (u(sample[:size]) - sample[size:])

    return misfit, np.column_stack([inputs, values])


def regression(
    truth: Truth,
    inputs: np.ndarray,
    hidden: Sequence[int],
    noise: float = 0.0,
    weight: float = 1.0,
    **network: Any,
) -> Fit:
    """Fit `truth` at `inputs`, where Gaussian noise of deviation `noise` is added."""
    scatter = noise * np.random.default_rng(2).normal(size=len(inputs))
    term = matching(inputs, truth(*inputs.T) + scatter, weight)
    sizes = (inputs.shape[1], *hidden, 1)
    return least_squares({"data": term}, truth, sizes, **network)
