"""The self-scaled Nesterov-accelerated quasi-Newton method.

From the iterate w, its last step p and the inverse Hessian H, an iteration is

    y = w + tp with |t| ≤ μ,   g ≈ ∇E(y),   d = −Hg     `look_ahead`
    p = αd,   w' = y + p                                `plan`
    q = ∇E(w') − g, damped, + ξp/s²                     `pair`, `vanishing_shift`
    H' = the Broyden update with φ and τ                `self_scaling`
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nag_jax._algebra import ratio
from nag_jax._convergence.state import FEW_PARAMETERS
from nag_jax._curvature.dense import misalignment
from nag_jax._curvature.interface import Pair, Secant, SelfScaling
from nag_jax._curvature.scaling import first_length
from nag_jax._optax.adapter import MemorySize, transformation
from nag_jax._search.measure import NEARLY_QUADRATIC
from nag_jax._search.method import (
    Lookahead,
    Method,
    Outcome,
    Plan,
    Rescale,
    Search,
    Trial,
)
from nag_jax._search.progress import is_promising, note_progress
from nag_jax._search.state import Phase
from nag_jax._search.warm_up import warm_up

# Bounds on `Trial.cubic_term`.
_FAR_FROM_QUADRATIC = 9  # Beyond this a trial says nothing about its origin.
_CUBIC_CORRECTIONS = (-0.7, 0.5)  # Keep pᵀq positive, and near what was measured.

_LEAST_CURVATURE = 0.1  # Of −gᵀp, so that a straight line has a finite best step.
_STEP_SIZE_CHANGES = (0.2, 5)  # One odd step must not upset the mean.
_STEP_SIZES = (0.05, 4)  # Beyond these it is H that has to change.
_TRUST_RADII = 3  # A first trial is at most this many times as long as recent steps.
_FIRST_INFLATION = 100  # Of the first H, as one that is too large mends sooner.
_BACKTRACKS = (0.1, 0.5)  # The customary bounds on an interpolated step.
_BACKTRACK_AFTER_UPDATE = 0.7  # Mild, as the new pair has already shortened the step.

_OMEGA, _OMEGA_ON_PLATEAU = 20, 100  # The second is mNAQ's, for a small gradient.
_PLATEAU_SHARPNESS = 16  # A loss that still halves has 1e-5 of a plateau's ω.
_MATURE = 1000  # Evaluations. Most small fits have converged by then.
# A network ages sooner and further: its plateau is mostly noise.
_HASTE, _OLDEST = 3, 5
# Weights that grow beyond so many radii sharpen the fit between the data. Done slowly,
# that goes wrong far less often.
_USUAL_GROWTH, _MOST_CAUTION = 8, 100
_LEAST_SHIFT = 0.1  # Of pᵀq. A smaller one is not worth its second product.


def ssnaq(
    momentum: ArrayLike = 0.9, *, memory_size: MemorySize = "auto", bounds: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Self-scaled Nesterov-accelerated quasi-Newton: the method we recommend.

    It needs no tuning and does not depend on the scale of the loss. Call it as
    `update(grads, state, params, value=value)`, and read the answer with
    `eval_params`. `update` also takes these keywords, here and in `mnaq` and `naq`:

    - `value_fn`: the loss as a function of `params`. Each call then makes a whole
      iteration, `params` are accepted iterates, and each call may have a new batch.
      Other keywords that `value_fn` takes are passed on to it.
    - `grad`: the gradient before any earlier link of a chain changed it.
    - `loss_changed`: True on the first call after the data were resampled.

    Args:
        momentum: In [0, 1). The look-ahead goes at most this fraction of the last step.
            It is not a learning rate: this method has none.
        memory_size: "dense" for a full inverse Hessian, "compressed" for its stiffest
            directions, or a number of pairs for limited memory. "auto" is dense up to
            4,096 parameters, compressed up to 131,072, and limited above.
        bounds: As for `minimize`. The start must lie inside them, and `params` then
            stay there.
    """
    return transformation(Ssnaq(), momentum, memory_size, bounds)


