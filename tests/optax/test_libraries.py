"""The optimizers under Flax, Equinox, Optimistix and Orbax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal

import nag_jax
from tests.problems import METHODS, QUASI_NEWTON, first_of, quadratic, rosenbrock, step

OPTIMIZERS = QUASI_NEWTON | {"nag": lambda: nag_jax.nag(0.1, 0.7)}
INPUTS = np.random.default_rng(0).normal(size=(32, 3))
OUTPUTS = INPUTS @ np.array([[1.0, -2.0], [0.5, 0.0], [3.0, 1.0]]) + 0.25


def error(predictions):
    return jnp.mean((predictions - OUTPUTS) ** 2)


@pytest.mark.parametrize(
    "partitioned", first_of([False, True]), ids=["plain", "partitioned"]
)
@pytest.mark.parametrize("name", ["ssnaq-dense", "nag"])
def test_flax_optimizer(name, partitioned):
    model, tx = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), OPTIMIZERS[name]()
    if partitioned:
        model.bias[...] = jnp.full(2, 0.25, jnp.float32)
        tx = optax.partition(
            {2: tx, 1: optax.set_to_zero()}, lambda tree: jax.tree.map(jnp.ndim, tree)
        )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: error(m(INPUTS)))(model)
        optimizer.update(model, grads, value=value)

    for _ in range(200):
        train(model, optimizer)
    params = nnx.state(model, nnx.Param)
    nnx.update(model, nag_jax.eval_params(optimizer.opt_state, params))
    assert error(model(INPUTS)) < 1e-9
    assert nag_jax.diagnostics(optimizer.opt_state).n_evals == 200


def test_flax_train_state_runs_nag_and_explains_the_rest():
    def loss(params):
        return error(INPUTS @ params["w"] + params["b"])

    @jax.jit
    def train(state):
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    params = {"w": jnp.zeros((3, 2)), "b": jnp.zeros(2)}
    state = TrainState.create(apply_fn=None, params=params, tx=OPTIMIZERS["nag"]())
    for _ in range(200):
        state = train(state)
    assert loss(nag_jax.eval_params(state.opt_state, state.params)) < 1e-12
    with pytest.raises(TypeError, match="value=value"):
        train(TrainState.create(apply_fn=None, params=params, tx=nag_jax.ssnaq()))


def equinox_model():
    return eqx.nn.MLP(3, 2, width_size=4, depth=0, key=jax.random.key(0))


def equinox_loss(model):
    return error(jax.vmap(model)(INPUTS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnaq-limited", "nag"])
def test_equinox_trees_with_none_leaves(name):
    model, tx = equinox_model(), OPTIMIZERS[name]()
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def train(model, state):
        value, grads = eqx.filter_value_and_grad(equinox_loss)(model)
        params = eqx.filter(model, eqx.is_array)
        updates, state = tx.update(grads, state, params, value=value)
        return eqx.apply_updates(model, updates), state

    for _ in range(200):
        model, state = train(model, state)
    params, static = eqx.partition(model, eqx.is_array)
    assert equinox_loss(eqx.combine(nag_jax.eval_params(state, params), static)) < 1e-12


def test_minimize_takes_an_equinox_model_as_it_is():
    result = nag_jax.minimize(equinox_loss, equinox_model())
    assert equinox_loss(result.params) < 1e-20


@pytest.mark.parametrize("name", first_of(METHODS))
def test_optimistix_reaches_the_true_minimum(name):
    solver = optimistix.OptaxMinimiser(QUASI_NEWTON[name](), rtol=1e-10, atol=1e-10)
    solution = optimistix.minimise(
        lambda x, _: rosenbrock(x), solver, jnp.array([-1.2, 1]), max_steps=20_000
    )
    assert_allclose(solution.value, 1, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", first_of(["ssnaq-dense", "naq-limited", "nag"]))
def test_orbax_checkpoint_resumes_bit_for_bit(name, tmp_path):
    loss, _ = quadratic(120, condition=10)
    tx, start = OPTIMIZERS[name](), {"x": jnp.zeros(120)}
    one_step = jax.jit(lambda run: step(tx, lambda p: loss(p["x"]), *run))

    def ten_steps(run):
        for _ in range(10):
            run = one_step(run)
        return run

    halfway = ten_steps((start, tx.init(start)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", halfway)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (start, tx.init(start)))
    jax.tree.map(assert_array_equal, ten_steps(restored), ten_steps(halfway))
