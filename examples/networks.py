"""The small fully connected networks that the examples share."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Layers = list[tuple[Array, Array]]


def init_mlp(
    seed: int,
    sizes: Sequence[int],
    *,
    limit: float | None = None,
    dtype: DTypeLike = float,
) -> Layers:
    """Random (weights, biases) for each layer; `sizes` runs from inputs to outputs.

    Weights are Glorot-uniform and biases zero, unless `limit` is given: then both are
    uniform in [-limit, limit].
    """
    # NumPy's generator gives a seed the same network in float32 and float64.
    rng = np.random.default_rng(seed)
    layers = []
    for fan_in, fan_out in pairwise(sizes):
        glorot = np.sqrt(6 / (fan_in + fan_out))
        weights = rng.uniform(-1, 1, (fan_in, fan_out)) * (limit or glorot)
        biases = rng.uniform(-limit, limit, fan_out) if limit else np.zeros(fan_out)
        layers.append((jnp.asarray(weights, dtype), jnp.asarray(biases, dtype)))
    return layers


def apply_mlp(
    layers: Layers, inputs: Array, activation: Callable[[Array], Array] = jnp.tanh
) -> Array:
    """Map inputs of shape (..., sizes[0]) to linear outputs (..., sizes[-1])."""
    *hidden, (output_weights, output_biases) = layers
    for weights, biases in hidden:
        inputs = activation(inputs @ weights + biases)
    return inputs @ output_weights + output_biases
