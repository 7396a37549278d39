"""Nesterov-accelerated Gauss-Newton, for E = ½‖r‖².

From the iterate w, its last step v and the damping λ, an iteration is

    y = w + tv with t ≤ μ,   r and J at y              `look_ahead`
    u₀ = 0,   A = JᵀJ + λD                             `damped_step`
    uₖ₊₁ = uₖ − A⁻¹(Jᵀr(y + uₖ) + λDuₖ)                `corrected_step`
    w' = the best y + uₖ if it is below E(w)
    λ' = λ/2 if so, and else 6λ                        `next_damping`

u₁ is Levenberg and Marquardt's step. The later ones follow the bend of the valley, and
need no new Jacobian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from nag_jax._curvature.interface import Secant
from nag_jax._methods.ssnaq import Ssnaq
from nag_jax._optax import squares
from nag_jax._optax.adapter import MemorySize, transformation
from nag_jax._search.method import Outcome, Plan, Search, Trial
from nag_jax._squares import iteration, tiles
from nag_jax._squares.model import Linear
from nag_jax._squares.proposal import Equations, Probe, Step
from nag_jax._squares.scales import Metric
from nag_jax._squares.terms import half_squares
from nag_jax._trees import select

_RAMP = 3  # Nesterov's own schedule: after k steps the momentum is k/(k + 3).
_MOST_CORRECTIONS = 6
_WORTHWHILE = 0.1  # Of the gain so far: the least that a correction must promise.
_RESCUE = 0.5  # Of the model's error, that a correction of a failed step must remove.
# Of the step: its first correction. A step that bends more is refused even if it lowers
# the loss, as it tends to send a parameter to where it has no effect.
_MOST_BEND = 0.5
_TRIES = 2  # Values of λ for each Jacobian.
_FALL, _RISE = 2, 6  # A failure costs more than a step that is too short.
_EXACT, _FALL_IF_EXACT = 0.9, 10  # For a step that gains so much of what it should.
_UNDAMPED = 0.05  # Of the predicted gain. With less from λ, momentum only overshoots.
_ROUNDINGS = 8  # Added to JᵀJ's diagonal, so that its factor exists.


def nagn(
    momentum: ArrayLike = 0.9, *, memory_size: MemorySize = "auto", bounds: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Nesterov-accelerated Gauss-Newton, for half a sum of squares.

    Call it as `update(grads, state, params, residual_fn=fun, data=None, args=())`, with
    `fun`, `data` and `args` as for `least_squares`, and read the answer with
    `eval_params`. Pass `loss_changed=True` with new data. `grads` may be None, as it
    forms its own gradient; if they differ from that, it stops as `GRADIENT_MISMATCH`.

    Each call makes one iteration. Where those gain little, calls make steps of `ssnaq`
    instead, until the loss falls well again.

    Args:
        momentum: In [0, 1). The look-ahead goes at most this fraction of the last step.
        memory_size: For the steps of `ssnaq`.
        bounds: As for `ssnaq`.
    """
    return transformation(Nagn(), momentum, memory_size, bounds, squares.update)


def look_ahead(momentum: Array, streak: Array) -> Array:
    """t, after a streak of so many steps."""
    return jnp.minimum(momentum, streak / (streak + _RAMP))


def next_streak(streak: Array, step: Step, tries: Array) -> Array:
    return jnp.where(step.undamped, 0, jnp.where(tries > 1, streak / 2, streak + 1))


def next_damping(damping: Array, step: Step, loss: Array) -> Array:
    fall = jnp.where(step.exact, _FALL_IF_EXACT, _FALL).astype(damping.dtype)
    return jnp.where(step.loss < loss, damping / fall, damping * _RISE)


