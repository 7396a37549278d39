"""Finish a fit of few parameters, and show at little cost that it ends at a minimum.

Steps x ← x − (JᵀJ)⁻¹∇E(x), with J held fixed, contract only where the Hessian is
positive definite. So they are taken until rounding hides them, and must then find their
way back from a seeded displacement. Where either fails, the shared test decides.
Lengths are those of the change in the residuals.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from nag_jax._algebra import norms
from nag_jax._convergence.directions import seeded
from nag_jax._lanes import in_due_lanes
from nag_jax._records import Precision
from nag_jax._squares import tiles
from nag_jax._squares.model import Linear
from nag_jax._squares.subspace import Subspace

_IN_REACH = 2  # Standard errors of the fit: from here a new Jacobian seldom pays.
_MOST_PER_ROW = 1 / 16  # Parameters. It keeps that reach within half the residuals.
_NEAR = 1e-3  # Of the residuals' length: from here it gains nothing.
_ROUNDINGS = 0.5  # Of the parameters: the nearest floats are about so far away.
_HOME = 8  # Times that distance. Two ends of the steps differ by both their errors.
_REACH = 1e4  # In roundings: far above them, and far below any nonlinearity.
_SLOWEST = 0.7  # A slower contraction is better left to ssnaq.
_SLOWEST_IF_FAR = 0.15  # Or to a new Jacobian.


class Settled(NamedTuple):
    near: Array  # Whether the steps were tried where no new Jacobian could help.
    proved: Array
    point: Array
    loss: Array
    evals: Array


class _Loop(NamedTuple):
    x: Array
    home: Array  # Where the steps ended, before the displacement.
    loss: Array  # There.
    offset: Array  # From there.
    last: Array  # The length of the step before.
    returning: Array
    done: Array
    proved: Array
    evals: Array


def settle(
    model: Linear,
    space: Subspace,
    n_rows: int,
    start: Array,
    gradient: Callable[[Array], tuple[Array, Array, Array]],
    precision: Precision,
    budget: Array | int,
) -> Settled:
    """`gradient(x)` gives the nearest point that is allowed, and E and ∇E there."""
    diagonal = tiles.diagonal(model.gram, 1)
    held = (space.weights == 0)[None].astype(start.dtype)
    factor = tiles.cholesky(model.gram, held, 1, model.gram)
    whitened = tiles.whiten(factor, model.gradient, 1)
    length = jnp.sqrt(2 * model.loss)
    spacing, eps = (precision.each * start)[: space.size], precision.loss
    first, rounding = norms(whitened[0], jnp.sqrt(diagonal[0]) * spacing)
    floor = _ROUNDINGS * rounding + eps**0.75 * length
    reach = floor * min(precision.params**-0.4, _REACH)
    nearby = _NEAR * length + reach
    near = first <= nearby
    # A step of one standard error in each direction has this share of that length.
    share = min(space.size / n_rows, _MOST_PER_ROW) ** 0.5
    tried = near | (first <= _IN_REACH * share * length)
    tried &= reach > _HOME**2 * floor  # Or the way back would show nothing.
    push = seeded(jnp.int32(0), diagonal[0], space.size)[None] * (1 - held)
    push *= reach / jnp.maximum(norms(push[0])[0], 1 / 2)

    def move(x: Array, step: Array) -> Array:
        return x + space.lift(tiles.unwhiten(factor, step, 1), x)

    def turn(loop: _Loop) -> _Loop:
        x, loss, slopes = gradient(loop.x)
        step = -tiles.whiten(factor, space.project(slopes[None])[:, 0], 1)
        offset = loop.offset + step
        size, distance = norms(step[0], offset[0])
        arrived = ~loop.returning & (size <= floor)
        proved = loop.returning & (distance <= _HOME * floor)
        x, evals = move(x, step), loop.evals + 1
        slowest = jnp.where(size > nearby, _SLOWEST_IF_FAR, _SLOWEST)
        done = proved | ~(arrived | (size < slowest * loop.last)) | (evals >= budget)
        return _Loop(
            x=jnp.where(arrived, move(x, push), x),
            home=jnp.where(arrived, x, loop.home),
            loss=jnp.where(arrived, loss, loop.loss),
            offset=jnp.where(arrived, push, offset),
            last=jnp.where(arrived, jnp.inf, size),
            returning=loop.returning | arrived,
            done=done,
            proved=proved,
            evals=evals,
        )

    def steps(loop: _Loop) -> _Loop:
        return lax.while_loop(lambda loop: ~loop.done, turn, loop)

    no, idle = jnp.array(False), ~tried | (budget < 1)
    loop = _Loop(
        move(start, -whitened),
        start,
        model.loss,
        push,
        first,
        no,
        idle,
        no,
        jnp.int32(0),
    )
    loop = in_due_lanes(~idle, steps, loop)
    return Settled(tried & near, loop.proved, loop.home, loop.loss, loop.evals)
