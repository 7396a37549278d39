"""Run `minimize` over many momenta and starts at once."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from nag_jax import _checks, _memory
from nag_jax._quasi_newton.layout import place, vector_sharding
from nag_jax._quasi_newton.methods import ssnaq
from nag_jax._solve import chunks, loop
from nag_jax._solve.loop import Carry
from nag_jax._solve.minimize import MAX_EVALS
from nag_jax._solve.result import Result, make_result
from nag_jax._solve.task import (
    Limits,
    Packed,
    Task,
    make_limits,
    make_task,
    pack_optimizer,
)
from nag_jax._status import FIRST_STOP
from nag_jax._trees import Tree, is_array, is_traced, split, working_dtype

Factory = Callable[..., optax.GradientTransformation]


def sweep(
    fun: Callable[..., Any],
    params: Tree,
    momentum: ArrayLike | list[float] | tuple[float, ...],
    optimizer: Factory = ssnaq,
    *,
    stacked: bool = False,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    max_evals: int = MAX_EVALS,
    gtol: float | None = None,
    target: float | None = None,
    monitor: Callable[[Tree], Any] | None = None,
    patience: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Result], Any] | None = None,
    state: Any = None,
) -> Result:
    """`minimize` for each momentum, and optionally for each of many starts.

    Every lane stops by itself, and one that fails does not touch the others. To spread
    the lanes over devices, shard `momentum`, or the stacked `params` by their leading
    axis. Arguments not listed here are as in `minimize`; `args` are shared.

    Args:
        momentum: The values to try, a 1-D array or a list.
        optimizer: A factory, called as `optimizer(momentum=μ)` with a traced μ.
        stacked: Whether each leaf of `params` has a leading axis of starts.

    Returns:
        A `Result` with a leading axis for momentum, and if `stacked` one for start.
    """
    if not callable(optimizer):
        raise TypeError(
            f"optimizer must be a factory, got a {type(optimizer).__name__}; pass "
            "nag_jax.mnaq, not nag_jax.mnaq(), or use functools.partial for options."
        )
    task, params = make_task(fun, params, args, has_aux, monitor)
    limits = make_limits(max_evals, gtol, target, patience)
    momentum = _checked_momenta(momentum, working_dtype(params))
    shape = (len(momentum), _count_starts(params)) if stacked else momentum.shape
    sharding = _lane_sharding((momentum, params if stacked else None), shape)
    lanes = Lanes(Packed(*split(optimizer, is_array)), momentum, shape, sharding)

    def report(carry: Carry) -> Result:
        result = make_result(task, carry)
        xp = jnp if is_traced(momentum) else np
        each = xp.broadcast_to(xp.asarray(momentum), shape[::-1]).T
        return dataclasses.replace(result, momentum=each)

    size = sum(np.size(x) for x in jax.tree.leaves(params)) // math.prod(shape[1:])
    quorum = _quorum(lanes, size)

    def advance(carry: Carry, until: Any) -> Carry:
        if is_traced(carry.status):
            return _run(task, lanes, limits, carry, until, None if quorum == 1 else 0.0)
        together = np.mean(np.asarray(carry.status) < FIRST_STOP) > quorum
        return _run(task, lanes, limits, carry, until, quorum if together else None)

    with lanes.mesh_context():
        return chunks.drive(
            advance,
            _begin(task, lanes, params, state),
            limits.max_evals,
            report,
            progress,
            callback,
        )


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
def _begin(task: Task, lanes: Lanes, params: Tree, state: Any) -> Carry:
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


@functools.partial(jax.jit, donate_argnames="carry", static_argnames="quorum")
def _run(
    task: Task,
    lanes: Lanes,
    limits: Limits,
    carry: Carry,
    until: Any,
    quorum: float | None,
) -> Carry:
    def run(momentum: Array, carry: Carry) -> Carry:
        return loop.run(
            task, lanes.optimizer(momentum), limits, carry, until, quorum or 0
        )

    momentum = lanes.each_momentum()
    if quorum is not None:
        return lanes.placed(lanes.vmap(run)(momentum, carry))

    # In turn, lanes that have finished cost nothing.
    def run_lane(number: Array, carry: Carry) -> Carry:
        index = jnp.unravel_index(number, lanes.shape)
        lane = run(momentum[index], jax.tree.map(lambda x: x[index], carry))
        return jax.tree.map(lambda x, new: x.at[index].set(new), carry, lane)

    return lax.fori_loop(0, momentum.size, run_lane, carry)


def _quorum(lanes: Lanes, size: int) -> float:
    """Lanes run together while more than this share of them are running, then in turn.

    A CPU gains from batching only many small problems, whose time goes on launching
    kernels. Larger ones would lose the cache.
    """
    if lanes.sharding is not None or jax.default_backend() != "cpu":
        return 0.0
    return 0.5 if size <= 64 and math.prod(lanes.shape) >= 16 else 1.0


def _checked_momenta(momentum: Any, dtype: np.dtype) -> Array:
    values = jnp.asarray(momentum, dtype)
    if values.ndim != 1 or values.size == 0:
        raise ValueError(
            f"momentum must be a non-empty list or 1-D array, got shape "
            f"{values.shape}; try [0.8, 0.9]."
        )
    if not is_traced(momentum):
        for value in np.asarray(momentum):
            _checks.check_momentum(value)
    return values


def _count_starts(params: Tree) -> int:
    leading = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(params)}
    if len(leading) > 1 or leading & {(), (0,)}:
        raise ValueError(
            "stacked=True needs one leading axis of starts on every leaf of params, "
            f"got leading axes {sorted(leading)}; build them with jax.vmap(init)(keys)."
        )
    return leading.pop()[0]


def _lane_sharding(
    by_axis: tuple[Tree, Tree], shape: tuple[int, ...]
) -> tuple[int, NamedSharding] | None:
    for axis, tree in enumerate(by_axis):
        sharding = vector_sharding(tree)
        if sharding is not None and sharding.spec[0] is not None:
            return axis, sharding
    return None


def _check_fits(lanes: Lanes, params: Tree, carry: Carry) -> None:
    def size_in_bytes(tree: Tree) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    def remedy(available: int) -> str:
        pairs = _memory.suggest_pairs(available, size_in_bytes(params), 30)
        return f"{pairs} Pass it through functools.partial, or run fewer lanes."

    what = f"A sweep of {math.prod(lanes.shape):,} lanes"
    devices = lanes.sharding[1].num_devices if lanes.sharding else 1
    _memory.check_fits(what, size_in_bytes(carry), remedy, devices)