def damped_step(
    model: Linear,
    probe: Probe,
    count: tiles.Count,
    metric: Metric,
    current: Step,
    budget: Array,
) -> tuple[Step, Array, Array, Array]:
    """The step from the last λ that was tried, that λ, its factor, and the tries."""
    rounding = tiles.diagonal(model.gram, len(metric.diagonal))
    rounding *= _ROUNDINGS * jnp.finfo(rounding.dtype).eps

    def attempt(
        loop: tuple[Step, Array, Array, Array],
    ) -> tuple[Step, Array, Array, Array]:
        last, damping, factor, tries = loop
        damping = jnp.where(tries > 0, _RISE * damping, damping)
        shift = damping * metric.diagonal
        factor = tiles.cholesky(model.gram, shift + rounding, count, factor)

        def solve(x: Array) -> Array:
            return tiles.unwhiten(factor, tiles.whiten(factor, x, count), count)

        start = current._replace(evals=last.evals)
        step = corrected_step(model, probe, solve, shift, rounding, start, budget)
        return (
            step._replace(exact=step.exact & (tries == 0)),
            damping,
            factor,
            tries + 1,
        )

    def failed(loop: tuple[Step, Array, Array, Array]) -> Array:
        step, *_, tries = loop
        return ~(step.loss < current.loss) & (tries < _TRIES) & (step.evals < budget)

    # XLA would copy zeros from those of JᵀJ, which is slower than writing ones.
    start = current, metric.damping, jnp.ones_like(model.gram), jnp.int32(0)
    return lax.while_loop(failed, attempt, start)


class _Loop(NamedTuple):
    best: Step
    u: Array
    k: Array
    done: Array


def corrected_step(
    model: Linear,
    probe: Probe,
    solve: Callable[[Array], Array],
    shift: Array,
    rounding: Array,
    current: Step,
    budget: Array,
) -> Step:
    """The best y + uₖ, for as long as corrections pay. `shift` is λD.

    `solve` is also damped by `rounding`, which each correction partly makes up for.
    """
    first, whole = -solve(model.gradient), shift + rounding
    held_back = jnp.sum(whole * first * first)
    promise = (held_back - jnp.sum(model.gradient * first)) / 2
    predicted = model.loss - promise

    def correct(loop: _Loop) -> _Loop:
        point, residuals = probe(loop.u)
        loss, last = half_squares(residuals), loop.best.loss
        gain, error = current.loss - loss, loss - predicted
        done = ~jnp.isfinite(loss) | (error < _WORTHWHILE * gain)
        slow = jnp.where(
            jnp.minimum(loss, last) < current.loss,
            last - loss < _WORTHWHILE * gain,
            error > _RESCUE * (last - predicted),
        )
        done |= (loop.k > 0) & (slow | (loss >= last))
        evals = loop.best.evals + 1
        done |= (loop.k >= _MOST_CORRECTIONS) | (evals + model.passes >= budget)

        def corrected(u: Array) -> Array:
            return u - solve(model.transposed_times(residuals) + shift * u)

        exact = gain > _EXACT * (current.loss - predicted)
        best = loop.best._replace(
            exact=jnp.where(loop.k == 0, exact, loop.best.exact),
            evals=evals + jnp.where(done, 0, model.passes),
        )
        best = select(loss < last, best._replace(point=point, loss=loss), best)
        u = lax.cond(done, lambda u: u, corrected, loop.u)
        bend = jnp.sum(whole * (u - first) ** 2)
        wild = (loop.k == 0) & (bend > _MOST_BEND**2 * held_back)
        best = best._replace(loss=jnp.where(wild, jnp.inf, best.loss))
        return _Loop(best, u, loop.k + 1, done | wild)

    undamped = held_back < 2 * _UNDAMPED * promise
    worst = current._replace(loss=jnp.full_like(promise, jnp.inf), undamped=undamped)
    loop = _Loop(worst, first, jnp.int32(0), jnp.array(False))
    return lax.while_loop(lambda loop: ~loop.done, correct, loop).best


@dataclass(frozen=True)
class Nagn(Ssnaq):
    name: ClassVar[str] = "nagn"
    equations: ClassVar[Equations] = Equations(
        look_ahead, damped_step, next_damping, next_streak
    )

    def init(self, dtype: DTypeLike, size: int) -> dict[str, Array]:
        return super().init(dtype, size) | iteration.init(dtype, size)

    def plan(
        self, search: Search, trial: Trial, outcome: Outcome, secant: Secant
    ) -> Plan:
        plan = super().plan(search, trial, outcome, secant)
        return plan._replace(memory=search.memory | plan.memory)
