"""Train one network with one method, under the protocol's stopping rules."""

import time
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from examples.paper import methods, network, problems
from examples.paper.protocol import GTOL
from nag_jax import Result, Status, minimize

LIMIT = "ITERATION_LIMIT"


class Job(NamedTuple):
    problem: int
    method: str
    start: int
    max_iters: int


class Run(NamedTuple):
    """A finished job. `curve` is the training error after each of `curve_evals`."""

    train_error: float
    test_error: float
    iterations: int
    evaluations: int
    seconds: float
    ending: str
    weights: list[float]
    curve_evals: list[int]
    curve: list[float]


Runs = dict[str, list[Run]]  # Each method's runs on one problem.


def train(job: Job) -> Run:
    problem, optimizer = problems.load(job.problem), methods.optimizer(job.method)
    weights = network.initial_weights(job.start, problem.sizes)
    data = tuple(map(jnp.asarray, problem.scaled(problem.train)))

    _descend(weights, optimizer, data, 2)  # Keeps compilation out of the timing.
    began = time.perf_counter()
    legs = _descend(weights, optimizer, data, job.max_iters)
    seconds = time.perf_counter() - began

    evaluations, curve_evals, curve = 0, [], []
    for leg in legs:
        curve_evals += (evaluations + leg.history.evals).tolist()
        curve += leg.history.loss.tolist()
        evaluations += leg.n_evals
    last = legs[-1]
    return Run(
        train_error=float(last.value),
        test_error=float(network.error(last.params, *problem.scaled(problem.test))),
        iterations=sum(leg.n_iters for leg in legs),
        evaluations=evaluations,
        seconds=seconds,
        ending=LIMIT if last.status == Status.MAX_EVALS else last.status.name,
        weights=last.params.tolist(),
        curve_evals=curve_evals,
        curve=curve,
    )


def _descend(
    weights: Array,
    optimizer: optax.GradientTransformation,
    data: tuple[Array, ...],
    iterations: int,
) -> list[Result]:
    """Resume `minimize` until it stops by itself or has made exactly `iterations`."""
    legs: list[Result] = []
    while iterations > 0:
        # An iteration costs at least one evaluation, so this budget cannot overshoot.
        leg = minimize(
            network.error,
            weights,
            optimizer,
            args=data,
            max_evals=iterations,
            gtol=GTOL,
            progress=False,
            state=legs[-1].state if legs else None,
        )
        if leg.status == Status.INTERRUPTED:
            raise KeyboardInterrupt
        legs.append(leg)
        iterations -= leg.n_iters
        if leg.status != Status.MAX_EVALS:
            break
    return legs
