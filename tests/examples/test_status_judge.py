import dataclasses

import jax
import numpy as np
import pytest

from examples.benchmarks.statuses import __main__ as command
from examples.benchmarks.statuses import judge, problem
from examples.benchmarks.statuses.families import MODELS
from examples.benchmarks.statuses.generator import DTYPES, Disguise
from examples.benchmarks.statuses.verdict import TOLERANCE, local_minimum

NAMES = [f"{model.family} {model.name}" for model in MODELS]


def plain(name, dtype, data=None, **changes):
    """A problem with no disguise but `changes`."""
    drawn = problem(0, NAMES.index(name) + len(MODELS) * DTYPES.index(dtype))
    ones = np.ones(drawn.start.size)
    disguise = Disguise(ones, 0 * ones, 1, 0, 0)._replace(**changes)
    data, disguise = jax.tree.map(
        lambda x: np.asarray(x, dtype), (data or drawn.data, disguise)
    )
    return dataclasses.replace(drawn, data=data, disguise=disguise)


def bowl(dtype, **changes):
    """Half the squared distance from 0."""
    return plain("quadratic 2", dtype, (np.eye(2), np.zeros(2)), **changes)


@pytest.mark.parametrize("name", NAMES)
def test_the_rounded_minimum_is_right_and_the_start_is_wrong(name):
    for turn in range(6):
        p = problem(1, NAMES.index(name) + turn * len(MODELS))
        minimum = local_minimum(p, p.truth)
        assert judge(p, p.from_plain(minimum.point)).right, p
        assert not judge(p, p.start).right, p


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1e8])
def test_the_tolerance_holds_in_plain_units_whatever_the_offset(dtype, offset):
    p = bowl(dtype, unit=np.array([1e-9, 1e6]), scale=1e5, offset=offset)
    edge = np.array([0.6, 0.8]) * TOLERANCE[dtype]
    assert judge(p, p.from_plain(0.9 * edge)).right
    assert not judge(p, p.from_plain(1.1 * edge)).right


def test_noise_excuses_twice_its_bound_in_the_loss():
    p = bowl("float64", noise=1e-6)
    assert judge(p, [1.9e-3, 0]).right
    assert not judge(p, [2.1e-3, 0]).right


def test_a_far_origin_excuses_only_the_neighbouring_floats():
    p, spacing = bowl("float32", origin=np.full(2, 2.0**17)), 2.0**-6
    assert judge(p, p.from_plain(np.full(2, spacing))).right
    assert not judge(p, p.from_plain(np.full(2, 2 * spacing))).right


@pytest.mark.parametrize(
    ("name", "data", "point"),
    [
        ("wells 4", (np.eye(4), np.ones(4)), [0, 0, 0, 0]),
        ("wells 4", (np.eye(4), np.ones(4)), [1, 1, 1, 0]),
        ("wells 4", (np.eye(4), np.ones(4)), [1, 1, 1, 1e-8]),
        ("peak gaussian", (np.linspace(-5, 5, 40), np.zeros(40)), [1, 1e3, 1, 0]),
        ("valley 2", None, [np.nan, 1]),
    ],
    ids=["maximum", "saddle", "near a saddle", "plateau", "nan"],
)
def test_other_points_with_no_slope_are_wrong(name, data, point):
    assert not judge(plain(name, "float64", data, noise=1e-5), point).right


@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_fills_its_bound_in_the_loss_and_the_slopes(dtype):
    p = plain("quadratic 2", dtype, (np.zeros((2, 2)), np.zeros(2)), noise=1)
    points = (1 + np.finfo(dtype).eps * np.arange(2000).reshape(-1, 2)).astype(dtype)
    with p.precision():
        noise = jax.vmap(jax.value_and_grad(lambda x: p.fun(x, *p.args)))(points)
    noise = np.column_stack(noise)
    assert noise.dtype == dtype
    assert np.abs(noise).max() <= 1
    np.testing.assert_allclose(np.cov(noise.T), np.eye(3) / 3, atol=0.04)


def test_the_command_lists_a_success_at_a_maximum(capsys):
    wells = (problem(0, NAMES.index("wells 4") + i * len(MODELS)) for i in range(200))
    p = next(p for p in wells if not (p.to_plain(p.start).any() or p.disguise.noise))
    command.main(["--methods", "scipy-bfgs", "--indices", str(p.index), "--list"])
    output = capsys.readouterr().out
    assert f"| {p.index} | wells 4 |" in output
    assert "| scipy-bfgs | 1 | 0 | 1 | 0 (0.0%) |" in output
