"""Wide vmaps on one CPU, which outgrow its cache and wait for their slowest lane.

These are the workarounds `groups` and `due_lanes` of `_backend`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import eval_jaxpr

from nag_jax import _backend

_GROUP = 1024  # Lanes: enough to share the cost of launching each kernel.
_BATCH = 128  # Of the lanes that are due, which are often few.


def _wanted(workaround: str) -> bool:
    return _backend.uses_on_one_cpu(workaround) and _backend.on_cpu()


def _with_rule[T](run: Callable[..., T], rule: Callable[..., T]) -> Callable[..., T]:
    """`run`, but under vmap `rule(size, on, flags, *args)`.

    `on(lanes)` runs those lanes, and `flags` say which arguments are batched.
    """
    custom = jax.custom_batching.custom_vmap(run)

    @custom.def_vmap
    def mapped(size: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        flags = tuple(batched)
        axes = jax.tree.map(lambda flag: 0 if flag else None, flags)

        def on(lanes: Array | slice) -> T:
            own = jax.tree.map(lambda flag, x: x[lanes] if flag else x, flags, args)
            return jax.vmap(run, axes)(*own)

        result = rule(size, on, flags, *args)
        return result, jax.tree.map(lambda _: True, result)

    return custom


def in_groups[T](run: Callable[..., T]) -> Callable[..., T]:
    """Run about a thousand lanes at a time.

    They stay in cache, and wait only for the slowest of their own group. `run` may
    close over nothing that is traced.
    """

    def in_turn(size: int, on: Callable[..., T], *_: Any) -> T:
        count = -(-size // _GROUP)
        if count == 1:
            return on(slice(None))
        lanes = np.minimum(np.arange(count * -(-size // count)), size - 1)
        result = lax.map(on, lanes.reshape(count, -1))
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:size], result)

    return _with_rule(run, in_turn) if _wanted("groups") else run


def in_due_lanes[T](due: Array, work: Callable[[T], T], operand: T) -> T:
    """`work(operand)`, which changes nothing unless it is `due`."""
    if not _wanted("due_lanes"):
        return work(operand)
    program, shapes = jax.make_jaxpr(work, return_shape=True)(operand)

    def run(_: Array, operand: T, closure: list[Any]) -> T:
        leaves = eval_jaxpr(program.jaxpr, closure, *jax.tree.leaves(operand))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def in_batches(
        size: int, on: Callable[..., T], flags: Any, due: Array, operand: T, _: Any
    ) -> T:
        if size <= 2 * _BATCH or not flags[0]:
            return on(slice(None))
        count = -(-size // _BATCH) * _BATCH
        # The last batch is filled up with a lane that is due.
        (lanes,) = jnp.nonzero(due, size=count, fill_value=jnp.argmax(due))
        batches = lanes.reshape(-1, _BATCH)

        def batch(index: Array, whole: T) -> T:
            own = batches[index]
            return jax.tree.map(lambda x, new: x.at[own].set(new), whole, on(own))

        whole = jax.tree.map(
            lambda flag, x: x if flag else lax.broadcast(x, (size,)), flags[1], operand
        )
        return lax.fori_loop(0, -(-jnp.sum(due) // _BATCH), batch, whole)

    return _with_rule(run, in_batches)(due, operand, list(program.consts))