def al_baali(b: Array, h: Array, n: int) -> tuple[Array, Array]:
    """Al-Baali's choice of φ and τ, from b = pᵀBp/pᵀq and h = qᵀHq/pᵀq."""
    if n == 1:  # Every member of the family gives H' = p/q.
        return jnp.ones_like(h), jnp.ones_like(h)
    a = misalignment(b, h)
    # This is h(1 − √(a/(1+a))), in a form that does not cancel.
    r = jnp.minimum(1, h / ((1 + a) * (1 + jnp.sqrt(a / (1 + a)))))
    theta = jnp.maximum((r - 1) / a, jnp.minimum(1 / r, (1 - b) / b))
    sigma = jnp.maximum(1 + a * theta, r)  # At least r, but for rounding.
    s, m = sigma ** (1 / (1 - n)), jnp.minimum(1, 1 / b)
    tau = jnp.where(
        theta <= 0, jnp.minimum(m * s, sigma), m * jnp.minimum(s, 1 / theta)
    )
    return (1 - theta) / sigma, tau


def vanishing_shift(search: Search, trial: Trial) -> Array:
    """ξ: the paper's ω‖∇E‖, made free of scales, and strongest where progress is slow.

    It keeps a step below about 1/ω of the radius R. Without it, self-scaling follows
    the tails of a network's activations out to infinity, for no real gain. Many
    parameters that did not start at zero are taken for a network's weights.
    """
    iterate, guards, memory = search.iterate, search.safeguards, search.memory
    radius = jnp.maximum(jnp.maximum(memory["reach"], guards.first_norm), 1)
    recent = jnp.minimum(memory["progress"], 1) * search.stake
    share = ratio(recent, guards.first_loss - iterate.loss)
    network = (trial.precision.size > FEW_PARAMETERS) & (guards.first_norm > 0)
    wary = network & (iterate.norm > guards.first_norm)
    age = search.info.n_evals.astype(share.dtype) / _MATURE
    age = jnp.where(wary, jnp.minimum(_HASTE * age, _OLDEST), jnp.minimum(age, 1))
    plateau = age**2 * jnp.exp(-_PLATEAU_SHARPNESS * memory["progress"])
    growth = jnp.where(network, iterate.norm / (_USUAL_GROWTH * radius), 1)
    omega = _OMEGA * jnp.sqrt(share) * jnp.minimum(growth**3, _MOST_CAUTION)
    omega = jnp.maximum(omega, _OMEGA_ON_PLATEAU * plateau)
    # Among so many parameters, the test sees too few directions to rule out a tail.
    needed = (memory["bent"] != 0) & (wary | (iterate.norm >= guards.trusted_norm))
    return jnp.where(needed, omega * iterate.steepness / radius, 0)


