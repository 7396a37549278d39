"""Dense storage: an n×n matrix that is read once per product and rarely written.

The matrix is `scale`·(`matrix` + `left`ᵀ`right`), where the first `slot` rows of the
thin factors hold recent updates. It is H itself, or a square root J with H = JJᵀ. The
root costs a second pass, but cannot become indefinite and holds twice the digits.

`image` holds Hg for the origin's gradient g, and for a root also Jᵀg.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nag_jax._quasi_newton import formulas
from nag_jax._quasi_newton.algebra import dot, finite_or_zero, sums, times
from nag_jax._quasi_newton.secant import Secant
from nag_jax._quasi_newton.state import Curvature
from nag_jax._trees import in_any_lane

# Up to this size the matrix stays in cache, and each update is written at once.
_EAGER_SIZE = 256
# Up to this size, one core does a step sooner than several.
ONE_CORE_SIZE = 640
_PANEL_COLUMNS = 256


class _Update(NamedTuple):
    """The matrix becomes `factor`·(itself + `left`ᵀ`right`)."""

    left: Array
    right: Array
    factor: Array
    image: Array
    indefinite: Array | bool = False


def init(size: int, dtype: DTypeLike, root: bool) -> Curvature:
    # A longer delay makes folds rarer, but each product dearer.
    rows = 2 * min(size // 64, 48)
    if size <= ONE_CORE_SIZE:
        # One kernel can only fold by a product that is written out.
        rows = 1 if size <= _EAGER_SIZE else 8
    return Curvature(
        matrix=jnp.eye(size, dtype=dtype),
        left=jnp.zeros((rows, size), dtype),
        right=jnp.zeros((rows, size), dtype),
        diagonal=jnp.zeros((), dtype),
        scale=jnp.ones((), dtype),
        image=jnp.zeros((1 + root, size), dtype),
        slot=jnp.zeros((), jnp.int32),
    )


def advance(
    curvature: Curvature,
    secant: Secant,
    formula: formulas.Formula,
    reset: Array,
    reset_to: Callable[[], Array],
) -> tuple[Curvature, Array, Array | bool]:
    """Learn the pair, or reset H to the diagonal `reset_to()`.

    Returns H', H'g, and whether rounding has cost H its positive definiteness.
    """
    root, eager = len(curvature.image) == 2, len(curvature.left) == 1
    curvature = curvature if eager else _fold_if_full(curvature)
    curvature = _reset(curvature, reset, lambda: reset_to() ** (0.5 if root else 1))
    matrix, left, right, _, scale, _, slot = curvature

    filled = jnp.arange(len(left)) < slot

    def apply(x: Array) -> Array:
        if eager:
            return times(matrix, x)
        # Two vectors share one pass over a matrix that is too large for the cache.
        shared = x.ndim == 2 and len(matrix) > ONE_CORE_SIZE
        product = dot(matrix, x.T).T if shared else times(matrix, x)
        return scale * (product + dot(filled * times(right, x), left))

    def apply_transpose(x: Array) -> Array:
        if eager:
            return dot(x, matrix)
        return scale * (dot(x, matrix) + dot(filled * times(left, x), right))

    def images(x: Array) -> Array:
        if not root:
            return apply(x)[None]
        whitened = apply_transpose(x)
        return jnp.stack([apply(whitened), whitened])

    of_change, of_gradient = secant.images(images, curvature.image)
    update = _broyden(secant, formula, curvature.image, of_change, of_gradient)

    if eager:
        outer = dot(update.left.T, update.right)
        curvature = curvature._replace(matrix=update.factor * (matrix + outer))
    else:
        # Every evaluation takes a slot, so that vmapped lanes fold together.
        curvature = curvature._replace(
            left=lax.dynamic_update_slice_in_dim(
                left, update.left * lax.rsqrt(scale), slot, 0
            ),
            right=lax.dynamic_update_slice_in_dim(
                right, update.right * lax.rsqrt(scale), slot, 0
            ),
            scale=scale * update.factor,
            slot=slot + 2,
        )
    # After an overflow there is no direction, and the iterate is evaluated again.
    image = finite_or_zero(update.image)
    return curvature._replace(image=image), image[0], update.indefinite


def _broyden(
    secant: Secant,
    formula: formulas.Formula,
    of_origin: Array,
    of_change: Array,
    of_gradient: Array,
) -> _Update:
    """The family's update in rank two, with p and q scaled so that pᵀq = 1."""
    trial, pair, root = secant.trial, secant.pair, len(of_origin) == 2
    unit = lax.rsqrt(pair.curvature)
    p, of_q = unit * trial.step, unit * of_change
    of_bp = -trial.step_size * unit * of_origin
    if root:
        h, overlap = sums(of_q[1] * of_q[1], of_q[1] * of_bp[1])
    else:
        h = dot(unit * secant.change, of_q[0])
    b = -trial.step_size * trial.start_slope / pair.curvature
    phi, tau = formula(b, h, secant.size)
    # After a projection Bp is unknown: H can take BFGS without it, and a root DFP.
    phi = jnp.where(trial.along_direction, phi, 0 if root else 1)
    tau = jnp.where(trial.along_direction, tau, 1)
    usable = pair.usable & (h > 0) & (tau > 0) & jnp.isfinite(h + phi * h + 1 / tau)

    def masked(*rows: Array) -> Array:
        return jnp.where(usable, jnp.stack(rows), 0)

    if not root:
        # Two signed squares keep H symmetric to the last bit. No update would remove an
        # asymmetric error, and 1/τ would make it grow.
        pivot = phi * h + tau
        weights = jnp.stack([pivot, (tau * (phi - 1) / h - phi) / pivot])[:, None]
        usable &= jnp.isfinite(weights[1, 0])
        rows = jnp.stack([p - phi / pivot * of_q[0], of_q[0]])
        left = masked(*jnp.sqrt(jnp.abs(weights)) * rows)
        right = jnp.where(weights < 0, -left, left)
        factor = jnp.where(usable, 1 / tau, 1)
        image = factor * (of_gradient + dot(dot(right, secant.gradient), left))
        return _Update(left, right, factor, image, pair.usable & (h < 0))

    # In whitened coordinates, send the direction of q to p, and stretch the part of p
    # across it by κ. Each `of_` and `along` below pairs a vector's Jx with its x.
    along = of_q * lax.rsqrt(h)
    across = of_bp - overlap * lax.rsqrt(h) * along
    kappa = jnp.sqrt(jnp.maximum(1 + phi * formulas.misalignment(b, h), 1e-4))
    stretch = jnp.where(trial.along_direction, phi * h / (kappa + 1), 0)
    left = masked(jnp.sqrt(tau) * p - along[0], stretch * across[0])
    right, mapped_right = masked(along[1], across[1]), masked(along[0], across[0])
    factor = jnp.where(usable, lax.rsqrt(tau), 1)
    weights = dot(left, secant.gradient)
    whitened = of_gradient[1] + dot(weights, right)
    mapped = (
        of_gradient[0] + dot(weights, mapped_right) + dot(dot(right, whitened), left)
    )
    return _Update(
        left, right, factor, jnp.stack([factor**2 * mapped, factor * whitened])
    )


