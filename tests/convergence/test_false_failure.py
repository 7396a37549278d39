"""Minima at which noise, bias, overflow or underflow could pass for a failure."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import cg

import nag_jax
from nag_jax import Status, minimize
from tests.problems import first_of, rosenbrock


def gaussian_process(logs, x, y):
    size, length, noise = jnp.exp(logs)
    kernel = size**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * length**2))
    root = jnp.linalg.cholesky(kernel + noise**2 * jnp.eye(len(x)))
    whitened = jax.scipy.linalg.solve_triangular(root, y, lower=True)
    return whitened @ whitened / 2 + jnp.sum(jnp.log(jnp.diag(root)))


@pytest.mark.parametrize("noise", [0.05, 0.01, 0.003, 0.001])
def test_a_likelihood_with_a_noisy_factorisation(noise):
    loss = jax.jit(gaussian_process)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 5, 40)
        data = x, np.sin(2 * x) + noise * rng.normal(size=40)
        result = minimize(gaussian_process, np.array([0.0, 0, -2]), args=data)
        assert result.status == Status.CONVERGED
        polished = scipy.optimize.minimize(loss, result.params, data, "Nelder-Mead")
        assert result.value - polished.fun < 1e-5


def through_cg(p, matrix, rhs, data):
    def solution(p):
        return cg(lambda v: matrix @ v + jnp.exp(p[0]) * v, rhs[0] + p[1] * rhs[1])[0]

    return jnp.sum((solution(p) - data) ** 2)


def test_a_gradient_from_an_iterative_solver():
    for seed in range(15):
        rng = np.random.default_rng(seed)
        root, rhs = rng.normal(size=(30, 30)), rng.normal(size=(2, 30))
        matrix = root @ root.T / 10
        data = np.linalg.solve(matrix + np.exp(-0.5) * np.eye(30), rhs[0] + 2 * rhs[1])
        data += 1e-2 * (seed % 2) * rng.normal(size=30)
        result = minimize(through_cg, np.zeros(2), args=(matrix, rhs, data))
        assert result.status == Status.CONVERGED, seed
        np.testing.assert_allclose(result.params, [-0.5, 2], atol=0.03)


@pytest.mark.slow
def test_a_gradient_from_an_adjoint_equation():
    t = np.linspace(0, 5, 20)

    def loss(p, data):
        def rates(y, _):
            return jnp.array([y[1], -p[0] * y[0] - p[1] * y[1]])

        path = odeint(rates, jnp.array([1.0, 0]), t, rtol=1e-4, atol=1e-4)
        return jnp.mean((path[:, 0] - data) ** 2)

    for seed in range(12):
        rng = np.random.default_rng(seed)
        decay, pitch = rng.uniform(0.1, 0.3), rng.uniform(1, 1.5)
        data = np.cos(pitch * t) + decay / pitch * np.sin(pitch * t)
        data = np.exp(-decay * t) * data + 1e-3 * (seed % 2) * rng.normal(size=20)
        result = minimize(loss, np.array([1.5, 0.5]), args=(data,))
        assert result.status == Status.CONVERGED, seed
        truth = [pitch**2 + decay**2, 2 * decay]
        np.testing.assert_allclose(result.params, truth, atol=0.01)


@pytest.mark.parametrize("signs", [(-1, -1), (1, -1)])
def test_a_gradient_with_a_wrong_sign_is_caught(signs):
    def loss(x, signs):
        fixed = jax.lax.stop_gradient(x)
        return rosenbrock(fixed + signs * (x - fixed))

    result = minimize(loss, np.array([-1.2, 1]), args=(np.array(signs, float),))
    assert result.status == Status.GRADIENT_MISMATCH


def test_a_diode_in_float32():
    current = np.geomspace(1e-9, 1e-2, 50, dtype="float32")

    def voltage(p):
        return p[1] * 0.02585 * jnp.log1p(current / p[0]) + p[2] * current

    truth = np.float32([2e-12, 1.7, 12])
    for seed in range(20):
        factors = np.exp(np.random.default_rng(seed).uniform(-1, 1, 3))
        result = minimize(
            lambda p: jnp.mean((voltage(p) - voltage(truth)) ** 2),
            (truth * factors).astype("float32"),
        )
        assert result.status == Status.CONVERGED, seed
        np.testing.assert_allclose(result.params, truth, rtol=1e-4)


@pytest.mark.slow
def test_a_peak_in_nanometres_in_float32():
    x = np.linspace(480e-9, 560e-9, 100, dtype="float32")

    def peak(p):
        return p[0] * jnp.exp(-(((x - p[1]) / p[2]) ** 2) / 2)

    truth = np.float32([2, 520e-9, 8e-9])
    result = minimize(
        lambda p: jnp.mean((peak(p) - peak(truth)) ** 2),
        np.float32([1.5, 515e-9, 12e-9]),
    )
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.params, truth, rtol=1e-5)


@pytest.mark.parametrize("dtype", first_of(["float32", "float64"]))
def test_a_minimum_with_no_curvature(dtype):
    for start in ([1.0, 0], [3, -0.2], [-40, 7]):
        result = minimize(lambda x: jnp.sum(x**4), np.array(start, dtype))
        assert result.status == Status.CONVERGED and result.n_evals < 2000
        np.testing.assert_allclose(result.params, 0, atol=1e-4)


@pytest.mark.parametrize("dtype", first_of(["float32", "float64"]))
def test_separable_data_have_no_finite_minimum(dtype):
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(50, 3)).astype(dtype)
        x *= np.sign(x @ np.array([1, -2, 0.5], dtype))[:, None]
        result = minimize(
            lambda w, x: jnp.mean(jax.nn.softplus(-x @ w)),
            np.zeros(3, dtype),
            args=(x,),
        )
        assert result.status == Status.UNBOUNDED and result.n_evals < 3000


@pytest.mark.parametrize("tx", first_of([nag_jax.ssnaq(), optax.lbfgs()]))
def test_a_gtol_beyond_the_precision_is_no_failure(tx):
    result = minimize(
        lambda x: rosenbrock(x / 0.3) + jnp.sum(jnp.sin(x)),
        np.float32([-0.3, 0.3]),
        tx,
        gtol=1e-30,
    )
    assert result.status == Status.CONVERGED and "working precision" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("threshold, converges", [(1e-20, True), (1e-2, False)])
def test_an_optimizer_that_breaks_is_judged_by_its_best_point(threshold, converges):
    def update(grad, state, params):
        return jnp.where(jnp.abs(grad) < threshold, jnp.nan, -grad / 4), state

    breaking = optax.GradientTransformation(lambda params: (), update)
    result = minimize(lambda x: (x - 1) ** 2, 0.0, breaking)
    assert result.status == (Status.CONVERGED if converges else Status.NON_FINITE)
    assert result.params == pytest.approx(1, abs=threshold)


def test_a_redundant_likelihood_converges_in_float32():
    rng = np.random.default_rng(0)

    def loss(logits, counts):
        return -jnp.sum(counts * jax.nn.log_softmax(logits))

    for _ in range(10):
        counts, start = rng.uniform(0.5, 1, (2, 7)).astype("float32")
        result = minimize(loss, start, args=(counts,))
        assert result.status == Status.CONVERGED
        shares = jax.nn.softmax(result.params)
        np.testing.assert_allclose(shares, counts / counts.sum(), rtol=1e-4)
