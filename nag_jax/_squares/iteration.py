"""One Gauss-Newton iteration on the state that it shares with ssnaq."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nag_jax._convergence.state import FEW_PARAMETERS
from nag_jax._records import Evaluation, Precision
from nag_jax._search.box import Box
from nag_jax._search.classify import plausible_noise
from nag_jax._search.iteration import requested
from nag_jax._search.measure import measure
from nag_jax._search.state import Phase, Search, largest
from nag_jax._squares.proposal import Equations, Problem, propose
from nag_jax._status import FIRST_STOP, Status
from nag_jax._trees import first_match, select

_LEAST_EVALS = 4  # The point received, a Jacobian, a trial, and its acceptance.
_RISE_IF_SPOILT = 12  # Of λ, which has already fallen for that step.
_ROUNDINGS = 4  # Between the point that was proposed and the `params` that come back.


def init(dtype: DTypeLike, size: int) -> dict[str, Array]:
    numbers = (
        "damping",  # λ, or zero before the first Jacobian.
        "streak",  # Of steps since momentum was last dropped.
        "proposed",  # The loss at the point that is out.
        "mark",  # The loss at the start of this window.
        "trace",  # Of JᵀJ.
        "extent",  # How far the residuals would move if each parameter doubled.
        "handover",  # The loss when the lead last changed, or zero after a fresh start.
    )
    counters = (
        "tiles",  # Of the subspace.
        "age",  # Iterations in this window.
        "windows",  # That have passed.
        "failures",
        "returns",  # From ssnaq.
        "settled",  # Whether the point that is out is known to be a minimum.
    )
    memory = dict.fromkeys(numbers, jnp.zeros((), dtype))
    memory |= dict.fromkeys(counters, jnp.int32(0))
    columns = jnp.zeros(size if size <= FEW_PARAMETERS else 1, dtype)
    return memory | {"leads": jnp.int32(1), "columns": columns}


def advance(
    nagn: Equations, problem: Problem, search: Search, evaluation: Evaluation
) -> Search:
    """Accept or refuse the point received, and then find the next one."""
    before = search.iterate.params
    curvature, search = search.curvature, search._replace(curvature=None)
    search = _receive(search, evaluation, problem.precision, problem.box)
    due = (search.info.status < FIRST_STOP) & (problem.budget >= _LEAST_EVALS)
    due &= search.iterate.loss < largest(before.dtype)
    # Under vmap, other lanes take the turn too, and must not prolong its loops.
    problem = problem._replace(budget=jnp.where(due, problem.budget - 2, 0))

    def turn(_: Array, search: Search) -> Search:
        return propose(nagn, problem, search, search.iterate.params - before)

    search = lax.fori_loop(0, due.astype(jnp.int32), turn, search)
    return search._replace(curvature=curvature)


def _receive(
    search: Search, evaluation: Evaluation, precision: Precision, box: Box | None
) -> Search:
    old, line, guards, info = search[:4]
    memory, returns = search.memory, line.returns_to_iterate
    wanted, gradient = requested(search, box), evaluation.gradient
    if box is not None:
        evaluation = box.received(search, wanted, evaluation, precision)
        gradient = box.projected(evaluation.params, gradient)
        evaluation = box.with_held_zeroed(evaluation)
    loss, trial = evaluation.loss, measure(search, evaluation, precision, gradient)

    # Where the point is the one asked for, another loss means other data.
    sizes = jnp.maximum(jnp.abs(wanted), jnp.abs(line.origin))
    arrived = jnp.all(
        jnp.abs(evaluation.params - wanted) <= _ROUNDINGS * precision.each * sizes
    )
    rounding = _ROUNDINGS**2 * precision.params * memory["extent"]
    noise = plausible_noise(search, precision) + precision.loss**0.5 * loss
    noise += rounding * (jnp.sqrt(2 * loss) + rounding)
    expected = jnp.where(returns, old.loss, memory["proposed"])
    first = line.phase == Phase.START
    new = first | evaluation.loss_changed
    new |= arrived & (jnp.abs(loss - expected) > noise)
    settled = (memory["settled"] != 0) & arrived & ~new
    adopted = trial.finite & (new | returns | settled | (loss < old.loss))
    # A later link, such as a projection, has spoilt the step.
    spoilt = ~adopted & ~returns

    iterate = select(adopted, trial.as_iterate(evaluation, old.units), old)
    endings = [
        (~trial.finite & returns, Status.NON_FINITE),
        (settled & adopted, Status.CONVERGED),
    ]
    status = first_match(endings, Status.RUNNING)
    memory = memory | {
        "streak": jnp.where(adopted & ~new, memory["streak"], 0),
        "damping": jnp.where(
            spoilt, _RISE_IF_SPOILT * memory["damping"], memory["damping"]
        ),
        "mark": jnp.where(new, iterate.loss, memory["mark"]),
        "age": jnp.where(new, 0, memory["age"]),
        "settled": jnp.int32(0),
        "leads": (status != Status.CONVERGED).astype(jnp.int32),
    }
    return search._replace(
        iterate=iterate,
        line=line._replace(
            origin=iterate.params,
            gradient=jnp.where(adopted, gradient, line.gradient),
            loss=iterate.loss,
            phase=jnp.where(first & ~adopted, line.phase, Phase.REFRESH),
        ),
        safeguards=trial.as_start(guards, loss, first & adopted)._replace(
            best_loss=iterate.loss,
            best_steepness=iterate.steepness,
        ),
        info=info._replace(
            n_iters=info.n_iters + (adopted & ~returns),
            n_evals=info.n_evals + 1,
            status=status,
            adopted=adopted,
        ),
        memory=memory,
    )