@dataclass(frozen=True)
class Ssnaq(Method):
    name: ClassVar[str] = "ssnaq"
    sufficient_decrease: ClassVar[float] = 1e-4
    self_scaling: ClassVar[SelfScaling | None] = staticmethod(al_baali)
    powell_bound: ClassVar[float] = 0.2  # Powell's own value.

    def init(self, dtype: DTypeLike, size: int) -> dict[str, Array]:
        numbers = (
            "radius",  # The length of recent steps.
            "reach",  # ‖w/s‖ at the last promising step.
            "progress",  # The mean fall in log E since the last half of the run.
        )
        counters = (
            "warming",  # Whether the first step's length is still being found.
            "bent",  # Whether any step was far from quadratic.
            "held",  # Steps that ξ has held back, less a credit from the last test.
        )
        memory = dict.fromkeys(numbers, jnp.zeros((), dtype))
        memory |= dict.fromkeys(counters, jnp.int32(0))
        return memory | {"step_size": jnp.ones((), dtype)}  # A mean of the best α.

    def rescale(self, search: Search, trial: Trial, outcome: Outcome) -> Rescale:
        first = warm_up(search.memory["warming"] != 0, search, trial, outcome)
        length = _FIRST_INFLATION * first.limit
        return Rescale(first.found_curvature, length, first.limit)

    def look_ahead(self, momentum: Array, trial: Trial, outcome: Outcome) -> Lookahead:
        """Go to the minimum along the last step, by at most ±μ of that step.

        The gradient there is extrapolated, so this costs no evaluation.
        """
        quadratic = (trial.curvature > 0) & (
            jnp.abs(trial.cubic_term) < NEARLY_QUADRATIC
        )
        t = jnp.clip(ratio(-trial.end_slope, trial.curvature), -momentum, momentum)
        return Lookahead(False, jnp.where(outcome.accepted & quadratic, t, 0))

    def pair(self, search: Search, trial: Trial, outcome: Outcome) -> Pair:
        """Powell's damping: blend q with Bp = −αg until pᵀq ≥ 0.2 pᵀBp.

        A trial that overshot also makes a pair. The search goes on from the origin, so
        its q is scaled to the curvature there.
        """
        overshot = outcome.rejected & trial.finite & (trial.end_slope > 0)
        overshot &= jnp.abs(trial.cubic_term) < _FAR_FROM_QUADRATIC
        at_origin = overshot & ~search.line.estimated & ~search.safeguards.mismatch
        weight = 1 + jnp.where(
            at_origin, jnp.clip(trial.cubic_term, *_CUBIC_CORRECTIONS), 0
        )
        curvature = weight * trial.curvature

        predicted, bound = -trial.step_size * trial.start_slope, self.powell_bound
        damped = trial.along_direction & (curvature < bound * predicted)
        kept = jnp.where(
            damped, ratio((1 - bound) * predicted, predicted - curvature), 1
        )
        curvature = jnp.where(damped, bound * predicted, curvature)
        usable = (outcome.stepped | overshot) & ~trial.negligible & (curvature > 0)
        usable &= search.memory["warming"] == 0

        xi = vanishing_shift(search, trial)
        shifts = xi * trial.length**2 > _LEAST_SHIFT * curvature
        xi = jnp.where(usable & shifts & ~is_promising(search, trial, outcome), xi, 0)
        curvature += xi * trial.length**2
        of_gradient = (kept - 1) * trial.step_size
        return Pair(usable, curvature, kept * weight, of_gradient, xi, seldom=True)

    def plan(
        self, search: Search, trial: Trial, outcome: Outcome, secant: Secant
    ) -> Plan:
        """Try the α that would have been best on recent steps, within a trust radius.

        Self-scaling keeps H too large on purpose, since an update mends that in one
        step but a small H only slowly. Unit steps would be rejected four times in ten.
        """
        step_size, radius = search.memory["step_size"], search.memory["radius"]
        warming, descent = search.memory["warming"] != 0, -trial.start_slope
        assert secant.pair.of_step is not None
        shift = secant.pair.of_step * trial.length**2
        curvature = jnp.maximum(trial.curvature + shift, _LEAST_CURVATURE * descent)
        best = trial.step_size * descent / curvature
        # The fourth root makes a geometric mean over about four steps.
        factor = jnp.sqrt(jnp.sqrt(jnp.clip(best / step_size, *_STEP_SIZE_CHANGES)))
        informative = (outcome.stepped | outcome.rejected) & trial.finite
        informative &= (descent > 0) & ~trial.negligible
        step_size = jnp.clip(
            jnp.where(informative, factor, 1) * step_size, *_STEP_SIZES
        )
        step_size = jnp.where(
            warming | (search.line.phase == Phase.RESET), 1, step_size
        )

        radius = jnp.where(
            outcome.accepted, jnp.maximum(trial.length, radius / 2), radius
        )
        anew = outcome.new_loss | outcome.probed
        norm = jnp.where(outcome.new_loss, trial.norm, search.iterate.norm)
        radius = jnp.where(anew, jnp.maximum(first_length(norm), radius), radius)
        first = warm_up(warming, search, trial, outcome)
        radius = jnp.where(first.sets_limit, first.limit / _TRUST_RADII, radius)

        parabola = jnp.clip(ratio(descent, 2 * (trial.rise + descent)), *_BACKTRACKS)
        shrink = jnp.where(trial.finite, parabola, min(_BACKTRACKS))
        shrink = jnp.where(secant.pair.usable, _BACKTRACK_AFTER_UPDATE, shrink)
        shrink = jnp.where(first.sets_limit, ratio(first.limit, trial.length), shrink)

        memory, doubts = note_progress(search, trial, outcome, shift)
        memory |= {"step_size": step_size, "radius": radius}
        memory["warming"] = first.goes_on.astype(jnp.int32)
        return Plan(
            memory,
            step_size,
            _TRUST_RADII * radius,
            shrink,
            doubts=doubts,
            provisional=first.goes_on,
        )
