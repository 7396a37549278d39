"""Bad input gets an error that names the argument, the value and the remedy."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

from nag_jax import (
    eval_params,
    minimize,
    mnaq,
    nag,
    nag_step,
    naq,
    reference,
    ssnaq,
    sweep,
)

X = jnp.ones(3)


def update(tx, grads=X, params=X, made_by=None, **keywords):
    return tx.update(grads, (made_by or tx).init(X), params, **keywords)


BAD_CALLS = [
    (lambda: nag(momentum=1.0), r"momentum must be in \[0, 1\), got 1; try"),
    (lambda: mnaq(-0.1), r"momentum .* got -0.1"),
    (lambda: naq(float("nan")), r"momentum .* got nan"),
    (lambda: ssnaq(jnp.zeros(2)), r"momentum must be a scalar.*sweep"),
    (lambda: sweep(jnp.sum, X, [0.5, 1.5]), r"momentum .* got 1.5"),
    (lambda: sweep(jnp.sum, X, 0.5), r"momentum must be a non-empty list"),
    (lambda: nag(0.0), r"learning_rate must be positive.*got 0; try"),
    (lambda: nag(lambda count: -1.0), r"learning_rate .* got -1"),
    (lambda: nag_step(X, X, X, lr=-1), r"lr must be positive.*got -1"),
    (lambda: nag(params_at="middle"), r"params_at must be .* got 'middle'"),
    (lambda: mnaq(restart="no"), r"restart must be True or False, got 'no'"),
    (lambda: ssnaq(memory_size=0), r"memory_size .* got 0; pass"),
    (lambda: ssnaq(memory_size="big"), r"memory_size .* got 'big'"),
    (lambda: nag_step(X, X, X[:1]), r"(?s)grad does not match w.*Chex"),
    (
        lambda: reference.nag_step([1, 2], [0, 0], [1]),
        r"shapes \(2,\), \(2,\) and \(1,\)",
    ),
    (lambda: update(nag(), grads=X[:1]), r"updates does not match"),
    (
        lambda: update(ssnaq(), grads={"x": X}, value=1.0),
        r"updates does not match params",
    ),
    (lambda: nag().init({"n": 1}), r"params\['n'\] has type int.*Convert"),
    (lambda: mnaq().init(jnp.arange(3)), r"params has type int64"),
    (lambda: minimize(jnp.sum, [1, 2]), r"params\[0\] has type int"),
    (lambda: update(ssnaq()), r"(?s)needs value=.*value=value"),
    (lambda: update(mnaq(), params=None, value=1.0), r"needs params"),
    (lambda: update(naq(), value=X), r"value must be a real scalar, got shape \(3,\)"),
    (lambda: update(naq(), made_by=mnaq(), value=1.0), r"another optimizer"),
    (
        lambda: minimize(jnp.sin, X),
        r"loss must be a real scalar, got shape \(3,\).*reduce",
    ),
    (lambda: minimize(lambda x: (x[0], x), X), r"needs has_aux=True"),
    (lambda: minimize(jnp.sum, X, has_aux=True), r"must return \(value, aux\)"),
    (lambda: minimize(jnp.sum, X, ssnaq), r"call the factory"),
    (lambda: sweep(jnp.sum, X, [0.5], ssnaq()), r"must be a factory"),
    (lambda: sweep(jnp.sum, [X, X[:2]], [0.5], stacked=True), r"one leading axis"),
    (lambda: minimize(jnp.sum, X, args=X), r"args must be a tuple"),
    (lambda: minimize(jnp.sum, X, max_evals=0), r"max_evals .* got 0"),
    (lambda: minimize(jnp.sum, X, gtol=-1.0), r"gtol .* got -1"),
    (
        lambda: jax.jit(lambda x: minimize(jnp.sum, x, callback=print))(X),
        r"callback needs",
    ),
    (lambda: eval_params(optax.adam(0.1).init(X), X), r"no nag_jax optimizer"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_shapes_are_checked_with_chex_turned_off(request):
    chex.disable_asserts()
    request.addfinalizer(chex.enable_asserts)
    with pytest.raises(ValueError, match=r"(?s)grad does not match w.*\(1,\)"):
        nag_step(X, X, X[:1])


def test_a_schedule_may_reach_zero():
    updates, _ = update(nag(optax.linear_schedule(0.0, 0.1, 10)))
    assert not updates.any()
