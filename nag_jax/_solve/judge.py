"""Run the test of convergence for an optimizer that has none of its own.

The optimizer keeps the search. The test moves its point only to leave a saddle, or by
steps too small to show in the loss.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from nag_jax._convergence import stages
from nag_jax._convergence.state import Model, Run, Test, Verdict, empty_basis
from nag_jax._optax.layout import Layout, automatically
from nag_jax._records import Evaluation, blank
from nag_jax._solve.signals import Point, Stall, gradient_norm
from nag_jax._solve.task import Task, evaluate
from nag_jax._status import Status
from nag_jax._trees import Tree, first_match, in_any_lane, select

_UNSEEN = 16  # Roundings and noise, below which the optimizer could see no gain.
_SLOW_STEPS = 1e4  # A first-order step rounds to nothing this far above the rounding.


class _Loop(NamedTuple):
    test: Test
    model: Model
    best: Point
    evals: Array
    polished: Array  # The gain of Newton's steps.


def movable(
    optimizer: optax.GradientTransformationExtraArgs,
    state: optax.OptState,
    params: Tree,
    grad: Tree,
) -> Tree:
    """Where the optimizer follows the gradient: not at a frozen leaf or a bound."""
    signs = jax.tree.map(lambda g: jnp.where(g == 0, 1, jnp.sign(g)), grad)

    def plane(point: Tree) -> Array:
        return jnp.real(optax.tree.vdot(signs, optax.tree.sub(point, params)))

    keywords = {"value": plane(params), "grad": signs, "value_fn": plane}

    # A stall can leave the state without a step, and a schedule can begin at zero.
    def turn(index: Array, free: Tree) -> Tree:
        either = select(index == 0, state, optimizer.init(params))
        updates = optimizer.update(signs, either, params, **keywords)[0]
        return jax.tree.map(lambda x, update: x | (update != 0), free, updates)

    return lax.fori_loop(0, 2, turn, optax.tree.zeros_like(params, bool))


def judge(
    task: Task,
    optimizer: optax.GradientTransformationExtraArgs,
    state: optax.OptState,
    start: Point,
    stall: Stall,
    budget: Array,
) -> tuple[Array, Point, Array]:
    """The status at `start.params`, the point to go on from, and the evaluations."""
    layout = Layout.of(start.params)
    like = jax.ShapeDtypeStruct((layout.size,), layout.dtype)
    origin = layout.flatten(start.params, like)
    value, aux, grad = evaluate(task, start.params)
    precision, dtype = layout.precision(origin, value), start.value.dtype
    start = Point(
        start.params, value.astype(dtype), gradient_norm(grad, dtype), aux, start.score
    )
    free = movable(optimizer, state, start.params, grad)
    # A complex parameter is free in both of its parts.
    free = jax.tree.map(
        lambda m, x: m * (1 + 1j if jnp.iscomplexobj(x) else 1), free, grad
    )
    free = layout.flatten(free, like) != 0
    at_rest = ~jnp.any(free)
    first_live = jnp.where(jnp.sum(free) < layout.size, 0, stall.first_live)
    free |= at_rest

    def turn(loop: _Loop) -> _Loop:
        test, model, best = loop[:3]
        begins = test.verdict == Verdict.CLOSER
        here, loss = layout.flatten(best.params, like), best.value.astype(like.dtype)
        wanted = jnp.where(begins, here, model.origin + model.direction)
        params = layout.unflatten(jnp.where(free, wanted, origin))
        value, aux, grad = evaluate(task, params)
        gradient, no = jnp.where(free, layout.flatten(grad, like), 0), jnp.array(False)
        # To the test, a parameter that is not free is one that the loss ignores.
        received = jnp.where(free, layout.flatten(params, like), wanted)
        seen = Evaluation(received, value.astype(like.dtype), gradient, no, ~no)
        first = stall.first_loss.astype(like.dtype)
        run = Run(
            params=here,
            loss=loss,
            first_loss=first,
            first_live=first_live,
            typical=jnp.ones_like(here),
            routine=no,
            grew=loss < first,
            lenient=~no,
            mismatch=no,
        )
        test, model, better = stages.take(test, model, seen, begins, run, precision)
        point = Point(
            params, value.astype(dtype), gradient_norm(grad, dtype), aux, start.score
        )
        polished = jnp.where(test.stepped & better, test.predicted, 0) + loop.polished
        new = _Loop(test, model, select(better, point, best), loop.evals + 1, polished)
        return select(unfinished(loop), new, loop)

    def unfinished(loop: _Loop) -> Array:
        verdict = loop.test.verdict
        return (loop.evals < budget) & (
            (verdict == Verdict.PENDING) | (verdict == Verdict.CLOSER)
        )

    zero, most = jnp.zeros((), like.dtype), jnp.finfo(like.dtype).max
    test = blank(Test, origin, verdict=Verdict.CLOSER, predicted=most)
    model = Model(origin, origin, origin, zero, empty_basis(layout.size, like.dtype))
    loop = _Loop(test, model, start, jnp.int32(1), zero)
    loop = automatically(
        lambda loop: lax.while_loop(lambda x: in_any_lane(unfinished(x)), turn, loop),
        loop,
    )(loop)

    test = loop.test
    unseen = _UNSEEN * test.noise + _SLOW_STEPS * test.rounding
    converged = (test.verdict == Verdict.MINIMUM) & (loop.polished <= unseen)
    escaped = (test.gained > 0) & (test.falling | test.flat) & ~at_rest
    in_order = [
        (unfinished(loop._replace(evals=budget - 1)), Status.MAX_EVALS),
        (test.verdict == Verdict.DIVERGED, Status.UNBOUNDED),
        (test.verdict == Verdict.PLATEAU, Status.PLATEAU),
        (converged, Status.CONVERGED),
        (escaped, Status.RUNNING),
    ]
    status = first_match(in_order, Status.STALLED)
    return status, select(converged | escaped, loop.best, start), loop.evals
