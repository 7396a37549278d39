from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from nag_jax import Status, minimize, mnaq, nag, plot_history, ssnaq, sweep
from nag_jax._solve import lanes
from tests.problems import first_of, rosenbrock

MOMENTA = [0.0, 0.5, 0.9]
STARTS = np.array([[-1.2, 1.0], [np.nan, 0.0], [0.9, 0.8]])


# With no threads the lanes run together under vmap, as on a GPU.
@pytest.mark.parametrize(
    ("factory", "threads"),
    first_of(
        [(mnaq, 0), (ssnaq, 0), (partial(nag, 1e-3), 0), (mnaq, 1), (ssnaq, 4)], 2
    ),
)
def test_a_sweep_equals_a_loop_despite_a_failing_lane(factory, threads, monkeypatch):
    monkeypatch.setattr(lanes, "_runs_together", lambda _: threads == 0)
    monkeypatch.setattr(lanes, "_count_threads", lambda *_: threads)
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


def test_a_list_is_plotted_and_many_lanes_are_summarised():
    result = sweep(rosenbrock, STARTS[0], MOMENTA)
    axes = plot_history([result[0], result[1]], Figure().subplots())
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == ["run 0 mu=0", "run 1 mu=0.5"]

    many = jax.tree.map(lambda x: np.repeat(np.asarray(x), 100, axis=0), result)
    many.value[:] = many.state.best.score[:] = np.arange(300.0, 0, -1)
    title, _, first, *others, note = str(many).splitlines()
    assert (title, len(others)) == ("The best 10 of 300 lanes:", 9)
    assert first.split()[:2] == ["mu=0.9", "1.000e+00"]
    assert note.startswith("CONVERGED (300 of 300): ")


@pytest.mark.slow
def test_under_jit():
    solve = jax.jit(lambda momenta: sweep(rosenbrock, STARTS[0], momenta).params)
    np.testing.assert_allclose(solve(jnp.array(MOMENTA)), 1, atol=1e-12)


@pytest.mark.slow
def test_a_loss_may_close_over_a_vmapped_value():
    def solve(centre):
        return sweep(lambda x: (x - centre) ** 2, 0.0, MOMENTA).params

    centres = jnp.array([1.0, 2.0])
    np.testing.assert_allclose(jax.vmap(solve)(centres), np.outer(centres, np.ones(3)))


@pytest.mark.slow
@pytest.mark.parametrize("x64", first_of([False, True]))
def test_threads_follow_the_callers_settings(x64, monkeypatch):
    monkeypatch.setattr(lanes, "_count_threads", lambda *_: 2)
    with jax.enable_x64(x64):
        result = sweep(lambda x, c: (x - c) ** 2, 0.0, MOMENTA, args=(np.array(3.0),))
    assert result.params.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(result.params, 3, rtol=1e-6)
