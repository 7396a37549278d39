"""The networks that `time_to_loss` trains.

Parameters are one flat vector, the layout in which the dense peers run fastest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy.stats import qmc
from sklearn.datasets import load_digits

from examples.benchmarks.case import VectorFn, sum_of_squares
from examples.networks import apply_mlp, init_mlp

# A task maps a network to groups of errors. Its loss is the sum of their mean squares.
Task = Callable[[VectorFn], Sequence[Array]]
_Parts = tuple[Callable[[int], Array], VectorFn, VectorFn | None]  # As in `Problem`.


@dataclass(frozen=True)
class Problem:
    """A loss with its starts. Where `residuals` exist, it is their sum of squares."""

    name: str
    held_out: bool  # Whether the library's defaults must be chosen without it.
    budget: float  # Seconds per start.
    init: Callable[[int], Array]
    loss: VectorFn
    residuals: VectorFn | None


def _flat_mlp(
    sizes: Sequence[int], activation: VectorFn = jnp.tanh, limit: float | None = None
) -> tuple[Callable[[int], Array], Callable[[Array, Array], Array]]:
    layers = partial(init_mlp, sizes=sizes, limit=limit)
    _, unravel = ravel_pytree(layers(0))
    return (
        lambda seed: ravel_pytree(layers(seed))[0],
        lambda params, inputs: apply_mlp(unravel(params), inputs, activation),
    )


def _least_squares(task: Task, sizes: Sequence[int], **network: Any) -> _Parts:
    init, apply = _flat_mlp(sizes, **network)

    def residuals(params: Array) -> Array:
        groups = task(partial(apply, params))
        return jnp.concatenate([group.ravel() / group.size**0.5 for group in groups])

    return init, sum_of_squares(residuals), residuals


def _points(count: int, dimensions: int) -> np.ndarray:
    """Points that cover [-1, 1]^dimensions evenly."""
    if dimensions == 1:
        return np.linspace(-1, 1, count)[:, None]
    return 2 * qmc.Halton(dimensions, scramble=False).random(count) - 1


def _edge(count: int, axis: int, side: float) -> np.ndarray:
    """Points on the edge of [-1, 1]^2 where coordinate `axis` equals `side`."""
    return np.insert(_points(count, 1), axis, side, axis=1)


def _slope(u: VectorFn, x: Array, axis: int = 0) -> tuple[Array, Array]:
    """u and its derivative along one input; forward mode treats all rows at once."""
    return jax.jvp(u, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))


def _curvature(u: VectorFn, x: Array, axis: int = 0) -> tuple[Array, Array, Array]:
    """u and its first two derivatives along one input."""
    (value, first), (_, second) = _slope(partial(_slope, u, axis=axis), x, axis)
    return value, first, second


def _fit(x: np.ndarray, y: np.ndarray, weight: float = 1.0) -> Task:
    inputs, targets = jnp.asarray(x), jnp.asarray(y)
    return lambda u: [weight**0.5 * (u(inputs)[:, 0] - targets)]


def _regression(target: Callable, count: int, sizes: Sequence[int]) -> _Parts:
    x = _points(count, sizes[0])
    return _least_squares(_fit(x, target(*x.T)), sizes)


def _paper(x: np.ndarray, a: np.ndarray | None, hidden: int) -> _Parts:
    y = 1 + (x + 2 * x**2) * np.sin((-1 if a is None else a) * x**2)
    inputs = np.column_stack([x] if a is None else [x, a]) / 4
    task = _fit(inputs, 2 * (y - y.min()) / np.ptp(y) - 1, weight=0.5)
    sizes = (inputs.shape[1], hidden, 1)
    return _least_squares(task, sizes, activation=jax.nn.sigmoid, limit=0.5)


def _paper_1() -> _Parts:
    return _paper(np.arange(-200, 200) * 0.02, None, hidden=7)


def _paper_2() -> _Parts:
    x, a = np.random.default_rng(0).uniform(-4, 4, (2, 1680))
    return _paper(x, a, hidden=45)


def _chirp(x: np.ndarray) -> np.ndarray:
    return np.sin(3 * (x + 1) ** 2) * np.exp(-x / 2)


def _ripple(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.sin(3 * x) * np.cos(2 * y) + np.exp(-3 * (x**2 + y**2))


def _coupled(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.ndarray:
    return np.sin(2 * a * b + c) + np.cos(b - d) / (2 + a**2 + c * d)


def _second_order_ode(
    force: Callable[[Array, Array], Array],
    duration: float,
    count: int,
    sizes: Sequence[int],
) -> _Parts:
    """u'' = force(u, u') with u(0) = 1 and u'(0) = 0; time is mapped to [-1, 1]."""
    t, rate = jnp.asarray(_points(count, 1)), 2 / duration

    def task(network: VectorFn) -> list[Array]:
        u, first, second = _curvature(network, t)
        velocity = rate * first
        return [rate**2 * second - force(u, velocity), u[0] - 1, velocity[0]]

    return _least_squares(task, sizes)


def _oscillator() -> _Parts:
    return _second_order_ode(lambda u, v: -u - 0.2 * v, 15, 320, (1, 16, 16, 1))


def _pendulum() -> _Parts:
    sizes = (1, 160, 160, 160, 1)
    return _second_order_ode(lambda u, v: -jnp.sin(u) - 0.1 * v, 12, 64, sizes)


def _lotka_volterra() -> _Parts:
    """u' = u(1 - v) and v' = v(u - 1) from (2, 1), for times up to 6."""
    t = jnp.asarray(_points(256, 1))

    def task(network: VectorFn) -> list[Array]:
        state, slope = _slope(network, t)
        u, v = state.T
        flow = jnp.stack([u * (1 - v), v * (u - 1)], axis=1)
        return [slope / 3 - flow, u[0] - 2, v[0] - 1]

    return _least_squares(task, (1, 20, 20, 2))


def _poisson() -> _Parts:
    """Laplacian(u) = -2 pi^2 sin(pi x) sin(pi y), with u = 0 on the square's edges."""
    inside = jnp.asarray(_points(200, 2))
    edges = np.vstack([_edge(16, axis, side) for axis in (0, 1) for side in (-1, 1)])
    source = jnp.prod(jnp.sin(jnp.pi * inside), axis=1, keepdims=True)

    def task(u: VectorFn) -> list[Array]:
        laplacian = _curvature(u, inside, 0)[2] + _curvature(u, inside, 1)[2]
        return [laplacian / (2 * np.pi**2) + source, u(jnp.asarray(edges))]

    return _least_squares(task, (2, 12, 12, 1))


def _burgers() -> _Parts:
    """u_t + u u_x = 0.05 u_xx for t up to 1, from -sin(pi x), with u = 0 at x = +-1."""
    inside = jnp.asarray(_points(320, 2))
    edges = jnp.asarray(
        np.vstack([_edge(32, 1, -1), _edge(32, 0, -1), _edge(32, 0, 1)])
    )
    known = -jnp.sin(jnp.pi * edges[:, :1])

    def task(network: VectorFn) -> list[Array]:
        u, u_x, u_xx = _curvature(network, inside, 0)
        u_t = 2 * _slope(network, inside, 1)[1]
        return [u_t + u * u_x - 0.05 * u_xx, network(edges) - known]

    return _least_squares(task, (2, 32, 32, 32, 1))


def _digits() -> _Parts:
    """Softmax cross-entropy; the L2 penalty gives it a finite minimum."""
    pixels, classes = load_digits(return_X_y=True)
    inputs, labels = jnp.asarray(pixels / 16), jnp.asarray(np.eye(10)[classes])
    init, apply = _flat_mlp((64, 16, 10))

    def loss(params: Array) -> Array:
        entropy = optax.softmax_cross_entropy(apply(params, inputs), labels)
        return jnp.mean(entropy) + 1e-4 / 2 * (params @ params)

    return init, loss, None


_TUNING, _HELD_OUT = False, True

# name: (group, budget, builder)
_DENSE = {
    "paper_1": (_TUNING, 0.15, _paper_1),
    "regression_1d": (_TUNING, 0.4, lambda: _regression(_chirp, 400, (1, 16, 16, 1))),
    "oscillator_pinn": (_TUNING, 0.6, _oscillator),
    "poisson_pinn": (_TUNING, 0.6, _poisson),
    "paper_2": (_HELD_OUT, 0.9, _paper_2),
    "regression_2d": (_HELD_OUT, 0.2, lambda: _regression(_ripple, 400, (2, 8, 8, 1))),
    "regression_4d": (
        _HELD_OUT,
        2.0,
        lambda: _regression(_coupled, 1400, (4, 32, 32, 1)),
    ),
    "lotka_volterra_pinn": (_HELD_OUT, 0.7, _lotka_volterra),
    "burgers_pinn": (_HELD_OUT, 3.0, _burgers),
    "digits": (_HELD_OUT, 2.0, _digits),
}
_LARGE = {
    "wide_regression": (
        _TUNING,
        5.0,
        lambda: _regression(_ripple, 256, (2, 224, 224, 1)),
    ),
    "wide_pendulum_pinn": (_HELD_OUT, 5.0, _pendulum),
}
DENSE, LARGE = tuple(_DENSE), tuple(_LARGE)


def build(name: str) -> Problem:
    """The named problem, in float64 if JAX's x64 flag is on and in float32 if not."""
    held_out, budget, builder = (_DENSE | _LARGE)[name]
    return Problem(name, held_out, budget, *builder())
