"""Hard inputs, on which an optimizer must be right or say that it is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nag_jax import Status, diagnostics, eval_params, minimize
from tests.problems import (
    METHODS,
    QUASI_NEWTON,
    first_of,
    quadratic,
    rosenbrock,
    run_steps,
    step,
)

every_method = pytest.mark.parametrize("name", first_of(METHODS, 3))
both_ssnaq = pytest.mark.parametrize("name", first_of(["ssnaq-dense", "ssnaq-limited"]))
BOWL, BOTTOM = quadratic(3)


def family(x, kind, scale=1.0, shift=0.0):
    """Many losses of three parameters in one function, so that they compile once."""

    @jax.custom_jvp
    def reversed_gradient(x):
        return x

    reversed_gradient.defjvp(lambda x, t: (x[0], -t[0]))
    losses = {
        "bowl": lambda: BOWL(x - shift),
        "origin": lambda: jnp.sum(jnp.arange(1, 4, dtype=x.dtype) * x**2),
        "rosenbrock": lambda: rosenbrock(x[:2]),
        "nan-outside": lambda: jnp.sum(x - 1e-3 * jnp.log(x)),
        "inf-outside": lambda: jnp.where(
            x.min() > 0, BOWL(x - 0.01 + BOTTOM.astype(x.dtype)), jnp.inf
        ),
        "plane": lambda: jnp.sum(x),
        "dome": lambda: -jnp.sum(x**2),
        "wrong-sign": lambda: BOWL(reversed_gradient(x)),
        "offset": lambda: BOWL(x) + 1e6,
        "kinked": lambda: jnp.sum(
            jnp.abs(x - jnp.array([0.1, 0.2, np.pi], x.dtype)) + 1
        ),
    }
    return scale * jax.lax.switch(kind, [losses[name] for name in KINDS])


KINDS = ["bowl", "origin", "rosenbrock", "nan-outside", "inf-outside", "plane", "dome"]
KINDS += ["wrong-sign", "offset", "kinked"]


def solve(name, kind, start, dtype=np.float64, scale=1.0, shift=0.0, **options):
    args = (KINDS.index(kind), dtype(scale), dtype(shift))
    start = jnp.full(3, jnp.asarray(start), dtype)
    return minimize(family, start, QUASI_NEWTON[name](), args=args, **options)


def assert_finite(state):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.search))


@both_ssnaq
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ssnaq_ignores_the_scale_of_the_loss(name, dtype):
    results = [solve(name, "bowl", 3.0, dtype, scale) for scale in (1e-8, 1, 1e8)]
    for result in results:
        assert result.converged
        np.testing.assert_allclose(
            result.params, BOTTOM, atol=100 * np.finfo(dtype).eps
        )
    counts = [result.n_evals for result in results]
    assert max(counts) < 2 * min(counts)


@every_method
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_no_scale_fakes_convergence(name, scale):
    result = solve(name, "bowl", 3.0, scale=scale)
    assert result.converged == np.allclose(result.params, BOTTOM, atol=1e-8) or (
        result.status == Status.MAX_EVALS
    )


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("start", [(0, 0, 7), (-1.2, 1, 7)])
def test_rosenbrock_and_a_parameter_that_it_ignores(name, dtype, start):
    result = solve(name, "rosenbrock", start, dtype)
    assert result.converged
    np.testing.assert_allclose(result.params[:2], 1, atol=2000 * np.finfo(dtype).eps)
    assert result.params[2] == 7


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("start", [0.0, 1e-20])
def test_a_start_at_the_optimum_stays_there(name, dtype, start):
    result = solve(name, "origin", start, dtype)
    assert result.converged
    assert np.abs(result.params).max() <= 2 * start
    assert_finite(result.state.opt_state)


@every_method
def test_a_tiny_start_still_reaches_a_distant_optimum(name):
    result = solve(name, "bowl", [1e-20, 1e-20, 1.0])
    assert result.converged
    np.testing.assert_allclose(result.params, BOTTOM, atol=1e-10)


@pytest.mark.slow
def test_a_look_ahead_that_lands_on_the_minimum_is_kept():
    starts = np.random.default_rng(0).normal(size=(500, 3)).astype("float32")
    result = jax.vmap(lambda start: minimize(BOWL, start))(starts)
    assert result.converged.all()
    errors = np.abs(result.params - BOTTOM).max(axis=1)
    assert errors.max() < 1e-4
    # Discarding such points leaves about one start in twenty above this.
    assert np.mean(errors > 1e-6) < 0.02


@pytest.mark.parametrize("name", first_of(METHODS))
def test_thousands_of_steps_past_convergence(name):
    params, state = run_steps(QUASI_NEWTON[name](), BOWL, jnp.ones(3, "float32"), 5000)
    assert diagnostics(state).status == Status.CONVERGED
    assert diagnostics(state).at_iterate
    np.testing.assert_allclose(params, BOTTOM, atol=1e-5)
    assert_finite(state)


@every_method
@pytest.mark.parametrize(
    ("kind", "best"), [("nan-outside", 1e-3), ("inf-outside", 0.01)]
)
def test_steps_out_of_the_domain_are_shortened(name, kind, best):
    result = solve(name, kind, 0.5)
    assert result.converged
    np.testing.assert_allclose(result.params, best, rtol=1e-7)
    assert_finite(result.state.opt_state)


@every_method
@pytest.mark.parametrize("kind", ["nan-outside", "inf-outside"])
def test_a_start_outside_the_domain_is_reported(name, kind):
    result = solve(name, kind, -1.0)
    assert (result.status, result.n_evals) == (Status.NON_FINITE, 1)
    np.testing.assert_array_equal(result.params, -1)
    assert_finite(result.state.opt_state)


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["plane", "dome"])
def test_an_unbounded_loss_is_reported(name, dtype, kind):
    result = solve(name, kind, 1.0, dtype)
    # The published methods never lengthen a step, so they can run out of budget first.
    slow = [] if name.startswith("ssnaq") else [Status.MAX_EVALS]
    assert result.status in [Status.UNBOUNDED, *slow]
    assert np.isfinite(result.params).all()
    assert -np.inf < result.value < -100


@every_method
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gradient_with_the_wrong_sign_is_reported(name, dtype):
    result = solve(name, "wrong-sign", 1.0, dtype)
    assert result.status == Status.GRADIENT_MISMATCH
    np.testing.assert_allclose(result.params, 1, atol=1e-6)


@every_method
def test_a_float32_loss_with_a_large_offset_converges_on_slopes(name):
    result = solve(name, "offset", 3.0, np.float32)
    assert result.converged
    np.testing.assert_allclose(result.params, BOTTOM, atol=1e-4)


@every_method
def test_a_kink_is_not_convergence(name):
    result = solve(name, "kinked", 1.0)
    assert result.value < (3 + 1e-6 if name == "ssnaq-dense" else 6)
    assert result.status in (Status.STALLED, Status.MAX_EVALS) or result.grad_norm == 0
    assert "float64" in Status.STALLED.message


@pytest.mark.slow
def test_a_relu_network_makes_progress():
    rng, x = np.random.default_rng(0), np.linspace(-1, 1, 64)[:, None]

    def loss(w):
        fit = jax.nn.relu(x * w[0] + w[1]) @ w[2]
        return jnp.mean(jnp.abs(fit - np.sin(3 * x[:, 0])))

    start = jnp.asarray(rng.normal(size=(3, 16)))
    result = minimize(loss, start, max_evals=2000)
    assert result.value < loss(start) / 20
    assert result.status in (Status.STALLED, Status.MAX_EVALS)


@pytest.mark.parametrize("name", first_of(["ssnaq-dense", "mnaq-dense", "naq-limited"]))
def test_python_floats_scalars_and_empty_leaves(name):
    params = {"x": 3.0, "empty": jnp.zeros((0, 2))}
    result = minimize(lambda p: jnp.cosh(p["x"] - 1), params, QUASI_NEWTON[name]())
    assert result.converged
    assert result.params["x"] == pytest.approx(1, abs=1e-9)
    assert result.params["empty"].shape == (0, 2)


@pytest.mark.slow
def test_parameters_of_very_different_sizes():
    time = np.linspace(0, 5e-9, 40)
    truth = np.array([2.5e3, 7e8, 3e-4])

    def model(w):
        return w[0] * jnp.exp(-w[1] * time) + 1e6 * w[2]

    result = minimize(
        lambda w: jnp.sum((model(w) - model(truth)) ** 2), jnp.array([1e3, 2e9, 1e-3])
    )
    assert result.converged
    np.testing.assert_allclose(result.params, truth, rtol=1e-10)


@pytest.mark.parametrize("name", first_of(METHODS))
def test_a_changed_loss_is_followed_with_the_curvature_kept(name):
    bowl, bottom = quadratic(12, condition=1000)
    tx = QUASI_NEWTON[name]()

    @jax.jit
    def advance(params, state, shift, changed):
        def loss(x):
            return bowl(x - shift) + 1 + shift

        return step(tx, loss, params, state, loss_changed=changed)

    def settle(params, state, shift, announce, tolerance):
        for count in range(5000):
            params, state = advance(params, state, shift, announce and count == 0)
            if np.abs(eval_params(state, params) - bottom - shift).max() < tolerance:
                return params, state, count
        pytest.fail("It did not reach the minimum.")

    *midway, cold = settle(jnp.zeros(12), tx.init(jnp.zeros(12)), 0.0, False, 1e-4)
    finished = midway
    for _ in range(3000):
        finished = advance(*finished, 0.0, False)
    assert diagnostics(finished[1]).status == Status.CONVERGED
    for params, state in (midway, finished):
        for announce in (True, False):
            warm = settle(params, state, 0.05, announce, 1e-4)[2]
            assert warm < (0.6 if name in ("ssnaq-dense", "naq-dense") else 2) * cold
