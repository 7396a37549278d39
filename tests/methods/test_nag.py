import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from nag_jax import eval_params, lookahead_params, nag, nag_step, reference
from tests.problems import quadratic, run_steps

# w, v, gradient, new w, new v, at a rate of 0.1 and a momentum of 0.9.
WORKED = [
    ([1, -1], [0, 0], [0.5, -0.25], [0.95, -0.975], [0.05, -0.025]),
    ([1, 2], [0.5, -0.3], [0.1, 0.2], [0.54, 2.25], [0.46, -0.25]),
    ([2], [0], [0], [2], [0]),
]
LOSS, _ = quadratic(4, condition=10)


def through_transformation(params_at, w, v, grad, lr, momentum):
    tx = nag(lr, momentum, params_at=params_at)
    params = w if params_at == "iterate" else w - momentum * v
    updates, state = tx.update(grad, tx.init(params)._replace(velocity=v), params)
    return eval_params(state, optax.apply_updates(params, updates)), state.velocity


def every_route(*arguments):
    yield nag_step(*arguments)
    yield through_transformation("iterate", *arguments)
    yield through_transformation("lookahead", *arguments)


@pytest.mark.parametrize("row", WORKED)
def test_worked_examples(row):
    np.testing.assert_allclose(reference.nag_step(*row[:3], 0.1, 0.9), row[3:])
    for result in every_route(*jnp.array(row[:3], float), 0.1, 0.9):
        np.testing.assert_allclose(result, row[3:], atol=1e-15)


@settings(max_examples=12)
@given(
    shape=array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    seed=st.integers(0, 100),
    lr=st.floats(1e-4, 2),
    momentum=st.floats(0, 0.999),
)
def test_agrees_with_the_reference_on_any_shape(shape, seed, lr, momentum):
    arrays = np.random.default_rng(seed).normal(size=(3, *shape))
    expected = reference.nag_step(*arrays, lr, momentum)
    for result in every_route(*map(jnp.asarray, arrays), lr, momentum):
        chex.assert_trees_all_equal_shapes(result, expected)
        chex.assert_trees_all_close(result, expected, atol=1e-13)


def test_equals_optax_at_a_constant_rate():
    ours, _ = run_steps(nag(0.02, 0.8), LOSS, jnp.ones(4), 30)
    theirs, _ = run_steps(optax.sgd(0.02, 0.8, nesterov=True), LOSS, jnp.ones(4), 30)
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_a_chain_equals_optax_under_a_schedule():
    rate = optax.cosine_decay_schedule(0.02, 20)
    chain = optax.chain(nag(1.0, 0.8), optax.scale_by_schedule(rate))
    ours, _ = run_steps(chain, LOSS, jnp.ones(4), 30)
    theirs, _ = run_steps(optax.sgd(rate, 0.8, nesterov=True), LOSS, jnp.ones(4), 30)
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("params_at", ["lookahead", "iterate"])
def test_schedules_follow_the_reference(params_at):
    def rate(count):
        return 0.03 / (1 + count * np.float64(0.1))

    def momentum(count):
        return count / (count + np.float64(3))

    tx, params = nag(rate, momentum, params_at=params_at), jnp.ones(4)
    state, w, v = tx.init(params), np.ones(4), np.zeros(4)
    gradient = jax.jit(jax.grad(LOSS))
    for count in range(10):
        updates, state = tx.update(gradient(lookahead_params(state, params)), state)
        params = optax.apply_updates(params, updates)
        ahead = gradient(w - momentum(count) * v)
        w, v = reference.nag_step(w, v, ahead, rate(count), momentum(count))
        np.testing.assert_allclose(eval_params(state, params), w, rtol=1e-12)


def test_importing_changes_no_jax_setting():
    code = (
        "import jax; before = dict(jax.config.values); import nag_jax; "
        "assert all(jax.config.values[name] == x for name, x in before.items())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
