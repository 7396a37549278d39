"""Run a JAX peer, a SciPy method or one of ours until its time or evaluations end."""

import contextlib
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

from examples.benchmarks.peers import Carry, Objective, Stepper

UNLIMITED = 2**30
_MAX_CHUNK = 1024
# Halving a step this many times takes any float64 to zero, so no search is still alive.
_STUCK_EVALS = 2200


class Run(NamedTuple):
    """Losses in the order found, and a way to get the best point within the budget."""

    seconds: np.ndarray
    loss: np.ndarray
    best_params: Callable[[], Array]


class Runner(Protocol):
    """Runs from one start. Compiles on its first call, so time only later ones."""

    def __call__(
        self, start: Array, *, seconds: float = math.inf, evals: int = UNLIMITED
    ) -> Run: ...


class _Loop(NamedTuple):
    carry: Carry
    best_loss: Array
    best_params: Array


def _compile_loop(stepper: Stepper) -> tuple[Callable, Callable]:
    def strongly_typed(tree: Any) -> Any:
        # A weak type that turns strong after one chunk would compile the next again.
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)

    def init(start: Array) -> _Loop:
        return strongly_typed(_Loop(stepper.init(start), jnp.inf, start))

    def chunk(loop: _Loop, steps: Array, max_evals: Array) -> tuple:
        def unfinished(state: tuple) -> Array:
            loop, done, _ = state
            return (done < steps) & (loop.carry.evals < max_evals)

        def advance(state: tuple) -> tuple:
            loop, done, log = state
            carry, loss = stepper.step(loop.carry)
            better = loss < loop.best_loss
            loop = _Loop(
                carry,
                jnp.where(better, loss, loop.best_loss),
                jnp.where(better, carry.params, loop.best_params),
            )
            return loop, done + 1, log.at[done].set(jnp.hstack([carry.evals, loss]))

        log = jnp.zeros((_MAX_CHUNK, 2), float)
        return strongly_typed(jax.lax.while_loop(unfinished, advance, (loop, 0, log)))

    # Donation spares a dense peer one copy of its matrix per chunk.
    return jax.jit(init), jax.jit(chunk, donate_argnums=0)


def stepper_runner(stepper: Stepper) -> Runner:
    """Compiled chunks of steps. The clock stands still for bookkeeping between them."""
    init, chunk = _compile_loop(stepper)

    def run(start: Array, *, seconds: float = math.inf, evals: int = UNLIMITED) -> Run:
        began = perf_counter()
        loop = jax.block_until_ready(init(start))
        elapsed = perf_counter() - began
        times, losses = [np.empty(0)], [np.empty(0)]
        best = params = np.asarray(start)
        steps, used, last_moved = 1, 0, 0
        while elapsed < 0.995 * seconds and used < evals:
            began = perf_counter()
            loop, done, log = jax.block_until_ready(chunk(loop, steps, evals))
            took = perf_counter() - began

            counts, values = np.asarray(log)[: int(done)].T
            stamps = np.interp(counts, [used, counts[-1]], [elapsed, elapsed + took])
            times.append(stamps[counts <= evals])
            losses.append(values[counts <= evals])
            elapsed, used = elapsed + took, int(counts[-1])
            if elapsed <= seconds:
                best = np.array(loop.best_params)

            previous, params = params, np.array(loop.carry.params)
            if not np.array_equal(previous, params):
                last_moved = used
            if not np.isfinite(params).all() or used - last_moved > _STUCK_EVALS:
                break
            # Chunks shrink towards the end, so that the last one ends near the budget.
            aim = min(seconds / 10, max(seconds - elapsed, 0) / 2)
            steps = int(np.clip(aim * len(counts) / took, 1, _MAX_CHUNK))
        return Run(np.hstack(times), np.hstack(losses), lambda: jnp.asarray(best))

    return run


class _BudgetSpent(Exception):
    pass


def scipy_runner(objective: Objective, method: str, **options: float) -> Runner:
    """SciPy with a jitted gradient. Every evaluation counts, accepted or not."""
    value_and_grad = jax.jit(jax.value_and_grad(objective.loss))

    def run(start: Array, *, seconds: float = math.inf, evals: int = UNLIMITED) -> Run:
        times, losses = [], []
        best_loss, best = math.inf, np.asarray(start)

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best_loss, best
            point = point.astype(start.dtype)
            value, grad = value_and_grad(point)
            value, grad = float(value), np.asarray(grad).astype(float)
            elapsed = perf_counter() - began
            if elapsed > seconds or len(losses) == evals:
                raise _BudgetSpent
            times.append(elapsed)
            losses.append(value)
            if value < best_loss:
                best_loss, best = value, point
            return value, grad

        with contextlib.suppress(_BudgetSpent), np.errstate(all="ignore"):
            began = perf_counter()
            scipy.optimize.minimize(
                evaluate,
                np.asarray(start).astype(float),
                jac=True,
                method=method,
                options={"gtol": 0, "maxiter": UNLIMITED, **options},
            )
        return Run(np.array(times), np.array(losses), lambda: jnp.asarray(best))

    return run


def minimize_runner(minimize: Callable, objective: Objective, optimizer: Any) -> Runner:
    """Ours, through the public driver, all of whose overhead is on the clock."""

    def timed(start: Array, evals: int, seconds: float = math.inf) -> tuple[Any, dict]:
        clock = {}  # Evaluations so far: seconds so far.

        def callback(result: Any) -> bool:
            count = int(result.n_evals)
            clock[count] = perf_counter() - began
            return clock[count] >= seconds

        began = perf_counter()
        result = minimize(
            objective.loss,
            start,
            optimizer,
            max_evals=evals,
            progress=False,
            callback=callback,
        )
        count = int(result.n_evals)
        clock[count] = perf_counter() - began
        return result, clock

    def run(start: Array, *, seconds: float = math.inf, evals: int = UNLIMITED) -> Run:
        # Without this reading, the fixed cost of a call would be spread over the first
        # chunk, and early losses would be dated too soon.
        _, shortest = timed(start, 1)
        result, clock = timed(start, evals, seconds)
        counts, readings = np.array(sorted((shortest | clock).items())).T
        readings = np.maximum.accumulate(readings)
        logged = np.append(result.history.evals, counts[-1])
        losses = np.append(result.history.loss, result.value)

        def best_params() -> Array:
            if readings[-1] <= seconds:
                return result.params
            # The run ended with a chunk, past the budget: replay the part within it.
            return timed(start, int(np.interp(seconds, readings, counts)))[0].params

        return Run(np.interp(logged, counts, readings), losses, best_params)

    return run
