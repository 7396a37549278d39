"""Start a sweep's lanes, and run them together, in turn, or on several threads."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from nag_jax import _backend, _checks
from nag_jax._optax.layout import place
from nag_jax._solve import loop
from nag_jax._solve.loop import Carry
from nag_jax._solve.task import Limits, Packed, Task, pack_optimizer
from nag_jax._trees import Tree, is_traced

_MOST_THREADS = 16  # Each holds a copy of its lanes, and Python starts them in turn.
_SUGGESTED_PAIRS = 30  # More gain little.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lanes:
    factory: Packed
    momentum: Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    # The axis that is split over devices, and how.
    sharding: tuple[int, NamedSharding] | None = dataclasses.field(
        metadata={"static": True}
    )

    def optimizer(self, momentum: Array) -> Packed:
        return pack_optimizer(self.factory.open()(momentum=momentum))

    def mesh_context(self) -> contextlib.AbstractContextManager[Any]:
        """JAX can vmap over an explicitly sharded axis only inside its mesh."""
        mesh = self.sharding[1].mesh if self.sharding else None
        if isinstance(mesh, Mesh) and mesh.explicit_axes:
            return jax.set_mesh(mesh)
        return contextlib.nullcontext()

    def placed(self, tree: Tree) -> Tree:
        if self.sharding is None:
            return tree
        axis, sharding = self.sharding
        return jax.tree.map(lambda x: place(x, sharding, axis), tree)

    def each_momentum(self) -> Array:
        return self.placed(jnp.broadcast_to(self.momentum, self.shape[::-1]).T)

    def vmap(self, function: Callable[..., Carry]) -> Callable[..., Carry]:
        for _ in self.shape:
            function = jax.vmap(function)
        return function


@jax.jit
def begin_lanes(task: Task, lanes: Lanes, params: Tree, state: Any) -> Carry:
    def begin(momentum: Array, params: Tree, state: Any) -> Carry:
        return loop.begin(task, lanes.optimizer(momentum), params, state)

    for leaf in jax.tree.leaves(state):
        if leaf.shape[: len(lanes.shape)] != lanes.shape:
            raise ValueError(
                f"state has a leaf of shape {leaf.shape}, but this sweep has lanes of "
                f"shape {lanes.shape}; pass the state of the same sweep."
            )
    params = jax.tree.map(lambda x: lax.broadcast(x, lanes.shape[:1]), params)
    carry = lanes.vmap(begin)(lanes.each_momentum(), lanes.placed(params), state)
    _check_fits(lanes, params, carry)
    return lanes.placed(carry)


def advance_lanes(
    task: Task, lanes: Lanes, limits: Limits, carry: Carry, until: Any
) -> Carry:
    """Run every lane until it stops, or has used `until` evaluations."""
    if _runs_together(lanes):
        return _together(task, lanes, limits, carry, until)
    threads = _count_threads(lanes, carry)
    if threads == 1:
        return _in_turn(task, lanes, limits, carry, until)

    # A run of no steps shows whether the loss closes over a traced value.
    (group, first), *others = _deal(lanes, carry, threads)
    first = _in_turn(task, group, limits, first, 0)
    if is_traced(first):
        return _in_turn(task, lanes, limits, carry, until)

    # JAX's settings belong to a thread, so this one compiles for the others.
    compiled = _in_turn.lower(task, group, limits, first, until).compile()
    x64 = jax.enable_x64.value

    def run(share: tuple[Lanes, Carry]) -> Carry:
        with jax.enable_x64(x64):
            result = compiled(task, share[0], limits, share[1], until)
            return jax.block_until_ready(result)

    with ThreadPoolExecutor(threads) as pool:
        return _gather(lanes, list(pool.map(run, [(group, first), *others])))


def _runs_together(lanes: Lanes) -> bool:
    """Batching costs a CPU its cache, and finished lanes would still cost it time."""
    return lanes.sharding is not None or not _backend.on_cpu()


def _count_threads(lanes: Lanes, carry: Carry) -> int:
    count = math.prod(lanes.shape)
    size = sum(x.size for x in jax.tree.leaves(carry.state.params)) // count
    if (
        is_traced(carry)
        or jax.config.values["jax_disable_jit"]
        or size > _backend.LARGEST_THREADED_LANE
    ):
        return 1
    # Dealing the lanes out and gathering them makes two copies.
    if 4 * _size_in_bytes(carry) > _backend.capacity():
        return 1
    return min(os.cpu_count() or 1, count, _MOST_THREADS)


@functools.partial(jax.jit, donate_argnames="carry")
def _together(
    task: Task, lanes: Lanes, limits: Limits, carry: Carry, until: Any
) -> Carry:
    def run(momentum: Array, carry: Carry) -> Carry:
        return loop.run(task, lanes.optimizer(momentum), limits, carry, until)

    return lanes.placed(lanes.vmap(run)(lanes.each_momentum(), carry))


@functools.partial(jax.jit, donate_argnames="carry")
def _in_turn(
    task: Task, lanes: Lanes, limits: Limits, carry: Carry, until: Any
) -> Carry:
    momentum = lanes.each_momentum()

    def run(number: Array, carry: Carry) -> Carry:
        index = jnp.unravel_index(number, lanes.shape)
        lane = jax.tree.map(lambda x: x[index], carry)
        lane = loop.run(task, lanes.optimizer(momentum[index]), limits, lane, until)
        return jax.tree.map(lambda x, new: x.at[index].set(new), carry, lane)

    return lax.fori_loop(0, momentum.size, run, carry)


@functools.partial(jax.jit, static_argnames="hands")
def _deal(lanes: Lanes, carry: Carry, hands: int) -> list[tuple[Lanes, Carry]]:
    """Deal the lanes like cards. Copies of the last lane fill short hands."""
    momentum = lanes.each_momentum()
    each = -(-momentum.size // hands)

    def hand(first: int) -> tuple[Lanes, Carry]:
        numbers = np.minimum(first + hands * np.arange(each), momentum.size - 1)
        index = np.unravel_index(numbers, lanes.shape)
        group = Lanes(lanes.factory, momentum[index], (each,), None)
        return group, jax.tree.map(lambda x: x[index], carry)

    return [hand(first) for first in range(hands)]


@jax.jit
def _gather(lanes: Lanes, hands: list[Carry]) -> Carry:
    def gather(*parts: Array) -> Array:
        rest, count = parts[0].shape[1:], len(parts) * len(parts[0])
        dealt = jnp.stack(parts, axis=1).reshape(count, *rest)
        return dealt[: math.prod(lanes.shape)].reshape(*lanes.shape, *rest)

    return jax.tree.map(gather, *hands)


def _size_in_bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _check_fits(lanes: Lanes, params: Tree, carry: Carry) -> None:
    def remedy(available: int) -> str:
        pairs = _checks.suggest_pairs(
            available, _size_in_bytes(params), _SUGGESTED_PAIRS
        )
        return f"{pairs} Pass it through functools.partial, or run fewer lanes."

    what = f"A sweep of {math.prod(lanes.shape):,} lanes"
    devices = lanes.sharding[1].num_devices if lanes.sharding else 1
    _checks.check_fits(what, _size_in_bytes(carry), remedy, devices)
