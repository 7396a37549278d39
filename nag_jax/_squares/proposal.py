"""Find the next point from the iterate: one Jacobian, and a few passes of residuals."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from nag_jax._algebra import finite_or_zero
from nag_jax._convergence.state import FEW_PARAMETERS
from nag_jax._records import Precision
from nag_jax._search.box import Box
from nag_jax._search.state import Phase, Search
from nag_jax._squares import handover, roots, scales, tiles
from nag_jax._squares.jacobian import Blocks, value_and_gradient
from nag_jax._squares.model import linearise
from nag_jax._squares.settling import Settled, settle
from nag_jax._squares.subspace import Shape, Subspace
from nag_jax._squares.terms import Term
from nag_jax._trees import select

# From coordinates in the subspace to the point there, and each term's residuals.
Probe = Callable[[Array], tuple[Array, list[Array]]]


class Step(NamedTuple):
    point: Array
    loss: Array
    exact: Array  # Whether the linear model held.
    undamped: Array  # Whether λ hardly shortened the step.
    evals: Array


class Equations(NamedTuple):
    """The method's own part: see the functions of these names in `_methods/nagn.py`."""

    look_ahead: Callable[..., Array]
    damped_step: Callable[..., tuple[Step, Array, Array, Array]]
    next_damping: Callable[..., Array]
    next_streak: Callable[..., Array]


class Problem(NamedTuple):
    terms: list[Term]
    box: Box | None
    precision: Precision
    momentum: Array
    budget: Array | int  # Of evaluations.

    def inside(self, x: Array) -> Array:
        return x if self.box is None else self.box.clip(x)


def propose(
    nagn: Equations, problem: Problem, search: Search, velocity: Array
) -> Search:
    terms, box, precision, momentum, budget = problem
    iterate, memory, info, size = (
        search.iterate,
        search.memory,
        search.info,
        precision.size,
    )
    y = iterate.params + nagn.look_ahead(momentum, memory["streak"]) * velocity
    held = jnp.zeros_like(y, bool)
    if box is not None:
        held = box.holds(iterate.params, search.line.gradient)
        y = jnp.where(held, iterate.params, box.clip(y))

    # Padding each row of J would take a slow pass.
    blocks = [Blocks.of(term, y[:size]) for term in terms]
    n_rows = sum(term.n_rows for term in blocks)
    shape = Shape.of(size, n_rows)
    count = scales.n_tiles(search, shape)
    space = Subspace.drawn(shape, count, info.n_evals, (~held).astype(y.dtype), size)
    model = linearise(blocks, y[:size], space)
    metric = scales.metric(search, model, space)

    def probe(u: Array) -> tuple[Array, list[Array]]:
        x = problem.inside(y + space.lift(u, y))
        return x, [term.values(x) for term in terms]

    def gradient(x: Array) -> tuple[Array, Array, Array]:
        loss, slopes = value_and_gradient(terms, inside := problem.inside(x))
        if box is not None:
            same = box.contains(x) & jnp.all(held == box.blocks(inside, -slopes))
            slopes = jnp.where(same, slopes, jnp.inf)
        return inside, loss, slopes

    no = jnp.array(False)
    end = Settled(no, no, y, model.loss, jnp.int32(0))
    if size <= FEW_PARAMETERS:
        end = settle(model, space, n_rows, y, gradient, precision, budget - 1)
    current = Step(iterate.params, iterate.loss, no, no, 1 + end.evals)
    left = jnp.where(end.proved, 0, budget)
    step, damping, factor, tries = nagn.damped_step(
        model, probe, space.n_tiles, metric, current, left
    )

    gained, squares = step.loss < iterate.loss, tiles.diagonal(model.gram, shape.most)
    extent = jnp.sqrt(jnp.sum(squares * space.project(y[None])[:, 0] ** 2))
    memory = memory | {
        "damping": finite_or_zero(nagn.next_damping(damping, step, iterate.loss)),
        "streak": jnp.where(gained, nagn.next_streak(memory["streak"], step, tries), 0),
        "proposed": jnp.where(
            end.proved, end.loss, jnp.minimum(step.loss, iterate.loss)
        ),
        "trace": finite_or_zero(jnp.sum(squares)),
        "extent": finite_or_zero(extent),
        "tiles": scales.next_tiles(search, space, factor, damping).astype(jnp.int32),
        "settled": end.proved.astype(jnp.int32),
        "columns": metric.columns,
    }
    point, moves = jnp.where(end.proved, end.point, step.point), gained | end.proved
    info = info._replace(
        n_evals=info.n_evals + step.evals, n_restarts=info.n_restarts + ~moves
    )
    search = _aimed(search._replace(info=info, memory=memory), point, moves, box)
    search = handover.yielded_if_due(
        search,
        gained,
        damping < metric.rounding,
        step.exact,
        end.near & ~gained,
        size <= FEW_PARAMETERS,
    )
    if size == n_rows <= FEW_PARAMETERS:
        return _at_any_root(search, problem._replace(budget=budget - step.evals))
    return search


def _aimed(search: Search, point: Array, moves: Array, box: Box | None) -> Search:
    direction = point - search.iterate.params
    if box is not None:  # Going far past a bound reaches it whatever the rounding.
        direction *= jnp.where(box.touches(point), 2, 1)
    line = search.line._replace(
        direction=direction,
        step_size=jnp.ones_like(search.line.step_size),
        phase=jnp.where(moves, Phase.TRIAL, search.line.phase),
    )
    return search._replace(line=line)


def _at_any_root(search: Search, problem: Problem) -> Search:
    """Before ssnaq takes over a square system that is not solved, try Newton."""
    iterate, memory = search.iterate, search.memory
    unsolved = 2 * iterate.loss > problem.precision.params * memory["extent"] ** 2
    budget = jnp.where(unsolved & (memory["leads"] == 0), problem.budget, 0)
    root = roots.newton(
        problem.terms, problem.inside, iterate.params, iterate.loss, budget
    )
    info = search.info._replace(n_evals=search.info.n_evals + root.evals)
    search = search._replace(info=info)
    memory = handover.leading(memory, root.loss) | {"proposed": root.loss}
    found = _aimed(search._replace(memory=memory), root.point, root.found, problem.box)
    return select(root.found, found, search)
