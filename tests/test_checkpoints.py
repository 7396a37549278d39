"""States saved by a release must open and resume in every later one.

Never rewrite a file in `checkpoints/`. A new layout needs a migration, and new files
under the next format number, from `python -m tests.test_checkpoints`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nag_jax import diagnostics, eval_params, minimize, nag, ssnaq
from tests.problems import QUASI_NEWTON, quadratic, run_steps

FOLDER = Path(__file__).parent / "checkpoints" / "format1"
STEPS = 12
# name: (optimizer, size). The largest delays its writes to H.
CASES = {name: (factory(), 4) for name, factory in QUASI_NEWTON.items()}
CASES |= {"nag": (nag(0.05), 4), "ssnaq-delayed": (QUASI_NEWTON["ssnaq-dense"](), 257)}


def problem(size):
    if size < 10:
        return quadratic(size, condition=10)
    minimiser, weights = np.cos(np.arange(size)), np.linspace(1, 10, size)
    return lambda x: jnp.sum(weights * (x - minimiser) ** 2), minimiser


def by_path(tree):
    return {jax.tree_util.keystr(p): x for p, x in jax.tree.leaves_with_path(tree)}


def restore(name, blank):
    with np.load(FOLDER / f"{name}.npz") as file:
        saved = dict(file)
    answer, expected = saved.pop("answer"), by_path(blank)
    assert {path: (x.shape, x.dtype) for path, x in saved.items()} == {
        path: (x.shape, x.dtype) for path, x in expected.items()
    }
    leaves = [jnp.asarray(saved[path]) for path in expected]
    return jax.tree.unflatten(jax.tree.structure(blank), leaves), answer


@pytest.mark.parametrize("name", CASES)
def test_a_saved_optimizer_state_resumes(name):
    tx, size = CASES[name]
    loss, minimiser = problem(size)
    (params, state), answer = restore(name, (jnp.zeros(size), tx.init(jnp.zeros(size))))
    np.testing.assert_allclose(eval_params(state, params), answer, rtol=1e-14)
    report = diagnostics(state)
    assert report.n_evals == STEPS
    assert name == "nag" or report.loss == pytest.approx(loss(answer))

    params, state = run_steps(tx, loss, params, 600, state)
    np.testing.assert_allclose(eval_params(state, params), minimiser, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "updates", "image"),
    [
        (63, (1, 63), (2, 63)),
        (65, (1, 80), (2, 80)),
        (256, (1, 256), (2, 256)),
        (640, (8, 640), (2, 640)),
        (1024, (32, 1024), (2, 1024)),
        (4095, (96, 4096), (1, 4096)),
        (4097, (64, 4112), (64,)),
        (1_000_001, (10, 1_000_016), (10,)),
    ],
)
def test_states_too_large_for_a_fixture_keep_their_shapes(size, updates, image):
    state = jax.eval_shape(ssnaq().init, jax.ShapeDtypeStruct((size,), "float64"))
    curvature = state.search.curvature
    assert (curvature.left.shape, curvature.image.shape) == (updates, image)


def test_a_saved_result_state_resumes():
    loss, minimiser = problem(4)
    state, _ = restore("minimize", minimize(loss, jnp.zeros(4), max_evals=1).state)
    result = minimize(loss, jnp.zeros(4), state=state)
    assert diagnostics(result.state.opt_state).n_evals == STEPS + result.n_evals
    np.testing.assert_allclose(result.params, minimiser, atol=1e-10)


def save(name, tree, answer):
    with (FOLDER / f"{name}.npz").open("xb") as file:
        np.savez_compressed(file, answer=answer, **by_path(tree))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    FOLDER.mkdir(parents=True)
    for name, (tx, size) in CASES.items():
        params, state = run_steps(tx, problem(size)[0], jnp.zeros(size), STEPS)
        save(name, (params, state), eval_params(state, params))
    result = minimize(problem(4)[0], jnp.zeros(4), max_evals=STEPS)
    save("minimize", result.state, result.params)
