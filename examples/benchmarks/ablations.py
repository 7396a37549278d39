"""`ssnaq` with one part swapped. Parts are not public: only this module names them."""

from typing import Any

import optax
from jax import Array

from nag_jax._methods.naq import Naq
from nag_jax._methods.ssnaq import Ssnaq
from nag_jax._optax.adapter import transformation


def _bfgs(b: Array, h: Array, n: int) -> tuple[Array, Array]:
    return h**0, h**0


def _unit_steps(*arguments: Any) -> Any:
    return Ssnaq.plan(*arguments)._replace(step_size=1.0)


_PARTS = {
    "evaluated-lookahead": {"look_ahead": Naq.look_ahead},
    "no-self-scaling": {"self_scaling": staticmethod(_bfgs)},
    "no-damping": {"powell_bound": 0},
    "unit-steps": {"plan": _unit_steps},
}


def build(name: str) -> optax.GradientTransformation:
    return transformation(type("Ablation", (Ssnaq,), _PARTS[name])(), 0.9, "auto")
