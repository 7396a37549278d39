"""The optimizers inside Optax's chains and wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nag_jax
from nag_jax import Status
from tests.problems import METHODS, QUASI_NEWTON, eager_steps, first_of, quadratic, step

loss, minimiser = quadratic(8, condition=20)
START = np.zeros(8)
OPTIMIZERS = QUASI_NEWTON | {"nag": lambda momentum=0.7: nag_jax.nag(0.03, momentum)}


def split_loss(params):
    return loss(jnp.concatenate([params["ours"], params["other"]]))


def solve(tx, loss, params, steps=600):
    *_, (params, state) = eager_steps(tx, loss, params, steps)
    return nag_jax.eval_params(state, params), nag_jax.diagnostics(state)


@pytest.mark.parametrize("name", first_of(["nag", *METHODS], 4))
def test_converges_after_clipping(name):
    tx = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[name]())
    assert_allclose(solve(tx, loss, START, 1500)[0], minimiser, atol=1e-6)


@pytest.mark.parametrize("name", first_of(METHODS, 3))
def test_weight_decay_gives_the_ridge_solution(name):
    hessian = jax.hessian(loss)(START)
    ridge = np.linalg.solve(hessian + 2 * np.eye(8), hessian @ minimiser)
    tx = optax.chain(optax.add_decayed_weights(2.0), QUASI_NEWTON[name]())
    # From the plain minimiser, every step towards the answer raises the loss.
    for start in (START, minimiser):
        answer, report = solve(tx, loss, start)
        assert_allclose(answer, ridge, atol=1e-6)
    assert "weight decay" in report.message


@pytest.mark.parametrize("name", first_of(["ssnaq-dense", "mnaq-limited", "naq-dense"]))
def test_converges_when_a_later_link_halves_the_steps(name):
    tx = optax.chain(QUASI_NEWTON[name](), optax.scale(0.5))
    answer, report = solve(tx, loss, START)
    assert_allclose(answer, minimiser, atol=1e-5)
    assert_allclose(report.loss, loss(answer), rtol=1e-6, atol=1e-20)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", first_of(["ssnaq-dense", "ssnaq-limited", "mnaq-dense"])
)
def test_box_projection_lowers_the_loss_and_stays_honest(name):
    tx = QUASI_NEWTON[name]()

    def body(carry, _):
        params, state = step(tx, loss, *carry)
        params = optax.projections.projection_box(params, -0.3, 0.3)
        return (params, state), nag_jax.diagnostics(state).loss

    (params, state), losses = jax.lax.scan(body, (START, tx.init(START)), length=300)
    answer = nag_jax.eval_params(state, params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state) if x.ndim)
    assert np.abs(answer).max() <= 0.3
    assert np.diff(losses).max() < 1e-12
    assert losses[-1] < 0.7 * loss(START)
    assert_allclose(losses[-1], loss(answer))
    assert nag_jax.diagnostics(state).status != Status.CONVERGED


@pytest.mark.parametrize("wrapper", ["masked", "partition"])
@pytest.mark.parametrize("name", ["ssnaq-dense", "nag"])
def test_frozen_leaves_stay(name, wrapper):
    ours, freeze = OPTIMIZERS[name](), optax.set_to_zero()
    if wrapper == "masked":
        tx = optax.chain(
            optax.masked(ours, {"ours": True, "other": False}),
            optax.masked(freeze, {"ours": False, "other": True}),
        )
    else:
        tx = optax.partition({0: ours, 1: freeze}, {"ours": 0, "other": 1})
    start = {"ours": jnp.zeros(5), "other": jnp.ones(3)}
    answer, _ = solve(tx, split_loss, start)
    assert_array_equal(answer["other"], start["other"])
    assert_allclose(jax.grad(split_loss)(answer)["ours"], 0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", first_of(METHODS))
def test_converges_while_adam_trains_the_other_part(name):
    parts = {
        0: QUASI_NEWTON[name](),
        1: optax.adam(optax.cosine_decay_schedule(0.05, 4000)),
    }
    tx = optax.partition(parts, {"ours": 0, "other": 1})
    start = {"ours": jnp.zeros(5), "other": jnp.zeros(3)}
    answer, _ = solve(tx, split_loss, start, 4000)
    assert_allclose(np.r_[answer["ours"], answer["other"]], minimiser, atol=1e-3)


@pytest.mark.parametrize("name", ["naq-limited", "nag"])
def test_injected_momentum_changes_without_retracing(name):
    if name == "nag":
        tx = optax.inject_hyperparams(nag_jax.nag)(0.03, momentum=0.7)
    else:
        factory = QUASI_NEWTON[name]
        tx = optax.inject_hyperparams(factory.func)(momentum=0.7, **factory.keywords)
    traces = []

    @jax.jit
    def one_step(params, state):
        traces.append(1)
        return step(tx, loss, params, state)

    def path(later_momentum):
        params, state, points = jnp.zeros(8), tx.init(jnp.zeros(8)), []
        for i in range(600):
            if i == 5:
                state.hyperparams["momentum"] = jnp.float64(later_momentum)
            params, state = one_step(params, state)
            points.append(params)
        assert_allclose(nag_jax.eval_params(state, params), minimiser, atol=1e-6)
        return np.array(points[:40])

    assert np.abs(path(0.7) - path(0.01)).max() > 1e-4
    assert len(traces) == 1


def test_jitted_init_needs_a_static_memory_size():
    tx = optax.inject_hyperparams(nag_jax.ssnaq)(memory_size=5)
    with pytest.raises(TypeError, match="static_args"):
        jax.jit(tx.init)(START)
    tx = optax.inject_hyperparams(nag_jax.ssnaq, "memory_size")(memory_size=5)
    assert nag_jax.diagnostics(jax.jit(tx.init)(START)).memory_size == 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnaq-dense", "nag"])
def test_multi_steps_over_shards_equals_the_full_batch(name):
    shards = np.random.default_rng(0).normal(size=(4, 6, 8))

    def shard_loss(x, shard):
        return jnp.mean(jnp.log(jnp.cosh(shard @ (x - minimiser))))

    def full_loss(x):
        return shard_loss(x, shards.reshape(-1, 8))

    inner = optax.chain(optax.zero_nans(), OPTIMIZERS[name]())
    tx = optax.MultiSteps(inner, 4, accumulator_dtype=jnp.float64)

    def body(carry, shard):
        params, state = carry
        grads = jax.grad(shard_loss)(params, shard)
        updates, state = tx.update(grads, state, params, value=full_loss(params))
        return (optax.apply_updates(params, updates), state), None

    carry = (START, tx.init(START))
    (params, state), _ = jax.lax.scan(body, carry, np.tile(shards, (15, 1, 1)))
    expected, _ = solve(inner, full_loss, START, 15)
    assert_allclose(nag_jax.eval_params(state, params), expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["naq-dense", "nag"])
def test_apply_if_finite_skips_a_bad_gradient(name):
    tx = optax.apply_if_finite(OPTIMIZERS[name](), max_consecutive_errors=3)

    def body(carry, factor):
        return step(tx, lambda x: factor * loss(x), *carry), None

    run = jax.jit(lambda xs: jax.lax.scan(body, (START, tx.init(START)), xs)[0])
    early, late = (run(jnp.ones(600).at[i].set(jnp.nan)) for i in (3, 599))
    assert early[1].total_notfinite == 1
    assert_array_equal(early[0], late[0])
    assert_allclose(nag_jax.eval_params(*early[::-1]), minimiser, atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_tree_map_params_finds_the_leaves_shaped_like_params(name):
    tx, params = OPTIMIZERS[name](), {"a": jnp.ones((2, 3)), "b": jnp.ones(2)}
    labels = {"a": "A", "b": "B"}
    mapped = optax.tree_map_params(tx, lambda _, label: label, tx.init(params), labels)
    assert [x for x in jax.tree.leaves(mapped) if isinstance(x, str)] == ["A", "B"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ssnaq-limited"])
def test_parameter_names_and_keywords_do_not_collide(name):
    def scale_by_keyword(updates, state, params=None, *, gain, **_):
        return optax.tree.scale(gain, updates), state

    other = optax.GradientTransformationExtraArgs(lambda _: (), scale_by_keyword)
    tx = optax.chain(other, QUASI_NEWTON[name]())
    params = {"value": jnp.zeros(4), "grad": jnp.zeros(3), "count": jnp.zeros(1)}

    def named_loss(params):
        return loss(jnp.concatenate(jax.tree.leaves(params)))

    def body(carry, _):
        return step(tx, named_loss, *carry, gain=1.0), None

    (params, state), _ = jax.lax.scan(body, (params, tx.init(params)), length=600)
    assert named_loss(nag_jax.eval_params(state, params)) < 1e-12
