"""The paper's network and its error, laid out for speed on a CPU.

The weights are one vector, samples lie along the last axis, and the hidden biases are
part of the first product.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from examples.networks import init_mlp
from examples.paper.protocol import WEIGHT_LIMIT


def initial_weights(start: int, sizes: tuple[int, int, int]) -> Array:
    return ravel_pytree(init_mlp(start, sizes, limit=WEIGHT_LIMIT))[0]


def predict(weights: Array, inputs: Array, n_outputs: int) -> Array:
    inputs = jnp.vstack([inputs, jnp.ones_like(inputs[:1])])
    n_hidden = (weights.size - n_outputs) // (len(inputs) + n_outputs)
    first, second = jnp.split(weights, [len(inputs) * n_hidden])
    first, second = first.reshape(-1, n_hidden), second.reshape(-1, n_outputs)
    return second[:-1].T @ jax.nn.sigmoid(first.T @ inputs) + second[-1][:, None]


def error(weights: Array, inputs: Array, targets: Array) -> Array:
    """E: the mean over samples of ½‖target − output‖²."""
    residuals = predict(weights, inputs, len(targets)) - targets
    return 0.5 * jnp.sum(residuals**2) / targets.shape[1]
