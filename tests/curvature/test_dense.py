"""The stored inverse Hessian, against the update formulas written out in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nag_jax import _backend, diagnostics, eval_params, minimize, mnaq, naq, ssnaq
from nag_jax._curvature import kinds
from nag_jax._curvature.root import Root
from nag_jax._optax.states import unpack
from tests.problems import first_of, quadratic, run_steps, step


def inverse_hessian(state):
    stored = unpack(state.search).curvature
    left, right = (
        np.asarray(x)[: int(stored.filled)] for x in (stored.left, stored.right)
    )
    matrix = float(stored.scale) * (np.asarray(stored.matrix) + left.T @ right)
    matrix = matrix[: state.grad.size, : state.grad.size]
    return matrix @ matrix.T if isinstance(stored, Root) else matrix


def accepted_pairs(tx, size):
    """For each accepted step: p, the raw q, the old state and the new H."""
    bowl, _ = quadratic(size, condition=30)

    def loss(x):
        return bowl(x) / 10 + jnp.sum(x**4) / 40

    advance, gradient = jax.jit(partial(step, tx, loss)), jax.jit(jax.grad(loss))
    params = jnp.ones(size)
    state = tx.init(params)
    for _ in range(20 if size < 10 else 40):
        point, old = params, state
        params, state = advance(params, state)
        warming = unpack(old.search).memory.get("warming", False)
        if diagnostics(state).n_iters > diagnostics(old).n_iters and not warming:
            line = unpack(old.search).line
            p = np.asarray(point - line.origin[:size])
            q = gradient(point) - line.gradient[:size]
            yield p, np.asarray(q), old, inverse_hessian(state)


@pytest.mark.parametrize(
    ("factory", "size"),
    first_of([(mnaq, 5), (mnaq, 301), (mnaq, 650), (naq, 5), (naq, 301)], 2),
)
def test_h_is_symmetric_positive_definite_and_secant(factory, size):
    pairs = list(accepted_pairs(factory(), size))
    assert len(pairs) >= 4
    for p, q, old, inverse in pairs:
        if factory is mnaq:
            grad_norm = diagnostics(old).grad_norm
            q = q + (2 if grad_norm > 1e-2 else 100) * grad_norm * p
        np.testing.assert_allclose(inverse, inverse.T, atol=1e-13)
        assert np.linalg.eigvalsh(inverse).min() > 0
        assert np.linalg.norm(inverse @ q - p) < 1e-7 * np.linalg.norm(p)


@pytest.mark.parametrize("root", [True, False])
@pytest.mark.parametrize("size", first_of([7, 301]))
def test_ssnaq_makes_the_damped_self_scaled_broyden_update(size, root, monkeypatch):
    monkeypatch.setattr(kinds, "_LARGEST_FLOAT64_ROOT", size if root else 0)
    monkeypatch.setattr("nag_jax._methods.ssnaq._LEAST_SHIFT", np.inf)  # No ξ.
    jax.clear_caches()
    damped = set()
    for p, q, old, inverse in accepted_pairs(ssnaq(), size):
        H = inverse_hessian(old)
        Bp = np.linalg.solve(H, p)
        damped.add(p @ q < 0.2 * p @ Bp)
        if p @ q < 0.2 * p @ Bp:
            q = Bp + 0.8 * (p @ Bp) / (p @ Bp - p @ q) * (q - Bp)
        b, h = p @ Bp / (p @ q), q @ H @ q / (p @ q)
        a = b * h - 1
        r = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((r - 1) / a, min(1 / r, (1 - b) / b))
        sigma = 1 + a * theta
        s, m = abs(sigma) ** (1 / (1 - size)), min(1, 1 / b)
        tau = min(m * s, sigma) if theta <= 0 else m * min(s, 1 / theta)
        u = p / (p @ q) - H @ q / (q @ H @ q)
        kept = H - np.outer(H @ q, H @ q) / (q @ H @ q)
        kept += (1 - theta) / sigma * (q @ H @ q) * np.outer(u, u)
        expected = kept / tau + np.outer(p, p) / (p @ q)
        np.testing.assert_allclose(
            inverse, expected, atol=1e-8 * np.abs(expected).max()
        )
    assert damped == {True, False}
    jax.clear_caches()


@pytest.mark.slow
def test_float32_keeps_curvature_that_spans_more_than_its_digits():
    loss, _ = quadratic(20, condition=1e9)
    start = jnp.zeros(20, jnp.float32)
    assert minimize(loss, start).value < 1e-12 * loss(start)


@pytest.mark.slow
@pytest.mark.parametrize("factory", first_of([ssnaq, mnaq]))
@pytest.mark.parametrize(("size", "memory_size"), [(67, "dense"), (4099, 5)])
def test_padding_changes_no_iterate(factory, size, memory_size, monkeypatch):
    tx, start = factory(memory_size=memory_size), jnp.cos(jnp.arange(size))

    def loss(x):
        return jnp.sum(jnp.linspace(0.1, 1.5, x.size) * jnp.cosh(x))

    def run():
        params, state = run_steps(tx, loss, start, 15)
        return eval_params(state, params), state.search.vectors[0].size

    padded, length = run()
    monkeypatch.setattr(_backend, "_LENGTH_MULTIPLE", 1)
    plain, plain_length = run()
    assert length > plain_length == start.size
    assert loss(padded) < loss(start)
    np.testing.assert_allclose(padded, plain, atol=1e-8)


def test_self_scaling_does_not_grow_the_padding_of_h():
    loss, _ = quadratic(67, condition=30)
    _, state = run_steps(ssnaq(), loss, jnp.zeros(67), 20)
    padding = unpack(state.search).curvature.matrix[67:]
    assert padding.size > 0
    np.testing.assert_array_equal(padding, 0)
