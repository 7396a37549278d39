"""Differentiate a solution by the implicit function theorem.

At a minimum the gradient g vanishes on the free parameters, for any values θ that the
loss reads. So ẋ = −H⁻¹ġ there, for their Hessian H and the change ġ that θ̇ makes. A
parameter that a bound holds moves with that bound.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nag_jax._algebra import finite_or_zero
from nag_jax._backend import dot
from nag_jax._convergence.directions import seeded
from nag_jax._optax.bounded import as_box
from nag_jax._optax.layout import Layout
from nag_jax._search.box import Box
from nag_jax._solve.compiled import own_settings
from nag_jax._solve.loop import Carry
from nag_jax._solve.signals import Point
from nag_jax._solve.task import Limits, Task
from nag_jax._squares.jacobian import with_jacobian
from nag_jax._status import Status
from nag_jax._trees import Tree, is_traced

_LARGEST_DENSE = 1024  # Beyond this, conjugate gradients need less than H does.
_ROUNDINGS = 4  # For each parameter, added to H's diagonal so that its factor exists.
_CLEAR = 100  # Times that shift: a smaller eigenvalue is taken for zero.
_STEADY = 0.1  # H may change by this share over the step that is left to the minimum.
_STEPS_PER_PARAMETER = 4  # Rounding makes conjugate gradients take more than one.


class Found(NamedTuple):
    """What the run found, with no derivatives."""

    point: Point
    drop: Array  # Of the loss, since the start.
    tested: Array  # Whether the test of convergence took the point for a minimum.


def without_derivatives[T](tree: T) -> T:
    def stopped(leaf: Any) -> Any:
        return lax.stop_gradient(leaf) if is_traced(leaf) else leaf

    return jax.tree.map(stopped, tree)


def attached(task: Task, others: Tree, limits: Limits, carry: Carry) -> Carry:
    """`carry`, with a best point that has the derivatives of a solution."""
    best = carry.state.best
    tested = (carry.status == Status.CONVERGED) & (not task.monitored)
    if limits.gtol is not None:
        tested &= best.grad_norm > limits.gtol
    drop = jnp.maximum(finite_or_zero(carry.stall.first_loss - best.value), 0)
    task = dataclasses.replace(task, monitor=None)
    params, value, aux = solution(task, others, Found(best, drop, tested))
    best = best._replace(params=params, value=value, aux=aux)
    return carry._replace(state=carry.state._replace(best=best))


@jax.custom_jvp
def solution(task: Task, others: Tree, found: Found) -> tuple[Tree, Array, Tree]:
    """The parameters, loss and aux. `others`, such as the start, move no minimum."""
    return found.point.params, found.point.value, found.point.aux


@solution.defjvp
@own_settings()
def _solution_jvp(primals: Any, tangents: Any) -> Any:
    (task, _, found), (task_dot, others_dot, _) = primals, tangents
    params, value, aux = solution(*primals)
    layout = Layout.of(params)
    x = layout.ravel(params)

    def outputs(task: Task, x: Array) -> tuple[Array, Tree]:
        loss, aux = task.exact_loss(layout.unflatten(x))
        return loss.astype(value.dtype), aux

    def gradient(task: Task, x: Array) -> Array:
        return with_jacobian(lambda x, _: outputs(task, x)[0][None], x, None)[0][0]

    def sides(task: Task) -> Box:
        open_side = jnp.full_like(x, jnp.inf)
        return as_box(task.bounds, params, x) or Box(-open_side, open_side)

    box, (lower_dot, upper_dot) = jax.jvp(sides, (task,), (task_dot,))
    g, (lower, upper) = gradient(task, x), box
    below, above = (x <= lower) & (g >= 0), (x >= upper) & (g < 0)
    hessian = _Hessian.of(lambda x: gradient(task, x), x, ~(below | above))
    stationary, determined = _validity(
        hessian,
        lambda x: gradient(task, box.clip(x)),
        x,
        g,
        box.touches(x) & (lower < upper),
        found,
    )

    # A zero that depends on `others`, so that their derivatives can be NaN too.
    floats = [t for t in jax.tree.leaves(others_dot) if t.dtype != jax.float0]
    zero = sum((0 * jnp.sum(t).real.astype(x.dtype) for t in floats), 0 * lower_dot[0])
    held_dot = jnp.where(below, lower_dot, jnp.where(above, upper_dot, zero))
    g_dot = jax.jvp(gradient, (task, x), (task_dot, held_dot))[1]
    x_dot = held_dot - hessian.solve(jnp.where(hessian.free, g_dot, 0))
    x_dot *= jnp.where(stationary & determined, 1, jnp.nan).astype(x.dtype)

    # The loss is level along the free parameters, so it needs no ẋ there.
    value_dot = jax.jvp(lambda *a: outputs(*a)[0], (task, x), (task_dot, held_dot))[1]
    value_dot *= jnp.where(stationary, 1, jnp.nan).astype(value.dtype)
    aux_dot = jax.jvp(lambda *a: outputs(*a)[1], (task, x), (task_dot, x_dot))[1]
    return (params, value, aux), (layout.unflatten(x_dot), value_dot, aux_dot)


@dataclasses.dataclass(frozen=True)
class _Hessian:
    times: Callable[[Array], Array]  # Of all parameters.
    free: Array
    invert: Callable[[Array], Array]  # On the free ones; NaN where it fails.
    regular: Array

    @classmethod
    def of(cls, gradient: Callable[[Array], Array], x: Array, free: Array) -> _Hessian:
        random = jnp.where(free, seeded(jnp.int32(0), x, x.size), 0)
        eps = float(jnp.finfo(x.dtype).eps)
        if x.size > _LARGEST_DENSE:
            times = jax.linearize(gradient, x)[1]
            invert = _conjugate_gradients(_restricted(times, free), eps)
            # They cannot solve for a random vector where H is singular.
            return cls(times, free, invert, jnp.isfinite(invert(random)).all())

        matrix = with_jacobian(lambda x, _: gradient(x), x, None)[0]
        diagonal = jnp.diagonal(matrix)
        scales = lax.stop_gradient(
            jnp.where(free & (diagonal > 0), diagonal, 1) ** -0.5
        )
        scaled = jnp.where(
            free[:, None] & free[None], scales[:, None] * matrix * scales[None], 0
        )
        shift = _ROUNDINGS * eps * x.size**0.5
        scaled = lax.stop_gradient(scaled) + jnp.diag(jnp.where(free, shift, 1))
        factor = jnp.linalg.cholesky(scaled), True

        def by_factor(b: Array) -> Array:
            return scales * jax.scipy.linalg.cho_solve(factor, scales * b)

        # Two steps of inverse iteration find the smallest eigenvalue well enough.
        once = jax.scipy.linalg.cho_solve(factor, random)
        twice = jax.scipy.linalg.cho_solve(factor, once)
        regular = _CLEAR * shift * jnp.linalg.norm(twice) <= jnp.linalg.norm(once)
        return cls(lambda v: dot(matrix, v), free, by_factor, regular)

    def solve(self, b: Array) -> Array:
        def refined(times: Callable[[Array], Array], b: Array) -> Array:
            x = self.invert(b)
            return x if b.size > _LARGEST_DENSE else x + self.invert(b - times(x))

        times = _restricted(self.times, self.free)
        return lax.custom_linear_solve(times, b, refined, symmetric=True)


def _restricted(
    times: Callable[[Array], Array], free: Array
) -> Callable[[Array], Array]:
    """H on the free parameters, and I on the others."""
    return lambda v: jnp.where(free, times(jnp.where(free, v, 0)), v)


def _conjugate_gradients(
    times: Callable[[Array], Array], eps: float
) -> Callable[[Array], Array]:
    def invert(b: Array) -> Array:
        steps = _STEPS_PER_PARAMETER * b.size
        x, _ = jax.scipy.sparse.linalg.cg(times, b, tol=eps**0.75, maxiter=steps)
        solved = jnp.linalg.norm(times(x) - b) <= eps**0.5 * jnp.linalg.norm(b)
        return jnp.where(solved, x, jnp.nan)

    return invert


def _validity(
    hessian: _Hessian,
    gradient: Callable[[Array], Array],
    x: Array,
    g: Array,
    on_bound: Array,
    found: Found,
) -> tuple[Array, Array]:
    """Whether the point is stationary, and whether a nearby problem has one near it."""
    eps, loss = float(jnp.finfo(x.dtype).eps), jnp.abs(found.point.value)
    shaken = x * seeded(jnp.int32(1), x, x.size)
    response = hessian.times(shaken)  # As large as the terms that cancel in g.
    energy = jnp.sum(jnp.abs(shaken * response))

    step = -hessian.invert(jnp.where(hessian.free, g, 0))
    left = -jnp.sum(g * step)
    unseen = eps**1.2 * energy + eps**1.5 * (loss + found.drop)
    # The test has measured the noise, which may be far above the rounding.
    unseen += jnp.where(found.tested, eps**0.5 * loss + _CLEAR * eps * energy, 0)

    # At the minimum of x⁴, H is only what rounding has left of it.
    further = with_jacobian(
        lambda t, _: gradient(x + t * step), jnp.ones(1, x.dtype), None
    )
    steady = jnp.abs(jnp.sum(step * further[0][:, 0]) - left) <= _STEADY * left
    steady |= left <= eps**2 * (_CLEAR * energy + loss)
    # With no gradient to hold it, a parameter may leave its bound on one side only.
    loose = jnp.any(on_bound & (jnp.abs(g) <= eps**0.6 * jnp.abs(response)))
    return left <= unseen, hessian.regular & steady & ~loose
