import contextlib
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from nag_jax import Status, diagnostics, minimize, mnaq, nag, ssnaq
from tests.problems import first_of, quadratic, rosenbrock

START = np.linspace(-1.2, 1, 10)
OPTIMIZERS = {
    "ssnaq": ssnaq(),
    "mnaq": mnaq(),
    "published": mnaq(restart=False),
    "nag": nag(1e-4),
    "nag-iterate": nag(1e-4, params_at="iterate"),
    "adam": optax.adam(0.3),
    "lbfgs": optax.lbfgs(),
}
SEEN = []


def counted(x, shift):
    value = rosenbrock(x - shift)
    jax.debug.callback(lambda value: SEEN.append(float(value)), value)
    return value, {"x": x, "twice": 2 * value}


def run(name, shift=0.0, **options):
    SEEN.clear()
    optimizer = OPTIMIZERS[name]
    result = minimize(counted, START, optimizer, args=(shift,), has_aux=True, **options)
    jax.effects_barrier()
    return result


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_point_its_aux_and_the_counts_are_true(name):
    result = run(name, max_evals=60)
    assert result.status == Status.MAX_EVALS
    assert not result.converged
    assert "state=result.state" in result.message
    assert result.n_evals == len(SEEN) == result.history.evals[-1]
    assert result.n_evals == 60 or name == "lbfgs"
    np.testing.assert_array_equal(result.aux["x"], result.params)
    value, grad = jax.value_and_grad(rosenbrock)(result.params)
    assert result.value == pytest.approx(value) == result.history.loss.min()
    assert result.grad_norm == pytest.approx(np.linalg.norm(grad))
    np.testing.assert_allclose(result.history.aux["twice"], 2 * result.history.loss)
    assert result.history.aux["x"] is None


@pytest.mark.parametrize("name", ["ssnaq", "mnaq", "adam"])
def test_resuming_follows_the_same_path(name):
    whole, first = run(name, max_evals=60), run(name, max_evals=30)
    second = run(name, max_evals=30, state=first.state)
    assert second.n_evals == 30
    assert first.n_iters + second.n_iters == whole.n_iters
    chex.assert_trees_all_equal(second.state, whole.state)
    assert np.isfinite(first.state.params).all()  # It was not donated.


@pytest.mark.parametrize("name", ["ssnaq", "adam"])
def test_new_args_forget_the_old_losses(name):
    first = run(name, max_evals=2000)
    second = run(name, 0.01, max_evals=3, state=first.state)
    assert second.value == pytest.approx(rosenbrock(second.params - 0.01))
    assert second.value > first.value


def test_new_args_keep_the_curvature():
    first = run("ssnaq")
    second = run("ssnaq", 0.01, state=first.state)
    assert second.converged
    np.testing.assert_allclose(second.params, first.params + 0.01, atol=1e-12)
    assert second.n_evals < first.n_evals / 2
    assert diagnostics(second.state.opt_state).n_restarts == 0


@pytest.mark.parametrize("other", ["mnaq", "adam"])
def test_another_optimizers_state_is_refused(other):
    with pytest.raises(ValueError, match="another optimizer"):
        run("ssnaq", state=run(other, max_evals=60).state)


def test_gtol_and_target():
    loose, low = run("ssnaq", gtol=1e-3), run("ssnaq", target=10.0)
    assert loose.status == Status.CONVERGED
    assert 1e-10 < loose.grad_norm <= 1e-3
    assert low.status == Status.TARGET_REACHED
    assert low.history.loss[-2] > 10 >= low.value


@pytest.mark.parametrize("optimizer", first_of([optax.lbfgs(), nag(0.05, 0.5)]))
def test_other_optimizers_stop_at_a_minimum(optimizer):
    loss, minimiser = quadratic(3, condition=10)
    result = minimize(lambda x: loss(x) + 1, jnp.zeros(3), optimizer)
    assert result.converged
    np.testing.assert_allclose(result.params, minimiser, atol=1e-6)


def test_other_optimizers_fail_honestly():
    assert minimize(rosenbrock, START, nag(1e-30)).status == Status.STALLED
    diverged = minimize(rosenbrock, START, nag(0.1))
    assert diverged.status == Status.NON_FINITE
    np.testing.assert_array_equal(diverged.params, START)


