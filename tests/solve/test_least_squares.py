import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

from examples.benchmarks import problems
from nag_jax import (
    Status,
    _backend,
    _lanes,
    least_squares,
    plot_history,
    sweep,
    uncertainty,
)
from tests.problems import first_of

T = np.linspace(0, 4, 40)
Y = 2 * np.exp(-1.3 * T) + 0.5 + 0.02 * np.random.default_rng(0).normal(size=40)
START = np.ones(3)


def curve(t, a, rate, floor, xp=np):
    return a * xp.exp(-rate * t) + floor


def misfit(p, sample):
    return curve(sample[0], *p, jnp) - sample[1]


TIGHT = {"xtol": 1e-15, "ftol": 1e-15}
BEST, COVARIANCE = scipy.optimize.curve_fit(curve, T, Y, START, **TIGHT)


def method(result):
    return next(iter(result.state.opt_state.search.method))


def test_a_curve_fit_and_its_errors_equal_scipys():
    result = least_squares(misfit, START, data=(T, Y))
    assert result.status == Status.CONVERGED
    assert result.n_evals < 40
    assert_allclose(result.params, BEST, rtol=1e-7)
    assert_allclose(result.value, np.sum((curve(T, *BEST) - Y) ** 2) / 2)
    assert result.history.evals[-1] == result.n_evals
    assert result.terms is result.history.terms is result.at_bound is None
    errors = uncertainty(misfit, result.params, data=(T, Y))
    assert_allclose(errors.covariance, COVARIANCE, rtol=1e-5)
    assert_allclose(errors.standard_errors, np.diag(COVARIANCE) ** 0.5, rtol=1e-5)
    assert errors.undetermined == []


@pytest.mark.parametrize("budget", [1, 2, 3, 4, 9, 17])
def test_the_budget_is_kept_and_the_run_resumes(budget):
    result = least_squares(misfit, START, data=(T, Y), max_evals=budget)
    assert (result.status, result.n_evals) == (Status.MAX_EVALS, budget)
    resumed = least_squares(misfit, START, data=(T, Y), state=result)
    assert resumed.converged
    assert_allclose(resumed.params, BEST, rtol=1e-7)


def test_resuming_with_new_data_fits_those():
    first = least_squares(misfit, START, data=(T, Y))
    result = least_squares(misfit, START, data=(T, 3 * Y), state=first)
    assert result.converged
    assert result.n_evals < 40
    assert_allclose(result.params, BEST * [3, 1, 3], rtol=1e-7)


@pytest.mark.slow
def test_a_start_that_is_not_finite_ends_its_own_lane():
    starts = np.array([START, [1, np.nan, 1], [1, -1e3, 1]])
    lanes = sweep(misfit, starts, [0.0, 0.9], stacked=True, residuals=True, data=(T, Y))
    ends = [Status.CONVERGED, Status.NON_FINITE, Status.NON_FINITE]
    assert_array_equal(lanes.status, [ends, ends])
    assert_allclose(lanes.params[:, 0], [BEST, BEST], rtol=1e-7)


@pytest.mark.slow
def test_vmapped_fits_are_each_their_own():
    scales = np.array([1, 3, np.nan, 0.1])
    fits = jax.vmap(lambda y: least_squares(misfit, START, data=(T, y)))(
        scales[:, None] * Y
    )
    assert_array_equal(fits.converged, [True, True, False, True])
    for i in (0, 1, 3):
        assert_allclose(fits.params[i], BEST * [scales[i], 1, scales[i]], rtol=1e-7)


@pytest.mark.slow
def test_lanes_in_several_groups_keep_their_order(monkeypatch):
    monkeypatch.setattr(_lanes, "_GROUP", 3)
    centres = np.arange(7.0)
    fits = jax.vmap(lambda c: least_squares(lambda x: x - c, -1.0))(centres)
    assert_allclose(fits.params, centres, atol=1e-12)


def test_named_terms_complex_numbers_and_aux():
    rng = np.random.default_rng(0)
    A, b = (rng.normal(size=(*s, 2)) @ [1, 1j] for s in [(7, 2), (7,)])
    fun = {
        "fit": lambda z, row, c: (row["A"] @ z - row["b"], jnp.abs(row["b"])),
        "ridge": lambda z, c: ([c * z], None),
    }
    data = {"fit": {"A": A, "b": b}, "ridge": None}
    result = least_squares(
        fun, np.zeros(2, complex), data=data, args=(0.5,), has_aux=True
    )
    z = np.linalg.solve(A.conj().T @ A + np.eye(2) / 4, A.conj().T @ b)
    assert result.converged
    assert_allclose(result.params, z, rtol=1e-10)
    assert_allclose(result.terms["ridge"], np.sum(np.abs(z) ** 2) / 8)
    assert_allclose(sum(result.history.terms.values()), result.history.loss)
    assert_allclose(result.aux["fit"], np.abs(b))
    labels = [line.get_label() for line in plot_history(result).lines]
    assert labels == ["loss", "fit", "ridge"]


@pytest.mark.slow
def test_a_stationary_start_that_is_no_minimum_is_left():
    """J has full rank at the far side of a circle, so only the probes can tell."""
    result = least_squares(lambda t: {"x": jnp.cos(t) + 2, "y": jnp.sin(t)}, 0.0)
    assert result.converged
    assert_allclose(np.cos(result.params), -1)
    assert_allclose(result.terms["x"], 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp", "while_loop"])
def test_residuals_with_derivatives_of_their_own(kind):
    def hidden(x):
        return jnp.exp(jax.lax.stop_gradient(x))

    if kind == "custom_jvp":
        exp = jax.custom_jvp(hidden)
        exp.defjvps(lambda t, value, _: t * value)
    elif kind == "custom_vjp":
        exp = jax.custom_vjp(hidden)
        exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda value, t: (t * value,))
    else:

        def exp(x):
            start = 0, jnp.exp(x / 4)
            return jax.lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] ** 2), start
            )[1]

    result = least_squares(lambda p: p[0] * exp(-p[1] * T) + p[2] - Y, START)
    assert result.converged
    assert result.n_evals < 40
    assert_allclose(result.params, BEST, rtol=1e-7)


