"""The optimizers under comparison."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from nag_jax import mnaq, nag, naq, ssnaq

MOMENTA = (0.8, 0.85, 0.9, 0.95)


class Method(NamedTuple):
    factory: Callable[..., optax.GradientTransformation]
    options: dict[str, Any]

    @property
    def call(self) -> str:
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.factory.__name__}({options})"


def _published(factory: Callable[..., Any], momentum: float) -> Method:
    return Method(factory, {"momentum": momentum, "restart": False})


# These rates are customary values, not tuned to the problems.
FIRST_ORDER = {
    "Gradient descent": Method(optax.sgd, {"learning_rate": 0.1}),
    "NAG": Method(nag, {"learning_rate": 0.01, "momentum": 0.9}),
    "AdaGrad": Method(optax.adagrad, {"learning_rate": 0.01}),
    "RMSProp": Method(optax.rmsprop, {"learning_rate": 0.001}),
    "Adam": Method(optax.adam, {"learning_rate": 0.001}),
}
NAQ = {f"NAQ μ={mu}": _published(naq, mu) for mu in MOMENTA}
MNAQ = {f"mNAQ μ={mu}": _published(mnaq, mu) for mu in MOMENTA}
FAMILIES = {
    "First order": FIRST_ORDER,
    "Line search": {"BFGS": _published(naq, 0.0), **NAQ},
    "Explicit step": {"mBFGS": _published(mnaq, 0.0), **MNAQ},
    "Library defaults": {
        "mNAQ with restart": Method(mnaq, {"momentum": 0.85, "restart": True}),
        "ssnaq": Method(ssnaq, {}),
    },
}
METHODS = {name: each for family in FAMILIES.values() for name, each in family.items()}


@functools.cache  # Each new Optax closure would compile the loop again.
def optimizer(name: str) -> optax.GradientTransformation:
    return METHODS[name].factory(**METHODS[name].options)
