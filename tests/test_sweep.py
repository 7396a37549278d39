from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from nag_jax import Status, minimize, mnaq, nag, plot_history, ssnaq, sweep
from nag_jax._solve import sweep as sweep_module
from tests.problems import rosenbrock

MOMENTA = [0.0, 0.5, 0.9]
STARTS = np.array([[-1.2, 1.0], [np.nan, 0.0], [0.9, 0.8]])


# Lanes run all together, together and then in turn, and all in turn.
@pytest.mark.parametrize(
    ("factory", "quorum"),
    [(mnaq, 0.0), (ssnaq, 0.0), (ssnaq, 0.5), (mnaq, 1.0), (partial(nag, 1e-3), 0.5)],
)
def test_a_sweep_equals_a_loop_despite_a_failing_lane(factory, quorum, monkeypatch):
    monkeypatch.setattr(sweep_module, "_quorum", lambda *_: quorum)
    options = {"max_evals": 30, "target": 1e-3}
    result = sweep(rosenbrock, STARTS, MOMENTA, factory, stacked=True, **options)
    assert result.shape == (3, 3)
    assert np.all(result.status[:, 1] == Status.NON_FINITE)
    for i, j in np.ndindex(result.shape):
        lane = result[i, j]
        alone = minimize(rosenbrock, STARTS[j], factory(momentum=MOMENTA[i]), **options)
        assert (lane.status, lane.n_evals) == (alone.status, alone.n_evals)
        assert (lane.n_iters, lane.momentum) == (alone.n_iters, MOMENTA[i])
        np.testing.assert_allclose(lane.params, alone.params, rtol=1e-6)
        np.testing.assert_allclose(lane.history.loss, alone.history.loss, rtol=1e-5)
    assert result.best().value == np.nanmin(result.value)


def test_resuming_and_the_monitors_choice_of_lane():
    def monitor(x):
        return jnp.abs(x[0] + 0.5)

    run = partial(sweep, rosenbrock, STARTS[0], MOMENTA, partial(nag, 1e-4))
    run = partial(run, monitor=monitor)
    whole = run(max_evals=6000)
    resumed = run(max_evals=3000, state=run(max_evals=3000).state)
    np.testing.assert_array_equal(resumed.state.params, whole.state.params)
    assert monitor(whole.best().params) == min(map(monitor, whole.params))


def test_table_plot_and_indexing():
    result = sweep(rosenbrock, STARTS[0], MOMENTA)
    header, *rows = str(result).splitlines()
    assert header.split()[:2] == ["run", "loss"]
    assert [row.split()[0] for row in rows[:3]] == ["mu=0", "mu=0.5", "mu=0.9"]
    assert [lane.converged for lane in result] == [True] * 3
    with pytest.raises(IndexError):
        result[3]

    axes = plot_history({"ours": result, "one": result[0]}, Figure().subplots())
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["ours mu=0", "ours mu=0.5", "ours mu=0.9", "one mu=0"]
    assert axes.get_yscale() == "log"
    np.testing.assert_array_equal(axes.lines[1].get_ydata(), result.history.loss[1])


def test_under_jit():
    solve = jax.jit(lambda momenta: sweep(rosenbrock, STARTS[0], momenta).params)
    np.testing.assert_allclose(solve(jnp.array(MOMENTA)), 1, atol=1e-12)
