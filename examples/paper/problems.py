"""The data of the four problems. Samples lie along the last axis."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from examples.paper import filters


class Data(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray


class Scale(NamedTuple):
    """The affine map between physical units and the network's."""

    centre: np.ndarray | float = 0.0
    radius: np.ndarray | float = 1.0

    @classmethod
    def spanning(cls, values: np.ndarray) -> Scale:
        """The scale that takes each row of `values` to [-1, 1]."""
        low, high = values.min(1, keepdims=True), values.max(1, keepdims=True)
        return cls((high + low) / 2, (high - low) / 2)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.radius

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.radius + self.centre


class Problem(NamedTuple):
    """Data in physical units. `views` are slices to plot along their last input."""

    title: str
    hidden: int
    train: Data
    test: Data
    views: dict[str, Data]
    x_label: str
    y_labels: tuple[str, ...]
    target_scale: Scale

    @property
    def sizes(self) -> tuple[int, int, int]:
        return len(self.train.inputs), self.hidden, len(self.train.targets)

    def scaled(self, data: Data) -> Data:
        inputs = Scale.spanning(self.train.inputs).apply(data.inputs)
        return Data(inputs, self.target_scale.apply(data.targets))


def _chirp(a: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    return (1 + (x + 2 * x**2) * np.sin(a * x**2))[None]


def _curve() -> Problem:
    def sample(x: np.ndarray) -> Data:
        return Data(x[None], _chirp(-1, x))

    train = sample(np.linspace(-4, 4, 400, endpoint=False))
    test = sample(np.random.default_rng(0).uniform(-4, 4, 10_000))
    title, scale = "1 + (x + 2x²) sin(−x²)", Scale.spanning(train.targets)
    return Problem(title, 7, train, test, {"": train}, "x", ("f(x)",), scale)


def _surface() -> Problem:
    def sample(a: np.ndarray | float, x: np.ndarray) -> Data:
        return Data(np.stack(np.broadcast_arrays(a, x)), _chirp(a, x))

    rng = np.random.default_rng(0)
    train, test = (sample(*rng.uniform(-4, 4, (2, rows))) for rows in (1_680, 3_380))
    views = {f"a = {a}": sample(a, np.linspace(-4, 4, 800)) for a in (-1, 0.25, 3)}
    title, scale = "1 + (x + 2x²) sin(ax²)", Scale.spanning(train.targets)
    return Problem(title, 45, train, test, views, "x", ("f(x, a)",), scale)


def _filter(
    title: str,
    hidden: int,
    model: Callable[[float, np.ndarray], np.ndarray],
    symbol: str,
    lengths: np.ndarray,
    ghz: np.ndarray,
) -> Problem:
    """Train on every other one of `lengths`, and test on those between."""
    slices = [
        Data(np.stack(np.broadcast_arrays(length, ghz)), model(length, ghz))
        for length in lengths
    ]
    train, test = (
        Data(*map(np.hstack, zip(*slices[first::2], strict=True))) for first in (0, 1)
    )
    views = {f"{symbol} = {lengths[i]:g} mm (test)": slices[i] for i in (1, 3)}
    labels = "Frequency (GHz)", ("|S11|", "|S21|")
    return Problem(title, hidden, train, test, views, *labels, Scale())


def _waveguide() -> Problem:
    grid = np.linspace(3.88, 4.04, 9), np.linspace(35, 39, 251)
    return _filter("waveguide filter (our model)", 8, filters.waveguide, "d", *grid)


def _microstrip() -> Problem:
    grid = np.linspace(12, 20, 9), np.linspace(0.1, 4.5, 221)
    return _filter("microstrip filter (our model)", 45, filters.microstrip, "D", *grid)


@functools.cache
def load(number: int) -> Problem:
    problem = {1: _curve, 2: _surface, 3: _waveguide, 4: _microstrip}[number]()
    return problem._replace(title=f"Problem {number}: {problem.title}")