@pytest.mark.slow
def test_a_distant_origin_costs_no_digits():
    def fun(x, origin):
        return misfit(x - origin, (T, Y))

    for origin in 1e9 * np.random.default_rng(0).normal(size=(20, 3)):
        result = least_squares(fun, START + origin, args=(origin,))
        assert result.converged
        assert_allclose(result.params - origin, BEST, atol=1e-6)


def test_a_network_is_fitted_in_few_evaluations():
    fit = problems.build("poisson_pinn")
    result = least_squares(
        fit.terms.fun, fit.init(0), data=fit.terms.data, max_evals=500
    )
    assert fit.error(result.params) < 1e-4


@pytest.mark.slow
def test_a_large_square_system_is_solved_exactly():
    def bratu(u):
        return jnp.diff(jnp.pad(u, 1), 2) + jnp.exp(u) / 201**2

    result = least_squares(bratu, np.zeros(200))
    assert result.converged
    assert np.abs(bratu(result.params)).max() < 1e-14


@pytest.mark.slow
def test_ssnaq_goes_on_where_the_gram_matrix_does_not_fit(monkeypatch):
    monkeypatch.setattr(_backend, "capacity", lambda devices=1: 1000)
    result = least_squares(lambda p: misfit(p, (T, Y)), START)
    assert method(result) == "ssnaq"
    assert_allclose(result.params, BEST, rtol=1e-7)


def test_any_other_optimizer_gets_the_loss():
    result = least_squares(misfit, START, optax.sgd(0.01), data=(T, Y), max_evals=2)
    jacobian = np.c_[np.exp(-T), -T * np.exp(-T), T**0]
    assert_allclose(result.params, START - 0.01 * (curve(T, *START) - Y) @ jacobian)


@pytest.mark.slow
@pytest.mark.several_devices
@pytest.mark.parametrize("axis_type", first_of([AxisType.Auto, AxisType.Explicit], 2))
def test_sharded_data(axis_type):
    mesh = Mesh(jax.devices("cpu"), ("d",), axis_types=(axis_type,))
    data = jax.device_put((T, Y), NamedSharding(mesh, jax.P("d")))
    result = least_squares(misfit, START, data=data)
    assert_allclose(result.params, BEST, rtol=1e-7)
    assert_allclose(
        uncertainty(misfit, result.params, data=data).covariance, COVARIANCE, rtol=1e-5
    )


@pytest.mark.parametrize(
    "fun, data, error, words",
    [
        (lambda p: [], None, ValueError, "no residuals"),
        (lambda p: p[:0], None, ValueError, "no residuals"),
        (lambda p: {"n": jnp.arange(3)}, None, TypeError, "'n'.* int64"),
        (misfit, (T[:0], Y[:0]), ValueError, "no samples"),
        (misfit, (T, Y[1:]), ValueError, r"data\[1\] has shape \(39,\)"),
        (misfit, (T, 1.0), ValueError, "leading size"),
        (
            {"a": misfit},
            {"b": (T, Y)},
            ValueError,
            r"keys \['a'\], but data has \['b'\]",
        ),
        ({"a": misfit}, (T, Y), ValueError, "a tuple"),
        ({"a": 1}, None, TypeError, r"fun\['a'\] must be callable"),
    ],
)
def test_bad_input_is_named(fun, data, error, words):
    with pytest.raises(error, match=words):
        least_squares(fun, START, data=data)


def test_uncertainty_names_what_the_data_leave_open():
    def fun(p):
        return (p["a"] + p["b"][0]) * T + p["c"] - Y

    slope, intercept = np.polyfit(T, Y, 1)
    params = {"a": slope - 1, "b": np.ones(2), "c": intercept}
    errors = uncertainty(fun, params)
    assert errors.undetermined == ["params['a']", "params['b'][0]", "params['b'][1]"]
    assert "leave 3 open" in repr(errors)
    assert_allclose(
        errors.standard_errors["c"], np.polyfit(T, Y, 1, cov=True)[1][1, 1] ** 0.5
    )


@pytest.mark.slow
def test_lanes_that_settle_in_batches_are_each_their_own(monkeypatch):
    monkeypatch.setattr(_lanes, "_BATCH", 2)
    targets = np.array([1.1, 900, 3, np.nan, 40, 2, 0.01])

    def fit(y):
        result = least_squares(lambda x: jnp.exp(x) - y * np.array([0.9, 1.1]), 0.0)
        return result.params, result.n_evals, result.converged

    params, evals, converged = jax.vmap(fit)(targets)
    assert_array_equal(converged, np.isfinite(targets))
    assert_allclose(params[converged], np.log(targets[converged]), atol=1e-11)
    assert_array_equal(evals, jax.lax.map(fit, targets)[1])


def test_a_square_system_passes_a_minimum_that_is_no_root():
    def freudenstein_roth(x):
        first = x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1]
        return first, x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]

    result = least_squares(freudenstein_roth, np.array([0.5, -2]))
    assert result.converged
    assert_allclose(result.params, [5, 4], rtol=1e-12)
