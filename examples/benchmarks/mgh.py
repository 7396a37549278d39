"""The 35 test problems of Moré, Garbow and Hillstrom, in their published order.

"Testing Unconstrained Optimization Software", ACM TOMS 7(1), 1981. Where a problem's
size is free, the length of its start fixes it. Minima are sums of squares.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from examples.benchmarks.case import Case, VectorFn, sum_of_squares

_RELATIVE_TOLERANCE = 1e-5  # The minima are published to six digits.
_ABSOLUTE_TOLERANCE = 1e-14


class _Definition(NamedTuple):
    residuals: VectorFn
    start: np.ndarray
    minima: tuple[float, ...]  # The global one, then the accepted local ones.


_DEFINITIONS: list[_Definition] = []


def _problem(
    start: Sequence[float] | np.ndarray, *minima: float
) -> Callable[[VectorFn], VectorFn]:
    def register(residuals: VectorFn) -> VectorFn:
        _DEFINITIONS.append(_Definition(residuals, np.array(start, float), minima))
        return residuals

    return register


def _count(n: int) -> np.ndarray:
    return np.arange(1.0, n + 1)


def _table(numbers: str) -> np.ndarray:
    return np.array(numbers.split(), float)


def _join(*parts: Array) -> Array:
    return jnp.hstack(parts)


def _neighbours(x: Array) -> tuple[Array, Array]:
    padded = jnp.pad(x, 1)
    return padded[:-2], padded[2:]


@_problem([-1.2, 1], 0)
def rosenbrock(x: Array) -> Array:
    return _join(10 * (x[1::2] - x[::2] ** 2), 1 - x[::2])


@_problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x: Array) -> Array:
    a, b = x
    return _join(a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b)


@_problem([0, 1], 0)
def powell_badly_scaled(x: Array) -> Array:
    return _join(1e4 * x[0] * x[1] - 1, jnp.sum(jnp.exp(-x)) - 1.0001)


@_problem([1, 1], 0)
def brown_badly_scaled(x: Array) -> Array:
    return _join(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


@_problem([1, 1], 0)
def beale(x: Array) -> Array:
    powers = _join(x[1], x[1] ** 2, x[1] ** 3)
    return _table("1.5 2.25 2.625") - x[0] * (1 - powers)


@_problem([0.3, 0.4], 124.362)
def jennrich_sampson(x: Array) -> Array:
    i = _count(10)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


@_problem([-1, 0, 0], 0)
def helical_valley(x: Array) -> Array:
    turns = jnp.arctan(x[1] / x[0]) / (2 * jnp.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return _join(10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2])


@_problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x: Array) -> Array:
    y = _table(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39")
    u = _count(15)
    v = 16 - u
    return y - x[0] - u / (v * x[1] + np.minimum(u, v) * x[2])


@_problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x: Array) -> Array:
    rising = _table(".0009 .0044 .0175 .0540 .1295 .2420 .3521 .3989")
    y = np.concatenate([rising, rising[-2::-1]])
    t = (8 - _count(15)) / 2
    return x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y


@_problem([0.02, 4000, 250], 87.9458)
def meyer(x: Array) -> Array:
    y = _table("""34780 28610 23650 19630 16370 13720 11540 9744
        8261 7030 6005 5147 4427 3820 3307 2872""")
    return x[0] * jnp.exp(x[1] / (45 + 5 * _count(16) + x[2])) - y


@_problem([5, 2.5, 0.15], 0)
def gulf(x: Array) -> Array:
    t = _count(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return jnp.exp(-(jnp.abs(y - x[1]) ** x[2]) / x[0]) - t


@_problem([0, 10, 20], 0)
def box_3d(x: Array) -> Array:
    t = _count(10) / 10
    gap = np.exp(-t) - np.exp(-10 * t)
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * gap


@_problem([3, -1, 0, 1], 0)
def powell_singular(x: Array) -> Array:
    a, b, c, d = x.reshape(-1, 4).T
    return _join(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


@_problem([-3, -1, -3, -1], 0)
def wood(x: Array) -> Array:
    a, b, c, d = x
    valleys = _join(10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c)
    return _join(valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5)


@_problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x: Array) -> Array:
    y = _table(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = _table("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@_problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x: Array) -> Array:
    t = _count(20) / 5
    first = x[0] + t * x[1] - np.exp(t)
    second = x[2] + x[3] * np.sin(t) - np.cos(t)
    return first**2 + second**2


@_problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x: Array) -> Array:
    y = _table(""".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751
        .718 .685 .658 .628 .603 .580 .558 .538 .522 .506 .490
        .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406""")
    t = 10.0 * np.arange(33)
    return y - x[0] - x[1] * jnp.exp(-t * x[3]) - x[2] * jnp.exp(-t * x[4])


@_problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x: Array) -> Array:
    t = _count(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    pair = x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1])
    return pair + x[5] * jnp.exp(-t * x[4]) - y


@_problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x: Array) -> Array:
    y = _table("""1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608
        .655 .616 .606 .602 .626 .651 .724 .649 .649 .694 .644 .624 .661
        .612 .558 .533 .495 .500 .423 .395 .375 .372 .391 .396 .405 .428
        .429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591 .559
        .597 .625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054""")
    t = np.arange(65) / 10
    peaks = jnp.exp(-((t[:, None] - x[None, 8:]) ** 2) * x[None, 5:8]) @ x[1:4]
    return y - x[0] * jnp.exp(-t * x[4]) - peaks


@_problem(np.zeros(9), 1.39976e-6)
def watson(x: Array) -> Array:
    powers = np.vander(_count(29) / 29, len(x), increasing=True)
    slope = powers[:, :-1] @ (_count(len(x) - 1) * x[1:])
    return _join(slope - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1)


@_problem([-1.2, 1] * 5, 0)
def extended_rosenbrock(x: Array) -> Array:
    return rosenbrock(x)


@_problem([3, -1, 0, 1] * 3, 0)
def extended_powell(x: Array) -> Array:
    return powell_singular(x)


@_problem(_count(10), 7.08765e-5)
def penalty_1(x: Array) -> Array:
    return _join(1e-5**0.5 * (x - 1), x @ x - 0.25)


@_problem(np.full(10, 0.5), 2.93660e-4)
def penalty_2(x: Array) -> Array:
    i = _count(len(x))
    grown, goal = jnp.exp(x / 10), np.exp(i / 10)
    pairs = grown[1:] + grown[:-1] - goal[1:] - goal[:-1]
    weak = 1e-5**0.5 * _join(pairs, grown[1:] - np.exp(-0.1))
    return _join(x[0] - 0.2, weak, i[::-1] @ x**2 - 1)


@_problem(1 - _count(10) / 10, 0)
def variably_dimensioned(x: Array) -> Array:
    total = _count(len(x)) @ (x - 1)
    return _join(x - 1, total, total**2)


# This local minimum is not in the paper, but it is the one next to the start.
@_problem(np.full(10, 0.1), 0, 2.79506e-5)
def trigonometric(x: Array) -> Array:
    versine = 1 - jnp.cos(x)
    return jnp.sum(versine) + _count(len(x)) * versine - jnp.sin(x)


@_problem(np.full(10, 0.5), 0, 1)
def brown_almost_linear(x: Array) -> Array:
    return _join(x[:-1] + jnp.sum(x) - len(x) - 1, jnp.prod(x) - 1)


_MESH = _count(10) / 11


@_problem(_MESH * (_MESH - 1), 0)
def discrete_boundary_value(x: Array) -> Array:
    left, right = _neighbours(x)
    return 2 * x - left - right + _MESH[0] ** 2 * (x + _MESH + 1) ** 3 / 2


@_problem(_MESH * (_MESH - 1), 0)
def discrete_integral_equation(x: Array) -> Array:
    green = np.minimum.outer(_MESH, _MESH) * (1 - np.maximum.outer(_MESH, _MESH))
    return x + _MESH[0] / 2 * (green @ (x + _MESH + 1) ** 3)


@_problem(np.full(10, -1), 0)
def broyden_tridiagonal(x: Array) -> Array:
    left, right = _neighbours(x)
    return (3 - 2 * x) * x - left - 2 * right + 1


@_problem(np.full(10, -1), 0)
def broyden_banded(x: Array) -> Array:
    band = sum(np.eye(len(x), k=k) for k in (-5, -4, -3, -2, -1, 1))
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


# The three linear problems have m = 20 residuals.
@_problem(np.ones(10), 20 - 10)
def linear_full_rank(x: Array) -> Array:
    return jnp.pad(x, (0, 20 - len(x))) - 2 * jnp.sum(x) / 20 - 1


@_problem(np.ones(10), 20 * 19 / (2 * 41))
def linear_rank_1(x: Array) -> Array:
    return _count(20) * (_count(len(x)) @ x) - 1


@_problem(np.ones(10), (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_rank_1_with_zeros(x: Array) -> Array:
    return np.pad(_count(18), 1) * (_count(len(x))[1:-1] @ x[1:-1]) - 1


@_problem(_count(8) / 9, 3.51687e-3)
def chebyquad(x: Array) -> Array:
    shifted = 2 * x - 1
    previous, current, errors = jnp.ones_like(x), shifted, []
    for degree in range(1, len(x) + 1):
        integral = 0 if degree % 2 else 1 / (1 - degree**2)
        errors.append(jnp.mean(current) - integral)
        previous, current = current, 2 * shifted * current - previous
    return _join(*errors)


def _case(definition: _Definition, scaled: bool) -> Case:
    function, start, minima = definition
    scales = np.logspace(-4, 4, len(start))
    residuals = (lambda z: function(scales * z)) if scaled else function

    def solved(value: float) -> bool:
        # Two-sided, since a loss below a local minimum's is not thereby at a minimum.
        return any(
            abs(value - minimum) <= _RELATIVE_TOLERANCE * minimum + _ABSOLUTE_TOLERANCE
            for minimum in minima
        )

    if scaled:
        start = start / scales
    return Case(function.__name__, sum_of_squares(residuals), residuals, start, solved)


def cases(scaled: bool = False) -> list[Case]:
    """All the problems from their standard starts.

    With `scaled`, the unknown is z in x = Dz, where the diagonal D runs from 1e-4 to
    1e4. The start in x and the minima stay the same.
    """
    return [_case(definition, scaled) for definition in _DEFINITIONS]
