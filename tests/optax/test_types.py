"""Dtypes, tracing, donation, vmap and differentiation."""

import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import nag_jax
from nag_jax import Status
from tests.problems import QUASI_NEWTON, first_of, quadratic, run_steps, step

loss, minimiser = quadratic(6, condition=20)
OPTIMIZERS = QUASI_NEWTON | {"nag": lambda momentum=0.7: nag_jax.nag(0.03, momentum)}


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", first_of(["ssnaq-limited", "mnaq-dense", "nag"]))
def test_jitted_steps_trace_once_and_may_donate(name):
    tx, traces = OPTIMIZERS[name](), []

    @partial(jax.jit, donate_argnums=(0, 1))
    def one_step(params, state):
        traces.append(1)
        return step(tx, loss, params, state)

    params = jnp.zeros(6)
    state = tx.init(params)
    with compilations() as seen:
        for _ in range(3):
            params, state = one_step(params, state)
    assert len(traces) == len(seen) == 1


@pytest.mark.parametrize("name", ["naq-limited", "nag"])
def test_minimize_with_new_args_or_momentum_compiles_nothing(name):
    def shifted(x, shift):
        return loss(x - shift)

    start = jnp.zeros(6)
    nag_jax.minimize(shifted, start, OPTIMIZERS[name](momentum=0.5), args=(1.0,))
    with compilations() as seen:
        tx = OPTIMIZERS[name](momentum=0.6)
        result = nag_jax.minimize(shifted, start, tx, args=(2.0,))
    assert seen == []
    assert_allclose(result.params, minimiser + 2, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["single", "whole"])
@pytest.mark.parametrize("name", ["ssnaq-dense", "nag"])
def test_eager_steps_compile_nothing_after_the_first(name, whole):
    tx, params = OPTIMIZERS[name](), jnp.zeros(6)
    keywords = {"value_fn": loss} if whole else {}
    params, state = step(tx, loss, params, tx.init(params), **keywords)
    with compilations() as seen:
        for _ in range(19):
            params, state = step(tx, loss, params, state, **keywords)
    assert seen == []


DTYPES = {
    "float32": (["float32", "float32"], "float32", 1e-4),
    "mixed": (["float32", "float64"], "float64", 1e-4),
    "bfloat16": (["bfloat16", "bfloat16"], "float32", 5e-2),
    "half-mixed": (["float16", "float32"], "float32", 1e-2),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    first_of(
        [
            ("mnaq-limited", "float32"),
            ("ssnaq-dense", "mixed"),
            ("naq-limited", "mixed"),
            ("ssnaq-dense", "bfloat16"),
            ("ssnaq-limited", "bfloat16"),
            ("mnaq-dense", "bfloat16"),
            ("naq-dense", "half-mixed"),
            *[("nag", kind) for kind in DTYPES],
        ],
        4,
    ),
)
def test_dtypes_are_kept_under_scan(name, kind):
    dtypes, working, tolerance = DTYPES[kind]
    start = [jnp.zeros(3, dtype) for dtype in dtypes]

    def joined(params):
        return jnp.concatenate([x.astype(working) for x in params])

    tx = OPTIMIZERS[name]()
    params, state = run_steps(tx, lambda x: loss(joined(x)), start, 600)
    answer = nag_jax.eval_params(state, params)
    assert [x.dtype for x in params] == [x.dtype for x in answer] == dtypes
    assert_allclose(joined(answer), minimiser, atol=tolerance)
    assert all(x.dtype == working for x in jax.tree.leaves(state) if x.ndim == 2)


rng = np.random.default_rng(0)
MATRIX = (rng.normal(size=(9, 4)) + 1j * rng.normal(size=(9, 4))) / 2
TARGET = rng.normal(size=9) + 1j * rng.normal(size=9)
SOLUTION = np.linalg.lstsq(MATRIX, TARGET)[0]


