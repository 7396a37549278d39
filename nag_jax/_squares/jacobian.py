"""The Jacobian of a term, in blocks of rows that are small enough to stay in cache."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nag_jax import _backend
from nag_jax._squares.terms import Term, half_squares, n_samples, sample_type
from nag_jax._trees import Tree

_FEWEST_ROWS = 32  # A shorter block would not pay for reading the parameters.


def with_jacobian(
    rows: Callable[[Array, Tree], Array], x: Array, sample: Tree
) -> tuple[Array, Array]:
    """The Jacobian and the values, by the mode with fewer passes if it can be used."""

    def twice(x: Array) -> tuple[Array, Array]:
        return (values := rows(x, sample)), values

    modes = [jax.jacfwd, jax.jacrev]
    if jax.eval_shape(rows, x, sample).size < x.size:
        modes.reverse()
    try:
        return modes[0](twice, has_aux=True)(x)
    except TypeError, ValueError:
        # A `while_loop` has only forward derivatives, and a `custom_vjp` only reverse.
        return modes[1](twice, has_aux=True)(x)


def value_and_gradient(terms: list[Term], x: Array) -> tuple[Array, Array]:
    def loss(x: Array, _: None) -> Array:
        return half_squares([term.values(x) for term in terms])[None]

    gradient, value = with_jacobian(loss, x, None)
    return value[0], gradient[0]


class Blocks(NamedTuple):
    """Block j holds samples j, j + `n_blocks` and so on, which devices share evenly."""

    term: Term
    n_blocks: int
    samples: int  # In each block. The last ones of some blocks are padding.
    rows: int  # For each sample.

    @classmethod
    def of(cls, term: Term, x: Array) -> Blocks:
        total = n_samples(term.data)
        rows = jax.eval_shape(term.rows, x, sample_type(term.data)).size
        most = max(_backend.block_elements() // x.size, _FEWEST_ROWS) // rows
        count = -(-total // max(most, 1))
        samples = -(-total // count)
        if total % (devices := jax.device_count()) == 0:
            samples = -(-samples // devices) * devices
        return cls(term, -(-total // samples), samples, rows)

    @property
    def n_rows(self) -> int:
        """Without the padding."""
        return n_samples(self.term.data) * self.rows

    def cut(self, residuals: Array) -> Array:
        """The term's residuals, with a row for each block."""
        shape = self.samples, self.n_blocks, self.rows
        padding = self.samples * self.n_blocks * self.rows - self.n_rows
        padded = jnp.pad(residuals, (0, padding)).reshape(shape)
        return padded.swapaxes(0, 1).reshape(self.n_blocks, -1)

    def reduce[T](
        self, x: Array, add: Callable[[T, Array, Array, Array], T], total: T
    ) -> T:
        """Call `add(total, j, Jacobian, residuals)` for each block j."""
        rows, data = self.term
        if data is None:
            return add(total, jnp.int32(0), *with_jacobian(rows, x, None))
        size = n_samples(data)

        def arranged(leaf: Array) -> Array:
            widths = [(0, self.samples * self.n_blocks - size)] + [(0, 0)] * (
                leaf.ndim - 1
            )
            leaf = jnp.pad(leaf, widths, "edge") if widths[0][1] else leaf
            return leaf.reshape(self.samples, self.n_blocks, *leaf.shape[1:]).swapaxes(
                0, 1
            )

        def block(total: T, item: tuple[Array, Tree]) -> tuple[T, None]:
            j, samples = item
            real = self.n_blocks * jnp.arange(self.samples, dtype=j.dtype) + j < size

            def one(sample: Tree, weight: Array) -> tuple[Array, Array]:
                return with_jacobian(lambda *a: weight * rows(*a), x, sample)

            jacobian, values = jax.vmap(one)(samples, real.astype(x.dtype))
            return add(total, j, jacobian.reshape(-1, x.size), values.ravel()), None

        items = jnp.arange(self.n_blocks, dtype=jnp.int32), jax.tree.map(arranged, data)
        if self.n_blocks == 1:  # Then `add` may return another type than `total`.
            return block(total, jax.tree.map(lambda x: x[0], items))[0]
        return lax.scan(block, total, items)[0]