def _reset(
    curvature: Curvature, reset: Array, diagonal: Callable[[], Array]
) -> Curvature:
    wanted = in_any_lane(reset)
    values = lax.cond(wanted, diagonal, lambda: curvature.image[0])

    def write(turn: Array, old: tuple[Array, Array]) -> tuple[Array, Array]:
        # Using `turn` keeps XLA from building the new matrix ahead of the loop.
        rows = jnp.arange(len(values))
        fresh = jnp.where(rows[:, None] == rows + turn, values, 0)
        return jnp.where(reset, fresh, old[0]), jnp.where(reset, 0, old[1])

    # A loop of at most one turn writes in place, where a branch would copy.
    turns = wanted.astype(jnp.int32)
    matrix, left = lax.fori_loop(0, turns, write, (curvature.matrix, curvature.left))
    scale = jnp.where(reset, 1, curvature.scale)
    return curvature._replace(matrix=matrix, left=left, scale=scale)


def _fold_if_full(curvature: Curvature) -> Curvature:
    """Add the thin factors to the matrix when they are full.

    Working in panels keeps XLA from allocating a second matrix. They are columns, so
    that a matrix split over devices by rows needs no communication.
    """
    matrix, left, right, _, scale, _, slot = curvature
    size = len(matrix)
    panels = 1 if size <= ONE_CORE_SIZE else -(-size // _PANEL_COLUMNS)
    width = -(-size // panels)
    due = in_any_lane(slot >= len(left))

    def fold_panel(index: Array, matrix: Array) -> Array:
        # Using `index` keeps XLA from forming a lone panel ahead of the loop.
        filled = (jnp.arange(len(left))[:, None] < slot) & (index < panels)
        if panels == 1:
            return scale * (matrix + dot(left.T, jnp.where(filled, right, 0)))
        start = jnp.minimum(index * width, size - width)
        old = lax.dynamic_slice_in_dim(matrix, start, width, 1)
        recent = lax.dynamic_slice_in_dim(right, start, width, 1)
        new = scale * (old + dot(left.T, jnp.where(filled, recent, 0)))
        # The last panel may overlap the one before it.
        new = jnp.where(start + jnp.arange(width) >= index * width, new, old)
        return lax.dynamic_update_slice_in_dim(matrix, new, start, 1)

    return curvature._replace(
        matrix=lax.fori_loop(0, jnp.where(due, panels, 0), fold_panel, matrix),
        scale=jnp.where(due, 1, scale),
        slot=jnp.where(due, 0, slot),
    )
