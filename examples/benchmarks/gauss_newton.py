"""The Gauss-Newton peers, each with a Jacobian that costs one gradient per sample.

For all of them a trial step counts as one evaluation, with or without a new Jacobian.
Each keeps its default damping, as the alternatives were no better over the tuning
problems. Where no linear solver is best on all of those, both leaders are peers.
"""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

from examples.benchmarks import peers
from examples.benchmarks.peers import Carry, Objective, Stepper
from examples.benchmarks.runners import UNLIMITED, HostLog, Run, Runner

# Each size of sketch is compiled apart, so the default of 25 sizes is slow to start.
_SKETCH_SIZES = (50, 100, 200, 500)


def nlls_gram(objective: Objective, like: Array) -> Stepper:
    """Levenberg-Marquardt with geodesic acceleration, on the smaller Gram matrix."""
    from nlls_gram import LevenbergMarquardt, vmap_rows

    del like
    terms = objective.terms
    assert terms is not None
    solver = LevenbergMarquardt(lambda x: terms.residuals(x, vmap_rows))

    def step(carry: Carry) -> tuple[Carry, Array]:
        params, state, info = solver.update(carry.params, carry.state)
        return Carry(params, state, carry.evals + 1), info.loss

    return Stepper(lambda x: Carry(x, solver.init(x), jnp.int32(0)), step)


def randngd(objective: Objective, like: Array, sketched: bool = False) -> Stepper:
    """Natural gradient descent with a backtracking line search.

    It solves by Cholesky or, if `sketched`, by conjugate gradients with a Nyström
    preconditioner, which is quicker where the Gram matrix has a low rank.
    """
    # Importing the package would otherwise turn x64 on for the whole process.
    os.environ["RANDNGD_ENABLE_X64"] = "0"
    from randngd import NGDFull, NystromNGD, metrics, ngd_solver

    terms = objective.terms
    assert terms is not None
    # The loss has no factor of one half, so its Gauss-Newton matrix is 2 JᵀJ.
    weighted = [(terms.fun[name], terms.data[name], 2) for name in terms.fun]
    if sketched:
        sizes = tuple(sorted({min(size, like.size) for size in _SKETCH_SIZES}))
        metric = metrics.gauss_newton(weighted, like)
        solve = NystromNGD(metric, ell_max=sizes[-1], ell_levels=sizes)
    else:
        solve = NGDFull(metrics.gauss_newton(weighted, like, representation="full"))
    return peers.minimiser(ngd_solver(solve), objective, like)


def scipy_least_squares(objective: Objective, like: Array, **options: Any) -> Runner:
    """SciPy with jitted residuals and Jacobian. No tolerance stops it early."""
    del like
    assert objective.terms is not None
    residuals = jax.jit(objective.terms.residuals)
    jacobian = jax.jit(objective.terms.jacobian)
    # One tolerance must be on; this one ends only steps that change nothing.
    options = {"ftol": None, "gtol": None, "xtol": np.finfo(float).eps, **options}

    def run(start: Array, *, seconds: float = math.inf, evals: int = UNLIMITED) -> Run:
        def evaluate(point: np.ndarray) -> np.ndarray:
            point = point.astype(start.dtype)
            values = np.asarray(residuals(point), float)
            log.note(point, values @ values)
            return values

        def differentiate(point: np.ndarray) -> np.ndarray:
            return np.asarray(jacobian(point.astype(start.dtype)), float)

        first, log = np.asarray(start).astype(float), HostLog(seconds, evals)
        return log.follow(
            lambda: scipy.optimize.least_squares(
                evaluate, first, differentiate, max_nfev=UNLIMITED, **options
            )
        )

    return run
