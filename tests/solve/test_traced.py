"""Programs are equal when they compute the same, and keep no closure alive."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from nag_jax._solve.fingerprint import _words
from nag_jax._solve.task import pack_optimizer
from nag_jax._solve.traced import Recording

X = jnp.array([0.5, -1.5])


def traced(function):
    return Recording(function, X).to_pytree()


def in_scan(function):
    return lambda x: lax.scan(lambda x, _: (function(x), None), x, length=2)[0]


def in_while(function):
    return lambda x: lax.while_loop(lambda y: y[0] < 9 * x[0], function, x)


def in_cond(function):
    return lambda x: lax.cond(x[0] > 1, function, lambda x: x + 1, x)


CLOSURES = {
    "array": lambda a: lambda x: x * a,
    "numpy": lambda a: lambda x: x * np.asarray(a),
    "float": lambda a: lambda x: x * float(np.asarray(a)[0]),
    "jitted": lambda a: jax.jit(lambda x: jax.jit(lambda y: y * a)(x) - a),
    "scan": lambda a: in_scan(lambda x: x * a),
    "jitted in scan": lambda a: in_scan(jax.jit(lambda x: x * a)),
    "jitted in while and cond": lambda a: in_while(in_cond(jax.jit(lambda x: x + a))),
    "relu": lambda a: lambda x: jax.nn.relu(x * a) + in_scan(jax.nn.relu)(x - a),
    "solve": lambda a: lambda x: jnp.linalg.solve(jnp.diag(a), x),
    "checkpoint": lambda a: jax.checkpoint(lambda x: jnp.sin(x * a)),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_closed_over_values_are_data(name):
    old, new = jnp.array([2.0, 3.0]), jnp.array([5.0, 7.0])
    program = traced(CLOSURES[name](old)).program
    second = traced(CLOSURES[name](new))
    assert second.program == program
    result = program.run(second.closure, (X,))[0]
    np.testing.assert_allclose(result, CLOSURES[name](new)(X))

    dropped = weakref.ref(old)
    del old
    gc.collect()
    assert dropped() is None


def on_host(function):
    return lambda x: jax.pure_callback(function, jax.typeof(x), x)


VARIANTS = {
    "exponent": lambda k: lambda x: x ** (k + 0.5),
    "slice": lambda k: lambda x: x[k : k + 1],
    "operands": lambda k: lambda x: (x - x[::-1], x[::-1] - x)[k],
    "structure": lambda k: lambda x: {"ab"[k]: x},
    "number in a loop": lambda k: in_scan(lambda x: x + k),
    "buried array": lambda k: jax.checkpoint(jax.jit(lambda x: x + np.full(2, k))),
    "callback": lambda k: on_host(lambda x: x + k),
    "print": lambda k: lambda x: jax.debug.print("ab"[k] + "{}", x),
    "report": lambda k: lambda x: jax.debug.callback(lambda x: print(k), x),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_programs_differ_only_if_their_results_may(name):
    first, again, other = (traced(VARIANTS[name](k)).program for k in (0, 0, 1))
    assert first == again
    assert first != other


def test_callbacks_are_compared_as_they_stand():
    def logged(log):
        return traced(on_host(lambda x: log.append(x) or x)).program

    assert logged([]) != logged([])

    def shifted(shift):
        def rebind(value):
            nonlocal shift
            shift = value

        return traced(on_host(lambda x: x + shift)).program, rebind

    program, rebind = shifted(0)
    rebind(1)
    assert program != shifted(0)[0]
    assert program == shifted(1)[0]


@pytest.mark.parametrize("factory", [optax.adam, optax.lbfgs, optax.sgd])
def test_an_optimizer_made_again_is_the_same(factory):
    def code(rate):
        return jax.tree.structure(pack_optimizer(factory(rate)))

    def schedule(count):
        return 0.1

    assert code(0.1) == code(0.1) != code(0.2)
    assert code(schedule) != code(schedule)  # It could read anything.


def test_every_bit_of_a_float64_counts_with_no_64_bit_cast():
    sizes = np.array([1e-300, 1e-50, 0.1, 1.0, 1e50, 1e300])
    values = np.r_[sizes, -sizes, np.nextafter(sizes, np.inf), 0, np.inf, np.nan]
    for array in (values, 1j * sizes, np.array([1, 2, 1 + 2**32])):
        assert len(set(np.asarray(jax.jit(_words)(array)))) == len(array)
        lines = jax.jit(_words).lower(array).as_text().splitlines()
        assert not [x for x in lines if "bitcast" in x and "64>" in x]
