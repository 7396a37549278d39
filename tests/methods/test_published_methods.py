"""mNAQ and NAQ against NumPy written from their equations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from nag_jax import Status, diagnostics, eval_params, minimize, mnaq, naq, reference
from tests.problems import (
    METHODS,
    QUASI_NEWTON,
    first_of,
    iterates,
    paper_network,
    quadratic,
    rosenbrock,
    run_steps,
)


def wavy(x):
    weights = np.linspace(1, 4, x.size)
    return jnp.sum(weights * x**2 / 2 + 0.1 * jnp.cos(2 * x + jnp.roll(x, 1)))


# The larger size delays its writes to H.
@pytest.mark.parametrize(("size", "momentum"), [(4, 0.0), (4, 0.85), (300, 0.5)])
def test_mnaq_follows_the_reference(size, momentum):
    fun, grad = jax.jit(wavy), jax.jit(jax.grad(wavy))
    start = np.random.default_rng(0).normal(size=size) * 2 / size**0.5
    state, expected, unit_steps, omegas = reference.mnaq_init(start), [], set(), set()
    while np.linalg.norm(grad(state.w)) > 1e-3 and len(expected) < (
        600 if size < 100 else 25
    ):
        old, state = state, reference.mnaq_step(fun, grad, state, momentum)
        y = old.w + momentum * old.v
        unit_steps.add(np.allclose(state.w, y - old.H @ grad(y), rtol=0, atol=1e-14))
        omegas.add(bool(np.linalg.norm(grad(old.w)) > 1e-2))
        expected.append(state.w)
    assert unit_steps == {True, False}
    assert omegas == {True, False} or size > 100
    ours = iterates(mnaq(momentum, restart=False), wavy, start, 3 * len(expected) + 1)
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-7)


@pytest.mark.parametrize("momentum", first_of([0.0, 0.6]))
@pytest.mark.parametrize("pairs", ["dense", 3])
def test_naq_follows_a_plain_implementation(momentum, pairs):
    fun, grad = jax.jit(wavy), jax.jit(jax.grad(wavy))
    start = w = np.random.default_rng(1).normal(size=6)
    v, history, expected = 0 * w, [], []
    for _ in range(9):
        inverse = np.eye(6)
        if pairs != "dense" and history:
            history = history[-pairs:]
            inverse *= (history[-1][0] @ history[-1][1]) / np.sum(history[-1][1] ** 2)
        for p, q in history:
            shear = np.eye(6) - np.outer(p, q) / (p @ q)
            inverse = shear @ inverse @ shear.T + np.outer(p, p) / (p @ q)
        y = w + momentum * v
        p = -inverse @ grad(y)
        while fun(y + p) > fun(y) + 1e-3 * grad(y) @ p:
            p = p / 2
        if p @ (q := grad(y + p) - grad(y)) > 0:
            history.append((p, q))
        w, v = y + p, y + p - w
        expected.append(w)
    ours = iterates(naq(momentum, restart=False, memory_size=pairs), wavy, start, 100)
    np.testing.assert_allclose(ours[:9], expected, atol=1e-9)


@pytest.mark.slow
def test_the_published_line_search_reports_its_failure():
    def steep(x):
        return 1e6 * jnp.sum(x**2)

    published = minimize(steep, jnp.ones(2), naq(restart=False))
    assert published.status == Status.LINE_SEARCH_FAILED
    assert published.n_evals == 1 + 14  # 2**-13 is the last step size above 1e-4.
    assert minimize(steep, jnp.ones(2), naq()).converged


@pytest.mark.parametrize("name", first_of(METHODS))
def test_single_steps_and_whole_iterations_visit_the_same_iterates(name):
    tx, start = QUASI_NEWTON[name](), jnp.array([-1.2, 1, 0.5])

    def whole(carry, _):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(rosenbrock)(params, state=state)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=rosenbrock
        )
        return (params + updates, state), params + updates

    _, visited = jax.lax.scan(whole, (start, tx.init(start)), length=15)
    np.testing.assert_allclose(visited, iterates(tx, rosenbrock, start, 200)[:15], 1e-4)


@pytest.mark.slow
def test_the_restart_keeps_the_loss_from_rising():
    loss, _ = quadratic(4)
    losses = partial(map, jax.jit(loss))
    published = list(losses(iterates(mnaq(0.95, restart=False), loss, np.ones(4), 200)))
    guarded = list(losses(iterates(mnaq(0.95), loss, np.ones(4), 200)))
    assert np.diff(published).max() > 1e-6
    assert np.diff(guarded).max() < 1e-20


@pytest.mark.slow
@pytest.mark.parametrize("restart", first_of([True, False]))
def test_mnaq_keeps_making_progress_in_float32(restart):
    with jax.enable_x64(False):
        loss, start = paper_network()
        tx, params, state, losses = mnaq(restart=restart), start, None, []
        for steps in (1000, 9000):
            params, state = run_steps(tx, loss, params, steps, state)
            losses.append(loss(eval_params(state, params)))
    assert losses[1] < min(losses[0] / 2, 1e-2)
    assert diagnostics(state).n_iters > 1000
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.search))