def test_the_monitor_chooses_the_point_and_patience_stops():
    def monitor(x):
        return jnp.abs(jnp.log(rosenbrock(x) / 100))

    result = minimize(rosenbrock, START, monitor=monitor, patience=5)
    assert result.status == Status.OUT_OF_PATIENCE
    assert monitor(result.params) == pytest.approx(result.history.monitor.min())
    assert result.value == pytest.approx(rosenbrock(result.params))
    assert len(set(result.history.loss[result.history.loss < result.value])) == 5


@pytest.mark.parametrize("evals", [1, 512, 513, 5000])
def test_history_is_evenly_thinned(evals):
    history = minimize(jnp.sum, jnp.zeros(1), nag(1.0, 0.0), max_evals=evals).history
    assert min(evals, 256) <= len(history.evals) <= 512
    assert history.evals[-1] == evals
    assert len(set(np.diff(history.evals[:-1], prepend=0))) <= 1
    np.testing.assert_array_equal(history.loss, 1 - history.evals)


def test_a_callback_may_keep_its_results_and_stop_the_run():
    kept = []
    result = run("ssnaq", callback=lambda so_far: kept.append(so_far) or len(kept) == 1)
    assert (result.status, kept[0].status) == (Status.STOPPED, Status.RUNNING)
    whole = run("ssnaq", callback=kept.append)
    resumed = run("ssnaq", state=kept[1].state)
    np.testing.assert_array_equal(resumed.params, whole.params)


@pytest.fixture
def ctrl_c(request):
    # A background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    return lambda *_: signal.raise_signal(signal.SIGINT)


def test_ctrl_c_returns_the_result_so_far(ctrl_c):
    result = run("ssnaq", callback=ctrl_c)
    assert result.status == Status.INTERRUPTED
    assert result.value < rosenbrock(START)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_is_raised_if_the_run_has_ended(ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        run("ssnaq", max_evals=2, callback=ctrl_c)


def test_ctrl_c_counts_though_its_exception_was_dropped(ctrl_c):
    def loss(x, shift):
        with contextlib.suppress(KeyboardInterrupt):  # As in a finaliser.
            ctrl_c()
        return counted(x, shift)

    result = minimize(loss, START, args=(0.0,), has_aux=True)
    assert result.status == Status.INTERRUPTED


def test_only_a_true_boolean_stops_a_run():
    def stops(answer):
        return run("ssnaq", max_evals=20, callback=lambda _: answer).n_evals < 20

    assert all(map(stops, [True, np.True_, jnp.array(True)]))
    assert not any(map(stops, [1, "x", [0], jnp.ones(3), np.False_, jnp.array(False)]))
    with pytest.raises(ValueError, match=r"shape \(2,\).*any"):
        stops(np.ones(2, bool))


def test_a_large_state_is_copied_only_for_a_callback_that_keeps_it():
    def solve(callback):
        start = np.ones(2**17)
        return minimize(jnp.sum, start, nag(1.0), max_evals=20, callback=callback)

    def note(result):
        places.append(result.state.opt_state.velocity.unsafe_buffer_pointer())

    places, kept, views = [], [], []
    solve(note)
    assert len(places) > len(set(places)) == 1
    solve(lambda result: kept.append(result.state.opt_state))
    np.testing.assert_allclose(kept[0].velocity, 10 * (1 - 0.9 ** kept[0].count))
    # NumPy's view of an array is no reference that Python can count.
    solve(lambda result: views.append(np.asarray(result.state.opt_state.velocity)))
    np.testing.assert_array_equal(views[0], kept[0].velocity)


@pytest.mark.parametrize("progress", [None, True])
def test_with_no_stderr(progress, monkeypatch):
    monkeypatch.setattr("sys.stderr", None)
    assert run("ssnaq", progress=progress).converged


def test_the_bar_shows_only_when_wanted(capsys):
    run("ssnaq")
    assert capsys.readouterr() == ("", "")
    run("ssnaq", progress=True)
    assert "loss" in capsys.readouterr().err
    jax.jit(lambda x: minimize(rosenbrock, x, nag(1e-4), progress=True).value)(START)
    jax.effects_barrier()
    assert "10000/10000" in capsys.readouterr().err


@pytest.mark.parametrize("transform", first_of([jax.jit, lambda f: f]))
def test_under_vmap_with_a_closure(transform):
    def solve(shift):
        return minimize(lambda x: rosenbrock(x - shift), jnp.zeros(2))

    result = transform(jax.vmap(solve))(jnp.array([0.0, 0.5]))
    assert result.converged.all()
    np.testing.assert_allclose(result.params, [[1, 1], [1.5, 1.5]], atol=1e-12)
