"""Compile a function of small arrays to one CPU kernel.

XLA launches a kernel for nearly every scalar, and hands the launches between threads.
On a small problem that costs several times the arithmetic. XLA avoids it in its own
small loops by marking them with an attribute, and we set the same one.

The attribute is not a stable interface, and marked code cannot hold matrix-matrix
products, long reductions or collectives. So it is only set on the releases that it was
tested with, on a single device, and outside vmap. Without it only the speed changes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import device_count
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")

_FIRST_UNTESTED_JAX = (0, 13)


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, which takes all that is traced, and returns any matrix it takes."""
    one_cpu = jax.default_backend() == "cpu" and device_count() == 1
    if not one_cpu or jax.__version_info__ >= _FIRST_UNTESTED_JAX:
        return function

    @jax.jit
    def call(*args: Any) -> tuple[T, Any]:
        # XLA aborts if marked code leaves an argument unread, so all are read here.
        # Matrices are spared, since that would cost them a copy.
        firsts = [x[(0,) * x.ndim] for x in jax.tree.leaves(args) if x.ndim < 2]
        return function(*args), sum(x.astype("float32") for x in firsts)

    @jax.custom_batching.custom_vmap
    def marked(*args: Any) -> T:
        # The attributes go to the operation that made the value, which is the call.
        (first, *others), structure = jax.tree.flatten(call(*args)[0])
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, [first, *others])

    @marked.def_vmap
    def unmarked(size: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        result = jax.vmap(function, axes)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return marked
