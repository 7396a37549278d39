"""Dense storage: an n×n matrix that is read once per product and rarely written.

The matrix is `scale`·(`matrix` + `left`ᵀ`right`), where the first `slot` rows of the
thin factors hold recent updates. It is H itself, or a square root J with H = JJᵀ. The
root costs a second pass, but cannot become indefinite and holds twice the digits.

`image` holds Hg for the origin's gradient g, and for a root also Jᵀg.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nag_jax._quasi_newton import broyden, formulas
from nag_jax._quasi_newton.algebra import dot, finite_or_zero, times
from nag_jax._quasi_newton.secant import Secant
from nag_jax._quasi_newton.state import Curvature
from nag_jax._trees import in_any_lane

# Up to this size the matrix stays in cache, and each update is written at once.
_EAGER_SIZE = 256
# Up to this size, one core does a step sooner than several.
ONE_CORE_SIZE = 640
_PANEL_COLUMNS = 256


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

    def diagonal() -> Array:
        values = reset_to() ** (0.5 if root else 1)
        # No pair would ever check the growth that self-scaling gives the padding.
        return jnp.where(jnp.arange(values.size) < secant.size, values, 0)

    curvature = curvature if eager else _fold_if_full(curvature)
    curvature = _reset(curvature, reset, diagonal)
    matrix, left, right, _, scale, _, slot = curvature

    filled = jnp.arange(len(left)) < slot

    def apply(x: Array) -> Array:
        if eager:
            return times(matrix, x)
        # Two vectors share one pass over a large H, which is its own transpose.
        shared = not root and x.ndim == 2 and len(matrix) > ONE_CORE_SIZE
        product = dot(x, matrix) if shared else times(matrix, x)
        return scale * (product + dot(filled * times(right, x), left))

    def apply_transpose(x: Array) -> Array:
        if eager:
            return dot(x, matrix)
        return scale * (dot(x, matrix) + dot(filled * times(left, x), right))

    def images_of(x: Array) -> Array:
        if not root:
            return apply(x)[None]
        whitened = apply_transpose(x)
        return jnp.stack([apply(whitened), whitened])

    of_origin = curvature.image
    images = broyden.Images(of_origin, *secant.images(images_of, of_origin))
    update = (broyden.of_root if root else broyden.of_inverse)(secant, formula, images)

    if eager:
        outer = dot(update.left.T, update.right)
        curvature = curvature._replace(matrix=update.factor * (matrix + outer))
    else:
        # Every evaluation takes a slot, so that vmapped lanes fold together.
        left, right = (
            lax.dynamic_update_slice_in_dim(rows, new * lax.rsqrt(scale), slot, 0)
            for rows, new in ((left, update.left), (right, update.right))
        )
        curvature = curvature._replace(
            left=left, right=right, scale=scale * update.factor, slot=slot + 2
        )
    # After an overflow there is no direction, and the iterate is evaluated again.
    image = finite_or_zero(update.of_gradient)
    return curvature._replace(image=image), image[0], update.indefinite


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
