"""Small problems with known answers, and a plain training loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nag_jax

QUASI_NEWTON = {
    f"{factory.__name__}-{storage}": partial(factory, memory_size=memory_size)
    for factory in (nag_jax.ssnaq, nag_jax.mnaq, nag_jax.naq)
    for storage, memory_size in (("dense", "dense"), ("limited", 5))
}


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def quadratic(n, seed=0, condition=100):
    """A rotated quadratic whose minimum is 0, in its argument's dtype; and its argmin."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
    root = np.geomspace(1, condition**0.5, n)[:, None] * rotation
    minimiser = rng.normal(size=n)

    def loss(x):
        error = x - minimiser.astype(x.dtype)
        return jnp.sum(jnp.sum(root.astype(x.dtype) * error, axis=1) ** 2) / 2

    return loss, minimiser


def step(tx, loss, params, state, **keywords):
    value, grads = jax.value_and_grad(loss)(params)
    updates, state = tx.update(grads, state, params, value=value, **keywords)
    return optax.apply_updates(params, updates), state


def run_steps(tx, loss, params, steps, state=None):
    """Single steps in one compiled scan; returns the raw params and the state."""
    carry = (params, tx.init(params) if state is None else state)

    def body(carry, _):
        return step(tx, loss, *carry), None

    return jax.jit(lambda carry: jax.lax.scan(body, carry, length=steps)[0])(carry)
