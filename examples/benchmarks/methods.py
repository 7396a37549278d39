"""Every method that a benchmark can name, with its set-up and its colour in plots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax
import threadpoolctl
from jax import Array

import nag_jax
from examples.benchmarks import peers, runners
from examples.benchmarks.peers import Objective
from examples.benchmarks.runners import Runner
from nag_jax._methods.naq import Naq
from nag_jax._methods.ssnaq import Ssnaq
from nag_jax._optax.adapter import transformation

OURS = "ssnaq"


def _ssnaq_with(**parts: Any) -> optax.GradientTransformation:
    """An ablation. Parts are not public: only these benchmarks swap them."""
    return transformation(type("Ablation", (Ssnaq,), parts)(), 0.9, "auto")


def _bfgs(b: Array, h: Array, n: int) -> tuple[Array, Array]:
    return h**0, h**0


def _unit_steps(*arguments: Any) -> Any:
    return Ssnaq.plan(*arguments)._replace(step_size=1.0)


VARIANTS = {
    OURS: nag_jax.ssnaq(),
    "no-momentum": nag_jax.ssnaq(momentum=0.0),
    "evaluated-lookahead": _ssnaq_with(look_ahead=Naq.look_ahead),
    "no-self-scaling": _ssnaq_with(self_scaling=staticmethod(_bfgs)),
    "no-damping": _ssnaq_with(powell_bound=0),
    "unit-steps": _ssnaq_with(plan=_unit_steps),
    "10-pairs": nag_jax.ssnaq(memory_size=10),
    "30-pairs": nag_jax.ssnaq(memory_size=30),
    "mnaq": nag_jax.mnaq(),
    "naq": nag_jax.naq(),
}


class Peer(NamedTuple):
    runner: Callable[[Objective, Array], Runner]
    colour: str
    needs_jacobian: bool = False


def _jax(stepper: Callable[..., peers.Stepper], **options: Any) -> Callable:
    return lambda objective, like: runners.stepper_runner(
        stepper(objective, like, **options)
    )


def _scipy(method: str, **options: float) -> Callable:
    return lambda objective, _: runners.scipy_runner(objective, method, **options)


def _scipy_lbfgsb(pairs: int) -> Callable:
    return _scipy("L-BFGS-B", maxcor=pairs, ftol=0, maxfun=runners.UNLIMITED)


PEERS = {
    "ssbroyden": Peer(_jax(peers.ssbroyden), "#d62728"),
    "ssbroyden-keep": Peer(_jax(peers.ssbroyden, first_trial="keep"), "#ff9896"),
    "optimistix-bfgs": Peer(_jax(peers.optimistix_bfgs), "#ff7f0e"),
    "optimistix-lbfgs": Peer(_jax(peers.optimistix_lbfgs), "#bcbd22"),
    "optimistix-lm": Peer(_jax(peers.optimistix_lm), "#8c564b", True),
    "optimistix-lm-qr": Peer(_jax(peers.optimistix_lm, qr=True), "#c49c94", True),
    "optax-lbfgs": Peer(_jax(peers.optax_lbfgs), "#1f77b4"),
    "optax-lbfgs-50": Peer(_jax(peers.optax_lbfgs, pairs=50), "#17becf"),
    "scipy-bfgs": Peer(_scipy("BFGS"), "#9467bd"),
    "scipy-lbfgsb": Peer(_scipy_lbfgsb(10), "#2ca02c"),
    "scipy-lbfgsb-50": Peer(_scipy_lbfgsb(50), "#98df8a"),
    "adam": Peer(_jax(peers.adam), "#7f7f7f"),
}
NAMES = (*VARIANTS, *PEERS)


def runner(name: str, objective: Objective, like: Array) -> Runner:
    """The named method on `objective`, for starts with the shape and type of `like`."""
    # OpenBLAS's spinning threads fight XLA's for the cores, which can slow SciPy and
    # Levenberg-Marquardt many times over. XLA's own thread pool is not affected.
    threadpoolctl.threadpool_limits(1, user_api="blas")
    if name in PEERS:
        return PEERS[name].runner(objective, like)
    return runners.minimize_runner(nag_jax.minimize, objective, VARIANTS[name])
