"""Points that look like minima and are not, and minima that are hard to see."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nag_jax
from examples.benchmarks.statuses import judge, problem
from examples.benchmarks.statuses.solvers import solve
from nag_jax import Status, minimize
from tests.problems import first_of, rosenbrock

OPTIMIZERS = {
    "ssnaq": nag_jax.ssnaq(),
    "ssnaq-limited": nag_jax.ssnaq(memory_size=5),
    "mnaq": nag_jax.mnaq(),
    "lbfgs": optax.lbfgs(),
    "sgd": optax.sgd(0.5),
}
START = np.array([-1.2, 1.0])


@pytest.mark.parametrize(
    "name, size",
    first_of(
        [
            ("ssnaq", 100),
            ("lbfgs", 3),
            ("sgd", 3),
            ("ssnaq", 3),
            ("ssnaq-limited", 3),
            ("mnaq", 3),
            ("sgd", 100),
        ],
        2,
    ),
)
def test_a_maximum_is_left(name, size):
    result = minimize(lambda x: jnp.sum(jnp.cos(x)), jnp.zeros(size), OPTIMIZERS[name])
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(np.cos(result.params), -1, atol=1e-10)


@pytest.mark.parametrize("rows", first_of([6, 40]))
def test_a_factorisation_from_zeros_reaches_the_truncated_svd(rows):
    matrix = np.random.default_rng(0).normal(size=(rows, 5))
    result = minimize(
        lambda p: jnp.sum((p[0] @ p[1] - matrix) ** 2),
        (jnp.zeros((rows, 2)), jnp.zeros((2, 5))),
    )
    assert result.status == Status.CONVERGED
    dropped = np.linalg.svd(matrix, compute_uv=False)[2:]
    assert result.value == pytest.approx(np.sum(dropped**2))


@pytest.mark.parametrize("width, dtype", first_of([(10, "float32"), (3, "float64")]))
def test_a_deep_network_leaves_zeros_where_nothing_curves_down(width, dtype):
    x = np.linspace(-1, 1, 41, dtype=dtype)[:, None]

    def loss(layers):
        hidden = x
        for weights, bias in layers[:-1]:
            hidden = jnp.tanh(hidden @ weights + bias)
        return jnp.mean((hidden @ layers[-1][0] + layers[-1][1] - np.sin(2 * x)) ** 2)

    shapes = itertools.pairwise((1, width, width, 1))
    zeros = [(np.zeros(shape, dtype), np.zeros(shape[1], dtype)) for shape in shapes]
    assert minimize(loss, zeros, max_evals=2000).value < 1e-2 * loss(zeros)


def disguised(x, unit, origin, offset):
    return rosenbrock((x - origin) / unit) + offset


def solve_disguised(dtype, start, unit=(1, 1), origin=(0, 0), offset=0):
    unit, origin, offset = (np.asarray(x, dtype) for x in (unit, origin, offset))
    first = (origin + unit * start).astype(dtype)
    result = minimize(disguised, first, args=(unit, origin, offset))
    return result.status, (np.asarray(result.params) - origin) / unit


@pytest.mark.parametrize(
    "dtype, disguise, tolerance",
    [
        ("float32", {"origin": (1e4, 1e4)}, 0.1),  # Floats there are 1e-3 apart.
        ("float64", {"origin": (1e7, 1e7)}, 1e-6),
        ("float32", {"unit": (1e-6, 1e-9)}, 1e-3),
        ("float32", {"offset": 1e8}, 1e-3),
        ("float64", {"offset": -1e17}, 1e-6),
    ],
)
def test_rosenbrock_in_disguise(dtype, disguise, tolerance):
    status, point = solve_disguised(dtype, START, **disguise)
    assert status == Status.CONVERGED
    np.testing.assert_allclose(point, 1, atol=tolerance)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("float64", 1e-6)])
def test_success_from_zeros_is_true_in_any_units(dtype, tolerance):
    solved = 0
    for unit in itertools.product(10.0 ** np.arange(-15, 16, 3), repeat=2):
        status, point = solve_disguised(dtype, np.zeros(2), unit)
        right = np.allclose(point, 1, atol=tolerance)
        assert right or status != Status.CONVERGED, unit
        solved += right
    assert solved >= 115


def test_a_loss_that_underflows_is_no_success():
    x = np.linspace(4990, 5025, 71, dtype="float32")

    def peak(p):
        return p[0] * jnp.exp(-((x - p[1]) ** 2) / (2 * p[2] ** 2))

    data = peak(np.float32([3e-16, 5007, 4]))
    result = minimize(
        lambda p: jnp.mean((peak(p) - data) ** 2), np.float32([2e-16, 5005, 5])
    )
    assert result.status == Status.STALLED and "underflow" in result.message
    assert result.grad_norm > 0


@pytest.mark.parametrize("name", first_of(["ssnaq", "mnaq", "lbfgs"]))
def test_a_flat_start_is_a_stall_that_says_so(name):
    def likelihood(x):
        return jnp.where(jnp.all(x > 0), jnp.sum(x**2 - x), 1e25)

    result = minimize(likelihood, jnp.array([-50.0, -30.0]), OPTIMIZERS[name])
    assert result.status == Status.STALLED and "flat around the start" in result.message


def test_a_far_origin_does_not_lengthen_the_first_step():
    x = 2.4e9 + np.linspace(-5e6, 5e6, 200)

    def line(p):
        return p[0] / (1 + ((x - p[1]) / p[2]) ** 2) + p[3]

    truth = np.array([1, 2.4e9, 1e6, 0.1])
    result = minimize(
        lambda p: jnp.mean((line(p) - line(truth)) ** 2),
        np.array([1.7, 2.4006e9, 1.9e6, 0.1]),
    )
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(np.abs(result.params), truth, rtol=1e-8)


@pytest.mark.slow
def test_each_lane_has_its_own_verdict():
    def solve(curvature, slope):
        def loss(x):
            return jnp.sum(curvature * jnp.cos(x) + slope * x)

        return minimize(loss, jnp.zeros(2)).status

    statuses = jax.vmap(solve)(jnp.array([1.0, 0, 0]), jnp.array([0.0, 0, 1]))
    assert list(statuses) == [Status.CONVERGED, Status.STALLED, Status.UNBOUNDED]


@pytest.mark.parametrize("name", first_of(["ssnaq", "lbfgs", "mnaq"]))
def test_a_parameter_that_has_lost_its_effect_is_a_plateau(name):
    def loss(x):
        # Nothing holds the rate, so the best decay is one that is over at once.
        return (x[0] - 1) ** 2 + 3 + jnp.exp(-jnp.exp(x[1]))

    result = minimize(loss, jnp.array([0.0, 0.5]), OPTIMIZERS[name])
    assert result.status == Status.PLATEAU and not result.converged
    np.testing.assert_allclose(result.value, 3, rtol=1e-14)


def test_a_bent_valley_of_minima_is_no_plateau():
    def loss(x):
        return (x[0] * x[1] - 2) ** 2 + 3 + 0 * x[2]

    assert minimize(loss, jnp.array([0.5, 1, 1])).status == Status.CONVERGED


def test_parameters_that_never_had_their_own_effect_are_no_plateau():
    def loss(x):
        return (x[0] * x[1] - 2) ** 2 + (x[2] + x[3]) ** 2 + 3 + 0 * x[4]

    assert minimize(loss, jnp.array([0.5, 1, 1, 1, 1])).status == Status.CONVERGED


@pytest.mark.slow
@pytest.mark.parametrize("seed, index", [(0, 1971), (2, 1107)])
def test_the_wall_of_a_bent_valley_is_not_taken_for_a_minimum(seed, index, request):
    drawn = problem(seed, index)
    answer = solve("ssnaq", drawn)
    verdict = judge(drawn, answer.point)
    # At the wall, the excess is 25 to 100 times what rounding explains.
    assert verdict.excess < 4 * verdict.allowed_excess or not answer.success
    if index == 1971:  # The outcome depends on how the compiler rounds.
        reason = "It can claim success at 1.4 times the excess that is allowed."
        request.applymarker(pytest.mark.xfail(reason=reason))
    assert verdict.right or not answer.success


@pytest.mark.slow
@pytest.mark.parametrize("seed, index", [(0, 376), (2, 1816), (4, 952)])
def test_far_origins_of_unlike_sizes_do_not_turn_a_peak_into_a_spike(seed, index):
    drawn = problem(seed, index)
    answer = solve("ssnaq", drawn)
    assert answer.success and judge(drawn, answer.point).right
