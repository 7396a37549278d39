"""Start a sweep's lanes, and run them together, in turn, or on several threads."""

import contextlib
import dataclasses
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
from nag_jax._solve import loop, resume
from nag_jax._solve.compiled import Compiled, own_settings
from nag_jax._solve.loop import Carry
from nag_jax._solve.task import Limits, Packed, Task, pack_optimizer
from nag_jax._trees import Tree, is_traced

_MOST_THREADS = 16  # Each holds a copy of its lanes, and Python starts them in turn.
_SUGGESTED_PAIRS = 30  # More gain little.

Setting = tuple[Array, list[Array]]  # A lane's momentum and its fixed arrays.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lanes:
    factory: Packed
    momentum: Array
    fixed: list[Array]  # Each start's own `Task.fixed`, if they are stacked.
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    # The axis that is split over devices, and how.
    sharding: tuple[int, NamedSharding] | None = dataclasses.field(
        metadata={"static": True}
    )

    def problem(self, task: Task, setting: Setting) -> tuple[Task, Packed]:
        """One lane's task and optimizer."""
        momentum, fixed = setting
        optimizer = pack_optimizer(self.factory.open()(momentum=momentum))
        return dataclasses.replace(task, fixed=fixed or task.fixed), optimizer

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

    def settings(self) -> Setting:
        """With the lanes' axes leading in every array."""
        momentum = jnp.broadcast_to(self.momentum, self.shape[::-1]).T
        fixed = [lax.broadcast(x, self.shape[:-1]) for x in self.fixed]
        return self.placed((momentum, fixed))

    def vmap(self, function: Callable[..., Carry]) -> Callable[..., Carry]:
        for _ in self.shape:
            function = jax.vmap(function)
        return function


def begin_lanes(task: Task, lanes: Lanes, params: Tree, state: Any) -> Carry:
    def begin(setting: Setting, params: Tree, state: Any) -> Carry:
        return resume.begin(*lanes.problem(task, setting), params, state)

    for leaf in jax.tree.leaves(state):
        if leaf.shape[: len(lanes.shape)] != lanes.shape:
            raise ValueError(
                f"state has a leaf of shape {leaf.shape}, but this sweep has lanes of "
                f"shape {lanes.shape}; pass the state of the same sweep."
            )
    params = jax.tree.map(lambda x: lax.broadcast(x, lanes.shape[:1]), params)
    carry = lanes.vmap(begin)(lanes.settings(), lanes.placed(params), state)
    _check_fits(lanes, params, carry)
    return lanes.placed(carry)


@own_settings()
def advance_lanes(
    compiled: Compiled,
    task: Task,
    lanes: Lanes,
    limits: Limits,
    carry: Carry,
    until: Any,
) -> Carry:
    """Run every lane until it stops, or has used `until` evaluations."""
    if _runs_together(lanes):
        together = compiled.jit(_together, donate_argnames="carry")
        return together(task, lanes, limits, carry, until)
    in_turn = compiled.jit(_in_turn, donate_argnames="carry")
    threads = _count_threads(lanes, carry)
    if threads == 1 or is_traced((task, limits)):
        return in_turn(task, lanes, limits, carry, until)

    # A run of no steps shows whether the optimizer closes over a traced value.
    deal = compiled.jit(_deal, static_argnames="hands")
    (group, first), *others = deal(lanes, carry, threads)
    first = in_turn(task, group, limits, first, 0)
    if is_traced(first):
        return in_turn(task, lanes, limits, carry, until)

    # JAX's settings belong to a thread, so this one compiles for the others.
    executable = in_turn.lower(task, group, limits, first, until).compile()
    x64 = jax.enable_x64.value

    def run(share: tuple[Lanes, Carry]) -> Carry:
        with jax.enable_x64(x64), own_settings():
            result = executable(task, share[0], limits, share[1], until)
            return jax.block_until_ready(result)

    with ThreadPoolExecutor(threads) as pool:
        hands = list(pool.map(run, [(group, first), *others]))
    return compiled.jit(_gather)(lanes, hands)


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


def _together(
    task: Task, lanes: Lanes, limits: Limits, carry: Carry, until: Any
) -> Carry:
    def run(setting: Setting, carry: Carry) -> Carry:
        return loop.run(*lanes.problem(task, setting), limits, carry, until)

    return lanes.placed(lanes.vmap(run)(lanes.settings(), carry))


def _in_turn(
    task: Task, lanes: Lanes, limits: Limits, carry: Carry, until: Any
) -> Carry:
    settings = lanes.settings()

    def run(number: Array, carry: Carry) -> Carry:
        index = jnp.unravel_index(number, lanes.shape)
        setting, lane = jax.tree.map(lambda x: x[index], (settings, carry))
        lane = loop.run(*lanes.problem(task, setting), limits, lane, until)
        return jax.tree.map(lambda x, new: x.at[index].set(new), carry, lane)

    return lax.fori_loop(0, math.prod(lanes.shape), run, carry)


def _deal(lanes: Lanes, carry: Carry, hands: int) -> list[tuple[Lanes, Carry]]:
    """Deal the lanes like cards. Copies of the last lane fill short hands."""
    settings, count = lanes.settings(), math.prod(lanes.shape)
    each = -(-count // hands)

    def hand(first: int) -> tuple[Lanes, Carry]:
        numbers = np.minimum(first + hands * np.arange(each), count - 1)
        index = np.unravel_index(numbers, lanes.shape)
        (momentum, fixed), dealt = jax.tree.map(lambda x: x[index], (settings, carry))
        return Lanes(lanes.factory, momentum, fixed, (each,), None), dealt

    return [hand(first) for first in range(hands)]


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
