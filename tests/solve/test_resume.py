"""The drivers go on from a saved `result.state`, in any form."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nag_jax import (
    diagnostics,
    minimize,
    mnaq,
    ssnaq,
    sweep,
)
from tests.optax.saved import load, nested, problem, through_orbax


@pytest.mark.parametrize("form", ["leaves", "orbax"])
@pytest.mark.parametrize("name", ["minimize", "sweep"])
def test_the_drivers_take_a_saved_result_state(name, form, tmp_path):
    (saved, answer), (loss, minimiser) = load(name), problem(4)
    state = (
        list(saved.values())
        if form == "leaves"
        else through_orbax(nested(saved), tmp_path)
    )
    solve = partial(minimize, loss, jnp.zeros(4))
    if name == "sweep":
        solve = partial(sweep, loss, jnp.zeros(4), [0.0, 0.5, 0.9], mnaq)
    highest = (1 + 8 * np.finfo(float).eps) * saved[".best.value"]  # Evaluated anew.
    assert np.all(solve(state=state, max_evals=1).value <= highest)
    result = solve(state=state)
    assert_array_equal(diagnostics(result.state.opt_state).n_evals, 12 + result.n_evals)
    assert_allclose(result.params, np.broadcast_to(minimiser, answer.shape), atol=1e-10)


@pytest.mark.slow
def test_a_sweep_goes_on_in_another_storage():
    loss, minimiser = problem(4)
    solve = partial(sweep, loss, jnp.zeros(4), [0.0, 0.9])
    first = solve(max_evals=6)
    result = solve(partial(ssnaq, memory_size=3), state=first.state)
    assert_array_equal(diagnostics(result.state.opt_state).n_evals, 6 + result.n_evals)
    assert_allclose(result.params, [minimiser] * 2, atol=1e-10)
