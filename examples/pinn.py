"""Solve Burgers' equation with a physics-informed network: Adam first, then ssnaq.

u_t + u u_x = ν u_xx for x in [-1, 1] and t in [0, 1]. The initial and boundary values
come from a closed form (by the Cole-Hopf transform), so the true error is known.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import nag_jax
from examples.networks import Layers, apply_mlp, init_mlp

VISCOSITY = 0.05


def exact(x: Array, t: Array) -> Array:
    decay, angle = jnp.exp(-VISCOSITY * jnp.pi**2 * t), jnp.pi * x
    heat = 1.1 - decay * jnp.cos(angle)
    return -2 * VISCOSITY * jnp.pi * decay * jnp.sin(angle) / heat


def solution(layers: Layers, x: Array, t: Array) -> Array:
    return apply_mlp(layers, jnp.stack([x, t], axis=-1))[..., 0]


def residual(layers: Layers, x: Array, t: Array) -> Array:
    # Points are independent, so a tangent of ones gives each its own derivative.
    ones = (jnp.ones_like(x),)

    def with_slope(x: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda x: solution(layers, x, t), (x,), ones)

    (u, u_x), (_, u_xx) = jax.jvp(with_slope, (x,), ones)
    _, u_t = jax.jvp(lambda t: solution(layers, x, t), (t,), ones)
    return u_t + u * u_x - VISCOSITY * u_xx


def loss(layers: Layers, interior: Array, edges: Array) -> Array:
    mismatch = solution(layers, *edges) - exact(*edges)
    return jnp.mean(residual(layers, *interior) ** 2) + jnp.mean(mismatch**2)


def sample(rng: np.random.Generator, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of x and t: at random inside, and evenly on the edges t = 0, x = ±1."""
    interior = np.stack([rng.uniform(-1, 1, points), rng.uniform(0, 1, points)])
    # Random points could leave a gap on an edge, where the solution would drift.
    s, ones = np.linspace(0, 1, 50), np.ones(50)
    return interior, np.hstack([[2 * s - 1, 0 * s], [-ones, s], [ones, s]])


def relative_error(layers: Layers) -> float:
    x, t = jnp.meshgrid(jnp.linspace(-1, 1, 201), jnp.linspace(0, 1, 51))
    truth = exact(x, t)
    return float(
        jnp.linalg.norm(solution(layers, x, t) - truth) / jnp.linalg.norm(truth)
    )


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Return the relative L2 error after Adam, and after each round of ssnaq."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16, help="of both hidden layers")
    parser.add_argument("--points", type=int, default=1_500, help="in each sample")
    parser.add_argument("--rounds", type=int, default=4, help="samples given to ssnaq")
    parser.add_argument("--evals", type=int, default=1_000, help="for each sample")
    options = parser.parse_args(argv)

    rng, errors = np.random.default_rng(0), []
    layers, state = init_mlp(0, (2, options.width, options.width, 1)), None
    stages = [("Adam", optax.adam(0.003))] + options.rounds * [
        ("ssnaq", nag_jax.ssnaq())
    ]
    for name, optimizer in stages:
        data = sample(rng, options.points)
        result = nag_jax.minimize(
            loss, layers, optimizer, args=data, max_evals=options.evals, state=state
        )
        # With new `args`, ssnaq forgets the old losses and keeps the curvature.
        layers, state = result.params, result.state if name == "ssnaq" else None
        errors.append(relative_error(layers))
        print(f"{name:5}  loss {result.value:.2e}  relative error {errors[-1]:.2e}")
    return errors


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
