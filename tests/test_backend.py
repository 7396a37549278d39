"""Code that is arranged for XLA's CPU kernels gives what plain code gives."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nag_jax
from nag_jax import _backend
from nag_jax._backend import ONE_KERNEL_SIZE
from tests.problems import first_of, run_steps

fused_here = pytest.mark.skipif(
    jax.default_backend() != "cpu"
    or jax.__version_info__ >= _backend.FIRST_UNTESTED_JAX,
    reason="steps are not fused here",
)


def loss(x):
    return jnp.sum(jnp.linspace(1, 30, x.size, dtype=x.dtype) * jnp.cosh(x))


def compile_steps(tx, start):
    def run(start):
        params, state = run_steps(tx, loss, start, 12)
        return nag_jax.eval_params(state, params)

    return jax.jit(run).lower(start).compile()


def unread_arguments(module):
    """Of the marked call. XLA may abort on one, unless it is a constant."""
    call = r" call\((.*)\), to_apply=(%call[^,]*),.*xla_cpu_small_call"
    ((operands, name),) = re.findall(call, module)
    body = module.split(f"\n{name} (")[1].split("\n}")[0]
    arguments = re.findall(r"(%\S+) = \S+ parameter\((\d+)", body)
    assert arguments
    return [
        argument
        for argument, position in arguments
        if "%constant" not in operands.split(",")[int(position)]
        and not re.search(re.escape(argument) + "[,)]", body)
    ]


@fused_here
@pytest.mark.parametrize(
    ("factory", "size", "dtype"),
    first_of(
        [
            (nag_jax.ssnaq, 40, "float64"),
            (nag_jax.ssnaq, ONE_KERNEL_SIZE, "float32"),
            (nag_jax.mnaq, 40, "float32"),
            (nag_jax.mnaq, ONE_KERNEL_SIZE, "float64"),
            (partial(nag_jax.naq, restart=False), 300, "float64"),
        ],
        2,
    ),
)
@pytest.mark.slow
def test_one_kernel_equals_many(factory, size, dtype, monkeypatch):
    start = np.random.default_rng(0).uniform(-1, 1, size).astype(dtype)
    fused = compile_steps(factory(), start)
    assert unread_arguments(fused.as_text()) == []

    monkeypatch.setattr(_backend, "device_count", lambda: 4)
    separate = compile_steps(factory(), start)
    assert not re.search(r"to_apply=%call.*xla_cpu_small_call", separate.as_text())
    # mNAQ's tiny explicit steps turn one rounding error of float64 into 1e-7.
    tolerance = 1e-6 if dtype == "float64" else 1e-3
    np.testing.assert_allclose(fused(start), separate(start), atol=tolerance)
    assert loss(fused(start)) < loss(start)


@fused_here
def test_an_argument_may_be_unused():
    first = _backend.as_one_kernel(lambda x, y: jnp.sin(x) + ((y > 0) & False))
    compiled = jax.jit(first).lower(jnp.ones(3), jnp.ones(3)).compile()
    assert unread_arguments(compiled.as_text()) == []
    np.testing.assert_allclose(compiled(jnp.ones(3), jnp.ones(3)), np.sin(1))


@fused_here
def test_the_old_state_may_be_unused():
    replace = _backend.as_one_kernel(lambda state, x: (jnp.sin(x), state[1]))
    state = jnp.zeros(3), jnp.arange(2.0)
    compiled = jax.jit(replace).lower(state, jnp.ones(3)).compile()
    np.testing.assert_allclose(compiled(state, jnp.ones(3))[0], np.sin(1))
    np.testing.assert_array_equal(compiled(state, jnp.ones(3))[1], [0, 1])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "memory_size"), first_of([(301, "dense"), (4099, 5)]))
def test_an_unknown_jax_gets_plain_code(size, memory_size, monkeypatch):
    tx = nag_jax.ssnaq(memory_size=memory_size)
    start = np.random.default_rng(0).uniform(-1, 1, size)
    tuned = compile_steps(tx, start)
    monkeypatch.setattr(jax, "__version_info__", (9, 0, 0))
    assert not any(map(_backend.uses, _backend.WORKAROUNDS))
    assert tx.init(start).search.vectors[0].size == size
    plain = compile_steps(tx, start)
    assert not re.search(r"to_apply=%call.*xla_cpu_small_call", plain.as_text())
    np.testing.assert_allclose(tuned(start), plain(start), atol=1e-9)


def test_computed_once_changes_no_value():
    floats = jnp.array([-jnp.inf, -1.5, 0, 1e-300, jnp.inf, jnp.nan])
    counts = jnp.array([-(2**31), -1, 0, 1, 7, 2**31 - 1], jnp.int32)
    lanes = floats, counts, floats > 0, jnp.eye(6)
    result = jax.jit(jax.vmap(_backend.computed_once))(lanes)
    for after, before in zip(result, lanes, strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 4096, 4099, 1_000_000])
def test_sums_are_accurate_at_every_length(size, dtype):
    terms = np.random.default_rng(0).uniform(0, 1, (3, size)).astype(dtype)
    np.testing.assert_allclose(
        jax.jit(_backend.sums)(*terms),
        [math.fsum(term) for term in terms],
        rtol=32 * np.finfo(dtype).eps,
    )


@pytest.mark.slow
@pytest.mark.parametrize("memory_size", first_of(["dense", "compressed"]))
def test_an_accelerator_that_skips_no_light_work_ends_alike(memory_size, monkeypatch):
    def solve():
        jax.clear_caches()
        tx, start = nag_jax.ssnaq(memory_size=memory_size), jnp.linspace(-1, 2, 6)
        params, state = run_steps(tx, lambda x: loss(x - 1), start, 150)
        return params, nag_jax.diagnostics(state).status

    skipping = solve()
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args)
    )
    for params, status in (skipping, solve()):
        assert status == nag_jax.Status.CONVERGED
        np.testing.assert_allclose(params, 1, atol=1e-12)