def complex_loss(z):
    residual = MATRIX @ z - TARGET
    return jnp.sum(residual.real**2 + residual.imag**2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnaq-limited", "nag"])
def test_complex_steps_follow_the_real_split(name):
    tx, start = OPTIMIZERS[name](), jnp.zeros(4, complex)
    conjugating = optax.chain(optax.stateless(lambda g, _: g.conj()), tx)
    z, _ = run_steps(conjugating, complex_loss, start, 12)
    x, _ = run_steps(tx, lambda x: complex_loss(x[:4] + 1j * x[4:]), jnp.zeros(8), 12)
    assert_allclose(z, x[:4] + 1j * x[4:], atol=1e-9)


@pytest.mark.parametrize("name", ["ssnaq-dense", "nag"])
def test_minimize_conjugates_by_itself(name):
    result = nag_jax.minimize(complex_loss, jnp.zeros(4, complex), OPTIMIZERS[name]())
    assert result.converged
    assert_allclose(result.params, SOLUTION, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["naq-dense"])
def test_complex_whole_iterations_reuse_the_cached_gradient(name):
    tx, start = QUASI_NEWTON[name](), jnp.zeros(4, complex)
    cached = optax.value_and_grad_from_state(complex_loss)

    def body(carry, _):
        z, state = carry
        value, grad = cached(z, state=state)
        grad = grad.conj()
        updates, state = tx.update(
            grad, state, z, value=value, grad=grad, value_fn=complex_loss
        )
        return (z + updates, state), None

    (z, _), _ = jax.lax.scan(body, (start, tx.init(start)), length=200)
    assert_allclose(z, SOLUTION, atol=1e-7)


# Above about a hundred parameters, dense storage writes in batches shared by the lanes.
@pytest.mark.slow
@pytest.mark.parametrize("name", first_of(["ssnaq-dense", "mnaq-limited", "nag"]))
def test_a_nan_lane_leaves_the_others_alone(name, capfd):
    loss, _ = quadratic(120, condition=20)
    momenta, starts = jnp.linspace(0, 0.9, 8), jnp.zeros((8, 120)).at[2].set(jnp.nan)

    def run(momentum, start):
        return run_steps(OPTIMIZERS[name](momentum=momentum), loss, start, 25)

    params, state = jax.jit(jax.vmap(run))(momenta, starts)
    answers, alone = nag_jax.eval_params(state, params), jax.jit(run)
    for lane in (0, 1, 3, 4, 5, 6, 7):
        params, lane_state = alone(momenta[lane], starts[lane])
        expected = nag_jax.eval_params(lane_state, params)
        assert_allclose(answers[lane], expected, atol=1e-7)
    failed = nag_jax.diagnostics(state).status == Status.NON_FINITE
    assert list(np.flatnonzero(failed)) == [2]
    assert capfd.readouterr().out == ""


def test_nag_is_differentiable_in_rate_and_momentum():
    @jax.jit
    def final_loss(numbers):
        params, state = run_steps(nag_jax.nag(*numbers), loss, jnp.zeros(6), 10)
        return loss(nag_jax.eval_params(state, params))

    at, shifts = np.array([0.02, 0.8]), 1e-6 * np.eye(2)
    differences = [(final_loss(at + h) - final_loss(at - h)) / 2e-6 for h in shifts]
    assert_allclose(jax.grad(final_loss)(at), differences, rtol=1e-6)


@pytest.mark.slow
def test_a_tree_of_a_thousand_leaves():
    targets = np.linspace(1, 2, 3000)

    def loss(leaves):
        return jnp.sum(targets * (jnp.concatenate(leaves) - targets) ** 2)

    start = list(np.zeros((1000, 3)))
    params, state = run_steps(nag_jax.ssnaq(memory_size=10), loss, start, 60)
    answer = np.concatenate(nag_jax.eval_params(state, params))
    assert_allclose(answer, targets, atol=1e-6)
