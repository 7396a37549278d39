"""Dense storage: an n×n matrix that is read once per product and rarely written.

It makes the update of the self-scaled Broyden family. With u = p/pᵀq − Hq/qᵀHq,

    H' = (H − Hq qᵀH/qᵀHq + φ (qᵀHq) uuᵀ) / τ + ppᵀ/pᵀq

BFGS has φ = τ = 1. Other members pick them from b = pᵀBp/pᵀq and h = qᵀHq/pᵀq.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nag_jax._algebra import finite_or_zero, times
from nag_jax._backend import ONE_KERNEL_SIZE, computed_once, dot, repeat_in_place, sums
from nag_jax._curvature.interface import Curvature, Secant, SelfScaling
from nag_jax._trees import in_any_lane

# Up to this size the matrix stays in cache, and each update is written at once.
_LARGEST_UNDELAYED = 256
_PANEL_COLUMNS = 256  # Wide enough for a fast product, and a small part of the matrix.
_LEAST_SQUARED_STRETCH = 1e-4  # Keeps rounding from making a root singular.


def delay(size: int) -> int:
    """How many updates wait. More make writes rarer, but each product dearer."""
    if size > ONE_KERNEL_SIZE:
        return min(size // 64, 48)
    # One kernel can only add them by a short product that is written out.
    return 0 if size <= _LARGEST_UNDELAYED else 4


def misalignment(b: Array, h: Array) -> Array:
    """a = bh − 1, which is zero when Hq is parallel to p; floored above rounding."""
    return jnp.maximum(b * h - 1, 8 * jnp.finfo(h.dtype).eps)


@dataclass(frozen=True)
class _Dense:
    """The matrix `scale`·(`matrix` + `left`ᵀ`right`), of the first `filled` rows."""

    matrix: Array
    left: Array
    right: Array
    filled: Array
    scale: Array
    products: Array  # With the origin's gradient g. The first row is Hg.

    PRODUCTS: ClassVar[int] = 1
    PARAMETER_AXES: ClassVar[dict[str, tuple[int, ...]]] = {
        "matrix": (-2, -1),
        **dict.fromkeys(("left", "right", "products"), (-1,)),
    }

    @classmethod
    def init(cls, size: int, dtype: DTypeLike, pairs: int) -> Self:
        products = jnp.zeros((cls.PRODUCTS, size), dtype)
        return cls._of(jnp.eye(size, dtype=dtype), products, size)

    @classmethod
    def _of(cls, matrix: Any, products: Any, length: int) -> Self:
        # Orbax refuses empty arrays, so there is one row even with no delay.
        rows = jnp.zeros((max(2 * delay(length), 1), len(matrix)), matrix.dtype)
        return cls(
            matrix, rows, rows, jnp.int32(0), jnp.ones((), matrix.dtype), products
        )

    @property
    def pairs(self) -> None:
        return None

    @property
    def is_small(self) -> bool:
        return len(self.matrix) <= ONE_KERNEL_SIZE

    @property
    def _delays(self) -> bool:
        return len(self.left) > 1

    def direction(self, secant: Secant) -> Array:
        return -self.products[0]

    def reset(
        self, wanted: Array, scalar: Array, diagonal: Callable[[], Array]
    ) -> Self:
        anywhere = in_any_lane(wanted)
        values = lax.cond(
            anywhere,
            lambda: diagonal() ** (1 / self.PRODUCTS),
            lambda: self.products[0],
        )

        def write(turn: Array, old: tuple[Array, Array]) -> tuple[Array, Array]:
            rows = jnp.arange(len(values))
            fresh = jnp.where(rows[:, None] == rows[None] + turn, values[None], 0)
            return jnp.where(wanted, fresh, old[0]), jnp.where(wanted, 0, old[1])

        matrix, left = repeat_in_place(anywhere, write, (self.matrix, self.left))
        scale = jnp.where(wanted, 1, self.scale)
        return replace(self, matrix=matrix, left=left, scale=scale)

    def _multiply(self, x: Array, transposed: bool = False) -> Array:
        product = dot(x, self.matrix) if transposed else times(self.matrix, x)
        if not self._delays:
            return product
        left, right = (self.right, self.left) if transposed else (self.left, self.right)
        weights = times(right, x)
        waiting = (
            lax.broadcasted_iota(jnp.int32, weights.shape, x.ndim - 1) < self.filled
        )
        return self.scale * (product + dot(jnp.where(waiting, weights, 0), left))

    def _add(self, left: Array, right: Array, factor: Array, products: Array) -> Self:
        """The matrix `factor`·(itself + `left`ᵀ`right`), for two rows of each."""
        # After an overflow there is no direction, and the iterate is evaluated again.
        new = replace(self, products=finite_or_zero(products))
        if not self._delays:
            return replace(new, matrix=factor * (self.matrix + dot(left.T, right)))
        # Every evaluation takes two rows, so that vmapped lanes fold together.
        left, right = (
            lax.dynamic_update_slice_in_dim(
                rows, x * lax.rsqrt(self.scale), self.filled, 0
            )
            for rows, x in ((self.left, left), (self.right, right))
        )
        scale, filled = self.scale * factor, self.filled + 2
        return replace(new, left=left, right=right, scale=scale, filled=filled)

    def _folded_if_full(self) -> Self:
        """Add the waiting updates to the matrix, when there is no room for more.

        Working in panels needs no second matrix. They are columns, so that a matrix
        split over devices by rows needs no communication.
        """
        if not self._delays:
            return self
        size, due = len(self.matrix), in_any_lane(self.filled >= len(self.left))
        panels = 1 if self.is_small else -(-size // _PANEL_COLUMNS)
        width = -(-size // panels)

        def fold(index: Array, matrix: Array) -> Array:
            waiting = (jnp.arange(len(self.left))[:, None] < self.filled) & (
                index < panels
            )
            start = jnp.minimum(index * width, size - width)
            old = lax.dynamic_slice_in_dim(matrix, start, width, 1)
            recent = lax.dynamic_slice_in_dim(self.right, start, width, 1)
            new = self.scale * (old + dot(self.left.T, jnp.where(waiting, recent, 0)))
            if panels == 1:
                return new
            # The last panel may overlap the one before it.
            new = jnp.where(start + jnp.arange(width)[None] >= index * width, new, old)
            return lax.dynamic_update_slice_in_dim(matrix, new, start, 1)

        matrix = repeat_in_place(jnp.where(due, panels, 0), fold, self.matrix)
        scale, filled = jnp.where(due, 1, self.scale), jnp.where(due, 0, self.filled)
        return replace(self, matrix=matrix, scale=scale, filled=filled)

    def _written_out(self) -> np.ndarray:
        left, right = (
            np.asarray(x[: self.filled], float) for x in (self.left, self.right)
        )
        return float(self.scale) * (np.asarray(self.matrix) + left.T @ right)


@dataclass(frozen=True)
class Inverse(_Dense):
    """H itself."""

    def learn(
        self, secant: Secant, self_scaling: SelfScaling | None
    ) -> tuple[Self, Array]:
        old = self._folded_if_full()

        def multiply(x: Array) -> Array:
            # Two vectors share one pass over a large H, which is its own transpose.
            return old._multiply(x, transposed=x.ndim == 2 and not old.is_small)[None]

        of_change, of_gradient = secant.products(multiply, old.products)
        unit = lax.rsqrt(secant.pair.curvature)  # Makes pᵀq = 1.
        p, hq = unit * secant.step, unit * of_change[0]
        h = dot(unit * secant.change, hq)
        # After a projection Bp is unknown, and BFGS does without it.
        _, phi, tau, usable = _coefficients(secant, self_scaling, h, projected_phi=1)

        # Two signed squares keep H symmetric to the last bit. No update would remove an
        # asymmetric error, and 1/τ would make it grow.
        pivot = phi * h + tau
        weights = jnp.stack([pivot, (tau * (phi - 1) / h - phi) / pivot])[:, None]
        usable &= jnp.isfinite(weights[1, 0])
        rows = jnp.stack([p - phi / pivot * hq, hq])
        left = jnp.where(usable, jnp.sqrt(jnp.abs(weights)) * rows, 0)
        right = jnp.where(weights < 0, -left, left)

        factor = jnp.where(usable, 1 / tau, 1)
        product = factor * (of_gradient[0] + dot(dot(right, secant.gradient), left))
        return old._add(left, right, factor, product[None]), secant.pair.usable & (
            h < 0
        )

    def times(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self._written_out()

    @classmethod
    def holding(
        cls, other: Curvature, gradient: np.ndarray, length: int, pairs: Any
    ) -> Self:
        matrix = other.times(np.eye(gradient.size))
        matrix = (matrix + matrix.T) / 2
        return cls._of(matrix, (matrix @ gradient)[None], length)


@dataclass(frozen=True)
class Root(_Dense):
    """A square root J, with H = JJᵀ. The second row of `products` is Jᵀg.

    It costs a second pass, but cannot become indefinite and holds twice the digits.
    """

    PRODUCTS: ClassVar[int] = 2

    def learn(
        self, secant: Secant, self_scaling: SelfScaling | None
    ) -> tuple[Self, bool]:
        """Work in the coordinates in which H is I. There the update has two parts.

        The first makes H map q to p. The second stretches, by κ, the part of p that is
        perpendicular to q. Each pair of rows below is a vector x in those coordinates,
        as Jx above x.
        """
        old = self._folded_if_full()

        def multiply(x: Array) -> Array:
            whitened = old._multiply(x, transposed=True)
            return jnp.stack([old._multiply(whitened), whitened])

        of_change, of_gradient = secant.products(multiply, old.products)
        unit = lax.rsqrt(secant.pair.curvature)  # Makes pᵀq = 1.
        q, bp = unit * of_change, -secant.step_size * unit * old.products
        h, overlap = sums(q[1] * q[1], q[1] * bp[1])
        # After a projection Bp is unknown, and for a root only DFP does without it.
        b, phi, tau, usable = _coefficients(secant, self_scaling, h, projected_phi=0)

        def masked(*rows: Array) -> Array:
            return jnp.where(usable, jnp.stack(rows), 0)

        along, across = q * lax.rsqrt(h), bp - overlap / h * q
        kappa = jnp.sqrt(
            jnp.maximum(1 + phi * misalignment(b, h), _LEAST_SQUARED_STRETCH)
        )
        stretch = jnp.where(secant.along_direction, phi * h / (kappa + 1), 0)
        left = masked(
            jnp.sqrt(tau) * unit * secant.step - along[0], stretch * across[0]
        )
        right, mapped_right = masked(along[1], across[1]), masked(along[0], across[0])

        factor = jnp.where(usable, lax.rsqrt(tau), 1)
        weights = dot(left, secant.gradient)
        whitened = of_gradient[1] + dot(weights, right)
        mapped = of_gradient[0] + dot(weights, mapped_right)
        mapped += dot(dot(right, whitened), left)
        products = jnp.stack([factor**2 * mapped, factor * whitened])
        return old._add(left, right, factor, products), False

    def times(self, rows: np.ndarray) -> np.ndarray:
        root = self._written_out()
        return rows @ root @ root.T

    @classmethod
    def holding(
        cls, other: Curvature, gradient: np.ndarray, length: int, pairs: Any
    ) -> Self:
        if isinstance(other, Root):
            root = other._written_out()
        else:
            # Unlike Cholesky's, this root exists where rounding has made H indefinite.
            values, vectors = np.linalg.eigh(other.times(np.eye(gradient.size)))
            root = vectors * np.sqrt(np.abs(values))
        whitened = gradient @ root
        return cls._of(root, np.stack([root @ whitened, whitened]), length)


def _coefficients(
    secant: Secant, self_scaling: SelfScaling | None, h: Array, projected_phi: int
) -> tuple[Array, Array, Array, Array]:
    """b, φ, τ, and whether they can be used."""
    b = -secant.step_size * secant.start_slope / secant.pair.curvature
    phi = tau = jnp.ones_like(h)
    if self_scaling is not None:
        phi, tau = self_scaling(b, h, secant.size)
    phi = jnp.where(secant.along_direction, phi, projected_phi)
    tau = jnp.where(secant.along_direction, tau, 1)
    usable = secant.pair.usable & (h > 0) & (tau > 0)
    return computed_once((b, phi, tau, usable & jnp.isfinite(h + phi * h + 1 / tau)))
