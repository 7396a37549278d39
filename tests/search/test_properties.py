"""What holds on random problems, scales and dtypes, with NaNs injected."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nag_jax import Status, diagnostics, eval_params
from tests.problems import METHODS, QUASI_NEWTON, first_of

SIZE, STEPS = 6, 600


def loss(x, matrix, target, scale, offset, bend):
    z = matrix @ x - target
    return scale * (jnp.sum(z**2 + bend * jnp.sin(z) ** 2 + bend * z**4) + offset)


@partial(jax.jit, static_argnums=0)
def run(name, start, problem, poison):
    tx = QUASI_NEWTON[name]()

    def body(carry, poison):
        params, state = carry
        value, grad = jax.value_and_grad(loss)(params, *problem)
        updates, state = tx.update(
            grad + poison[0], state, params, value=value + poison[1]
        )
        finite = [jnp.isfinite(x).all() for x in jax.tree.leaves(state.search)]
        report = diagnostics(state).status, eval_params(state, params)
        return (params + updates, state), (jnp.stack(finite).all(), *report)

    return jax.lax.scan(body, (start, tx.init(start)), poison)[1]


@pytest.mark.parametrize("name", first_of(METHODS, 2))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**16),
    exponent=st.integers(-8, 8),
    offset=st.sampled_from([0, 1, -100]),
    bend=st.sampled_from([0, 0.1, 3]),
    nan_rate=st.sampled_from([0, 0.02, 0.2]),
)
def test_invariants(name, dtype, seed, exponent, offset, bend, nan_rate):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(2 * SIZE, SIZE)), rng.normal(size=2 * SIZE)
    problem = [dtype(x) for x in (matrix, target, 10.0**exponent, offset, bend)]
    start = dtype(rng.normal(size=SIZE) * 10 ** rng.uniform(-2, 1))
    poison = dtype(np.where(rng.random((STEPS, 2)) < nan_rate / 2, np.nan, 0))
    finite, status, iterates = map(np.asarray, run(name, start, problem, poison))
    assert finite.all()

    exact = [np.float64(x) for x in problem]
    losses, grads = evaluate_all(np.float64(iterates), exact)
    scale, eps = 10.0**exponent, np.finfo(dtype).eps
    size = np.abs(losses[:-1]) + scale * abs(offset)
    assert np.all(np.diff(losses) <= 64 * eps * size)
    converged = status == Status.CONVERGED
    assert np.all(np.abs(grads[converged]) <= 100 * scale * eps**0.5)
    if name.startswith("ssnaq") and nan_rate == 0:
        assert converged[-1]


evaluate_all = jax.jit(
    lambda points, problem: jax.vmap(lambda x: jax.value_and_grad(loss)(x, *problem))(
        points
    )
)
