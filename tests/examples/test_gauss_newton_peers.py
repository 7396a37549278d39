import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.benchmarks import methods, pinns
from examples.benchmarks.case import sum_of_squares
from examples.benchmarks.fitting import Fit
from examples.benchmarks.terms import Terms


@pytest.mark.parametrize("build", [pinns.lotka_volterra, pinns.inverse_heat])
def test_the_jacobian_by_samples_is_that_of_the_residuals(build):
    fit = build()
    params = fit.init(0)
    direction = np.random.default_rng(0).normal(size=params.size)
    _, slopes = jax.jit(lambda x: jax.jvp(fit.residuals, (x,), (direction,)))(params)
    jacobian = jax.jit(fit.terms.jacobian)(params)
    np.testing.assert_allclose(jacobian @ direction, slopes, atol=1e-12)


@pytest.mark.parametrize(
    "name", ["nlls-gram", "randngd", "randngd-nystrom", "scipy-trf", "scipy-trf-lsmr"]
)
def test_each_peer_solves_a_linear_fit_in_a_few_steps(name, monkeypatch):
    monkeypatch.setenv("RANDNGD_ENABLE_X64", "0")
    rows = np.random.default_rng(0).normal(size=(30, 5)) / 10
    best, (lowest,), *_ = np.linalg.lstsq(rows[:, :-1], rows[:, -1])

    def misfit(params, sample):
        return sample[:-1] @ params - sample[-1]

    terms = Terms({"a": misfit, "b": misfit}, {"a": rows[:20], "b": rows[20:]})
    loss = sum_of_squares(terms.residuals)
    fit = Fit(lambda _: jnp.ones(4), loss, lambda x: jnp.linalg.norm(x - best), terms)
    run = methods.runner(name, fit, fit.init(0))(fit.init(0), evals=8)
    np.testing.assert_allclose(run.loss.min(), lowest, rtol=1e-9)
    assert run.errors(fit.error)[-1][1] < 1e-5
