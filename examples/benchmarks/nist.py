"""NIST's Statistical Reference Datasets for nonlinear regression.

There are 27 `.dat` files with two starts each. They are not part of this repository:
see https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml.
"""

import re
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array

from examples.benchmarks.case import Case, sum_of_squares

_HEADER_LINES = 60


def _saturation(b: Array, x: Array) -> Array:
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _chwirut(b: Array, x: Array) -> Array:
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _enso(b: Array, x: Array) -> Array:
    def cycle(period: Array | float, cosine: Array, sine: Array) -> Array:
        angle = 2 * jnp.pi * x / period
        return cosine * jnp.cos(angle) + sine * jnp.sin(angle)

    return b[0] + cycle(12, *b[1:3]) + cycle(*b[3:6]) + cycle(*b[6:9])


def _gauss(b: Array, x: Array) -> Array:
    def peak(height: Array, centre: Array, width: Array) -> Array:
        return height * jnp.exp(-((x - centre) ** 2) / width**2)

    return b[0] * jnp.exp(-b[1] * x) + peak(*b[2:5]) + peak(*b[5:8])


def _lanczos(b: Array, x: Array) -> Array:
    return jnp.exp(-jnp.outer(x, b[1::2])) @ b[0::2]


def _rational(b: Array, x: Array) -> Array:
    degree = len(b) // 2
    powers = jnp.stack([x**k for k in range(1, degree + 1)], axis=1)
    return (b[0] + powers @ b[1 : degree + 1]) / (1 + powers @ b[degree + 1 :])


_MODELS: dict[str, Callable[..., Array]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * jnp.exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
    "Thurber": _rational,
}


def _read(path: Path) -> list[Case]:
    lines = path.read_text().splitlines()
    header = "\n".join(lines[:_HEADER_LINES])
    starts = np.array(
        re.findall(r"^ *b\d+ *= *(\S+) +(\S+)", header, re.MULTILINE), float
    ).T
    (certified,) = map(float, re.findall(r"Residual Sum of Squares: *(\S+)", header))
    response, *predictors = np.loadtxt(lines[_HEADER_LINES:]).T
    if path.stem == "Nelson":  # The only model that is stated for log(y).
        response = np.log(response)

    def residuals(b: Array) -> Array:
        return _MODELS[path.stem](b, *map(jnp.asarray, predictors)) - response

    def solved(value: float) -> bool:
        return bool(value <= certified * (1 + 1e-6) + 1e-20)

    # Both starts get the same function objects, so that each compiles once.
    loss = sum_of_squares(residuals)
    return [
        Case(f"{path.stem}/{number}", loss, residuals, start, solved)
        for number, start in enumerate(starts, 1)
    ]


def cases(folder: str | Path) -> list[Case]:
    """The 54 fits, read from the `.dat` files in `folder`."""
    return [case for name in _MODELS for case in _read(Path(folder) / f"{name}.dat")]
