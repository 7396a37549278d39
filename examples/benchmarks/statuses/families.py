"""The problems in their plain units, in which parameters and losses are of order 1.

A model's size is fixed and all that is random is in its data, so it compiles once for
each dtype. Every model has isolated minima.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator
from numpy.typing import ArrayLike

_SAMPLES = 40


class Draw(NamedTuple):
    """`truth` is a minimum or, where the data are random, the source of those data."""

    data: tuple[ArrayLike, ...]
    truth: np.ndarray
    start: np.ndarray


class Model(NamedTuple):
    family: str
    name: str
    loss: Callable[..., Array]  # Of the parameters, and then the items of `Draw.data`.
    draw: Callable[[Generator], Draw]


def _rotation(rng: Generator, size: int) -> np.ndarray:
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def _quadratic(z: Array, root: Array, centre: Array) -> Array:
    return jnp.sum((root @ (z - centre)) ** 2) / 2


def _draw_quadratic(size: int, rng: Generator) -> Draw:
    """The Hessian is rotated, and has a condition number from 1 to 1e6."""
    curvatures = np.logspace(-0.5, 0.5, size) ** rng.uniform(0, 6)
    root = np.sqrt(curvatures)[:, None] * _rotation(rng, size)
    centre = rng.normal(size=size)
    return Draw((root, centre), centre, centre + rng.normal(size=size))


def _valley(z: Array, steepness: Array) -> Array:
    """Rosenbrock's chained function."""
    return jnp.sum(steepness * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2)


def _draw_valley(size: int, rng: Generator) -> Draw:
    return Draw((10 ** rng.uniform(0, 3),), np.ones(size), rng.uniform(-2, 2, size))


def _wells(z: Array, rotation: Array, depths: Array) -> Array:
    """A double well along each of some rotated axes, with a maximum at 0."""
    return jnp.sum(depths * ((rotation @ z) ** 2 - 1) ** 2)


def _draw_wells(size: int, rng: Generator) -> Draw:
    """A quarter of the starts are at the maximum, and a quarter at a saddle."""
    rotation, depths = _rotation(rng, size), 10 ** rng.uniform(-1, 1, size)
    maximum, saddle = np.zeros(size), rotation[0]
    start = [maximum, saddle, *rng.normal(size=(2, size))][rng.integers(4)]
    return Draw((rotation, depths), rotation.sum(0), start)


# Curves take NumPy or jax.numpy as `xp`, so that drawing their data compiles nothing.
def _gaussian(z: Array, t: Array, xp: ModuleType = jnp) -> Array:
    height, centre, width, floor = z
    return height * xp.exp(-(((t - centre) / width) ** 2) / 2) + floor


def _lorentzian(z: Array, t: Array, xp: ModuleType = jnp) -> Array:
    height, centre, width, floor = z
    return height / (1 + ((t - centre) / width) ** 2) + floor


def _decay(z: Array, t: Array, xp: ModuleType = jnp) -> Array:
    height, rate, floor = z
    return height * xp.exp(-rate * t) + floor


def _two_decays(z: Array, t: Array, xp: ModuleType = jnp) -> Array:
    # With heights of either sign, equal rates could be a whole line of minima.
    slow_log_height, slow, fast_log_height, fast = z
    return xp.exp(slow_log_height - slow * t) + xp.exp(fast_log_height - fast * t)


def _fit(
    family: str,
    curve: Callable[..., Array],
    span: tuple[float, float],
    ranges: list[tuple[float, float]],
) -> Model:
    """Least squares, with the truth and the start each uniform in `ranges`."""

    def loss(z: Array, t: Array, y: Array) -> Array:
        return jnp.sum((curve(z, t) - y) ** 2) / 2

    def draw(rng: Generator) -> Draw:
        truth, start = rng.uniform(*np.transpose(ranges), (2, len(ranges)))
        t = np.linspace(*span, _SAMPLES)
        scatter = rng.choice([0, 1e-3, 1e-2]) * rng.normal(size=_SAMPLES)
        return Draw((t, curve(truth, t, np) + scatter), truth, start)

    return Model(family, curve.__name__.lstrip("_"), loss, draw)


def _logistic(z: Array, signed_inputs: Array) -> Array:
    return jnp.sum(jax.nn.softplus(-signed_inputs @ z))


def _draw_logistic(size: int, rng: Generator) -> Draw:
    inputs, truth = rng.normal(size=(_SAMPLES, size)), rng.normal(size=size)
    signs = np.sign(inputs @ truth + rng.logistic(size=_SAMPLES))
    # Some inputs also appear with the other label, so that no plane separates them.
    signed = signs[:, None] * inputs
    return Draw((np.vstack([signed, -signed[:size]]),), truth, rng.normal(size=size))


def _student(z: Array, samples: Array) -> Array:
    """Student's t with 4 degrees of freedom. It is NaN where the spread is negative."""
    location, spread = z
    tails = 2.5 * jnp.log1p(((samples - location) / spread) ** 2 / 4)
    return jnp.sum(jnp.log(spread) + tails)


def _draw_student(rng: Generator) -> Draw:
    truth, start = rng.uniform([-2, 0.3], [2, 3], (2, 2))
    return Draw((truth[0] + truth[1] * rng.standard_t(4, _SAMPLES),), truth, start)


def _covariance(z: Array, t: Array, xp: ModuleType = jnp) -> Array:
    height, length, scatter = xp.exp(z)
    smooth = height**2 * xp.exp(-(((t[:, None] - t) / length) ** 2) / 2)
    return smooth + scatter**2 * xp.eye(len(t), dtype=t.dtype)


def _gaussian_process(z: Array, t: Array, y: Array) -> Array:
    """The marginal likelihood, whose Cholesky factor makes rounding errors large."""
    factor = jnp.linalg.cholesky(_covariance(z, t))
    whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
    return whitened @ whitened / 2 + jnp.sum(jnp.log(jnp.diag(factor)))


def _draw_gaussian_process(rng: Generator) -> Draw:
    truth, t = (
        rng.uniform([-0.5, -0.5, -4], [0.5, 0.5, -2]),
        np.linspace(-5, 5, _SAMPLES),
    )
    y = np.linalg.cholesky(_covariance(truth, t, np)) @ rng.normal(size=_SAMPLES)
    return Draw((t, y), truth, truth + rng.uniform(-1, 1, 3))


_PEAK = [(0.5, 2), (-0.7, 0.7), (0.5, 1.5), (-0.5, 0.5)]
MODELS = (
    Model("quadratic", "2", _quadratic, partial(_draw_quadratic, 2)),
    Model("quadratic", "12", _quadratic, partial(_draw_quadratic, 12)),
    Model("valley", "2", _valley, partial(_draw_valley, 2)),
    Model("valley", "6", _valley, partial(_draw_valley, 6)),
    _fit("peak", _gaussian, (-5, 5), _PEAK),
    _fit("peak", _lorentzian, (-5, 5), _PEAK),
    _fit("exponential", _decay, (0, 4), [(0.5, 3), (0.5, 3), (-1, 1)]),
    _fit("exponential", _two_decays, (0, 4), [(0, 1), (0.3, 0.8), (0, 1), (2.5, 5)]),
    Model("likelihood", "logistic", _logistic, partial(_draw_logistic, 5)),
    Model("likelihood", "student", _student, _draw_student),
    Model("likelihood", "process", _gaussian_process, _draw_gaussian_process),
    Model("wells", "4", _wells, partial(_draw_wells, 4)),
)
FAMILIES = tuple(dict.fromkeys(model.family for model in MODELS))
